"""Released names, signatures and flags stay. After a deliberate addition, run this file to add it to the snapshot."""

from pathlib import Path

from typer.main import get_command

from docs.build_api import entries, page
from jaxrobust import cli
from jaxrobust.core.components.component import REGISTRY

SNAPSHOT = Path(__file__).parent / "data" / "public_api.txt"


def surface():
    lines = [f"{module}.{heading}" for module, heading, _ in entries()]
    lines += [f"stage {name}" for name, kind in REGISTRY.items() if kind.__module__.startswith("jaxrobust.")]
    for name, command in get_command(cli._app).commands.items():
        lines += [f"jaxrobust {name} {option}" for parameter in command.params for option in parameter.opts]
    return sorted(lines)


def test_the_public_surface_is_the_released_one():
    assert surface() == SNAPSHOT.read_text().splitlines()


def test_the_api_reference_is_current():
    assert (SNAPSHOT.parents[2] / "docs" / "api.md").read_text() == page(), "run python docs/build_api.py"


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(surface()) + "\n")

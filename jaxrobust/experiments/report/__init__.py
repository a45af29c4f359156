"""Tables and plots of a run or a sweep. Only seeds are ever averaged."""

import io
from pathlib import Path

from rich.console import RenderableType

from jaxrobust.experiments.errors import UserError
from jaxrobust.experiments.report import formats, tables
from jaxrobust.experiments.report.panels import Arrangement, arrange
from jaxrobust.experiments.store import storage
from jaxrobust.experiments.store.results import read_runs

__all__ = ["terminal_tables", "write_report"]


def terminal_tables(folder: str | Path) -> list[RenderableType]:
    """The tables of final scores, for a rich console to print."""
    return [formats.Terminal(table) for table in tables.main_tables(arrange(read_runs(folder)))]


def write_report(folder: str | Path, out: str | Path | None = None) -> list[Path]:
    """Write the tables, the plots and one page with them all to `out`, by default `folder`/report."""
    folder = Path(folder).expanduser()
    out = folder / "report" if out is None else Path(out).expanduser()
    layout = arrange(read_runs(folder))
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file; give --out a folder")
    main, further = list(tables.main_tables(layout)), list(tables.further_tables(layout))
    pictures, images = _draw(layout)
    page = [*map(formats.html_table, main), *images, *map(formats.html_table, further)]
    files: dict[str, str | bytes] = {
        "report.html": formats.html_page(folder.resolve().name, page),
        "tables.md": "\n".join(map(formats.markdown, main + further)),
        "tables.tex": "\n".join(map(formats.latex, main + further)),
        "summary.csv": storage.csv_text(tables.summary_records(layout)),
        **pictures,
    }
    out.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        storage.write_atomically(out / name, content)
    return [out / name for name in files]


def _draw(layout: Arrangement) -> tuple[dict[str, bytes], list[str]]:
    """Each plot as PNG and PDF by file name, and as an image for the page."""
    # Imported here, so that a sweep can show its tables without waiting for matplotlib.
    import matplotlib as mpl

    from jaxrobust.experiments.report.figures import STYLE, figures

    files, images = {}, []
    with mpl.rc_context(STYLE):
        for stem, figure in figures(layout):
            for kind in ("png", "pdf"):
                figure.savefig(content := io.BytesIO(), format=kind)
                files[f"{stem}.{kind}"] = content.getvalue()
                figure.set_layout_engine("none")  # Laying out is the slow part, and once is enough.
            images.append(formats.html_image(files[f"{stem}.png"], figure.get_suptitle()))
    return files, images

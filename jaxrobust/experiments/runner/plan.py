"""Plans a sweep: checks every cell of the grid, and batches the runs that can share a compiled program."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from jax.sharding import Mesh

from jaxrobust.core import kernels
from jaxrobust.experiments.errors import UserError, same_word
from jaxrobust.experiments.failures import Broken, Impossible
from jaxrobust.experiments.runner.programs import MOST_AHEAD, Programs
from jaxrobust.experiments.runner.simulation import SimulatedRun, cautions
from jaxrobust.experiments.settings.config import RunConfig, make_config
from jaxrobust.experiments.settings.grid import GridCell
from jaxrobust.experiments.settings.resolution import resolve
from jaxrobust.experiments.settings.syntax import NONE
from jaxrobust.experiments.store.identity import Shelf, run_id
from jaxrobust.experiments.store.score import Score
from jaxrobust.federated.batching import RunBatcher, device_mesh, program_shape, runs_that_fit

_WIDEST = 32  # Runs on one device at once. Wider batches would finish their first result very late.


class Run(NamedTuple):
    label: str
    config: RunConfig
    id: str
    folder_name: str  # That is the id, unless an earlier release named the folder.
    score: Score | None = None


class Group(NamedTuple):
    """The runs that share a compiled program. The runs of one batch also stop and are evaluated together."""

    batcher: RunBatcher
    batches: list[Sequence[Run]]

    @property
    def runs(self) -> list[Run]:
        return [run for batch in self.batches for run in batch]


@dataclass
class Plan:
    """The runs of a sweep.

    A plan never depends on which have finished, so a resumed sweep computes the same numbers.
    """

    is_whole: bool
    ids: list[str | None] = field(default_factory=list)  # Of each cell's run, unless its settings conflict.
    order: list[str] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    impossible: list[tuple[str, str]] = field(default_factory=list)
    broken: list[tuple[str, str]] = field(default_factory=list)
    cautions: dict[str, list[str]] = field(default_factory=dict)  # Each has the labels of its runs.

    @property
    def runs(self) -> list[Run]:
        return [run for group in self.groups for run in group.runs]

    def set_aside(self, label: str, error: Impossible | Broken) -> None:
        (self.broken if isinstance(error, Broken) else self.impossible).append((label, str(error)))


def make_plan(
    cells: Sequence[GridCell],
    shard: slice,
    width: int | None,
    is_finished: Callable[[Run], bool] = lambda run: False,
    shelf: Shelf | None = None,
    *,
    will_train: bool = False,
) -> Plan:
    """Plan a sweep. A misspelt or unreadable setting raises, and a cell whose settings conflict is set aside.

    A program whose runs have all finished is not traced, because tracing is most of the wait before a large sweep.
    If the sweep `will_train`, its first programs begin to compile meanwhile.
    """
    plan, mesh = Plan(is_whole=shard.step == 1), device_mesh()
    runs = _distinct_runs(cells, plan, shelf)
    plan.order = [run.folder_name for run in runs]
    members: dict[Hashable, list[Run]] = {}
    room: dict[Hashable, int] = {}
    for run in runs[shard]:
        try:
            simulation = SimulatedRun(run.config)
            shape = program_shape(simulation.cell)
            if shape not in room and not is_finished(run):
                jaxpr, most = simulation.trace(), width or _default_width()
                room[shape] = most if width or most == 1 else min(most, runs_that_fit(jaxpr, mesh))
                # The width of any other batch depends on how many runs are still to come.
                if will_train and room[shape] * mesh.size == 1 and len(room) <= MOST_AHEAD:
                    Programs(simulation, RunBatcher(1, mesh)).prepare()
            for remark in cautions(simulation):
                plan.cautions.setdefault(remark, []).append(run.label)
            members.setdefault(shape, []).append(run._replace(score=simulation.score))
        except (Impossible, Broken) as error:
            plan.set_aside(run.label, error)
    plan.groups = [_group(alike, room.get(shape, 1), mesh) for shape, alike in members.items()]
    return plan


def _distinct_runs(cells: Sequence[GridCell], plan: Plan, shelf: Shelf | None) -> list[Run]:
    runs: dict[str, Run] = {}
    any_dropped = False
    for label, settings in cells:
        try:
            typed = make_config(settings)
            config = resolve(typed, attack_needs_attackers=False)
        except Impossible as error:
            plan.set_aside(label, error)
            plan.ids.append(None)
        except UserError as error:
            raise UserError(f"{error} (in the cell {label})" if label else str(error)) from None
        else:
            is_attack_dropped = config.attack == NONE and not same_word(typed.attack, NONE)
            identity = run_id(config)
            run = Run(
                f"{label} (no attackers, so no attack)" if is_attack_dropped else label,
                config,
                identity,
                shelf.folder_of(config).name if shelf else identity,
            )
            runs.setdefault(run.id, run)
            plan.ids.append(run.id)
            any_dropped |= is_attack_dropped
    if any_dropped and not plan.impossible and all(run.config.attack == NONE for run in runs.values()):
        raise UserError(
            'the grid has an attack but no attackers; set byzantine to 1 or more, or attack = "none"'
        )
    return list(runs.values())


def _default_width() -> int:
    # On a CPU, vmap gains little and changes the rounding, so runs that leave cores spare train side by side.
    return 1 if kernels.default_form() == "cpu" else _WIDEST


def _group(runs: list[Run], most_per_device: int, mesh: Mesh) -> Group:
    in_step: dict[Hashable, list[Run]] = {}
    for run in runs:
        in_step.setdefault((run.config.rounds, run.config.eval_every), []).append(run)
    batcher = RunBatcher.for_runs(max(map(len, in_step.values())), most_per_device, mesh)
    return Group(batcher, [batch for alike in in_step.values() for batch in batcher.batches(alike)])

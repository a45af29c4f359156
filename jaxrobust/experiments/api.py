"""The functions of `jaxrobust.experiments`, which the command line calls too."""

import contextlib
import dataclasses
import functools
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxrobust.experiments import console, hosts, report, trained
from jaxrobust.experiments.errors import SweepFailed, UserError
from jaxrobust.experiments.judging.audit import audit_cells, show_audit
from jaxrobust.experiments.judging.comparison import Comparison
from jaxrobust.experiments.judging.design import KEYS, Design, read_comparison
from jaxrobust.experiments.judging.leaderboard import (
    FILE_KEYS,
    leaderboard_design,
    listed,
    publish_leaderboard,
    stored_trials,
)
from jaxrobust.experiments.judging.publishing import Published, publish_comparison
from jaxrobust.experiments.judging.verdict import Verdict
from jaxrobust.experiments.presentation.lines import along
from jaxrobust.experiments.presentation.naming import Naming
from jaxrobust.experiments.presentation.panels import arrange
from jaxrobust.experiments.report.contents import summary_records
from jaxrobust.experiments.runner.plan import Plan
from jaxrobust.experiments.runner.run import run_experiment
from jaxrobust.experiments.runner.simulation import SimulatedRun
from jaxrobust.experiments.runner.sweep import Sweep
from jaxrobust.experiments.settings import objects
from jaxrobust.experiments.settings.config import RunConfig, make_config, read_config_file
from jaxrobust.experiments.settings.grid import (
    GridCell,
    argument_columns,
    expand_grid,
    known_keys,
    parse_shard,
)
from jaxrobust.experiments.settings.resolution import resolve
from jaxrobust.experiments.store import models, results, storage
from jaxrobust.experiments.store.identity import Shelf
from jaxrobust.experiments.store.repeating import make_importable, stored_settings
from jaxrobust.experiments.store.results import StoredRun

__all__ = [
    "ComparisonResult",
    "RunResult",
    "SweepFailed",
    "SweepResult",
    "UserError",
    "audit",
    "compare",
    "leaderboard",
    "load_run",
    "load_sweep",
    "make_report",
    "run",
    "split_data",
    "sweep",
]

_OF_EVERY_CALL = ("out", "retrain_stale", "progress")
_OF_A_SWEEP = (*_OF_EVERY_CALL, "dry_run", "shard", "width")


@dataclasses.dataclass(frozen=True, eq=False)
class RunResult:
    """A finished run.

    Attributes:
        metrics: A row for each evaluation, with the columns of `metrics.csv`.
        settings: All the run's settings, with their defaults filled in.
        folder: The run's folder, or None if nothing was stored.
    """

    metrics: pd.DataFrame = dataclasses.field(repr=False)
    settings: dict[str, Any] = dataclasses.field(repr=False)
    folder: Path | None
    _final: models.StoredModel | None = dataclasses.field(repr=False)

    @functools.cached_property
    def model(self) -> trained.TrainedModel:
        """The model after the last round, as `load_model` gives it."""
        with _calling():
            if self.folder is not None:
                make_importable(self.folder)
            return trained.built(self._final or models.read(self.folder or Path()), self.folder)


@dataclasses.dataclass(frozen=True, eq=False)
class SweepResult:
    """The runs of a sweep.

    Attributes:
        results: A row for each run, with its `run_id`, its `status`, its settings and its last metrics, as
            `load_results` describes them. The arguments of its stages are also columns, such as `"rule.radius"`.
        folder: The sweep's folder, or None if nothing was stored.
    """

    results: pd.DataFrame = dataclasses.field(repr=False)
    folder: Path | None
    _runs: Sequence[StoredRun] = dataclasses.field(repr=False)

    @functools.cached_property
    def history(self) -> pd.DataFrame:
        """The same columns as `results`, with a row for each evaluation of each run."""
        return _results(self._runs, history=True)


class ComparisonResult(pd.DataFrame):  # type: ignore[misc]
    """A DataFrame with a row for each defence, best first, which carries the comparison's other tables.

    Attributes:
        differences: A row for each pair of ranked defences, as in `differences.csv`.
        by_attack: A row for each defence and attack, as in `by_attack.csv`.
        trials: A row for each trial of each defence, as in `trials.csv`.
    """

    _metadata = ("differences", "by_attack", "trials")


def run(
    config: str | Path | None = None,
    /,
    *,
    out: str | Path | None = None,
    retrain_stale: bool = False,
    progress: bool = True,
    **settings: Any,
) -> RunResult:
    """Train one experiment, or resume it. A run that has finished in `out` is only read.

    Args:
        config: A TOML file of settings, or a run's folder or `config.json`. The keywords override it.
        out: The run's folder. Without one, nothing is stored.
        retrain_stale: Train again if your module or data file has changed. The old results are kept.
        progress: Show a line of progress.
        **settings: The flags of `jaxrobust run`, with underscores. A stage is its text, a component, a class, a
            chain or a function.
    """
    with _calling(progress):
        flags = known_keys(settings, _OF_EVERY_CALL)
        filed, out = read_settings(config, out, flags)
        if "grid" in filed:
            raise UserError(f"{config} has a [grid]; pass it to sweep")
        run_config = _config_of(filed | flags)
        with _folder(out) as folder:
            run_experiment(run_config, folder, retrain_stale=retrain_stale)
            return _read_run(folder, out)


def sweep(
    grid: Mapping[str, Any] | Sequence[Mapping[str, Any]] | str | Path,
    *,
    out: str | Path | None = None,
    dry_run: bool = False,
    shard: str = "0/1",
    width: int | None = None,
    keep_models: bool = False,
    retrain_stale: bool = False,
    progress: bool = True,
    **settings: Any,
) -> SweepResult:
    """Train every combination in a grid, skipping the runs that have finished in `out`.

    Args:
        grid: The values of each setting that varies, as a list, a range or an array. A key such as `"rule.radius"`
            varies an argument of a stage. Several grids in a list add up. It may also be a TOML file with a `[grid]`,
            which the keywords then override.
        out: The sweep's folder. Without one, nothing is stored.
        dry_run: Only check the grid. The results then list its runs, without metrics.
        shard: Do only part `"i/n"` of the runs, counted from 0.
        width: The number of runs at once on a device.
        keep_models: Save each run's final and best model in its folder.
        retrain_stale: Train again what is stale, as your module or data file has changed.
        progress: Show a line of progress.
        **settings: What all runs share, as for `run`, unless a grid says otherwise.

    Raises:
        SweepFailed: Some runs failed. The others have finished, and are its `results`.
    """
    with _calling(progress):
        flags = known_keys(settings, (*_OF_A_SWEEP, "keep_models"))
        if isinstance(grid, str | os.PathLike):
            filed, out = read_settings(grid, out, flags)
            cells = expand_grid(filed, flags)
        else:
            _, out = read_settings(None, out, flags)
            cells = expand_grid(flags | {"grid": grid}, {})
        if keep_models and out is None and not dry_run:
            raise UserError("--keep-models saves the models in the sweep's folder; add --out")

        def read(folder: Path, plan: Plan) -> list[StoredRun]:
            names = {one.folder_name for one in plan.runs}
            paths = [folder / storage.RUNS_FOLDER / name for name in plan.order if name in names]
            begun = [results.read_run(path) for path in paths if (path / storage.CONFIG_FILE).exists()]
            return results.with_staleness(begun)

        with _folder(out) as folder:
            work = _planned(cells, folder, dry_run, shard, width, retrain_stale, keep_models)
            if dry_run:
                return SweepResult(_listing(work), out, [])
            runs = _trained(work, folder, read, _results)
            return SweepResult(_results(runs), out, runs)


def compare(
    config: Mapping[str, Any] | str | Path | None = None,
    /,
    *,
    defence: Any = None,
    attacks: Any = None,
    tune: Mapping[str, Any] | None = None,
    trials: int | None = None,
    seeds: int | None = None,
    tuning_seeds: int | None = None,
    keep: float | None = None,
    out: str | Path | None = None,
    dry_run: bool = False,
    shard: str = "0/1",
    width: int | None = None,
    retrain_stale: bool = False,
    progress: bool = True,
    **settings: Any,
) -> ComparisonResult:
    """Tune each defence on the same budget by its worst validation score, and compare them on fresh seeds.

    Args:
        config: A comparison's TOML file, or a dict with the same keys. The keywords override it.
        defence: The defences. Each is a rule, or a dict with a `"rule"` and perhaps a `"name"`, a `"tune"` and
            settings of its own.
        attacks: The attacks, among which `"none"` may be. The strongest should go last.
        tune: For each key that every defence tunes, a list of choices or a range such as `{"log": [0.01, 3]}`.
        trials: The number of trials for each defence. By default it is 16, and 0 tunes nothing.
        seeds: The number of seeds of the final runs. By default it is 8.
        tuning_seeds: The number of other seeds on which each trial is judged. By default it is 2.
        keep: Judge by the backdoors' accuracy, among the defences that keep this share of the undefended score. By
            default it is 0.95 if all attacks are backdoors.
        out: The folder for the runs and the tables. Without one, nothing is stored.
        dry_run: Only check the settings, and return a row for each run that is known to be needed, or may be.
        shard: Do only part `"i/n"` of the defences, counted from 0. A shard returns no rows.
        width: As for `sweep`.
        retrain_stale: As for `sweep`.
        progress: Show a line of progress.
        **settings: What all runs share, as for `run`. With a `config`, these are not tuned.

    Returns:
        A row for each defence, best first, with the columns of `comparison.csv`.

    Raises:
        SweepFailed: Some runs failed. Its `results` are the table without them.
    """
    with _calling(progress):
        flags = known_keys(settings, (*_OF_A_SWEEP, *KEYS))
        filed, out = read_settings(None if isinstance(config, Mapping) else config, out, flags, KEYS)
        table = config if isinstance(config, Mapping) else filed
        own = dict(zip(KEYS, (defence, attacks, tune, trials, seeds, tuning_seeds, keep), strict=True))
        design = read_comparison(flags, own) if config is None else read_comparison(table, flags | own)
        return _compared(design, publish_comparison, out, dry_run, shard, width, retrain_stale)


def leaderboard(
    config: str | Path | None = None,
    /,
    *,
    preset: str = "laptop",
    rule: Any = (),
    attack: Any = (),
    only: bool = False,
    trials: int | None = None,
    seeds: int | None = None,
    out: str | Path | None = None,
    dry_run: bool = False,
    shard: str = "0/1",
    width: int | None = None,
    retrain_stale: bool = False,
    progress: bool = True,
    **settings: Any,
) -> ComparisonResult:
    """Tune the built-in rules and your own, and rank them by their worst score over a set of attacks.

    Args:
        config: A TOML file of settings and ranges that replace the preset's. The keywords override it.
        preset: `"laptop"` or `"backdoors"`, which take minutes and work offline, or `"gpu"`.
        rule: A further rule to rank, or a list of them.
        attack: A further attack, or a list of them.
        only: Your rules or attacks replace those of the preset.
        trials: The number of trials for each rule. By default it is 4, or 16 for `"gpu"`, and 0 tunes nothing.
        seeds: The number of seeds. By default it is 3, or 5 for `"gpu"`.
        out: The sweep's folder, which also gets the table. Without one, nothing is stored.
        dry_run: Only check the settings, and return a row for each run.
        shard: As for `compare`.
        width: As for `sweep`.
        retrain_stale: As for `sweep`.
        progress: Show a line of progress.
        **settings: Settings that replace the preset's, as for `run`. These are not tuned.

    Returns:
        A row for each rule, best first, with the columns of `leaderboard.csv`.
    """
    with _calling(progress):
        given, rules, attacks, out = _entries(config, rule, attack, out, settings, FILE_KEYS)
        given |= {
            key: value for key, value in {"trials": trials, "seeds": seeds}.items() if value is not None
        }
        if "trials" not in given:
            given["trials"] = hosts.on_writer(stored_trials, out)
        design = leaderboard_design(preset, given, rules, attacks, only=only)
        return _compared(design, publish_leaderboard, out, dry_run, shard, width, retrain_stale)


def audit(
    config: str | Path | None = None,
    /,
    *,
    preset: str = "laptop",
    rule: Any = (),
    attack: Any = (),
    only: bool = False,
    seeds: int | None = None,
    out: str | Path | None = None,
    dry_run: bool = False,
    shard: str = "0/1",
    width: int | None = None,
    retrain_stale: bool = False,
    progress: bool = True,
    **settings: Any,
) -> pd.DataFrame:
    """Find a rule's worst case over the built-in attacks, in one round and over training.

    Args:
        config: A TOML file of settings that replace the preset's. The keywords override it.
        preset: The leaderboard whose settings to use.
        rule: The rule to audit, or a list of them.
        attack: A further attack, or a list of them.
        only: Run only your attacks.
        seeds: The number of seeds. By default it is 3, or 5 for `"gpu"`.
        out: The sweep's folder, which also gets the table. Without one, nothing is stored.
        dry_run: Only check the settings, and return a row for each run.
        shard: As for `sweep`. A shard returns no rows.
        width: As for `sweep`.
        retrain_stale: As for `sweep`.
        progress: Show a line of progress.
        **settings: Settings that replace the preset's, as for `run`.

    Returns:
        A row for each rule and attack, the most harmful first, with the columns of `audit.csv`.
    """
    with _calling(progress):
        given, rules, attacks, out = _entries(config, rule, attack, out, settings)
        cells = audit_cells(preset, given, rules, attacks, only=only, seeds=_count("seeds", seeds))
        with _folder(out) as folder:
            work = _planned(cells, folder, dry_run, shard, width, retrain_stale)
            return _listing(work) if dry_run else _table(_trained(work, folder, show_audit, _table))


def make_report(folder: str | Path, *, out: str | Path | None = None, x: str | None = None) -> pd.DataFrame:
    """Summarise a stored run or sweep over its seeds.

    Args:
        folder: The folder of a run or of a sweep.
        out: A folder for the tables, the plots and the page of `jaxrobust report`. Without one, nothing is written.
        x: A numeric setting to plot the scores against, such as `"byzantine"` or `"rule.radius"`.

    Returns:
        A row for each rule, attack and setting, with the columns of `summary.csv`. With `x`, a row is a point of a
            line, so a run without attackers appears under every attack.
    """
    with _calling():
        folder = Path(folder).expanduser()
        runs, naming = _read_runs(folder), Naming.of(folder)
        layout = arrange(runs, naming) if x is None else along(runs, x, naming)
        if out is not None:
            console.show("Wrote" + "".join(f"\n  {path}" for path in report.write_report(folder, out, x=x)))
        return _table(list(summary_records(layout)))


def split_data(config: str | Path | None = None, /, **settings: Any) -> pd.DataFrame:
    """Deal the training examples to the clients exactly as a run with these settings does. Nothing is trained.

    Args:
        config: As for `run`.
        **settings: As for `run`. Those that matter most are `dataset`, `split`, `clients` and `seed`.

    Returns:
        A row for each example of each `client`. `example` is its index in the `train` part that `load_dataset`
            gives, and `label` is its label or value, if it has a single one.
    """
    with _calling():
        flags = known_keys(settings)
        simulation = SimulatedRun(resolve(_config_of(read_settings(config, None, flags)[0] | flags)))
        data, dataset = simulation.cell.clients, simulation.dataset
        order, starts, sizes = map(np.asarray, (data.order, data.starts, data.sizes))
        examples = np.concatenate(
            [order[start : start + size] for start, size in zip(starts, sizes, strict=True)]
        )
        frame = pd.DataFrame({"client": np.repeat(np.arange(len(sizes)), sizes), "example": examples})
        y = dataset.train.y
        return frame.assign(label=dataset.encoding.labels(y[examples])) if y.ndim == 1 else frame


def load_run(folder: str | Path) -> RunResult:
    """Read a stored run, as far as it has been trained. A stale run raises a warning.

    Args:
        folder: The folder of a run, or one under a sweep's `runs`.
    """
    with _calling():
        folder = Path(folder).expanduser()
        if _read_runs(folder)[0].folder != folder:
            raise UserError(f"{folder} holds a sweep; use load_sweep, or name a folder under its runs")
        return _read_run(folder, folder)


def load_sweep(folder: str | Path) -> SweepResult:
    """Read every run in a folder, without importing the code of any. Stale and damaged runs raise a warning.

    Args:
        folder: The folder of a sweep, a leaderboard, an audit or a single run.
    """
    with _calling():
        runs = _read_runs(folder)
        return SweepResult(_results(runs), Path(folder).expanduser(), runs)


def read_settings(
    config: str | Path | None,
    out: str | Path | None,
    flags: Mapping[str, Any],
    others: tuple[str, ...] = ("grid",),
) -> tuple[dict[str, Any], Path | None]:
    """A config's settings and the folder to write to. Users' modules beside it become importable."""
    if not isinstance(config, str | os.PathLike | None):
        raise UserError(f"a {type(config).__name__} is no config file; pass settings as keywords")
    path, folder = (None if one is None else Path(one).expanduser() for one in (config, out))
    path = path / storage.CONFIG_FILE if path is not None and path.is_dir() else path
    if path is not None and path.suffix.lower() == ".json":
        return stored_settings(
            path, expand_grid({}, {k: flags[k] for k in flags if "." not in k})[0].settings
        ), folder
    # They go last on the path, so that a stray flax.py there cannot shadow the library.
    places = [Path.cwd()] if path is None else [path.resolve().parent, Path.cwd()]
    sys.path += [place for place in dict.fromkeys(map(str, places)) if place not in sys.path]
    settings = {} if path is None else read_config_file(path, others)
    stored_out = settings.pop("out", None)
    if stored_out is not None and not isinstance(stored_out, str):
        raise UserError(f"out = {stored_out!r} is not a folder's name; put one in quotes")
    return settings, folder or (Path(stored_out).expanduser() if stored_out else None)


def default_folder(settings: Mapping[str, Any]) -> Path:
    """Where `jaxrobust run` keeps the run with these settings, unless it is told."""
    return Shelf(Path(storage.RUNS_FOLDER)).folder_of(resolve(_config_of(settings)))


def _config_of(settings: Mapping[str, Any]) -> RunConfig:
    """The config of a single run, which is a grid's only cell."""
    return make_config(expand_grid(settings, {})[0].settings)


@contextlib.contextmanager
def _calling(progress: bool = False) -> Iterator[None]:
    """Speak to a Python caller, and leave the process as it was. A command owns its process, and prints."""
    if console.is_command():
        yield
        return
    with contextlib.ExitStack() as undo:
        undo.callback(_restore_path, Counter(sys.path))
        undo.enter_context(console.sparing_logging())
        undo.enter_context(console.as_python_call(progress))
        try:
            yield
        except UserError as error:
            error.args = (console.with_keywords(str(error)),)
            raise


def _restore_path(before: Counter[str]) -> None:
    """Only take away, so that calls in several threads cannot put back each other's entries."""
    for index in reversed(range(len(sys.path))):
        if sys.path.count(sys.path[index]) > before[sys.path[index]]:
            del sys.path[index]


@contextlib.contextmanager
def _folder(out: Path | None) -> Iterator[Path]:
    if out is not None:
        yield out
    else:
        with tempfile.TemporaryDirectory(prefix="jaxrobust-") as temporary:
            yield Path(temporary)


def _read_run(folder: Path, out: Path | None) -> RunResult:
    config = hosts.on_writer(storage.read_config, folder)
    metrics = hosts.on_writer(storage.read_metrics, folder, config["rounds"])
    final = None
    with contextlib.suppress(UserError):  # Whoever asks for the model is told.
        # It is read at once, since the folder may be deleted, or its run given more rounds.
        final = models.read(folder) if hosts.is_writer() else None
    return RunResult(pd.DataFrame(metrics), StoredRun(folder, config, metrics).settings, out, final)


def _read_runs(folder: str | Path) -> list[StoredRun]:
    runs = results.read_runs(folder)
    for fault in [] if console.is_command() else results.faults(runs):  # A command's tables say so.
        console.caution(fault)
    return runs


def _planned(
    cells: Sequence[GridCell],
    folder: Path,
    dry_run: bool,
    shard: str,
    width: Any,
    retrain_stale: bool,
    keep_models: bool = False,
) -> Sweep:
    part, width = parse_shard(shard), _count("width", width)
    return Sweep(cells, folder, part, width, retrain_stale, keep_models, will_train=not dry_run)


def _count(name: str, value: Any) -> int | None:
    value = objects.plain(value)
    if value is not None and not (type(value) is int and value > 0):
        raise UserError(f"{name} must be a whole number above 0, got {value!r}")
    return value


def _trained(
    work: Sweep,
    folder: Path,
    read: Callable[[Path, Plan], list[Any]],
    as_frame: Callable[[list[Any]], pd.DataFrame],
) -> list[Any]:
    """Train a sweep and read it. Even if some runs have failed, the others are read."""
    try:
        work.train()
    except SweepFailed as failure:
        failure.results = as_frame(hosts.on_writer(read, folder, work.plan))
        raise
    return hosts.on_writer(read, folder, work.plan)


def _entries(
    config: str | Path | None,
    rule: Any,
    attack: Any,
    out: str | Path | None,
    settings: Mapping[str, Any],
    others: tuple[str, ...] = ("grid",),
) -> tuple[dict[str, Any], list[Any], list[Any], Path | None]:
    """What a user changes of a preset: the settings, the further rules and attacks, and the folder."""
    flags = known_keys(settings, (*_OF_A_SWEEP, "preset", "only", "seeds"))
    filed, out = read_settings(config, out, flags, others)
    rules, attacks = (
        [objects.spelt(name, one) for one in listed({name: objects.plain(stages) or []}, name)]
        for name, stages in (("rule", rule), ("attack", attack))
    )
    return filed | flags, rules, attacks, out


def _compared(
    design: Design,
    publish: Callable[[Path, Verdict], Published],
    out: Path | None,
    dry_run: bool,
    shard: str,
    width: int | None,
    retrain_stale: bool,
) -> ComparisonResult:
    with _folder(out) as folder:
        work = Comparison(design, folder, parse_shard(shard), _count("width", width), retrain_stale)
        if dry_run:
            return ComparisonResult(_listing(*work.planned()))
        records, details = work.carry_out(publish) or ([], {})
    result = ComparisonResult(_table(records))
    for name in result._metadata:
        setattr(result, name, _table(details.get(name, [])))
    if work.failures:
        failure = SweepFailed("\n".join(work.failures))
        failure.results = result
        raise failure
    return result


def _listing(*sweeps: Sweep) -> pd.DataFrame:
    return _frame(
        [
            {"run_id": one.id, "status": "unfinished" if one.id in work.unfinished else "finished"}
            | one.config.model_dump()
            for work in sweeps
            for one in sorted(work.plan.runs, key=lambda one: work.plan.order.index(one.folder_name))
        ]
    )


def _results(runs: Sequence[StoredRun], history: bool = False) -> pd.DataFrame:
    folders = {one.run_id: {"data_dir": one.config.get("data_dir")} for one in runs}
    return _frame([row | folders[row["run_id"]] for row in results.records(runs, history=history)])


def _frame(records: Sequence[dict[str, Any]]) -> pd.DataFrame:
    """Runs or their evaluations, with their stages' arguments as further columns."""
    of_run = {record["run_id"]: record for record in records}
    columns = {identity: argument_columns(record) for identity, record in of_run.items()}
    return pd.DataFrame([record | columns[record["run_id"]] for record in records])


def _table(records: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    """A table as its CSV file has it, in which a label is plain text and a missing number is NaN."""

    def plain(value: Any) -> Any:
        return np.nan if value is None else value[:] if isinstance(value, str) else value

    return pd.DataFrame([{key: plain(value) for key, value in record.items()} for record in records])

"""Reads what runs and sweeps have written, and keeps a sweep's results.csv."""

import contextlib
import csv
import dataclasses
import functools
import math
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from jaxrobust.experiments.errors import UserError
from jaxrobust.experiments.settings import cohorts
from jaxrobust.experiments.settings.config import DEFAULTS, SETTINGS
from jaxrobust.experiments.settings.syntax import NONE, within
from jaxrobust.experiments.settings.tolerance import is_past_bound
from jaxrobust.experiments.store import staleness, storage
from jaxrobust.experiments.store.locks import locked
from jaxrobust.experiments.store.rounds import RoundRecord, read_rounds
from jaxrobust.experiments.store.score import Score
from jaxrobust.experiments.store.tally import idle_rounds

_ALWAYS_SHOWN = (
    *("dataset", "model", "split", "clients", "byzantine", "attack", "knowledge", "rule"),
    *("rounds", "local_steps", "batch_size", "lr", "momentum", "seed"),
)
_MEND = "Restore the file, or repeat the command that trained the run."


@dataclasses.dataclass(frozen=True)
class StoredRun:
    """A run as far as it has been trained. `metrics` has a row for each evaluation, or none if it is damaged."""

    folder: Path
    config: dict[str, Any]  # Empty if that is the file which is damaged.
    metrics: list[dict[str, Any]]
    damage: str | None = None
    stale: dict[str, str] = dataclasses.field(default_factory=dict)  # What has changed, and its old checksum.

    @property
    def run_id(self) -> str:
        return str(self.config.get("run_id", self.folder.name))

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        settings = {
            key: self.config[key] for key in self.config if key not in (*storage.NOT_SETTINGS, "data_dir")
        }
        if settings.get("attack_rounds"):
            settings["attack_rounds"] = within(settings["attack_rounds"], settings["rounds"])
        return settings

    @functools.cached_property
    def idle_rounds(self) -> int:
        """The rounds in which Byzantine clients took part, but were too few for their attack and so were honest."""
        is_possible = self.has_ended and self.config["attack"] != NONE and cohorts.is_irregular(self.config)
        return idle_rounds(self.config, self.rounds())[0] if is_possible else 0

    @property
    def is_past_bound(self) -> bool:
        """Whether the attack was more than the rule tolerates, so that the run is no verdict on the rule."""
        return bool(self.config) and is_past_bound(self.config)

    @property
    def score(self) -> Score:
        return Score.of(self.config)

    @property
    def versions(self) -> dict[str, str]:
        return storage.versions_in(self.config)

    @property
    def has_ended(self) -> bool:
        return bool(self.metrics) and self.metrics[-1]["round"] == self.config["rounds"]

    @property
    def status(self) -> Literal["finished", "diverged", "unfinished", "damaged"]:
        if not self.has_ended:
            return "damaged" if self.damage else "unfinished"
        is_finite = all(math.isfinite(self.metrics[-1][key]) for key in ("train_loss", self.score.test))
        return "finished" if is_finite else "diverged"

    def weights(self) -> list[dict[str, Any]]:
        return storage.read_numbers(self.folder / storage.WEIGHTS_FILE)

    def rounds(self) -> list[RoundRecord]:
        return read_rounds(self.folder)


def load_results(folder: str | Path, *, history: bool = False) -> list[dict[str, Any]]:
    """Read the results of a run or a sweep as records that `pandas.DataFrame` accepts.

    An unfinished or damaged run has no final metrics, so that it cannot slip into an average. A stale run, whose
    code or data file has changed since it began, keeps its metrics. Stale and damaged runs raise a warning. A score
    that is not finite is given as the worst infinity, because pandas would skip a NaN.

    Args:
        folder: The folder of a run or of a sweep.
        history: Give a record for each evaluation of each run, and not only for each run's last.

    Returns:
        Dicts with the `run_id`, the `status`, the settings and the metrics. The status is `finished`, `diverged`,
        `unfinished`, `damaged` or `stale`. `past_bound` says whether the attack was more than the rule tolerates.
    """
    runs = read_runs(folder)
    for fault in faults(runs):
        warnings.warn(fault, stacklevel=2)
    return records(runs, history=history)


def records(runs: Sequence[StoredRun], *, history: bool = False) -> list[dict[str, Any]]:
    return [
        {
            "run_id": run.run_id,
            "status": "stale" if run.stale and run.has_ended else run.status,
            **run.settings,
            **metrics,
            "past_bound": run.is_past_bound,
        }
        for run in runs
        for metrics in (run.metrics if history else [run.metrics[-1] if run.has_ended else {}])
    ]


def load_rounds(folder: str | Path) -> list[dict[str, Any]]:
    """Read who took part in each round, and whom the rule rejected, as records for `pandas.DataFrame`.

    A run keeps these records only if its rule rejects clients, if a stage reports a scalar, or if its rounds differ
    in their number of clients or attackers. Stale and damaged runs raise a warning.

    Args:
        folder: The folder of a run or of a sweep.

    Returns:
        A dict for each round of each run, with the `run_id`, the `round`, whether it was `skipped`, and lists of
        client ids. These are the `clients` that were drawn, those that were `absent`, the `attackers` that sent a
        forged update and, if the rule rejects clients, those that it `rejected`. Every scalar in a stage's `info`
        follows as `info_<name>`.
    """
    runs = read_runs(folder)
    for fault in faults(runs):
        warnings.warn(fault, stacklevel=2)
    return [{"run_id": run.run_id, **one.flat()} for run in runs if not run.damage for one in run.rounds()]


def faults(runs: Sequence[StoredRun]) -> list[str]:
    """Notes that tell a reader which of these runs are damaged, and why some are stale."""
    notes = [f"Left out: {run.damage}. {_MEND}" for run in runs if run.damage]
    if stale := [run for run in runs if run.stale]:
        changed = " and ".join(sorted({name for run in stale for name in run.stale}))
        notes.append(f"Stale: {len(stale)} of the runs began before {changed} changed. {staleness.REMEDY}")
    return notes


def unused_settings(runs: Sequence[StoredRun]) -> set[str]:
    """The settings that all these runs leave at their defaults, but for those that every reader wants to know."""
    optional = DEFAULTS.keys() - set(_ALWAYS_SHOWN)
    return {name for name in optional if all(run.config[name] == DEFAULTS[name] for run in runs)}


def read_runs(folder: str | Path) -> list[StoredRun]:
    folder = Path(folder).expanduser()
    # `jaxrobust run` without --out fills a folder named runs, which users then name directly.
    paths = storage.run_folders(folder) or sorted(p.parent for p in folder.glob(f"*/{storage.CONFIG_FILE}"))
    if not paths:
        fault = "holds no run" if folder.is_dir() else "is not a folder"
        raise UserError(f"{folder} {fault}; name the --out folder of a run or a sweep")
    runs = [read_run(path) for path in paths]
    if all(run.damage for run in runs):
        raise UserError(f"{'; '.join(str(run.damage) for run in runs)}. {_MEND}")
    return with_staleness(runs)


def read_run(folder: Path) -> StoredRun:
    config: dict[str, Any] = {}
    try:
        stored = storage.read_config(folder)
        if missing := {"rule", "attack", "seed"} - stored.keys():
            raise storage.Damaged(
                f"{folder / storage.CONFIG_FILE} is damaged (it lacks {', '.join(sorted(missing))})"
            )
        config = stored
        metrics = storage.read_metrics(folder, config["rounds"])
        return StoredRun(folder, config, _with_worst_scores(metrics, config))
    except storage.Damaged as damage:
        return StoredRun(folder, config, [], str(damage))


def _with_worst_scores(metrics: list[dict[str, Any]], config: dict[str, Any]) -> list[dict[str, Any]]:
    """Replace each score that is not finite by the worst infinity. A NaN then only means "not measured"."""
    score = Score.of(config)
    is_validated = any(not math.isnan(row.get(score.validation, math.nan)) for row in metrics)
    if not any(math.isfinite(row[score.test]) for row in metrics):
        # It diverged at once, so its numbers cannot show whether it had validation data.
        is_validated = config.get("validation_fraction") != 0
    columns = (score.test, score.validation) if is_validated else (score.test,)
    return [
        row | {key: score.worst for key in columns if key in row and not math.isfinite(row[key])}
        for row in metrics
    ]


def with_staleness(runs: Sequence[StoredRun]) -> list[StoredRun]:
    changes = staleness.changed_sources([(run.folder, run.config) for run in runs])
    return [dataclasses.replace(run, stale=stale) for run, stale in zip(runs, changes, strict=True)]


class ResultsTable:
    """The results.csv in the folder `out`. Its first rows are the runs whose folders have the names in `order`."""

    def __init__(self, out: Path, order: Sequence[str]) -> None:
        self._out, self._order = out, order
        self._is_written = False

    def write(self) -> None:
        """Write a row for each finished run in the folder, including those of other shards and earlier grids."""
        if not self._out.exists():
            return
        with locked(self._out, wait=True):
            position = {identity: index for index, identity in enumerate(self._order)}
            folders = sorted(
                storage.run_folders(self._out), key=lambda one: position.get(one.name, len(position))
            )
            if rows := _rows(folders):
                storage.write_csv(self._out / storage.RESULTS_FILE, rows)
                self._is_written = True

    def add(self, folders: Sequence[Path]) -> None:
        """Append the rows of runs that have just finished. The whole table is written only if it has to be."""
        if not self._append(_rows(folders)):
            self.write()

    def _append(self, rows: Sequence[dict[str, Any]]) -> bool:
        path = self._out / storage.RESULTS_FILE
        with locked(self._out, wait=True):
            text = path.read_bytes() if path.exists() else b""
            columns = next(csv.reader([text.partition(b"\n")[0].decode(errors="replace")]))
            if not text.endswith(b"\n") or any(row.keys() - set(columns) for row in rows):
                return False
            # Another shard may have listed a run already. A stale row stays until the sweep's last write.
            new = [row for row in rows if f"\n{row['run_id']},".encode() not in text]
            if len(new) < len(rows) and not self._is_written:
                return False  # The earlier sweep's table does not mark its rows as stale.
            storage.append_csv(path, columns, new, synced=False)  # Any later sweep writes the table anew.
        return True


def _last_of(folder: Path) -> StoredRun:
    """The run with only its last metrics. Each of a process's sweeps lists the folder, but reads only what is new."""
    stamps = []
    for name in (storage.CONFIG_FILE, storage.PROGRESS_FILE, *storage.TABLES):
        with contextlib.suppress(FileNotFoundError):
            status = os.stat(f"{folder}/{name}")  # noqa: PTH116  pathlib would take longer than the call.
            stamps.append((name, status.st_ino, status.st_size, status.st_ctime_ns))
    return _read_last(folder, *stamps)


@functools.lru_cache(maxsize=2**14)
def _read_last(folder: Path, *stamps: object) -> StoredRun:
    run = read_run(folder)
    return dataclasses.replace(run, metrics=run.metrics[-1:])


def _rows(folders: Sequence[Path]) -> list[dict[str, Any]]:
    runs = with_staleness([run for run in map(_last_of, folders) if run.has_ended])
    any_stale = any(run.stale for run in runs)
    return [
        {key: run.config.get(key) for key in ("run_id", *SETTINGS)}
        | run.metrics[-1]
        | {"past_bound": run.is_past_bound}
        | ({"stale": "; ".join(f"{name} has changed" for name in run.stale)} if any_stale else {})
        for run in runs
    ]

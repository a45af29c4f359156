"""A run's folder while it trains: the lock, the rows so far and the checkpoints."""

import contextlib
import fcntl
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxrobust.experiments import checkpoints, storage
from jaxrobust.experiments.config import SETTINGS, RunConfig
from jaxrobust.experiments.console import say
from jaxrobust.experiments.errors import UserError
from jaxrobust.experiments.provenance import versions

CHECKPOINTS_FOLDER = "checkpoints"


class FolderInUse(UserError):
    """Another process is training this run."""


@contextlib.contextmanager
def locked(folder: Path, *, wait: bool = False) -> Iterator[None]:
    """Hold a folder's lock. The system frees it when the process ends, however it ends."""
    with (folder / ".lock").open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            raise FolderInUse(f"another process is training {folder}; wait for it, or stop it") from None
        yield


class Journal:
    """Keeps one run's files so that, wherever the process stops, the run can go on from them."""

    def __init__(self, folder: Path, config: RunConfig, run_id: str, *, keep_final_state: bool) -> None:
        self.folder, self.config, self.run_id = folder, config, run_id
        self._keep_final_state = keep_final_state
        self._checkpoints = folder / CHECKPOINTS_FOLDER
        self._metrics: list[dict[str, Any]] = []
        self._weights: list[dict[str, Any]] = []
        self._last_saved = 0

    def final_metrics(self) -> dict[str, Any] | None:
        """The run's result if it has finished. Refuses a folder whose files are not this run's."""
        if (self.folder / storage.CONFIG_FILE).exists():
            self._check_same_run(storage.read_config(self.folder))
            return storage.final_metrics(self.folder)
        if self.folder.exists() and not self.folder.is_dir():
            raise UserError(f"{self.folder} is a file; give --out a folder")
        for name in (storage.METRICS_FILE, storage.WEIGHTS_FILE, storage.RESULTS_FILE, CHECKPOINTS_FOLDER):
            if (self.folder / name).exists():
                raise UserError(f"{self.folder} holds {name}, which is not this run's; choose another --out")
        return None

    def _check_same_run(self, stored: Mapping[str, Any]) -> None:
        if stored["run_id"] != self.run_id:
            ours = self.config.model_dump()
            changes = [
                f"{key} is {stored.get(key)} there and {ours[key]} here"
                for key in SETTINGS
                if key != "data_dir" and stored.get(key) != ours[key]
            ]
            difference = "; ".join(changes) or "the data file has changed"
            raise UserError(f"{self.folder} holds another run ({difference}); choose another --out")

    def claim(self, held: contextlib.ExitStack) -> bool:
        """Lock the folder until `held` closes. False if the run turns out to have finished."""
        self.folder.mkdir(parents=True, exist_ok=True)
        held.enter_context(locked(self.folder))
        if self.final_metrics() is not None:
            return False
        for leftover in self.folder.glob(f".*{storage.PARTIAL_SUFFIX}"):
            leftover.unlink()
        if not (self.folder / storage.CONFIG_FILE).exists():
            settings = {"run_id": self.run_id, **self.config.model_dump(), "versions": versions(self.config)}
            storage.write_config(self.folder, settings)
        return True

    def resume(self, fresh: Any) -> tuple[int, Any]:
        """The round and the state of the newest sound checkpoint, or else 0 and `fresh`."""
        metrics = storage.read_numbers(self.folder / storage.METRICS_FILE)
        weights = storage.read_numbers(self.folder / storage.WEIGHTS_FILE)
        evaluated = {row["round"] for row in metrics}
        for round_ in checkpoints.saved_rounds(self._checkpoints):
            if round_ not in evaluated or round_ > len(weights):
                continue  # The process stopped between the checkpoint and its rows.
            try:
                state = checkpoints.restore(self._checkpoints, round_, fresh)
            except checkpoints.DamagedCheckpoint as damage:
                say(f"The checkpoint {self._checkpoints}/{round_} is damaged: {damage}. Going further back.")
                continue
            say(f"Resuming {self.folder} after round {round_}.")
            self._metrics = [row for row in metrics if row["round"] <= round_]
            self._weights, self._last_saved = weights[:round_], round_
            return round_, state
        return 0, fresh

    def add_rounds(self, weights: np.ndarray, byzantine_weights: np.ndarray) -> None:
        for shares, byzantine in zip(weights, byzantine_weights, strict=True):
            row = {"byzantine_weight": byzantine} | {f"slot_{i}": share for i, share in enumerate(shares)}
            rounded = {column: float(f"{value:.6g}") for column, value in row.items()}
            self._weights.append({"round": len(self._weights) + 1} | rounded)

    @property
    def train_seconds(self) -> float:
        return float(self._metrics[-1]["train_seconds"]) if self._metrics else 0.0

    def record(self, metrics: dict[str, Any], state: Any = None) -> None:
        """Add a row of metrics, with a checkpoint if `state` is given."""
        round_ = metrics["round"]
        finished = round_ == self.config.rounds
        if finished or state is not None:
            storage.write_csv(self.folder / storage.WEIGHTS_FILE, self._weights)
        saving = state is not None and (self._keep_final_state or not finished)
        if saving:
            checkpoints.save(self._checkpoints, round_, state)
        # This comes last: the row is what makes a checkpoint count, and the last row a run finished.
        # A resumed run may have a column from an older release that this one cannot vouch for.
        earlier = [{key: row[key] for key in row if key in metrics} for row in self._metrics]
        self._metrics = [*earlier, metrics]
        storage.write_csv(self.folder / storage.METRICS_FILE, self._metrics)
        if saving:
            checkpoints.keep_only(self._checkpoints, [round_] if finished else [self._last_saved, round_])
            self._last_saved = round_
        elif finished:
            shutil.rmtree(self._checkpoints, ignore_errors=True)

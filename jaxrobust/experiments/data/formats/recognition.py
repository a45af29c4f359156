"""Tells the format of a user's file or folder."""

from pathlib import Path

from jaxrobust.experiments.data import arrays
from jaxrobust.experiments.data.examples import TASKS, Dataset
from jaxrobust.experiments.data.formats import readers
from jaxrobust.experiments.data.options import Options


def load_path(path: Path, options: Options) -> Dataset:
    options.allow("an .npz file", TASKS)
    keys = arrays.Stored._fields
    stored = arrays.Stored(**readers.read_npz(path, required=keys[:4], optional=keys[4:]))
    return arrays.interpreted(str(path), stored, options.task)

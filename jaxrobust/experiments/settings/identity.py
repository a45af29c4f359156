"""A run's id: a hash of its resolved settings that no later release may change."""

import functools
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxrobust.experiments.settings.config import RunConfig, later_defaults


def run_id(settings: Mapping[str, Any], data_checksum: str | None) -> str:
    """A data file counts by its checksum. A setting that format 1 lacked counts only off its default."""
    later = later_defaults()
    hashed = {
        name: value
        for name, value in settings.items()
        if name in RunConfig.model_fields and name != "data_dir" and (name, value) not in later.items()
    }
    hashed["dataset"] = data_checksum or hashed["dataset"]
    return hashlib.sha256(json.dumps(hashed, sort_keys=True).encode()).hexdigest()[:16]


def data_path(dataset: str, data_dir: str | None) -> Path:
    path = Path(dataset).expanduser()
    return path if path.exists() else Path(data_dir or ".").expanduser() / path


def data_checksum(path: Path) -> str:
    status = path.stat()
    return _checksum(path.resolve(), status.st_ctime_ns, status.st_size)


@functools.cache
def _checksum(path: Path, changed: int, size: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

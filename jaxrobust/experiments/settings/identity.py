"""A run's id: a hash of its resolved settings that no later release may change."""

import functools
import hashlib
import io
import json
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxrobust.experiments.data import files
from jaxrobust.experiments.errors import UserError
from jaxrobust.experiments.settings.config import RunConfig, later_defaults

# A sweep asks once for every run, so a folder of many files is not listed again each time.
_MANY_FILES, _TRUSTED_SECONDS = 1000, 60


class _Listed(NamedTuple):
    checksum: str
    stamps: int
    trusted_until: float


_folders: dict[Path, _Listed] = {}


def run_id(settings: Mapping[str, Any], data_checksum: str | None, **checksums: str | None) -> str:
    """A setting that format 1 lacked counts only off its default.

    Files count by their checksums: the data set, and each setting that a keyword names.
    """
    later = later_defaults()
    hashed = {
        name: value
        for name, value in settings.items()
        if name in RunConfig.model_fields and name != "data_dir" and (name, value) not in later.items()
    }
    hashed |= {name: value for name, value in {"dataset": data_checksum, **checksums}.items() if value}
    return hashlib.sha256(json.dumps(hashed, sort_keys=True).encode()).hexdigest()[:16]


def data_path(dataset: str, data_dir: str | None) -> Path:
    return files.located(dataset, data_dir)


def data_checksum(path: Path) -> str:
    """Of a file's bytes, or of the names and bytes of a folder's visible files."""
    try:
        if path.is_dir():
            return _folder_checksum(path.resolve())
        status = path.stat()
        return _checksum(path.resolve(), status.st_ctime_ns, status.st_size)
    except PermissionError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}; check its permissions") from None


def _folder_checksum(folder: Path) -> str:
    known = _folders.get(folder)
    if known and time.monotonic() < known.trusted_until:
        return known.checksum
    listing = [
        (file.path, file.stat().st_size, file.stat().st_ctime_ns) for file in files.files_under(folder)
    ]
    stamps = hash(tuple(listing))
    checksum = known.checksum if known and known.stamps == stamps else _contents_checksum(folder, listing)
    trusted_for = _TRUSTED_SECONDS if len(listing) > _MANY_FILES else 0
    _folders[folder] = _Listed(checksum, stamps, time.monotonic() + trusted_for)
    return checksum


def _contents_checksum(folder: Path, listing: list[tuple[str, int, int]]) -> str:
    digest = hashlib.sha256()
    for path, size, _ in listing:
        name = path.removeprefix(str(folder)).replace(os.sep, "/")
        digest.update(os.fsencode(f"{name}\0{size}\0"))
        with io.FileIO(path) as file:
            while block := file.read(1 << 16):
                digest.update(block)
    return digest.hexdigest()


@functools.cache
def _checksum(path: Path, changed: int, size: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

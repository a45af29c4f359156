"""The files of a run and of a sweep. A reader sees each one whole or not at all."""

import csv
import io
import json
import os
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jaxrobust.experiments.config import later_defaults
from jaxrobust.experiments.errors import UserError

FORMAT_VERSION = 1

CONFIG_FILE = "config.json"
METRICS_FILE = "metrics.csv"
WEIGHTS_FILE = "weights.csv"
RESULTS_FILE = "results.csv"
RUNS_FOLDER = "runs"
PARTIAL_SUFFIX = ".partial"

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace `path` in one step, so that a crash or a full disk leaves the old file as it was."""
    # A name of its own, since the shards of a sweep all write results.csv.
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def csv_text(rows: Iterable[Mapping[str, Any]]) -> str:
    """Rows as CSV with the union of their columns. A spreadsheet reads no text as a formula."""
    rows = list(rows)
    columns = list(dict.fromkeys(column for row in rows for column in row))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_as_cell, columns))
    writer.writerows([_as_cell(row.get(column)) for column in columns] for row in rows)
    return text.getvalue()


def _as_cell(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value


def write_csv(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    write_atomically(path, csv_text(rows))


def read_numbers(path: Path) -> list[dict[str, Any]]:
    """The rows of metrics.csv or weights.csv as ints and floats; none if the file is not there yet."""
    if not path.exists():
        return []
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            return [
                {"round": int(row["round"])} | {column: _as_number(cell) for column, cell in row.items()}
                for row in csv.DictReader(file)
            ]
    except (ValueError, TypeError, KeyError, AttributeError, csv.Error) as error:
        raise UserError(f"{path} is damaged ({error!r}); delete its folder and run it again") from None


def _as_number(cell: str) -> int | float:
    return int(cell) if cell.isdecimal() else float(cell)


def write_config(folder: Path, config: Mapping[str, Any]) -> None:
    stored = {"format_version": FORMAT_VERSION, **config}
    write_atomically(folder / CONFIG_FILE, json.dumps(stored, indent=2) + "\n")


def read_config(folder: Path) -> dict[str, Any]:
    """A run's config.json, refused unless this release knows its format. Later settings get their defaults."""
    path = folder / CONFIG_FILE
    try:
        config = json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}); restore it or use another folder") from None
    if not isinstance(config, dict) or not {"format_version", "run_id", "rounds"} <= config.keys():
        raise UserError(f"{path} was not written by jaxrobust; use another folder")
    if config["format_version"] != FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {config['format_version']}, and this release reads "
            f"version {FORMAT_VERSION}; upgrade jaxrobust"
        )
    return config | {name: value for name, value in later_defaults().items() if name not in config}


def versions_in(config: Mapping[str, Any]) -> dict[str, str]:
    versions = config.get("versions")
    return {name: str(value) for name, value in versions.items()} if isinstance(versions, dict) else {}


def final_metrics(folder: Path) -> dict[str, Any] | None:
    """The last row of a finished run's metrics, or None while the run is unfinished."""
    rows = read_numbers(folder / METRICS_FILE)
    return rows[-1] if rows and rows[-1]["round"] == read_config(folder)["rounds"] else None


def run_folders(folder: Path) -> list[Path]:
    """The folder itself if it is a run's, and otherwise the runs of the sweep that it holds."""
    if (folder / CONFIG_FILE).exists():
        return [folder]
    return sorted(path.parent for path in (folder / RUNS_FOLDER).glob(f"*/{CONFIG_FILE}"))

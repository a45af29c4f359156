import csv
import errno
import io
import json
import math
import os

import pytest

from jaxrobust.experiments.errors import UserError
from jaxrobust.experiments.store import storage


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    storage.write_atomically(tmp_path / "file", "old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        storage.write_atomically(tmp_path / "file", "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_text_is_never_a_formula_and_numbers_stay_numbers():
    text = storage.csv_text([{"name": "=1+1", "value": -1.5}, {"name": 'a,"b"', "extra": 2}])
    assert list(csv.reader(io.StringIO(text))) == [
        ["name", "value", "extra"],
        ["'=1+1", "-1.5", ""],
        ['a,"b"', "", "2"],
    ]


def test_numbers_come_back_exactly(tmp_path):
    rows = [{"round": 3, "loss": 0.1 + 0.2, "worst": -math.inf, "bytes": 2**60 + 1}]
    storage.write_csv(tmp_path / "metrics.csv", rows)
    assert storage.read_numbers(tmp_path / "metrics.csv") == rows


def test_a_cut_table_is_called_damaged(tmp_path):
    (tmp_path / "metrics.csv").write_text("round,loss\n1,0.5\n2")
    with pytest.raises(UserError, match="damaged"):
        storage.read_numbers(tmp_path / "metrics.csv")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not valid JSON"),
        ("[]", "not written by jaxrobust"),
        (json.dumps({"format_version": 2, "run_id": "a", "rounds": 1}), "upgrade jaxrobust"),
    ],
)
def test_configs_of_other_programs_and_releases_are_refused(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(UserError, match=message):
        storage.read_config(tmp_path)

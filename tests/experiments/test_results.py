import math

import pandas as pd
import pytest

from jaxrobust.experiments.errors import UserError
from jaxrobust.experiments.presentation.panels import arrange
from jaxrobust.experiments.report.contents import main_tables
from jaxrobust.experiments.store.results import ResultsTable, load_results, read_runs
from tests.experiments.stored_runs import write_run


def test_results_load_into_pandas_and_unfinished_runs_have_no_score(tmp_path):
    write_run(tmp_path, [0.1, 0.2, 0.9], seed=0)
    write_run(tmp_path, 0.1, seed=1, loss=math.nan)
    write_run(tmp_path, [0.3], seed=2)
    write_run(tmp_path, [], seed=3)
    final = pd.DataFrame(load_results(tmp_path)).sort_values("seed")
    assert final.status.tolist() == ["finished", "diverged", "unfinished", "unfinished"]
    assert final.test_accuracy.mean() == pytest.approx(0.5)
    history = pd.DataFrame(load_results(str(tmp_path), history=True))
    assert history.groupby("seed")["round"].apply(list).to_dict() == {
        0: [10, 20, 30],
        1: [10, 20, 30],
        2: [10],
    }


def test_a_run_its_parent_and_its_sweep_load_alike(tmp_path):
    run = write_run(tmp_path)
    assert load_results(run) == load_results(run.parent) == load_results(tmp_path)
    assert load_results(run)[0]["test_accuracy"] == 0.6


def test_the_table_has_a_retrained_runs_result_before_its_sweep_ends(tmp_path):
    folder = write_run(tmp_path, 0.25)
    ResultsTable(tmp_path, []).write()
    (folder / "metrics.csv").write_text((folder / "metrics.csv").read_text().replace("0.25", "0.875"))
    ResultsTable(tmp_path, []).add([folder])
    assert pd.read_csv(tmp_path / "results.csv")["test_accuracy"].tolist() == [0.875]


def test_a_wrong_folder_is_explained(tmp_path):
    with pytest.raises(UserError, match="holds no run"):
        load_results(tmp_path)
    with pytest.raises(UserError, match="is not a folder"):
        load_results(tmp_path / "absent")
    (write_run(tmp_path) / "metrics.csv").write_text("round,train_loss\n30,1\n")
    with pytest.raises(UserError, match="lack test_accuracy"):
        load_results(tmp_path)


@pytest.mark.parametrize("name", ["metrics.csv", "weights.csv", "config.json"])
def test_no_cut_of_a_stored_file_gives_a_number_or_stops_the_others(tmp_path, name):
    write_run(tmp_path, 0.5, seed=0)
    file = write_run(tmp_path, 0.75, seed=1) / name
    whole = file.read_bytes()
    for size in {*range(60), *range(len(whole) - 120, len(whole.rstrip()))}:
        file.write_bytes(whole[:size])
        sound, cut = sorted(read_runs(tmp_path), key=lambda run: run.folder == file.parent)
        assert (sound.status, cut.has_ended) == ("finished", False)
        assert str(file) in str(cut.damage) or (name == "metrics.csv" and whole[:size].endswith(b"\n"))


def test_damaged_runs_are_named_and_the_others_reported(tmp_path):
    write_run(tmp_path, 0.5, seed=0)
    files = [write_run(tmp_path, seed=1) / "metrics.csv", write_run(tmp_path, seed=2) / "config.json"]
    for file in files:
        file.write_bytes(file.read_bytes()[:-4])
    [table] = main_tables(arrange(read_runs(tmp_path)))
    assert table.rows == [["mean", "50.0 (1 damaged)"]]
    assert all(any(f"{file} is damaged" in note for note in table.notes) for file in files)
    with pytest.warns(UserWarning, match="is damaged"):
        final = pd.DataFrame(load_results(tmp_path))
    assert (sorted(final.status), final.test_accuracy.mean()) == (["damaged", "damaged", "finished"], 0.5)

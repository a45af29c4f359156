"""Tables, plots and the console under scores other than accuracy."""

import io
import json
import math
import uuid

import matplotlib as mpl
import numpy as np
import pandas as pd
import pytest
from markdown_it import MarkdownIt

from jaxrobust.experiments.errors import UserError
from jaxrobust.experiments.presentation import formats
from jaxrobust.experiments.presentation.canvas import STYLE, Scale
from jaxrobust.experiments.presentation.formats import html_table, latex
from jaxrobust.experiments.presentation.panels import Measure, Spread, arrange
from jaxrobust.experiments.report import contents
from jaxrobust.experiments.report.contents import figures, summary_records
from jaxrobust.experiments.runner import wording
from jaxrobust.experiments.store import storage
from jaxrobust.experiments.store.results import load_results, read_runs
from jaxrobust.experiments.store.score import Score
from tests.experiments.stored_runs import DEFAULTS, write_run

RMSE, PERPLEXITY, R2 = Score("rmse", False), Score("perplexity", False), Score("r2", True)
NAN, INF = math.nan, math.inf


def write_scored(sweep, test, *, val=None, score=RMSE, **settings):
    """A run that is evaluated every ten rounds. A single number stands for three equal ones."""
    folder = sweep / "runs" / uuid.uuid4().hex
    folder.mkdir(parents=True)
    settings = DEFAULTS | settings
    byzantine = settings["byzantine"]
    derived = {"clients_per_round": 6, "byzantine_per_round": byzantine, "tolerate": byzantine}
    storage.write_config(folder, {"run_id": folder.name, **derived, **settings, "score": score.stored()})
    test, val = (one if isinstance(one, list) else [one] * 3 for one in (test, test if val is None else val))
    rows = [
        {"round": 10 * i, "train_loss": 1.0, score.validation: v, score.test: t}
        for i, (v, t) in enumerate(zip(val, test, strict=True), 1)
    ]
    storage.write_csv(folder / "metrics.csv", rows)
    return folder


def tables_of(folder):
    layout = arrange(read_runs(folder))
    return {table.title: table for table in (*contents.main_tables(layout), *contents.further_tables(layout))}


def summary_of(folder):
    return pd.read_csv(io.StringIO(storage.csv_text(summary_records(arrange(read_runs(folder))))))


def figures_of(folder):
    with mpl.rc_context(STYLE):
        return dict(figures(arrange(read_runs(folder))))


@pytest.mark.parametrize(("score", "good", "bad"), [(RMSE, 1.0, 2.0), (R2, -1.0, -2.0)])
def test_better_follows_the_direction_and_nan_is_worst(score, good, bad):
    pairs = [(good, bad), (score.worst, NAN), (bad, good), (good, good), (NAN, bad), (NAN, NAN)]
    assert [score.is_better(*pair) for pair in pairs] == [True, True, False, False, False, False]


@pytest.mark.parametrize("stored", [None, "rmse", {"name": "rmse"}, {"name": "a", "higher_is_better": "no"}])
def test_a_malformed_score_is_a_damaged_config(tmp_path, stored):
    file = write_scored(tmp_path, 1.0) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"score": stored}))
    with pytest.raises(storage.Damaged, match=r"config\.json is damaged \(its score"):
        storage.read_config(file.parent)


def test_metrics_must_hold_the_runs_own_score(tmp_path):
    (write_scored(tmp_path, 1.0) / "metrics.csv").write_text("round,train_loss,test_accuracy\n30,1,1\n")
    with pytest.raises(UserError, match="lack test_rmse"):
        load_results(tmp_path)


@pytest.mark.parametrize(
    ("score", "title", "worst", "note"),
    [
        (RMSE, "Test RMSE", "30.00 ± 14.14", "Lower is better."),
        (R2, "Test r2", "2.000 ± 1.414", "Higher is better."),
    ],
)
def test_the_worst_case_follows_the_direction(tmp_path, score, title, worst, note):
    for attack, values in {"alie": [1.0, 3.0], "ipm": [20.0, 40.0]}.items():
        for seed, value in enumerate(values):
            write_scored(tmp_path, value, score=score, attack=attack, seed=seed)
    table = tables_of(tmp_path)[title]
    assert table.rows == [["mean", "2.000 ± 1.414", "30.00 ± 14.14", worst]]
    assert note in table.notes


@pytest.mark.parametrize("lost", [NAN, INF])
@pytest.mark.parametrize(("score", "worst"), [(PERPLEXITY, INF), (R2, -INF)])
def test_a_diverged_seed_is_the_worst_everywhere(tmp_path, score, worst, lost):
    for attack, seed, last in [("alie", 0, 9.0), ("alie", 1, 9.0), ("ipm", 0, 5.0), ("ipm", 1, lost)]:
        write_scored(tmp_path, [5.0, 5.0, last], score=score, attack=attack, seed=seed)
    found, entry = tables_of(tmp_path), f"{worst} (1 diverged)"
    assert found[f"Test {score.name}"].rows == [["mean", "9.000 ± 0.000", entry, entry]]
    assert found[f"Test {score.name} at the best round"].rows[0][2] == f"5.000 ± 0.000 at 10; final {entry}"
    summary = summary_of(tmp_path)
    assert summary[f"{score.test}_mean"].tolist() == [9, worst]
    assert summary[f"worst_case_{score.test}"].tolist() == [worst, worst]
    assert pd.DataFrame(load_results(tmp_path))[score.test].mean() == worst


def test_validation_chooses_the_lowest_error_and_counts_a_diverged_rate_as_tried(tmp_path):
    write_scored(tmp_path, NAN, lr=0.01)
    write_scored(tmp_path, [1.0, 3.0, 4.0], val=[9.0, 2.0, 5.0], lr=0.1)
    write_scored(tmp_path, 0.5, val=6.0, lr=1.0)
    found = tables_of(tmp_path)
    assert found["Test RMSE at the best round: lr=0.1"].rows == [["mean", "3.000 at 20; final 4.000"]]
    best = found["Test RMSE at the best learning rate"]
    assert best.rows == [["mean", "4.000", "lr=0.1"]]
    assert "validation RMSE" in best.notes[1]


def test_divergence_is_not_taken_for_validation_data(tmp_path):
    write_scored(tmp_path, NAN, lr=1.0, validation_fraction=0.0)
    write_scored(tmp_path, [1.0, 2.0, NAN], val=NAN, lr=0.1, validation_fraction=0.0)
    assert not [title for title in tables_of(tmp_path) if "best" in title]


@pytest.mark.parametrize(
    ("values", "text"),
    [
        ([0.0], "0.000"),
        ([0.012345678], "0.01235"),
        ([9.99996], "10.00"),
        ([-54321.2], "-54321"),
        ([1e-5, 3e-5], "2.00e-05 ± 1.41e-05"),
        ([1.5e308, 1.5e308], "1.50e+308"),
    ],
)
def test_scores_keep_their_significant_digits(values, text):
    assert Measure.of(RMSE).text(*Spread.of(values)) == text


def test_scores_never_share_a_table_a_choice_or_a_heatmap(tmp_path):
    write_run(tmp_path, 0.5, rule="krum", byzantine=1)
    write_scored(tmp_path, 7.0, rule="mean", byzantine=2)
    found = tables_of(tmp_path)
    assert found["Test accuracy (%): byzantine=1"].rows == [["krum", "50.0"]]
    assert found["Test RMSE: byzantine=2"].rows == [["mean", "7.000"]]
    assert not [title for title in found if "learning rate" in title]
    assert not [name for name in figures_of(tmp_path) if "heatmap" in name]
    summary = summary_of(tmp_path)[["score", "test_accuracy_mean", "test_rmse_mean"]]
    assert summary.fillna(-1).to_numpy().tolist() == [["accuracy", 0.5, -1], ["rmse", -1, 7]]


@pytest.mark.parametrize("key", ["task", "metric", "loss", "target", "tokens", "dataset"])
def test_a_rule_cannot_tie_what_the_score_measures(tmp_path, key):
    write_scored(tmp_path, 1.0, rule="krum", **{key: "a"})
    write_scored(tmp_path, 2.0, rule="mean", **{key: "b"})
    found = tables_of(tmp_path)
    assert found[f"Test RMSE: {key}=a"].rows == [["krum", "1.000"]]
    assert found[f"Test RMSE: {key}=b"].rows == [["mean", "2.000"]]


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("algorithm", ["fedprox:mu=0.5", "fedprox:mu=10.0", "scaffold"]),
        ("batch_size", [8, 32]),
        ("pretrain_rounds", [0, 50]),
        ("augment", ["none", "crop_flip"]),
    ],
)
def test_settings_that_change_the_work_are_conditions_and_are_not_tuned(tmp_path, key, values):
    for value in values:
        for lr in (0.1, 1.0):
            write_scored(tmp_path, 1.0, lr=lr, **{key: value})
    tuned = [title for title in tables_of(tmp_path) if "learning rate" in title]
    assert tuned == [f"Test RMSE at the best learning rate: {key}={value}" for value in values]


def test_unused_settings_are_not_shown(tmp_path):
    write_run(tmp_path, local_steps=1, local_epochs=2)
    write_scored(tmp_path, 9.0, score=PERPLEXITY, sequence_length=8, local_steps=1, local_epochs=2)
    found = tables_of(tmp_path)
    assert list(found)[:2] == ["Test accuracy (%)", "Test perplexity: sequence_length=8"]
    shown = {key for key, _ in found["Settings of every run"].rows}
    always = {"model", "knowledge", "batch_size", "momentum", "dropout"}
    assert shown - DEFAULTS.keys() == {*always, "local_epochs"}


def test_a_metrics_name_stays_text(tmp_path):
    write_scored(tmp_path, 2.0, score=Score('=<b>$\\x{$,"_a_"%', False))
    table = next(iter(tables_of(tmp_path).values()))
    as_html = "Test =&lt;b&gt;$\\x{$,&quot;_a_&quot;%"
    assert f"<h3>{as_html}</h3>" in html_table(table)
    assert f"<h2>{as_html}</h2>" in MarkdownIt().render(formats.markdown(table))
    assert r'Test =\textless{}b\textgreater{}\$\textbackslash{}x\{\$,"\_a\_"\%.' in latex([table], "a")
    [record] = summary_of(tmp_path).to_dict("records")
    assert (record["score"], record['test_=<b>$\\x{$,"_a_"%_mean']) == ('\'=<b>$\\x{$,"_a_"%', 2)


@pytest.mark.parametrize(
    ("score", "values", "expected"),
    [
        (RMSE, [0.5, 3, NAN, INF], (0.5, 3, "linear")),
        (RMSE, [2, 900, 1e30], (2, 900, "log")),
        (RMSE, [0, 0.01, 50], (0, 50, "symlog")),
        (RMSE, [10], (9, 11, "linear")),
        (RMSE, [INF, 1e300], (-1, 1, "linear")),
        (R2, [0.9, 1e-4, -0.5], (-0.5, 0.9, "linear")),
        (R2, [0.9, -500, -1e20], (-500, 0.9, "symlog")),
    ],
)
def test_a_scale_fits_the_values_and_is_logarithmic_over_decades(score, values, expected):
    scale = Scale.of(Measure.of(score), values)
    assert scale[:3] == expected
    low, high = scale.limits()
    assert low < scale.low < scale.high < high


def test_curves_show_the_score_and_mark_divergence(tmp_path):
    write_scored(tmp_path, [1000.0, 100.0, 10.0], score=PERPLEXITY)
    write_scored(tmp_path, [500.0, 1e30, NAN], score=PERPLEXITY, rule="krum")
    figure = figures_of(tmp_path)["curves"]
    [plot] = figure.axes
    assert (figure.get_suptitle(), plot.get_ylabel()) == ("Test perplexity", "perplexity (lower is better)")
    mean, krum, lost = plot.lines
    np.testing.assert_allclose([mean.get_ydata(), krum.get_ydata()], [[1000, 100, 10], [500, NAN, NAN]])
    assert (lost.get_xdata().tolist(), lost.get_marker()) == ([20, 30], "^")
    assert plot.get_yscale() == "log"
    assert plot.get_ylim() == pytest.approx((10**0.84, 10**3.16))
    assert {"10", "100", "1000"} <= {label.get_text() for label in plot.get_yticklabels()}


def test_the_heatmap_is_black_where_a_run_diverged(tmp_path):
    for byzantine, attack, value in [(1, "alie", 1.0), (1, "ipm", 2.0), (2, "ipm", 4.0), (3, "ipm", NAN)]:
        write_scored(tmp_path, value, byzantine=byzantine, attack=attack)
    plot = figures_of(tmp_path)["heatmap"].axes[0]
    texts = [(text.get_text(), text.get_color()) for text in plot.texts]
    assert texts == [("2.000", "k"), ("4.000*", "w"), ("inf*", "w")]
    [image] = plot.images
    brightest, darkest = mpl.colormaps["viridis"]([1.0, 0.0])
    np.testing.assert_allclose(image.to_rgba(image.get_array())[0], [brightest, darkest, (0, 0, 0, 1)])


@pytest.mark.parametrize(
    ("score", "value", "words"),
    [(Score(), 0.5, "test 50.0%"), (R2, -12.3456, "test r2 -12.35"), (RMSE, NAN, "test RMSE nan")],
)
def test_progress_names_the_score(score, value, words):
    metrics = {"round": 3, "train_loss": 0.25, score.test: value, "backdoor_accuracy": 0.1}
    assert wording.describe(metrics, score) == f"round 3  loss 0.25  {words}  backdoor 10.0%"


def test_the_summary_leads_with_the_score():
    metrics = {"round": 3, "train_loss": 2.0, "train_seconds": 1.0, "test_accuracy": 0.25}
    metrics |= {"val_accuracy": NAN, "test_perplexity": 7.389, "val_perplexity": 8.0}
    assert wording.summary(metrics, PERPLEXITY).splitlines()[:4] == [
        "test perplexity        7.389",
        "validation perplexity  8",
        "test accuracy          25.0%",
        "train loss             2",
    ]
    plain = {key: value for key, value in metrics.items() if "perplexity" not in key}
    assert wording.summary(plain, Score()).splitlines()[:2] == [
        "test accuracy        25.0%",
        "train loss           2",
    ]

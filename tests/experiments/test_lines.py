"""Reports against a numeric setting, such as the breakdown curve."""

import itertools
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from jaxrobust import experiments
from jaxrobust.experiments.errors import UserError
from jaxrobust.experiments.presentation.lines import along
from jaxrobust.experiments.report import contents
from jaxrobust.experiments.store.results import read_runs
from tests.experiments.command_line import cli_fixture  # noqa: F401
from tests.experiments.stored_runs import write_run
from tests.experiments.test_scores import write_scored


def tables_along(folder, x):
    return contents.line_tables(along(read_runs(folder), x))


def plots_along(folder, x):
    _, figure = next(contents.line_figures(along(read_runs(folder), x)))
    return {plot.get_title(): plot for plot in figure.axes}


def write_breakdown(folder, fixed=1, seeds=(0,)):
    """As a sweep stores them: no attack without attackers, and one run where the fixed f is the following one."""
    for byzantine, seed in itertools.product((0, 1, 2), seeds):
        for f, attack in itertools.product({byzantine, fixed}, ("alie", "ipm") if byzantine else ("none",)):
            score = 0.9 - 0.1 * byzantine - 0.01 * f - 0.2 * (attack == "ipm") + 0.02 * seed
            write_run(folder, score, rule=f"cge:f={f}", attack=attack, byzantine=byzantine, seed=seed)


def test_a_following_and_a_fixed_f_are_a_line_each_from_the_run_without_attackers(tmp_path):
    write_breakdown(tmp_path)
    [table] = tables_along(tmp_path, "byzantine")
    assert table.header == ["rule", "attack", "byzantine=0", "byzantine=1", "byzantine=2"]
    assert table.rows == [
        ["cge", "alie", "90.0", "79.0", "68.0"],
        ["cge:f=1", "alie", "89.0", "79.0", "69.0 (past the bound)"],
        ["cge", "ipm", "90.0", "59.0", "48.0"],
        ["cge:f=1", "ipm", "89.0", "59.0", "49.0 (past the bound)"],
        ["cge", "worst case", "90.0", "59.0", "48.0"],
        ["cge:f=1", "worst case", "89.0", "59.0", "49.0 (past the bound)"],
    ]


def test_the_plot_has_means_bands_and_rings(tmp_path):
    write_breakdown(tmp_path, seeds=(0, 1))
    plots = plots_along(tmp_path, "byzantine")
    assert list(plots) == ["ALIE", "IPM", "Worst case"]
    following, fixed, rings = (line.get_xydata() for line in plots["Worst case"].lines)
    np.testing.assert_allclose([following, fixed], [[[0, 91], [1, 60], [2, 49]], [[0, 90], [1, 60], [2, 50]]])
    np.testing.assert_allclose(rings, [[2, 50]])
    assert plots["IPM"].collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(91 + 2**0.5)


@pytest.mark.parametrize("by", ["tolerate", "rule"])
def test_a_fixed_f_alone_is_one_line_that_names_it(tmp_path, by):
    for byzantine in (1, 2):
        fixed = {"tolerate": 2} if by == "tolerate" else {}
        write_run(tmp_path, rule=f"nnm:f=2,cge:f={2 if fixed else byzantine}", byzantine=byzantine, **fixed)
    [[rule, _, *figures]] = tables_along(tmp_path, "byzantine")[0].rows
    assert (rule, figures) == ("nnm:f=2,cge:f=2" if by == "tolerate" else "nnm:f=2,cge", ["60.0"] * 2)


def test_on_a_graph_each_nodes_own_f_is_one_line_and_a_fixed_f_another(tmp_path):
    for byzantine, nodes in ((0, None), (1, "5"), (2, "4/5")):
        graph = {"topology": "complete", "byzantine": byzantine, "byzantine_nodes": nodes}
        graph |= {"attack": "isolation" if byzantine else "none"}
        write_run(tmp_path, 0.8, rule=f"ios:f={byzantine}", node_f="own", **graph)
        write_run(tmp_path, 0.7, rule="ios:f=1", node_f="same", **graph)
    [table] = tables_along(tmp_path, "byzantine")
    assert table.rows == [
        ["ios", "isolation", "80.0", "80.0", "80.0"],
        ["ios:f=1", "isolation", "70.0", "70.0", "70.0 (past the bound)"],
    ]


def test_other_settings_get_tables_of_their_own_unless_they_follow(tmp_path):
    for sampled, byzantine in itertools.product((10, 20), (0, 8, 16)):
        f, attack = byzantine * sampled // 40, "ipm" if byzantine else "none"
        cohort = {"clients": 40, "clients_per_round": sampled, "byzantine_per_round": f, "tolerate": f}
        write_run(
            tmp_path,
            rule=f"cge:f={f}",
            attack=attack,
            byzantine=byzantine,
            lr=0.5 / (1 + byzantine),
            **cohort,
        )
    found = tables_along(tmp_path, "byzantine")
    assert [table.settings for table in found] == [{"clients_per_round": 10}, {"clients_per_round": 20}]
    assert all(table.rows == [["cge", "ipm", "60.0", "60.0", "60.0"]] for table in found)
    assert any("lr is 0.5, " in note for note in found[0].notes)


def test_an_argument_is_plotted_by_its_value_beside_the_rules_that_lack_it(tmp_path):
    for radius, score in ((10.0, 0.5), (1e-05, 0.1), (0.01, 0.8)):
        write_run(tmp_path, score, rule=f"clip:radius={radius},mean")
    write_run(tmp_path, 0.7, rule="median")
    for x in ("rule.radius", "Rule.clip.radius"):
        assert tables_along(tmp_path, x)[0].rows == [
            ["clip,mean", "ipm", "10.0", "80.0", "50.0"],
            ["median", "ipm", "70.0", "70.0", "70.0"],
        ]
    assert plots_along(tmp_path, "rule.radius")["IPM"].get_xscale() != "linear"
    points = experiments.make_report(tmp_path, x="rule.radius").query("rule == 'clip,mean'")
    assert dict(zip(points["rule.radius"], points.test_accuracy_mean, strict=True)) == {
        1e-05: 0.1,
        0.01: 0.8,
        10: 0.5,
    }


def test_every_measure_gets_its_lines_and_a_diverged_run_its_mark(tmp_path):
    for probability in (0.5, 1.0):
        write_run(tmp_path / "a", attack="backdoor", backdoor=probability / 2, attack_probability=probability)
    found = {table.title: table.rows[0][2:] for table in tables_along(tmp_path / "a", "attack-probability")}
    assert found["Backdoor accuracy (%) by attack_probability"] == ["25.0", "50.0"]
    for lr, error in ((0.1, 2.0), (0.2, 3.0), (0.3, math.nan)):
        write_scored(tmp_path / "b", error, lr=lr)
    _, arrows = plots_along(tmp_path / "b", "lr")["IPM"].lines
    assert (arrows.get_marker(), arrows.get_xdata().tolist()) == ("^", [0.3])


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ("byzantin", "give --x byzantine"),
        ("seed", "no setting"),
        ("lr", "give --x byzantine"),
        ("split", "no setting that has two numbers"),
        ("rule.radius", "rule.clip.radius or rule.clipped_mean.radius"),
    ],
)
def test_what_cannot_be_an_axis_is_refused(tmp_path, x, message):
    for byzantine in (1, 2):
        write_run(tmp_path, rule="clip:radius=1.0,clipped_mean:radius=2.0", byzantine=byzantine)
    with pytest.raises(UserError, match=message):
        tables_along(tmp_path, x)


def test_the_command_prints_and_writes_the_lines(cli):
    for byzantine in (0, 1):
        write_run(Path("sweep"), [], byzantine=2 + byzantine)
    write_run(Path("sweep"), byzantine=1)
    assert "Test accuracy (%) by byzantine" in cli("report sweep --x byzantine").out
    assert pd.read_csv("sweep/report/by_byzantine.csv").byzantine.tolist() == [1, 2, 3]
    assert "by_byzantine.png" in Path("sweep/report/report.html").read_text("utf-8")

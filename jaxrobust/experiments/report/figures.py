"""The report's plots. They use no pyplot, so they need no display and leave no global state."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from jaxrobust.experiments.report import clients
from jaxrobust.experiments.report.canvas import colours, draw_strips, label_rows, round_axis, subplots
from jaxrobust.experiments.report.labels import reading_order, titled
from jaxrobust.experiments.report.panels import (
    BACKDOOR,
    HEATMAP_AXES,
    TEST,
    Arrangement,
    Panel,
    Settings,
    TableCell,
    across,
    common_rounds,
    determines,
)
from jaxrobust.experiments.report.tables import MISSING, TITLES
from jaxrobust.experiments.settings.cohorts import most_attackers
from jaxrobust.experiments.settings.resolution import NONE
from jaxrobust.experiments.settings.syntax import parse_rounds
from jaxrobust.experiments.store.results import StoredRun

STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "savefig.dpi": 130,
    "pdf.fonttype": 42,  # Publishers refuse the default Type 3 fonts.
    "text.parse_math": False,  # A dollar sign in a user's name is text.
    "text.usetex": False,
}
_LINE_STYLES = ("-", "--", "-.", ":")


def figures(layout: Arrangement) -> Iterator[tuple[str, Figure]]:
    """Every plot that the results allow, with the stem of its file's name."""
    rules = sorted({rule for panel in layout.panels for rule in panel.rules}, key=reading_order)
    for suffix, panel in zip(_suffixes(len(layout.panels)), layout.panels, strict=True):
        runs = [run for cell in panel.cells.values() for run in cell.runs]
        if not any(run.metrics for run in runs):
            continue
        yield f"curves{suffix}", _curves(panel, TEST, rules)
        if panel.attacks(BACKDOOR):
            yield f"backdoor{suffix}", _curves(panel, BACKDOOR, rules)
        if len(runs) == 1 and (weights := runs[0].weights()):
            yield f"got_through{suffix}", clients.shares(panel, runs[0], weights)
        elif len(runs) > 1 and any(most_attackers(run.settings) for run in runs):
            yield f"got_through{suffix}", _byzantine_shares(panel)
        if judged := clients.judged_runs(panel):
            yield f"rejected{suffix}", clients.rejections(panel, judged)
    axes = list(HEATMAP_AXES)
    if determines([panel.settings for panel in layout.panels], "byzantine", "byzantine_per_round"):
        axes.append("byzantine_per_round")
    groups = [(settings, panels) for settings, panels in across(layout.panels, axes) if len(panels) > 1]
    for suffix, (settings, panels) in zip(_suffixes(len(groups)), groups, strict=True):
        yield f"heatmap{suffix}", _heatmap(settings, panels, layout.shared)


def _curves(panel: Panel, metric: str, all_rules: Sequence[str]) -> Figure:
    """A plot for each attack. A rule looks the same in every panel."""
    has_bands = any(len(_drawn(cell)) > 1 for cell in panel.cells.values())
    title = titled(TITLES[metric] + (", mean ± deviation over seeds" if has_bands else ""), panel.settings)
    figure, plots = subplots(title, panel.attacks(metric), height=2.7 + 0.05 * len(panel.rules))
    looks: dict[str, dict[str, Any]] = {
        rule: {"color": f"C{i % 10}", "linestyle": _LINE_STYLES[i // 10 % len(_LINE_STYLES)]}
        for i, rule in enumerate(all_rules)
    }
    legend: dict[str, Any] = {rule: Line2D([], [], **looks[rule]) for rule in panel.rules}
    for attack, plot in plots.items():
        for rule in panel.rules:
            cell = panel.cell(rule, attack)
            rounds, values = _series([run.metrics for run in _drawn(cell)], metric)
            if not rounds:
                continue
            mean = values.mean(0)
            plot.plot(rounds, mean, marker="." if len(rounds) < 4 else "", **looks[rule])
            if len(values) > 1:
                std = values.std(0, ddof=1)
                plot.fill_between(rounds, mean - std, mean + std, color=looks[rule]["color"], alpha=0.2, lw=0)
            if not cell.ended:
                plot.plot(rounds[-1], mean[-1], "kx")
                legend["unfinished"] = Line2D([], [], color="k", marker="x", linestyle="")
        for first, last in _attack_window(panel, attack):
            legend["attack rounds"] = plot.axvspan(first - 0.5, last + 0.5, color="0.9", lw=0, zorder=0)
        round_axis(plot)
        plot.set(ylim=(-2, 102), xlim=(0, None))
        plot.grid(alpha=0.3)
    columns = max(1, int(figure.get_figwidth() * 13 / (max(map(len, legend)) + 8)))
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=columns, frameon=False)
    return figure


def _attack_window(panel: Panel, attack: str) -> list[tuple[int, int]]:
    """The rounds to which an attack is limited, if all its runs agree on them."""
    runs = [run for rule in panel.rules for run in panel.cell(rule, attack).runs]
    windows = {run.settings.get("attack_rounds") for run in runs}
    if attack == NONE or len(windows) != 1 or None in windows:
        return []
    return parse_rounds(str(windows.pop()), runs[0].settings["rounds"])


def _byzantine_shares(panel: Panel) -> Figure:
    """For each attack, a strip for each rule: the attackers' share of the aggregate in each round."""
    title = titled("Who got through, mean over seeds", panel.settings)
    figure, plots = subplots(title, panel.attacks(), height=1.5 + 0.25 * len(panel.rules), margin=1.8)
    last = max(run.settings["rounds"] for cell in panel.cells.values() for run in cell.runs)
    shares = np.full((len(plots), len(panel.rules), last), np.nan)
    for attack, strips in zip(plots, shares, strict=True):
        for rule, strip in zip(panel.rules, strips, strict=True):
            tables = [run.weights() for run in _drawn(panel.cell(rule, attack))]
            rounds, values = _series(tables, "byzantine_weight")
            if rounds:
                strip[np.subtract(rounds, 1)] = values.mean(0)
    for plot, strips in zip(plots.values(), shares, strict=True):
        image = draw_strips(plot, strips, most=np.max(shares, where=np.isfinite(shares), initial=1))
        plot.hlines(np.arange(1, len(panel.rules)) - 0.5, 0.5, last + 0.5, color="w")
        label_rows(plot, panel.rules)
    if np.isnan(shares).any():
        figure.supxlabel("Grey: not recorded", fontsize="medium")
    figure.colorbar(image, ax=list(plots.values()), label="attackers' share (%)")
    return figure


def _heatmap(settings: Settings, panels: Sequence[Panel], shared: Settings) -> Figure:
    """For each rule, its worst case over attacks by number of attackers and by split."""
    places = {tuple((shared | panel.settings).get(axis) for axis in HEATMAP_AXES): panel for panel in panels}
    counts, splits = (sorted(set(values), key=reading_order) for values in zip(*places, strict=True))
    rules = sorted({rule for panel in panels for rule in panel.rules}, key=reading_order)
    attacks = {attack for (count, _), panel in places.items() if count for attack in panel.attacks()}
    title = titled("Test accuracy (%) under the worst attack", settings)
    figure, plots = subplots(title, rules, height=1.4 + 0.4 * len(splits), margin=1.8)
    for rule, plot in plots.items():
        scores = np.full((len(splits), len(counts)), np.nan)
        for row, column in np.ndindex(scores.shape):
            panel = places.get((counts[column], splits[row]), Panel({}, {}))
            scores[row, column] = score = 100 * panel.worst(rule).score(TEST).mean
            # Without attackers there is one thing to measure, whatever attacks the sweep lists.
            expected = len(attacks) if counts[column] else 1
            mark = "*" if panel.attacks_scored(rule) < expected else ""
            text = MISSING if math.isnan(score) else f"{score:.1f}{mark}"
            if text.endswith("*"):
                figure.supxlabel("* some attacks have no finished run", fontsize="medium")
            plot.text(column, row, text, ha="center", va="center", color="w" if score < 55 else "k")
        image = plot.imshow(scores, colours("viridis"), vmin=0, vmax=100, aspect="auto")
        plot.set_xticks(range(len(counts)), map(str, counts))
        plot.set_xlabel("Byzantine clients")
        label_rows(plot, splits)
    figure.colorbar(image, ax=list(plots.values()))
    return figure


def _drawn(cell: TableCell) -> list[StoredRun]:
    """The runs that the tables count, or else what there is of the unfinished ones."""
    return cell.ended or [run for run in cell.runs if run.metrics]


def _series(tables: Sequence[Sequence[dict[str, Any]]], column: str) -> tuple[list[int], np.ndarray]:
    """The rounds that every run has reached, and the column there in percent, a row for each run."""
    rounds = common_rounds(tables)
    by_round = ({row["round"]: row.get(column, math.nan) for row in table} for table in tables)
    return rounds, 100 * np.array([[values[round_] for round_ in rounds] for values in by_round])


def _suffixes(count: int) -> list[str]:
    return [""] if count == 1 else [f"_{number}" for number in range(1, count + 1)]

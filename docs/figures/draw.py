"""Draws the manual's plots from the sweeps of the same names: python docs/figures/draw.py RUNS_FOLDER [NAME]"""

import sys
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from jaxrobust.experiments.results import load_results

HERE = Path(__file__).parent
RULES = {
    "multi_krum": "Multi-Krum",
    "trimmed_mean": "Trimmed mean",
    "nnm,geometric_median": "NNM + geometric median",
}


def history(name):
    table = pd.DataFrame(load_results(Path(sys.argv[1]) / name, history=True))
    noisy = table.rule.str.contains(r"noise_std=0\.0*[1-9]").map({True: " + noise", False: ""})
    trigger = table.attack.str.extract(r"^backdoor.*trigger=(\w+)")[0]
    table["rule"] = table.rule.str.replace(r":[^,]*", "", regex=True) + noisy
    table["attack"] = (trigger + "_backdoor").fillna(table.attack.str.replace(r":.*", "", regex=True))
    return table


def curves(axes, table, metric):
    for attack, runs in table.groupby("attack"):
        axes.plot(100 * runs.groupby("round")[metric].mean(), label=attack)
    axes.set_xlabel("round")
    axes.grid(alpha=0.3)


def draw_adaptive():
    """Lookahead beside whichever other attack ends lowest. A band spans the seeds."""
    table = pd.DataFrame(load_results(Path(sys.argv[1]) / "adaptive", history=True))
    table["rule"] = table.rule.str.replace(r":[^,]*", "", regex=True)
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    for axes, (rule, title) in zip(figure.subplots(1, 3, sharey=True), RULES.items(), strict=True):
        runs = table[table.rule == rule]
        finals = runs[runs["round"] == runs.rounds].groupby("attack").test_accuracy.mean()
        (planned,) = (attack for attack in finals.index if attack.startswith("lookahead"))
        rival = finals.drop(["none", planned]).idxmin()
        name = rival.partition(":")[0] + (", opposing" if "oppose" in rival else "")
        lines = {
            "none": ("No attack", "gray"),
            rival: (f"Rival ({name})", "tab:blue"),
            planned: ("Lookahead", "tab:red"),
        }
        for attack, (label, color) in lines.items():
            seeds = 100 * runs[runs.attack == attack].pivot(
                index="round", columns="seed", values="test_accuracy"
            )
            axes.plot(seeds.mean(axis=1), color=color, label=label)
            axes.fill_between(
                seeds.index, seeds.min(axis=1), seeds.max(axis=1), color=color, alpha=0.15, lw=0
            )
        axes.set(title=title, xlabel="Round", ylim=(0, 100))
        axes.grid(alpha=0.3)
        axes.legend(loc="lower right", fontsize=8)
    figure.axes[0].set_ylabel("Test accuracy (%)")
    figure.savefig(HERE / "adaptive.png", dpi=100)


def draw_backdoors():
    backdoors, figure = history("backdoors"), Figure(figsize=(11, 3.8), layout="constrained")
    grid, lasting = figure.subplots(1, 2)
    last = 100 * backdoors[backdoors["round"] == backdoors.rounds].pivot(
        index="attack", columns="rule", values="backdoor_accuracy"
    )
    grid.imshow(last, cmap="Reds", vmin=0, vmax=160, aspect="auto")
    for (attack, rule), value in last.stack().items():
        grid.text(
            last.columns.get_loc(rule), last.index.get_loc(attack), f"{value:.0f}", ha="center", va="center"
        )
    grid.set_xticks(range(len(last.columns)), last.columns.str.replace(" +", "\n+"), fontsize=8)
    grid.set_yticks(range(len(last)), last.index)
    grid.set_title("Backdoor accuracy (%), attacking in every round")
    curves(lasting, history("durability"), "backdoor_accuracy")
    lasting.set_title("Backdoor accuracy (%), attacking in round 50 alone")
    lasting.legend()
    figure.savefig(HERE / "backdoors.png", dpi=100)


for name in sys.argv[2:] or ("adaptive", "backdoors"):
    {"adaptive": draw_adaptive, "backdoors": draw_backdoors}[name]()

"""Draws what each rule does under each attack, in two dimensions: python docs/figures/gallery.py"""

import io
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from PIL import Image

import jaxrobust as jr
from jaxrobust import aggregators, attacks

F = 3
RADIUS = 1.5  # about the length of an honest update
SEED = 0

HONEST = np.array(
    [
        [-0.4, 0.0, 0.3, 0.6, 0.8, 1.0, 1.2, 1.4, 1.7, 2.0, 2.3, 2.7],
        [-0.1, 1.1, 0.3, 0.8, -0.3, 0.5, 1.3, 0.2, 0.8, 1.7, 0.4, 1.2],
    ],
    np.float32,
).T
X_LIMITS, Y_LIMITS = (-1.9, 3.3), (-1.3, 2.2)

FAMILIES: dict[str, dict[str, Any]] = {
    "No defence, and coordinate-wise rules": {
        "Mean": aggregators.Mean(),
        "Median": aggregators.Median(),
        "Trimmed mean": aggregators.TrimmedMean(F),
        "MeaMed": aggregators.MeaMed(F),
        "Phocas": aggregators.Phocas(F),
    },
    "Rules that select by distance": {
        "Krum": aggregators.Krum(F),
        "Multi-Krum": aggregators.MultiKrum(F),
        "Bulyan": aggregators.Bulyan(F),
        "MDA": aggregators.MDA(F),
        "FABA": aggregators.FABA(F),
        "Aksel": aggregators.Aksel(),
        "CTMA": aggregators.CTMA(F),
        "MoNNA": aggregators.MoNNA(F, index=5),
    },
    "Robust centres, and spectral rules": {
        "Geometric\nmedian": aggregators.GeometricMedian(),
        "Discounted\nmedian": aggregators.DiscountedMedian(),
        "Huber": aggregators.Huber(threshold=1.0),
        "SMEA": aggregators.SMEA(F),
        "CAF": aggregators.CAF(F),
        "DnC": aggregators.DnC(F),
    },
    "Rules that go by length and angle": {
        "CGE": aggregators.CGE(F),
        "Clipped mean": aggregators.ClippedMean(RADIUS),
        "Centered\nclipping": aggregators.CenteredClipping(radius=1.0, iterations=10),
        "Clipped\nclustering": aggregators.ClippedClustering(),
        "FLAME": aggregators.FLAME(),
    },
    "A pre-aggregator, then a rule": {
        "NNM, then\ntrimmed mean": jr.chain(aggregators.NNM(F), aggregators.TrimmedMean(F)),
        "Bucketing,\nthen median": jr.chain(aggregators.Bucketing(size=2), aggregators.Median()),
    },
}

ATTACKS: dict[str, Any] = {
    "IPM, ε = 10": attacks.IPM(F, epsilon=10.0),
    "Sign flip": attacks.SignFlip(F),
    "ALIE, z = 1.5": attacks.ALIE(F, z=1.5),
    "Min-Max": attacks.MinMax(F),
    "Mimic": attacks.Mimic(F, index=9),
    "Tuned ALIE": attacks.TunedALIE(F),
}

STYLES: dict[str, dict[str, Any]] = {
    "Honest update": {"marker": "o", "color": "#9db4c8", "markersize": 3.5},
    "Honest mean": {"marker": "+", "color": "black", "markersize": 9},
    "Three forged updates": {"marker": "X", "color": "#d55e00", "markersize": 7, "markeredgewidth": 0},
    "The rule's result": {
        "marker": "o",
        "color": "#0050b0",
        "markersize": 8,
        "fillstyle": "none",
        "markeredgewidth": 1.6,
    },
}


class Outcome(NamedTuple):
    forged: np.ndarray
    result: np.ndarray

    @property
    def damage(self) -> float:
        return float(np.linalg.norm(self.result - HONEST.mean(axis=0)))


def outcome(rule: Any, attack: Any) -> Outcome:
    attack_key, rule_key = jax.random.split(jax.random.key(SEED))
    forged = attack(HONEST, key=attack_key, against=rule)
    return Outcome(np.asarray(forged), np.asarray(rule(jr.concat(HONEST, forged), key=rule_key)))


def _mark(axes: Axes, point: np.ndarray, style: dict[str, Any]) -> None:
    """Draws a point or, if it lies outside the panel, an arrowhead at the edge that points towards it."""
    mean = HONEST.mean(axis=0)
    offset = point - mean
    room = np.where(offset > 0, [X_LIMITS[1], Y_LIMITS[1]] - mean, mean - [X_LIMITS[0], Y_LIMITS[0]]) - 0.25
    overshoot = np.max(np.abs(offset) / room)
    if overshoot > 1:
        point = mean + offset / overshoot
        arrowhead = [(1, 0), (-1, 0.7), (-0.5, 0), (-1, -0.7), (1, 0)]
        turn = np.exp(1j * np.arctan2(offset[1], offset[0]))
        corners = np.array([complex(*corner) for corner in arrowhead]) * turn
        style = style | {"marker": np.column_stack([corners.real, corners.imag]), "markersize": 9}
    axes.plot(*point, **style)


def _panel(axes: Axes, seen: Outcome) -> None:
    axes.axhline(0, color="#e2e2e2", linewidth=0.6, zorder=0)
    axes.axvline(0, color="#e2e2e2", linewidth=0.6, zorder=0)
    axes.plot(*HONEST.T, linestyle="", **STYLES["Honest update"])
    _mark(axes, seen.forged[0], STYLES["Three forged updates"])
    axes.plot(*HONEST.mean(axis=0), **STYLES["Honest mean"])
    _mark(axes, seen.result, STYLES["The rule's result"])
    axes.text(0.03, 0.95, f"{seen.damage:.2f}", transform=axes.transAxes, va="top", fontsize=8)
    tint = min(seen.damage / 1.5, 1)
    axes.set(
        xlim=X_LIMITS, ylim=Y_LIMITS, xticks=[], yticks=[], facecolor=(1, 1 - 0.13 * tint, 1 - 0.42 * tint)
    )
    axes.spines[:].set_color("#d0d0d0")


def draw() -> Figure:
    """The layout is in inches, so that every panel has the same size and equal scales on both axes."""
    label, width, heading, legend = 1.1, 1.22, 0.62, 0.35
    height = width * np.ptp(Y_LIMITS) / np.ptp(X_LIMITS)
    rules = sum(map(len, FAMILIES.values()))
    figure = Figure(
        figsize=(
            label + width * len(ATTACKS) + 0.05,
            legend + heading * len(FAMILIES) + height * rules + 0.05,
        )
    )
    inches, top = figure.get_size_inches(), figure.get_figheight() - legend
    for family, members in FAMILIES.items():
        figure.text(0.05, top - 0.25, family, transform=figure.dpi_scale_trans, fontsize=11, weight="bold")
        top -= heading
        for position, (rule_name, rule) in enumerate(members.items()):
            top -= height
            for column, (attack_name, attack) in enumerate(ATTACKS.items()):
                axes = figure.add_axes((*(label + column * width, top) / inches, *(width, height) / inches))
                _panel(axes, outcome(rule, attack))
                if position == 0:
                    axes.set_title(attack_name, fontsize=9.5, pad=4)
                if column == 0:
                    axes.set_ylabel(rule_name, rotation=0, ha="right", va="center", fontsize=9.5)
    handles = [Line2D([], [], linestyle="", label=name, **style) for name, style in STYLES.items()]
    figure.legend(handles=handles, loc="upper center", ncols=len(handles), frameon=False, handletextpad=0.2)
    return figure


if __name__ == "__main__":
    png = io.BytesIO()
    draw().savefig(png, dpi=130)
    Image.open(png).convert("RGB").quantize(256).save(Path(__file__).with_suffix(".png"), optimize=True)

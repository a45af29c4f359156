"""The layout, axes, scales and colours that the report's plots share."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import LogNorm, Normalize, SymLogNorm
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from jaxrobust.experiments.presentation.naming import readable
from jaxrobust.experiments.presentation.panels import Measure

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

_LOG_RATIO = 100
# A diverging run would squeeze all others into one line, so the scale ends this far from the best value.
_MOST_TIMES_THE_BEST = 1e6
_LARGEST = 1e100  # matplotlib's ticks and margins overflow near the largest float.

_COLUMNS = 4
_MOST_TICKS = 7


# Neighbouring rules differ in their dashes too, so that one curve cannot hide another that equals it.
_LINE_STYLES = ("-", "--", "-.", (0, (5, 1, 1, 1, 1, 1)))


class Scale(NamedTuple):
    low: float
    high: float
    kind: str = "linear"
    linear_within: float = 1.0  # The linear range of a symlog scale.

    @classmethod
    def of(cls, measure: Measure, values: Any) -> "Scale":
        """A scale for these values, logarithmic if they span decades. The worst may lie beyond it."""
        if measure.is_percent:
            return cls(0, 100)
        values = np.asarray(values, float)
        values = values[np.abs(values) < _LARGEST]
        if not values.any():
            return cls(-1, 1)
        unit = float(np.abs(values[values != 0]).min())
        best = abs(values.max() if measure.higher_is_better else values.min())
        # A score that takes both signs can be near zero by chance, which says nothing of its size.
        if values.min() <= 0:
            unit = max(unit, best)
        values = values[np.abs(values) <= _MOST_TIMES_THE_BEST * max(unit, best)]
        low, high = float(values.min()), float(values.max())
        if low == high:
            return cls(low - unit / 10, high + unit / 10)
        if max(-low, high) < _LOG_RATIO * unit:
            return cls(low, high)
        if low > 0:
            return cls(low, high, "log")
        # Linear up to a power of ten, or the ticks around zero would overlap.
        return cls(low, high, "symlog", 10.0 ** math.ceil(math.log10(unit)))

    def norm(self) -> Normalize:
        if self.kind == "symlog":
            return SymLogNorm(self.linear_within, vmin=self.low, vmax=self.high)
        return (LogNorm if self.kind == "log" else Normalize)(self.low, self.high)

    def limits(self) -> tuple[float, float]:
        """The range with a margin."""
        low, high = self.norm().inverse(np.array([-0.08, 1.08]))
        return float(low), float(high)

    def set_y_axis(self, plot: Axes) -> None:
        plot.set_yscale(self.kind, **({"linthresh": self.linear_within} if self.kind == "symlog" else {}))
        plot.set_ylim(self.limits())
        self.write_ticks(plot.yaxis)

    def write_ticks(self, axis: Axis) -> None:
        """Write the ticks as plain numbers, because the report turns off the math text that log axes use."""
        if self.kind == "log":
            axis.set_major_locator(LogLocator(numticks=8))
        if self.kind != "linear":
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter(NullFormatter())


def subplots(
    title: str, names: Sequence[str], *, height: float, margin: float = 0
) -> tuple[Figure, dict[str, Axes]]:
    """A figure with a plot for each name. `height` is that of one plot, and `margin` is spare width, in inches."""
    rows = math.ceil(len(names) / _COLUMNS)
    columns = math.ceil(len(names) / rows)
    width = max(5.5, 3 * columns + margin)
    figure = Figure((width, height * rows + 0.5), layout="constrained")
    figure.suptitle(textwrap.fill(title, int(11 * width)))
    plots = {name: figure.add_subplot(rows, columns, index) for index, name in enumerate(names, 1)}
    characters = int(12 * (width - margin / 2) / columns)
    for name, plot in plots.items():
        plot.set_title("\n".join(textwrap.fill(line, characters) for line in readable(name).split("\n")))
    return figure, plots


def line_looks(rules: Sequence[str]) -> dict[str, dict[str, Any]]:
    return {
        rule: {"color": f"C{i % 10}", "linestyle": _LINE_STYLES[(i + i // 10) % len(_LINE_STYLES)]}
        for i, rule in enumerate(rules)
    }


def draw_strips(plot: Axes, shares: np.ndarray, *, most: float) -> AxesImage:
    """Rows of shares over the rounds. Grey marks a share that was not recorded."""
    rows, rounds = shares.shape
    round_axis(plot)
    extent = (0.5, rounds + 0.5, rows - 0.5, -0.5)
    return plot.imshow(
        shares, colours("YlOrRd"), vmin=0, vmax=most, aspect="auto", extent=extent, interpolation="none"
    )


def add_legend(figure: Figure, handles: Mapping[str, Any]) -> None:
    """A legend below the plots, in as many columns as its longest label allows."""
    labels = list(map(readable, handles))
    columns = max(1, int(figure.get_figwidth() * 13 / (max(map(len, labels)) + 8)))
    figure.legend(handles.values(), labels, loc="outside lower center", ncols=columns, frameon=False)


def colours(name: str) -> mpl.colors.Colormap:
    return mpl.colormaps[name].with_extremes(bad="0.8")


def round_axis(plot: Axes) -> None:
    plot.set_xlabel("round")
    plot.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))


def setting_axis(plot: Axes, label: str, values: np.ndarray) -> None:
    """An axis for a setting's rising values. It is logarithmic if they are spaced more evenly so."""
    plot.set_xlabel(label)
    positive = values[values > 0]
    if len(positive) > 2 and values[0] >= 0 and positive[-1] >= 10 * positive[0]:
        gaps, ratios = np.diff(positive), np.diff(np.log(positive))
        if ratios.max() / ratios.min() < gaps.max() / gaps.min():
            plot.set_xscale("symlog", linthresh=positive[0], linscale=0.5)
    if len(values) <= _MOST_TICKS:
        plot.set_xticks(values)
    elif values.dtype.kind == "i" and plot.get_xscale() == "linear":
        plot.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    plot.xaxis.set_major_formatter("{x:g}")
    plot.xaxis.set_minor_formatter(NullFormatter())


def score_axis(plot: Axes, scale: Scale, measure: Measure, label: str) -> None:
    if measure.is_percent:
        plot.set_ylim(-2, 102)
    else:
        scale.set_y_axis(plot)
        if is_in_first_column(plot):
            plot.set_ylabel(textwrap.fill(f"{label} ({measure.direction})", 36))
    plot.grid(alpha=0.3)


def label_rows(plot: Axes, labels: Sequence[str]) -> None:
    plot.set_yticks(range(len(labels)), [textwrap.fill(readable(label), 30) for label in labels])
    plot.tick_params(labelleft=is_in_first_column(plot))


def is_in_first_column(plot: Axes) -> bool:
    place = plot.get_subplotspec()
    return place is not None and place.is_first_col()

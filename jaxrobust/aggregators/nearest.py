"""Rules that average the rows nearest one reference point. Each takes time O(nd), apart from a median."""

from jaxrobust.core.components.checks import check_index
from jaxrobust.core.components.stages import Aggregate, Aggregator, Context, average, check_minority
from jaxrobust.core.engines.geometry import row, squared_distances_to
from jaxrobust.core.engines.order import coordinate_median
from jaxrobust.core.engines.selection import lowest
from jaxrobust.core.stack.layout import PyTree
from jaxrobust.core.stack.rows import Rows


class MoNNA(Aggregator, name="monna"):
    """The mean of the n - f rows nearest a trusted row."""

    bound = "n > 2f"

    f: int
    index: int = 0

    def aggregate(self, rows: Rows, context: Context) -> Aggregate:
        check_minority(self, rows.n)
        trusted = row(rows, check_index(self.name, self.index, rows.n))
        return average(rows, lowest(squared_distances_to(rows, trusted), rows.n - self.f, rows.temperature))


def monna(updates: PyTree, *, f: int, index: int = 0) -> PyTree:
    """The mean of the n - f rows nearest the trusted row `index`, itself included (Farhadkhani et al. 2023).

    >>> monna(jnp.array([1.0, 3.0, 9.0]), f=1)
    Array(2., dtype=float32)
    """
    return MoNNA(f, index)(updates)


class CGE(Aggregator, name="cge"):
    """The mean of the n - f shortest rows."""

    bound = "n > 2f"
    promise = "bounded"
    moves_with_data = False

    f: int

    def aggregate(self, rows: Rows, context: Context) -> Aggregate:
        check_minority(self, rows.n)
        return average(rows, lowest(squared_distances_to(rows, None), rows.n - self.f, rows.temperature))


def cge(updates: PyTree, *, f: int) -> PyTree:
    """Comparative gradient elimination: the mean of the n - f rows of least norm (Gupta and Vaidya 2020).

    >>> cge(jnp.array([1.0, 3.0, -9.0]), f=1)
    Array(2., dtype=float32)
    """
    return CGE(f)(updates)


class Aksel(Aggregator, name="aksel"):
    """The mean of the half of the rows nearest the coordinate-wise median."""

    def aggregate(self, rows: Rows, context: Context) -> Aggregate:
        distances = squared_distances_to(rows, coordinate_median(rows).value)
        return average(rows, lowest(distances, (rows.n + 1) // 2, rows.temperature))


def aksel(updates: PyTree) -> PyTree:
    """The mean of the ceil(n/2) rows nearest the coordinate-wise median (Boussetta et al. 2020).

    >>> aksel(jnp.array([1.0, 3.0, 9.0]))
    Array(2., dtype=float32)
    """
    return Aksel()(updates)

"""Rules that average the rows nearest one reference point. Each takes time O(nd), apart from a median."""

from jax import Array

from jaxrobust import engine
from jaxrobust.engine import Aggregate, Aggregator, Context, Mask, PyTree, Rows


class MoNNA(Aggregator, name="monna"):
    """The mean of the n - f rows nearest a trusted row."""

    bound = "n > 2f"
    takes = ("trusted",)

    f: int
    index: int = 0

    def aggregate(self, rows: Rows, context: Context) -> Aggregate:
        trusted = engine.row(rows, engine.trusted_position(rows, context, self.index))
        return engine.average(
            rows,
            engine.lowest(engine.squared_distances_to(rows, trusted), rows.count - self.f, rows.temperature),
        )


def monna(
    updates: PyTree, *, f: int, index: int = 0, present: Mask = None, trusted: Array | None = None
) -> PyTree:
    """The mean of the n - f rows nearest the trusted row `index`, itself included (Farhadkhani et al. 2023).

    `trusted` replaces `index` by a place that may be traced. A round that shuffles its clients passes it.

    >>> monna(jnp.array([1.0, 3.0, 9.0]), f=1)
    Array(2., dtype=float32)
    """
    return MoNNA(f, index)(updates, present=present, trusted=trusted)


class CGE(Aggregator, name="cge"):
    """The mean of the n - f shortest rows."""

    bound = "n > 2f"
    promise = "bounded"
    moves_with_data = False

    f: int

    def aggregate(self, rows: Rows, context: Context) -> Aggregate:
        return engine.average(
            rows,
            engine.lowest(engine.squared_distances_to(rows, None), rows.count - self.f, rows.temperature),
        )


def cge(updates: PyTree, *, f: int, present: Mask = None) -> PyTree:
    """Comparative gradient elimination: the mean of the n - f rows of least norm (Gupta and Vaidya 2020).

    >>> cge(jnp.array([1.0, 3.0, -9.0]), f=1)
    Array(2., dtype=float32)
    """
    return CGE(f)(updates, present=present)


class Aksel(Aggregator, name="aksel"):
    """The mean of the half of the rows nearest the coordinate-wise median."""

    def aggregate(self, rows: Rows, context: Context) -> Aggregate:
        distances = engine.squared_distances_to(rows, engine.coordinate_median(rows).value)
        return engine.average(rows, engine.lowest(distances, (rows.count + 1) // 2, rows.temperature))


def aksel(updates: PyTree, *, present: Mask = None) -> PyTree:
    """The mean of the ceil(n/2) rows nearest the coordinate-wise median (Boussetta et al. 2020).

    >>> aksel(jnp.array([1.0, 3.0, 9.0]))
    Array(2., dtype=float32)
    """
    return Aksel()(updates, present=present)

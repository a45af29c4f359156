"""Rules that filter rows along the direction of greatest variance, found from the Gram matrix."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust import engine
from jaxrobust.engine import Aggregate, Aggregator, Context, Mask, PyTree, Rows, check_count

_Filter = tuple[Array, Array, Array]  # the weights c, those of the best mean so far, and its eigenvalue

_DNC_FAR = 20  # radii of the tightest ball of n - f rows


def _top_component(products: Array, weights: Array) -> tuple[Array, Array]:
    """The top eigenvalue of the weighted covariance, and each row's squared projection up to a common factor."""
    active = weights > 0
    products = jnp.where(active[:, None] & active[None], products, 0)
    scale = lax.stop_gradient(jnp.max(jnp.diagonal(products)))
    products = engine.safe_divide(products, scale)
    to_mean = engine.matmul(products, weights)
    centred = products - to_mean[:, None] - to_mean[None] + engine.matmul(weights, to_mean)
    roots = engine.safe_sqrt(weights)
    value, vector = engine.top_eigenpair(roots[:, None] * centred * roots[None])
    projections = engine.safe_divide(engine.matmul(centred, roots * vector), lax.stop_gradient(value))
    return value * scale, jnp.where(active, projections**2, 0)


class CAF(Aggregator, name="caf"):
    """Repeatedly weighs down the rows that stand out along the top eigenvector."""

    bound = "n > 2f"

    f: int

    def aggregate(self, rows: Rows, context: Context) -> Aggregate:
        products, valid = engine.gram(rows)

        def one_pass(carry: _Filter) -> _Filter:
            c, best, least = carry
            eigenvalue, t = _top_component(products, engine.normalised(c))
            best = jnp.where(eigenvalue < least, engine.normalised(c), best)
            worst = jnp.max(t)
            c = jnp.where(t < worst, c * (1 - engine.safe_divide(t, worst)), 0)
            return c, best, lax.stop_gradient(jnp.minimum(eigenvalue, least))

        def while_enough_is_left(_: Array, carry: _Filter) -> _Filter:
            result: _Filter = lax.cond(
                jnp.sum(carry[0]) > jnp.asarray(rows.count - 2 * self.f, rows.dtype),
                one_pass,
                lambda done: done,
                carry,
            )
            return result

        c = valid.astype(rows.dtype)
        start = (c, engine.normalised(c), engine.filled_like(c, (), jnp.inf))
        return engine.average(rows, lax.fori_loop(0, 2 * self.f, while_enough_is_left, start)[1])


def caf(updates: PyTree, *, f: int, present: Mask = None) -> PyTree:
    """The covariance-bound agnostic filter (Allouah et al. 2025).

    From weights c = 1, while sum c > n - 2f: c_i *= 1 - t_i / max t, where t_i is row i's squared projection on
    the top eigenvector of the weighted covariance. The result is the weighted mean whose eigenvalue was least.
    Each pass removes a row, so there are at most 2f. Time O(n^2 d + f n^3).

    >>> round(float(caf(jnp.array([1.0, 2.0, 3.0, 1e6]), f=1)), 2)
    2.0
    """
    return CAF(f)(updates, present=present)


class DnC(Aggregator, name="dnc"):
    """Drops the f rows that stand out along the top singular vector of sampled coordinates."""

    bound = "n > iterations * f"
    needs = ("key",)

    f: int
    coordinates: int = 10_000
    iterations: int = 1

    def check(self) -> None:
        check_count(self.name, "coordinates", self.coordinates, least=1)
        check_count(self.name, "iterations", self.iterations, least=1)

    def reach(self, n: int) -> float:
        return _DNC_FAR + 1

    def aggregate(self, rows: Rows, context: Context) -> Aggregate:
        rows = engine.with_gram(rows)
        valid, near = engine.gram(rows).valid, self._near_the_core(rows)

        def kept(key: Array) -> Array:
            sample = (
                engine.spread_sample(key, rows.d, self.coordinates, rows.dtype)
                if rows.d > self.coordinates
                else None
            )
            _, scores = _top_component(
                engine.gram(rows, columns=sample).matrix, engine.normalised(valid.astype(rows.dtype))
            )
            return engine.lowest(jnp.where(near, scores, jnp.inf), rows.count - self.f, rows.temperature)

        votes = lax.map(kept, jax.random.split(context.key, self.iterations))
        return engine.average(rows, jnp.prod(votes, axis=0))

    def _near_the_core(self, rows: Rows) -> Array:
        """One huge row drags the mean so far that a lesser outlier scores as well as the honest rows do."""
        distances = engine.squared_distances(rows)
        radii = engine.kth_lowest(distances, jnp.maximum(rows.count - self.f, rows.count // 2 + 1))
        radii = rows.where_present(radii, jnp.inf)
        return engine.gram(rows).valid & (distances[jnp.argmin(radii)] <= _DNC_FAR**2 * jnp.min(radii))


def dnc(
    updates: PyTree,
    *,
    f: int,
    key: Array,
    coordinates: int = 10_000,
    iterations: int = 1,
    present: Mask = None,
) -> PyTree:
    """Divide and conquer (Shejwalkar and Houmansadr 2021).

    Each iteration samples `coordinates` and drops the f rows with the largest squared projection on the top
    singular vector; the rows that all keep are averaged. Beyond the paper, a row over 20 radii from the tightest
    ball of n - f rows is always among those dropped. Time O(iterations (n^2 d + n^3)).

    >>> dnc(jnp.array([1.0, 3.0, 9.0]), f=1, key=jax.random.key(0))
    Array(2., dtype=float32)
    """
    return DnC(f, coordinates, iterations)(updates, key=key, present=present)

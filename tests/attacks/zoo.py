"""Rules that punish similar updates, each in its own way, as a user might write them.

Attackers who all send one vector make them look strong. All of them also limit the pull of a long update.
"""

import functools

import jax
import jax.numpy as jnp

import jaxrobust as jr
from jaxrobust import engine

F = 3


def on_matrix(function):
    @functools.wraps(function)
    def rule(stack):
        matrix, unflatten = jr.flatten(stack)
        return unflatten(function(matrix))

    return rule


def norms(x):
    return jnp.sqrt(jnp.sum(x**2, axis=-1) + 1e-20)


def cosines(x):
    units = x / norms(x)[:, None]
    return units @ units.T


def distances(x):
    return norms(x[:, None] - x[None])


def off_diagonal(matrix, value):
    return jnp.where(jnp.eye(len(matrix), dtype=bool), value, matrix)


def clipped_average(x, weights):
    lengths = norms(x)
    return (weights * jnp.minimum(1, jnp.median(lengths) / lengths)) @ x / (jnp.sum(weights) + 1e-12)


def all_but_highest(scores, count):
    return (jnp.argsort(jnp.argsort(scores)) < len(scores) - count).astype(scores.dtype)


@on_matrix
def inverse_similarity(x):
    """Weighs each unit row by the inverse of its summed positive cosines."""
    weights = 1 / jnp.sum(jnp.maximum(cosines(x), 0), axis=1)
    return jnp.median(norms(x)) * (weights / jnp.sum(weights)) @ (x / norms(x)[:, None])


@on_matrix
def density(x):
    """Weighs each row by the inverse of a Gaussian kernel's density there."""
    between = distances(x)
    return clipped_average(x, jnp.sum(jnp.exp(-2 * (between / jnp.median(between)) ** 2), axis=1) ** -2)


@on_matrix
def too_close(x):
    """Drops the rows whose nearest neighbour is unusually near or far."""
    nearest = jnp.min(off_diagonal(distances(x), jnp.inf), axis=1)
    ratios = nearest / jnp.median(nearest)
    return clipped_average(x, ((ratios > 0.6) & (ratios < 1.6)).astype(x.dtype))


@on_matrix
def sign_agreement(x):
    """Drops the rows whose signs agree most with another's, and takes the median of the rest."""
    agreement = jnp.max(off_diagonal(jnp.sign(x) @ jnp.sign(x).T, -jnp.inf), axis=1)
    return jnp.median(x[jnp.argsort(agreement)[:-F]], axis=0)


@on_matrix
def similar_pairs(x):
    """Drops the most similar pair, twice."""
    kept, similar = jnp.ones(len(x), x.dtype), off_diagonal(cosines(x), -2)
    for _ in range(2):
        pair = jnp.unravel_index(jnp.argmax(jnp.where(jnp.outer(kept, kept) > 0, similar, -2)), similar.shape)
        kept = kept.at[jnp.stack(pair)].set(0)
    return clipped_average(x, kept)


@on_matrix
def small_clusters(x):
    """Links the rows whose cosine exceeds one half, and drops the groups of two to `F` rows."""
    linked = (cosines(x) > 0.5).astype(x.dtype)
    sizes = jnp.sum(jnp.linalg.matrix_power(linked, 8) > 0, axis=1)
    return clipped_average(x, ((sizes == 1) | (sizes > F)).astype(x.dtype))


@on_matrix
def top_direction(x):
    """Drops the unit rows that lie farthest along their top singular vector."""
    centring = jnp.eye(len(x)) - 1 / len(x)
    vector = jnp.linalg.eigh(jax.lax.stop_gradient(centring @ cosines(x) @ centring))[1][:, -1]
    return clipped_average(x, all_but_highest(vector**2, F))


@on_matrix
def soft_uniqueness(x):
    """A softmax over the rows, against each one's highest cosine about the median."""
    closest = jnp.max(off_diagonal(cosines(x - jnp.median(x, axis=0)), -1), axis=1)
    return clipped_average(x, jax.nn.softmax(-4 * closest))


class History(jr.Aggregator):
    """Drops the clients whose moving averages are most like another's."""

    per_client = symmetric = True

    def initial_state(self, layout, n):
        return jnp.zeros((n, layout.size), layout.dtype)

    def aggregate(self, rows, context):
        x = jr.flatten(engine.to_stack(rows))[0]
        averages = 0.9 * context.client_state + 0.1 * x / norms(x)[:, None]
        kept = all_but_highest(jnp.max(off_diagonal(cosines(averages), -1), axis=1), F)
        return engine.Aggregate(clipped_average(x, kept), kept, context.updated(averages))


class Reputation(jr.Aggregator):
    """Weighs the clients by their past conduct. Whoever is far out, or close to another, loses trust for long."""

    per_client = symmetric = True

    def initial_state(self, layout, n):
        return jnp.ones(n, layout.dtype)

    def aggregate(self, rows, context):
        x, trust = jr.flatten(engine.to_stack(rows))[0], context.client_state
        nearest = jnp.min(off_diagonal(distances(x), jnp.inf), axis=1)
        ratios = nearest / jnp.median(nearest)
        later = jnp.where((ratios > 0.5) & (ratios < 2), 0.95 * trust + 0.05, 0.5 * trust)
        weights = trust**2 * jnp.minimum(1, 3 * jnp.median(norms(x)) / norms(x))
        return engine.Aggregate(weights @ x / jnp.sum(trust**2), weights, context.updated(later))

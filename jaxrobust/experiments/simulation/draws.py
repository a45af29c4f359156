"""Draws the clients and batches of many rounds at once, in a program that every rule and attack shares.

XLA compiles each use of a random key as a loop of its own. In a small round those are a third of the time to compile
and to run. The draws are the same as if each round made its own.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrobust import federated
from jaxrobust.core import kernels
from jaxrobust.experiments.data.examples import Examples
from jaxrobust.federated.algorithm import round_key
from jaxrobust.federated.fedavg import draw_round

BLOCK = 100  # The rounds that are drawn at once.

_MOST_NUMBERS = 2**14  # For a round. One that needs more has far more other work too.


def run_keys(seed: Any, salt: Any = None) -> jax.Array:
    """One key for the initial model and one for training."""
    keys = jax.random.split(jax.random.key(seed))
    if salt is None:
        return keys
    return keys.at[1].set(jax.random.fold_in(jax.random.fold_in(keys[1], salt[0]), salt[1]))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Lottery:
    """All that a run's draws depend on."""

    sampler: federated.Sampler = dataclasses.field(metadata={"static": True})
    clients: federated.ClientData
    seed: Any
    salt: Any

    @property
    def can_draw_ahead(self) -> bool:
        """Augmentation needs the examples themselves, and a Poisson draw holds a number that must not be traced."""
        sampler, population = self.sampler, len(self.clients.sizes)
        numbers = (
            population + (sampler.clients or population) * (sampler.local_steps or 1) * sampler.batch_size
        )
        return sampler.augment is None and not sampler.poisson and numbers <= _MOST_NUMBERS


@jax.jit
def draw_block(lottery: Lottery, examples: Examples, first: jax.Array) -> Any:
    """The draws and the keys of `BLOCK` rounds from the index `first`, with the examples' indices as the batches."""
    data, key = (
        lottery.clients._replace(examples=jnp.arange(len(examples.y))),
        run_keys(lottery.seed, lottery.salt)[1],
    )

    def of_round(index: jax.Array) -> Any:
        draw, step_key = draw_round(lottery.sampler, data, round_key(key, index))
        return draw, jax.random.key_data(step_key)

    return jax.vmap(of_round)(first + jnp.arange(BLOCK, dtype=jnp.int32))


class _Replay(NamedTuple):
    training: federated.Training
    drawn: Any

    def step(self, state: Any, data: federated.ClientData, key: jax.Array) -> Any:
        draw, step_key = self.drawn
        batches, root_batch = jax.tree.map(
            lambda indices: jax.tree.map(lambda leaf: _rows(leaf, indices), data.examples),
            (draw.batches, draw.root_batch),
        )
        draw = draw._replace(batches=batches, root_batch=root_batch)
        return self.training._step_on(state, data, draw, jax.random.wrap_key_data(step_key))


def _rows(leaf: jax.Array, indices: jax.Array) -> jax.Array:
    if kernels.default_form() != "cpu":  # There a reshape may copy all the examples.
        return leaf[indices]
    # XLA would copy an image with one channel pixel by pixel.
    return leaf.reshape(len(leaf), -1)[indices].reshape(*indices.shape, *leaf.shape[1:])


def replaying(algorithm: Any, sampler: federated.Sampler, block: Any, index: jax.Array) -> Any:
    """The algorithm for the round with this index. It takes its draw from the block, unless it draws in its own way."""
    if block is None or type(algorithm) is not federated.Training or algorithm.sampler != sampler:
        return algorithm
    return _Replay(algorithm, jax.tree.map(lambda rows: rows[index % BLOCK], block))

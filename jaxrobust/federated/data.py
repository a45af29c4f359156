"""Clients' data on the device, and drawing a round's clients and batches from it inside the program."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrobust.core.components.checks import check_count
from jaxrobust.core.stack.layout import PyTree


class ClientData(NamedTuple):
    """Examples of any kind, and who holds which. Client i's are `order[starts[i] : starts[i] + sizes[i]]`."""

    examples: PyTree
    order: Array
    starts: Array
    sizes: Array
    root: Array | None = None  # the examples that the server holds, for FLTrust

    @staticmethod
    def from_indices(examples: PyTree, indices: Sequence[Any], *, root: Any = None) -> "ClientData":
        """`examples` share a leading axis, and `indices[i]` lists client i's. The attackers come last.

        >>> ClientData.from_indices(np.arange(10.0), [[0, 1, 2], [5]]).sizes
        Array([3, 1], dtype=int32)
        """
        counts = {len(leaf) for leaf in jax.tree.leaves(examples)}
        if len(counts) != 1:
            raise ValueError(f"examples must share one leading axis, got lengths {sorted(counts)}")
        count = counts.pop()
        holders = {f"client {i}": np.asarray(own) for i, own in enumerate(indices)}
        for holder, own in (
            holders if root is None else {**holders, "the root set": np.asarray(root)}
        ).items():
            if (
                own.ndim != 1
                or not own.size
                or own.dtype.kind not in "iu"
                or own.min() < 0
                or own.max() >= count
            ):
                raise ValueError(f"{holder} needs at least one index, each from 0 to {count - 1}; got {own}")
        sizes = np.array([len(own) for own in holders.values()])
        table = (np.concatenate(list(holders.values())), np.cumsum(sizes) - sizes, sizes)
        order, starts, sizes_ = (jnp.asarray(column, jnp.int32) for column in table)
        root = None if root is None else jnp.asarray(root, jnp.int32)
        return ClientData(jax.tree.map(jnp.asarray, examples), order, starts, sizes_, root)


class Draw(NamedTuple):
    """The arguments of one `Round.step`."""

    batches: PyTree
    client_ids: Array | None
    weights: Array | None
    root_batch: PyTree


def attackers_in_proportion(attackers: int, sampled: int, population: int) -> int:
    """The attackers' share of a round of `sampled` clients: at least one, if there are any."""
    return max(round(sampled * attackers / population), min(attackers, 1))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampler:
    """How a round is drawn. Each client's examples are drawn uniformly, with replacement.

    Args:
        batch_size: Examples in a batch.
        local_steps: Batches for each client, under FedAvg.
        clients: Clients in a round, drawn without replacement; all by default.
        attackers: How many of the population, the last ones, are attackers. With 0, an attack takes over
            whichever clients are drawn last.
        attackers_per_round: How many of those fill the last places of each round; in proportion by default.
        weighted: Whether clients report their numbers of examples, which the plain means then use.
    """

    batch_size: int
    local_steps: int | None = None
    clients: int | None = None
    attackers: int = 0
    attackers_per_round: int | None = None
    weighted: bool = False

    def __post_init__(self) -> None:
        for name, least in {
            "batch_size": 1,
            "local_steps": 1,
            "clients": 1,
            "attackers": 0,
            "attackers_per_round": 0,
        }.items():
            if getattr(self, name) is not None:
                check_count("Sampler", name, getattr(self, name), least=least)

    def _attackers_in_round(self, population: int) -> int:
        if self.clients is None:
            return self.attackers
        if self.attackers_per_round is not None:
            return self.attackers_per_round
        return attackers_in_proportion(self.attackers, self.clients, population)

    def _draw_clients(self, population: int, clients: int, key: Array) -> Array:
        honest, bad = population - self.attackers, self._attackers_in_round(population)
        if bad > self.attackers or not 0 <= clients - bad <= honest:
            raise ValueError(
                f"cannot draw {clients - bad} honest clients from {honest} and {bad} attackers from "
                f"{self.attackers}; lower clients or attackers_per_round"
            )
        honest_key, attacker_key = jax.random.split(key)
        attackers = honest + jax.random.permutation(attacker_key, self.attackers)[:bad]
        return jnp.concatenate([jax.random.permutation(honest_key, honest)[: clients - bad], attackers])

    def draw(self, data: ClientData, key: Array) -> Draw:
        """One round's clients and their batches."""
        who_key, batch_key, root_key = jax.random.split(key, 3)
        ids = None if self.clients is None else self._draw_clients(len(data.sizes), self.clients, who_key)
        starts, sizes = (
            jnp.asarray(column)[... if ids is None else ids] for column in (data.starts, data.sizes)
        )
        shape = (self.batch_size,) if self.local_steps is None else (self.local_steps, self.batch_size)

        def examples_at(indices: Array) -> PyTree:
            return jax.tree.map(lambda leaf: jnp.asarray(leaf)[indices], data.examples)

        places = starts[:, None] + jax.random.randint(
            batch_key, (len(sizes), math.prod(shape)), 0, sizes[:, None]
        )
        batches = examples_at(jnp.asarray(data.order)[places].reshape(len(sizes), *shape))
        root = None if data.root is None else examples_at(jax.random.choice(root_key, data.root, shape))
        return Draw(batches, ids, sizes.astype(float) if self.weighted else None, root)

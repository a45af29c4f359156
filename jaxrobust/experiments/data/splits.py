"""Ways to deal the training examples to clients.

A split returns one array of indices into `dataset.train` for each client. Every example goes to
exactly one client, and no client is left empty.
"""

import math
from collections.abc import Callable

import numpy as np

from jaxrobust.experiments.data.datasets import Dataset
from jaxrobust.experiments.errors import UserError


def iid(dataset: Dataset, *, clients: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Equal shares, at random."""
    return np.array_split(rng.permutation(len(_labels(dataset, clients))), clients)


def dirichlet(
    dataset: Dataset, *, clients: int, rng: np.random.Generator, alpha: float = 1.0
) -> list[np.ndarray]:
    """Each class is dealt in shares drawn from Dirichlet(alpha); a small alpha makes clients unlike."""
    if not 0 < alpha < math.inf:
        raise UserError(f"dirichlet needs a finite alpha > 0, got alpha={alpha}; try alpha=0.5")
    labels = _labels(dataset, clients)
    owners = np.empty(len(labels), int)
    for label in np.unique(labels):
        members = rng.permutation(np.flatnonzero(labels == label))
        ends = np.cumsum(rng.dirichlet(np.full(clients, alpha)))[:-1] * len(members)
        owners[members] = np.searchsorted(ends, np.arange(len(members)) + 0.5)
    return _by_owner(_without_empty_clients(owners, clients, rng))


def sorted_by_label(dataset: Dataset, *, clients: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Sorted by label and cut into equal pieces."""
    return np.array_split(np.argsort(_labels(dataset, clients), kind="stable"), clients)


def gamma_similarity(
    dataset: Dataset, *, clients: int, rng: np.random.Generator, gamma: float = 0.5
) -> list[np.ndarray]:
    """A share gamma is dealt at random and the rest sorted by label."""
    _check_share("gamma_similarity", "gamma", gamma)
    labels = _labels(dataset, clients)
    mixed, rest = np.split(rng.permutation(len(labels)), [round(gamma * len(labels))])
    rest = rest[np.argsort(labels[rest], kind="stable")]
    # array_split puts its longer pieces first: reversing one side keeps the totals within one example.
    pieces = zip(np.array_split(mixed, clients)[::-1], np.array_split(rest, clients), strict=True)
    return [np.concatenate(pair) for pair in pieces]


def fang(dataset: Dataset, *, clients: int, rng: np.random.Generator, q: float = 0.5) -> list[np.ndarray]:
    """Clients form one group per class; an example joins its own class's group with probability q."""
    _check_share("fang", "q", q)
    labels, classes = _labels(dataset, clients), dataset.classes
    if not 2 <= classes <= clients:
        raise UserError(
            f"fang needs two or more classes and a client for each, got {classes} classes and "
            f"{clients} clients; add clients or use dirichlet"
        )
    another = (labels + rng.integers(1, classes, len(labels))) % classes
    groups = np.where(rng.random(len(labels)) < q, labels, another)
    owners = np.empty(len(labels), int)
    # Groups are drawn at random, or the attackers, who are the last clients, would own whole classes.
    for group, members in enumerate(np.array_split(rng.permutation(clients), classes)):
        examples = rng.permutation(np.flatnonzero(groups == group))
        owners[examples] = np.resize(members, len(examples))
    return _by_owner(_without_empty_clients(owners, clients, rng))


def by_client(dataset: Dataset, *, clients: int, rng: np.random.Generator) -> list[np.ndarray]:
    """As the client_ids of an .npz file say, in the order of the ids."""
    if dataset.client_ids is None:
        raise UserError("by_client needs an .npz data set with a client_ids array; add one or use dirichlet")
    shares = _by_owner(dataset.client_ids)
    if len(shares) != clients:
        raise UserError(
            f"by_client found {len(shares)} client ids for {clients} clients; use --clients {len(shares)}"
        )
    return shares


SPLITS: dict[str, Callable[..., list[np.ndarray]]] = {
    "iid": iid,
    "dirichlet": dirichlet,
    "sorted": sorted_by_label,
    "gamma_similarity": gamma_similarity,
    "fang": fang,
    "by_client": by_client,
}


def _labels(dataset: Dataset, clients: int) -> np.ndarray:
    """The training labels, once it is clear that they suffice for `clients`."""
    examples = len(dataset.train.y)
    if not 1 <= clients <= examples:
        raise UserError(
            f"cannot deal {examples} training examples to {clients} clients; use 1 to {examples} clients"
        )
    return dataset.train.y


def _check_share(split: str, name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise UserError(f"{split} needs 0 <= {name} <= 1, got {name}={value}; try {name}=0.5")


def _without_empty_clients(owners: np.ndarray, clients: int, rng: np.random.Generator) -> np.ndarray:
    """Give each empty client one random example that its owner can spare. Redrawing might never end."""
    empty = np.setdiff1d(np.arange(clients), owners)
    order = rng.permutation(len(owners))
    spare = np.delete(order, np.unique(owners[order], return_index=True)[1])
    filled = owners.copy()
    filled[spare[: len(empty)]] = empty
    return filled


def _by_owner(owners: np.ndarray) -> list[np.ndarray]:
    sizes = np.unique(owners, return_counts=True)[1]
    return np.split(np.argsort(owners, kind="stable"), np.cumsum(sizes)[:-1])

"""Ways to deal the training examples to clients."""

# A stored config may name a split by its path in this module.
from jaxrobust.experiments.data.splits import (  # noqa: F401
    SPLITS,
    by_client,
    by_labels,
    by_shards,
    dirichlet,
    fang,
    gamma_similarity,
    iid,
    natural,
    sorted_by_label,
)

__all__ = ["SPLITS"]

"""Ways to deal the training examples to clients."""

# A stored config may name a split by its path in this module.
from jaxrobust.experiments.data.splits import (
    SPLITS,
)

__all__ = ["SPLITS"]

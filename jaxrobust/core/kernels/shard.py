"""What a kernel reads."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax import Array

from jaxrobust.core.stack.mixing import Mixing

# `formula(tile, *vectors)`: `tile` holds some columns of every row, and `vectors` the same columns of (d,) arrays.
Formula = Callable[..., Array]


class Shard(NamedTuple):
    """The columns of a stack that one device holds: on a single device, all of them."""

    blocks: Sequence[Array]  # each leaf as a matrix, in its own dtype
    mixing: Mixing | None  # still to be applied
    dtype: Any  # to compute in
    d: int  # the columns on all devices

    @property
    def n(self) -> int:
        return len(self.blocks[0] if self.mixing is None else self.mixing.matrix)

    @property
    def width(self) -> int:
        return sum(block.shape[1] for block in self.blocks)

    def read(self, columns: Array) -> Array:
        """Stored columns as a formula sees them."""
        tile = columns.astype(self.dtype)
        return tile if self.mixing is None else self.mixing.apply(tile)

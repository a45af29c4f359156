"""The clients' examples, held on the device, and their augmentation."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrobust.attacks.triggers import has_channels_first, like
from jaxrobust.core.components.checks import check_count
from jaxrobust.core.stack.layout import PyTree, overflows


class ClientData(NamedTuple):
    """A data set on the device, and its partition among the clients. Build it with `from_indices`.

    Attributes:
        examples: A pytree of arrays with a shared leading axis of examples, such as `(images, labels)`.
        order: The indices of all clients' examples, concatenated. Client i has
            `order[starts[i] : starts[i] + sizes[i]]`.
        starts: Where each client's indices begin in `order`.
        sizes: Each client's number of examples.
        root: The indices of the server's own examples, such as FLTrust's root set, or None.
    """

    examples: PyTree
    order: Array
    starts: Array
    sizes: Array
    root: Array | None = None

    @staticmethod
    def from_indices(examples: PyTree, indices: Sequence[Any], *, root: Any = None) -> "ClientData":
        """Builds the data from a list of each client's examples.

        Args:
            examples: A pytree of arrays with a shared leading axis of examples. A batch has the same structure.
            indices: For each client, a non-empty sequence of indices into `examples`. The attackers come last.
            root: The indices of the server's own examples, for the rules that need `root_batch` or `server_update`.

        Examples:
            >>> ClientData.from_indices(np.arange(10.0), [[0, 1, 2], [5]]).sizes
            Array([3, 1], dtype=int32)
        """
        if not all(map(np.ndim, jax.tree.leaves(examples))):
            raise TypeError("examples must be arrays, and a list of numbers is none; pass np.array(values)")
        if any(map(overflows, jax.tree.leaves(examples))):
            raise ValueError(
                "some examples are integers of more than 32 bits, which would wrap round in jax; "
                "number them from 0, make them floats, or set jax_enable_x64"
            )
        counts = {len(leaf) for leaf in jax.tree.leaves(examples)}
        if len(counts) != 1:
            raise ValueError(f"examples must share one leading axis, got lengths {sorted(counts)}")
        count = counts.pop()
        if isinstance(root, dict) or (isinstance(root, tuple | list) and any(map(np.ndim, root))):
            raise TypeError(
                "root takes the indices of the server's examples, not the examples; add those to `examples`, and pass "
                "their indices, as in root=np.arange(100)"
            )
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


@dataclasses.dataclass(frozen=True)
class CropFlip:
    """Random crops and horizontal flips of a batch of images, for `Sampler(augment=...)`.

    Call it as `augment((images, labels), key)`. Each image is padded, cropped back to its size at a random offset,
    and mirrored with probability one half. Images have the shape `(batch, height, width, channels)`, or have 1 or 3
    channels first.

    Args:
        padding: The number of pixels to add on each side before cropping.
        flip: Whether to mirror images. Turn it off for digits and letters.
        black: The value of the padding, which should be that of a black pixel after normalisation. It may be one
            number or one for each channel.

    Examples:
        >>> images, _ = CropFlip(padding=1)((jnp.ones((2, 8, 8, 3)), jnp.arange(2)), jax.random.key(0))
        >>> images.shape
        (2, 8, 8, 3)
    """

    padding: int = 4
    flip: bool = True
    black: float | tuple[float, ...] = 0.0

    def __post_init__(self) -> None:
        check_count("crop_flip", "padding", self.padding)

    def __call__(self, batch: Any, key: Array) -> Any:
        if not isinstance(batch, tuple | list) or len(batch) != 2 or jnp.ndim(batch[0]) != 4:
            raise ValueError(
                "crop_flip needs batches (images, labels), with images of (batch, height, width, channels); "
                f"got the shapes {jax.tree.map(jnp.shape, batch)}"
            )
        images, pad = jnp.asarray(batch[0]), self.padding
        if has_channels_first(images):
            varied_images, labels = self((jnp.moveaxis(images, 1, -1), batch[1]), key)
            return like(batch, jnp.moveaxis(varied_images, -1, 1), labels)
        count, height, width, channels = images.shape
        if pad >= min(height, width):
            raise ValueError(
                f"crop_flip's padding={pad} can crop all of a {height}x{width} image away; lower it"
            )
        black = jnp.broadcast_to(
            jnp.asarray(self.black, images.dtype), (height + 2 * pad, width + 2 * pad, channels)
        )

        def varied(image: Array, corner: Array, mirrors: Array) -> Array:
            padded = black.at[pad : pad + height, pad : pad + width].set(image)
            cropped = lax.dynamic_slice(
                padded, (corner[0], corner[1], jnp.zeros_like(corner[0])), image.shape
            )
            return jnp.where(mirrors, cropped[:, ::-1], cropped) if self.flip else cropped

        crop_key, flip_key = jax.random.split(key)
        corners = jax.random.randint(crop_key, (count, 2), 0, 2 * pad + 1)
        mirrors = jax.random.bernoulli(flip_key, shape=(count,))
        return like(batch, jax.vmap(varied)(images, corners, mirrors), batch[1])

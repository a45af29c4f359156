"""A convolution as matrix products. XLA's own is several times slower once it is differentiated in a loop.

Everything is stacked or unstacked along an outer axis. XLA makes one vectorised loop of that, and of its transpose,
so the derivatives of every order need no code of their own.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import polynomial

Pair = tuple[int, int]

_HEIGHT, _WIDTH = -3, -2
_FOUR_POINTS = (0, 1, -1)  # The last point is at infinity.
_SIX_POINTS = (0, 0.625, -0.625, 1.5, -1.5)  # These round half as much as the usual small integers.
# For each kernel, the points along its height and its width. Six along both would double a 3x3 kernel's error.
_POINTS = {(3, 3): (_FOUR_POINTS, _SIX_POINTS), (5, 5): (_SIX_POINTS, _SIX_POINTS)}
# With less than this, Winograd's transforms cost more than the products that they save.
_FEWEST_CHANNELS, _FEWEST_PIXELS, _SHORTEST_SIDE = 16, 256, 4


def convolve(images: Array, kernel: Array, *, stride: Pair, padding: Sequence[Pair]) -> Array:
    def windows(axis: int, size: int, step: int, border: Pair) -> _Windows:
        return _Windows(axis, size, step, border[0], (images.shape[axis] + sum(border) - size) // step + 1)

    down, across = map(windows, (_HEIGHT, _WIDTH), kernel.shape[:2], stride, padding)
    suits_winograd = (
        kernel.shape[:2] in _POINTS
        and stride == (1, 1)
        and kernel.shape[2] == images.shape[3]
        and kernel.dtype.itemsize >= 4
        and min(kernel.shape[2:]) >= _FEWEST_CHANNELS
        and len(images) * down.count * across.count >= _FEWEST_PIXELS
        and min(down.count, across.count) >= _SHORTEST_SIDE
    )
    return (_by_winograd if suits_winograd else _by_patches)(images, kernel, down, across)


@dataclasses.dataclass(frozen=True)
class _Windows:
    """`count` windows of `size` pixels, `step` apart, of which the first starts `before` pixels ahead of the image."""

    axis: int
    size: int
    step: int
    before: int
    count: int

    def pixels(self, images: Array) -> list[Array]:
        """For each place in a window, the pixel at that place of every window."""
        axis = self.axis % images.ndim
        images = _padded(_computed_once(images), axis, 0, -images.shape[axis] % self.step)
        # The transpose of a strided slice would be a slow loop that fills in the gaps.
        length = images.shape[axis] // self.step
        by_step = images.reshape(*images.shape[:axis], length, self.step, *images.shape[axis + 1 :])
        phases = jnp.unstack(by_step, axis=axis + 1)
        offsets = (divmod(place - self.before, self.step) for place in range(self.size))
        return [_padded(phases[phase], axis, -shift, self.count - length + shift) for shift, phase in offsets]


def _padded(array: Array, axis: int, before: int, after: int) -> Array:
    """Pads with zeros, or crops by a negative amount."""
    widths = [(before, after, 0) if other == axis else (0, 0, 0) for other in range(array.ndim)]
    return lax.pad(array, np.zeros((), array.dtype), widths) if before or after else array


def _computed_once(array: Array) -> Array:
    """Keeps XLA from fusing an array, or its cotangent, into a loop that reads each value several times."""
    result: Array = lax.optimization_barrier(array)
    return result


def _by_patches(images: Array, kernel: Array, down: _Windows, across: _Windows) -> Array:
    inputs, outputs = kernel.shape[2:]
    groups, patches = images.shape[3] // inputs, images
    for windows in (across, down):
        patches = lax.collapse(jnp.stack(windows.pixels(patches), 3), 3)
    if groups == 1:
        products = lax.collapse(patches, 0, 3) @ lax.collapse(kernel, 0, 3)
    else:
        places = down.size * across.size
        products = jnp.einsum(
            "npgi,pigo->ngo",
            patches.reshape(-1, places, groups, inputs),
            kernel.reshape(places, inputs, groups, -1),
        )
    return products.reshape(*patches.shape[:3], outputs)


class _Transforms(NamedTuple):
    """Winograd's minimal filtering along one axis: the matrices B^T, G and A^T of Lavin and Gray (2016)."""

    of_inputs: np.ndarray
    of_kernel: np.ndarray
    of_outputs: np.ndarray


@functools.cache
def _transforms(points: tuple[float, ...], size: int) -> _Transforms:
    def powers(count: int) -> np.ndarray:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    # Lagrange's polynomials. Their denominators go to the kernel, which leaves exact numbers for the images.
    others = [[other for other in points if other != point] for point in points]
    numerators = [
        *([*polynomial.polyfromroots(roots), 0] for roots in others),
        polynomial.polyfromroots(points),
    ]
    denominators = [math.prod(point - np.array(roots)) for point, roots in zip(points, others, strict=True)]
    return _Transforms(
        np.array(numerators), powers(size) / np.c_[[*denominators, 1]], powers(len(points) + 2 - size).T
    )


def _combined(matrix: np.ndarray, parts: Sequence[Array]) -> list[Array]:
    """The product of a small sparse matrix with a list of arrays."""

    def term(factor: float, part: Array) -> Array:
        return part if factor == 1 else part * factor

    rows = ([term(*pair) for pair in zip(row, parts, strict=True) if pair[0]] for row in matrix.tolist())
    return [functools.reduce(lax.add, terms) for terms in rows]


def _by_winograd(images: Array, kernel: Array, down: _Windows, across: _Windows) -> Array:
    """Works on tiles of several outputs, with about a third of the multiplications."""
    vertical, horizontal = map(_transforms, _POINTS[down.size, across.size], (down.size, across.size))
    passes = [(across, horizontal), (down, vertical)]
    tiles = images
    for windows, transforms in passes:
        outputs, inputs = transforms.of_outputs.shape
        tiling = dataclasses.replace(windows, size=inputs, step=outputs, count=-(-windows.count // outputs))
        tiles = jnp.stack(_combined(transforms.of_inputs, tiling.pixels(tiles)))

    of_kernel = np.kron(vertical.of_kernel, horizontal.of_kernel).astype(kernel.dtype)
    kernels = (of_kernel @ kernel.reshape(down.size * across.size, -1)).reshape(-1, *kernel.shape[2:])
    products = tiles.reshape(len(kernels), -1, kernel.shape[2]) @ kernels
    tiles = products.reshape(*tiles.shape[:-1], kernel.shape[3])

    for windows, transforms in reversed(passes):
        axis = windows.axis % (tiles.ndim - 1)
        interleaved = jnp.stack(_combined(transforms.of_outputs, jnp.unstack(tiles)), axis + 1)
        tiles = _computed_once(lax.collapse(interleaved, axis, axis + 2))
    return tiles[:, : down.count, : across.count]

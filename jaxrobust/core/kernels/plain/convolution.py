"""XLA's own convolution."""

from jax import Array, lax


def convolve(images: Array, kernel: Array, *, stride: int, padding: int) -> Array:
    """A square convolution of NHWC images."""
    layout = ("NHWC", "HWIO", "NHWC")
    borders = [(padding, padding)] * 2
    return lax.conv_general_dilated(images, kernel, (stride, stride), borders, dimension_numbers=layout)

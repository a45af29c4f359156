"""ResNet-18 (He, Zhang, Ren and Sun 2016), laid out as torch's so that its weights carry over."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import flax.linen as nn
import jax

from jaxrobust.core.components.checks import check_choice
from jaxrobust.experiments.models.checks import check_images, check_sizes
from jaxrobust.experiments.models.layers import Conv
from jaxrobust.experiments.models.norms import GROUPS, normaliser

_conv = functools.partial(
    Conv, use_bias=False, wide=True, kernel_init=nn.initializers.variance_scaling(2.0, "fan_out", "normal")
)


class ResNet18(nn.Module):
    """ResNet-18: four stages of two residual blocks, of 1, 2, 4 and 8 times `width` channels.

    The "cifar" stem is a 3x3 convolution. The "imagenet" stem is torchvision's: a 7x7 convolution and a 3x3 max
    pool, each of stride 2.
    """

    classes: int
    width: int = 64
    norm: Literal["batch", "group"] = "batch"
    groups: int = GROUPS
    stem: Literal["cifar", "imagenet"] = "cifar"
    client_chunk: ClassVar[int | None] = 1

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        check_images("resnet18", x, smallest=1)
        check_sizes("resnet18", width=self.width)
        check_choice("resnet18", "stem", self.stem, ("cifar", "imagenet"))
        norm = normaliser("resnet18", self.norm, self.groups, channels=self.width, train=train)
        size, stride = (3, 1) if self.stem == "cifar" else (7, 2)
        x = nn.relu(norm(name="norm1")(_conv(self.width, size, stride, size // 2, name="conv1")(x)))
        if self.stem == "imagenet":
            x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))  # type: ignore[no-untyped-call]
        for stage in range(4):
            for block in range(2):
                stride = 2 if stage > 0 and block == 0 else 1
                x = _Block(self.width * 2**stage, stride, norm, name=f"layer{stage + 1}_{block}")(x)
        return nn.Dense(self.classes, name="head")(x.mean((1, 2)))


class _Block(nn.Module):
    features: int
    stride: int
    norm: Callable[..., Any]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        y = nn.relu(self.norm(name="norm1")(_conv(self.features, 3, self.stride, 1, name="conv1")(x)))
        y = self.norm(name="norm2")(_conv(self.features, 3, 1, 1, name="conv2")(y))
        if self.stride > 1:
            x = self.norm(name="shortcut_norm")(_conv(self.features, 1, self.stride, name="shortcut_conv")(x))
        return nn.relu(x + y)

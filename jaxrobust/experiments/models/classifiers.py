"""The models for tables and images: linen modules that are called as `model(x, train)`.

Dropout draws from the "dropout" stream, and collections other than "params" are model state.
`client_chunk` is how many clients' gradients a CPU does best to compute at once, and `title` is the name in a report.
"""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrobust.core.components.checks import check_choice
from jaxrobust.experiments.models.layers import (
    GROUPS,
    check_images,
    check_sizes,
    conv,
    flatten,
    max_pool,
    normaliser,
    refuse_groups,
)

_resnet18_conv = functools.partial(
    conv, use_bias=False, kernel_init=nn.initializers.variance_scaling(2.0, "fan_out", "normal")
)

_VGG_CHANNELS = (64, 128, 256, 512, 512)
# With flax's default the signal would shrink at every ReLU, and without a norm nothing restores it.
_HE = nn.initializers.variance_scaling(2.0, "fan_in", "normal")


class Logistic(nn.Module):
    """Multinomial logistic regression."""

    classes: int
    client_chunk: ClassVar[int | None] = None
    title: ClassVar[str] = "linear model"

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        return nn.Dense(self.classes)(flatten(x))


class MLP(nn.Module):
    """One hidden layer of 100 units."""

    classes: int
    client_chunk: ClassVar[int | None] = 1
    title: ClassVar[str] = "MLP"

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        x = nn.relu(nn.Dense(100)(flatten(x)))
        return nn.Dense(self.classes)(x)


class CNN(nn.Module):
    """Conv 20, pool, conv 50 (both 5x5), pool, dense 500."""

    classes: int
    client_chunk: ClassVar[int | None] = 1
    title: ClassVar[str] = "CNN"

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        check_images("cnn", x, smallest=4)
        padding = 2 if min(x.shape[1:3]) < 16 else 0  # Without it, nothing is left of a small image.
        for features in (20, 50):
            # ReLU commutes with the maximum, and after it has a quarter of the values to handle.
            x = nn.relu(max_pool(conv(features, 5, padding=padding)(x)))
        x = nn.relu(nn.Dense(500)(flatten(x)))
        return nn.Dense(self.classes)(x)


class BucketingCNN(nn.Module):
    """The network of Karimireddy, He and Jaggi 2022, with dropout and torch's initialisation."""

    classes: int
    client_chunk: ClassVar[int | None] = 1
    title: ClassVar[str] = "CNN of the bucketing paper"

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        check_images("bucketing_cnn", x, smallest=6)
        x = nn.relu(conv(32, 3, **_torch_init(9 * x.shape[-1]))(x))
        x = max_pool(conv(64, 3, **_torch_init(9 * 32))(x))
        x = flatten(nn.Dropout(0.25, broadcast_dims=(1, 2), deterministic=not train)(x))
        x = nn.relu(nn.Dense(128, **_torch_init(x.shape[-1]))(x))
        x = nn.Dropout(0.5, deterministic=not train)(x)
        return nn.Dense(self.classes, **_torch_init(128))(x)


class ResNet(nn.Module):
    """ResNet-8 with BatchNorm: three residual blocks of 16, 32 and 64 channels."""

    classes: int
    client_chunk: ClassVar[int | None] = 1
    title: ClassVar[str] = "ResNet"

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        def conv_norm(x: jax.Array, features: int, size: int, stride: int = 1) -> jax.Array:
            x = conv(features, size, stride, padding=size // 2, use_bias=False)(x)
            return jnp.asarray(nn.BatchNorm(use_running_average=not train, momentum=0.9)(x))

        check_images("resnet", x, smallest=1)
        x = nn.relu(conv_norm(x, 16, 3))
        for features, stride in ((16, 1), (32, 2), (64, 2)):
            residual = conv_norm(nn.relu(conv_norm(x, features, 3, stride)), features, 3)
            x = nn.relu(residual + (x if stride == 1 else conv_norm(x, features, 1, stride)))
        return nn.Dense(self.classes)(x.mean((1, 2)))


class FemnistCNN(nn.Module):
    """LEAF's network for FEMNIST: conv 32, pool, conv 64 (both 5x5 and padded), pool, dense 2048."""

    classes: int
    client_chunk: ClassVar[int | None] = 1
    title: ClassVar[str] = "FEMNIST CNN"

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        check_images("femnist_cnn", x, smallest=4)
        for features in (32, 64):
            x = nn.relu(max_pool(conv(features, 5, padding=2)(x)))
        x = nn.relu(nn.Dense(2048)(flatten(x)))
        return nn.Dense(self.classes)(x)


def _torch_init(fan_in: int) -> dict[str, Any]:
    """Kernel and bias uniform within 1 / sqrt(fan_in)."""

    def uniform(key: jax.Array, shape: tuple[int, ...], dtype: Any = jnp.float32) -> jax.Array:
        return jax.random.uniform(key, shape, dtype, -(fan_in**-0.5), fan_in**-0.5)

    return {"kernel_init": uniform, "bias_init": uniform}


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
    title: ClassVar[str] = "ResNet-18"

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        check_images("resnet18", x, smallest=1)
        check_sizes("resnet18", width=self.width)
        check_choice("resnet18", "stem", self.stem, ("cifar", "imagenet"))
        norm = normaliser("resnet18", self.norm, self.groups, channels=self.width, train=train)
        size, stride = (3, 1) if self.stem == "cifar" else (7, 2)
        x = nn.relu(norm(name="norm1")(_resnet18_conv(self.width, size, stride, size // 2, name="conv1")(x)))
        if self.stem == "imagenet":
            x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))  # type: ignore[no-untyped-call]
        for stage in range(4):
            for block in range(2):
                stride = 2 if stage > 0 and block == 0 else 1
                x = _ResidualBlock(self.width * 2**stage, stride, norm, name=f"layer{stage + 1}_{block}")(x)
        return nn.Dense(self.classes, name="head")(x.mean((1, 2)))


class _ResidualBlock(nn.Module):
    features: int
    stride: int
    norm: Callable[..., Any]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        y = nn.relu(
            self.norm(name="norm1")(_resnet18_conv(self.features, 3, self.stride, 1, name="conv1")(x))
        )
        y = self.norm(name="norm2")(_resnet18_conv(self.features, 3, 1, 1, name="conv2")(y))
        if self.stride > 1:
            x = self.norm(name="shortcut_norm")(
                _resnet18_conv(self.features, 1, self.stride, name="shortcut_conv")(x)
            )
        return nn.relu(x + y)


class _VGG(nn.Module):
    classes: int
    norm: Literal["none", "batch", "group"] = "none"
    groups: int = GROUPS
    client_chunk: ClassVar[int | None] = 1
    label: ClassVar[str]
    title: ClassVar[str]
    convolutions: ClassVar[tuple[int, ...]]  # Before each pool.
    hidden_layers: ClassVar[int]

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        check_images(self.label, x, smallest=2 ** len(_VGG_CHANNELS))
        check_choice(self.label, "norm", self.norm, ("none", "batch", "group"))
        norm = None
        if self.norm == "none":
            refuse_groups(self.label, self.groups)
        else:
            norm = normaliser(self.label, self.norm, self.groups, channels=_VGG_CHANNELS[0], train=train)
        for features, count in zip(_VGG_CHANNELS, self.convolutions, strict=True):
            for _ in range(count):
                x = conv(features, 3, padding=1, kernel_init=_HE)(x)
                x = nn.relu(norm()(x) if norm else x)
            x = max_pool(x)
        x = flatten(x)
        for _ in range(self.hidden_layers):
            x = nn.relu(nn.Dense(512, kernel_init=_HE)(nn.Dropout(0.5, deterministic=not train)(x)))
        # He's scale grows with every pool and dropout, so a head of the usual scale would start far from uniform.
        return nn.Dense(self.classes, kernel_init=nn.initializers.normal(0.01))(x)


class VGG9(_VGG):
    """Eight 3x3 convolutions of 64 to 512 channels, five pools, and one dense layer."""

    label = "vgg9"
    title = "VGG-9"
    convolutions = (1, 1, 2, 2, 2)
    hidden_layers = 0


class VGG11(_VGG):
    """The convolutions of vgg9, then two hidden layers of 512, each after dropout."""

    label = "vgg11"
    title = "VGG-11"
    convolutions = (1, 1, 2, 2, 2)
    hidden_layers = 2


class VGG16(_VGG):
    """Thirteen 3x3 convolutions, then two hidden layers of 512, each after dropout."""

    label = "vgg16"
    title = "VGG-16"
    convolutions = (2, 2, 3, 3, 3)
    hidden_layers = 2

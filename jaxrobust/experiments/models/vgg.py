"""The VGG networks (Simonyan and Zisserman 2015) in the sizes that backdoor papers train on CIFAR."""

from typing import ClassVar, Literal

import flax.linen as nn
import jax

from jaxrobust.core.components.checks import check_choice
from jaxrobust.experiments.models.checks import check_images
from jaxrobust.experiments.models.layers import Conv, flatten, max_pool
from jaxrobust.experiments.models.norms import GROUPS, normaliser, refuse_groups

_CHANNELS = (64, 128, 256, 512, 512)
# With flax's default the signal would shrink at every ReLU, and without a norm nothing restores it.
_HE = nn.initializers.variance_scaling(2.0, "fan_in", "normal")


class _VGG(nn.Module):
    classes: int
    norm: Literal["none", "batch", "group"] = "none"
    groups: int = GROUPS
    client_chunk: ClassVar[int | None] = 1
    label: ClassVar[str]
    convolutions: ClassVar[tuple[int, ...]]  # Before each pool.
    hidden_layers: ClassVar[int]

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        check_images(self.label, x, smallest=2 ** len(_CHANNELS))
        check_choice(self.label, "norm", self.norm, ("none", "batch", "group"))
        norm = None
        if self.norm == "none":
            refuse_groups(self.label, self.groups)
        else:
            norm = normaliser(self.label, self.norm, self.groups, channels=_CHANNELS[0], train=train)
        for features, count in zip(_CHANNELS, self.convolutions, strict=True):
            for _ in range(count):
                x = Conv(features, 3, padding=1, kernel_init=_HE, wide=True)(x)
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
    convolutions = (1, 1, 2, 2, 2)
    hidden_layers = 0


class VGG11(_VGG):
    """The convolutions of vgg9, then two hidden layers of 512, each after dropout."""

    label = "vgg11"
    convolutions = (1, 1, 2, 2, 2)
    hidden_layers = 2


class VGG16(_VGG):
    """Thirteen 3x3 convolutions, then two hidden layers of 512, each after dropout."""

    label = "vgg16"
    convolutions = (2, 2, 3, 3, 3)
    hidden_layers = 2

import re

import jax
import numpy as np
import pytest

from jaxrobust.experiments.models import MODELS

KEY = jax.random.key(0)
CIFAR = np.zeros((2, 32, 32, 3), np.float32)


def variable_shapes(name, x=CIFAR, classes=10, **fields):
    return jax.eval_shape(MODELS[name](classes=classes, **fields).init, KEY, x)


@pytest.mark.parametrize(
    ("name", "fields", "count"),
    [
        ("resnet18", {}, 11_173_962),
        ("resnet18", {"classes": 100}, 11_220_132),
        ("resnet18", {"width": 32}, 2_797_610),
        ("resnet18", {"stem": "imagenet"}, 11_181_642),
        ("resnet18", {"norm": "group", "groups": 32}, 11_173_962),
        ("vgg9", {}, 9_225_610),
        ("vgg9", {"norm": "batch"}, 9_231_114),
        ("vgg11", {}, 9_750_922),
        ("vgg16", {}, 15_245_130),
        ("femnist_cnn", {"classes": 62, "x": np.zeros((2, 28, 28, 1), np.float32)}, 6_603_710),
    ],
)
def test_parameter_counts_are_the_published_ones(name, fields, count):
    variables = variable_shapes(name, **fields)
    assert sum(leaf.size for leaf in jax.tree.leaves(variables["params"])) == count
    has_statistics = fields.get("norm", "batch" if name == "resnet18" else "none") == "batch"
    assert ("batch_stats" in variables) == has_statistics


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("resnet18", {"width": 0}, "resnet18 needs width >= 1, got width=0"),
        ("resnet18", {"stem": "tiny"}, "no stem='tiny'; use one of 'cifar', 'imagenet'"),
        ("resnet18", {"norm": "none"}, "no norm='none'; use one of 'batch', 'group'"),
        ("resnet18", {"norm": "group", "groups": 32, "width": 16}, "divide its first layer's 16 channels"),
        ("resnet18", {"norm": "group", "groups": 0}, "divide its first layer's 64 channels, got 0"),
        ("resnet18", {"groups": 8}, "write resnet18:norm=group:groups=8"),
        ("vgg9", {"groups": 8}, "write vgg9:norm=group:groups=8"),
        ("vgg16", {"x": CIFAR[:, :28]}, "at least 32x32, got examples of shape (28, 32, 3); use mlp"),
        ("resnet18", {"x": np.zeros((2, 9), np.int32)}, "use lstm or transformer"),
    ],
)
def test_refusals_name_the_cause(name, fields, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        variable_shapes(name, **fields)


@pytest.mark.slow
def test_the_signal_survives_vggs_thirteen_convolutions():
    """Under flax's default initialisation each ReLU would halve its square, to 1e-4 in all."""
    model, x = MODELS["vgg16"](classes=10), np.random.default_rng(0).normal(size=CIFAR.shape).astype("f4")
    run = jax.jit(lambda key: model.init_with_output(key, x, capture_intermediates=True, mutable=True))
    logits, variables = run(jax.random.key(0, impl="unsafe_rbg"))
    (last,) = variables["intermediates"]["Conv_12"]["__call__"]
    assert 0.3 < np.mean(np.square(last)) < 30
    assert np.abs(logits).max() < 2

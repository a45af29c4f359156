"""The models for tables and images, and their layers."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrobust.experiments.models import MODELS
from jaxrobust.experiments.models.layers import max_pool

KEY = jax.random.key(0)
CIFAR = np.zeros((2, 32, 32, 3), np.float32)


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def shapes(name, *example):
    """The shapes of a model's logits and variables, for a batch of three."""
    return jax.eval_shape(MODELS[name](classes=10).init_with_output, KEY, normal(3, *example))


def variable_shapes(name, x=CIFAR, classes=10, **fields):
    return jax.eval_shape(MODELS[name](classes=classes, **fields).init, KEY, x)


def assert_close(ours, theirs):
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(a, b, atol=2e-5 * np.abs(b).max())


@pytest.mark.parametrize(
    ("name", "count"), [("logistic", 7850), ("mlp", 79_510), ("cnn", 431_080), ("bucketing_cnn", 1_199_882)]
)
def test_parameter_counts_on_mnist_are_the_published_ones(name, count):
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes(name, 28, 28, 1)[1])) == count


@pytest.mark.parametrize(
    "name", ["logistic", "mlp", "cnn", "resnet", "bucketing_cnn", "femnist_cnn", "resnet18"]
)
@pytest.mark.parametrize("example", [(8, 8, 1), (15, 33, 3)])
def test_models_take_small_odd_and_coloured_images(name, example):
    assert shapes(name, *example)[0].shape == (3, 10)


@pytest.mark.parametrize("name", ["cnn", "resnet", "bucketing_cnn", "femnist_cnn", "resnet18", "vgg11"])
def test_image_models_refuse_tables(name):
    with pytest.raises(ValueError, match=rf"{name} needs images.*\(20,\); use mlp"):
        shapes(name, 20)


def test_pooling_equals_flaxs():
    x = normal(2, 7, 6, 3)

    def with_gradient(pool):
        return jax.jit(lambda x: (pool(x), jax.grad(lambda x: jnp.exp(pool(x)).sum())(x)))(x)

    assert_close(with_gradient(max_pool), with_gradient(lambda x: nn.max_pool(x, (2, 2), (2, 2))))
    at_a_tie = jax.grad(lambda x: max_pool(x).sum())(jnp.ones((1, 2, 2, 1)))
    np.testing.assert_array_equal(at_a_tie, 0.25)
    of_three = jax.grad(lambda x: max_pool(x).sum())(jnp.array([1.0, 1, 0, 1]).reshape(1, 2, 2, 1))
    np.testing.assert_allclose(of_three.ravel(), [1 / 3, 1 / 3, 0, 1 / 3])


@pytest.mark.parametrize(("platform", "native"), [("cpu", False), ("cuda", True), ("tpu", True)])
def test_only_the_cpu_avoids_the_native_convolution(platform, native, monkeypatch):
    monkeypatch.setenv("JAXROBUST_KERNELS", "auto")
    x = normal(3, 8, 8, 1)
    gradient = jax.jit(jax.grad(lambda variables: MODELS["cnn"](classes=10).apply(variables, x).sum()))
    exported = jax.export.export(gradient, platforms=[platform])(shapes("cnn", 8, 8, 1)[1])
    assert ("stablehlo.convolution" in exported.mlir_module()) == native


def test_bucketing_cnn_has_torchs_initialisation_and_drops_out_only_in_training():
    model, x = MODELS["bucketing_cnn"](classes=10), normal(3, 8, 8, 1)
    variables = jax.jit(model.init)(KEY, x)
    for layer in variables["params"].values():
        bound = np.prod(layer["kernel"].shape[:-1]) ** -0.5
        assert 0.95 * bound < np.abs(layer["kernel"]).max() <= bound
        assert 0 < np.abs(layer["bias"]).max() <= bound
    apply = jax.jit(
        lambda key, train: model.apply(variables, x, train, rngs={"dropout": key}), static_argnums=1
    )
    other = jax.random.key(1)
    assert np.array_equal(apply(KEY, False), apply(other, False))
    assert not np.array_equal(apply(KEY, True), apply(other, True))


def test_resnet_moves_its_statistics_in_training():
    model, x = MODELS["resnet"](classes=10), normal(3, 4, 4, 1)
    variables = jax.tree.map(lambda leaf: normal(*leaf.shape), shapes("resnet", 4, 4, 1)[1])
    _, moved = jax.jit(lambda variables: model.apply(variables, x, True, mutable="batch_stats"))(variables)
    assert not any(jax.tree.leaves(jax.tree.map(np.allclose, moved["batch_stats"], variables["batch_stats"])))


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

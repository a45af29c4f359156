import functools
import re
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

from jaxrobust.experiments.errors import UserError
from jaxrobust.experiments.models import MODELS
from jaxrobust.experiments.models.weights import fitted, named_arrays, read_arrays
from tests.experiments import torch_resnet18
from tests.experiments.torch_resnet18 import random_weights

IMAGES = np.random.default_rng(0).normal(size=(2, 36, 33, 3)).astype(np.float32)
PARAMS = {"Dense_0": {"kernel": np.float32([[1, 2, 3], [4, 5, 6]]).T, "bias": np.float32([7, 8])}}
STATE = {"batch_stats": {"mean": np.float32([0.5]), "count": np.int32(3)}}
OURS = {
    "params/Dense_0/bias": PARAMS["Dense_0"]["bias"],
    "params/Dense_0/kernel": PARAMS["Dense_0"]["kernel"],
    "state/batch_stats/count": np.array(3, np.int32),
    "state/batch_stats/mean": STATE["batch_stats"]["mean"],
}


def like(*trees):
    return jax.eval_shape(lambda: trees)


@functools.cache
def resnet(classes=5, width=2, **fields):
    """The model, and the shapes of its parameters and its state."""
    model = MODELS["resnet18"](classes, width, **fields)
    variables = jax.eval_shape(model.init, jax.random.key(0), IMAGES)
    return model, variables.pop("params"), variables or None


def assert_equal(ours, expected):
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), ours, expected)


def refused(message):
    return pytest.raises(UserError, match=re.escape(message))


@pytest.mark.parametrize(("stem", "norm"), [("imagenet", "batch"), ("cifar", "batch"), ("cifar", "group")])
def test_torchs_weights_give_torchs_logits(stem, norm):
    weights = random_weights(width=4, stem={"cifar": 3, "imagenet": 7}[stem], statistics=norm == "batch")
    model, *shapes = resnet(width=4, stem=stem, norm=norm)
    params, state, notes = fitted(weights, *shapes, "file")
    expected = torch_resnet18.logits(weights, IMAGES.transpose(0, 3, 1, 2), groups={"group": 2}.get(norm))
    assert np.abs(expected[0] - expected[1]).max() > 0.01
    ours = jax.jit(model.apply)({"params": params, **(state or {})}, IMAGES)
    np.testing.assert_allclose(ours, expected, atol=1e-4, rtol=1e-5)
    assert ["how many groups" in note for note in notes] == [True] * (norm == "group")


def test_the_cifar_codes_names_under_data_parallel_mean_the_same():
    weights, shapes = random_weights(), resnet()[1:]
    renamed = {
        "module." + name.replace("downsample", "shortcut").replace("fc.", "linear."): array
        for name, array in weights.items()
    }
    assert_equal(fitted(renamed, *shapes, "file"), fitted(weights, *shapes, "file"))


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16, np.float64])
def test_other_floats_become_the_models(dtype, tmp_path):
    weights = {name: a.astype(dtype) if a.ndim else a for name, a in random_weights().items()}
    save_file(weights, tmp_path / "model.safetensors")
    params, _, _ = fitted(read_arrays(tmp_path / "model.safetensors"), *resnet()[1:], "file")
    assert_equal(params["head"]["kernel"], weights["fc.weight"].T.astype(np.float32))


def test_a_torch_head_for_other_classes_is_left_out():
    params, _, notes = fitted(random_weights(classes=9), *resnet()[1:], "file")
    assert params["head"] == {"kernel": None, "bias": None}
    assert len(jax.tree.leaves(params)) == len(jax.tree.leaves(resnet()[1])) - 2
    assert notes == ["file has 9 classes and the data 5, so the last layer starts afresh"]


def test_a_head_under_our_names_must_fit():
    ours = named_arrays(*fitted(random_weights(), *resnet()[1:], "file")[:2])
    with refused("params/head/bias is (5,) where the model's is (9,)"):
        fitted(ours, *resnet(classes=9)[1:], "file")


@pytest.mark.parametrize(
    ("fields", "changes", "message"),
    [
        ({"stem": 7}, {}, "with stem=imagenet; use --model resnet18:width=2:stem=imagenet"),
        ({"width": 3, "statistics": False}, {}, "use --model resnet18:width=3:norm=group"),
        ({"channels": 1}, {}, "takes images of 1 channels, but the data have 3"),
        ({}, {"layer2.0.bn1.bias": None}, "it lacks params/layer2_0/norm1/bias."),
        ({}, {"layer1.0.conv3.weight": np.ones(2)}, "no place for layer1.0.conv3.weight."),
        ({}, {"linear.bias": np.ones(5)}, "no place for linear.bias."),
        ({"classes": 9}, {"fc.weight": np.ones((9, 7))}, "is (7, 9) where the model's is (16, 5)"),
        ({}, {"bn1.running_var": np.float32([1, np.nan])}, "values in state/batch_stats/norm1/var;"),
    ],
)
def test_torch_weights_that_do_not_fit_are_refused(fields, changes, message):
    weights = {name: a for name, a in (random_weights(**fields) | changes).items() if a is not None}
    with refused(message):
        fitted(weights, *resnet()[1:], "file")


def test_another_model_is_told_which_takes_a_resnet():
    with refused("use --model resnet18:width=2"):
        fitted(random_weights(), *like(PARAMS, None), "file")


@pytest.mark.parametrize("suffix", [".safetensors", ".npz"])
def test_a_model_comes_back_from_a_file(suffix, tmp_path):
    arrays, path = named_arrays(PARAMS, STATE), tmp_path / f"model{suffix}"
    assert_equal(arrays, OURS)
    np.savez(path, **arrays) if suffix == ".npz" else save_file(arrays, path)
    assert_equal(fitted(read_arrays(path), *like(PARAMS, STATE), "file"), (PARAMS, STATE, []))


def test_keys_bare_arrays_and_no_state_come_back():
    key, weight = jax.random.key(5), np.float32([1, 2])
    _, state, _ = fitted(named_arrays(weight, {"key": key}), *like(weight, {"key": key}), "file")
    assert state["key"] == key
    assert_equal(fitted(named_arrays(weight, None), *like(weight, None), "file"), (weight, None, []))


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: name.partition("/")[2],
        lambda name: name.removeprefix("state/"),
        lambda name: name.partition("/")[2].replace("/", "."),
    ],
)
def test_flaxs_own_names_fit(rename):
    arrays = {rename(name): array for name, array in OURS.items()}
    assert_equal(fitted(arrays, *like(PARAMS, STATE), "file"), (PARAMS, STATE, []))


def test_an_nnx_models_names_need_no_ending():
    params = {"linear/bias/value": np.float32([1])}
    assert_equal(fitted({"linear.bias": np.float32([1])}, *like(params, None), "file")[0], params)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"params/Dense_0/bias": None}, "file does not fit the model: it lacks params/Dense_0/bias."),
        ({name: np.ones(1) for name in "abcdef"}, "no place for a, b, c, d and 2 more"),
        ({"Dense_0/bias": np.ones(2)}, "holds params/Dense_0/bias twice"),
        ({"params/Dense_0/bias": np.ones(1)}, "params/Dense_0/bias is (1,) where the model's is (2,)"),
        ({"params/Dense_0/bias": np.ones(2, np.int8)}, "is int8 where the model's is float32"),
        ({"params/Dense_0/bias": np.array(["a", "b"])}, "is <U1 where the model's is float32"),
        ({"params/Dense_0/bias": np.array([0, 1e60])}, "too large values in params/Dense_0/bias"),
    ],
)
def test_arrays_that_do_not_fit_are_refused(changes, message):
    arrays = {name: array for name, array in (OURS | changes).items() if array is not None}
    with refused(message):
        fitted(arrays, *like(PARAMS, STATE), "file")


def test_names_with_two_meanings_are_refused():
    with refused("could be params/w or state/w"):
        fitted({"w": np.ones(1)}, *like({"w": np.ones(1)}, {"w": np.ones(1)}), "file")
    with refused("both called params/a/b"):
        named_arrays({"a": {"b": np.ones(1)}, "a/b": np.ones(1)}, None)


def as_torch_saves(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", b"no array")


def cut_short(path):
    np.savez(path, w=np.ones(99)) if path.suffix == ".npz" else save_file({"w": np.ones(99)}, path)
    path.write_bytes(path.read_bytes()[:-40])


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("model.pth", as_torch_saves, "is a pickle, which can run code when it is read; convert it"),
        ("model.h5", as_torch_saves, "give a .safetensors or .npz file"),
        ("model.npz", lambda path: None, "there is no file"),
        ("model.npz", as_torch_saves, "If torch.save wrote it"),
        ("model.safetensors", as_torch_saves, "If torch.save wrote it"),
        ("model.npz", lambda path: np.savez(path, params={"w": 1}), "holds more than plain arrays"),
        ("model.npz", np.savez, "holds no arrays"),
        ("model.npz", cut_short, "is damaged"),
        ("model.safetensors", cut_short, "is damaged"),
    ],
)
def test_files_that_hold_no_weights_are_refused(name, write, message, tmp_path):
    write(tmp_path / name)
    with refused(message):
        read_arrays(tmp_path / name)

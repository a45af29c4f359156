"""Torch tensors in place of JAX arrays."""

import io

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrobust as jr
from jaxrobust import aggregators, attacks, sparsify
from tests.catalogue import KEY, normal

torch = pytest.importorskip("torch")


def tensor(*shape, seed=0):
    return torch.from_numpy(normal(*shape, seed=seed))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: aggregators.multi_krum(x, f=1),
        lambda x: aggregators.Bucketing(2)(x, key=KEY),
        lambda x: attacks.alie(honest=x, f=2, z=1.0),
        lambda x: sparsify.top_k(x, k=2),
        lambda x: sparsify.top_k_mask(x, k=2),
        lambda x: sparsify.decode(sparsify.encode(x, k=2)),
        lambda x: jr.concat(x, x),
        lambda x: jr.stack([x, x]),
        lambda x: jr.flatten(x)[1](jr.flatten(x)[0]),
        jr.pairwise_distances,
    ],
)
def test_tensors_give_the_tensors_of_what_arrays_give(call):
    arrays = {"w": normal(7, 2, 3), "b": normal(7, 3, seed=1)}
    expected = jax.tree.map(lambda leaf: torch.tensor(np.asarray(leaf)), call(arrays))
    torch.testing.assert_close(call(jax.tree.map(torch.from_numpy, arrays)), expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16"])
def test_the_dtype_stays_and_so_do_the_digits(dtype):
    x = (1 + tensor(5, 8).double() / 3).to(getattr(torch, dtype))
    torch.testing.assert_close(aggregators.median(x), x.median(dim=0).values, rtol=0, atol=0)
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("d", [6, 40_001])
def test_views_and_lists_of_rows_are_read_as_they_look(d):
    x = tensor(5, d)
    views = x.T.contiguous().T, torch.cat([x[0, :1], x.ravel()])[1:].view(5, d), (-x)._neg_view(), list(x)
    for view in views:
        assert torch.equal(aggregators.median(view), x.median(dim=0).values)
    assert torch.equal(aggregators.median(x[:1].expand(5, d)), x[0])


def test_lists_that_are_no_rows_are_refused():
    with pytest.raises(ValueError, match=r"lengths \[3, 4\]"):
        aggregators.median([tensor(3), tensor(4)])
    with pytest.raises(TypeError, match="clients or layers"):
        aggregators.median([tensor(3, 2), tensor(3, 2)])


def test_keywords_may_be_tensors_and_leaves_may_be_arrays():
    x, weights = normal(4, 3), torch.tensor([2**33, 0, 2**33, 5])
    stack, present = {"a": x, "b": torch.from_numpy(x)}, torch.tensor([True, True, True, False])
    for leaf in aggregators.mean(stack, weights=weights, present=present).values():
        assert_allclose(leaf.numpy(), x[::2].mean(axis=0), rtol=1e-6)


def test_state_and_info_are_tensors_that_torch_saves():
    rule, x = jr.chain(aggregators.Momentum(0.5), aggregators.Krum(1)), tensor(5, 3)
    _, state, _ = rule.step(x, rule.init(x))
    torch.save(state, file := io.BytesIO())
    update, _, info = rule.step(x, torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    torch.testing.assert_close(update, 0.75 * x[~info["rejected"]][0])


def test_no_two_results_share_their_memory():
    x = tensor(5, 3)
    state = attacks.AutoMimic(1).init(x)
    state["mean"] += 1
    assert not state["direction"].any()
    update, centre, _ = aggregators.CenteredClipping(1.0).step(x, torch.zeros(3))
    update.zero_()
    aggregators.clip(x, radius=1e9).zero_()
    assert centre.all()
    assert torch.equal(x, tensor(5, 3))


def test_gradients_reach_the_stack_and_the_hyperparameters():
    x, radius = tensor(7, 4).requires_grad_(), torch.tensor(1.5, requires_grad=True)
    rule = jr.chain(aggregators.Clip(radius), aggregators.TrimmedMean(2))
    clipped = x * (radius / x.norm(dim=1, keepdim=True)).clamp(max=1)
    expected = torch.autograd.grad(clipped.sort(dim=0).values[2:-2].mean(dim=0).square().sum(), (x, radius))
    for update in rule(x), rule.step(list(x), rule.init(x))[0]:
        torch.testing.assert_close(torch.autograd.grad(update.square().sum(), (x, radius)), expected)
    with torch.no_grad():
        assert not rule(x).requires_grad


def test_gradients_in_float64_match_finite_differences():
    assert torch.autograd.gradcheck(
        lambda x: attacks.alie(x, f=1, z=1.0), tensor(3, 2).double().requires_grad_()
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_gradient_that_would_be_wrong_is_refused():
    x = tensor(5, 2).requires_grad_()
    changed = x * 1
    update = aggregators.median(changed)
    changed[0] = 9
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        update.sum().backward()
    (first,) = torch.autograd.grad(aggregators.median(x).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="once_differentiable"):
        first.sum().backward()
    forward = torch.autograd.forward_ad
    with forward.dual_level(), pytest.raises(NotImplementedError, match="forward mode"):
        aggregators.median(forward.make_dual(tensor(5, 2), tensor(5, 2)))
    with pytest.raises(TypeError, match="cannot trace torch tensors"):
        jax.grad(lambda radius: aggregators.clip(x, radius=radius).sum())(1.0)

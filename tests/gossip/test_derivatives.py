"""A gradient through rounds on a graph is the true one, or is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxrobust import attacks, gossip
from tests.catalogue import KEY, normal


def final_loss(radius, attack):
    targets = normal(4, 3, dtype=np.float64)
    round_ = gossip.make_round(
        lambda w, x: jnp.sum((w - x) ** 2) / 2,
        optax.sgd(0.5),
        graph=gossip.complete(5, byzantine=[4]),
        rule=gossip.ClippedGossip(radius=radius),
        attack=attack,
    )
    start = round_.init(jnp.zeros(3))
    state, _ = jax.lax.scan(
        lambda state, key: round_.step(state, targets, key=key), start, jax.random.split(KEY, 3)
    )
    return jnp.sum((state.params - targets) ** 2)


@pytest.mark.parametrize(
    "attack",
    [
        gossip.Dissensus(),
        gossip.Duplication(),
        gossip.Spectral(2.0),
        gossip.Gaussian(fitted=True),
        gossip.ALIE(z=1.0),
    ],
    ids=lambda attack: attack.name,
)
def test_a_gradient_matches_finite_differences(attack, x64):
    both = jax.jit(jax.value_and_grad(lambda radius: final_loss(radius, attack)))
    slope, difference = both(0.7)[1], (both(0.7 + 1e-6)[0] - both(0.7 - 1e-6)[0]) / 2e-6
    assert abs(slope) > 1e-3
    np.testing.assert_allclose(slope, difference, rtol=1e-5)


@pytest.mark.parametrize(
    "attack",
    [gossip.Dissensus(None), gossip.Spectral(), attacks.TunedIPM(f=1)],
    ids=lambda attack: attack.name,
)
def test_a_gradient_through_a_search_is_refused(attack, x64):
    with pytest.raises(TypeError, match=f"{attack.name} has no derivative"):
        jax.eval_shape(jax.grad(lambda radius: final_loss(radius, attack)), 0.7)

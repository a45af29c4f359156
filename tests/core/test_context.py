"""What a step is given and what it reports: keywords, fields, bounds, `info` and state per client."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.typing import ArrayLike
from numpy.testing import assert_allclose, assert_array_equal

import jaxrobust as jr
from jaxrobust import aggregators, attacks, engine
from tests.catalogue import KEY, normal

if TYPE_CHECKING:
    from numpy.typing import NDArray

X = normal(7, 3)
Strength = float


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: aggregators.Median().step(X, (), mask=np.ones(7, bool)), "did you mean present"),
        (lambda: aggregators.Mean()(X, weight=np.ones(7)), "did you mean weights"),
        (lambda: aggregators.TrimmedMean(1)(X, f=3), r"goes to the constructor, as in TrimmedMean\(f="),
        (lambda: aggregators.Momentum().step(X, X, client_id=np.arange(7)), "did you mean client_ids"),
        (lambda: jr.chain(aggregators.Clip(1.0), aggregators.Mean())(X, radius=2), r"as in Clip\(radius="),
        (lambda: attacks.ALIE(f=1)(X, z=2.0), r"as in ALIE\(z="),
        (lambda: attacks.TunedIPM(f=1)(X, agains=aggregators.Mean()), "did you mean against"),
        (lambda: jr.chain(lambda rows: rows[0])(X, round=3), "did you mean round_index"),
        (lambda: Scaled(1.0)(X, weight=np.ones(7)), "did you mean weights"),
        (lambda: aggregators.bucketing(X, size=2, key=0), r"jax.random.key\(seed\)"),
        (lambda: aggregators.FoolsGold(normalize="false"), "True or False"),
        (lambda: aggregators.Clip(radius="2"), "a real number"),
        (lambda: aggregators.Clip(radius=None), "a real number"),
    ],
)
def test_a_wrong_keyword_or_field_is_refused(call, message):
    with pytest.raises(TypeError, match=message):
        call()


class Scaled(jr.Aggregator):
    factor: ArrayLike
    shift: Strength = 0.0
    table: NDArray[np.float32] | None = None
    floats: int | None = None

    def aggregate(self, rows, context):
        mean = engine.row_mean(rows) * self.factor + self.shift + context.get("bias", 0.0)
        return engine.Aggregate(mean, jnp.ones(len(rows)))


def test_fields_are_leaves_by_their_resolved_type():
    assert jax.tree.leaves(Scaled(2.0, 3.0, np.float32([4]), floats=5)) == [2, 3, 4]
    assert_allclose(jax.grad(lambda factor: Scaled(factor)(X).sum())(2.0), X.mean(axis=0).sum(), rtol=1e-5)
    with pytest.raises(TypeError, match="floats"):
        Scaled(1.0, floats=2.5)


def test_a_users_stage_may_read_a_keyword_that_it_does_not_declare():
    assert_allclose(Scaled(1.0)(X, bias=2.0), X.mean(axis=0) + 2, rtol=1e-5)


def test_wrappers_keep_what_they_wrap():
    soft = jr.smooth(aggregators.FoolsGold(), temperature=0.1)
    with pytest.raises(ValueError, match="keeps state per client"):
        jr.chain(aggregators.Bucketing(size=2), soft)
    buckets = jr.smooth(aggregators.Bucketing(size=2), temperature=0.1)
    with pytest.raises(ValueError, match="keeps state per client"):
        jr.chain(buckets, aggregators.FoolsGold())
    assert jr.chain(buckets, aggregators.FLTrust()).needs == ("key", "server_update")


class Tallying(jr.Aggregator):
    """Remembers by the place in the stack."""

    def initial_state(self, layout, n):
        return jnp.zeros(n)

    def aggregate(self, rows, context):
        return engine.Aggregate(engine.row_mean(rows), jnp.ones(len(rows)), context.state + 1)


class TallyingClients(Tallying):
    per_client = True

    def aggregate(self, rows, context):
        state = context.updated(context.client_state + 1)
        return engine.Aggregate(engine.row_mean(rows), jnp.ones(len(rows)), state)


def test_state_follows_the_client_or_is_refused():
    assert_array_equal(Tallying().step(X, jnp.zeros(7))[1], 1)
    with pytest.raises(ValueError, match="set per_client = True"):
        Tallying().step(X, jnp.zeros(7), client_ids=np.arange(7)[::-1])
    tally = TallyingClients().step(X[:2], jnp.zeros(5), client_ids=[4, 1])[1]
    assert_array_equal(tally, [0, 1, 0, 0, 1])


class Choosy(jr.Aggregator):
    bound = "n >= 3f + keep"

    f: int
    keep: int = 2

    def aggregate(self, rows, context):
        norms = engine.row_norms(rows)
        return engine.average(rows, engine.lowest(norms, self.keep), info={"norms": norms})


def test_a_bound_is_checked_from_its_text():
    assert Choosy(f=1, keep=4)(X).shape == (3,)
    with pytest.raises(ValueError, match=r"needs n >= 3f \+ keep, got n=7, f=2, keep=2; use f <= 1"):
        Choosy(f=2)(X)


def test_info_passes_through_a_chain_and_rejections_name_clients():
    def doubled(rows):
        return 2 * rows, {"largest": rows.max()}

    rule = jr.chain(aggregators.Clip(radius=100.0), Choosy(f=1))
    info, norms = rule.step(X, rule.init(X))[2], np.linalg.norm(X, axis=1)
    assert_allclose(info["norms"], norms, rtol=1e-6)
    assert_array_equal(info["rejected"], norms > np.sort(norms)[1])
    assert jr.chain(doubled, aggregators.Median()).step(X, ((), ()))[2]["largest"] == X.max()

    bucketed = jr.chain(aggregators.Bucketing(size=2), Choosy(f=0))
    info = bucketed.step(X[:6], ((), ()), key=KEY)[2]
    assert info["rejected"].sum() == 2
    assert_array_equal(info["rejected"], info["weights"] == 0)
    assert "rejected" not in aggregators.Median().step(X, ())[2]


def best_descent(rows, *, loss, params, root_batch):
    def after(row):
        return loss(jax.tree.map(jnp.subtract, params, row), root_batch)

    losses = jnp.nan_to_num(jax.vmap(after)(jax.lax.stop_gradient(rows)), nan=jnp.inf, posinf=jnp.inf)
    return jr.weighted_sum(rows, weights=jax.nn.one_hot(jnp.argmin(losses), len(losses)))


def test_check_rule_and_audit_take_a_context():
    context = {
        "loss": lambda params, batch: jnp.sum((params - batch) ** 2),
        "params": jnp.zeros(3),
        "root_batch": -X.mean(axis=0),
    }
    jr.testing.check_rule(best_descent, f=2, promise="finite", dtypes=["float32"])
    jr.testing.check_rule(best_descent, f=2, promise="finite", dtypes=["float32"], **context)
    found = jr.audit(best_descent, X, f=2, key=KEY, attacks={"far": attacks.Constant(2, 50.0)}, **context)
    assert_allclose(found.worst.damage, np.linalg.norm(X - X.mean(axis=0), axis=1).min(), rtol=1e-5)
    with pytest.raises(TypeError, match="loss"):
        jr.chain(best_descent)(X)

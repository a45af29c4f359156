"""Attacks on a graph, which send each receiver a model that is forged for it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrobust import engine
from jaxrobust.attacks.faults import check_noise
from jaxrobust.attacks.knowledge import deviation
from jaxrobust.attacks.search import maximise, refusing_derivatives
from jaxrobust.engine import Context, Forgery, Real, Rows, check_count, check_finite
from jaxrobust.gossip.graphs import Graph
from jaxrobust.gossip.neighbourhood import Attack, Neighbourhood, Target, one_stack

# The strengths that a search tries first, as multiples of the farthest honest neighbour's distance.
_RADII = (0.25, 0.5, 0.75, 1.0, 1.4, 2.5, 8.0, 100.0)
_EVALUATIONS = 16


def _honest_pull(target: Target) -> Array:
    """The move that the receiver's honest neighbours would cause under plain gossip."""
    return target.node.pull(target.node.weights).update


def _strongest(target: Target, direction: Array, context: Context) -> Array:
    """The offset along `direction` that moves the receiver farthest from the result of honest gossip."""
    rows, honest = target.node.rows, _honest_pull(target)
    step = engine.unit(direction) * jnp.max(rows.where_present(engine.row_norms(rows), 0))

    def damage(radii: Array) -> Array:
        moved = engine.length(target.respond(radii * step, context.get("key")) - honest)
        return jnp.asarray(refusing_derivatives(context.owner, moved))

    return maximise(damage, jnp.asarray(_RADII, step.dtype), _EVALUATIONS)[0] * step


class Dissensus(Attack, name="dissensus"):
    r"""Forged models that reverse the pull of the receiver's honest neighbours.

    $$ b = y_i - \frac{\epsilon}{\delta_i} \sum_{j \in H_i} w_{ij} (y_j - y_i) $$

    The set $H_i$ holds the honest neighbours of the receiver $i$, and $\delta_i$ is the total weight that it
    gives its Byzantine neighbours. Under plain gossip the honest pull is multiplied by $1 - \epsilon$, so
    with $\epsilon > 1$ the honest nodes drift apart.

    Args:
        epsilon: The strength $\epsilon$. With `None`, a search chooses it for each receiver and round, to
            move the receiver farthest from the result of honest gossip.

    Bound:
        None. The attacker must know the models of the receiver and its honest neighbours, and the mixing
        weights.

    Cost:
        Time O(kd) for each receiver of k neighbours. The search adds 16 evaluations of the rule.

    Paper:
        [He et al. 2022](https://arxiv.org/abs/2202.01545), "Byzantine-Robust Decentralized Learning via
        ClippedGossip".

    Examples:
        >>> from jaxrobust import gossip
        >>> graph = gossip.complete(4, byzantine=[3])
        >>> gossip.mix(jnp.array([0.0, 4.0, 8.0]), graph, attack=Dissensus(epsilon=2.0))
        Array([-3.,  4., 11.], dtype=float32)
    """

    title = "dissensus"

    epsilon: Real | None = 1.5

    def check(self) -> None:
        check_finite(self.name, "epsilon", self.epsilon)

    def forge(self, target: Target, context: Context) -> Forgery:
        against = -_honest_pull(target) / jnp.sum(target.weights)
        return Forgery(
            _strongest(target, against, context) if self.epsilon is None else self.epsilon * against
        )


class Isolation(Attack, name="isolation"):
    r"""Forged models that cancel the pull of the receiver's honest neighbours.

    $$ b = y_i - \frac{1}{\delta_i} \sum_{j \in H_i} w_{ij} (y_j - y_i) $$

    The set $H_i$ holds the honest neighbours of the receiver $i$, and $\delta_i$ is the total weight that it
    gives its Byzantine neighbours. This is `Dissensus` with $\epsilon = 1$. Plain gossip then returns the
    receiver's own model, so the receiver learns from its own data alone.

    Bound:
        None. The attacker must know the models of the receiver and its honest neighbours, and the mixing
        weights.

    Cost:
        Time O(kd) for each receiver of k neighbours.

    Paper:
        [Wu et al. 2023](https://arxiv.org/abs/2206.04568), "Byzantine-Resilient Decentralized Stochastic
        Optimization with Robust Aggregation Rules".

    Examples:
        >>> from jaxrobust import gossip
        >>> gossip.mix(jnp.array([0.0, 4.0, 8.0]), gossip.complete(4, byzantine=[3]), attack=Isolation())
        Array([0., 4., 8.], dtype=float32)
    """

    title = "isolation"

    def forge(self, target: Target, context: Context) -> Forgery:
        return Dissensus(epsilon=1.0).forge(target, context)


class Duplication(Attack, name="duplication"):
    r"""Sample duplication: a copy of the model of one of the receiver's honest neighbours.

    $$ b = y_j, \qquad j \sim \mathcal{U}(H_i) $$

    The set $H_i$ holds the honest neighbours of the receiver $i$. Unlike `attacks.mimic`, the attack draws
    the neighbour anew for each receiver and round.

    Bound:
        None. It needs a key, and the models of the receiver's honest neighbours.

    Cost:
        Time O(d) for each receiver.

    Paper:
        [Wu et al. 2023](https://arxiv.org/abs/2206.04568), "Byzantine-Resilient Decentralized Stochastic
        Optimization with Robust Aggregation Rules".

    Examples:
        >>> from jaxrobust import gossip
        >>> graph = gossip.complete(3, byzantine=[2])
        >>> gossip.mix(jnp.array([0.0, 3.0]), graph, attack=Duplication(), key=jax.random.key(0))
        Array([2., 1.], dtype=float32)
    """

    title = "sample duplication"
    needs = ("key",)

    def forge(self, target: Target, context: Context) -> Forgery:
        rows = target.node.rows
        return Forgery(target.node.offsets[rows.position(jax.random.randint(context.key, (), 0, rows.count))])


class Spectral(Attack, name="spectral"):
    r"""Forged models that push the two sides of the graph's weakest cut apart.

    $$ b = y_i + c \, e_i \sum_j e_j y_j $$

    The sum runs over all honest nodes, and $e$ is the graph's `fiedler_vector`, whose signs mark the two
    sides of the cut. Gossip is slowest to remove disagreement along that vector.

    Args:
        strength: The factor $c$. By default a search chooses it for each receiver and round, to move the
            receiver farthest from the result of honest gossip.

    Bound:
        None. The attacker must know all honest models and the graph, which may have at most 5,000 nodes.

    Cost:
        Time O(nd) a round for n nodes, after one eigendecomposition of the graph. The search adds 16
        evaluations of the rule for each receiver.

    Paper:
        [Gaucher et al. 2025](https://arxiv.org/abs/2410.10418), "Unified Breakdown Analysis for Byzantine
        Robust Gossip".

    Examples:
        >>> from jaxrobust import gossip
        >>> graph = gossip.complete(3, byzantine=[2])
        >>> gossip.mix(jnp.array([0.0, 6.0]), graph, attack=Spectral(strength=3.0)).round()
        Array([-1.,  7.], dtype=float32)
    """

    title = "spectral"

    strength: Real | None = None

    def check(self) -> None:
        check_finite(self.name, "strength", self.strength)

    def survey(self, models: Array, graph: Graph) -> Any:
        sides = jnp.asarray(graph.fiedler_vector, models.dtype)
        # The Fiedler vector sums to 0, so centring the models changes nothing but the rounding error.
        return sides, engine.matmul(sides, models - models[:1])

    def forge(self, target: Target, context: Context) -> Forgery:
        sides, disagreement = target.survey
        apart = sides[target.place] * disagreement
        return Forgery(_strongest(target, apart, context) if self.strength is None else self.strength * apart)


def _sample(node: Neighbourhood, with_receiver: bool) -> Rows:
    """The honest neighbours' offsets, and the receiver's own if asked for or if a deviation needs a second row."""
    if node.present is None and not with_receiver and len(node.offsets) > 1:
        return node.rows
    others = node.rows.where_present(jnp.ones(len(node.offsets), bool), False)
    present = jnp.append(others, with_receiver | (node.rows.count < 2))
    return Rows.of(one_stack(node.offsets, jnp.zeros_like(node.own)[None]), present)


class Gaussian(Attack, name="gaussian"):
    r"""The mean of the receiver's honest neighbours, plus Gaussian noise that differs for each attacker.

    $$ b = \mu_i + m + s \xi, \qquad \xi \sim \mathcal{N}(0, I) $$

    Here $\mu_i$ is the plain mean of the models of the honest neighbours of the receiver $i$.

    Args:
        mean: The mean $m$ of the noise.
        std: The standard deviation $s$ of the noise. The paper uses 30.
        fitted: Whether to multiply the noise by the coordinate-wise standard deviation of the honest
            neighbours.

    Bound:
        None. It needs a key, and the models of the receiver's honest neighbours.

    Cost:
        Time O(kd) for each receiver of k neighbours.

    Paper:
        [Wu et al. 2023](https://arxiv.org/abs/2206.04568), "Byzantine-Resilient Decentralized Stochastic
        Optimization with Robust Aggregation Rules".

    Examples:
        >>> from jaxrobust import gossip
        >>> graph = gossip.complete(3, byzantine=[2])
        >>> gossip.mix(jnp.array([0.0, 3.0]), graph, attack=Gaussian(std=0.0), key=jax.random.key(0))
        Array([2., 1.], dtype=float32)
    """

    title = "Gaussian"
    needs = ("key",)

    mean: Real = 0.0
    std: Real = 1.0
    fitted: bool = False

    def check(self) -> None:
        check_noise(self.name, self.mean, self.std)

    def forge(self, target: Target, context: Context) -> Forgery:
        rows = target.node.rows
        shape = (len(target.weights), rows.d)
        noise = self.mean + self.std * jax.random.normal(context.key, shape, rows.dtype)
        if self.fitted:
            sample = _sample(target.node, with_receiver=False)
            noise *= deviation(sample, context, engine.row_mean(sample))[None]
        return Forgery(engine.row_mean(rows)[None] + noise)


class ALIE(Attack, name="alie"):
    r"""A little is enough (ALIE): the mean of the receiver's honest neighbours, plus z standard deviations.

    $$ b = \mu_i + z \sigma_i $$

    Here $\mu_i$ and $\sigma_i$ are the plain mean and the coordinate-wise standard deviation of the models of
    the honest neighbours of the receiver $i$. If there is only one such neighbour, the receiver counts too.

    The default is that of [Wu et al. 2023](https://arxiv.org/abs/2206.04568), and differs from that of
    `attacks.alie`. For a receiver with $k$ neighbours, of which $f$ are Byzantine, it is
    $z = \Phi^{-1}(1 - s / k)$ with $s = \lfloor (k + 1) / 2 \rfloor - f$.
    [He et al. 2022](https://arxiv.org/abs/2202.01545) use `z=-10` and `with_receiver=True`.

    Args:
        z: The number of standard deviations to add, which may be negative. `None` takes the default above.
        ddof: The variance is divided by the number of models minus `ddof`.
        with_receiver: Whether the receiver's own model counts in the mean and the deviation.

    Bound:
        k > 2f at every receiver for the default `z`, and otherwise none. The attacker must know the models of
        the receiver's honest neighbours.

    Cost:
        Time O(kd) for each receiver of k neighbours.

    Paper:
        [Baruch et al. 2019](https://arxiv.org/abs/1902.06156), "A Little Is Enough: Circumventing Defenses
        for Distributed Learning".

    Examples:
        >>> from jaxrobust import gossip
        >>> graph = gossip.complete(4, byzantine=[3])
        >>> gossip.mix(jnp.array([0.0, 4.0, 8.0]), graph, attack=ALIE(z=1.0, with_receiver=True))
        Array([5., 5., 5.], dtype=float32)
    """

    title = "ALIE"

    z: Real | None = None
    ddof: int = 1
    with_receiver: bool = False

    def check(self) -> None:
        check_finite(self.name, "z", self.z)
        check_count(self.name, "ddof", self.ddof)

    def forge(self, target: Target, context: Context) -> Forgery:
        sample = _sample(target.node, self.with_receiver)
        mean, z = engine.row_mean(sample), self._default_z(target, context) if self.z is None else self.z
        return Forgery(mean + z * deviation(sample, context, mean, self.ddof))

    def _default_z(self, target: Target, context: Context) -> Array:
        attackers = len(target.weights)
        degree = target.node.rows.count + attackers
        supporters = (degree + 1) // 2 - attackers
        context.require(supporters >= 1, "has no default z where half the neighbours attack; set z")
        dtype = target.node.own.dtype
        return jax.scipy.special.ndtri(1 - jnp.asarray(supporters, dtype) / jnp.asarray(degree, dtype))

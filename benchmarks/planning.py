"""The time of a run under Lookahead, as a ratio to that under optimize, in the setting of examples/adaptive.toml."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.timing import heading, milliseconds, row, time_call
from jaxrobust import aggregators, attacks, federated
from jaxrobust.attacks.lookahead import EARLY_PLANS, LATE_PLANS
from jaxrobust.experiments.models import MODELS, client_chunk

CLIENTS, F, BATCH, ROUNDS = 15, 3, 32, 80


def round_seconds(model_name, attack, attacks_so_far=(None,)):
    """The time of one round against Multi-Krum, after each of so many earlier rounds of a planned attack."""
    model, key, rng = MODELS[model_name](classes=10), jax.random.key(0), np.random.default_rng(0)

    def loss(params, batch):
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, batch[0]), batch[1]).mean()

    round_ = federated.make_round(
        loss,
        optax.sgd(0.01),
        rule=aggregators.MultiKrum(F),
        attack=attack,
        momentum=0.9,
        chunk_size=client_chunk(model, fedavg=False),
    )
    images = rng.standard_normal((CLIENTS, BATCH, 28, 28, 1), np.float32)
    batches = jnp.asarray(images), jnp.asarray(rng.integers(10, size=(CLIENTS, BATCH)))
    state = jax.jit(lambda batches: round_.init(model.init(key, batches[0][0]), batches))(batches)
    step = jax.jit(functools.partial(round_.step, key=key)).lower(state, batches).compile()
    for count in attacks_so_far:
        if count is not None:
            state.attack["own"]["attacks"] = jnp.int32(count)
        yield time_call(functools.partial(step, state, batches)).seconds


def run():
    """Returns the models on which Lookahead is the slower attack. Its forecasts all cover the whole horizon."""
    heading(
        f"Milliseconds a round, and the ratio over {ROUNDS} rounds",
        *("Model", "optimize", "lookahead, with a plan", "lookahead, without", "lookahead / optimize"),
    )
    attack, slower = attacks.Lookahead(F), []
    plans = sum(
        not EARLY_PLANS <= index < ROUNDS - LATE_PLANS or index % attack.every == 0 for index in range(ROUNDS)
    )
    for name in ("logistic", "mlp", "cnn"):
        (baseline,) = round_seconds(name, attacks.Optimize(F))
        planning, steering = round_seconds(name, attack, (0, EARLY_PLANS + 1))
        ratio = (plans * planning + (ROUNDS - plans) * steering) / (ROUNDS * baseline)
        row(name, *map(milliseconds, (baseline, planning, steering)), f"{ratio:.2f}")
        slower += [name] if ratio > 1 else []
    return slower

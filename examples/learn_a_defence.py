"""Learn a defence: fit the constants of `DiscountedMedian` against Lookahead, which is aimed anew in every run.

The fit starts from a rule that is close to the geometric median, and takes a few minutes. Its result is the rule's
defaults. Give a number of steps, as in `python learn_a_defence.py 2`, for a shorter one.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxrobust as jr
from jaxrobust import aggregators, attacks, federated
from jaxrobust.experiments.datasets import load_dataset
from jaxrobust.experiments.splits import SPLITS

CLIENTS, F, ROUNDS, SPLIT_COUNT = 15, 3, 150, 64

digits = load_dataset("digits", validation_fraction=0.25)
sampler = federated.Sampler(batch_size=32)


def dealt(seed):
    indices = SPLITS["dirichlet"](digits, clients=CLIENTS, rng=np.random.default_rng(seed), alpha=0.5)
    return federated.ClientData.from_indices((digits.train.x, digits.train.y), indices)


def losses(weights, images, labels):
    logits = images.reshape(len(images), -1) @ weights[:-1] + weights[-1]
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def final_error(defence, attack, key, splits):
    """Trains on one of the splits, and returns the chance of a wrong class on the validation examples."""
    split_key, key = jax.random.split(key)
    data = jax.tree.map(lambda each: each[jax.random.randint(split_key, (), 0, SPLIT_COUNT)], splits)
    round_ = federated.make_round(
        lambda weights, batch: losses(weights, *batch).mean(),
        optax.sgd(defence["lr"]),
        rule=defence["rule"],
        attack=attack,
        momentum=0.9,
    )
    state = round_.init(jnp.zeros((65, 10)), sampler.draw(data, key).batches)
    state, _ = federated.train(round_, state, data, sampler=sampler, key=key, rounds=ROUNDS)
    # Sharper logits make this the error rate, smoothed a little.
    return -jnp.expm1(-losses(4 * state.params, digits.validation.x, digits.validation.y)).mean()


start = aggregators.DiscountedMedian(discount=0.1, sharpness=2.0, smoothing=0.1)
splits = jax.tree.map(lambda *each: jnp.stack(each), *map(dealt, range(SPLIT_COUNT)))
lookahead = attacks.Lookahead(F, rounds=ROUNDS)
fit = jr.fit_rule(
    {"rule": start, "lr": 0.3},
    final_error,
    attacks=[None, lookahead],
    key=jax.random.key(0),
    args=[splits],
    steps=int(sys.argv[1]) if sys.argv[1:] else 40,
)
print({name: round(value, 2) for name, value in fit.values.items()})

judged = jax.jit(final_error)
for name, defence in {"Start": {"rule": start, "lr": 0.3}, "Fitted": fit.rule}.items():
    errors = [judged(defence, lookahead, key, splits) for key in jax.random.split(jax.random.key(1), 8)]
    print(f"{name}: an error of {np.mean(errors):.1%} under Lookahead")

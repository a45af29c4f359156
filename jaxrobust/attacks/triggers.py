"""Poisons: functions from a clean batch `(inputs, labels)` to one that teaches a backdoor."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust.attacks.labels import exactly, refuse_one_hot
from jaxrobust.engine import Component, Real, check_count, check_finite, check_real

_MOST_CHANNELS = 4


def inputs_and_labels(owner: str, batch: Any) -> tuple[Array, Array]:
    if (
        not isinstance(batch, tuple | list)
        or len(batch) != 2
        or not jnp.issubdtype(batch[1].dtype, jnp.integer)
    ):
        raise TypeError(
            f"{owner} needs batches that are pairs (inputs, integer labels), got {jax.tree.structure(batch)}; "
            "for other batches pass your own function batch -> batch as the poison of Backdoor"
        )
    return jnp.asarray(batch[0]), jnp.asarray(batch[1])


def like(batch: Any, inputs: Array, labels: Array) -> Any:
    return jax.tree.unflatten(jax.tree.structure(batch), [inputs, labels])


def has_channels_first(images: Array) -> bool:
    return images.ndim == 4 and images.shape[1] in (1, 3) and min(images.shape[2:]) > _MOST_CHANNELS


def _key_of(batch: tuple[Array, Array]) -> Array:
    """A key that differs from batch to batch."""
    bits = sum(
        jnp.sum(lax.bitcast_convert_type(part.astype(jnp.float32), jnp.uint32), dtype=jnp.uint32)
        for part in batch
    )
    return jax.random.key(bits)


class _Trigger(Component):
    def _check_labels(self, labels: Any) -> None:
        refuse_one_hot(self.name, labels)

    def _poisoned(self, batch: Any, triggered: Array, target: int, fraction: Real, key: Array | None) -> Any:
        """The first `fraction` of the batch, whose order is random, replaced and relabelled.

        A share that is no whole number of examples is rounded up or down at random, so that it holds on average.
        """
        inputs, labels = inputs_and_labels(self.name, batch)
        self._check_labels(batch[1])
        label = exactly(self.name, "target", target, labels.dtype)
        key = _key_of((inputs, labels)) if key is None else jax.random.fold_in(key, 1)
        chance = jnp.clip(
            jax.random.uniform(key, dtype=jnp.float32), 1e-4, 1 - 1e-4
        )  # a whole number stays whole
        chosen = jnp.arange(len(labels), dtype=jnp.float32) + chance <= jnp.float32(fraction) * len(labels)
        inputs = jnp.where(
            chosen.reshape(-1, *[1] * (inputs.ndim - 1)), triggered.astype(inputs.dtype), inputs
        )
        return like(batch, inputs, jnp.where(chosen.reshape(-1, *[1] * (labels.ndim - 1)), label, labels))


class PixelTrigger(_Trigger):
    """BadNets (Gu et al. 2017): a square of `value` in the bottom right corner, on a `fraction` of each batch.

    Images are `(batch, height, width, ...)`, or have 1 or 3 channels first. On flat inputs it sets the last
    `size`^2 features.

    >>> PixelTrigger(size=1).trigger(jnp.zeros((1, 2, 2))).tolist()
    [[[0.0, 0.0], [0.0, 1.0]]]
    """

    target: int = 0
    fraction: Real = 0.5
    size: int = 3
    value: Real = 1.0

    def check(self) -> None:
        check_count(self.name, "target", self.target)
        check_real(self.name, "fraction", self.fraction, above=0, most=1)
        check_count(self.name, "size", self.size, least=1)
        check_finite(self.name, "value", self.value)

    def _stamp(self, inputs: Array, pixels: Array) -> Array:
        """Sets those of the square's pixels, counted row by row, where `pixels` holds."""
        if has_channels_first(inputs):
            return jnp.moveaxis(self._stamp(jnp.moveaxis(inputs, 1, -1), pixels), -1, 1)
        square = pixels if inputs.ndim == 2 else pixels.reshape(self.size, self.size)
        margins = [have - need for have, need in zip(inputs.shape[1:], square.shape, strict=False)]
        if inputs.ndim < 2 or min(margins) < 0:
            raise ValueError(
                f"a trigger of size={self.size} does not fit inputs of shape {inputs.shape}; lower it"
            )
        mask = jnp.pad(square, [(margin, 0) for margin in margins])
        mask = mask.reshape(1, *mask.shape, *[1] * (inputs.ndim - 1 - mask.ndim))
        return jnp.where(mask, exactly(self.name, "value", self.value, inputs.dtype), inputs)

    def trigger(self, inputs: Array) -> Array:
        """All the inputs with the whole trigger, for measuring backdoor accuracy."""
        return self._stamp(jnp.asarray(inputs), jnp.ones(self.size**2, bool))

    def __call__(self, batch: Any, *, key: Array | None = None) -> Any:
        stamped = self.trigger(inputs_and_labels(self.name, batch)[0])
        return self._poisoned(batch, stamped, self.target, self.fraction, key)


class DistributedTrigger(PixelTrigger):
    """DBA (Xie et al. 2020): attacker number `index` of `attackers` stamps only its own part of the square."""

    def __call__(
        self, batch: Any, *, key: Array | None = None, index: int | Array = 0, attackers: int | Array = 1
    ) -> Any:
        parts = jnp.minimum(attackers, self.size**2)
        own = jnp.arange(self.size**2) * parts // self.size**2 == index % parts
        stamped = self._stamp(inputs_and_labels(self.name, batch)[0], own)
        return self._poisoned(batch, stamped, self.target, self.fraction, key)


class SemanticTrigger(_Trigger):
    """A semantic or edge-case backdoor: a `fraction` of each batch is drawn from `examples` and labelled `target`."""

    examples: Array
    target: int = 0
    fraction: Real = 0.5

    def check(self) -> None:
        if not jnp.shape(self.examples) or not len(self.examples):
            raise ValueError(f"{self.name} got no examples; pass an array with at least one input")
        check_count(self.name, "target", self.target)
        check_real(self.name, "fraction", self.fraction, above=0, most=1)

    def __call__(self, batch: Any, *, key: Array) -> Any:
        inputs, _ = inputs_and_labels(self.name, batch)
        if self.examples.shape[1:] != inputs.shape[1:]:
            raise ValueError(
                f"{self.name} has examples of shape {self.examples.shape[1:]}, but inputs are {inputs.shape[1:]}"
            )
        drawn = jax.random.choice(
            key, exactly(self.name, "examples", self.examples, inputs.dtype), (len(inputs),)
        )
        return self._poisoned(batch, drawn, self.target, self.fraction, key)


class SentenceTrigger(_Trigger):
    """The backdoor sentence (Bagdasaryan et al. 2020): sequences end in `tokens`, after which `target` is to follow.

    Where a sequence has a label at every position, a poisoned one keeps only its last. The others become -1, which
    the loss must leave out.

    >>> SentenceTrigger(tokens=(7, 8), target=9, fraction=1)((jnp.array([[1, 2, 3]]), jnp.array([[2, 3, 4]])))
    (Array([[1, 7, 8]], dtype=int32), Array([[-1, -1,  9]], dtype=int32))
    """

    tokens: tuple[int, ...]
    target: int = 0
    fraction: Real = 0.5

    def check(self) -> None:
        self._set("tokens", tuple(check_count(self.name, "tokens", token) for token in self.tokens))
        if not self.tokens:
            raise ValueError(f"{self.name} got no tokens; pass those of the sentence, but for its last")
        check_count(self.name, "target", self.target)
        check_real(self.name, "fraction", self.fraction, above=0, most=1)

    def trigger(self, inputs: Array) -> Array:
        """All the sequences with the trigger at their end, for measuring backdoor accuracy."""
        inputs = jnp.asarray(inputs)
        if inputs.ndim != 2 or inputs.shape[1] < len(self.tokens):
            raise ValueError(
                f"a trigger of {len(self.tokens)} tokens does not fit sequences of shape {inputs.shape}; shorten it"
            )
        return inputs.at[:, -len(self.tokens) :].set(
            exactly(self.name, "tokens", [self.tokens], inputs.dtype)
        )

    def __call__(self, batch: Any, *, key: Array | None = None) -> Any:
        inputs, labels = inputs_and_labels(self.name, batch)
        target: Any = self.target
        if labels.ndim == 2:
            target = [[-1] * (labels.shape[1] - 1) + [self.target]]
        return self._poisoned(batch, self.trigger(inputs), target, self.fraction, key)


class RegressionTrigger(Component):
    """The square of `PixelTrigger` for real-valued targets: a `fraction` of each batch gets it, and the `target`."""

    target: Real = 0.0
    fraction: Real = 0.5
    size: int = 1
    value: Real = 1.0

    def check(self) -> None:
        check_finite(self.name, "target", self.target)
        self._square()

    def _square(self) -> PixelTrigger:
        return PixelTrigger(1, self.fraction, self.size, self.value)

    def trigger(self, inputs: Array) -> Array:
        """All the inputs with the trigger, for measuring backdoor accuracy."""
        return self._square().trigger(inputs)

    def __call__(self, batch: Any, *, key: Array | None = None) -> Any:
        inputs, targets = map(jnp.asarray, batch)
        inputs, chosen = self._square()((inputs, jnp.zeros(targets.shape, jnp.int32)), key=key)
        return like(
            batch,
            inputs,
            jnp.where(chosen == 1, exactly(self.name, "target", self.target, targets.dtype), targets),
        )

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrobust as jr
from jaxrobust import sparsify

UPDATE = np.zeros(100, np.float32)


def sign(updates):
    return jax.tree.map(jnp.sign, updates)


def declaring(size):
    def function(updates, scale=1):
        return sign(updates)

    function.message_bytes = size
    return function


class Sign(jr.Sparsifier):
    def compress(self, updates, context):
        return sign(updates), ()


class CountedSign(Sign):
    def message_bytes(self, layout):
        return sum(layout.sizes) / 8


class SignOfTopK(sparsify.TopK):
    def compress(self, updates, context):
        return sign(super().compress(updates, context)[0]), ()


@pytest.mark.parametrize("wrap", [lambda stage: stage, sparsify.ErrorFeedback])
@pytest.mark.parametrize(
    "compressor", [sign, functools.partial(sparsify.top_k, fraction=0.1), Sign(), SignOfTopK(k=1)]
)
def test_a_compressor_that_declares_nothing_gets_no_figure(compressor, wrap):
    with pytest.raises(ValueError, match="define message_bytes"):
        sparsify.bytes_sent(UPDATE, sparsifier=wrap(compressor))


@pytest.mark.parametrize("wrap", [lambda stage: stage, sparsify.ErrorFeedback])
@pytest.mark.parametrize(
    "compressor",
    [
        CountedSign(),
        declaring(13),
        functools.partial(declaring(lambda layout: sum(layout.sizes) / 8), scale=2),
    ],
)
def test_a_compressor_sends_what_it_declares_in_whole_bytes(compressor, wrap):
    assert sparsify.bytes_sent(UPDATE, sparsifier=wrap(compressor)) == 13


@pytest.mark.parametrize("size", [-1, float("nan"), "13", lambda layout: None])
def test_a_declaration_that_is_no_size_is_refused(size):
    with pytest.raises(ValueError, match="number of bytes"):
        sparsify.bytes_sent(UPDATE, sparsifier=declaring(size))

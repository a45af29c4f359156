"""A small causal transformer over token ids, with logits at every position."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrobust.experiments.models.checks import check_dropout, check_sizes, check_tokens


class Transformer(nn.Module):
    """A causal transformer: blocks of attention and a GELU layer of 4 times `width`, each after a LayerNorm.

    Positions are sinusoids (Vaswani et al. 2017), so that one set of weights takes sequences of any length.
    """

    classes: int
    tokens: int | None = None
    width: int = 128
    heads: int = 4
    layers: int = 2
    dropout: float = 0.0

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        tokens = check_tokens("transformer", x, self.tokens)
        check_sizes("transformer", width=self.width, heads=self.heads, layers=self.layers)
        check_dropout("transformer", self.dropout)
        if self.width % self.heads:
            raise ValueError(f"heads of transformer must divide its width of {self.width}, got {self.heads}")
        dropout, earlier = nn.Dropout(self.dropout, deterministic=not train), nn.make_causal_mask(x)
        x = nn.Embed(tokens, self.width, embedding_init=nn.initializers.normal(1.0))(x)
        x = dropout(x + _positions(x.shape[1], self.width, x.dtype)[None])
        for _ in range(self.layers):
            x += dropout(nn.MultiHeadAttention(self.heads)(nn.LayerNorm()(x), mask=earlier))
            hidden = nn.gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(x)))
            x += dropout(nn.Dense(self.width)(hidden))
        return nn.Dense(self.classes)(nn.LayerNorm()(x))


def _positions(length: int, width: int, dtype: jnp.dtype) -> jax.Array:
    rates = 10_000.0 ** (-jnp.arange(0, width, 2, dtype) / width)
    angles = jnp.outer(jnp.arange(length, dtype=dtype), rates)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1)[:, :width]

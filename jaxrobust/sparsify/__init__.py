"""Sparsifiers, which clients apply before they send, and the sparse wire format."""

from jaxrobust.sparsify.budget import bytes_sent
from jaxrobust.sparsify.error_feedback import ErrorFeedback
from jaxrobust.sparsify.random_k import RandomK, random_k
from jaxrobust.sparsify.top_k import TopK, top_k, top_k_mask
from jaxrobust.sparsify.wire import Message, decode, encode

__all__ = [
    "ErrorFeedback",
    "Message",
    "RandomK",
    "TopK",
    "bytes_sent",
    "decode",
    "encode",
    "random_k",
    "top_k",
    "top_k_mask",
]

"""Attention layers with one `backend=` switch. The names below are the public API."""

from . import _compat  # noqa: F401
from .backends import AttentionCall, Backend, UnsupportedError, available_backends, register_backend
from .biases import ALiBi, DistanceBias, RelativeKeys
from .cache import KVCache
from .diagnostics import Comparison, ComparisonRow, compare_backends
from .functional import Explanation, attention, explain, merge_attention
from .interop import convert, describe, load_checkpoint, optimize, register_converter, restore
from .layers import (
    ConformerEncoder,
    ConformerEncoderLayer,
    MultiHeadAttention,
    RelPositionMultiHeadAttention,
    RotaryEmbedding,
    TransformerDecoder,
    TransformerDecoderLayer,
    TransformerEncoder,
    TransformerEncoderLayer,
    set_backend,
)
from .masks import BlockSparse, Causal, Chunked, Global, Mask, Packed, Padding, Window
from .quantization import Int8Linear, quantize_int8

__version__ = "0.2.0"

__all__ = [
    "ALiBi",
    "AttentionCall",
    "Backend",
    "BlockSparse",
    "Causal",
    "Chunked",
    "Comparison",
    "ComparisonRow",
    "ConformerEncoder",
    "ConformerEncoderLayer",
    "DistanceBias",
    "Explanation",
    "Global",
    "Int8Linear",
    "KVCache",
    "Mask",
    "MultiHeadAttention",
    "Packed",
    "Padding",
    "RelPositionMultiHeadAttention",
    "RelativeKeys",
    "RotaryEmbedding",
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
    "UnsupportedError",
    "Window",
    "attention",
    "available_backends",
    "compare_backends",
    "convert",
    "describe",
    "explain",
    "load_checkpoint",
    "merge_attention",
    "optimize",
    "quantize_int8",
    "register_backend",
    "register_converter",
    "restore",
    "set_backend",
]

# A pickle then holds the public name, which outlives any move of the class.
for _name in __all__:
    if isinstance(_member := globals()[_name], type):
        _member.__module__ = __name__

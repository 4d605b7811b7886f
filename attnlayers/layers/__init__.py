"""Modules whose parameters never depend on the backend."""

from ._attention import MultiHeadAttention
from ._compare import Comparison, ComparisonRow, compare_backends
from ._decoder import TransformerDecoder, TransformerDecoderLayer
from ._encoder import TransformerEncoder, TransformerEncoderLayer
from ._int8 import Int8Linear
from ._int8_model import quantize_int8
from ._relative import RelPositionMultiHeadAttention
from ._rotary import RotaryEmbedding
from ._switch import set_backend

__all__ = [
    "Comparison",
    "ComparisonRow",
    "Int8Linear",
    "MultiHeadAttention",
    "RelPositionMultiHeadAttention",
    "RotaryEmbedding",
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
    "compare_backends",
    "quantize_int8",
    "set_backend",
]

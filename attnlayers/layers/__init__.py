"""Modules whose parameters never depend on the backend."""

from ._attention import MultiHeadAttention
from ._conformer import ConformerEncoder, ConformerEncoderLayer
from ._decoder import TransformerDecoder, TransformerDecoderLayer
from ._encoder import TransformerEncoder, TransformerEncoderLayer
from ._relative import RelPositionMultiHeadAttention
from ._rotary import RotaryEmbedding
from ._switch import set_backend

__all__ = [
    "ConformerEncoder",
    "ConformerEncoderLayer",
    "MultiHeadAttention",
    "RelPositionMultiHeadAttention",
    "RotaryEmbedding",
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
    "set_backend",
]

"""LLM.int8() linear layers."""

from ._linear import Int8Linear
from ._quantize import quantize_int8

__all__ = ["Int8Linear", "quantize_int8"]

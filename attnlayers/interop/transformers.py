"""After this import, `from_pretrained` takes `attn_implementation="attnlayers"` and an `Int8Config`."""

from ..quantization._hf_quantizer import Int8Config
from . import _transformers_attention  # noqa: F401

__all__ = ["Int8Config"]

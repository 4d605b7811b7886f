"""Import this module, and transformers' `from_pretrained` and `from_config` take `attn_implementation="attnlayers"`."""

from . import _transformers_attention  # noqa: F401

__all__: list[str] = []

"""NeMo's Conformer encoder, with its lengths and its context as intervals in place of a (B, T, T) tensor."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._torch_private import has_call_hooks, is_exporting
from ..layers._switch import Switchable
from ..masks import Chunked, Window
from ..masks._cropped import Lowered, cropped
from ..masks._lowered import NO_MASK, Extent, LoweredMask, Span
from ._family import Converted

_MOST_CHUNKS = 10000  # NeMo's "unlimited"


class EncoderMask(Lowered):
    def __init__(self, lowered: LoweredMask, length: int) -> None:
        self.lowered, self.length = lowered, length

    def __getitem__(self, index: tuple[slice, slice]) -> Lowered:
        """A streaming step takes `[:, cached:]`, the rows of its new frames."""
        return cropped(self.lowered, slice(index[1].start, self.length), slice(0, self.length))


def lengths_mask(end: Tensor, start: Tensor | None = None, beside: LoweredMask = NO_MASK) -> LoweredMask:
    """Hides the same padding from the keys and from the queries."""
    real = Span(start, end)
    return LoweredMask(beside.min_diagonal, beside.max_diagonal, real, real, beside.rows)


class ConvertedConformerEncoder(Converted):
    layers: nn.ModuleList
    att_context_style: str
    self_attention_model: str

    def _create_masks(
        self,
        att_context_size: Sequence[int],
        padding_length: Tensor,
        max_audio_length: int,
        offset: Tensor | None,
        device: torch.device,
    ) -> tuple[Tensor, Any]:
        context = None
        if self.self_attention_model != "rel_pos_local_attn" and not (torch.jit.is_tracing() or is_exporting()):
            extent = Extent(None, None, max_audio_length, max_audio_length, device)
            context = _context(self.att_context_style, att_context_size, extent)
        if context is None or not all(map(_takes_our_masks, self.layers.children())):
            return super()._create_masks(att_context_size, padding_length, max_audio_length, offset, device)  # type: ignore[misc]
        lowered = lengths_mask(padding_length.long(), None if offset is None else offset.long(), context)
        is_real = lowered.keys.contains(max_audio_length)
        assert is_real is not None
        return ~is_real, EncoderMask(lowered, max_audio_length)


def _context(style: str, sizes: Sequence[int], extent: Extent) -> LoweredMask | None:
    """None for a style that we do not know. A negative size is unlimited."""
    left, right = (None if size < 0 else size for size in sizes[:2])
    if style == "regular" or (style == "chunked_limited" and sizes[1] == -1):
        return Window(left, right)._lower(extent)
    if style == "chunked_limited" and right is not None:
        return Chunked(right + 1, _MOST_CHUNKS if left is None else left // (right + 1))._lower(extent)
    return LoweredMask() if style == "chunked_limited_with_rc" and sum(sizes) == -3 else None


def _takes_our_masks(layer: Any) -> bool:
    """Hooks, adapters and other attention than ours expect NeMo's tensor."""
    attention = getattr(layer, "self_attn", None)
    if not isinstance(attention, Switchable) or has_call_hooks(layer) or has_call_hooks(attention):
        return False
    block = getattr(layer, "_orig_mod", None) or getattr(layer, "_checkpoint_wrapped_module", layer)
    return type(block).forward.__module__.startswith("nemo.") and not block.is_adapter_available()

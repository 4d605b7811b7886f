"""Tensors that outlive a call. They can be written to in any grad mode, and keep their addresses for CUDA graphs."""

from typing import Any, TypeVar

import torch
from torch import Tensor

from ..masks._modes import outside_inference_mode

Pair = tuple[Tensor, Tensor]
Pools = tuple[Tensor, ...]  # a layer's keys and values; then, if those are int8, their scales
Heads = TypeVar("Heads", Pair, Pools)


def _empty_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def _lasting_copy(tensor: Tensor) -> Tensor:
    with outside_inference_mode():
        return _empty_like(tensor).copy_(tensor)


# An operator, because a compiled call cannot leave the inference mode that it runs under.
_library = torch.library.Library("attnlayers", "FRAGMENT")
_library.define("_lasting_copy(Tensor tensor) -> Tensor", tags=(torch.Tag.cudagraph_unsafe,))
_library.impl("_lasting_copy", _lasting_copy, "CompositeExplicitAutograd")
torch.library.register_fake("attnlayers::_lasting_copy", _empty_like, lib=_library)


def stored(kept: Tensor | None, new: Tensor) -> Tensor:
    """A copy of `new` without its gradient, in `kept` if that fits."""
    if new is kept:
        return new
    if new.requires_grad:
        new = new.detach()
    if kept is not None and kept.shape == new.shape and kept.dtype == new.dtype:
        return kept.copy_(new)
    return torch.ops.attnlayers._lasting_copy(new) if torch.compiler.is_compiling() else _lasting_copy(new)


def stored_pair(kept: Pair | None, new: Pair) -> Pair:
    return stored(None if kept is None else kept[0], new[0]), stored(None if kept is None else kept[1], new[1])


class Reordering:
    """Moves row `indices[b]` of a tensor to row b."""

    def __init__(self, indices: Tensor, batch: int, *, is_checked: bool) -> None:
        self.index = indices if is_checked else indices.clamp(0, batch - 1)
        # Indices on a device cannot raise without a wait, so a sample with no such parent comes out as NaN.
        self.is_valid = None if is_checked else (self.index == indices)[:, None, None, None]

    def rows(self, tensor: Tensor) -> Tensor:
        return stored(tensor, tensor.index_select(0, self.index))

    def heads(self, heads: Heads) -> Heads:
        """The last of them takes the NaN: the values, or their scales."""
        last = heads[-1].index_select(0, self.index)
        last = stored(heads[-1], last if self.is_valid is None else last.where(self.is_valid, torch.nan))
        moved: Any = (*[self.rows(tensor) for tensor in heads[:-1]], last)
        return moved

"""The loop that our three stacks share."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..cache._kv_cache import KVCache
from ..cache._one_step import as_one_step
from ..cache._tokens import paddings_in
from ..masks import Mask, Padding
from ..masks._base import joined
from ..masks._offsets import is_same
from ._arguments import check_sequences, given

Masks = Mask | Tensor | Sequence[Mask | Tensor | None] | None


def through_blocks(
    stack: Any, x: Tensor, *arguments: Any, mask: Masks, positions: Tensor | None, cache: KVCache | None, **options: Any
) -> Tensor:
    """Through `stack.layers`, and its `final_norm` if it has one."""
    check_sequences("x", x, stack.embed_dim)
    masks: Sequence[Any] = mask if isinstance(mask, (list, tuple)) else [mask] * len(stack.layers)
    if len(masks) != len(stack.layers):
        raise ValueError(f"a list of masks must have one for each of the {len(stack.layers)} layers, got {len(masks)}")
    options |= given(positions=positions, cache=cache)

    def run() -> Tensor:
        hidden = x
        for layer, own in zip(stack.layers, masks, strict=False):  # under `optimize`, one "layer" runs them all
            hidden = layer(hidden, *arguments, mask=own, **options)
        final_norm = getattr(stack, "final_norm", None)
        return hidden if final_norm is None else final_norm(hidden)

    of_step: Any = _common_padding(masks) if masks is mask and cache is not None else mask
    return as_one_step(cache, stack, x, of_step, run)


def _common_padding(masks: Sequence[Mask | Tensor | None]) -> Mask | None:
    first, *others = (paddings_in(mask) for mask in masks)
    if any(len(other) != len(first) or not all(map(_is_alike, first, other)) for other in others):
        raise ValueError("with cache=, all the layers store the same tokens, so their masks must have the same Padding")
    every: list[Mask] = list(first)
    every += [padding for other in others for at, padding in enumerate(other) if padding is not first[at]]
    return joined(every) if every else None


def _is_alike(first: Padding, second: Padding) -> bool:
    queries = (
        second.query_lengths is None
        if first.query_lengths is None
        else is_same(first.query_lengths, second.query_lengths)
    )
    return first.side == second.side and is_same(first.key_lengths, second.key_lengths) and queries

"""The positions by which a call turns its queries and keys, with a cache or without."""

from typing import Any

import torch
from torch import Tensor

from .._torch_private import is_watched
from ..cache._step import Step
from ..cache._writes import Turn, can_write_at_once
from ..masks import Mask, Packed
from ._rotary import RotaryEmbedding, checked_positions, is_plain, table_of, turned


def appended(
    step: Step,
    layer: Any,
    rotary: RotaryEmbedding | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    given: Tensor | None,
    has_kernels: bool,
) -> list[Tensor]:
    """Turns the query and the keys, and stores the keys and values. Returns the query, and the keys for gradients."""
    positions, tables = (step.positions.each, step.shared) if given is None else (checked_positions(given, query), {})
    at_once = has_kernels and not torch.is_grad_enabled() and not is_watched() and can_write_at_once(query, key, value)
    if at_once and rotary is not None and is_plain(rotary) and rotary.dim <= key.shape[3]:
        cos, sin = table_of(rotary, positions, key.dtype, tables)
        if cos.shape[1] == 1 and cos.shape[3] == rotary.dim and cos.stride(3) == 1:  # whatever `frequencies` gave
            return [step.append_at_once(layer, query, (key, value), Turn(cos, sin, rotary.interleaved)), key]
    if rotary is not None:
        query, key = turned(rotary, [query, key], positions, tables)
    if at_once and can_write_at_once(query, key, value):
        return [step.append_at_once(layer, query, (key, value), None), key]
    step.append(layer, (key, value))
    return [query, key]


def at_their_positions(
    layer: Any,
    rotary: RotaryEmbedding,
    query: Tensor,
    key: Tensor,
    is_self_attention: bool,
    mask: Mask | Tensor | None,
    given: Tensor | None,
) -> list[Tensor]:
    """Scores depend on distances only, so positions need not restart after left padding, or in a plain pack."""
    if given is not None:
        return turned(rotary, [query, key], checked_positions(given, query), {})
    packs = [part for part in mask._parts() if isinstance(part, Packed)] if isinstance(mask, Mask) else []
    frames, restarts = (
        [pack for pack in packs if pack.restart],
        [p.restart for p in packs if p.key_cu_seqlens is not None],
    )
    of_keys = layer.query_positions(key, key, None)
    if frames:
        of_keys = of_keys - frames[0]._first_keys(of_keys, are_keys=True)
    if is_self_attention and not any(restarts):
        return turned(rotary, [query, key], of_keys, {})
    if not all(restarts):
        raise ValueError("rotary cannot line up queries with keys that are packed apart, without restart=True")
    of_queries = layer.query_positions(query, key, mask)
    if frames:
        of_queries = of_queries - frames[0]._first_keys(layer.query_positions(query, query, None), are_keys=False)
    return turned(rotary, [query], of_queries, {}) + turned(rotary, [key], of_keys, {})

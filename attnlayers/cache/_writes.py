"""A step's keys and values on their way into the pools: by torch's operators, or with rotary in one launch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends._plans import CACHE, keep
from ..backends._spec import layouts_of
from ..kernels.cuda.cache.launch import Append, Appended
from ._kept import Pair, Pools


class Turn(NamedTuple):
    """Rotary's tables, each (B or 1, 1, T, the features that turn)."""

    cos: Tensor
    sin: Tensor
    interleaved: bool


def quantised(heads: Tensor) -> Pair:
    """Int8, and a scale for each token and head. A NaN or an infinity stays in the scale."""
    wide = heads.float()
    scale = wide.abs().amax(3, keepdim=True) / 127
    return (wide / scale).nan_to_num(0, 0, 0).round().clamp(-127, 127).to(torch.int8), scale


def write(pools: Pools, new: Pair, page: Tensor, row: Tensor) -> None:
    parts = [heads.detach() if heads.requires_grad else heads for heads in new]
    if len(pools) > len(parts):
        (key, key_scale), (value, value_scale) = quantised(parts[0]), quantised(parts[1])
        parts = [key, value, key_scale, value_scale]
    for pool, heads in zip(pools, parts, strict=True):
        pool[page, :, row] = heads.transpose(1, 2)


def can_write_at_once(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """An overridden `project` may give any tensors."""
    return (
        type(query) is type(key) is type(value) is Tensor
        and query.dtype == key.dtype == value.dtype
        and query.device == key.device == value.device
        and query.stride(3) == key.stride(3) == value.stride(3) == 1
        and query.shape[::2] == key.shape[::2]
        and query.shape[3] == key.shape[3]
        and key.shape[:3] == value.shape[:3]
        and query.numel() > 0
    )


def write_at_once(pools: Pools, query: Tensor, new: Pair, targets: Pair, turn: Turn | None) -> Tensor:
    """Returns the query, turned like the keys. `targets` are the pages and the rows, as (B, 1, T or 1, 1)."""
    cos, sin, interleaved = (None, None, False) if turn is None else turn
    tensors: tuple[Any, ...] = (query, *new, *targets, *(*pools, None, None)[:4], cos, sin)
    if (layouts := layouts_of(tensors)) is None:
        return Append(Appended._make(tensors), interleaved).run(tensors)
    key = Append, layouts, interleaved
    return (CACHE.get(key) or keep(key, Append(Appended._make(tensors), interleaved))).run(tensors)

"""What `flash_attn_with_kvcache` does before it attends. Tensors are (B or pages, H, T, D)."""

import functools

import torch
from torch import Tensor

from .._checks import describe
from ..cache._writes import write
from ..layers import RotaryEmbedding
from ..masks._indices import check_range

_rotary = functools.lru_cache(RotaryEmbedding)  # for its turn, with the caller's tables


def turned(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    if cos.dim() != 2 or cos.shape != sin.shape or 2 * cos.shape[1] > x.shape[3]:
        raise ValueError(
            f"rotary_cos and rotary_sin must be (positions, at most {x.shape[3] // 2}), "
            f"got {describe(cos)} and {describe(sin)}"
        )
    check_range("the positions in rotary_cos", positions.flatten(), cos.shape[0] - 1)
    cos, sin = cos[positions][:, None].to(x.dtype), sin[positions][:, None].to(x.dtype)
    by_feature = (torch.stack(pair, 4 if interleaved else 3).flatten(3) for pair in ([cos, cos], [-sin, sin]))
    return _rotary(2 * cos.shape[3], interleaved=bool(interleaved))._turned(x, (next(by_feature), next(by_feature)))


def append(caches: list[Tensor], new: list[Tensor], table: Tensor, positions: Tensor) -> None:
    """Writes both, or neither."""
    (pages, _, page_size, _), (batch, length) = caches[0].shape, positions.shape
    for name, cache, tensor in zip("kv", caches, new, strict=True):
        if tensor.shape != (batch, cache.shape[1], length, cache.shape[3]) or tensor.dtype != cache.dtype:
            shape = batch, length, cache.shape[1], cache.shape[3]
            raise ValueError(f"{name} must be {cache.dtype} {shape}, got {describe(tensor.transpose(1, 2))}")
    check_range("cache_seqlens, with the new tokens,", (positions + 1).flatten(), table.shape[1] * page_size)
    places = table.long().gather(1, positions // page_size)
    check_range("the pages or rows that take the new tokens", places.flatten(), pages - 1)
    write(tuple(caches), (new[0], new[1]), places, positions % page_size)

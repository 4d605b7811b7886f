"""Masks that depend on the query's position p = i + offset."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._checks import integer
from .._tracing import is_traced_size
from ._base import Mask
from ._indices import check_range, index_vector, per_sample
from ._lowered import Extent, LoweredMask, Span
from ._unions import of_intervals

Offset = int | Tensor | Sequence[int] | None

# Beyond any real length, yet sums of such distances stay far from int64's limit (sys.maxsize means "unlimited").
_FAR = 2**48
_FAR_OFFSET = _FAR // 2  # so that an unlimited distance still reaches every key


def checked_offset(offset: Offset) -> int | Tensor | None:
    if isinstance(offset, (Tensor, Sequence)) and not is_traced_size(offset):
        return index_vector("offset", offset)
    return None if offset is None else integer("offset", offset)


def _checked_distance(name: str, distance: int | None) -> int | None:
    return None if distance is None else integer(name, distance, 0)


def _checked_count(name: str, count: int | Tensor | Sequence[int]) -> int | Tensor:
    return index_vector(name, count) if isinstance(count, (Tensor, Sequence)) else integer(name, count, 0)


def _shift(offset: Any, extent: Extent) -> int:
    return extent.k_len - extent.q_len if offset is None else max(-_FAR_OFFSET, min(offset, _FAR_OFFSET))


def placed(offset: int | Tensor | None, extent: Extent) -> int | Tensor:
    """An offset as an int, or as a (B or 1, Tq or 1) tensor on the extent's device. One in that form stays as it is."""
    if not isinstance(offset, Tensor) or offset.dim() == 0:
        shift = _shift(offset, extent)
        if torch.jit.is_tracing():  # which would keep whichever bounds an int met at the traced lengths
            return torch.zeros(1, 1, dtype=torch.int64, device=extent.device) + shift
        return shift
    if offset.dim() == 2:
        return offset
    return per_sample("offset", offset, extent).clamp(-_FAR_OFFSET, _FAR_OFFSET)[:, None]


def _positions(offset: int | Tensor | None, extent: Extent) -> Tensor:
    """(B or 1, Tq)"""
    return torch.arange(extent.q_len, device=extent.device)[None] + placed(offset, extent)


class Positional(Mask):
    """Base of the masks that go by position. Unless `_lower_at` is overridden, a query sees all within its reach."""

    offset: int | Tensor | None

    def _reach(self) -> tuple[int | None, int | None]:
        """The furthest that any query sees behind and ahead of its position. None is unlimited."""
        raise NotImplementedError

    def _lower(self, extent: Extent) -> LoweredMask:
        return self._lower_at(self.offset, extent)

    def _lower_at(self, offset: int | Tensor | None, extent: Extent) -> LoweredMask:
        left, right = self._reach()
        if isinstance(offset, Tensor) or torch.jit.is_tracing():
            position = _positions(offset, extent)
            start = None if left is None else position - min(left, _FAR)
            end = None if right is None else position + (min(right, _FAR) + 1)
            return LoweredMask(rows=Span(start, end))
        shift = _shift(offset, extent)

        def clamped(diagonal: int) -> int:
            return max(-extent.q_len, min(diagonal, extent.k_len))

        return LoweredMask(
            None if left is None else clamped(shift - min(left, _FAR)),
            None if right is None else clamped(shift + min(right, _FAR)),
        )


def positional_parts(mask: Mask | Tensor | None) -> list[Positional]:
    return [part for part in mask._parts() if isinstance(part, Positional)] if isinstance(mask, Mask) else []


class Causal(Positional):
    """Query i sees key j when j <= i + offset.

    `offset=None` is Tk - Tq, so the last query sees every key; 0 is top-left; a (B,) tensor gives each sample its own.
    """

    def __init__(self, offset: Offset = None) -> None:
        self.offset = checked_offset(offset)

    def _reach(self) -> tuple[int | None, int | None]:
        return None, 0


class Window(Positional):
    """The query at p = i + offset sees keys p - left to p + right, both included. None is unlimited."""

    def __init__(self, left: int | None, right: int | None, offset: Offset = None) -> None:
        self.left = _checked_distance("left", left)
        self.right = _checked_distance("right", right)
        self.offset = checked_offset(offset)

    def _reach(self) -> tuple[int | None, int | None]:
        return self.left, self.right


class Chunked(Positional):
    """The query at p = i + offset sees its own chunk of `size` keys and the `left_chunks` before it (None: all)."""

    def __init__(self, size: int, left_chunks: int | None = None, offset: Offset = None) -> None:
        self.size = integer("size", size, 1)
        self.left_chunks = _checked_distance("left_chunks", left_chunks)
        self.offset = checked_offset(offset)

    def _reach(self) -> tuple[int | None, int | None]:
        return None if self.left_chunks is None else (self.left_chunks + 1) * self.size - 1, self.size - 1

    def _lower_at(self, offset: int | Tensor | None, extent: Extent) -> LoweredMask:
        size = min(self.size, _FAR)
        if extent.origin is None:
            chunk_start = _positions(offset, extent) // size * size
        else:
            chunk_start = (_positions(offset, extent) - extent.origin) // size * size + extent.origin
        start = None if self.left_chunks is None else chunk_start - min(self.left_chunks * size, _FAR)
        return LoweredMask(rows=Span(start, chunk_start + size))


class Global(Positional):
    """Every query sees the first `keys` keys, and a query at p = i + offset < `queries` sees every key.

    Both count from each sample's first real token, and are ints or (B,) tensors. Join it to a local mask with `|`.
    """

    _needs_first_key = True

    def __init__(
        self, keys: int | Tensor | Sequence[int], queries: int | Tensor | Sequence[int] = 0, *, offset: Offset = None
    ) -> None:
        self.keys, self.queries = _checked_count("keys", keys), _checked_count("queries", queries)
        self.offset = checked_offset(offset)

    def _reach(self) -> tuple[int | None, int | None]:
        return None, None

    def _lower_at(self, offset: int | Tensor | None, extent: Extent) -> LoweredMask:
        keys_end = _end_of("keys", self.keys, extent)
        if not isinstance(keys_end, Tensor):
            keys_end = torch.full((1, 1), keys_end, device=extent.device)
        is_local_query = _positions(offset, extent) >= _end_of("queries", self.queries, extent)
        return of_intervals([Span(None, keys_end), Span(is_local_query * extent.k_len)], extent)


def _end_of(name: str, count: int | Tensor, extent: Extent) -> int | Tensor:
    """The key after the first `count` real ones: an int, or (B or 1, Tq or 1)."""
    if isinstance(count, Tensor):
        check_range(name, count, None)
        count = per_sample(name, count, extent).clamp(0, _FAR)[:, None]
    else:
        count = min(count, _FAR)
    return count if extent.first_key is None else extent.first_key + count

"""Masks that depend on the query's position p = i + offset."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._checks import integer
from ._base import Mask
from ._indices import index_vector, per_sample
from ._lowered import Extent, LoweredMask, Span

Offset = int | Tensor | Sequence[int] | None

# Beyond any real length, yet sums of such distances stay far from int64's limit (sys.maxsize means "unlimited").
_FAR = 2**48
_FAR_OFFSET = _FAR // 2  # so that an unlimited distance still reaches every key


def _checked_offset(offset: Offset) -> int | Tensor | None:
    if isinstance(offset, (Tensor, Sequence)):
        return index_vector("offset", offset)
    return None if offset is None else integer("offset", offset)


def _checked_distance(name: str, distance: int | None) -> int | None:
    return None if distance is None else integer(name, distance, 0)


def _shift(offset: int | None, extent: Extent) -> int:
    return extent.k_len - extent.q_len if offset is None else max(-_FAR_OFFSET, min(offset, _FAR_OFFSET))


def _positions(offset: int | Tensor | None, extent: Extent) -> Tensor:
    """(B or 1, Tq)"""
    row = torch.arange(extent.q_len, device=extent.device)[None]
    if isinstance(offset, Tensor):
        return row + per_sample("offset", offset, extent).clamp(-_FAR_OFFSET, _FAR_OFFSET)[:, None]
    return row + _shift(offset, extent)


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
        if isinstance(offset, Tensor):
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
        self.offset = _checked_offset(offset)

    def _reach(self) -> tuple[int | None, int | None]:
        return None, 0


class Window(Positional):
    """The query at p = i + offset sees keys p - left to p + right, both included. None is unlimited."""

    def __init__(self, left: int | None, right: int | None, offset: Offset = None) -> None:
        self.left = _checked_distance("left", left)
        self.right = _checked_distance("right", right)
        self.offset = _checked_offset(offset)

    def _reach(self) -> tuple[int | None, int | None]:
        return self.left, self.right


class Chunked(Positional):
    """The query at p = i + offset sees its own chunk of `size` keys and the `left_chunks` before it (None: all)."""

    def __init__(self, size: int, left_chunks: int | None = None, offset: Offset = None) -> None:
        self.size = integer("size", size, 1)
        self.left_chunks = _checked_distance("left_chunks", left_chunks)
        self.offset = _checked_offset(offset)

    def _reach(self) -> tuple[int | None, int | None]:
        return None if self.left_chunks is None else (self.left_chunks + 1) * self.size - 1, self.size - 1

    def _lower_at(self, offset: int | Tensor | None, extent: Extent) -> LoweredMask:
        size = min(self.size, _FAR)
        chunk_start = _positions(offset, extent) // size * size
        start = None if self.left_chunks is None else chunk_start - min(self.left_chunks * size, _FAR)
        return LoweredMask(rows=Span(start, chunk_start + size))

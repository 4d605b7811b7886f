"""The one form that every mask takes inside: key intervals per query row, block lists and a dense tensor."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ..kernels.block_lists import Blocks

T = TypeVar("T")


class Extent(NamedTuple):
    """The scores that a mask is lowered for. `to_dense` knows neither the batch nor the heads."""

    batch: int | None
    heads: int | None
    q_len: int
    k_len: int
    device: torch.device
    # Each is (B or 1, Tq or 1), and None for 0.
    origin: Tensor | None = None  # the key from which a row's positions count
    first_key: Tensor | None = None  # the first real key of a row's sample or sequence

    def counting_from(self, origin: Tensor | None, first_key: Tensor) -> "Extent":
        """The compiler of torch 2.8 cannot trace `_replace`."""
        return Extent(self.batch, self.heads, self.q_len, self.k_len, self.device, origin, first_key)


def _join(combine: Callable[[T, T], T], first: T | None, second: T | None) -> T | None:
    if first is None:
        return second
    return first if second is None else combine(first, second)


class Span(NamedTuple):
    """start <= index < end, as int64 tensors of any value. None leaves that side open."""

    start: Tensor | None = None
    end: Tensor | None = None

    def intersect(self, other: "Span") -> "Span":
        if other.start is None and other.end is None:
            return self
        return Span(_join(torch.maximum, self.start, other.start), _join(torch.minimum, self.end, other.end))

    def is_open(self) -> bool:
        return self.start is None and self.end is None

    def contains(self, length: int) -> Tensor | None:
        """Which of 0..length-1 lie inside, along a new last dim."""
        inside = None
        if self.start is not None:
            inside = torch.arange(length, device=self.start.device) >= self.start[..., None]
        if self.end is not None:
            below = torch.arange(length, device=self.end.device) < self.end[..., None]
            inside = _join(torch.logical_and, inside, below)
        return inside


_OPEN = Span()


class LoweredMask(NamedTuple):
    """Query i sees key j when every part allows it.

    The first five fields make up the row's key interval. They are kept apart so that the common masks reach a kernel
    as they are, with no launch to prepare them, and so that padding, whose contents must not be used, stays known.
    """

    min_diagonal: int | None = None  # j - i is at least this
    max_diagonal: int | None = None  # and at most this
    keys: Span = _OPEN  # (B,): the keys that are not padding
    queries: Span = _OPEN  # (B,): the queries that are not padding
    rows: Span = _OPEN  # (B or 1, Tq): any other bounds on j. For a union of them, both are (parts, B or 1, Tq)
    blocks: Blocks | None = None
    dense: Tensor | None = None  # 4-D

    def intersect(self, other: "LoweredMask") -> "LoweredMask":
        assert other.blocks is None, "layouts are merged before they become lists"
        assert not (self.is_union() and other.is_union())
        return LoweredMask(
            _join(max, self.min_diagonal, other.min_diagonal),
            _join(min, self.max_diagonal, other.max_diagonal),
            self.keys.intersect(other.keys),
            self.queries.intersect(other.queries),
            self.rows.intersect(other.rows),
            self.blocks,
            _join(torch.logical_and, self.dense, other.dense),
        )

    def tensors(self) -> tuple[Tensor | None, ...]:
        """In the order of `Operands`, less the absent ones at the end."""
        if self.is_band():
            return ()
        _, _, keys, queries, rows, blocks, dense = self
        lists = () if blocks is None else (blocks.layout, *blocks.by_query, *blocks.by_key)
        return dense, *keys, *queries, *rows, *lists

    def with_tensors(self, tensors: tuple[Tensor | None, ...]) -> "LoweredMask":
        """These diagonals, with the `tensors()` of a mask that has no blocks."""
        if not tensors:
            return self
        keys, queries, rows = Span(*tensors[1:3]), Span(*tensors[3:5]), Span(*tensors[5:])
        return LoweredMask(self.min_diagonal, self.max_diagonal, keys, queries, rows, None, tensors[0])

    def is_band(self) -> bool:
        """Whether the diagonals are all there is."""
        spans_open = self.keys.is_open() and self.queries.is_open() and self.rows.is_open()
        return spans_open and self.blocks is None and self.dense is None

    def is_union(self) -> bool:
        return self.rows.start is not None and self.rows.start.dim() == 3

    def without_union(self, k_len: int) -> "LoweredMask":
        """The same mask, with a union as a dense tensor."""
        if not self.is_union() or (inside := self.rows.contains(k_len)) is None:
            return self
        dense = _join(torch.logical_and, self.dense, inside.any(0)[:, None])
        return LoweredMask(self.min_diagonal, self.max_diagonal, self.keys, self.queries, _OPEN, self.blocks, dense)

    def rows_within_diagonals(self, q_len: int, device: torch.device) -> Span:
        if self.min_diagonal is None and self.max_diagonal is None:
            return self.rows
        row = torch.arange(q_len, device=device)[None]
        start = None if self.min_diagonal is None else row + self.min_diagonal
        return self.rows.intersect(Span(start, None if self.max_diagonal is None else row + (self.max_diagonal + 1)))

    def key_intervals(self, q_len: int, k_len: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Each row's first key and the end of its keys, each shaped as `rows` are and within 0..Tk."""
        row = torch.arange(q_len, device=device)[None]
        start = torch.zeros_like(row) if self.min_diagonal is None else row + self.min_diagonal
        end = torch.full_like(row, k_len) if self.max_diagonal is None else row + (self.max_diagonal + 1)
        if (is_real := self.queries.contains(q_len)) is not None:
            end = torch.where(is_real, end, 0)
        keys = Span(*(None if bound is None else bound[:, None] for bound in self.keys))
        first, last = Span(start, end).intersect(self.rows).intersect(keys)
        assert first is not None and last is not None
        return first.clamp(0, k_len), last.clamp(0, k_len)

    def to_dense(self, q_len: int, k_len: int, device: torch.device) -> Tensor | None:
        """A 4-D bool tensor that broadcasts to the scores, or None if no part hides anything."""
        parts = [] if self.dense is None else [self.dense]
        if (inside := self.rows_within_diagonals(q_len, device).contains(k_len)) is not None:
            parts.append((inside.any(0) if self.is_union() else inside)[:, None])
        if (inside := self.keys.contains(k_len)) is not None:
            parts.append(inside[:, None, None, :])
        if (inside := self.queries.contains(q_len)) is not None:
            parts.append(inside[:, None, :, None])
        if self.blocks is not None:
            block_row = torch.arange(q_len, device=device) // self.blocks.rows
            block_column = torch.arange(k_len, device=device) // self.blocks.columns
            parts.append(self.blocks.layout.index_select(2, block_row).index_select(3, block_column))
        visible = None
        for part in parts:
            visible = _join(torch.logical_and, visible, part)
        return visible


NO_MASK = LoweredMask()

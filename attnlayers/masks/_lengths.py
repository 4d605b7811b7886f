"""Masks for sequences of different lengths: padded to a batch, or packed into one sample."""

import warnings
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from .._checks import flag
from ._base import Mask, lower_all
from ._indices import check_range, index_vector, is_readable, per_sample, to_device
from ._lowered import Extent, LoweredMask, Span
from ._positions import Positional, placed


class Padding(Mask):
    """Hides what lies beyond each sample's length; not even a NaN there reaches outputs or gradients.

    `query_lengths=None` restricts no query. `side` is where the padding is.
    """

    _is_binding = True

    def __init__(
        self,
        key_lengths: Tensor | Sequence[int],
        query_lengths: Tensor | Sequence[int] | None = None,
        side: Literal["left", "right"] = "right",
    ) -> None:
        if side not in ("left", "right"):
            raise ValueError(f"side must be 'left' or 'right', got {side!r}")
        self.key_lengths = index_vector("key_lengths", key_lengths)
        self.query_lengths = None if query_lengths is None else index_vector("query_lengths", query_lengths)
        self.side = side

    def _lower(self, extent: Extent) -> LoweredMask:
        keys = self._span("key_lengths", self.key_lengths, extent.k_len, extent)
        if self.query_lengths is None:
            return LoweredMask(keys=keys)
        return LoweredMask(keys=keys, queries=self._span("query_lengths", self.query_lengths, extent.q_len, extent))

    def _span(self, name: str, lengths: Tensor, padded_length: int, extent: Extent) -> Span:
        check_range(name, lengths, padded_length)
        lengths = per_sample(name, lengths, extent)
        if self.side == "right":
            return Span(None, lengths)
        return Span(padded_length - lengths.clamp(min=0), None)  # the most negative lengths would wrap


class Packed(Mask):
    """Sequences laid end to end in one sample; each sees only itself, and trailing tokens are hidden.

    `cu_seqlens` holds the boundaries, from 0. `key_cu_seqlens` gives the keys boundaries of their own.
    With `restart`, the call's other masks and its position terms count from each sequence's start, and their
    `offset=None` is that sequence's Tk - Tq.
    """

    _is_binding = True
    restart = False  # for pickles that lack it

    def __init__(
        self,
        cu_seqlens: Tensor | Sequence[int],
        key_cu_seqlens: Tensor | Sequence[int] | None = None,
        *,
        restart: bool = False,
    ) -> None:
        self.cu_seqlens = index_vector("cu_seqlens", cu_seqlens)
        self.key_cu_seqlens = None if key_cu_seqlens is None else index_vector("key_cu_seqlens", key_cu_seqlens)
        if self.cu_seqlens.shape[0] == 0:
            raise ValueError("cu_seqlens must start at 0, got no entries")
        if self.key_cu_seqlens is not None and self.key_cu_seqlens.shape != self.cu_seqlens.shape:
            raise ValueError(
                f"key_cu_seqlens must have as many entries as cu_seqlens, {self.cu_seqlens.shape[0]}, "
                f"got {self.key_cu_seqlens.shape[0]}"
            )
        self.restart = flag("restart", restart)

    @property
    def _is_frame(self) -> bool:  # type: ignore[override]
        return self.restart

    def _lower(self, extent: Extent) -> LoweredMask:
        query_bounds, key_bounds, first, last = self._sequences(extent)
        rows = Span(key_bounds[first], key_bounds[last])
        return LoweredMask(keys=Span(None, key_bounds[-1:]), queries=Span(None, query_bounds[-1:]), rows=rows)

    def _lower_joined(self, parts: list[Mask], extent: Extent) -> LoweredMask:
        if any(part._is_frame for part in parts):
            raise ValueError("a Packed mask with restart=True cannot be joined to another one, or used with cache=")
        own = self._lower(extent)
        start, end = own.rows
        assert start is not None

        def lower(part: Mask, extent: Extent) -> LoweredMask:
            if not isinstance(part, Positional):
                return part._lower(extent)
            lowered = part._lower_at(self._placed(part.offset, extent), extent)
            # Within its sequence, no bound is less than the row's before it. The backward kernels rely on that.
            rows = Span(*(bound if bound is None else bound.clamp(start, end) for bound in lowered.rows))
            return LoweredMask(lowered.min_diagonal, lowered.max_diagonal, rows=rows, dense=lowered.dense)

        return lower_all(parts, extent.counting_from(start, start), lower, own)

    def _placed(self, offset: int | Tensor | None, extent: Extent) -> int | Tensor:
        """From an offset within each sequence to one within the pack."""
        if self.key_cu_seqlens is None:
            return placed(0 if offset is None else offset, extent)
        query_bounds, key_bounds, first, last = self._sequences(extent)
        ahead = key_bounds - query_bounds
        return ahead[last] if offset is None else ahead[first] + placed(offset, extent)

    def _first_keys(self, tokens: Tensor, *, are_keys: bool) -> Tensor:
        """For these indices of keys or of queries, the key at which each one's sequence starts."""
        extent, of_keys = Extent(None, None, 0, 0, tokens.device), self.key_cu_seqlens
        keys = to_device(self.cu_seqlens if of_keys is None else of_keys, extent)
        own = keys if are_keys or of_keys is None else to_device(self.cu_seqlens, extent)
        return keys[(torch.searchsorted(own.contiguous(), tokens.contiguous(), right=True) - 1).clamp(min=0)]

    def _check_beside(self, parts: list[Mask], extent: Extent) -> None:
        if self.key_cu_seqlens is not None and any(isinstance(m, Positional) for p in parts for m in p._leaves()):
            self._warn_if_apart(extent)

    def _warn_if_apart(self, extent: Extent) -> None:
        queries, keys = self.cu_seqlens, self.key_cu_seqlens
        if keys is None or keys is queries or self.restart or torch.compiler.is_compiling():
            return
        if queries.tolist() != keys.tolist() if queries.is_cpu and keys.is_cpu else extent.q_len != extent.k_len:
            warnings.warn(
                "the queries and the keys are packed apart, but positions count from the start of the pack; "
                "for positions within each sequence, write Packed(..., restart=True)",
                stacklevel=1,
            )

    def _sequences(self, extent: Extent) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The queries' boundaries and the keys'; then, each (1, Tq), which of them start and end a row's sequence."""
        if extent.batch is not None and extent.batch != 1:
            raise ValueError(f"a Packed mask needs a batch of 1, got {extent.batch}; for a padded batch use Padding")
        query_bounds = self._boundaries("cu_seqlens", self.cu_seqlens, extent.q_len, extent)
        if self.key_cu_seqlens is None:
            check_range("cu_seqlens", self.cu_seqlens, extent.k_len)
            key_bounds = query_bounds
        else:
            key_bounds = self._boundaries("key_cu_seqlens", self.key_cu_seqlens, extent.k_len, extent)
        row = torch.arange(extent.q_len, device=extent.device)
        next_bound = torch.searchsorted(query_bounds.contiguous(), row, right=True)[None]
        return query_bounds, key_bounds, (next_bound - 1).clamp(min=0), next_bound.clamp(max=key_bounds.shape[0] - 1)

    @staticmethod
    def _boundaries(name: str, boundaries: Tensor, length: int, extent: Extent) -> Tensor:
        check_range(name, boundaries, length)
        if is_readable(boundaries):
            values = boundaries.tolist()
            if values[0] != 0 or values != sorted(values):
                raise ValueError(f"{name} must start at 0 and never decrease, got {boundaries}")
        return to_device(boundaries, extent)

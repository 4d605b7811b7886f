"""A padded batch as one row of tokens, and back. Nothing here reads a value on the host.

Any mask is an interval of keys for each query, and packing keeps the tokens' order. So a mask is packed by looking up
where its bounds have moved, and a graph that takes those bounds as an input serves every mask and every batch.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..masks._lowered import LoweredMask, Span
from ..masks._packed_batch import PackedBatch
from ._buckets import bucket

# The first rows of a table, which has a column for each packed token. The bounds of its keys follow.
_LAST, _FLAGS, _COUNTED_END, _COUNTED = range(4)


def is_packable(mask: LoweredMask) -> bool:
    """Whether it is made of intervals, and at most a row that hides some of each sample's keys."""
    return mask.blocks is None and (mask.dense is None or mask.dense.shape[1:3] == (1, 1))


def has_padding(mask: LoweredMask) -> bool:
    return not mask.keys.is_open() or mask.dense is not None


def real_keys(mask: LoweredMask, batch: int, length: int) -> Tensor | None:
    """(B, T), or None if all are."""
    real = mask.keys.contains(length)
    if mask.dense is not None:
        real = mask.dense[:, 0, 0] if real is None else real & mask.dense[:, 0, 0]
    return None if real is None else real.expand(batch, length)


class Packing:
    """Where the `kept` tokens of the (B, T, E) `x` go, with `gap` empty places after each sample.

    It serves any bucket that they could need, so its work is queued before the host has to know the count.
    """

    def __init__(self, x: Tensor, kept: Tensor | None, gap: int) -> None:
        self.kept, self.gap, (self.batch, self.length, _) = kept, gap, x.shape
        room = bucket(self.batch * (self.length + gap), True)
        steps = torch.full((self.batch, self.length + 1), gap if kept is not None else 1, device=x.device)
        if kept is None:
            steps[:, 0] = gap
        else:
            steps[:, 1:] = kept
        self.places = steps.view(-1).cumsum(0).view(steps.shape)  # of each token, and then of the sample's end
        ends = self.places[:, 1:].contiguous()
        if gap:
            self.places = self.places - gap
            ends[:, :-1] -= gap
        self.first, self.last, self._ends = self.places[:, :1], self.places[:, -1:], ends.view(-1)
        # The gap after a sample, and the filler after the last, repeat its last token, so no bound ever decreases.
        self.source = torch.searchsorted(self._ends[:-1], torch.arange(room, device=x.device), right=True)
        # A padded token reads some place near it, so that its gradient of 0 is not added where all the others are.
        self._targets = (self.places[:, 1:] - 1).clamp_(min=0).view(-1)

    def count(self) -> Tensor:
        return self._ends[-1]

    def pack(self, x: Tensor, size: int) -> Tensor:
        """To (1, size, E)."""
        return x.flatten(0, 1).index_select(0, self.source[:size])[None]

    def unpack(self, packed: Tensor) -> Tensor:
        x = packed.squeeze(0).index_select(0, self._targets).view(self.batch, self.length, -1)
        return x if self.kept is None else x.where(self.kept[:, :, None], 0)

    def table(self, flags: Tensor | None, halo: int | None, bounds: list[Tensor]) -> Tensor:
        """(rows, places). `flags` is 1 on keys, and 2 on those that are queries too.

        A batch norm that counts padding is shown up to `halo` padded frames of each sample.
        """
        first, last = self.first, self.last
        rows = [last, last if flags is None else flags, last, last, *bounds]
        if halo is not None:
            rows[_COUNTED_END] = torch.minimum(last + halo, first + self.length)
            rows[_COUNTED] = torch.full_like(last, self.batch * self.length)
        stacked = torch.stack(torch.broadcast_tensors(*rows)).expand(-1, self.batch, self.length)
        return stacked.flatten(1).index_select(1, self.source)

    def bounds(self, mask: LoweredMask, q_len: int, is_only_padding: bool) -> list[Tensor]:
        """For queries that see these tokens under `mask`: their sample's two ends, each part's start, and its end."""
        first, last = self.first, self.last
        if is_only_padding:
            return [first, last, first, last]
        shown = LoweredMask(mask.min_diagonal, mask.max_diagonal, mask.keys, rows=mask.rows)
        rows = [first, last]
        for bound in shown.key_intervals(q_len, self.length, first.device):
            rows += [self.places.gather(1, part.expand(self.batch, -1)) for part in bound.view(-1, *bound.shape[-2:])]
        # A padded query's interval is empty, at a place that keeps the bounds in order.
        for span, place in ((Span(mask.queries.start), first), (Span(None, mask.queries.end), last)):
            if (is_real := span.contains(q_len)) is not None:
                rows[2:] = [row.where(is_real, place) for row in rows[2:]]
        return rows


class Tokens:
    """What a table says. `has_flags` tells that some kept tokens are not keys."""

    def __init__(self, table: Tensor, has_flags: bool) -> None:
        self.table, self.place = table, torch.arange(table.shape[1], device=table.device)
        self.is_kept = self.place < table[_LAST]
        self.is_key = self.is_kept & (table[_FLAGS] > 0) if has_flags else self.is_kept
        self.is_real = self.is_kept & (table[_FLAGS] > 1) if has_flags else self.is_kept
        self.bounds = table[_COUNTED + 1 :]

    def cleaned(self, x: Tensor, isolates: bool) -> Tensor:
        """With zeros in the gaps and the filler. A weight of 0 does not stop a NaN, so `isolates` takes those out."""
        if not isolates:
            return x.where(self.is_kept[:, None], 0)
        sums = x.detach().squeeze(0).sum(1, dtype=torch.promote_types(x.dtype, torch.float32))
        self.is_finite = sums.abs() < torch.inf
        return x.where((self.is_kept & self.is_finite)[:, None], 0)

    def spoils(self, bounds: Tensor) -> Tensor:
        """For each query, whether `cleaned` took a key out of its sample."""
        before, after = F.pad((self.is_key & ~self.is_finite).cumsum(0), (1, 0))[bounds[:2]]
        return after > before

    def as_keys(self, bounds: Tensor, queries: "Tokens", reach: tuple[int, int], has_holes: bool) -> PackedBatch:
        start, end = bounds[2:].chunk(2)
        rows = Span(start, end) if len(start) == 1 else Span(start[:, None].contiguous(), end[:, None].contiguous())
        lowest, highest = (-reach[0], reach[1]) if queries is self else (None, None)
        keys, real_queries = Span(None, self.table[_LAST, -1:]), Span(None, queries.table[_LAST, -1:])
        dense = self.is_key[None, None, None] if has_holes else None
        lowered = LoweredMask(lowest, highest, keys, real_queries, rows, dense=dense)
        return PackedBatch(lowered, *reach, self.is_real[None, :, None])

    def counted(self) -> tuple[Tensor, Tensor]:
        return (self.place < self.table[_COUNTED_END])[:, None], self.table[_COUNTED, 0]

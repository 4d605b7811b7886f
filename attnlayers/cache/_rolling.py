"""A ring that holds each sample's latest tokens. No step moves one."""

import torch
from torch import Tensor, nn

from ..backends._stored import Stored
from ..kernels.operands import PAGE_PIECE
from ..masks._cached import CacheSlots
from ..masks._lowered import LoweredMask, Span
from ._kept import Pair, Pools
from ._storage import Placement, Storage
from ._tokens import counting_from

_SLACK = 32  # rows beyond the capacity, so that a step of so many tokens overwrites none that is kept


class RollingPlacement(Placement):
    """Position p is in row p mod the ring's size. A longer step than the slack works on a copy of the history."""

    storage: "Rolling"
    _in_ring: CacheSlots | None = None
    _lined_up: Pair | None = None

    def _is_long(self) -> bool:
        return self.tokens.count > self.storage.ring - self.storage.capacity

    def _slots(self) -> CacheSlots:
        return self._slots_from(self.storage.capacity)

    def _slots_from(self, first_new: int | Tensor) -> CacheSlots:
        """For keys in which the step's first real token is in that column, after the history."""
        tokens, before, history = self.tokens, self.positions.before, self.storage.capacity
        is_ring = isinstance(first_new, Tensor)
        start = first_new - (before.clamp(max=history) if is_ring else before)
        end = first_new + tokens.added
        filled = LoweredMask(keys=Span(start, end if isinstance(end, Tensor) else None), queries=tokens.real.queries)
        offset = first_new if tokens.first is None else first_new - tokens.first
        one_token = is_ring and tokens.count == 1
        return CacheSlots(offset, self.positions.start, filled, tokens.paddings, history, one_token=one_token)

    def _targets(self) -> Pair:
        page, row = self.locate(self.positions.each)
        spare = self.storage.capacity + self.tokens.count if self._is_long() else self.storage.ring
        return page, row if self.is_real is None else torch.where(self.is_real, row, spare)

    def locate(self, positions: Tensor) -> Pair:
        if not self._is_long():
            return self.samples, positions % self.storage.ring
        history, pages = self.storage.capacity, torch.arange(self.tokens.batch, device=positions.device).unsqueeze(1)
        return pages, (positions - self.positions.before.unsqueeze(1) + history).clamp(0, history + self.tokens.count)

    def _latest(self, pools: Pools, count: int) -> Pools:
        """The history in order, and after it what the next rows hold, `count` in all."""
        if self._lined_up is None:
            first = self.positions.before - self.storage.capacity
            self._lined_up = self.samples, counting_from(first, count) % self.storage.ring
        page, row = self._lined_up
        return tuple(pool[page, :, row].transpose(1, 2) for pool in pools)

    def written_to(self, pools: Pools) -> Pools:
        return self._latest(pools, self.storage.capacity + self.tokens.count + 1) if self._is_long() else pools

    def read(self, pools: Pools, in_place: bool, whole: bool) -> tuple[Stored, CacheSlots]:
        history, ring = self.storage.capacity, self.storage.ring
        if self._is_long():
            return Stored(*[pool[:, :, :-1] for pool in pools]), self.slots
        if not in_place or whole:
            return Stored(*self._latest(pools, history + self.tokens.count)), self.slots
        if self._in_ring is None:
            # The table names the ring twice, so the tokens are in order wherever it wraps.
            self.table = self.samples.expand(-1, 2).int().contiguous()
            self._in_ring = self._slots_from((self.positions.before - history) % ring + history)
        return Stored(*[pool.narrow(2, 0, ring) for pool in pools], page_table=self.table), self._in_ring

    def finish(self, pools: dict[nn.Module, Pools], written: dict[nn.Module, Pools]) -> None:
        if not self._is_long():
            return
        kept = counting_from(self.positions.after - self.storage.capacity, self.storage.capacity)
        (page, row), target = self.locate(kept), kept % self.storage.ring
        # All that may run out of memory comes before the first write.
        latest = [(ring, copy[page, :, row]) for at in pools for ring, copy in zip(pools[at], written[at], strict=True)]
        for ring, tokens in latest:
            ring[self.samples, :, target] = tokens


class Rolling(Storage):
    placement = RollingPlacement

    def __init__(self, capacity: int, is_int8: bool) -> None:
        super().__init__(capacity, is_int8)
        self.limit, self.ring = None, -(-(capacity + _SLACK) // PAGE_PIECE) * PAGE_PIECE

    def _pages_and_rows(self, batch: int) -> tuple[int, int]:
        return batch, self.ring + 1

"""How self-attention's keys and values are stored. Here is the plain way; `_rolling.py` and `_paged.py` have others."""

import torch
from torch import Tensor, nn

from ..backends._stored import Stored
from ..masks._cached import CacheSlots
from ..masks._indices import is_readable
from ..masks._lowered import NO_MASK, LoweredMask, Span
from ..masks._modes import outside_inference_mode
from ._kept import Pair, Pools, Reordering, stored
from ._tokens import Positions, Tokens

_LEAST_BOUND = 1024


class Placement:
    """Where one step's tokens go, and how all of a layer's are read. It is worked out once, and serves every layer.

    Position p of sample b is in row p of page b. A spare row takes the padding, and whatever a graph has no room for.

    Args:
        samples: (B, 1), the step's among the cache's; they are all of those unless `is_selection`.
        bound: on the lengths after the step, if the host has one that is worth a shorter copy.
    """

    def __init__(
        self,
        storage: "Storage",
        tokens: Tokens,
        positions: Positions,
        samples: Tensor,
        is_selection: bool,
        may_overflow: bool,
        bound: int | None,
    ) -> None:
        self.storage, self.tokens, self.positions = storage, tokens, positions
        self.samples, self.is_selection, self.may_overflow, self.bound = samples, is_selection, may_overflow, bound
        self.is_real: Tensor | None = None
        if tokens.paddings:
            each = positions.each
            self.is_real = (each >= positions.before.unsqueeze(1)) & (each < positions.after.unsqueeze(1))
        self.used: int | None = None  # how many slots hold tokens, where the host can tell
        self.table: Tensor | None = None
        self.slots = self._slots()
        self.page, self.row = self._targets()

    def _slots(self) -> CacheSlots:
        tokens, positions = self.tokens, self.positions
        if is_readable(positions.after):
            lengths = positions.after.tolist()
            self.used = min(max(lengths, default=0), self.storage.capacity)
            if not tokens.paddings and len(set(lengths)) == 1:
                offset = self.used - tokens.count
                return CacheSlots(offset, offset, NO_MASK, tokens.paddings)
        filled = LoweredMask(keys=Span(None, positions.after), queries=tokens.real.queries)
        return CacheSlots(positions.start, positions.start, filled, tokens.paddings, one_token=tokens.count == 1)

    def _targets(self) -> Pair:
        """The page and the row of each of the step's tokens."""
        row, spare = self.positions.each, self.storage.capacity
        row = row if self.is_real is None else torch.where(self.is_real, row, spare)
        return self.samples, row.clamp(max=spare) if self.may_overflow else row

    def locate(self, positions: Tensor) -> Pair:
        """Likewise for any (B, n) positions. Those that hold no token get some slot."""
        return self.samples, positions.clamp(0, self.storage.capacity)

    def written_to(self, pools: Pools) -> Pools:
        """Of a layer's pools, those that `page` and `row` mean."""
        return pools

    def read(self, pools: Pools, in_place: bool, whole: bool) -> tuple[Stored, CacheSlots]:
        """A layer's keys and values, from what the step has written to, and their mask.

        `in_place` says that our kernels will read them, and `whole` asks for every slot, filled or not.
        """
        slots, length = self.slots, self.used
        if whole:
            length = self.storage.capacity
            if slots.filled.keys.is_open():
                slots = CacheSlots(slots.offset, slots.position, LoweredMask(keys=Span(None, self.positions.after)), [])
        heads = self._heads(pools, length)
        if length is None and not heads.is_plain():
            heads.length = self.bound
        return heads, slots

    def _heads(self, pools: Pools, length: int | None) -> Stored:
        if self.is_selection and self.table is None:
            self.table = self.samples.int()
        width = self.storage.capacity if length is None else length
        return Stored(*[pool.narrow(2, 0, width) for pool in pools], page_table=self.table)

    def overflowed(self) -> Tensor | None:
        """(B,) bools: the samples that a graph has had no room for."""
        return self.positions.after > self.storage.capacity if self.may_overflow else None

    def lengths_after(self) -> Tensor:
        return self.positions.after

    def finish(self, pools: dict[nn.Module, Pools], written: dict[nn.Module, Pools]) -> None:
        """The step has succeeded."""


class Storage:
    """The pools of the layers that share a step: (pages, heads, rows, D) keys and values, and in int8 their scales.

    A step writes only to slots that hold no token, so until it is committed nothing has changed.
    """

    placement = Placement
    limit: int | None  # how many tokens a sample may reach; None if there is no end

    def __init__(self, capacity: int, is_int8: bool) -> None:
        self.capacity = self.limit = capacity
        self.is_int8 = is_int8
        self.pools: dict[nn.Module, Pools] = {}

    def _pages_and_rows(self, batch: int) -> tuple[int, int]:
        return batch, self.capacity + 1

    def pools_of(self, layer: nn.Module, new: Pair, is_int8: bool) -> Pools:
        if (kept := self.pools.get(layer)) is None:
            pages, rows = self._pages_and_rows(new[0].shape[0])
            dims = [(t, t.shape[3], torch.int8 if is_int8 else t.dtype) for t in new]
            dims += [(t, 1, torch.float32) for t in new if is_int8]
            with outside_inference_mode():
                return tuple(t.new_zeros(pages, t.shape[1], rows, dim, dtype=dtype) for t, dim, dtype in dims)
        for pool, heads in zip(kept, new, strict=False):
            if not is_int8 and pool.dtype != heads.dtype:
                raise TypeError(f"the cache holds {pool.dtype} keys, got {heads.dtype}; make a new KVCache")
            if pool.shape[1] != heads.shape[1] or pool.shape[3] != heads.shape[3]:
                raise ValueError(
                    f"the cache holds {pool.shape[1]} heads of {pool.shape[3]} for this layer, "
                    f"got shape {tuple(heads.shape)}; make a new KVCache"
                )
        return kept

    def keep(self, pools: dict[nn.Module, Pools]) -> None:
        """Takes over those that a first step has made."""
        for layer, own in pools.items():
            if layer not in self.pools:
                self.pools[layer] = own if _is_lasting(own) else tuple(stored(None, pool) for pool in own)

    def bound(self, counts: Tensor, may_replay: bool) -> int | None:
        """On the lengths, in a few steps so that plans recur. A graph may have taken them past the counts."""
        if may_replay or self.capacity <= _LEAST_BOUND:
            return None
        return min(self.capacity, max(_LEAST_BOUND, 2 ** (max(counts.tolist(), default=0) - 1).bit_length()))

    def reserve(self, counts: Tensor) -> None:
        """Makes room for so many tokens in each sample, which the capacity allows."""

    def release(self, counts: Tensor) -> None:
        """Each sample needs room for only so many."""

    def reorder(self, moved: Reordering) -> None:
        for layer, pools in self.pools.items():
            self.pools[layer] = moved.heads(pools)

    def tensors(self) -> list[Tensor]:
        """All that a graph reads and writes."""
        return [pool for pools in self.pools.values() for pool in pools]


def _is_lasting(pools: Pools) -> bool:
    """Whether a first call's pools can be kept without a copy."""
    return not torch.compiler.is_compiling() and not any(pool.is_inference() for pool in pools)

"""One pool of pages for all samples.

The page table on the host is the allocator's only state: a page is free if no entry names it. The other entries name a
spare page, which takes the padding. Only full pages are ever shared, so a step never has to copy one.
"""

import torch
from torch import Tensor, nn

from ..backends._stored import Stored
from ._kept import Pair, Pools, stored
from ._storage import Placement, Storage


def _is_held(table: Tensor, counts: Tensor, page_size: int) -> Tensor:
    return torch.arange(table.shape[1], device="cpu") * page_size < counts.unsqueeze(1)


def _holders(table: Tensor, num_pages: int) -> Tensor:
    return torch.bincount(table.flatten(), minlength=num_pages + 1)[:num_pages]


def _free_pages(table: Tensor, needed: int, page_size: int, num_pages: int) -> Tensor:
    free = (_holders(table, num_pages) == 0).nonzero()[:, 0]
    if needed > len(free):
        raise ValueError(
            f"KVCache is out of pages: this needs {needed} more pages of {page_size} tokens, which would make "
            f"{num_pages - len(free) + needed}, but only {len(free)} of its {num_pages} are free. "
            "The cache is unchanged. Free some with reset(samples), or use a larger num_pages"
        )
    return free[:needed].int()


def _allot(table: Tensor, on_device: Tensor, counts: Tensor, page_size: int, num_pages: int) -> None:
    is_missing = _is_held(table, counts, page_size) & (table == num_pages)
    if needed := len(is_missing.nonzero()):
        table[is_missing] = _free_pages(table, needed, page_size, num_pages)
        on_device.copy_(table, non_blocking=True)


# An operator, so that a compiled step neither specialises on the table nor loses the error.
_library = torch.library.Library("attnlayers", "FRAGMENT")
_library.define(
    "_allot(Tensor(a!) table, Tensor(b!) on_device, Tensor counts, SymInt page_size, SymInt num_pages) -> ()",
    tags=(torch.Tag.cudagraph_unsafe,),
)
_library.impl("_allot", _allot, "CompositeExplicitAutograd")
torch.library.register_fake("attnlayers::_allot", lambda *_: None, lib=_library)


class PagedPlacement(Placement):
    storage: "Paged"
    _is_lost: Tensor | None = None

    def _targets(self) -> Pair:
        on_device, spare = self.storage.on_device, self.storage.num_pages
        self.table = on_device[self.samples[:, 0]] if self.is_selection else on_device
        page, row = self.locate(self.positions.each)
        if self.may_overflow:
            is_lost = page == spare if self.is_real is None else (page == spare) & self.is_real
            self._is_lost = is_lost.any(1) | (self.positions.after > self.storage.capacity)
        return page if self.is_real is None else torch.where(self.is_real, page, spare), row

    def locate(self, positions: Tensor) -> Pair:
        assert self.table is not None
        size = self.storage.page_size
        return self.table.gather(1, (positions // size).clamp(0, self.table.shape[1] - 1)).long(), positions % size

    def _heads(self, pools: Pools, length: int | None) -> Stored:
        assert self.table is not None
        return Stored(*pools, page_table=self.table[:, :-1], length=length)

    def overflowed(self) -> Tensor | None:
        return self._is_lost

    def lengths_after(self) -> Tensor:
        """A sample that has lost a token stays over the capacity, whatever pages it gets later."""
        after = self.positions.after
        return after if self._is_lost is None else torch.where(self._is_lost, self.storage.capacity + 1, after)


class Paged(Storage):
    placement = PagedPlacement

    def __init__(self, capacity: int, is_int8: bool, num_pages: int, page_size: int, x: Tensor) -> None:
        super().__init__(capacity, is_int8)
        self.num_pages, self.page_size = num_pages, page_size
        shape = x.shape[0], -(-capacity // page_size) + 1  # what lies beyond the capacity finds the spare page
        self.table = torch.full(shape, num_pages, dtype=torch.int32, device="cpu")
        self.on_device = torch.full(shape, num_pages, dtype=torch.int32, device=x.device)
        self.is_new = True

    def _pages_and_rows(self, batch: int) -> tuple[int, int]:
        return self.num_pages + 1, self.page_size

    def keep(self, pools: dict[nn.Module, Pools]) -> None:
        super().keep(pools)
        if self.is_new:
            self.table, self.on_device, self.is_new = stored(None, self.table), stored(None, self.on_device), False

    def bound(self, counts: Tensor, may_replay: bool) -> int | None:
        """No graph gets past the pages that the counts have."""
        return super().bound(-(-counts // self.page_size) * self.page_size, False)

    def reserve(self, counts: Tensor) -> None:
        allot = torch.ops.attnlayers._allot if torch.compiler.is_compiling() else _allot
        allot(self.table, self.on_device, counts, self.page_size, self.num_pages)

    def release(self, counts: Tensor) -> None:
        table = self.table.where(_is_held(self.table, counts, self.page_size), self.num_pages)
        if not torch.equal(table, self.table):
            self._take(table)

    def count_free(self) -> int:
        return int((_holders(self.table, self.num_pages) == 0).sum())

    def room(self) -> Tensor:
        """(B,): how many tokens each sample's pages can hold."""
        return ((self.table != self.num_pages).sum(1) * self.page_size).clamp(max=self.capacity)

    def rearranged(self, samples: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The table in which sample b has `lengths[b]` tokens of `samples[b]`; then pages to copy, and where to."""
        table = self.table[samples]
        table = table.where(_is_held(table, lengths, self.page_size), self.num_pages)
        holders = _holders(table, self.num_pages).tolist()
        rows, columns = [], []
        for row, length in enumerate(lengths.tolist()):
            if length % self.page_size and holders[page := int(table[row, length // self.page_size])] > 1:
                holders[page] -= 1  # the last one keeps it
                rows.append(row)
                columns.append(length // self.page_size)
        sources, copies = table[rows, columns], _free_pages(table, len(rows), self.page_size, self.num_pages)
        table[rows, columns] = copies
        return table, sources, copies

    def rearrange(self, table: Tensor, sources: Tensor, copies: Tensor) -> None:
        if len(sources):
            sources, copies = (pages.to(self.on_device.device, torch.int64) for pages in (sources, copies))
            for pools in self.pools.values():
                for pool in pools:
                    pool.index_copy_(0, copies, pool.index_select(0, sources))
        self._take(table)

    def _take(self, table: Tensor) -> None:
        self.table = stored(self.table, table)
        self.on_device = stored(self.on_device, table.to(self.on_device.device, non_blocking=True))

    def tensors(self) -> list[Tensor]:
        return [*super().tensors(), self.on_device]

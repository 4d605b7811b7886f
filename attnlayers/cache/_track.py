"""All that a cache holds for one module."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from ..masks._indices import is_readable
from ..masks._modes import is_capturing
from ._chosen import Chosen
from ._kept import Reordering, stored
from ._memory import Memory
from ._paged import Paged
from ._storage import Storage

Addresses = list[tuple[int, torch.Size]]


class Track:
    """The state of one outermost layer: a stack, a block or an attention layer that the user calls."""

    def __init__(self, x: Tensor, storage: Storage | None) -> None:
        """`storage` is None if the layer stores no tokens, but only counts them."""
        self.storage = storage
        self.memories: dict[nn.Module, Memory] = {}
        self.samples = torch.arange(x.shape[0], device=x.device).unsqueeze(1)
        self.lengths = torch.zeros(x.shape[0], dtype=torch.int64, device=x.device)
        self.counts = torch.zeros(x.shape[0], dtype=torch.int64, device="cpu")  # the host's bound on the lengths
        self.is_new = True
        self.is_borrowed = False  # a deep copy that still serves the original's module

        self.may_replay = False  # a graph may hold a step, and so take the lengths past the counts
        self.graph_reorders = False  # a graph holds a `reorder`, which then happens unseen
        self.captured: Addresses | None = None  # as the latest capture found them

    def advance(self, lengths: Tensor, counts: Tensor) -> None:
        self.counts = stored(None if self.is_new else self.counts, counts)
        self.lengths = stored(None if self.is_new else self.lengths, lengths)
        if self.is_new:
            self.samples, self.is_new = stored(None, self.samples), False

    def reordering(self, indices: Tensor) -> Callable[[], None]:
        """What carries it out. This may raise, and changes nothing."""
        if not isinstance(storage := self.storage, Paged):
            is_checked = is_readable(indices)
            counts = self.counts[indices] if is_checked else self.counts.max().expand(indices.shape[0])
            return partial(self._reorder, indices, counts, is_checked, None)
        counts = self._exact_lengths()[indices]
        return partial(self._reorder, indices, counts, True, storage.rearranged(indices, counts))

    def _reorder(self, indices: Tensor, counts: Tensor, is_checked: bool, pages: tuple[Tensor, ...] | None) -> None:
        batch, device = self.lengths.shape[0], self.lengths.device
        moved = Reordering(indices.to(device), batch, is_checked=is_checked)
        if not torch.compiler.is_compiling() and is_capturing(self.lengths):
            self.may_replay = self.graph_reorders = True
        if isinstance(self.storage, Paged) and pages is not None:
            self.storage.rearrange(*pages)
        elif self.storage is not None:
            self.storage.reorder(moved)
        for memory in self.memories.values():
            memory.reorder(moved)
        self.advance(self.lengths.index_select(0, moved.index), counts)
        if indices.shape[0] != batch:
            self.samples = stored(None, torch.arange(indices.shape[0], device=device).unsqueeze(1))

    def truncation(self, limits: Tensor) -> Callable[[], None]:
        """Likewise."""
        lengths = torch.minimum(self._exact_lengths(), limits)
        if not isinstance(storage := self.storage, Paged):
            return partial(self.advance, lengths, lengths)
        pages = storage.rearranged(torch.arange(len(lengths), device="cpu"), lengths)

        def truncate() -> None:
            storage.rearrange(*pages)
            self.advance(lengths, lengths)

        return truncate

    def _exact_lengths(self) -> Tensor:
        lengths = self.lengths.cpu()
        return torch.minimum(lengths, self.storage.room()) if isinstance(self.storage, Paged) else lengths

    def reset(self, samples: Tensor | None) -> None:
        there = None if samples is None else samples.to(self.lengths.device)
        self.lengths[slice(None) if there is None else there] = 0
        self.counts[slice(None) if samples is None else samples] = 0
        self.release()
        for memory in self.memories.values():
            memory.reset(there)

    def reserve(self, counts: Tensor) -> None:
        if self.storage is not None:
            self.storage.reserve(counts)

    def release(self) -> None:
        """Gives back the room beyond the counts."""
        if self.storage is not None:
            self.storage.release(self.counts)

    def layers(self) -> list[nn.Module]:
        """Those whose tokens are stored."""
        return [] if self.storage is None else list(self.storage.pools)

    def addresses(self, chosen: Chosen | None) -> Addresses:
        """All that a graph reads and writes here."""
        tensors = [] if self.storage is None else self.storage.tensors()
        samples = self.samples if chosen is None else chosen.among(self.lengths)
        tensors += [self.lengths, samples, *(t for memory in self.memories.values() for t in memory.heads)]
        return [(tensor.data_ptr(), tensor.shape) for tensor in tensors]

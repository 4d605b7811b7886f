"""All that a cache holds for one module."""

import torch
from torch import Tensor, nn

from ..masks._indices import is_readable
from ..masks._modes import is_capturing
from ._kept import Reordering, stored
from ._memory import Memory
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

    def check_batch(self, x: Tensor) -> None:
        if x.shape[0] != self.lengths.shape[0] or x.device != self.lengths.device:
            raise ValueError(
                f"the cache holds {self.lengths.shape[0]} samples on {self.lengths.device}, got {x.shape[0]} on "
                f"{x.device}; choose samples with cache.reorder(indices), or make a new KVCache"
            )

    def advance(self, lengths: Tensor, counts: Tensor) -> None:
        self.counts = stored(None if self.is_new else self.counts, counts)
        self.lengths = stored(None if self.is_new else self.lengths, lengths)
        if self.is_new:
            self.samples, self.is_new = stored(None, self.samples), False

    def reorder(self, indices: Tensor) -> None:
        batch, device, is_checked = self.lengths.shape[0], self.lengths.device, is_readable(indices)
        counts = self.counts[indices] if is_checked else self.counts.max().expand(indices.shape[0])
        moved = Reordering(indices.to(device), batch, is_checked=is_checked)
        if not torch.compiler.is_compiling() and is_capturing(self.lengths):
            self.may_replay = self.graph_reorders = True
        if self.storage is not None:
            self.storage.reorder(moved)
        for memory in self.memories.values():
            memory.reorder(moved)
        self.advance(self.lengths.index_select(0, moved.index), counts)
        if indices.shape[0] != batch:
            self.samples = stored(None, torch.arange(indices.shape[0], device=device).unsqueeze(1))

    def truncate(self, limits: Tensor) -> None:
        lengths = torch.minimum(self.lengths.cpu(), limits)
        self.advance(lengths, lengths)

    def reset(self, samples: Tensor | None) -> None:
        there = None if samples is None else samples.to(self.lengths.device)
        self.lengths[slice(None) if there is None else there] = 0
        self.counts[slice(None) if samples is None else samples] = 0
        for memory in self.memories.values():
            memory.reset(there)

    def layers(self) -> list[nn.Module]:
        """Those whose tokens are stored."""
        return [] if self.storage is None else list(self.storage.buffers)

    def addresses(self) -> Addresses:
        """All that a graph reads and writes here."""
        pairs = [] if self.storage is None else list(self.storage.buffers.values())
        pairs += [(self.lengths, self.samples), *(memory.heads for memory in self.memories.values())]
        return [(tensor.data_ptr(), tensor.shape) for pair in pairs for tensor in pair]

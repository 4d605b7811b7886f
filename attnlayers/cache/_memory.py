"""A cross-attention layer's keys and values, which are projected once and then reused."""

import torch
from torch import Tensor, nn

from .._torch_private import write_count
from ..masks._indices import is_readable
from ..masks._modes import is_capturing
from ._kept import Pair, Reordering, stored_pair
from ._source import Source

_WRITTEN = "the memory changed in place since the cache projected it; call cache.reset() first"
_NOT_PROJECTED = (
    "a graph does not project the memory, which has changed or been reset, or whose layer has new weights; "
    "make an eager call with it first"
)
_MOVED = (
    "but cache.reorder() has moved it between samples; pass each sample's memory in its own row of a new tensor, "
    "such as memory[indices], or call cache.reset()"
)


def _autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    kind = tensor.device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None


def _weights_of(layer: nn.Module) -> list[tuple[int, int | None]] | None:
    if torch.compiler.is_compiling():
        return None
    # Offloaded weights are new meta tensors after every call.
    return [(id(weight), write_count(weight)) for weight in layer.parameters() if not weight.is_meta]


class Memory:
    def __init__(self, layer: nn.Module, source: Source, heads: Pair) -> None:
        self.source, self.heads = source, heads
        self.autocast, self.weights = _autocast_dtype(heads[0]), _weights_of(layer)
        self.is_moved = False  # by `reorder`, so that sample b's heads are no longer those of the source's row b
        self.is_forgotten = False  # by a `reset` of all samples
        self.emptied: Tensor | None = None  # (B,) bools: the samples that a `reset` named

    def reorder(self, moved: Reordering) -> None:
        self.heads, self.is_moved = moved.heads(self.heads), True
        if self.emptied is not None:
            self.emptied = self.emptied[moved.index]

    def reset(self, samples: Tensor | None) -> None:
        if samples is None:
            self.is_forgotten = True
            return
        if self.emptied is None:
            self.emptied = torch.zeros(self.heads[0].shape[0], dtype=torch.bool, device=samples.device)
        self.emptied = self.emptied.index_fill(0, samples, True)

    def is_reset(self) -> bool:
        return self.is_forgotten or self.emptied is not None

    def is_of(self, inputs: Pair) -> bool:
        return not self.is_forgotten and self.source.is_of(inputs) and inputs[0].shape[0] == self.heads[0].shape[0]

    def is_outdated(self, layer: nn.Module) -> bool:
        """Whether the layer would now project the same tensors to other heads."""
        if (weights := _weights_of(layer)) is not None:
            if self.weights is None:
                self.weights = weights
            elif self.weights != weights:
                return True
        return self.autocast != _autocast_dtype(self.heads[0])


def check_replay(memories: dict[nn.Module, Memory]) -> None:
    """A graph reads the heads as they are, so they must be up to date."""
    for layer, memory in memories.items():
        has_new_weights = memory.weights is not None and memory.weights != _weights_of(layer)
        if has_new_weights or (memory.is_moved and memory.is_reset()):
            raise ValueError(_NOT_PROJECTED)
    for source, memory in {memory.source: memory for memory in memories.values()}.items():
        was_written_to = source.was_written_to(source.latest)
        if was_written_to:
            raise ValueError(_NOT_PROJECTED)
        if was_written_to is None:  # a wait for the device would undo what the graph gains
            memory.heads[1].masked_fill_(source.changed_rows(source.latest)[:, None, None, None], torch.nan)


class Recall:
    """One step's use of the memories. The step commits `new`, and gives NaN to the samples in `stale`."""

    def __init__(self, owner: nn.Module, kept: dict[nn.Module, Memory]) -> None:
        self.owner, self.kept = owner, kept
        self.new: dict[nn.Module, Memory] = {}
        self.stale: Tensor | None = None
        self._checked: list[Source] = []

    def heads(self, layer: nn.Module, inputs: Pair, trains: bool) -> Pair | None:
        """What the layer projected from these very tensors; None if it has to project them, and `remember` that."""
        memory = self.kept.get(layer)
        if memory is None or memory.is_forgotten:
            return None
        if not memory.is_of(inputs):
            if layer is self.owner and not (memory.is_moved or memory.is_reset()):
                # Most likely self-attention, written with a separate slice for each argument.
                raise ValueError(
                    "with cache=, a key other than the query is cross-attention memory, and must be the same tensor in "
                    "every call until cache.reset(); for self-attention, leave key out"
                )
            return None
        if memory.is_moved and layer in self.new:
            raise ValueError(f"one attention layer got two memories in a call, and the cache keeps one, {_MOVED}")
        if memory.emptied is None:
            self._check_unchanged(memory.source, inputs)
        if memory.is_outdated(layer):
            if memory.is_moved:
                raise ValueError(f"new weights or another autocast dtype need the memory projected again, {_MOVED}")
            return None
        if memory.emptied is not None:
            return None
        return (memory.heads[0].clone(), memory.heads[1].clone()) if trains else memory.heads

    def remember(self, layer: nn.Module, inputs: Pair, heads: Pair, graph_reorders: bool) -> Pair:
        """Takes newly projected heads, and returns those to attend to."""
        if not torch.compiler.is_compiling() and is_capturing(heads[0]):
            raise ValueError("a graph does not project the memory; make an eager call with it before the capture")
        old, is_moved = self.kept.get(layer), graph_reorders
        if old is not None and old.is_of(inputs):
            if old.emptied is None:  # only outdated, so it stays a constant
                heads = heads[0].detach(), heads[1].detach()
            elif old.is_moved:  # the samples that go on keep what `reorder` gave them
                changed = old.source.changed_rows(inputs) & ~old.emptied
                self._refuse(changed, f"the memory changed in place for a sample that was not reset, {_MOVED}")
                emptied = old.emptied[:, None, None, None].clone()  # backward cannot save an inference tensor
                heads, is_moved = (heads[0].where(emptied, old.heads[0]), heads[1].where(emptied, old.heads[1])), True
        shared = [memory.source for memory in self.new.values() if memory.source.is_of(inputs)]
        memory = Memory(layer, shared[0] if shared else Source(inputs), heads)
        memory.is_moved = is_moved
        self.new[layer] = memory
        return heads

    def commit(self) -> None:
        for layer, memory in self.new.items():
            memory.heads = stored_pair(self.kept[layer].heads if layer in self.kept else None, memory.heads)
            self.kept[layer] = memory

    def _check_unchanged(self, source: Source, inputs: Pair) -> None:
        if any(source is other for other in self._checked):
            return
        self._checked.append(source)
        source.latest = inputs
        was_written_to = source.was_written_to(inputs)
        if was_written_to:
            raise ValueError(_WRITTEN)
        # The counts miss a write through NumPy or `.data`, and on the CPU a look at the values costs no launch.
        is_unsure = was_written_to is None or is_readable(inputs[0])
        if is_unsure and (torch.compiler.is_compiling() or not is_capturing(inputs[0])):
            self._refuse(source.changed_rows(inputs), _WRITTEN)

    def _refuse(self, samples: Tensor, message: str) -> None:
        if not is_readable(samples):
            self.stale = samples if self.stale is None else self.stale | samples
        elif samples.any():
            raise ValueError(message)

"""Which tokens of a call are real, and the positions that they take."""

import functools

import torch
from torch import Tensor

from ..masks import Mask, Padding
from ..masks._base import as_mask
from ..masks._lowered import NO_MASK, Extent, LoweredMask


def paddings_in(mask: Mask | Tensor | None) -> list[Padding]:
    return [] if mask is None else [part for part in as_mask(mask)._parts() if isinstance(part, Padding)]


def query_paddings(mask: Mask | Tensor | None) -> list[Padding]:
    """What a cross-attention mask says about the queries' padding."""
    return [Padding(part.query_lengths, side=part.side) for part in paddings_in(mask) if part.query_lengths is not None]


def counting_from(start: Tensor, count: int) -> Tensor:
    """(B,) to (B, count)."""
    return start.unsqueeze(1) if count == 1 else start.unsqueeze(1) + torch.arange(count, device=start.device)


class Tokens:
    """Of each sample's `count` tokens in `x`, those from `first` on are real, `added` in number."""

    def __init__(self, x: Tensor, paddings: list[Padding]) -> None:
        self.batch, self.count, self.paddings = x.shape[0], x.shape[1], paddings
        self.real: LoweredMask = NO_MASK
        for padding in paddings:
            self.real = self.real.intersect(padding._lower(Extent(self.batch, None, self.count, self.count, x.device)))
        start, end = self.real.keys
        self.first = None if start is None else start.clamp(0, self.count)
        self.added: Tensor | int = self.count if end is None else end.clamp(0, self.count)
        if self.first is not None:
            self.added = (self.added - self.first).clamp(min=0)

    def added_at_most(self, waits: bool) -> Tensor | None:
        """The host's bound on `added`, in a CPU tensor; None if that is `count`. If it `waits`, the bound is exact."""
        if not isinstance(self.added, Tensor):
            return None
        if self.added.is_cpu:
            return self.added
        if waits and not (len(self.paddings) == 1 and self.paddings[0].key_lengths.is_cpu):
            return self.added.cpu()
        known = [padding.key_lengths.long() for padding in self.paddings if padding.key_lengths.is_cpu]
        return functools.reduce(torch.minimum, known) if known else None


class Positions:
    """Where those tokens go, in samples that held `before` tokens."""

    def __init__(self, tokens: Tokens, before: Tensor) -> None:
        self.before, self.after = before, before + tokens.added
        self.start = before if tokens.first is None else before - tokens.first  # of token 0, real or not
        self.each = counting_from(self.start, tokens.count)

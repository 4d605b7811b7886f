"""The overflow check, against counts on the host.

The counts are a CPU tensor and the check is an operator, so that a compiled step neither specialises on them nor
loses the error.
"""

import sys

import torch
from torch import Tensor

from ..masks._modes import is_capturing


def counts_after(counts: Tensor, added: Tensor | int, capacity: int) -> Tensor:
    after = counts + added
    if (needed := max(after.tolist(), default=0)) > capacity:
        sample = int(after.argmax())
        raise ValueError(
            f"KVCache overflow: sample {sample} holds up to {int(counts[sample])} tokens and this call would make it "
            f"{needed}, but the capacity is {capacity}. The cache is unchanged. "
            "Use a larger one, or rolling=True with a Window or Chunked mask"
        )
    return after


def _reserve(counts: Tensor, lengths: Tensor, real: Tensor | None, tokens: int, capacity: int) -> tuple[Tensor, Tensor]:
    after = counts_after(counts, real.long().clamp(0, tokens) if real is not None and real.is_cpu else tokens, capacity)
    # A captured step has not run. Every write depends on the copy of the lengths, so none can precede the check.
    return counts.clone() if is_capturing(lengths) else after, lengths.clone()


def _fake_reserve(counts: Tensor, lengths: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return torch.empty_like(counts), torch.empty_like(lengths)


_library = torch.library.Library("attnlayers", "FRAGMENT")
_library.define(
    "_reserve(Tensor counts, Tensor lengths, Tensor? real, SymInt tokens, SymInt capacity) -> (Tensor, Tensor)",
    tags=(torch.Tag.cudagraph_unsafe,),
)
_library.impl("_reserve", _reserve, "CompositeExplicitAutograd")
torch.library.register_fake("attnlayers::_reserve", _fake_reserve, lib=_library)


def reserve(
    counts: Tensor, lengths: Tensor, real: Tensor | None, tokens: int, limit: int | None
) -> tuple[Tensor, Tensor]:
    """The counts after a step of `tokens`, of which `real` are no padding, and a copy of the lengths before it."""
    if not torch.compiler.is_compiling():
        return _reserve(counts, lengths, real, tokens, sys.maxsize if limit is None else limit)
    if limit is None:  # work on the host would split a CUDA graph
        return counts, lengths.clone()
    return torch.ops.attnlayers._reserve(counts, lengths, real, tokens, limit)

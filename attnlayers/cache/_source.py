"""The tensors that a cross-attention memory was projected from, and whether they have changed since."""

import copy
from typing import Any

import torch
from torch import Tensor

from .._torch_private import write_count
from ..masks._modes import is_capturing
from ._kept import Pair

_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def _no_rows(now: Tensor, then: Tensor) -> Tensor:
    return torch.zeros(now.shape[0], dtype=torch.bool, device=now.device)


def _changed_rows(now: Tensor, then: Tensor) -> Tensor:
    if is_capturing(now):  # a graph outlives its first memory, whose address it must not read
        return _no_rows(now, then)
    bits = _BITS.get(now.element_size(), torch.int8)  # so that NaN equals NaN
    return (now.view(bits) != then.view(bits)).flatten(1).any(1)


# An operator, because a compiled step learns only when it runs that it is being captured.
_library = torch.library.Library("attnlayers", "FRAGMENT")
_library.define("_changed_rows(Tensor now, Tensor then) -> Tensor")
_library.impl("_changed_rows", _changed_rows, "CompositeExplicitAutograd")
torch.library.register_fake("attnlayers::_changed_rows", _no_rows, lib=_library)


def _write_counts(inputs: Pair) -> list[tuple[int, int | None]] | None:
    """None where torch keeps no count, or does not let it be read."""
    if torch.compiler.is_compiling() or inputs[0].is_inference() or inputs[1].is_inference():
        return None
    return [(id(tensor), write_count(tensor)) for tensor in inputs]


class Source:
    """A layer's `key` and `value` arguments. The layers of a stack share one."""

    def __init__(self, inputs: Pair) -> None:
        self.aliases = [inputs]  # and their deep copies
        self.latest = inputs  # those that a step last got
        self.values = [tensor.detach().clone() for tensor in (inputs[:1] if inputs[0] is inputs[1] else inputs)]
        self.counts = _write_counts(inputs)

    def is_of(self, inputs: Pair) -> bool:
        return any(key is inputs[0] and value is inputs[1] for key, value in self.aliases)

    def was_written_to(self, inputs: Pair) -> bool | None:
        """By the counts of writes, which cost no launch; None if they cannot tell."""
        now = _write_counts(inputs)
        if now is None or self.counts is None or [name for name, _ in now] != [name for name, _ in self.counts]:
            return None
        return now != self.counts

    def changed_rows(self, inputs: Pair) -> Tensor:
        """(B,) bools, by the values."""
        compare = torch.ops.attnlayers._changed_rows if torch.compiler.is_compiling() else _changed_rows
        changed = compare(inputs[0].detach(), self.values[0])
        return changed | compare(inputs[1].detach(), self.values[1]) if len(self.values) > 1 else changed

    def __deepcopy__(self, memo: dict[int, Any]) -> "Source":
        """The same `deepcopy` call may reach the tensors later, so the copy answers to theirs as well."""
        twin = copy.copy(self)
        copied = [pair for pair in self.aliases if id(pair[0]) in memo or id(pair[1]) in memo]
        if not copied:
            ends = self.aliases[:1] + self.aliases[1:][-1:]
            copied = [pair for pair in ends if pair[0].is_leaf and pair[1].is_leaf]  # deepcopy refuses any other
        twin.aliases = self.aliases + [copy.deepcopy(pair, memo) for pair in copied]
        twin.values = copy.deepcopy(self.values, memo)
        return twin

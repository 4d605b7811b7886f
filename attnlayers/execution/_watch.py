"""Notices any change in some modules that a graph would miss. It runs in every call, so its loops are Python's own."""

import copy
import operator
from collections.abc import Sequence
from itertools import chain

from torch import Tensor, nn

from .._torch_private import containers_of, global_modes, tensor_tables

_REQUIRES_GRAD, _DTYPE = operator.attrgetter("requires_grad"), operator.attrgetter("dtype")


class Watch:
    """Their children, hooks, settings and tensors, and torch's own modes. A graph reads the tensors' values itself."""

    def __init__(self, roots: Sequence[nn.Module]) -> None:
        self.roots = roots
        self.modules = list(dict.fromkeys(module for root in roots for module in root.modules()))
        containers = [each for module in self.modules for each in (vars(module), *containers_of(module))]
        self._tables = [table for module in self.modules for table in tensor_tables(module) if table]
        self._empty = [container for container in containers if not container]
        # Tensors compare by value, so their tables are checked by identity.
        tables = set(map(id, self._tables))
        self._live = [container for container in containers if container and id(container) not in tables]
        self._copies = list(map(copy.copy, self._live))
        self._entries = self._entries_now()
        self.tensors = [entry for entry in self._entries if entry is not None]
        self._addresses, self._needs = self._addresses_now(), list(map(_REQUIRES_GRAD, self.tensors))
        self._modes = global_modes()

    def holds(self, roots: Sequence[nn.Module]) -> bool:
        try:
            is_unchanged = self._modes.check() and roots == self.roots and self._live == self._copies
        except (RuntimeError, ValueError):  # an attribute is another tensor or array
            return False
        needs = map(_REQUIRES_GRAD, self.tensors)
        return is_unchanged and not any(self._empty) and self.has_same_tensors() and list(needs) == self._needs

    def has_same_tensors(self) -> bool:
        entries = self._entries_now()
        is_same = len(entries) == len(self._entries) and all(map(operator.is_, entries, self._entries))
        return is_same and self._addresses_now() == self._addresses

    def _entries_now(self) -> list[Tensor | None]:
        return list(chain.from_iterable(map(dict.values, self._tables)))

    def _addresses_now(self) -> list[object] | None:
        try:
            return [*map(Tensor.data_ptr, self.tensors), *map(_DTYPE, self.tensors)]
        except RuntimeError:  # a tensor that has no memory of its own, and that no graph reads
            return None

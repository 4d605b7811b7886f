"""Which of a stack's calls have a graph, and how much memory those may hold."""

import math
import threading
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor, nn

from .._torch_private import has_global_hooks, has_saved_tensor_hooks, is_in_backward, is_watched
from ..masks._modes import is_capturing
from ._pool import Pool
from ._recording import Function, Launch, Recording

MOST_GRAPHS = 32  # of the whole stack; one of a single block counts as its share
_MOST_KEYS = 4096
_CALLS_TO_CAPTURE, _CALLS_TO_EVICT = 2, 16

REPLAYED, EAGER, AS_BEFORE = "replayed from a graph", "ran without a graph", "ran as before"


def why_not_replayed(device: torch.device) -> str | None:
    """What around this call would miss the operators inside a graph."""
    if is_capturing(device):
        return "the caller is capturing a graph"
    if is_watched() or has_global_hooks() or torch.is_anomaly_enabled():
        return "a torch mode or a global hook watches each operator"
    if has_saved_tensor_hooks():
        return "activation checkpointing, or another hook on saved tensors, surrounds it"
    return None


class Graphs:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.pool: Pool | None = None
        self.recordings: dict[Hashable, tuple[Recording, float]] = {}  # with its share; the latest used is last
        self._calls: dict[Hashable, int | str] = {}  # how often a key came, or why it gets no graph
        self._largest: dict[Hashable, int] = {}

    def run(
        self,
        key: tuple[Hashable, ...],
        function: Function,
        inputs: Sequence[Tensor],
        roots: Sequence[nn.Module],
        share: float = 1.0,
        launch: Launch | None = None,
    ) -> tuple[Sequence[Tensor], str]:
        """`function(*inputs)`, and how it ran. `key` holds all else that it depends on.

        A function with effects of its own gives a `launch` that accounts for them at each replay.
        """
        key = (*key, *[(tensor.shape, tensor.dtype, tensor.requires_grad) for tensor in inputs])
        with self.lock:
            if (entry := self.recordings.pop(key, None)) is None:
                made = self._recorded(key, function, inputs, roots, share, launch is None)
                if isinstance(made, str):
                    return function(*inputs), f"{EAGER}: {made}"
                entry = made, share
            self.recordings[key] = entry
            return entry[0](inputs, launch), REPLAYED

    def _recorded(
        self,
        key: Hashable,
        function: Function,
        inputs: Sequence[Tensor],
        roots: Sequence[nn.Module],
        share: float,
        is_repeatable: bool,
    ) -> Recording | str:
        if isinstance(calls := self._calls.get(key, 0), str):
            return calls
        if len(self._calls) >= _MOST_KEYS:
            self._calls.clear()
        self._calls[key] = calls + 1
        if calls + 1 < (_CALLS_TO_EVICT if self._is_full(share) else _CALLS_TO_CAPTURE) or is_in_backward():
            return "its bucket has not recurred often enough yet"
        while self._is_full(share):
            del self.recordings[next(iter(self.recordings))]
        try:
            self.pool = self.pool or Pool(inputs[0].device)
            recording = Recording(self.pool, self.lock, function, inputs, roots, is_repeatable)
            if self.pool.leaves_room():
                del self._calls[key]
                return recording
            reason = "the card has too little memory to spare"
        except Exception as error:  # if the function itself is at fault, it raises again in the eager call
            reason = f"its capture failed with {type(error).__name__}: {next(iter(str(error).splitlines()), '')}"
        self._calls[key] = reason
        self.release()
        return reason

    def _is_full(self, share: float) -> bool:
        return sum(held for _, held in self.recordings.values()) + share > MOST_GRAPHS + 1e-6

    def make_room(self, measure: str, size: int) -> None:
        """Before a call that may be the largest so far, gives up the graphs unless both surely fit."""
        kind = measure, torch.is_grad_enabled()
        if size > (largest := max(self._largest.get(kind, 0), self._largest.get((measure, True), 0))):
            with self.lock:
                self._largest[kind], pool = size, self.pool
                if pool is not None and not is_capturing(pool.device):
                    growth = (size / largest) ** 2 if largest else math.inf
                    if not pool.leaves_room(growth):
                        self.release()

    def forget(self, first_of_key: Hashable) -> None:
        with self.lock:
            for table in (self.recordings, self._calls):
                for key in [key for key in table if key[0] is first_of_key]:  # type: ignore[index]
                    del table[key]
            if not self.recordings:
                self.release()

    def release(self) -> None:
        """A backward pass that is still to come keeps its own graphs."""
        with self.lock:
            if self.pool is not None:
                self.pool.close()
            self.recordings.clear()
            self.pool = None

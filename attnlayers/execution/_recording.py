"""One function of some modules as CUDA graphs, forward and backward.

A forward replay leaves its activations in the pool. If another graph has run there since, backward replays the forward
graph again, with the same inputs and draws. So replays may come in any order, and the pool is as large as one of them.
"""

import contextlib
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._autocast import without_autocast
from .._torch_private import bare_apply, copies_of, copy_each, write_count
from ._pool import Pool
from ._stand_ins import copy_by_dtype, with_stand_ins

Function = Callable[..., Sequence[Tensor]]
Launch = Callable[[Any], None]

_REPLAY: Launch = operator.methodcaller("replay")


class Recording:
    """`function(*inputs)` reads the modules in `roots`. Unless it `is_repeatable`, it is captured without a trial."""

    def __init__(
        self,
        pool: Pool,
        lock: threading.RLock,
        function: Function,
        inputs: Sequence[Tensor],
        roots: Sequence[nn.Module],
        is_repeatable: bool,
    ) -> None:
        self.pool, self.lock, is_grad_enabled = pool, lock, torch.is_grad_enabled()
        modules = list(nn.ModuleList(roots).modules())
        self.all_weights = list(dict.fromkeys(weight for module in modules for weight in module.parameters(False)))
        self.weights = [weight for weight in self.all_weights if weight.requires_grad and is_grad_enabled]
        self.tracked = [b.data for module in modules if module.training for b in _running_statistics(module)]
        self.wanted = [at for at, t in enumerate((*inputs, *self.weights)) if t.requires_grad and is_grad_enabled]
        self.outputs: list[Tensor] = []
        self.backward_graph: Any = None
        pool.follow_last_use()
        pool.owner = None
        with torch.inference_mode(False), torch.set_grad_enabled(bool(self.wanted)), _for_capture():
            self.inputs = pool.buffers("input", [tensor.detach() for tensor in inputs])
            copy_each(self.inputs, [tensor.detach() for tensor in inputs])
            self._capture(function, modules, is_repeatable)

    def _capture(self, function: Function, modules: Sequence[nn.Module], is_repeatable: bool) -> None:
        pool = self.pool
        pending: list[Any] = []  # from forward to backward

        def forward() -> Sequence[Tensor]:
            leaves = [t.detach().requires_grad_(at in self.wanted) for at, t in enumerate(self.inputs)]
            with with_stand_ins(modules, self.weights) as weights:
                outputs = function(*leaves)
            pending[:] = outputs, [*leaves, *weights]
            return [output.detach() for output in outputs]

        def backward() -> list[Any]:
            outputs, leaves = pending
            pending.clear()
            with without_autocast(pool.device):
                wanted = [leaves[at] for at in self.wanted]
                return list(torch.autograd.grad(outputs, wanted, self.upstream, allow_unused=True))

        def keep_outputs() -> None:
            if is_repeatable:
                copy_each(self.outputs, forward())
            else:
                self.outputs = list(forward())

        if is_repeatable:
            with self.undone():
                self.outputs = pool.buffers("output", forward())
                if self.wanted:
                    self.upstream = [tensor.zero_() for tensor in pool.buffers("upstream", self.outputs)]
                    self.wanted = [at for at, found in zip(self.wanted, backward(), strict=True) if found is not None]
                    sources = (*self.inputs, *self.weights)
                    self.gradients = pool.buffers("gradient", [sources[at] for at in self.wanted])
        pending.clear()
        self.forward_graph = pool.capture(keep_outputs)
        if self.wanted:
            self.backward_graph = pool.capture(lambda: copy_by_dtype(self.gradients, backward()))

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """Afterwards the generator and the batch norms are as they were."""
        drawn, tracked = self.pool.generator.get_state(), copies_of(self.tracked)
        try:
            yield
        finally:
            self.pool.generator.set_state(drawn)
            copy_each(self.tracked, tracked)

    def __call__(self, inputs: Sequence[Tensor], launch: Launch | None = None) -> Sequence[Tensor]:
        if self.backward_graph is not None:
            return _replay(self, *inputs, *self.weights)
        self.replay_forward(inputs, launch)
        return copies_of(self.outputs)

    def replay_forward(self, inputs: Sequence[Tensor], launch: Launch | None = None) -> None:
        self.pool.follow_last_use()
        self.pool.owner = None
        copy_each(self.inputs, inputs)
        (launch or _REPLAY)(self.forward_graph)

    def weights_version(self) -> tuple[int, int]:
        return sum(map(write_count, self.all_weights)), sum(map(Tensor.data_ptr, self.all_weights))


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: Recording, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = tensors[: len(recording.inputs)]
        ctx.recording, ctx.drawn = recording, recording.pool.generator.get_state()
        recording.replay_forward(inputs)
        ctx.version = recording.weights_version()
        ctx.save_for_backward(*inputs)
        recording.pool.owner = ctx.drawn
        return tuple(copies_of(recording.outputs))

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        recording, inputs = ctx.recording, ctx.saved_tensors
        if torch.is_grad_enabled():
            raise RuntimeError('a replayed graph cannot serve create_graph=True; use backend="naive", which gets none')
        if recording.weights_version() != ctx.version:
            raise RuntimeError("a weight of an optimised stack was modified between its forward pass and backward")
        with recording.lock:
            recording.pool.follow_last_use()
            if recording.pool.owner is not ctx.drawn:
                with recording.undone():
                    recording.pool.generator.set_state(ctx.drawn)
                    recording.replay_forward(inputs)
            recording.pool.owner = None
            copy_each(recording.upstream, upstream)
            recording.backward_graph.replay()
            found = dict(zip(recording.wanted, copies_of(recording.gradients), strict=True))
        return None, *map(found.get, range(len(inputs) + len(recording.weights)))


_replay = bare_apply(_Replay)


def _running_statistics(module: nn.Module) -> list[Tensor]:
    return list(module.buffers(recurse=False)) if getattr(module, "track_running_stats", False) else []


@contextlib.contextmanager
def _for_capture() -> Iterator[None]:
    """A graph must cast the weights itself. And autograd's own thread may be waiting for the lock that we hold."""
    was_caching = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        torch.set_autocast_cache_enabled(was_caching)

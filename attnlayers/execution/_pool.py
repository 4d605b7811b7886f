"""The memory and the stream that a stack's CUDA graphs share."""

import gc
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._torch_private import stop_allocating_to_pool

_MOST_OF_CARD = 0.25
_USABLE = 0.9  # the rest is for fragments


# For each device, a memory pool that is never given back, and the graph that keeps it so.
_workspaces: dict[torch.device, Any] = {}


def _make_workspaces(stream: torch.cuda.Stream) -> None:
    """Graphs hold the address of cuBLAS's workspace for their stream, which must outlive any one pool of theirs.

    Nor may it be ordinary memory: torch.compile's own graphs free every workspace, and other tensors would move in.
    """
    graph, kept = torch.cuda.CUDAGraph(), _workspaces.get(stream.device)
    square = torch.ones(16, 16, device=stream.device)
    F.linear(square @ square, square, square[0])  # a capture cannot start cuBLAS
    with torch.cuda.stream(stream), torch.inference_mode(False):
        graph.capture_begin(None if kept is None else kept.pool(), "thread_local")  # it is never replayed
        try:
            F.linear(square @ square, square, square[0])
        finally:
            graph.capture_end()
    _workspaces.setdefault(stream.device, graph)


class Pool:
    """Each graph overwrites what the others left here, so `owner` says whose activations it holds."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.captured_bytes, self.peak_bytes = device, 0, 0
        self.owner: object = None
        self._buffers: weakref.WeakValueDictionary[Any, Tensor] = weakref.WeakValueDictionary()
        self._open()

    def buffers(self, role: str, like: Sequence[Tensor]) -> list[Tensor]:
        """Tensors that graphs read or write in place of those. Graphs of one size share them."""
        keys = [(role, index, tensor.shape, tensor.dtype) for index, tensor in enumerate(like)]
        return [self._buffers.setdefault(key, torch.empty_like(t)) for key, t in zip(keys, like, strict=True)]

    def held_bytes(self) -> int:
        return self.captured_bytes + sum(tensor.nbytes for tensor in self._buffers.values())

    def _open(self) -> None:
        self.generator = torch.cuda.default_generators[self.device.index]
        self._handle, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(self.device)
        self._last_stream = torch.cuda.current_stream(self.device)
        self._anchor = self.capture(self._touch)  # the handle is valid only while some graph has it

    def _touch(self) -> None:
        torch.zeros(1, device=self.device)

    def capture(self, work: Callable[[], object]) -> Any:
        graph, was_collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # freeing some other graph would end the capture
        # A capture that fails does not leave its stream, but this does.
        with torch.cuda.stream(torch.cuda.current_stream(self.device)):
            try:
                _make_workspaces(self._stream)
                with torch.cuda.graph(graph, self._handle, self._stream, "thread_local"):
                    before = torch.cuda.memory_reserved(self.device)
                    work()
                    self.captured_bytes += torch.cuda.memory_reserved(self.device) - before
            except BaseException:
                stop_allocating_to_pool(self.device.index, self._handle)
                with torch.cuda.graph(torch.cuda.CUDAGraph(), None, self._stream, "thread_local"):
                    self._touch()  # the generator refuses to draw until a capture has ended well
                raise
            finally:
                if was_collecting:
                    gc.enable()
        return graph

    def follow_last_use(self) -> None:
        if (stream := torch.cuda.current_stream(self.device)) != self._last_stream:
            stream.wait_stream(self._last_stream)
            self._last_stream = stream

    def leaves_room(self, growth: float = 1.0) -> bool:
        """Whether the program's peak so far, times `growth`, would fit beside the pool."""
        free, total = torch.cuda.mem_get_info(self.device)
        allowed = total * torch.cuda.get_per_process_memory_fraction(self.device)
        limit, held = min(free + torch.cuda.memory_reserved(self.device), allowed), self.held_bytes()
        self.peak_bytes = max(self.peak_bytes, torch.cuda.max_memory_allocated(self.device))
        return held <= _MOST_OF_CARD * limit and self.peak_bytes * growth + held <= _USABLE * limit

    def close(self) -> None:
        """Its buffers go back to the stream that made them, which may not be the last that used them."""
        self._last_stream.synchronize()

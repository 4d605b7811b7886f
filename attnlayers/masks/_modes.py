"""The modes and streams that matter to whatever outlives a call, as a mask's lists and a cache's buffers do."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch_private import are_transforms_active


def _has_streams(device: torch.device) -> bool:
    return device.type in ("cuda", "npu")


def is_capturing(place: Tensor | torch.device) -> bool:
    """Whether work on the device, or the tensor's, goes into a graph instead of running."""
    device = place.device if isinstance(place, Tensor) else place
    return _has_streams(device) and torch.get_device_module(device.type).is_current_stream_capturing()


def holds_values(tensor: Tensor) -> bool:
    """Not so for a tracer's or a transform's stand-in, nor for the result of a kernel that was captured, not run."""
    return type(tensor) is Tensor and not are_transforms_active() and not is_capturing(tensor)


class Handover:
    """Makes tensors that the current stream is still computing safe to use on other streams. No host waits."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors, self.device = tensors, tensors[0].device
        if _has_streams(self.device):
            stream = self._current_stream()
            self.ready, self.streams = stream.record_event(), {stream}

    def to_current_stream(self) -> None:
        if not _has_streams(self.device) or (stream := self._current_stream()) in self.streams:
            return
        if not is_capturing(self.device):  # which cannot wait for outside work, so torch ends all of that first
            stream.wait_event(self.ready)
            for tensor in self.tensors:
                tensor.record_stream(stream)  # or their memory could be reused while this stream reads it
            self.streams.add(stream)

    def _current_stream(self) -> Any:
        return torch.get_device_module(self.device.type).current_stream(self.device)


def outside_inference_mode() -> contextlib.AbstractContextManager:
    """What is kept may later be written to or saved for backward, and an inference tensor allows neither."""
    if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
        return contextlib.nullcontext()
    return torch.inference_mode(False)

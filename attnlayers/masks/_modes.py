"""Two of torch's modes that matter to whatever outlives a call, as a mask's lists and a cache's buffers do."""

import contextlib

import torch
from torch import Tensor


def is_capturing(tensor: Tensor) -> bool:
    """Whether work on the tensor's device goes into a graph instead of running."""
    kind = tensor.device.type
    return kind in ("cuda", "npu") and torch.get_device_module(kind).is_current_stream_capturing()


def outside_inference_mode() -> contextlib.AbstractContextManager:
    """What is kept may later be written to or saved for backward, and an inference tensor allows neither."""
    if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
        return contextlib.nullcontext()
    return torch.inference_mode(False)

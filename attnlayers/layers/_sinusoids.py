"""The sinusoids of relative positions."""

import torch
from torch import Tensor

from .._torch_private import is_watched
from .._tracing import portable_angles
from ..masks._modes import Handover, holds_values, outside_inference_mode

# Streaming and short calls would spend more launches on their sinusoids than on attention. So those of the distances up
# to this one are kept, for each width, dtype and device. They are never dropped, since a CUDA graph may read them.
_NEAR = 1024
_KEPT: dict[tuple[int, torch.dtype, torch.device], tuple[Tensor, Handover]] = {}


def sinusoids(distances: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """sin and cos, interleaved, of distance / 10000^(2n / width), along a new last dim."""
    # A float32 angle is off by 1e-3 at a distance of 10,000. NPUs and Apple's GPUs have nothing wider.
    exact = torch.float64 if distances.device.type in ("cpu", "cuda") else torch.float32
    periods = 10000 ** (torch.arange(0, width, 2, device=distances.device, dtype=exact) / width)
    angles = portable_angles(distances[..., None] / periods, dtype)
    return torch.stack([angles.sin().to(dtype), angles.cos().to(dtype)], -1).flatten(-2)[..., :width]


def falling_sinusoids(first: int, count: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """(count, width), for the distances from `first` down. The caller must not write to it."""
    if is_watched() or first > _NEAR or first - count < -_NEAR:
        return sinusoids(first - torch.arange(count, device=device), width, dtype)
    if (kept := _KEPT.get((width, dtype, device))) is not None:
        table, handover = kept
        handover.to_current_stream()
    else:
        with outside_inference_mode():
            table = sinusoids(torch.arange(_NEAR, -_NEAR, -1, device=device), width, dtype)
        if holds_values(table):
            _KEPT.setdefault((width, dtype, device), (table, Handover([table])))
    return table[_NEAR - first : _NEAR - first + count]

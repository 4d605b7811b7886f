"""The small integer tensors that masks hold: lengths, offsets and boundaries."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._checks import describe, integer
from ._lowered import Extent
from ._modes import is_capturing


def index_vector(name: str, values: Any) -> Tensor:
    """A tensor is kept, not copied, so a CUDA graph follows later writes to it."""
    if isinstance(values, Sequence) and not isinstance(values, str):
        entries = [
            v if type(v) is int or isinstance(v, Tensor) else integer(f"{name}[{n}]", v) for n, v in enumerate(values)
        ]
        values = torch.tensor(entries, dtype=None if entries else torch.int64)
    if (
        not isinstance(values, Tensor)
        or values.is_floating_point()
        or values.is_complex()
        or values.dtype == torch.bool
    ):
        raise TypeError(f"{name} must be an integer tensor or a list of ints, got {describe(values)}")
    if values.dim() != 1:
        raise ValueError(f"{name} must be 1-D, got shape {tuple(values.shape)}")
    return values


def is_readable(values: Tensor) -> bool:
    """Whether the host can look at the values without waiting for a device, or breaking or specialising a graph."""
    return values.is_cpu and not torch.compiler.is_compiling() and not torch.jit.is_tracing()


def check_range(name: str, values: Tensor, length: int | None) -> None:
    """Only where the host can read them. Elsewhere they are clamped."""
    if is_readable(values):
        outside = [value for value in values.tolist() if value < 0 or (length is not None and value > length)]
        if outside:
            bounds = "be at least 0" if length is None else f"lie between 0 and the sequence length, {length}"
            raise ValueError(f"{name} must {bounds}, got {outside[0]}")


def to_device(values: Tensor, extent: Extent, dtype: torch.dtype = torch.int64) -> Tensor:
    """The values as they are now. Only a copy to the host is waited for."""
    if values.dtype is dtype and values.device == extent.device:
        return values
    if values.is_cpu and extent.device.type != "cpu":
        # An operator, since a compiler would drop the copy on the host.
        values = (torch.ops.attnlayers._upload if torch.compiler.is_compiling() else _upload)(values, extent.device)
    return values.to(extent.device, dtype)


def _upload(values: Tensor, device: torch.device) -> Tensor:
    if not is_capturing(device):
        # The device reads pinned memory only when it gets there, and by then a loader may have refilled it.
        values = values.clone() if values.is_pinned() else values
    elif not values.is_pinned():
        raise ValueError("in a CUDA graph, a mask's lengths, offsets, boundaries and layout must be on the GPU")
    return values.to(device, non_blocking=True)


_library = torch.library.Library("attnlayers", "FRAGMENT")
_library.define("_upload(Tensor values, Device device) -> Tensor", tags=(torch.Tag.cudagraph_unsafe,))
_library.impl("_upload", _upload, "CompositeExplicitAutograd")
torch.library.register_fake("attnlayers::_upload", lambda values, device: values.to(device), lib=_library)


def per_sample(name: str, values: Tensor, extent: Extent) -> Tensor:
    if extent.batch is not None and values.shape[0] != extent.batch:
        raise ValueError(f"{name} must have one entry per sample, shape ({extent.batch},), got {tuple(values.shape)}")
    return to_device(values, extent)

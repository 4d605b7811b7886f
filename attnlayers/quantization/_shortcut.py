"""An eager GPU call that is laid out like an earlier one goes straight to its launches, as attention's does."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from .._torch_private import current_gpu, is_watched
from .._torch_private import empty_on_current_gpu as empty
from ..backends._plans import keep
from ..backends._spec import layouts_of
from ..kernels.cuda.int8 import launch
from ..kernels.int8.operators import has_kernels


def signature_of(tensors: tuple[Any, ...], threshold: float | None, outliers: str) -> Hashable | None:
    """All that the checks and the launches read of an unchecked call; None if they may read more."""
    if is_watched() or (layouts := layouts_of(tensors)) is None or not tensors[1].is_cuda:
        return None
    autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    return layouts, threshold, outliers, torch.is_grad_enabled(), autocast, current_gpu()


def remember(signature: Hashable, tensors: tuple[Any, ...], threshold: float | None, out: Tensor) -> None:
    """After a checked call that gave `out`, if the kernels read its tensors as they are."""
    x, weight, scale, bias = tensors
    device, (features, width) = x.get_device(), weight.shape
    if (
        out.requires_grad
        or out.numel() == 0
        or out.dtype != x.dtype
        or x.dtype == torch.float64
        or scale.dtype != torch.float32
    ):
        return
    if not (has_kernels(device) and device == current_gpu() and x.is_contiguous() and scale.is_contiguous()):
        return
    if bias is not None and not (bias.is_contiguous() and bias.dtype in (x.dtype, torch.float32)):
        return
    if not (launch.is_readable(rows := x.view(-1, width), dense=True) and launch.is_readable(weight, dense=True)):
        return
    bias_dtype = None if bias is None else bias.dtype
    product = launch.Product(device, x.dtype, rows.shape[0], width, width, features, bias_dtype, threshold)
    launches, size = launch.launches_of(product, launch.target_for(device))
    result, workspace = (tuple(out.shape), out.stride(), out.dtype), ((size,), (1,), torch.uint8)

    def run(tensors: tuple[Any, ...]) -> Tensor:
        out = empty(*result)
        launches.run((*tensors, out, empty(*workspace)))
        return out

    keep(signature, run)

"""An eager GPU call that is laid out like an earlier one goes straight to its launches, as attention's does."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from .._torch_private import bare_apply, current_gpu, is_watched
from .._torch_private import empty_on_current_gpu as empty
from ..backends._plans import keep
from ..backends._spec import layouts_of
from ..kernels.cuda.int8 import launch
from ..kernels.int8.operators import float_product, has_kernels, linear_backward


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
    if out.numel() == 0 or out.dtype != x.dtype or x.dtype == torch.float64 or scale.dtype != torch.float32:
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

    keep(signature, (lambda tensors: _apply(*tensors, run)) if out.requires_grad else run)


class _Product(torch.autograd.Function):
    """The operator's gradient, without the dispatcher's time."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, run: Any) -> Tensor:
        ctx.save_for_backward(weight, scale)
        return run((x, weight, scale, bias))

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        rows = grad_out.reshape(-1, grad_out.shape[-1])
        is_plain = not (torch.is_grad_enabled() or is_watched() or layouts_of((rows,)) is None)
        grad_x, _, _, grad_bias, *_ = (
            linear_backward(ctx, rows, float_product) if is_plain else linear_backward(ctx, rows)
        )
        return None if grad_x is None else grad_x.view(*grad_out.shape[:-1], -1), None, None, grad_bias, None


_apply = bare_apply(_Product)

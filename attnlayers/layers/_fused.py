"""Steps that spare launches, or a pass over memory, on a GPU."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._autocast import is_autocast_on
from .._torch_private import has_call_hooks, has_global_hooks, is_watched, relu_of_product
from ..kernels.cuda.norm import launch
from ..masks._packed_batch import PackedBatch


def activated(linear: Any, activation: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`activation(linear(x))`, where a ReLU comes with the product."""
    is_fused = (
        _may_fuse(x) and (activation is F.relu or _is_plain(activation, nn.ReLU)) and _is_plain(linear, nn.Linear)
    )
    if is_fused and type(weight := linear.weight) is nn.Parameter and type(bias := linear.bias) is nn.Parameter:
        return relu_of_product(bias, x.flatten(0, 1), weight.T).unflatten(0, x.shape[:2])
    return activation(linear(x))


def norm_of_sum(norm: Any, x: Tensor, branch: Tensor, mask: object) -> Tensor:
    """`norm(x + branch)`, in one kernel of ours if the stack is optimised and its attention runs on those too."""
    is_fused = (
        _may_fuse(x) and isinstance(mask, PackedBatch) and mask.uses_our_kernels and _is_plain(norm, nn.LayerNorm)
    )
    out = (
        launch.norm_of_sum(x, branch, norm.weight, norm.bias, norm.eps)
        if is_fused and norm.elementwise_affine
        else None
    )
    return norm(x + branch) if out is None else out


def side_by_side(linears: Sequence[Any], x: Tensor) -> Tensor | None:
    """Their outputs in a row, as one product; or None. It pays under autocast, which casts each weight and bias."""
    if not is_autocast_on(x.device.type) or is_watched() or has_global_hooks():
        return None
    if not all(_is_plain(linear, nn.Linear) for linear in linears):
        return None
    weights, biases = [linear.weight for linear in linears], [linear.bias for linear in linears]
    has_bias = any(bias is not None for bias in biases)
    if not all(type(tensor) is nn.Parameter for tensor in weights + biases * has_bias):
        return None
    return F.linear(x, torch.cat(weights), torch.cat(biases) if has_bias else None)


def _may_fuse(x: Tensor) -> bool:
    if torch.is_grad_enabled() or is_watched() or type(x) is not Tensor:
        return False
    return x.is_cuda and x.dim() == 3 and not torch.is_autocast_enabled("cuda") and not has_global_hooks()


def _is_plain(module: Any, cls: type[nn.Module]) -> bool:
    return type(module) is cls and not has_call_hooks(module) and "forward" not in vars(module)

"""What backends share when their kernels are torch operators with a backward pass of their own."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._torch_private import are_transforms_active, is_in_dual_level
from ..kernels.broadcasts import unexpanded
from ._base import AttentionCall


def transform_refusals(call: AttentionCall) -> list[str]:
    if torch.compiler.is_compiling():
        return []
    if are_transforms_active():
        return ["torch.func: its transforms cannot pass through the kernels"]
    if not is_in_dual_level():
        return []
    tensors = (call.query, call.key, call.value, call.bias, call.sinks)
    if any(tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        return ["gradients: it has no forward-mode derivative"]
    return []


def dense_mask_to_keep(call: AttentionCall) -> Tensor | None:
    """The caller's mask may change before backward, or come from inference mode. A copy's broadcast dims stay small."""
    dense = call._mask.dense
    if dense is None or not call.requires_grad:
        return dense
    return unexpanded(dense).clone()

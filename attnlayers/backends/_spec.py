"""A call without its tensors: the spec that decides who can run it, and the layouts that decide its launches."""

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from .._torch_private import are_transforms_active, constant_when_compiled, is_in_dual_level, is_watched
from ..kernels.operands import VECTORS
from ..masks._lowered import LoweredMask
from ..masks._modes import is_capturing
from ._base import AttentionCall

_PLAIN = {torch.Tensor, torch.nn.Parameter}
_SCALARS = {type(None), bool, int, float, str}
_FEW_KEYS = 64  # one tile, over which float32 costs little


class Spec(NamedTuple):
    """It holds no tensor and no length, so one plan serves every batch."""

    device: torch.device
    dtype: torch.dtype
    head_dim: int
    value_dim: int
    features: tuple[str, ...] = ()  # a backend gets only those that it lists as native


def spec_of(call: AttentionCall) -> Spec:
    query, features = call.query, ["return_lse"] if call.return_lse else []
    features += call._scoring.transforms()
    if call.scale <= 0:
        features.append("signed_scale")
    if call.sinks is not None:
        features.append("sinks")
    if call.dropout_p > 0:
        features.append("dropout_p")
    if call.bias is not None:
        features.append("bias")
        learns_bias = call.bias.requires_grad and torch.is_grad_enabled()
        if learns_bias and query.is_cuda and query.element_size() == 2 and call.key.shape[2] <= _FEW_KEYS:
            features.append("few_keys")
    if call._term is not None:
        features.append("vector_term" if call._term.kind == VECTORS else "scalar_term")
    if call._stored is not None:
        features.append("stored_keys")
    if not torch.compiler.is_compiling():
        if are_transforms_active():
            features.append("torch.func")
        elif is_in_dual_level() and _has_tangent(call):
            features.append("forward-mode")
    return Spec(query.device, query.dtype, query.shape[3], call.value.shape[3], tuple(features))


def _has_tangent(call: AttentionCall) -> bool:
    return any(tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None for tensor in call._inputs())


def layouts_of(tensors: Iterable[Any]) -> tuple[Any, ...] | None:
    """All of these tensors but their values; None unless each is absent, or just what lies in its memory."""
    layouts: list[Any] = []
    try:
        for t in tensors:
            if t is None:
                layouts.append(None)
            elif type(t) in _PLAIN and (address := t.data_ptr()) and not t.is_neg():
                layouts.append((t.shape, t.stride(), t.dtype, t.device, t.requires_grad, address % 16))
            else:
                return None
    except RuntimeError:  # it has no memory or no strides
        return None
    return tuple(layouts)


def placements_of(tensors: Iterable[Any]) -> tuple[Any, ...] | None:
    """Likewise, what a hook on saved tensors may change. It is quicker, for tensors whose shapes are known."""
    placements: list[Any] = []
    try:
        for t in tensors:
            if t is not None:
                if type(t) not in _PLAIN or not (address := t.data_ptr()):
                    return None
                placements += t.stride(), t.dtype, t.is_cpu, address % 16
    except RuntimeError:
        return None
    return tuple(placements)


@constant_when_compiled
def is_flash_enabled() -> bool:
    return torch.backends.cuda.flash_sdp_enabled()  # the CPU's kernel obeys it too


def may_train_on_sdpa(query: torch.Tensor) -> bool:
    """Whether torch's modes let `auto` give a float32 training call to SDPA, to save host time.

    A captured graph has no host time to save, and without the memory-efficient kernel SDPA holds every score.
    """
    is_training = query.dtype == torch.float32 and torch.is_grad_enabled()
    return is_training and torch.backends.cuda.mem_efficient_sdp_enabled() and not is_capturing(query)


def signature_of(tensors: tuple[Any, ...], mask: LoweredMask, options: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """All that the checks, the spec, `auto` and the launches read of an unchecked call; None if they may read more."""
    if is_watched() or (layouts := layouts_of(tensors)) is None or layouts[0] is None:
        return None
    kinds = tuple(map(type, options))  # True == 1, but is no scale
    if not _SCALARS.issuperset(kinds):
        return None
    switches: Hashable
    if (query := tensors[0]).is_cpu:
        switches = torch.is_autocast_enabled("cpu"), is_flash_enabled()
    else:
        autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
        switches = autocast, may_train_on_sdpa(query)
    return layouts, options, kinds, mask[:2], mask.blocks and mask.blocks[1:3], torch.is_grad_enabled(), switches

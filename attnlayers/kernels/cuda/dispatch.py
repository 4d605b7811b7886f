"""When an eager call may go round torch's dispatcher, which takes longer than a small kernel runs."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

SCALARS = {type(None), bool, int, float}  # looking a type up here is much faster than `isinstance(value, Tensor)`
_TENSORS = {Tensor, torch.nn.Parameter}


def may_skip_dispatcher(values: Iterable[Any]) -> bool:
    """Whether nothing expects to see our operator, and each tensor is just what lies in its memory."""
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch._C._autograd._profiler_enabled()
        or forward_ad._current_level >= 0
    ):
        return False
    for value in values:
        kind = type(value)
        if kind not in SCALARS and (
            kind not in _TENSORS or value.is_neg() or value._is_zerotensor() or not torch._C._has_storage(value)
        ):
            return False
    return True

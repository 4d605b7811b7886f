"""Deep copies of modules and their inputs, as they are or in float64."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..interop._stacks.base import Optimized
from ..kernels.broadcasts import unexpanded

T = TypeVar("T")


def widened(tensor: Tensor) -> Tensor:
    """A float64 copy in which `finfo.min` still hides a key, and broadcast dims still take no memory."""
    wide = unexpanded(tensor.detach()).to(torch.float64, copy=True)
    return wide.masked_fill_(wide == torch.finfo(tensor.dtype).min, torch.finfo(torch.float64).min).expand_as(tensor)


class _CopyTensors(TorchFunctionMode):
    """Meets every tensor that `deepcopy` reaches, whatever object holds it."""

    def __init__(self, widen: bool) -> None:
        super().__init__()
        self.widen = widen
        self.devices: set[torch.device] = set()

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.__deepcopy__, Tensor.clone):  # a Parameter copies itself with clone
            tensor = args[0]
            if self.widen and tensor.device.type == "npu":  # which has no float64
                tensor = tensor.detach().cpu()
                args = (tensor, *args[1:])
            self.devices.add(tensor.device)
            if self.widen and tensor.is_floating_point() and tensor.layout == torch.strided:
                return widened(tensor)
            if not tensor.is_leaf:  # which deepcopy would refuse
                return copy.deepcopy(tensor.detach())
        return func(*args, **(kwargs or {}))


def copied(value: T, *, widen: bool = False) -> tuple[T, set[torch.device]]:
    """The copy, and the devices of the tensors in it. Its stacks are not optimised, which only some backends can be."""
    memo: dict[int, Any] = {}
    with _CopyTensors(widen) as mode:
        twin = copy.deepcopy(value, memo)
    for part in memo.values():
        if isinstance(part, Optimized):
            part._attnlayers_runner = None
    return twin, mode.devices

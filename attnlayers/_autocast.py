"""Autocast decides the inputs' dtype once. Everything after that runs with it off."""

import contextlib

import torch
from torch import Tensor


def is_autocast_on(device_type: str) -> bool:
    return device_type != "meta" and torch.is_autocast_enabled(device_type)


def as_autocast_input(tensor: Tensor) -> Tensor:
    device_type = tensor.device.type
    if tensor.dtype == torch.float64 or not is_autocast_on(device_type):
        return tensor
    return tensor.to(torch.get_autocast_dtype(device_type))


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager:
    return torch.autocast(device.type, enabled=False) if is_autocast_on(device.type) else contextlib.nullcontext()

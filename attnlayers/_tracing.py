"""What `torch.jit.trace` and ONNX export need, so that their programs run without us and at other sizes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._torch_private import constant_when_compiled


@constant_when_compiled  # traced, torch's test for ONNX always says False
def wants_standard_operators() -> bool:
    return torch.jit.is_tracing() or (torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export())


def is_traced_size(value: Any) -> bool:
    """The tracer gives sizes as 0-D tensors. It records arithmetic on them, but no `min`, `max` or branch."""
    return isinstance(value, Tensor) and value.dim() == 0 and value.dtype == torch.int64 and torch.jit.is_tracing()


def default_scale(head_dim: int) -> float:
    return (int(head_dim) if isinstance(head_dim, Tensor) else head_dim) ** -0.5


def portable_angles(angles: Tensor, dtype: torch.dtype) -> Tensor:
    """For sines in that dtype. Many releases of onnxruntime have none in float64, so whole turns come off first."""
    if dtype == torch.float64 or not wants_standard_operators():
        return angles
    turn = torch.tensor([math.tau], dtype=angles.dtype, device=angles.device)  # a scalar would be stored in float32
    return (angles - (angles / turn).long() * turn).float()


def unflattened(x: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """The ONNX exporter that traces takes all the sizes of an `unflatten`'s result for constants."""
    if isinstance(x.shape[0], Tensor):
        return x.reshape(*x.shape[:dim], *sizes, *x.shape[dim + 1 :])
    return torch.unflatten(x, dim, sizes)

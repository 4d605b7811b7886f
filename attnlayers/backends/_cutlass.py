"""Our fused CUDA kernels."""

import functools
from typing import Any

import torch
from torch import Tensor

from .._torch_private import constant_when_compiled
from ..kernels.cuda import operators
from ..kernels.cuda.arguments import MAX_LENGTH, Arguments
from ..kernels.cuda.toolchain import ToolchainError, check_compiles_for
from ..kernels.cuda.variants import MAX_HEAD_DIM
from ..masks._lowered import LoweredMask
from ._base import AttentionCall, Backend
from ._fused import needs_float32, with_positive_scale
from ._operator_calls import transform_refusals


@functools.cache
def _cached_device_problems(index: int | None) -> tuple[str, ...]:
    if not torch.cuda.is_available():
        return ("device: torch sees no CUDA GPU",)
    (major, _), name = torch.cuda.get_device_capability(index), torch.cuda.get_device_name(index)
    if torch.version.hip or major < 8:
        return (f"device: the kernels need an NVIDIA GPU of compute capability 8.0 or later, got {name}",)
    try:
        check_compiles_for(index)
    except ToolchainError as error:
        return (str(error),)
    return ()


@constant_when_compiled
def _device_problems(index: int | None) -> tuple[str, ...]:
    is_current = index is None and torch.cuda.is_available()
    return _cached_device_problems(torch.cuda.current_device() if is_current else index)


class Cutlass(Backend):
    def __init__(self, *, portable: bool = False) -> None:
        self.portable = portable

    def unavailable(self, device: torch.device) -> list[str]:
        if device.type != "cuda":
            return [f"device: the kernels need an NVIDIA GPU, got {device.type}"]
        return list(_device_problems(device.index))

    def refusals(self, call: AttentionCall) -> list[str]:
        batch, heads, q_len, head_dim = call.query.shape
        _, _, k_len, value_dim = call.value.shape
        reasons = []
        if call.query.dtype == torch.float64:
            reasons.append("dtype: it takes float16, bfloat16 and float32, got torch.float64")
        if head_dim > MAX_HEAD_DIM or value_dim > MAX_HEAD_DIM:
            reasons.append(f"head dim: it takes up to {MAX_HEAD_DIM}, got {head_dim} and {value_dim}")
        if q_len + k_len > MAX_LENGTH or batch * heads * (q_len + k_len + 1024) > 16 * MAX_LENGTH:
            reasons.append("size: Tq + Tk must stay below 2^30, and batch × heads × (Tq + Tk + 1024) below 2^34")
        return reasons + transform_refusals(call)

    def run(self, call: AttentionCall) -> tuple[Tensor, Tensor | None]:
        trains = call.requires_grad or call.dropout_p > 0
        out, lse = operators.attend(self._arguments(call), trains=trains, return_lse=call.return_lse)
        return out if out.dtype == call.query.dtype else out.to(call.query.dtype), lse

    def kernel(self, call: AttentionCall) -> str:
        from ..kernels.cuda.forward import plan_forward  # it needs the `cuda` extra

        return str(plan_forward(self._arguments(call)))

    def _arguments(self, call: AttentionCall) -> Arguments:
        query, key, value = call.query, call.key, call.value
        if needs_float32(call):
            query, key, value = query.float(), key.float(), value.float()
        query, scale = with_positive_scale(query, call.scale)
        return Arguments(
            *(query, key, value, call.bias, call.sinks, call._mask.dense),
            *(scale, call.softcap, call.dropout_p, self.portable),
            *structure_arguments(call._mask, query.shape[2], key.shape[2]),
        )


def structure_arguments(mask: LoweredMask, q_len: int, k_len: int) -> tuple[Any, ...]:
    """The fields of `Arguments` from the diagonals on."""
    blocks = mask.blocks
    return (
        -q_len if mask.min_diagonal is None else mask.min_diagonal,
        k_len if mask.max_diagonal is None else mask.max_diagonal,
        *(*mask.keys, *mask.queries, *mask.rows),
        *(() if blocks is None else (blocks.layout, blocks.rows, blocks.columns, *blocks.by_query, *blocks.by_key)),
    )

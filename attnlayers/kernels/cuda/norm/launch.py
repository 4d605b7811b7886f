"""Launches norm_of_sum.cu."""

import functools
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ...block_lists import ceil_div
from ..common import make_program, target_of
from ..jit.compiler import Program, Target
from ..jit.launch import Launches
from ..jit.structs import Address, Pointer
from ..jit.toolchain import architecture_of

DTYPES = torch.float16, torch.bfloat16
_MAX_WIDTH, _THREADS = 2048, 128
_NAMES = "x", "branch", "weight", "bias", "out"


class NormParams(NamedTuple):
    x: Pointer
    branch: Pointer
    weight: Pointer
    bias: Pointer
    out: Pointer
    tokens: int
    width: int
    eps: float


@functools.cache
def norm_program(target: Target, dtype: torch.dtype) -> Program:
    source, label = Path(__file__).with_name("norm_of_sum.cu"), f"the {target} residual norm kernel for {dtype}"
    macros: dict[str, int | str] = {"THREADS": _THREADS, "MAX_WIDTH": _MAX_WIDTH}
    return make_program(source, "norm_of_sum", NormParams, target, dtype, label, macros, _THREADS)


def norm_of_sum(x: Tensor, branch: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor | None:
    """LayerNorm(x + branch) over the last dim, with no gradient; None for tensors that the kernel cannot take."""
    dtype, shape, width = x.dtype, x.shape, x.shape[-1]
    if dtype not in DTYPES or width % 8 or width > _MAX_WIDTH or branch.shape != shape or weight.shape != (width,):
        return None
    for tensor in (x, branch, weight) if bias is None else (x, branch, weight, bias):
        if tensor.dtype != dtype or not tensor.is_contiguous() or tensor.data_ptr() % 16:
            return None
    out = torch.empty_like(x)
    _launches(x.get_device(), dtype, x.numel() // width, width, bias is not None, eps).run(
        (x, branch, weight, bias, out)
    )
    return out


@functools.lru_cache(maxsize=1024)
def _launches(device: int, dtype: torch.dtype, tokens: int, width: int, has_bias: bool, eps: float) -> Launches:
    x, branch, weight, bias, out = map(Address, _NAMES)
    params = NormParams(x, branch, weight, bias if has_bias else None, out, tokens, width, eps)
    launches = Launches(device, _NAMES)
    launches.add(norm_program(target_of(architecture_of(device)), dtype), ceil_div(tokens, _THREADS // 32), params)
    return launches

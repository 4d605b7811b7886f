"""The two passes as torch operators: they read the masks' values, so a compiler must not look inside."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..._torch_private import without_function_modes
from . import passes
from .weights import Operands, working_dtype

_OPERANDS = (
    "Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor? sinks, Tensor start, Tensor end, Tensor? mask, "
    "Tensor? layout, Tensor? seed, SymInt block_rows, SymInt block_columns, float scale, float? softcap, "
    "float dropout_p"
)
_TENSOR_COUNT = Operands._fields.index("block_rows")


@contextlib.contextmanager
def _plain_cpu_ops() -> Iterator[None]:
    """Backward may be called under the caller's autocast or default device."""
    with torch.autocast("cpu", enabled=False), without_function_modes():
        yield


def _forward(return_lse: bool, *operands: Any) -> tuple[Tensor, Tensor]:
    with _plain_cpu_ops():
        return passes.forward(Operands(*operands), return_lse)


def _fake_forward(return_lse: bool, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    lse = query.new_empty(query.shape[:3] if return_lse else (0,), dtype=working_dtype(query))
    return query.new_empty(*query.shape[:3], value.shape[3]), lse


def _backward(d_out: Tensor, d_lse: Tensor | None, bias_gradient: bool, *operands: Any) -> tuple[Tensor, ...]:
    with _plain_cpu_ops():
        return passes.backward(Operands(*operands), d_out, d_lse, bias_gradient)


def _fake_backward(d_out: Tensor, d_lse: Tensor | None, bias_gradient: bool, *operands: Any) -> tuple[Tensor, ...]:
    query, key, value, bias, sinks = operands[:5]
    inputs = (query, key, value, bias if bias_gradient else None, sinks)
    return tuple(query.new_empty(0) if tensor is None else tensor.new_empty(tensor.shape) for tensor in inputs)


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    ctx.return_lse, *operands = inputs
    ctx.save_for_backward(*operands[:_TENSOR_COUNT])
    ctx.scalars = operands[_TENSOR_COUNT:]


def _differentiate(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
    needed = ctx.needs_input_grad[1:6]
    operands = (*ctx.saved_tensors, *ctx.scalars)
    gradients = torch.ops.attnlayers._cpu_backward(d_out, d_lse if ctx.return_lse else None, needed[3], *operands)
    wanted = (gradient if is_needed else None for gradient, is_needed in zip(gradients, needed, strict=True))
    return None, *wanted, *[None] * (len(operands) - 5)


def _refuse_second_derivative(ctx: Any, *gradients: Tensor) -> None:
    raise RuntimeError("backend 'block_sparse' has no second derivative; for a double backward use backend='naive'")


_library = torch.library.Library("attnlayers", "FRAGMENT")
_library.define(f"_cpu_forward(bool return_lse, {_OPERANDS}) -> (Tensor, Tensor)")
_library.define(
    f"_cpu_backward(Tensor d_out, Tensor? d_lse, bool bias_gradient, {_OPERANDS}) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
_library.impl("_cpu_forward", _forward, "CPU")
_library.impl("_cpu_backward", _backward, "CPU")
torch.library.register_fake("attnlayers::_cpu_forward", _fake_forward, lib=_library)
torch.library.register_fake("attnlayers::_cpu_backward", _fake_backward, lib=_library)
torch.library.register_autograd("attnlayers::_cpu_forward", _differentiate, setup_context=_save, lib=_library)
torch.library.register_autograd("attnlayers::_cpu_backward", _refuse_second_derivative, lib=_library)

tiled_attention = torch.ops.attnlayers._cpu_forward.default

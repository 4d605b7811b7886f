"""Relative-position attention a block of queries at a time, with nothing of the scores kept for backward.

The passes are torch operators, since a compiler would unroll their loops and so fix the length.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._replay import draw_seed, drawing_from
from .._torch_private import autograd_inside_operator
from ..backends import AttentionCall
from ..biases._relative import position_bias
from ..functional import _without_autocast, attention
from ..kernels.block_lists import Blocks
from ..masks._cropped import cropped, cropped_plane
from ..masks._lowered import LoweredMask, Span

# The most rows in a block, and the most position scores. The CPU wastes less of a window on short blocks; other devices
# need tall ones to hide the launches.
_CPU_BLOCK = 128, 2**25
_DEVICE_BLOCK = 1024, 2**29
_FEWEST_ROWS = 16


class _Operands(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    position_query: Tensor
    table: Tensor
    bias: Tensor | None
    key_start: Tensor | None  # from here to `max_diagonal`, a flattened `LoweredMask`
    key_end: Tensor | None
    query_start: Tensor | None
    query_end: Tensor | None
    row_start: Tensor | None
    row_end: Tensor | None
    dense: Tensor | None
    layout: Tensor | None
    block_rows: int
    block_columns: int
    min_diagonal: int
    max_diagonal: int
    first_diagonal: int
    dropout_p: float
    backend: str

    def mask(self) -> LoweredMask:
        unlisted: Any = None  # cropping makes its own lists
        blocks = None
        if self.layout is not None:
            blocks = Blocks(self.layout, self.block_rows, self.block_columns, unlisted, unlisted)
        spans = Span(*self[6:8]), Span(*self[8:10]), Span(*self[10:12])
        return LoweredMask(self.min_diagonal, self.max_diagonal, *spans, blocks, self.dense)


_DIFFERENTIABLE = _Operands._fields.index("key_start")
_TENSORS = _Operands._fields.index("block_rows")


class _Block(NamedTuple):
    rows: slice
    keys: slice
    diagonals: slice  # the rows of the table

    def parts(self, tensors: Any) -> list[Any]:
        """Views of the differentiable operands, or of their gradients."""
        query, key, value, position_query, table, bias = tensors[:_DIFFERENTIABLE]
        return [
            *(query[:, :, self.rows], key[:, :, self.keys], value[:, :, self.keys]),
            *(position_query[:, :, self.rows], table[:, self.diagonals]),
            None if bias is None else cropped_plane(bias, self.rows, self.keys),
        ]

    def attend(self, call: _Operands, parts: list[Any]) -> Tensor:
        query, key, value, position_query, table, bias = parts
        first_diagonal = call.first_diagonal + self.diagonals.start + self.rows.start - self.keys.start
        mask = cropped(call.mask(), self.rows, self.keys)
        bias = position_bias(position_query, table, first_diagonal, key.shape[2], bias, mask.lowered)
        return attention(query, key, value, mask=mask, bias=bias, dropout_p=call.dropout_p, backend=call.backend)


def _blocks(call: _Operands) -> Iterator[_Block]:
    (batch, heads, q_len, _), k_len = call.query.shape, call.key.shape[2]
    lowest, count = call.first_diagonal, call.table.shape[1]
    height, scores = _CPU_BLOCK if call.query.is_cpu else _DEVICE_BLOCK
    while height > _FEWEST_ROWS and batch * heads * height * (height + min(k_len, height + count)) > scores:
        height //= 2
    for start in range(0, q_len, height):
        stop = min(start + height, q_len)
        first, end = max(0, start + lowest), min(k_len, stop - 1 + lowest + count)
        if first < end:
            diagonals = slice(max(0, first - (stop - 1) - lowest), min(count, end - start - lowest))
            yield _Block(slice(start, stop), slice(first, end), diagonals)


def _results(call: _Operands) -> tuple[Tensor, Tensor]:
    """Zeros for the output, laid out so that merging the heads copies nothing, and the dropout's seed."""
    batch, heads, q_len, _ = call.query.shape
    out = call.query.new_zeros(batch, q_len, heads, call.value.shape[3]).transpose(1, 2)
    return out, draw_seed() if call.dropout_p else call.query.new_empty(0)


def _forward(*operands: Any) -> tuple[Tensor, Tensor]:
    call = _Operands(*operands)
    out, seed = _results(call)
    with torch.no_grad(), _without_autocast(out), drawing_from(seed if call.dropout_p else None, out.device):
        for block in _blocks(call):
            out[:, :, block.rows] = block.attend(call, block.parts(call))
    return out, seed


def _backward(d_out: Tensor, seed: Tensor, wants_bias: bool, *operands: Any) -> list[Tensor]:
    call = _Operands(*operands)
    inputs = operands[: 6 if wants_bias else 5]
    sums = [t.new_zeros(t.shape, dtype=torch.promote_types(t.dtype, torch.float32)) for t in inputs]
    with _without_autocast(d_out), drawing_from(seed if call.dropout_p else None, d_out.device):
        for block in _blocks(call):
            parts = [None if part is None else part.detach() for part in block.parts(call)]
            leaves = [part.requires_grad_() for part in parts[: len(inputs)] if part is not None]
            with autograd_inside_operator():
                gradients = torch.autograd.grad(block.attend(call, parts), leaves, d_out[:, :, block.rows])
            for total, gradient in zip(block.parts([*sums, None]), gradients, strict=False):
                total += gradient
    return [total.to(tensor.dtype) for total, tensor in zip(sums, inputs, strict=True)]


def _fake_backward(d_out: Tensor, seed: Tensor, wants_bias: bool, *operands: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in operands[: 6 if wants_bias else 5]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    tensors = (t.clone() if t is not None and t.is_inference() else t for t in inputs[:_TENSORS])
    ctx.save_for_backward(output[1], *tensors)
    ctx.scalars = inputs[_TENSORS:]
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, d_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    seed, *tensors = ctx.saved_tensors
    gradients = torch.ops.attnlayers._relative_backward(d_out, seed, ctx.needs_input_grad[5], *tensors, *ctx.scalars)
    return *gradients, *[None] * (len(_Operands._fields) - len(gradients))


def _refuse_second_derivative(ctx: Any, *gradients: Any) -> None:
    raise RuntimeError(
        "relative-position attention has no second derivative at lengths that it takes in blocks; use shorter inputs"
    )


_SCHEMA_TYPES = {Tensor: "Tensor", Tensor | None: "Tensor?", int: "SymInt", float: "float", str: "str"}
_OPERANDS = ", ".join(f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in _Operands.__annotations__.items())
_library = torch.library.Library("attnlayers", "FRAGMENT")
_library.define(f"_relative_forward({_OPERANDS}) -> (Tensor, Tensor)", tags=(torch.Tag.nondeterministic_seeded,))
_library.define(f"_relative_backward(Tensor d_out, Tensor seed, bool wants_bias, {_OPERANDS}) -> Tensor[]")
_library.impl("_relative_forward", _forward, "CompositeExplicitAutograd")
_library.impl("_relative_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("attnlayers::_relative_forward", lambda *args: _results(_Operands(*args)), lib=_library)
torch.library.register_fake("attnlayers::_relative_backward", _fake_backward, lib=_library)
torch.library.register_autograd("attnlayers::_relative_forward", _differentiate, setup_context=_save, lib=_library)
torch.library.register_autograd("attnlayers::_relative_backward", _refuse_second_derivative, lib=_library)


def attend_in_blocks(
    call: AttentionCall, position_query: Tensor, table: Tensor, first_diagonal: int, backend: str
) -> Tensor:
    mask, blocks = call._mask, call._mask.blocks
    if call.dropout_p and torch.compiler.is_compiling():
        table = table + torch.empty(0, device=table.device).sum()  # else two calls on the same tensors share one draw
    out, _ = torch.ops.attnlayers._relative_forward(
        *(call.query, call.key, call.value, position_query, table, call.bias),
        *(*mask.keys, *mask.queries, *mask.rows, call._dense_to_keep()),
        *((None, 0, 0) if blocks is None else (blocks.layout, blocks.rows, blocks.columns)),
        -call.query.shape[2] if mask.min_diagonal is None else mask.min_diagonal,
        call.key.shape[2] if mask.max_diagonal is None else mask.max_diagonal,
        *(first_diagonal, call.dropout_p, backend),
    )
    return out

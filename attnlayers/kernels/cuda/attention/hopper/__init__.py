"""Persistent, warp-specialised kernels on wgmma and TMA, for 16 bits on sm90."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ....operands import PAGE_PIECE, Operands
from ...common import SM90A
from ...jit.compiler import Target
from ...jit.structs import Address, TensorMap
from ..family import Family
from ..structs import BackwardCall, ForwardCall
from ..tiling import Layout
from ..variants import Gradients, SizeClass, Variant
from . import tiling


class ForwardParams(NamedTuple):
    query: TensorMap
    key: TensorMap
    value: TensorMap
    call: ForwardCall


class BackwardParams(NamedTuple):
    query: TensorMap
    key: TensorMap
    value: TensorMap
    grad_out: TensorMap
    call: BackwardCall


def _tensor_map(name: str, tensor: Tensor, box_columns: int, box_rows: int, offset: int = 0) -> TensorMap:
    (batch, heads, rows, columns), (batch_stride, head_stride, row_stride, _) = tensor.shape, tensor.stride()
    # The stride of a dim of size 1 may be anything, but the driver checks it.
    strides = (
        2 * row_stride if rows > 1 else 16,
        2 * head_stride if heads > 1 else 16,
        2 * batch_stride if batch > 1 else 16,
    )
    return TensorMap(Address(name, offset), (columns, rows, heads, batch), strides, box_columns, box_rows)


class Hopper(Family):
    folder = Path(__file__).parent
    forward_params, backward_params = ForwardParams, BackwardParams
    is_persistent = balances = True
    producer_threads = 128
    blocks_per_sm = 1

    def runs(self, architecture: int, dtype: torch.dtype) -> bool:
        return architecture == 90 and dtype != torch.float32

    def has_backward(self, variant: Variant, gradients: Gradients) -> bool:
        return gradients is not Gradients.QUERIES and not variant.is_wide

    def target(self, architecture: int) -> Target:
        return SM90A

    def label(self, architecture: int) -> str:
        return "Hopper"

    def forward_layout(self, variant: Variant, size: SizeClass) -> Layout:
        return tiling.forward(variant, size)

    def backward_layout(self, variant: Variant, gradients: Gradients) -> Layout:
        return tiling.backward(variant)

    def forward_arguments(
        self, layout: Layout, operands: Operands, call: ForwardCall, value_offset: int
    ) -> ForwardParams:
        tiles, _, macros = layout
        box_keys = tiles.tile_k if operands.page_table is None else PAGE_PIECE
        return ForwardParams(
            query=_tensor_map("query", operands.query, macros["HEAD_SLAB"], tiles.tile_q),
            key=_tensor_map("key", operands.key, macros["HEAD_SLAB"], box_keys),
            value=_tensor_map("value", operands.value, macros["VALUE_SLAB"], box_keys, value_offset),
            call=call,
        )

    def backward_arguments(
        self, layout: Layout, operands: Operands, grad_out: Tensor, call: BackwardCall
    ) -> BackwardParams:
        tiles, _, macros = layout
        return BackwardParams(
            query=_tensor_map("query", operands.query, macros["QUERY_SLAB"], tiles.tile_q),
            key=_tensor_map("key", operands.key, macros["KEY_SLAB"], tiles.tile_k),
            value=_tensor_map("value", operands.value, macros["VALUE_SLAB"], tiles.tile_k),
            grad_out=_tensor_map("grad_out", grad_out, macros["GRAD_OUT_SLAB"], tiles.tile_q),
            call=call,
        )

"""Kernels on mma.sync and cp.async, with a block for each work tile, for every card from sm80 on."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ....operands import Operands
from ...jit.compiler import Target
from ..family import Family
from ..structs import BackwardCall, ForwardCall, View
from ..tensors import view
from ..tiling import Layout
from ..variants import Gradients, SizeClass, Variant
from . import tiling


class ForwardParams(NamedTuple):
    query: View
    key: View
    value: View
    call: ForwardCall
    head_dim: int


class BackwardParams(NamedTuple):
    query: View
    key: View
    value: View
    grad_out: View
    call: BackwardCall


def _heads(operands: Operands, value_offset: int = 0) -> dict[str, View]:
    query, key, value = operands[:3]
    return {"query": view("query", query), "key": view("key", key), "value": view("value", value, value_offset)}


class Mma(Family):
    folder = Path(__file__).parent
    forward_params, backward_params = ForwardParams, BackwardParams
    is_persistent = balances = False
    producer_threads = 0
    blocks_per_sm = 2

    def runs(self, architecture: int, dtype: torch.dtype) -> bool:
        return architecture >= 80

    def target(self, architecture: int) -> Target:
        return Target(architecture)

    def label(self, architecture: int) -> str:
        return f"sm{architecture} mma.sync"

    def forward_layout(self, variant: Variant, size: SizeClass) -> Layout:
        return tiling.forward(variant, size)

    def backward_layout(self, variant: Variant, gradients: Gradients) -> Layout:
        return tiling.backward(variant, gradients)

    def forward_arguments(
        self, layout: Layout, operands: Operands, call: ForwardCall, value_offset: int
    ) -> ForwardParams:
        return ForwardParams(**_heads(operands, value_offset), call=call, head_dim=operands.query.shape[3])

    def backward_arguments(
        self, layout: Layout, operands: Operands, grad_out: Tensor, call: BackwardCall
    ) -> BackwardParams:
        return BackwardParams(**_heads(operands), grad_out=view("grad_out", grad_out), call=call)

"""`block_sparse` on the CPU."""

import torch

from .._autocast import without_autocast
from .._replay import draw_seed
from .._torch_private import without_function_modes
from ..kernels.cpu import passes
from ..kernels.cpu.plan import tile_shape
from ..kernels.cpu.weights import working_dtype
from ..kernels.operands import InputGradients, Operands, Results, Upstream
from ._base import AttentionCall
from ._kernels import KernelPlan, Kernels
from ._plans import Plan
from ._repeated import repeated
from ._spec import Spec


class CpuTiles(Kernels):
    native = ("return_lse", "softcap", "signed_scale", "sinks", "dropout_p", "bias", "scalar_term", "vector_term")

    def plan(self, spec: Spec) -> Plan:
        return _CpuPlan(self)

    def empty_results(self, operands: Operands) -> Results:
        query, rows = operands.query, operands.query.shape[:3]
        out, lse = query.new_empty(*rows, operands.value.shape[3]), query.new_empty(rows, dtype=working_dtype(query))
        return Results(out, lse, query.new_empty(0), query.new_empty((), dtype=torch.int64))


class _CpuPlan(KernelPlan):
    sized_for = repeated

    def operands(self, call: AttentionCall) -> Operands:
        return call._operands_by_row()

    def forward(self, operands: Operands, return_lse: bool) -> Results:
        with without_autocast(operands.query.device), without_function_modes():
            seed = draw_seed() if operands.dropout_p else None
            return Results(*passes.forward(operands, seed, return_lse), operands.query.new_empty(0), seed)

    def backward(self, operands: Operands, results: Results, upstream: Upstream) -> InputGradients:
        # It may be called under the caller's autocast or default device.
        with without_autocast(operands.query.device), without_function_modes():
            return passes.backward(operands, results.seed if operands.dropout_p else None, upstream)

    def kernel(self, call: AttentionCall) -> str:
        operands = call._operands()
        rows, columns = tile_shape(call.query.shape[2], call.key.shape[2], operands.block_rows, operands.block_columns)
        return f"batched products over the visible tiles of up to {rows} × {columns}"

"""`block_sparse` on an Ascend NPU: torch_npu's operator where its limits allow, and our Triton kernels elsewhere."""

import torch
from torch import Tensor

from .._torch_private import constant_when_compiled
from ..kernels.ascend import passes, toolchain, vendor
from ..kernels.ascend.configurations import DIMS, DTYPES, MAX_LENGTH, MAX_ROWS, padded_dim
from ..kernels.block_lists import GRAIN, ceil_div
from ..kernels.operands import InputGradients, Operands, Results, Upstream
from ..masks._lowered import LoweredMask
from ._base import AttentionCall
from ._kernels import KernelPlan, Kernels
from ._plans import Outputs, Plan
from ._spec import Spec

_VENDOR_OPERATOR = "torch_npu.npu_block_sparse_attention"


@constant_when_compiled
def _installation_problems(index: int | None) -> tuple[str, ...]:
    if problems := toolchain.device_problems(index):
        return problems
    return toolchain.triton_problems() if toolchain.vendor_problems() else ()


@constant_when_compiled
def _triton_problems() -> tuple[str, ...]:
    return toolchain.triton_problems()


@constant_when_compiled
def _vendor_problems() -> tuple[str, ...]:
    return toolchain.vendor_problems()


class Ascend(Kernels):
    native = ("return_lse", "signed_scale", "sinks", "dropout_p", "bias")

    def unavailable(self, device: torch.device) -> list[str]:
        return list(_installation_problems(device.index))

    def plan(self, spec: Spec) -> Plan | list[str]:
        reasons = self.unavailable(spec.device)
        if spec.dtype not in DTYPES:
            reasons.append(f"dtype: on an NPU it takes float16, bfloat16 and float32, got {spec.dtype}; cast")
        if spec.head_dim > DIMS[-1] or spec.value_dim > DIMS[-1]:
            reasons.append(f"head dim: it takes up to {DIMS[-1]}, got {spec.head_dim} and {spec.value_dim}")
        return reasons if reasons else _AscendPlan(self)

    def empty_results(self, operands: Operands) -> Results:
        return passes.empty_results(operands)


class _AscendPlan(KernelPlan):
    """The vendor's operator has limits on the mask, so each call takes its own route."""

    def refusals(self, call: AttentionCall) -> list[str]:
        if not (vendor_refusals := _vendor_refusals(call)):
            return []
        (batch, heads, q_len, _), reasons = call.query.shape, []
        longest = max(q_len, call.key.shape[2])
        if longest > MAX_LENGTH or batch * heads * (longest + GRAIN) > MAX_ROWS:
            reasons.append(
                f"size: lengths must be at most {MAX_LENGTH}, and batch × heads × (length + {GRAIN}) at most "
                f"{MAX_ROWS}; split the call"
            )
        if problems := _triton_problems():
            reasons += [*problems, f"{_VENDOR_OPERATOR} cannot stand in: {'; '.join(vendor_refusals)}"]
        return reasons

    def run(self, call: AttentionCall) -> Outputs:
        out, lse = super().run(call) if _vendor_refusals(call) else _run_vendor(call)
        return out, lse if call.return_lse else None

    def operands(self, call: AttentionCall) -> Operands:
        """The Triton kernels read only the lists of a layout, and one interval a row. A dense mask hides the rest."""
        mask = call._mask.without_union(call.key.shape[2])
        if mask.blocks is not None and not mask.blocks.is_exact:
            pattern = LoweredMask(blocks=mask.blocks, dense=mask.dense)
            dense = pattern.to_dense(call.query.shape[2], call.key.shape[2], call.query.device)
            mask = LoweredMask(*mask[:-1], dense=dense)
        return call._with(_mask=mask)._operands_by_row()

    def forward(self, operands: Operands, return_lse: bool) -> Results:
        return passes.forward(operands, return_lse)

    def backward(self, operands: Operands, results: Results, upstream: Upstream) -> InputGradients:
        return passes.backward(operands, results, upstream)

    def kernel(self, call: AttentionCall) -> str:
        if not (reasons := _vendor_refusals(call)):
            return f"{_VENDOR_OPERATOR}, since the call is within its limits"
        kernels = f"our Triton-Ascend kernels for head dim {padded_dim(call.query.shape[3], call.value.shape[3])}"
        if (blocks := call._mask.blocks) is not None and not blocks.is_exact:
            kernels += f", with the layout as a Tq × Tk mask since its blocks are no multiples of {GRAIN}"
        if call._mask.is_union():
            kernels += ", with the union as a Tq × Tk mask"
        return f"{kernels} (not {_VENDOR_OPERATOR}: {'; '.join(reasons)})"


def _vendor_refusals(call: AttentionCall) -> list[str]:
    """The operator's own checks miss most of these."""
    mask, head_dim, needs_gradients = call._mask, call.query.shape[3], call.requires_grad
    group = call.query.shape[1] // call.key.shape[1]
    rows, columns = (GRAIN, GRAIN) if mask.blocks is None else (mask.blocks.rows, mask.blocks.columns)
    limits = {
        "it takes only float16 and bfloat16": call.query.dtype not in vendor.DTYPES,
        "it takes only head dims 64 and 128": head_dim not in vendor.FORWARD_DIMS,
        "its values must have the keys' head dim": call.value.shape[3] != head_dim,
        "its backward pass takes only head dim 128": needs_gradients and head_dim != vendor.BACKWARD_DIM,
        "its query heads per key head must be a power of 2, up to 64": group not in vendor.GROUPS,
        "its backward pass takes no grouped heads": needs_gradients and group > 1,
        "its key blocks must be multiples of 128": columns % vendor.KEY_BLOCK_MULTIPLE != 0,
        "its backward pass needs query blocks in multiples of 16": needs_gradients
        and rows % vendor.BACKWARD_QUERY_BLOCK_MULTIPLE != 0,
        "it takes no mask but BlockSparse": mask.min_diagonal is not None
        or mask.max_diagonal is not None
        or not mask._replace(blocks=None).is_band(),
        "it takes no bias": call.bias is not None,
        "it has no dropout": call.dropout_p > 0,
        "it takes no sinks": call.sinks is not None,
        "it is documented only for a positive scale": call.scale <= 0,
        "its LSE has no gradient": needs_gradients and call.return_lse,
        "it does not promise deterministic gradients": needs_gradients and torch.are_deterministic_algorithms_enabled(),
    }
    return [*_vendor_problems(), *(limit for limit, is_broken in limits.items() if is_broken)]


def _run_vendor(call: AttentionCall) -> tuple[Tensor, Tensor]:
    query, key, blocks = call.query, call.key, call._mask.blocks
    if blocks is not None:
        return vendor.vendor_attention(query, key, call.value, blocks.layout, blocks.rows, blocks.columns, call.scale)
    shape = (1, 1, ceil_div(query.shape[2], GRAIN), ceil_div(key.shape[2], GRAIN))
    layout = torch.ones(shape, dtype=torch.bool, device=query.device)
    return vendor.vendor_attention(query, key, call.value, layout, GRAIN, GRAIN, call.scale)

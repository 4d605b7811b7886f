"""`block_sparse` on an Ascend NPU: torch_npu's operator where its limits allow, and our Triton kernels elsewhere."""

import torch
from torch import Tensor

from .._torch_private import constant_when_compiled
from ..kernels.ascend import toolchain, vendor
from ..kernels.ascend.configurations import DIMS, DTYPES, MAX_LENGTH, MAX_ROWS, padded_dim
from ..kernels.ascend.operators import triton_attention
from ..kernels.block_lists import GRAIN, ceil_div
from ..masks._lowered import LoweredMask
from ._base import AttentionCall, Backend
from ._operator_calls import dense_mask_to_keep, transform_refusals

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


class Ascend(Backend):
    def unavailable(self, device: torch.device) -> list[str]:
        return list(_installation_problems(device.index))

    def refusals(self, call: AttentionCall) -> list[str]:
        reasons = transform_refusals(call)
        if not (vendor_refusals := _vendor_refusals(call)):
            return reasons
        reasons += _triton_refusals(call)
        if not _installation_problems(call.query.device.index) and (problems := _triton_problems()):
            reasons += [*problems, f"{_VENDOR_OPERATOR} cannot stand in: {'; '.join(vendor_refusals)}"]
        return reasons

    def run(self, call: AttentionCall) -> tuple[Tensor, Tensor | None]:
        out, lse = _run_triton(call) if _vendor_refusals(call) else _run_vendor(call)
        return out, lse if call.return_lse else None

    def kernel(self, call: AttentionCall) -> str:
        if not (reasons := _vendor_refusals(call)):
            return f"{_VENDOR_OPERATOR}, since the call is within its limits"
        kernels = f"our Triton-Ascend kernels for head dim {padded_dim(call.query.shape[3], call.value.shape[3])}"
        if (blocks := call._mask.blocks) is not None and not blocks.is_exact:
            kernels += f", with the layout as a Tq × Tk mask since its blocks are no multiples of {GRAIN}"
        return f"{kernels} (not {_VENDOR_OPERATOR}: {'; '.join(reasons)})"


def _triton_refusals(call: AttentionCall) -> list[str]:
    batch, heads, q_len, head_dim = call.query.shape
    _, _, k_len, value_dim = call.value.shape
    longest = max(q_len, k_len)
    reasons = []
    if call.query.dtype not in DTYPES:
        reasons.append(f"dtype: on an NPU it takes float16, bfloat16 and float32, got {call.query.dtype}; cast")
    if head_dim > DIMS[-1] or value_dim > DIMS[-1]:
        reasons.append(f"head dim: it takes up to {DIMS[-1]}, got {head_dim} and {value_dim}")
    if call.softcap is not None:
        reasons.append("softcap: the NPU kernels have none")
    if longest > MAX_LENGTH or batch * heads * (longest + GRAIN) > MAX_ROWS:
        reasons.append(
            f"size: lengths must be at most {MAX_LENGTH}, and batch × heads × (length + {GRAIN}) at most "
            f"{MAX_ROWS}; split the call"
        )
    return reasons


def _vendor_refusals(call: AttentionCall) -> list[str]:
    """The operator's own checks miss most of these."""
    mask, head_dim, needs_gradients = call._mask, call.query.shape[3], call.requires_grad
    group = call.query.shape[1] // call.key.shape[1]
    limits = {
        "it takes only float16 and bfloat16": call.query.dtype not in vendor.DTYPES,
        "it takes only head dims 64 and 128": head_dim not in vendor.FORWARD_DIMS,
        "its values must have the keys' head dim": call.value.shape[3] != head_dim,
        "its backward pass takes only head dim 128": needs_gradients and head_dim != vendor.BACKWARD_DIM,
        "its query heads per key head must be a power of 2, up to 64": group not in vendor.GROUPS,
        "its key blocks must be multiples of 128": mask.blocks is not None
        and mask.blocks.columns % vendor.KEY_BLOCK_MULTIPLE != 0,
        "it takes no mask but BlockSparse": mask.min_diagonal is not None
        or mask.max_diagonal is not None
        or not mask._replace(blocks=None).is_band(),
        "it takes no bias": call.bias is not None,
        "it has no dropout": call.dropout_p > 0,
        "it has no softcap": call.softcap is not None,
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


def _run_triton(call: AttentionCall) -> tuple[Tensor, Tensor]:
    mask, device = call._mask, call.query.device
    batch, _, q_len, _ = call.query.shape
    k_len = call.key.shape[2]
    if mask.blocks is not None and not mask.blocks.is_exact:
        dense = LoweredMask(blocks=mask.blocks, dense=mask.dense).to_dense(q_len, k_len, device)
    else:
        dense = dense_mask_to_keep(call)
    start, end = (bound.expand(batch, -1) for bound in mask.key_intervals(q_len, k_len, device))
    return triton_attention(
        *call.zero_padded(), call.bias, call.sinks, dense, start, end, mask.blocks, call.scale, call.dropout_p
    )

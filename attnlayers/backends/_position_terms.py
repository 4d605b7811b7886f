"""How a call with position terms reaches a backend: as it is, or with a dense bias: whole, or in blocks of rows."""

import torch
from torch import Tensor

from .._autocast import without_autocast
from .._torch_private import are_transforms_active, is_in_dual_level
from .._tracing import wants_standard_operators
from ..biases._lowered import LoweredBias
from ..masks import Mask
from ..masks._modes import is_capturing
from ..masks._offsets import visible_diagonals
from ._base import AttentionCall
from ._dense_terms import attend_whole, with_dense_bias
from ._plans import Outputs, Plan, plan_for
from ._redraw import may_redraw
from ._registry import check_backend_name, planner_named
from ._row_block_operators import attend_in_blocks
from ._row_blocks import RowBlocks
from ._spec import spec_of

# Self-attention up to these lengths keeps its dense bias for backward, and so computes nothing twice.
_CPU_LENGTH = 512
_DEVICE_LENGTH = 1024


def attend_after_rewrite(backend: str, call: AttentionCall, bias: LoweredBias, mask: Mask | Tensor | None) -> Outputs:
    with without_autocast(call.query.device):
        if _takes_blocks(call, bias):
            return attend_in_blocks(check_backend_name(backend), _blocks(call, bias, mask))
        return attend_whole(backend, call, bias)


def natively(backend: str, call: AttentionCall, bias: LoweredBias) -> tuple[str, Plan, AttentionCall] | None:
    """The backend whose kernels compute the term, its plan and its call; or None if the term must be rewritten."""
    if len(bias.terms) != 1 or wants_standard_operators() or call._is_empty:
        return None
    if (offset := bias.terms[0].offset) is not None and offset.shape[1] > 1:
        return None  # a diagonal would have several entries
    if check_backend_name(backend) == "auto":
        if not call.query.is_cuda and not _takes_blocks(call, bias):
            return None  # torch's SDPA is quicker
        backend = "cutlass" if call.query.is_cuda else "block_sparse"
    call = call._with(bias=bias.plane, _term=bias.terms[0])
    plan = plan_for(planner_named(backend), spec_of(call), call)
    return None if isinstance(plan, list) else (backend, plan, call)


def first_plain_call(call: AttentionCall, bias: LoweredBias, mask: Mask | Tensor | None) -> tuple[AttentionCall, str]:
    """For `explain`, the first call that a backend would get, and how it came about."""
    if not bias.terms:
        return call._with(bias=bias.plane), ""
    rewrite = ", after a rewrite with the position terms as a dense bias"
    if _takes_blocks(call, bias):
        blocks = _blocks(call, bias, mask)
        call, bias = blocks.block(*next(iter(blocks)))
        rewrite += f", {blocks.height()} queries at a time"
    with without_autocast(call.query.device):
        return with_dense_bias(call, bias)[0], rewrite


def _blocks(call: AttentionCall, bias: LoweredBias, mask: Mask | Tensor | None) -> RowBlocks:
    bias = LoweredBias(bias.plane, tuple(term.as_product(call.query.shape[2]) for term in bias.terms))
    return RowBlocks(call, bias, visible_diagonals(mask, call.query.shape[2], call.key.shape[2]))


def _takes_blocks(call: AttentionCall, bias: LoweredBias) -> bool:
    if wants_standard_operators():
        return False
    q_len, k_len = call.query.shape[2], call.key.shape[2]
    is_short = q_len * (q_len + k_len) <= 2 * (_CPU_LENGTH if call.query.is_cpu else _DEVICE_LENGTH) ** 2
    if torch.compiler.is_compiling():
        from torch.fx.experimental.symbolic_shapes import statically_known_true  # it loads sympy

        # Asking a dynamic length would tie the graph to the answer. A recomputed operator would draw a new seed.
        redraws = any(may_redraw(call._with(bias=tensor)) for tensor in bias.tensors())
        return not (statically_known_true(is_short) or redraws or call._is_empty)
    # No transform or forward-mode derivative passes through the operator, and a graph would keep one seed.
    if is_short or call._is_empty or are_transforms_active() or is_in_dual_level():
        return False
    return not (call.dropout_p and is_capturing(call.query))

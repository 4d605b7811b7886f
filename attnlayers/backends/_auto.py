"""How `auto` chooses among our backends."""

import torch

from .._checks import surely
from ..kernels.broadcasts import unexpanded
from ._base import AttentionCall
from ._block_sparse import BLOCK_SPARSE
from ._cutlass import CUTLASS, card_architecture, warn_if_not_installed
from ._naive import NAIVE
from ._plans import Plan, plan_for
from ._sdpa import Sdpa, holds_scores_on_cpu, mask_tensor_size, needs_mask_tensor
from ._spec import Spec, may_train_on_sdpa

# cuDNN plans for some 80 ms on every length that it has not seen, and `auto` cannot know that a length will return.
_SDPA = Sdpa(allow_cudnn=False)
_CUDNN = Sdpa(allow_cudnn=True)
_NEWEST_NATIVE = 90  # on later cards, our kernels use none of the card's own instructions


def choose_automatically(spec: Spec, call: AttentionCall) -> tuple[str, Plan]:
    """The backend's name, and its plan."""
    if call.query.is_cuda:
        if isinstance(plan := plan_for(CUTLASS, spec, call), list):
            warn_if_not_installed(spec.device.index)
        elif _card_favours_cudnn(spec, call) and not isinstance(theirs := plan_for(_CUDNN, spec, call), list):
            return "sdpa", theirs
        elif not _host_favours_sdpa(spec, call):
            return "cutlass", plan
    elif _skipping_pays_on_cpu(spec, call) if call.query.is_cpu else call._mask.blocks is not None:
        plan = plan_for(BLOCK_SPARSE, spec, call)
        if not isinstance(plan, list):
            return "block_sparse", plan
    if not isinstance(plan := plan_for(_SDPA, spec, call), list):
        return "sdpa", plan
    plan = plan_for(NAIVE, spec, call)
    assert not isinstance(plan, list), plan
    return "naive", plan


def _card_favours_cudnn(spec: Spec, call: AttentionCall) -> bool:
    """Whether cuDNN has native kernels for this call and we have none. A decoding step would have it plan anew."""
    if card_architecture(spec.device.index) <= _NEWEST_NATIVE or spec.dtype.itemsize != 2 or spec.features:
        return False
    is_long = surely(call.query.shape[2] >= 128) and spec.head_dim == spec.value_dim <= 128
    return is_long and not call.requires_grad and not needs_mask_tensor(call)


def _host_favours_sdpa(spec: Spec, call: AttentionCall) -> bool:
    """Whether the host limits this training call, so that it counts that SDPA's backward pass runs no Python."""
    if torch.compiler.is_compiling() or not call.requires_grad or not may_train_on_sdpa(call.query):
        return False
    if call.query.numel() * call.key.shape[2] > 2**30 or call.dropout_p or needs_mask_tensor(call):
        return False
    return not isinstance(plan_for(_SDPA, spec, call), list)


def _skipping_pays_on_cpu(spec: Spec, call: AttentionCall) -> bool:
    """Whether `block_sparse` is the faster one, or the others would build a large Tq × Tk tensor."""
    mask, (batch, heads, q_len, _), k_len = call._mask, call.query.shape, call.key.shape[2]
    planes = [plane for plane in (call.bias, mask.dense) if plane is not None]
    if holds_scores_on_cpu(call) or isinstance(plan_for(_SDPA, spec, call), list):
        built = batch * heads * q_len * k_len
        is_faster = not planes and surely(built >= 2**22)
    else:
        built = mask_tensor_size(call)
        is_faster = surely(built >= 2**20) and surely(q_len * k_len >= 2**20) and _is_quick_to_skip(call)
    if is_faster and surely(q_len >= 128):
        return True
    if not surely(built >= 2**24):
        return False
    # A tensor no larger than one of the caller's is worth its speed for longer.
    given = (call.query, call.key, *planes)
    return surely(built >= 2**26) or all(surely(built > unexpanded(tensor).numel()) for tensor in given)


def _is_quick_to_skip(call: AttentionCall) -> bool:
    """Whether the mask differs between queries, and none of it must be looked up score by score."""
    mask = call._mask
    if any(plane is not None and plane.shape[2] > 1 for plane in (call.bias, mask.dense)):
        return False
    if mask.blocks is not None:
        return min(mask.blocks.rows, mask.blocks.columns) >= 32
    has_diagonal = mask.min_diagonal is not None or mask.max_diagonal is not None
    return has_diagonal or not (mask.rows.is_open() and mask.queries.is_open())

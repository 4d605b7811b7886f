"""Backends by name, and the choice among them."""

import torch

from .._checks import describe, surely
from ..kernels.broadcasts import unexpanded
from ._base import AttentionCall, Backend, UnsupportedError
from ._block_sparse import BlockSparseBackend
from ._cutlass import Cutlass
from ._naive import Naive
from ._sdpa import Sdpa, holds_scores_on_cpu, mask_tensor_size, needs_mask_tensor

BACKENDS: dict[str, Backend] = {
    "naive": Naive(),
    "sdpa": Sdpa(allow_cudnn=True),
    "cutlass": Cutlass(),
    "cutlass_mma": Cutlass(portable=True),
    "block_sparse": BlockSparseBackend(),
}

# cuDNN plans for some 80 ms on every length that it has not seen, and `auto` cannot know that a length will return.
_SDPA_FOR_ANY_LENGTH = Sdpa(allow_cudnn=False)


def register_backend(name: str, backend: Backend) -> None:
    """Makes `backend=name` work everywhere. `auto` chooses among the built-in backends only."""
    if not isinstance(name, str) or not name:
        raise TypeError(f"name must be a non-empty str, got {describe(name)}")
    if not isinstance(backend, Backend):
        raise TypeError(f"backend must be an instance of a Backend subclass, got {describe(backend)}")
    if name == "auto" or name in BACKENDS:
        raise ValueError(f"the backend name {name!r} is taken")
    BACKENDS[name] = backend


def available_backends(device: torch.device | str | None = None) -> list[str]:
    """The backends that run on `device` (default: torch's default device). Each may still refuse a given call."""
    device = torch.get_default_device() if device is None else torch.device(device)
    return [name for name, backend in BACKENDS.items() if not backend.unavailable(device)]


def check_backend_name(name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"backend must be a str, got {describe(name)}")
    if name != "auto" and name not in BACKENDS:
        raise ValueError(f"backend must be one of {['auto', *BACKENDS]}, got {name!r}")
    return name


def reasons_against(backend: Backend, call: AttentionCall) -> list[str]:
    return [*backend.unavailable(call.query.device), *backend.refusals(call)]


def _skipping_pays_on_cpu(call: AttentionCall) -> bool:
    """Whether `block_sparse` is the faster one, or the others would build a large Tq × Tk tensor."""
    mask, (batch, heads, q_len, _), k_len = call._mask, call.query.shape, call.key.shape[2]
    planes = [plane for plane in (call.bias, mask.dense) if plane is not None]
    if holds_scores_on_cpu(call) or _SDPA_FOR_ANY_LENGTH.refusals(call):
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


def is_brief_training(call: AttentionCall) -> bool:
    """Whether even SDPA's kernels would finish before the host has launched a layer's eager training step."""
    if torch.compiler.is_compiling() or call.query.dtype != torch.float32 or not call.requires_grad:
        return False
    return call.query.numel() * call.key.shape[2] <= 2**30


def _host_favours_sdpa(call: AttentionCall) -> bool:
    """Its backward pass runs no Python. That counts unless it needs a mask built, or a graph leaves the host out."""
    if not is_brief_training(call) or needs_mask_tensor(call) or call.dropout_p or _SDPA_FOR_ANY_LENGTH.refusals(call):
        return False
    return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def choose_automatically(call: AttentionCall) -> tuple[str, Backend]:
    if call.query.is_cuda and not _host_favours_sdpa(call) and not reasons_against(BACKENDS["cutlass"], call):
        return "cutlass", BACKENDS["cutlass"]
    if call.query.is_cpu and _skipping_pays_on_cpu(call) and not reasons_against(BACKENDS["block_sparse"], call):
        return "block_sparse", BACKENDS["block_sparse"]
    if not _SDPA_FOR_ANY_LENGTH.refusals(call):
        return "sdpa", _SDPA_FOR_ANY_LENGTH
    return "naive", BACKENDS["naive"]


def choose(name: str, call: AttentionCall) -> Backend:
    if check_backend_name(name) == "auto":
        return choose_automatically(call)[1]
    if reasons := reasons_against(BACKENDS[name], call):
        able = [other for other, backend in BACKENDS.items() if not reasons_against(backend, call)]
        listed = "".join(f"\n  - {reason}" for reason in reasons)
        raise UnsupportedError(f"backend {name!r} cannot run this call:{listed}\nUse backend='auto', or one of {able}.")
    return BACKENDS[name]

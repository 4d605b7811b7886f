"""Runs an eager inference call that is like an earlier one straight on the CUDA kernels.

Checking a call, choosing its backend and passing torch's dispatcher take longer than a decoding step's kernels.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..kernels.cuda import operators
from ..kernels.cuda.arguments import Arguments
from ..kernels.cuda.relaunch import Memo
from ..masks._base import Mask, as_mask
from ..masks._lowered import Extent, LoweredMask
from ._base import AttentionCall, Backend
from ._cutlass import Cutlass, structure_arguments

if TYPE_CHECKING:
    from ..kernels.cuda.forward import Pass

_NO_MASK = LoweredMask()
_NO_BAND = None, None
_NO_STATISTICS = None, None, None
_NO_OTHER_TENSORS = (None,) * (len(Arguments._fields) - 3) + _NO_STATISTICS


def _is_watched() -> bool:
    """Whether anything expects to see our operator go through the dispatcher."""
    return (
        torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch._C._autograd._profiler_enabled()
        or forward_ad._current_level >= 0
    )


def signature(
    query: Any, key: Any, value: Any, scale: Any, dropout_p: Any, softcap: Any, backend: Any
) -> tuple[Any, ...] | None:
    """All that the checks and the choice of a backend read of these unchecked arguments; None if it is not all."""
    if not (type(query) is type(key) is type(value) is Tensor and query.is_cuda and type(backend) is str):
        return None
    if type(dropout_p) not in (float, int) or dropout_p != 0:
        return None
    if not ((scale is None or type(scale) is float) and (softcap is None or type(softcap) is float)):
        return None
    if (torch.is_grad_enabled() and (query.requires_grad or key.requires_grad or value.requires_grad)) or _is_watched():
        return None
    if query.is_neg() or key.is_neg() or value.is_neg():  # the dispatcher would apply the sign
        return None
    try:
        return (
            (query.shape, query.stride(), query.dtype, query.device),
            (key.shape, key.stride(), key.dtype, key.device),
            (value.shape, value.stride(), value.dtype, value.device),
            (query.data_ptr() | key.data_ptr() | value.data_ptr()) % 16,
            torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
            (scale, softcap, backend),
        )
    except RuntimeError:  # a nested or sparse tensor, which the checks will name
        return None


class Repeat:
    """A call that passed the checks, for other tensors of the same signature and any mask. It keeps no tensor alive."""

    def __init__(self, backend: Cutlass, call: AttentionCall) -> None:
        batch, heads, q_len, _ = call.query.shape
        self.extent = Extent(batch, heads, q_len, call.key.shape[2], call.query.device)
        self.scalars = call.scale, call.softcap, 0.0, backend.portable
        self.by_band: Memo[Pass | None] = Memo(8)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, mask: Mask | Tensor | None) -> Tensor:
        lowered = _NO_MASK if mask is None else as_mask(mask)._lower(self.extent)
        band = _NO_BAND if mask is None else lowered[:2] if lowered.is_band() else None
        if (known := self.by_band.get(band)) is not None:
            return known.repeat((query, key, value, *_NO_OTHER_TENSORS))

        from ..kernels.cuda import forward  # it needs the `cuda` extra

        structure = structure_arguments(lowered, self.extent.q_len, self.extent.k_len)
        call = Arguments(query, key, value, None, None, lowered.dense, *self.scalars, *structure)
        if any(type(field) is not Tensor for field in call if isinstance(field, Tensor)):
            return operators.infer(*call, False)[0]  # a subclass may have no memory of its own
        out = forward.run_forward(call, *_NO_STATISTICS)
        if band is not None:
            self.by_band.keep(band, forward.known_passes.get(forward.situation_of((*call, *_NO_STATISTICS))))
        return out


known: Memo[Repeat] = Memo(1024)


def remember(signature: tuple[Any, ...], backend: Backend, call: AttentionCall, given: tuple[Tensor, ...]) -> None:
    """Unless the kernels got a copy of the `given` query, key or value."""
    is_cast = any(ours is not theirs for ours, theirs in zip((call.query, call.key, call.value), given, strict=True))
    if isinstance(backend, Cutlass) and call.scale > 0 and not is_cast:
        known.keep(signature, Repeat(backend, call))

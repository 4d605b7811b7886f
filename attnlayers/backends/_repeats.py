"""Takes an eager call that is like an earlier one straight to the CUDA kernels.

Checking a call and choosing its backend take longer than a decoding step's kernels run.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._torch_private import may_skip_dispatcher
from ..kernels.cuda import operators
from ..kernels.cuda.arguments import Arguments
from ..kernels.memo import Memo
from ..masks._base import Mask, as_mask
from ..masks._lowered import NO_MASK, Extent
from ._base import AttentionCall, Backend
from ._cutlass import Cutlass, structure_arguments
from ._registry import is_brief_training

if TYPE_CHECKING:
    from ..kernels.cuda.relaunch import Pass

_NO_OTHER_TENSORS = (None,) * len(Arguments._fields)  # for its other fields, the LSE, the normalisers and the seed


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
    if not may_skip_dispatcher((query, key, value)):
        return None
    try:
        return (
            (query.shape, query.stride(), query.dtype, query.device),
            (key.shape, key.stride(), key.dtype, key.device),
            (value.shape, value.stride(), value.dtype, value.device),
            (query.data_ptr() | key.data_ptr() | value.data_ptr()) % 16,
            torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
            torch.is_grad_enabled() and (query.requires_grad or key.requires_grad or value.requires_grad),
            (scale, softcap, backend),
        )
    except RuntimeError:  # a nested tensor, which the checks will name
        return None


class Repeat:
    """A call that passed the checks, for other tensors of the same signature and any mask. It keeps no tensor alive."""

    def __init__(self, backend: Cutlass, call: AttentionCall, is_automatic: bool) -> None:
        batch, heads, q_len, _ = call.query.shape
        self.extent = Extent(batch, heads, q_len, call.key.shape[2], call.query.device)
        self.scalars, self.trains = (call.scale, call.softcap, 0.0, backend.portable), call.requires_grad
        self.leaves_bands = is_automatic and is_brief_training(call)  # to `auto`, whose choice then depends on the mask
        self.by_band: Memo[Pass | None] = Memo(8)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, mask: Mask | Tensor | None) -> Tensor | None:
        """The output; None if the call has to go the long way."""
        lowered = NO_MASK if mask is None else as_mask(mask)._lower(self.extent)
        band = lowered[:2] if mask is None or lowered.is_band() else None
        if (known := self.by_band.get(band)) is not None:
            return known.repeat((query, key, value, *_NO_OTHER_TENSORS))[0]
        if band is not None and self.leaves_bands:
            return None

        structure = structure_arguments(lowered, self.extent.q_len, self.extent.k_len)
        call = Arguments(query, key, value, None, None, lowered.dense, *self.scalars, *structure)
        out, _ = operators.attend(call, trains=self.trains, return_lse=False)
        if band is not None and not self.trains and band not in self.by_band:
            from ..kernels.cuda.forward import known_pass  # it needs the `cuda` extra

            self.by_band.keep(band, known_pass(call))
        return out


known: Memo[Repeat] = Memo(1024)


def remember(
    signature: tuple[Any, ...], given: tuple[Tensor, ...], name: str, chosen: Backend, call: AttentionCall
) -> None:
    """Unless the kernels got a copy of the `given` query, key or value."""
    is_cast = any(ours is not theirs for ours, theirs in zip((call.query, call.key, call.value), given, strict=True))
    if isinstance(chosen, Cutlass) and call.scale > 0 and not is_cast:
        known.keep(signature, Repeat(chosen, call, name == "auto"))

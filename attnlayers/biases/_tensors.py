"""A bias that comes as a tensor."""

from typing import Any

import torch
from torch import Tensor

from .._checks import FLOATS, as_score_plane, check_fits_scores, describe
from ..masks import Mask
from ..masks._lowered import Extent


def check_is_float(bias: Any) -> None:
    if isinstance(bias, Mask) or (isinstance(bias, Tensor) and bias.dtype == torch.bool):
        raise TypeError(f"bias must be a float tensor, got {describe(bias)}: pass what is visible as mask=")
    if not isinstance(bias, Tensor) or not bias.is_floating_point():
        raise TypeError(f"bias must be a float tensor, got {describe(bias)}")


def checked_bias(bias: Any, extent: Extent) -> Tensor:
    check_is_float(bias)
    plane = as_score_plane("bias", bias)
    batch = plane.shape[0] if extent.batch is None else extent.batch
    heads = plane.shape[1] if extent.heads is None else extent.heads
    check_fits_scores("bias", bias, (batch, heads, extent.q_len, extent.k_len), extent.device)
    if plane.dtype in FLOATS:
        return plane
    widened = plane.float()  # torch has no arithmetic on 8-bit floats
    return widened.masked_fill(widened == torch.finfo(plane.dtype).min, -torch.inf)


def widened_bias(bias: Tensor, dtype: torch.dtype) -> Tensor:
    """In at least this dtype, and with -inf for `finfo.min`, which would hide no key after a cast or a sum."""
    return bias.masked_fill(bias <= torch.finfo(bias.dtype).min, -torch.inf).to(torch.promote_types(bias.dtype, dtype))


def summed_biases(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """A key that either bias hides stays hidden, although `finfo.min` plus a score may be more than `finfo.min`."""
    if first is None or second is None:
        return second if first is None else first
    hidden = (first <= torch.finfo(first.dtype).min) | (second <= torch.finfo(second.dtype).min)
    return (first + second).masked_fill(hidden, -torch.inf)

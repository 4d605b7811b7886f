"""A bias that comes as a tensor."""

from typing import Any

import torch
from torch import Tensor

from .._checks import FLOATS, as_score_plane, check_fits_scores, describe
from ..masks import Mask


def checked_bias(bias: Any, shape: tuple[int, ...], device: torch.device) -> Tensor:
    if isinstance(bias, Mask) or (isinstance(bias, Tensor) and bias.dtype == torch.bool):
        raise TypeError(f"bias must be a float tensor, got {describe(bias)}: pass what is visible as mask=")
    if not isinstance(bias, Tensor) or not bias.is_floating_point():
        raise TypeError(f"bias must be a float tensor, got {describe(bias)}")
    plane = as_score_plane("bias", bias)
    check_fits_scores("bias", bias, shape, device)
    if plane.dtype in FLOATS:
        return plane
    widened = plane.float()  # torch has no arithmetic on 8-bit floats
    return widened.masked_fill(widened == torch.finfo(plane.dtype).min, -torch.inf)


def summed_biases(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """A key that either bias hides stays hidden, although `finfo.min` plus a score may be more than `finfo.min`."""
    if first is None or second is None:
        return second if first is None else first
    hidden = (first <= torch.finfo(first.dtype).min) | (second <= torch.finfo(second.dtype).min)
    return (first + second).masked_fill(hidden, -torch.inf)

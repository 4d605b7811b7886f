"""The level of each row of a bias. Softmax ignores it, but added to the scores a large one would round them away."""

import torch
from torch import Tensor


def row_levels(bias: Tensor, visible: Tensor | None, sinks: Tensor | None = None) -> Tensor:
    """(..., 1), without a gradient: the largest of a row's visible entries and its sink, or 0 if that is not finite."""
    bias = bias.detach() if visible is None else torch.where(visible, bias.detach(), -torch.inf)
    level = bias.amax(-1, keepdim=True)
    if sinks is not None:
        level = torch.maximum(level, sinks.detach().to(level.dtype))
    return torch.where(level.abs() < torch.inf, level, 0)

"""For a backward pass that runs attention again piece by piece, and adds up the pieces' gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def sum_for(tensor: Tensor) -> Tensor:
    """Zeros in at least float32."""
    return tensor.new_zeros(tensor.shape, dtype=torch.promote_types(tensor.dtype, torch.float32))


def as_leaves(parts: Sequence[Tensor | None], sums: Sequence[Tensor | None]) -> list[Any]:
    """Each part needs a gradient if it has a sum."""
    pairs = zip(parts, sums, strict=True)
    return [part if part is None else part.detach().requires_grad_(total is not None) for part, total in pairs]


def add_gradients(
    outputs: Sequence[Tensor], upstream: Sequence[Tensor], leaves: Sequence[Any], sums: Sequence[Tensor | None]
) -> None:
    pairs = [(leaf, total) for leaf, total in zip(leaves, sums, strict=True) if total is not None]
    gradients = torch.autograd.grad(outputs, [leaf for leaf, _ in pairs], upstream)
    for (_, total), gradient in zip(pairs, gradients, strict=True):
        total += gradient

"""The norm and the residual connection around each branch of a block."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor, nn

from ._arguments import epsilon
from ._fused import norm_of_sum


class _Block(Protocol):
    norm_first: bool
    dropout: nn.Dropout


def make_norm(
    kind: str, width: int, eps: float, bias: bool, device: torch.device | str | None, dtype: torch.dtype | None
) -> nn.Module:
    eps = epsilon("layer_norm_eps", eps)
    if kind == "layer":
        return nn.LayerNorm(width, eps, bias=bias, device=device, dtype=dtype)
    if kind == "rms":
        return nn.RMSNorm(width, eps, device=device, dtype=dtype)
    raise ValueError(f"norm must be 'layer' or 'rms', got {kind!r}")


def residual(block: _Block, x: Tensor, branch: Callable[[Tensor], Tensor], norm: nn.Module, mask: object) -> Tensor:
    if block.norm_first:
        return x + block.dropout(branch(norm(x)))
    return norm_of_sum(norm, x, block.dropout(branch(x)), mask)

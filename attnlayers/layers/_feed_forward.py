"""The position-wise half of a transformer block."""

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from .._checks import describe, flag, integer
from ._fused import activated

Activation = str | Callable[[Tensor], Tensor]

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "gelu_tanh": partial(nn.GELU, approximate="tanh"),
    "silu": nn.SiLU,
}


def _activation(
    activation: Activation, device: torch.device | str | None, dtype: torch.dtype | None
) -> Callable[[Tensor], Tensor]:
    if isinstance(activation, str):
        if activation not in _ACTIVATIONS:
            raise ValueError(f"activation must be one of {list(_ACTIVATIONS)} or a callable, got {activation!r}")
        return _ACTIVATIONS[activation]()
    if isinstance(activation, type):
        raise TypeError(f"activation must be an instance, not a class: write {activation.__name__}()")
    if not callable(activation):
        raise TypeError(f"activation must be one of {list(_ACTIVATIONS)} or a callable, got {describe(activation)}")
    if isinstance(activation, nn.Module):  # copied, so that blocks share no parameters
        return copy.deepcopy(activation).to(device=device, dtype=dtype)
    return activation


class FeedForward(nn.Module):
    def __init__(
        self,
        embed_dim: int,
        ffn_dim: int,
        *,
        dropout: float,
        activation: Activation,
        gated: bool = False,
        bias: bool,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        ffn_dim = integer("ffn_dim", ffn_dim, 1)
        self.gate_proj = nn.Linear(embed_dim, ffn_dim, bias, device, dtype) if flag("gated", gated) else None
        self.up_proj = nn.Linear(embed_dim, ffn_dim, bias, device, dtype)
        self.activation = _activation(activation, device, dtype)
        self.dropout = nn.Dropout(dropout)
        self.down_proj = nn.Linear(ffn_dim, embed_dim, bias, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        if self.gate_proj is None:
            return self.down_proj(self.dropout(activated(self.up_proj, self.activation, x)))
        hidden = self.up_proj(x)
        hidden = self.activation(self.gate_proj(x)) * hidden
        return self.down_proj(self.dropout(hidden))

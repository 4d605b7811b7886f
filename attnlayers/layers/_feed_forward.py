"""The position-wise half of a transformer block."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._autocast import is_autocast_on
from .._checks import describe, flag, integer
from .._torch_private import has_call_hooks, has_global_hooks, is_watched, relu_of_product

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


def activated(linear: nn.Module, activation: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`activation(linear(x))`. In inference on a GPU, a ReLU comes with the product and spares a pass over memory."""
    if torch.is_grad_enabled() or not x.is_cuda or is_watched() or is_autocast_on("cuda") or has_global_hooks():
        return activation(linear(x))
    is_relu = activation is F.relu or _is_plain(activation, nn.ReLU)
    if not (is_relu and _is_plain(linear, nn.Linear) and type(x) is Tensor and x.dim() == 3):
        return activation(linear(x))
    if type(weight := linear.weight) is not nn.Parameter or type(bias := linear.bias) is not nn.Parameter:
        return activation(linear(x))
    return relu_of_product(bias, x.flatten(0, 1), weight.T).unflatten(0, x.shape[:2])


def _is_plain(module: Any, cls: type[nn.Module]) -> bool:
    return type(module) is cls and not has_call_hooks(module) and "forward" not in vars(module)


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

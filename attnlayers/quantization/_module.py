"""What every module with int8 weights shares: its options, its checks, and keeping those weights as they are."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .._checks import describe, real
from ._peft import watch_for_adapters
from ._weights import FLOAT_DTYPES

Outliers = Literal["token", "column"]


def checked_threshold(value: Any) -> float | None:
    if value is None:
        return None
    if (threshold := real("threshold", value)) <= 0:
        raise ValueError(f"threshold must be above 0, got {value}; to switch outlier handling off, pass None")
    return threshold


def checked_outliers(value: Any) -> Outliers:
    if value not in ("token", "column"):
        raise ValueError(f"outliers must be 'token' or 'column', got {describe(value)}")
    return value


class Int8Module(nn.Module):
    _FROZEN: tuple[str, ...]  # the names that its weights and scales may have
    _threshold: float | None
    _outliers: Outliers
    _translate_checkpoint: Callable[..., None]  # a load hook that writes its entries in its own format, or raises

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        watch_for_adapters()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`.half()`, `.to(dtype)` and `.type(dtype)` may move the weights and their scales, but not cast them."""

        def keeping_dtype(tensor: Tensor) -> Tensor:
            applied = fn(tensor)
            if applied.dtype != tensor.dtype and any(tensor is getattr(self, name, None) for name in self._FROZEN):
                return tensor.to(applied.device)
            return applied

        return super()._apply(keeping_dtype, recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:  # type: ignore[override]
        # As the last hook, the translation sees what the user's hooks made, and comes before any copy.
        with self.register_load_state_dict_pre_hook(type(self)._translate_checkpoint):
            try:
                super()._load_from_state_dict(state_dict, prefix, *arguments)
            except ValueError as error:
                error_messages = arguments[-1]
                error_messages.append(f"{prefix[:-1] or 'the layer'} was left as it was: {error}")


def checked_input(x: Any, weight: Tensor, scale: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Checks all that a kernel takes on trust, and gives `x` and `scale` in the dtypes that it takes."""
    if scale.dtype is torch.float64:  # in compare_backends' widened copy
        scale = scale.float()
    if not isinstance(x, Tensor) or x.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"x must be a float tensor, got {describe(x)}; "
            "if the model casts it to this layer's weight.dtype, name the layer in quantize_int8's skip"
        )
    if x.is_nested or x.layout is not torch.strided:
        raise TypeError("x must be a plain strided tensor, got a nested or sparse one")
    if weight.dtype is not torch.int8 or scale.dtype is not torch.float32:
        raise TypeError(
            f"weight must stay int8 and weight_scale float32, got {weight.dtype} and {scale.dtype}; "
            "to set float weights, use load_state_dict"
        )
    rows, in_features = tuple(weight.shape[:-1]), weight.shape[-1]
    if x.dim() == 0 or x.shape[-1] != in_features:
        raise ValueError(f"x must be (..., {in_features}), got shape {tuple(x.shape)}")
    device = weight.device
    if x.device != device:
        raise ValueError(f"x must be on the weight's device, {device}, got {x.device}")
    for name, vector in (("weight_scale", scale), ("bias", bias)):
        if vector is not None and (vector.shape != rows or vector.device != device):
            raise ValueError(f"{name} must be {rows} on {device}, got {describe(vector)} on {vector.device}")
    if x.dtype is torch.float64:
        return x.float(), scale
    is_cast = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return x.to(torch.get_autocast_dtype(device.type)) if is_cast else x, scale

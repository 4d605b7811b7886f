"""LLM.int8() as a module."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .._checks import describe, flag, integer, real
from .._torch_private import weight_scale_and_bias
from ..kernels.int8.operators import int8_linear
from ..kernels.int8.portable import check_in_features
from ._loading import translate_checkpoint
from ._peft import watch_for_adapters
from ._weights import FLOAT_DTYPES, check_bias, float_weight, is_conv1d, is_linear, quantized, why_not_plain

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


class Int8Linear(nn.Linear):
    """A linear layer with frozen int8 weights, which multiplies its input in int8 and the outliers in floating point.

    It stores the int8 `weight`, the float32 `weight_scale` of each row, and `bias`. The output has the input's dtype.

    Args:
        threshold: an input element of greater magnitude is an outlier; None switches outlier handling off.
        outliers: "token" takes out only those elements, so that tokens do not affect each other. "column", the
            paper's rule, takes out their columns in every token of the call.
        dtype: the bias's.
    """

    weight: nn.Parameter
    weight_scale: Tensor
    bias: nn.Parameter | None  # type: ignore[assignment]
    _replaces_conv1d = False  # whose float checkpoints hold the transpose, which a square shape would not show

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        threshold: float | None = 6.0,
        outliers: Outliers = "token",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        nn.Module.__init__(self)  # nn.Linear's would allocate a float weight
        watch_for_adapters()
        self.in_features = integer("in_features", in_features, 1)
        self.out_features = integer("out_features", out_features, 1)
        check_in_features(self.in_features)
        if dtype is not None and dtype not in FLOAT_DTYPES:
            raise TypeError(f"dtype is the bias's, and must be one of {FLOAT_DTYPES}, got {dtype}")
        self.threshold = threshold
        self.outliers = outliers

        # A parameter, because DistributedDataParallel would broadcast a buffer before every forward.
        weight = torch.empty(self.out_features, self.in_features, dtype=torch.int8, device=device)
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.register_buffer("weight_scale", torch.empty(self.out_features, dtype=torch.float32, device=device))
        self.register_parameter("bias", None)
        if flag("bias", bias):
            self.bias = nn.Parameter(torch.empty(self.out_features, dtype=dtype, device=device))
        self.reset_parameters()

    @classmethod
    def from_float(
        cls, linear: nn.Module, *, threshold: float | None = 6.0, outliers: Outliers = "token"
    ) -> "Int8Linear":
        """A quantised copy of an `nn.Linear`, or of transformers' `Conv1D`, on the same device."""
        if not is_linear(linear):
            raise TypeError(f"linear must be a torch.nn.Linear or transformers' Conv1D, got {describe(linear)}")
        if reason := why_not_plain(linear):
            raise ValueError(
                f"this {type(linear).__name__} cannot be quantised, since {reason}; "
                "if only its weight and bias matter, load them into a new Int8Linear"
            )
        weight, bias = float_weight(linear), linear.bias
        layer = cls(weight.shape[1], weight.shape[0], False, threshold=threshold, outliers=outliers, device="meta")
        values, layer.weight_scale = quantized(weight)
        layer.weight = nn.Parameter(values, requires_grad=False)
        if isinstance(bias, Tensor):
            check_bias(bias, bias.dtype)
            layer.bias = nn.Parameter(bias.detach().clone(), bias.requires_grad)
        layer._replaces_conv1d = is_conv1d(linear)
        return layer.train(linear.training)

    @property
    def threshold(self) -> float | None:
        """The magnitude above which an input element is an outlier, or None. It can be assigned to."""
        return self._threshold

    @threshold.setter
    def threshold(self, value: float | None) -> None:
        self._threshold = checked_threshold(value)

    @property
    def outliers(self) -> Outliers:
        """The rule, "token" or "column". It can be assigned to."""
        return self._outliers

    @outliers.setter
    def outliers(self, value: Outliers) -> None:
        self._outliers = checked_outliers(value)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws weights and bias from `nn.Linear`'s distribution."""
        bound = self.in_features**-0.5
        self.weight.random_(-127, 128)
        self.weight_scale.fill_(bound / 127)
        if self.bias is not None:
            self.bias.uniform_(-bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        """(..., in_features) to (..., out_features)."""
        weight, scale, bias = weight_scale_and_bias(self)
        if scale.dtype is torch.float64:  # in compare_backends' widened copy
            scale = scale.float()
        device_type = _check_operands(x, weight, scale, bias)
        is_double = x.dtype is torch.float64
        if is_double:
            x = x.float()
        elif device_type != "meta" and torch.is_autocast_enabled(device_type):
            x = x.to(torch.get_autocast_dtype(device_type))

        threshold, by_column = self._threshold, self._outliers == "column"
        if (dims := x.dim()) == 2:
            out = int8_linear(x, weight, scale, bias, threshold, by_column)
        else:
            out = int8_linear(x.flatten(0, -2) if dims > 2 else x[None], weight, scale, bias, threshold, by_column)
            out = out.view(*x.shape[:-1], weight.shape[0])
        return out.double() if is_double else out

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        watch_for_adapters()

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}, "
            f"threshold={self.threshold}, outliers={self.outliers!r}"
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Int8Linear":
        """`.half()`, `.to(dtype)` and `.type(dtype)` may move the weight and its scales, but not cast them."""

        def keeping_dtype(tensor: Tensor) -> Tensor:
            applied = fn(tensor)
            if applied.dtype != tensor.dtype and (tensor is self.weight or tensor is self.weight_scale):
                return tensor.to(applied.device)
            return applied

        return super()._apply(keeping_dtype, recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:  # type: ignore[override]
        # As the last hook, the translation sees what the user's hooks made, and comes before any copy.
        with self.register_load_state_dict_pre_hook(translate_checkpoint):
            try:
                super()._load_from_state_dict(state_dict, prefix, *arguments)
            except ValueError as error:
                error_messages = arguments[-1]
                error_messages.append(f"{prefix[:-1] or 'the layer'} was left as it was: {error}")


def _check_operands(x: Any, weight: Tensor, scale: Tensor, bias: Tensor | None) -> str:
    """Checks all that a kernel takes on trust, and gives the type of the device."""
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
    out_features, in_features = weight.shape
    if x.dim() == 0 or x.shape[-1] != in_features:
        raise ValueError(f"x must be (..., {in_features}), got shape {tuple(x.shape)}")
    device = weight.device
    if x.device != device:
        raise ValueError(f"x must be on the weight's device, {device}, got {x.device}")
    for name, vector in (("weight_scale", scale), ("bias", bias)):
        if vector is not None and (vector.shape != (out_features,) or vector.device != device):
            raise ValueError(f"{name} must be ({out_features},) on {device}, got {describe(vector)} on {vector.device}")
    return device.type

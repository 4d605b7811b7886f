"""LLM.int8() as a module."""

import torch
from torch import Tensor, nn

from .._checks import describe, flag, integer
from .._torch_private import weight_scale_and_bias
from ..backends._plans import CACHE
from ..kernels.int8.operators import int8_linear
from ..kernels.int8.portable import check_in_features
from ._loading import translate_checkpoint
from ._module import Int8Module, Outliers, checked_input, checked_outliers, checked_threshold
from ._peft import watch_for_adapters
from ._shortcut import remember, signature_of
from ._weights import FLOAT_DTYPES, check_bias, float_weight, is_conv1d, is_linear, quantized, why_not_plain


class Int8Linear(Int8Module, nn.Linear):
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
    _FROZEN = "weight", "weight_scale"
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
        tensors, threshold = (x, *weight_scale_and_bias(self)), self._threshold
        signature = signature_of(tensors, threshold, self._outliers)
        if signature is not None and (run := CACHE.get(signature)) is not None:
            return run(tensors)

        (_, weight, _, bias), by_column = tensors, self._outliers == "column"
        cast, scale = checked_input(*tensors)
        if (dims := x.dim()) == 2:
            out = int8_linear(cast, weight, scale, bias, threshold, by_column)
        else:
            out = int8_linear(
                cast.flatten(0, -2) if dims > 2 else cast[None], weight, scale, bias, threshold, by_column
            )
            out = out.view(*x.shape[:-1], weight.shape[0])
        if signature is not None and not by_column:
            remember(signature, tensors, threshold, out)
        return out.double() if x.dtype is torch.float64 else out

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}, "
            f"threshold={self.threshold}, outliers={self.outliers!r}"
        )

    _translate_checkpoint = translate_checkpoint

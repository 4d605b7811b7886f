"""The int8 product as torch operators, so that autograd, torch.compile and torch.export can use it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..._torch_private import is_in_dual_level
from ..cuda.int8 import launch
from ..cuda.jit.toolchain import check_compiles_for
from . import portable

_SIGNATURE = "(Tensor x, Tensor weight, Tensor weight_scale, Tensor? bias, float? threshold, bool by_column) -> Tensor"

# Library.define costs a sixth of custom_op's host time per call.
_library = torch.library.Library("attnlayers", "FRAGMENT")


def _define(name: str, signature: str, real: Any, fake: Any) -> Any:
    _library.define(name + signature)
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"attnlayers::{name}", fake, lib=_library)
    return getattr(torch.ops.attnlayers, name).default


def _fake_linear(x: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


def _fake_product(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[1])


@functools.cache
def _product_on_gpu(device: int) -> Callable[..., Tensor]:
    if torch.version.hip or torch.cuda.get_device_capability(device)[0] < 8:
        return portable.int8_linear
    check_compiles_for(device)  # says what to install
    return launch.int8_linear


# A registered gradient runs Python in every call, even under no_grad. So `train` carries it, and calls `infer`.
infer = _define("_int8_linear", _SIGNATURE, portable.int8_linear, _fake_linear)
_library.impl("_int8_linear", lambda x, *others: _product_on_gpu(x.get_device())(x, *others), "CUDA")
train = _define("_int8_linear_train", _SIGNATURE, infer, _fake_linear)
# An operator, so that a compiler cannot hold all the dequantised pieces at once.
_float_product = _define(
    "_int8_float_product", "(Tensor x, Tensor weight, Tensor scale) -> Tensor", portable.float_product, _fake_product
)


def int8_linear(
    x: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None, threshold: float | None, by_column: bool
) -> Tensor:
    """`portable.int8_linear`, by the device's best implementation and with gradients for `x` and `bias`."""
    if is_in_dual_level() and any(
        tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None for tensor in (x, bias)
    ):
        raise NotImplementedError("Int8Linear has no forward-mode derivative")  # torch would drop the tangent
    needs_gradient = torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad))
    return (train if needs_gradient else infer)(x, weight, weight_scale, bias, threshold, by_column)


def _save_weights(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])


def _linear_backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    """The gradient of the dequantised layer: the rounding of `x` counts as the identity."""
    weight, scale = ctx.saved_tensors
    grad_x = _float_product(grad_out, weight, scale[:, None]) if ctx.needs_input_grad[0] else None
    grad_bias = grad_out.sum(0, dtype=torch.float32) if ctx.needs_input_grad[3] else None
    return grad_x, None, None, grad_bias, None, None


def _product_backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    weight, scale = ctx.saved_tensors
    return _float_product(grad_out, weight.T, scale.T), None, None


torch.library.register_autograd(train, _linear_backward, setup_context=_save_weights, lib=_library)
torch.library.register_autograd(_float_product, _product_backward, setup_context=_save_weights, lib=_library)

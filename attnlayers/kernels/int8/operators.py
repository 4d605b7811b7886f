"""The int8 product as torch operators, so that autograd, torch.compile and torch.export can use it."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..._torch_private import is_in_dual_level
from ..cuda.int8 import launch
from ..cuda.jit.toolchain import check_compiles_for
from . import portable

_SIGNATURE = "(Tensor x, Tensor weight, Tensor weight_scale, Tensor? bias, float? threshold, bool by_column) -> Tensor"
_PRODUCT = "Tensor x, Tensor weight, Tensor scale"
_DEQUANTISED_BYTES = 2**27  # at once on a GPU, where narrower products would leave much of it idle

# Library.define costs a sixth of custom_op's host time per call.
_library = torch.library.Library("attnlayers", "FRAGMENT")


def _define(name: str, signature: str, real: Any, fake: Any) -> Any:
    _library.define(name + signature)
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"attnlayers::{name}", fake, lib=_library)
    return getattr(torch.ops.attnlayers, name).default


def _fake_linear(x: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[-2])


def _fake_product(x: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[-1])


@functools.cache
def has_kernels(device: int) -> bool:
    if torch.version.hip or torch.cuda.get_device_capability(device)[0] < 8:
        return False
    check_compiles_for(device)  # says what to install
    return True


def _real_linear(x: Tensor, *others: Any) -> Tensor:
    return (launch if x.is_cuda and has_kernels(x.get_device()) else portable).int8_linear(x, *others)


def float_product(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    if x.is_cuda and has_kernels(x.get_device()):
        return portable.float_product(x, weight, scale, launch.dequantized, _DEQUANTISED_BYTES // x.element_size())
    return portable.float_product(x, weight, scale)


def _real_grouped(x: Tensor, weight: Tensor, scale: Tensor, ends: Tensor, threshold: Any, by_column: bool) -> Tensor:
    return _real_linear(x, weight, scale, None, threshold, by_column, ends)


def _real_grouped_product(x: Tensor, weight: Tensor, scale: Tensor, ends: Tensor) -> Tensor:
    out = x.new_zeros(x.shape[0], weight.shape[2])
    for group, tokens in portable.groups_of(ends):
        out[tokens] = float_product(x[tokens], weight[group], scale[group, :, None])
    return out


# A registered gradient runs Python in every call, even under no_grad. So `train` carries it, and calls `infer`.
infer = _define("_int8_linear", _SIGNATURE, _real_linear, _fake_linear)
train = _define("_int8_linear_train", _SIGNATURE, infer, _fake_linear)
# An operator, so that a compiler cannot hold all the dequantised pieces at once.
_float_product = _define("_int8_float_product", f"({_PRODUCT}) -> Tensor", float_product, _fake_product)
_grouped = _define(
    "_int8_grouped",
    f"({_PRODUCT}, Tensor ends, float? threshold, bool by_column) -> Tensor",
    _real_grouped,
    _fake_linear,
)
_grouped_product = _define(
    "_int8_grouped_float_product", f"({_PRODUCT}, Tensor ends) -> Tensor", _real_grouped_product, _fake_product
)


def int8_linear(
    x: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None, threshold: float | None, by_column: bool
) -> Tensor:
    """`portable.int8_linear`, by the device's best implementation and with gradients for `x` and `bias`."""
    _refuse_tangents(x, bias)
    needs_gradient = torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad))
    return (train if needs_gradient else infer)(x, weight, weight_scale, bias, threshold, by_column)


def int8_grouped(
    x: Tensor, weight: Tensor, scale: Tensor, ends: Tensor, threshold: float | None, by_column: bool
) -> Tensor:
    """The same with `group_ends`, and no bias."""
    _refuse_tangents(x)
    return _grouped(x, weight, scale, ends, threshold, by_column)


def _refuse_tangents(*tensors: Tensor | None) -> None:
    if is_in_dual_level() and any(t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors):
        raise NotImplementedError("Int8Linear has no forward-mode derivative")  # torch would drop the tangent


def _save_weights(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])


def linear_backward(ctx: Any, grad_out: Tensor, product: Any = _float_product) -> tuple[Tensor | None, ...]:
    """The gradient of the dequantised layer: the rounding of `x` counts as the identity."""
    weight, scale = ctx.saved_tensors
    grad_x = product(grad_out, weight, scale[:, None]) if ctx.needs_input_grad[0] else None
    grad_bias = grad_out.sum(0, dtype=torch.float32) if ctx.needs_input_grad[3] else None
    return grad_x, None, None, grad_bias, None, None


def _product_backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    weight, scale = ctx.saved_tensors
    return _float_product(grad_out, weight.T, scale.T), None, None


def _save_groups(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:4])


def _grouped_backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    return _grouped_product(grad_out, *ctx.saved_tensors), *[None] * 5


def _refuse_double_backward(ctx: Any, grad_out: Tensor) -> None:
    raise RuntimeError("int8 experts have no double backward")


torch.library.register_autograd(_grouped, _grouped_backward, setup_context=_save_groups, lib=_library)
torch.library.register_autograd(_grouped_product, _refuse_double_backward, lib=_library)
torch.library.register_autograd(train, linear_backward, setup_context=_save_weights, lib=_library)
torch.library.register_autograd(_float_product, _product_backward, setup_context=_save_weights, lib=_library)

"""Int8 weights and scales, from float layers and from checkpoints."""

from typing import Any

import torch
from torch import Tensor, nn

from .._checks import describe, is_overridden, library_class
from .._lossless import overflow
from .._torch_private import has_checkpoint_hooks
from ..kernels.int8.portable import quantize_rows, row_slices

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def is_conv1d(module: Any) -> bool:
    """GPT-2's linear layer, which stores its weight as (in, out)."""
    return library_class(module, "transformers", "Conv1D") is type(module)


def is_int8(module: Any) -> bool:
    """By name, since `Int8Module` is built on this module."""
    return library_class(module, "attnlayers", "Int8Module") is not None


def is_linear(module: Any) -> bool:
    """A float one."""
    return (isinstance(module, nn.Linear) and not is_int8(module)) or is_conv1d(module)


def float_weight(linear: Any) -> Tensor:
    """The (out, in) weight."""
    return linear.weight.detach().T if is_conv1d(linear) else linear.weight.detach()


def why_not_plain(linear: Any) -> str | None:
    """What an `Int8Linear` in this layer's place would lose, if anything."""
    # Falcon's forward only adds the bias in a step of its own.
    plain = library_class(linear, "transformers", "Conv1D", "FalconLinear") or nn.Linear
    if is_overridden(linear, plain, "forward"):
        return "it has a forward of its own"
    names = {name for name, _ in linear.named_parameters(recurse=False, remove_duplicate=False)}
    expected = {"weight"} if getattr(linear, "bias", False) is None else {"weight", "bias"}
    if names != expected or [*linear.buffers(), *linear.children()]:
        return "it holds more than a weight and a bias"
    if type(linear.weight) is not nn.Parameter or linear.weight.dtype not in FLOAT_DTYPES or linear.weight.is_sparse:
        return "its weight is not a plain float parameter"
    if has_checkpoint_hooks(linear):
        return "it has state_dict hooks"
    return None


def quantized(weight: Tensor, name: str = "weight") -> tuple[Tensor, Tensor]:
    """An (out, in) float weight as int8, and a float32 scale for each row."""
    values = weight.new_empty(weight.shape, dtype=torch.int8)
    scale = weight.new_empty(weight.shape[0], dtype=torch.float32)
    if not weight.is_meta:
        for rows in row_slices(weight):
            values[rows], scale[rows] = quantize_rows(weight.detach()[rows].float())
        check_finite(name, scale)
    return values, scale


def own_format(found: dict[str, Tensor]) -> dict[str, Tensor]:
    """What `checked_entries` found, as an `Int8Linear` keeps it."""
    if "weight" not in found:
        return found
    weight = found["weight"]
    if weight.is_floating_point():
        weight, scale = quantized(weight)
    else:
        scale = found["SCB" if "SCB" in found else "weight_scale"].detach().to(weight.device, torch.float32)
        scale = scale / 127 if "SCB" in found else scale  # SCB is each row's absmax
    bias = {"bias": found["bias"]} if "bias" in found else {}
    return {"weight": weight.contiguous(), "weight_scale": scale.contiguous(), **bias}


def checked_entries(layer: Any, state: dict[str, Any], prefix: str, assigns: bool) -> dict[str, Tensor]:
    """The layer's (out, in) weight, scale and bias, as far as `state` has them. Raises ValueError if they are bad."""
    names = ("weight", "weight_scale", "SCB", "weight_format", "bias")
    found = {name: state[prefix + name] for name in names if prefix + name in state}
    layout = found.pop("weight_format", 0)
    if (layout.tolist() if isinstance(layout, Tensor) else layout) not in (0, "row"):
        raise ValueError(f"weight_format must be 0, bitsandbytes' row-major layout, got {layout}")
    for name, tensor in found.items():
        _check_entry(layer, name, tensor)
    if layer.bias is None:
        found.pop("bias", None)  # which torch reports
    elif "bias" in found:
        check_bias(found["bias"], found["bias"].dtype if assigns else layer.bias.dtype)
    if found.keys() <= {"bias"}:
        return found

    weight, scales = found.get("weight"), [name for name in found if name not in ("weight", "bias")]
    if weight is None or len(scales) != (0 if weight.is_floating_point() else 1):
        raise ValueError(
            "one state_dict must hold a float weight alone, or an int8 weight with either weight_scale or SCB; got "
            f"{'no' if weight is None else f'a {weight.dtype}'} weight with {' and '.join(scales) or 'no scale'}"
        )
    if scales:
        check_finite(scales[0], found[scales[0]].float())
    else:
        weight = found["weight"] = weight.detach().T if layer._replaces_conv1d else weight.detach()
        check_finite("weight", weight.amax(1).maximum(-weight.amin(1)).float())  # abs() would copy the weight
    return found


def check_bias(bias: Tensor, dtype: torch.dtype) -> None:
    """A float64 layer computes in float32."""
    if reason := overflow(bias, torch.float32 if dtype == torch.float64 else dtype):
        raise ValueError(f"bias does not fit: {reason}")


def _check_entry(layer: Any, name: str, tensor: Any) -> None:
    dtypes = (torch.int8, *FLOAT_DTYPES) if name == "weight" else FLOAT_DTYPES
    if not isinstance(tensor, Tensor) or tensor.dtype not in dtypes or tensor.layout != torch.strided:
        raise ValueError(f"{name} must be a dense tensor with a dtype in {dtypes}, got {describe(tensor)}")
    shape: tuple[int, ...] = (layer.out_features,)
    if name == "weight":
        is_transposed = layer._replaces_conv1d and tensor.is_floating_point()
        shape = (layer.in_features, *shape) if is_transposed else (*shape, layer.in_features)
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {tuple(tensor.shape)}")
    if tensor.is_meta and not layer.weight.is_meta:
        raise ValueError(f"{name} is on the meta device, so it has no values")


def check_finite(name: str, scale: Tensor) -> None:
    if not scale.is_meta and not scale.isfinite().all():
        raise ValueError(f"{name} must be finite in float32, but row {int((~scale.isfinite()).nonzero()[0])} is not")

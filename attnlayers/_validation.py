"""Turns `attention`'s arguments into an `AttentionCall`, or says what is wrong with them."""

from typing import Any

import torch
from torch import Tensor

from ._autocast import as_autocast_input, is_autocast_on
from ._checks import FLOATS, check_strided, describe, dropout_rate, flag, real
from ._tracing import default_scale
from .backends import AttentionCall
from .biases._base import AnyBias, Site, lower_bias
from .biases._lowered import LoweredBias
from .biases._tensors import checked_bias
from .masks import Mask
from .masks._base import as_mask
from .masks._lowered import NO_MASK, Extent, LoweredMask

_TINY = torch.finfo(torch.float32).tiny  # the kernels take scalars as float32


def lowered_mask(mask: Mask | Tensor | None, query: Tensor, key: Tensor, value: Tensor) -> LoweredMask:
    """For inputs that may not have been checked yet."""
    if mask is None:
        return NO_MASK
    try:
        batch, heads, q_len, _ = query.shape
        return as_mask(mask)._lower(Extent(batch, heads, q_len, key.shape[2], query.device))
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        _checked_inputs(query, key, value)  # they may be the cause
        raise


def checked_call(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask | Tensor | LoweredMask | None,
    bias: Tensor | None,
    scale: float | None,
    dropout_p: float,
    softcap: float | None,
    sinks: Tensor | None,
    return_lse: bool,
) -> AttentionCall:
    query, key, value = _checked_inputs(query, key, value)
    batch, heads, q_len, head_dim = query.shape
    k_len, device = key.shape[2], query.device
    lowered = mask if isinstance(mask, LoweredMask) else lowered_mask(mask, query, key, value)
    if bias is not None:
        bias = checked_bias(bias, Extent(batch, heads, q_len, k_len, device))
    if softcap is not None and (softcap := real("softcap", softcap)) < _TINY:
        raise ValueError(f"softcap must be positive in float32, or None for no cap, got {softcap}")
    if sinks is not None:
        _check_sinks(sinks, heads, device)
    flag("return_lse", return_lse)
    scale = default_scale(head_dim) if scale is None else _checked_scale(scale, query.dtype)
    dropout_p = dropout_rate("dropout_p", dropout_p)
    return AttentionCall(query, key, value, bias, scale, dropout_p, softcap, sinks, return_lse, lowered)


def lowered_bias(bias: AnyBias, call: AttentionCall, mask: Mask | Tensor | None, shares: int = 1) -> LoweredBias:
    """For a call that was checked without it. With `shares`, the bias and the mask span so many such calls each way."""
    batch, heads, q_len, _ = call.query.shape
    extent = Extent(batch, heads, q_len * shares, call.key.shape[2] * shares, call.query.device)
    return lower_bias(bias, Site(extent, call.query, call.scale, mask))


def check_pools(query: Tensor, key: Tensor, value: Tensor) -> None:
    """`key` and `value` have pages in place of samples."""
    _check_heads(query, key, value, are_pools=True)


def _check_heads(query: Tensor, key: Tensor, value: Tensor, are_pools: bool = False) -> None:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not isinstance(tensor, Tensor) or tensor.dtype not in FLOATS:
            raise TypeError(f"{name} must be a float16, bfloat16, float32 or float64 tensor, got {describe(tensor)}")
        if tensor.is_nested or tensor.layout != torch.strided:
            raise TypeError(f"{name} must be a plain strided tensor; for ragged batches use Padding or Packed")
        if tensor.dim() != 4:
            raise ValueError(f"{name} must be 4-D (batch, heads, length, head dim), got shape {tuple(tensor.shape)}")
    if not are_pools and key.shape[0] != query.shape[0]:
        raise ValueError(f"key must have the query's batch size, {query.shape[0]}, got shape {tuple(key.shape)}")
    _check_shapes(query.shape, key.shape, value.shape)
    device = query.device
    if key.device != device or value.device != device:
        raise ValueError(f"query, key and value must be on one device, got {device}, {key.device} and {value.device}")


def _checked_inputs(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    _check_heads(query, key, value)
    if is_autocast_on(query.device.type):
        query, key, value = as_autocast_input(query), as_autocast_input(key), as_autocast_input(value)
    if key.dtype != query.dtype or value.dtype != query.dtype:
        raise TypeError(f"query, key and value must have one dtype, got {query.dtype}, {key.dtype} and {value.dtype}")
    return query, key, value


def _check_shapes(query: torch.Size, key: torch.Size, value: torch.Size) -> None:
    if key[3] != query[3]:
        raise ValueError(f"key must have the query's head dim, {query[3]}, got shape {tuple(key)}")
    if value[0] != key[0] or value[1] != key[1] or value[2] != key[2]:
        raise ValueError(f"value must have the key's batch, heads and length, {tuple(key[:3])}, got {tuple(value)}")
    if key[1] == 0 or query[1] % key[1]:
        raise ValueError(
            f"key must have a number of heads that divides the query's {query[1]}, got {key[1]}; "
            "inputs are (batch, heads, length, head dim)"
        )
    if query[3] == 0 or value[3] == 0:
        raise ValueError(f"query and value must have a head dim of at least 1, got {query[3]} and {value[3]}")


def _checked_scale(scale: Any, dtype: torch.dtype) -> float:
    number = real("scale", scale)
    # Backends guard against a scale of 0, which turns a hidden score into NaN; none may round to 0 behind their back.
    return 0.0 if -_TINY < number < _TINY and dtype != torch.float64 else number


def _check_sinks(sinks: Any, heads: int, device: torch.device) -> None:
    if not isinstance(sinks, Tensor) or not sinks.is_floating_point():
        raise TypeError(f"sinks must be a float tensor, got {describe(sinks)}")
    check_strided("sinks", sinks)
    if sinks.dim() != 1 or sinks.shape[0] != heads:
        raise ValueError(f"sinks must have one logit per query head, shape ({heads},), got {tuple(sinks.shape)}")
    if sinks.device != device:
        raise ValueError(f"sinks must be on the query's device, {device}, got {sinks.device}")

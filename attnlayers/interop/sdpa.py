"""torch's `scaled_dot_product_attention`, with its signature and its meanings, on our backends."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._checks import check_strided, describe, library_class, real
from ..functional import attention
from ..masks import Causal, Mask
from ..masks._cropped import Lowered
from ._key_padding import lower_key_padding

__all__ = ["scaled_dot_product_attention"]


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    backend: str = "auto",
) -> Tensor:
    """The (..., Tq, Dv) output, 0 in rows that see no key.

    Args:
        query: (..., Tq, D). The dims before the last two broadcast with those of `key` and `value`.
        key: (..., Tk, D).
        value: (..., Tk, Dv).
        attn_mask: bool and True where visible, or float and added to the scores; or torch's `CausalBias`.
        dropout_p: the share of weights to drop, whatever the training mode.
        is_causal: query i sees keys 0 to i, from the top left.
        scale: 1 / sqrt(D) by default.
        enable_gqa: whether `key` and `value` may have any number of heads, in dim -3, that divides the query's.
        backend: "auto", or a backend that must run the call or raise `UnsupportedError`.
    """
    options: dict[str, Any] = {"scale": scale, "enable_gqa": enable_gqa, "backend": backend}
    return _run_by(attention, query, key, value, attn_mask, dropout_p, is_causal, **options)


def _run_by(
    attend: Callable[..., Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    backend: str,
) -> Tensor:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not isinstance(tensor, Tensor) or tensor.dim() < 2:
            raise TypeError(f"{name} must be a tensor with at least 2 dims, got {describe(tensor)}")
        check_strided(name, tensor)
    dims = max(query.dim(), key.dim(), value.dim())
    query, key, value = _with_dims(query, dims), _with_dims(key, dims), _with_dims(value, dims)
    if query.shape[:-2] != key.shape[:-2] or key.shape[:-2] != value.shape[:-2]:
        query, key, value = _broadcast(query, key, value, enable_gqa)
    samples = query.shape[:-3]
    if dims > 4:
        query, key, value = query.flatten(0, -4), key.flatten(0, -4), value.flatten(0, -4)
    mask, bias = _mask_and_bias(attn_mask, dims, samples, query, key)
    if is_causal:
        mask = Causal(0) if mask is None else Causal(0) & mask
    drops_all = real("dropout_p", dropout_p) == 1
    rate = 0.0 if drops_all else dropout_p
    out = attend(query, key, value, mask=mask, bias=bias, scale=scale, dropout_p=rate, backend=backend)
    out = out * 0 if drops_all else out
    return out if dims == 4 else out.reshape([*samples, *out.shape[1:]][-dims:])


def _with_dims(tensor: Tensor, dims: int) -> Tensor:
    """At least 4."""
    lacking = max(dims, 4) - tensor.dim()
    return tensor[(None,) * lacking] if lacking else tensor


def _broadcast(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[Tensor, Tensor, Tensor]:
    """To the same samples, with key and value heads that `attention` takes."""
    counts = query.shape[-3], key.shape[-3], value.shape[-3]
    heads = counts[0] if enable_gqa else max(counts)
    if any(count != heads and (heads % max(count, 1) if enable_gqa else count != 1) for count in counts):
        need = "divide the query's" if enable_gqa else "be equal or 1, unless enable_gqa=True"
        shapes = f"{tuple(query.shape)}, {tuple(key.shape)} and {tuple(value.shape)}"
        raise ValueError(f"the numbers of heads must {need}; got shapes {shapes}")
    if counts[1] != counts[2]:
        key, value = key.repeat_interleave(heads // counts[1], -3), value.repeat_interleave(heads // counts[2], -3)
    if counts[0] != heads:
        query = query.expand(*query.shape[:-3], heads, -1, -1)
    if query.shape[:-3] == key.shape[:-3] == value.shape[:-3]:
        return query, key, value
    samples = torch.broadcast_shapes(query.shape[:-3], key.shape[:-3], value.shape[:-3])
    return query.expand(*samples, -1, -1, -1), key.expand(*samples, -1, -1, -1), value.expand(*samples, -1, -1, -1)


def _mask_and_bias(
    given: Any, dims: int, samples: Sequence[int], query: Tensor, key: Tensor
) -> tuple[Mask | Tensor | None, Tensor | None]:
    if given is None:
        return None, None
    if type(given) is not Tensor and library_class(given, "torch", "CausalBias"):
        if (given.seq_len_q, given.seq_len_kv) != (query.shape[2], key.shape[2]):
            raise ValueError(f"attn_mask is for {given.seq_len_q} queries and {given.seq_len_kv} keys")
        return Causal(0 if given.variant.name == "UPPER_LEFT" else None), None
    if not isinstance(given, Tensor) or not (given.dtype == torch.bool or given.is_floating_point()):
        raise TypeError(f"attn_mask must be a bool or a float tensor, got {describe(given)}")
    if given.dim() > dims:
        raise ValueError(f"attn_mask must have at most the inputs' {dims} dims, got shape {tuple(given.shape)}")
    plane = _with_dims(given, dims)
    if dims > 4:
        plane = (plane if math.prod(plane.shape[:-3]) == 1 else plane.expand(*samples, -1, -1, -1)).flatten(0, -4)
    if plane.dtype != torch.bool:
        return None, plane
    if plane.shape == (query.shape[0], 1, 1, key.shape[2]) and not torch.jit.is_tracing():
        return Lowered(lower_key_padding(plane[:, 0, 0])), None
    return plane, None

"""Keeps a module's call as it was once its parameters are split: whole, plain tensors go in and come out.

Methods are replaced on the instance, since FSDP2 replaces the class.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from .._checks import describe
from .._replay import drawing_from
from ..biases._base import AnyBias, Bias, Sum
from ..biases._terms import ALiBi, paper_slopes
from ..layers import MultiHeadAttention
from ..layers._arguments import check_sequences
from ..layers._feed_forward import FeedForward
from ..masks import BlockSparse, Mask
from ..masks._base import Dense, Intersection, Union, as_mask
from ._draws import dropout_alike, seed_for_this_rank


def adapt_attention(layer: MultiHeadAttention, mesh: DeviceMesh) -> None:
    vars(layer).update(forward=partial(_attention_forward, layer, mesh), project=partial(_project, layer, mesh))
    if layer.num_kv_heads < mesh.size():
        for linear in (layer.k_proj, layer.v_proj):
            linear.register_forward_hook(partial(_own_key_head, layer, mesh))


def adapt_feed_forward(ffn: FeedForward, mesh: DeviceMesh) -> None:
    vars(ffn)["forward"] = partial(_feed_forward, ffn, mesh)


def adapt_norm(norm: nn.Module, mesh: DeviceMesh) -> None:
    vars(norm)["forward"] = partial(_normalise, norm, mesh)


def adapt_head_norm(norm: nn.Module, mesh: DeviceMesh) -> None:
    vars(norm)["forward"] = partial(_normalise_heads, norm, mesh)


def adapt_residual_dropout(dropout: nn.Dropout, mesh: DeviceMesh) -> None:
    vars(dropout)["forward"] = partial(_drop_alike, dropout, mesh)


def _replicated(tensor: Tensor, mesh: DeviceMesh) -> DTensor:
    """The projections that share the result also share one all-reduce of its gradient."""
    return DTensor.from_local(tensor, mesh, [Replicate()])


def _drawing_apart(drops: bool, x: Tensor) -> AbstractContextManager:
    return drawing_from(seed_for_this_rank(), x.device) if drops else nullcontext()


def _attention_forward(
    layer: MultiHeadAttention,
    mesh: DeviceMesh,
    query: Tensor,
    *inputs: Any,
    mask: Mask | Tensor | None = None,
    attn_bias: AnyBias = None,
    **options: Any,
) -> Any:
    check_sequences("query", query, layer.embed_dim)
    mask = None if mask is None else _own_mask(as_mask(mask), layer.num_heads, mesh)
    attn_bias = _own_bias(attn_bias, query, layer.num_heads, mesh)
    with _drawing_apart(layer.training and layer.dropout > 0, query):
        result: Any = type(layer).forward(layer, query, *inputs, mask=mask, attn_bias=attn_bias, **options)
    if isinstance(result, Tensor):
        return result
    out, weights = result
    return out, DTensor.from_local(weights, mesh, [Shard(1)]).full_tensor()


def _summing_gradients(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    return _replicated(tensor, mesh).to_local(grad_placements=[Partial()]) if tensor.requires_grad else tensor


def _own_heads(name: str, tensor: Tensor, heads: int, mesh: DeviceMesh, dim: int = 1) -> Tensor:
    if tensor.shape[dim] == 1:
        return tensor
    if tensor.shape[dim] != heads:
        raise ValueError(f"{name} must have 1 head or all {heads}, on every rank, got {describe(tensor)}")
    return tensor.narrow(dim, mesh.get_local_rank() * heads // mesh.size(), heads // mesh.size())


def _own_mask(mask: Mask, heads: int, mesh: DeviceMesh) -> Mask:
    if isinstance(mask, (Intersection, Union)):
        return type(mask)(_own_mask(mask.first, heads, mesh), _own_mask(mask.second, heads, mesh))
    if isinstance(mask, Dense) and mask.visible.dim() == 4:
        return Dense(_own_heads("mask", mask.visible, heads, mesh))
    if (layout := mask._layout) is not None and layout.visible.shape[1] != 1:
        return BlockSparse(_own_heads("layout", layout.visible, heads, mesh), (layout.rows, layout.columns))
    return mask


def _own_bias(bias: AnyBias, x: Tensor, heads: int, mesh: DeviceMesh) -> AnyBias:
    if isinstance(bias, Tensor):
        bias = _summing_gradients(bias, mesh)
        return _own_heads("attn_bias", bias, heads, mesh) if bias.dim() == 4 else bias
    if isinstance(bias, Sum):
        return Sum(*(_own_bias(part, x, heads, mesh) for part in bias.parts))
    if not isinstance(bias, Bias):
        return bias
    arguments = dict(vars(bias))
    if isinstance(bias, ALiBi) and not isinstance(bias.slopes, Tensor):
        arguments["slopes"] = paper_slopes(bias.slopes, torch.promote_types(x.dtype, torch.float32), x.device)
    for name, dim in bias._HEAD_DIMS:
        if arguments[name] is not None:
            arguments[name] = _own_heads(name, _summing_gradients(arguments[name], mesh), heads, mesh, dim)
    return type(bias)(**arguments)


def _project(layer: MultiHeadAttention, mesh: DeviceMesh, query: Tensor, key: Tensor, value: Tensor) -> Any:
    layer._check_inputs(query, key, value)
    queries = _replicated(query, mesh)
    keys = queries if key is query else _replicated(key, mesh)
    return type(layer).project(layer, queries, keys, keys if value is key else _replicated(value, mesh))


def _own_key_head(layer: MultiHeadAttention, mesh: DeviceMesh, linear: nn.Module, _: Any, part: Tensor) -> Tensor:
    """With more ranks than key heads, each rank has projected a piece of a head, and needs all of it."""
    whole = DTensor.from_local(part, mesh, [Shard(2)]).full_tensor(grad_placements=[Partial()])
    head = mesh.get_local_rank() * layer.num_kv_heads // mesh.size()
    width = whole.shape[2] // layer.num_kv_heads
    return whole.narrow(2, head * width, width)


def _feed_forward(ffn: FeedForward, mesh: DeviceMesh, x: Tensor) -> Tensor:
    with _drawing_apart(_drops(ffn.dropout), x):
        return type(ffn).forward(ffn, _replicated(x, mesh))


def _normalise(norm: nn.Module, mesh: DeviceMesh, x: Tensor) -> Tensor:
    return type(norm).forward(norm, _replicated(x, mesh)).to_local()


def _normalise_heads(norm: Any, mesh: DeviceMesh, heads: Tensor) -> Tensor:
    """DTensor would leave the weight's gradient as a pending sum, which cannot be clamped in place."""
    return F.rms_norm(heads, norm.normalized_shape, _summing_gradients(norm.weight.to_local(), mesh), norm.eps)


def _drops(dropout: nn.Dropout) -> bool:
    return dropout.training and dropout.p > 0


def _drop_alike(dropout: nn.Dropout, mesh: DeviceMesh, x: Tensor) -> Tensor:
    return dropout_alike(x, dropout.p, mesh.get_group()) if _drops(dropout) else x

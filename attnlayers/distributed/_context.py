"""Makes attention layers attend over the ring. The rest of a block treats each token alone, and needs no change."""

from collections.abc import Callable
from functools import partial
from typing import NoReturn

import torch
from torch import Tensor, nn

from ..backends import UnsupportedError
from ..biases._base import AnyBias
from ..layers import ConformerEncoderLayer, MultiHeadAttention, RelPositionMultiHeadAttention
from ..layers._options import score_options
from ..layers._switch import attention_layers
from ..masks import Mask
from ..masks._lowered import Extent
from ..masks._offsets import query_offset
from ._refusals import check_layers, overridden
from ._ring import Group, Ring
from ._ring_attention import ring_attention


def set_context_parallel(model: nn.Module, group: Group | None) -> None:
    """Makes every attention layer inside `model` take and return this rank's share of the sequence; None undoes it.

    Masks and biases go on describing the whole sequence. If a layer cannot run this way, `UnsupportedError` names it
    and nothing changes.
    """
    if group is None:
        for layer in attention_layers(model):
            for name in _METHODS:
                vars(layer).pop(name, None)
        return
    ring = Ring(group)
    check_layers(model, "context-parallel", _refusals)
    # On the instance, since FSDP2 replaces the class. It stays so for a checkpoint's second forward pass too.
    for layer in attention_layers(model):
        vars(layer).update({name: partial(method, layer, ring) for name, method in _METHODS.items()})


def _refusals(module: nn.Module) -> list[str]:
    if isinstance(module, ConformerEncoderLayer):
        return ["its convolution would see only this rank's frames"]
    if isinstance(module, RelPositionMultiHeadAttention):
        return ["relative-position scores do not pass round the ring; use rotary, or TensorParallel"]
    names = overridden(module, [MultiHeadAttention]) if isinstance(module, MultiHeadAttention) else []
    return [
        f"it overrides {name}, which would see only this rank's tokens; build it on ring_attention" for name in names
    ]


def _attend(
    layer: MultiHeadAttention,
    ring: Ring,
    *heads: Tensor,
    mask: Mask | Tensor | None = None,
    attn_bias: AnyBias = None,
    need_weights: bool = False,
) -> tuple[object, None]:
    if need_weights:
        raise UnsupportedError("need_weights: a context-parallel layer never holds a whole row of weights")
    dropout_p = layer.dropout if layer.training else 0.0
    return ring_attention(
        *heads,
        ring.group,
        mask=mask,
        bias=attn_bias,
        dropout_p=dropout_p,
        backend=layer.backend,
        **score_options(layer),
    ), None


def _query_positions(
    layer: MultiHeadAttention, ring: Ring, query: Tensor, key: Tensor, mask: Mask | Tensor | None
) -> Tensor:
    """In the whole sequence. Rotary takes its positions from here."""
    whole = Extent(None, None, query.shape[2] * ring.size, key.shape[2] * ring.size, query.device)
    positions = torch.arange(whole.q_len, device=query.device)[None] + query_offset(mask, whole)
    return torch.cat([positions[:, chunk] for chunk in ring.chunks(query.shape[2], ring.rank)], 1)


def _refuse_cache(*_: object) -> NoReturn:
    raise UnsupportedError("cache: a context-parallel layer takes none; first call set_context_parallel(model, None)")


_METHODS: dict[str, Callable] = {
    "attend": _attend,
    "query_positions": _query_positions,
    "_heads_with_history": _refuse_cache,
    "_heads_with_memory": _refuse_cache,
}

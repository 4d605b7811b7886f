"""Attention over a sequence that is spread over ranks: checks a call once, before any key travels."""

import torch
from torch import Tensor

from .._autocast import without_autocast
from .._validation import checked_call, lowered_bias
from ..backends import AttentionCall, UnsupportedError, _registry
from ..biases._base import Bias
from ..biases._lowered import LoweredBias
from ..masks import Mask
from ..masks._base import as_mask
from ..masks._cropped import cropped, cropped_plane
from ..masks._lowered import Extent, LoweredMask
from ..masks._offsets import visible_diagonals
from ._draws import seed_for_this_rank
from ._ring import Group, Ring
from ._ring_passes import Plan, RingPasses


@torch.compiler.disable
def ring_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    group: Group,
    *,
    mask: Mask | Tensor | None = None,
    bias: Tensor | Bias | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    backend: str = "auto",
    page_table: Tensor | None = None,
    key_lengths: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """This rank's share of `attention` over the whole sequence. Every rank of `group` must call it, and its backward.

    `query`, `key` and `value` are shares, as `shard_sequence(x, group, dim=2)` cuts them. `mask`, `bias` and `sinks`
    describe the whole sequence and are the same on every rank; the gradients of the last two are this rank's terms of a
    sum over the ranks. `backend` must be able to return the LSE. Pages are refused.
    """
    if page_table is not None or key_lengths is not None:
        raise UnsupportedError("page_table: a pool of pages is no share of a sequence; gather them, or split by heads")
    ring = Ring(group)
    call = checked_call(query, key, value, None, None, scale, dropout_p, softcap, sinks, return_lse)
    (batch, heads, q_len, _), k_len, device = call.query.shape, call.key.shape[2], call.query.device
    shapes = [tuple(tensor.shape) for tensor in (query, key, value)]
    ring.check_shares([q_len, k_len], {"shapes": shapes, "dtype": call.query.dtype}, device)

    whole = Extent(batch, heads, q_len * ring.size, k_len * ring.size, device)
    call._mask = LoweredMask() if mask is None else as_mask(mask)._lower(whole)
    plane, terms = lowered_bias(bias, call, mask, ring.size)
    lowered = LoweredBias(None if plane is None else _with_exact_gradient(plane), terms)
    _check_supported(call, lowered, backend)

    # Cropping copies the mask's bounds, which the caller may change before backward, and keeps only this rank's rows.
    strips = [cropped(call._mask, rows, slice(0, whole.k_len)).lowered for rows in ring.chunks(q_len, ring.rank)]
    plan = Plan(
        ring=ring,
        masks=[strip._replace(dense=call._with(_mask=strip)._dense_to_keep(*lowered.tensors())) for strip in strips],
        bias=lowered.with_tensors([None] * len(lowered.tensors())),
        diagonals=visible_diagonals(mask, whole.q_len, whole.k_len),
        options={"scale": call.scale, "dropout_p": call.dropout_p, "softcap": call.softcap, "backend": backend},
        seed=seed_for_this_rank() if call.dropout_p else None,
    )
    with without_autocast(device):
        out, lse = RingPasses.apply(call.query, call.key, call.value, call.sinks, plan, *lowered.tensors())
    return (out, lse) if return_lse else out


def _with_exact_gradient(bias: Tensor) -> Tensor:
    """The gradient of a bias that is constant along its rows cancels between blocks, and so must not round in them."""
    if bias.shape[3] > 1 or bias.element_size() > 2:
        return bias
    return bias.float().masked_fill(bias == torch.finfo(bias.dtype).min, -torch.inf)


def _check_supported(call: AttentionCall, bias: LoweredBias, backend: str) -> None:
    """Every rank asks about the same block, so all refuse together, even those that would have nothing to compute."""
    rows, keys = slice(0, call.query.shape[2] // 2), slice(0, call.key.shape[2] // 2)
    if (blocks := call._mask.blocks) is not None and (rows.stop % blocks.rows or keys.stop % blocks.columns):
        raise UnsupportedError(
            f"BlockSparse: half of a rank's share, {rows.stop} queries and {keys.stop} keys, must be whole blocks of "
            f"{(blocks.rows, blocks.columns)}; pad the sequence, or use smaller blocks"
        )
    plane = None if bias.plane is None else cropped_plane(bias.plane, rows, keys)
    if bias.terms:  # stands for their dense form
        plane = bias.terms[0].table.new_zeros(()).expand(1, call.query.shape[1], rows.stop, keys.stop)
    first_block = call._with(
        query=call.query[:, :, rows],
        key=call.key[:, :, keys],
        value=call.value[:, :, keys],
        bias=plane,
        sinks=None,
        return_lse=True,
        _mask=cropped(call._mask, rows, keys).lowered,
    )
    _registry.choose(backend, first_block)

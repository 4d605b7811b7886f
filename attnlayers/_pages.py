"""A call on pages or a cache's int8: its checks, and its way to the kernels that read those where they lie."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._autocast import as_autocast_input, without_autocast
from ._checks import describe
from ._tracing import wants_standard_operators
from ._validation import check_pools, checked_call, lowered_bias
from .backends import AttentionCall
from .backends._cutlass import Cutlass
from .backends._plans import CACHE, Plan, keep, plan_for
from .backends._position_terms import natively
from .backends._registry import BACKENDS, check_backend_name
from .backends._spec import signature_of, spec_of
from .backends._stored import Stored
from .biases._base import AnyBias, Bias, parts_of
from .masks import Mask, Packed
from .masks._base import Dense, Intersection, as_mask, joined
from .masks._cached import PageSlots
from .masks._indices import check_range, index_vector, is_readable, to_device
from .masks._lowered import NO_MASK, Extent
from .masks._modes import is_capturing


class Arguments(NamedTuple):
    query: Tensor
    stored: Stored
    mask: Mask | Tensor | None
    bias: AnyBias
    sinks: Tensor | None
    backend: str
    scale: float | None
    dropout_p: float
    softcap: float | None
    return_lse: bool


def checked_pages(
    query: Tensor,
    key: Any,
    value: Tensor,
    mask: Mask | Tensor | None,
    bias: AnyBias,
    page_table: Tensor | None,
    key_lengths: Tensor | Sequence[int] | None,
) -> tuple[Stored, Mask | Tensor | None]:
    """The keys and values, and the mask with their lengths."""
    if type(key) is Stored:  # a layer's own
        return key, mask
    if page_table is None or key_lengths is None:
        raise ValueError("page_table and key_lengths go together; for lengths without pages, use mask=Padding(lengths)")
    check_pools(query, key, value)
    lengths, parts = index_vector("key_lengths", key_lengths), [] if mask is None else as_mask(mask)._parts()
    pack = next((part for part in parts if isinstance(part, Packed) and part.restart), None)
    rows, of_what = (query.shape[0], "sample") if pack is None else (pack.cu_seqlens.shape[0] - 1, "sequence")
    if not isinstance(page_table, Tensor) or page_table.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"page_table must be an int32 or int64 tensor, got {describe(page_table)}")
    if page_table.dim() != 2 or page_table.shape[0] != rows or lengths.shape[0] != rows:
        raise ValueError(
            f"page_table must be ({rows}, n) and key_lengths ({rows},), with a row for each {of_what}; "
            f"got shapes {tuple(page_table.shape)} and {tuple(lengths.shape)}"
        )
    _check_entries(page_table, lengths, key.shape[0], key.shape[2])
    extent = Extent(None, None, 0, 0, query.device)
    table = to_device(page_table if key.numel() else page_table[:, :0], extent, page_table.dtype)
    if pack is None:
        slots = PageSlots(to_device(lengths, extent), query.shape[2])
        return Stored(key, value, page_table=table), slots if mask is None else Intersection(as_mask(mask), slots)
    _check_beside_pack(pack, parts, bias)
    stored, boundaries = _end_to_end(key, value, table, lengths)
    return stored, joined([Packed(pack.cu_seqlens, boundaries, restart=True) if p is pack else p for p in parts])


def _check_entries(table: Tensor, lengths: Tensor, pages: int, page_size: int) -> None:
    """Only where the host can read them. Elsewhere they are clamped."""
    check_range("key_lengths", lengths, table.shape[1] * page_size)
    if is_readable(table) and is_readable(lengths):
        is_used = torch.arange(table.shape[1], device="cpu") * page_size < lengths[:, None]
        for row, column in (is_used & ((table < 0) | (table >= pages))).nonzero()[:1].tolist():
            raise ValueError(
                f"page_table[{row}, {column}] is in use, so it must name one of the pool's {pages} pages; "
                f"got {int(table[row, column])}"
            )


def _check_beside_pack(pack: Packed, parts: list[Mask], bias: AnyBias) -> None:
    if pack.key_cu_seqlens is not None:
        raise ValueError("with page_table, key_lengths says where the keys end, so leave key_cu_seqlens out")
    by_key = [leaf for part in parts for leaf in part._leaves() if isinstance(leaf, Dense) or leaf._layout is not None]
    if by_key or any(isinstance(part, Tensor) for part in parts_of(bias)):
        raise ValueError(
            "with page_table and Packed, keys have no columns for a tensor mask, a layout or a tensor bias"
        )


def _end_to_end(key: Tensor, value: Tensor, table: Tensor, lengths: Tensor) -> tuple[Stored, Tensor]:
    """The sequences' keys and values as one sample, and their boundaries."""
    page_size, most = key.shape[2], table.shape[1] * key.shape[2]
    boundaries = torch.nn.functional.pad(lengths.long().clamp(0, most).cumsum(0), (1, 0))
    # The wait for the count spares a copy of every slot that the table could name.
    can_count = not torch.compiler.is_compiling() and not is_capturing(boundaries)
    count = int(boundaries[-1]) if can_count else table.shape[0] * most
    starts, tokens = to_device(boundaries, Extent(None, None, 0, 0, key.device)), torch.arange(count, device=key.device)
    sequences = (torch.searchsorted(starts, tokens, right=True) - 1).clamp(max=table.shape[0] - 1)
    positions = (tokens - starts[sequences]).clamp(max=most - 1)
    pages = table[sequences, positions // page_size].long().clamp(0, key.shape[0] - 1)
    key, value = (pool[pages, :, positions % page_size].transpose(0, 1)[None] for pool in (key, value))
    return Stored(key, value), boundaries


def kernels_for(backend: str, query: Tensor) -> Cutlass | None:
    """Our CUDA kernels, if that backend would try them."""
    by_device = query.is_cuda and check_backend_name(backend) in ("auto", "block_sparse")
    planner = BACKENDS.get("cutlass" if by_device else check_backend_name(backend))
    return planner if isinstance(planner, Cutlass) and not wants_standard_operators() else None


def plan_in_place(arguments: Arguments) -> tuple[str, Plan, AttentionCall] | None:
    """The backend that reads the stored keys as they are, its plan and its call; or None if they must be gathered."""
    query, stored, mask, bias, sinks, backend, scale, dropout_p, softcap, return_lse = arguments
    if stored.is_plain() or kernels_for(backend, query) is None or 0 in stored.shape or query.numel() == 0:
        return None
    query, name = as_autocast_input(query), "cutlass" if backend == "auto" else backend
    if stored.key_scale is None and (stored.key.dtype != query.dtype or stored.value.dtype != query.dtype):
        return None
    shapes = stored.shape, (*stored.shape[:3], stored.value.shape[3])
    key, value = (query.new_empty(()).expand(shape) for shape in shapes)
    call = checked_call(query, key, value, mask, None, scale, dropout_p, softcap, sinks, return_lse)
    call, lowered = call._with(_stored=stored), lowered_bias(bias, call, mask)
    if lowered.terms:
        return natively(name, call, lowered)
    call = call._with(bias=lowered.plane)
    plan = plan_for(BACKENDS[name], spec_of(call), call)
    return None if isinstance(plan, list) else (name, plan, call)


def attend_in_place(arguments: Arguments) -> Any:
    """What `attention` returns, or None if the keys must be gathered."""
    query, stored, mask, bias, sinks, backend, scale, dropout_p, softcap, return_lse = arguments
    if stored.is_plain() or kernels_for(backend, query) is None:
        return None
    signature = None
    if not torch.compiler.is_compiling() and not isinstance(bias, Bias):
        batch, heads, q_len, _ = query.shape
        extent = Extent(batch, heads, q_len, stored.shape[2], query.device)
        lowered = NO_MASK if mask is None else as_mask(mask)._lower(extent)
        tensors = stored.among((query, None, None, bias, sinks, *lowered.tensors()))
        signature = signature_of(tensors, lowered, (backend, scale, dropout_p, softcap, return_lse))
        if signature is not None and (sized := CACHE.get(signature)) is not None:
            return sized.run(tensors)
    if (native := plan_in_place(arguments)) is None:
        return None
    _, plan, call = native
    if signature is not None and (sized := plan.sized_for(call, tensors)) is not None:
        return keep(signature, sized).run(tensors)
    with without_autocast(query.device):
        out, lse = plan.run(call)
    return (out, lse) if return_lse else out

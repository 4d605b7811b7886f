"""FlashAttention 2.8's functions, with their signatures and their meanings, on our backends and on every device.

Tensors are (B, T, H, D), or (tokens, H, D) with `cu_seqlens`. Each function also takes `backend=`.
"""

from typing import Any

import torch
from torch import Tensor

from .._checks import describe, integer
from ..backends import UnsupportedError
from ..biases import ALiBi, DistanceBias
from ..biases._base import Bias
from ..functional import attention
from ..masks import Mask, Packed, Padding, Window
from ..masks._base import joined
from ..masks._indices import check_range, index_vector
from ._flash_cache import append, turned

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

_Result = Tensor | tuple[Tensor, Tensor, Tensor]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    backend: str = "auto",
) -> _Result:
    """The (B, Tq, H, Dv) output; with `return_attn_probs`, also the (B, H, Tq) LSE and an empty tensor.

    `causal` and `window_size` align bottom-right, and -1 is unlimited. `alibi_slopes` is (H,) or (B, H).
    """
    _check_training(deterministic, return_attn_probs, dropout_p, q, k, v)
    heads = _heads(4, q=q, k=k, v=v)
    masks, bias = _window(causal, window_size), _alibi(alibi_slopes)
    out, lse = _attend(heads, masks, bias, softmax_scale, softcap, return_attn_probs, backend, dropout_p=dropout_p)
    return out if lse is None else (out, lse, out.new_empty(0))


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    backend: str = "auto",
) -> _Result:
    """`flash_attn_func` on a (B, Tk, 2, Hkv, D) `kv`."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    k, v = _unpacked("kv", kv, 5)
    return flash_attn_func(q, k, v, *options, backend=backend)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    backend: str = "auto",
) -> _Result:
    """`flash_attn_func` on a (B, T, 3, H, D) `qkv`."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    q, k, v = _unpacked("qkv", qkv, 5)
    return flash_attn_func(q, k, v, *options, backend=backend)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    backend: str = "auto",
) -> _Result:
    """`flash_attn_func` on sequences laid end to end. The LSE is (H, tokens).

    With `block_table`, `k` and `v` are (pages, page size, Hkv, D). No sequence may be longer than its `max_seqlen`.
    """
    _check_training(deterministic, return_attn_probs, dropout_p, q, k, v)
    of_queries, of_keys = index_vector("cu_seqlens_q", cu_seqlens_q), index_vector("cu_seqlens_k", cu_seqlens_k)
    if of_queries.is_cpu and of_keys.is_cpu:  # elsewhere a look would wait, and our kernels need no bound
        check_range("the lengths under max_seqlen_q", of_queries.diff(), max_seqlen_q)
        check_range("the lengths under max_seqlen_k", of_keys.diff(), max_seqlen_k)
    heads = _heads(3, q=q) + _heads(3 if block_table is None else 4, k=k, v=v)
    options: dict[str, Any] = {"dropout_p": dropout_p}
    if block_table is not None:
        options |= {"page_table": block_table, "key_lengths": of_keys.diff()}
    pack = Packed(of_queries, None if block_table is not None or of_keys is of_queries else of_keys, restart=True)
    masks = [pack, *_window(causal, window_size)]
    bias = _alibi(alibi_slopes)
    if alibi_slopes is not None and alibi_slopes.dim() == 2:
        bias = _alibi_by_sequence(alibi_slopes, of_queries, q.shape[0], max(max_seqlen_q, max_seqlen_k))
    out, lse = _attend(heads, masks, bias, softmax_scale, softcap, return_attn_probs, backend, **options)
    return out[0] if lse is None else (out[0], lse[0], out.new_empty(0))


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    backend: str = "auto",
) -> _Result:
    """`flash_attn_varlen_func` on a (tokens, 2, Hkv, D) `kv`."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    k, v = _unpacked("kv", kv, 4)
    arguments = q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options
    return flash_attn_varlen_func(*arguments, backend=backend)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    backend: str = "auto",
) -> _Result:
    """`flash_attn_varlen_func` on a (tokens, 3, H, D) `qkv`."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    q, k, v = _unpacked("qkv", qkv, 4)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options, backend=backend)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    backend: str = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    """Writes `k` and `v` into the caches at `cache_seqlens`, and attends to all that those then hold. No gradient.

    The caches are (B, slots, Hkv, D), or with `block_table` (pages, page size, Hkv, D). `cache_batch_idx` picks each
    sample's row of them, and `cache_leftpad` its first slot. The rotary tables, (positions, dim / 2), turn `q` and `k`.
    """
    if num_splits != 0:
        raise UnsupportedError(f"num_splits must be 0, since our kernels divide the keys themselves; got {num_splits}")
    if block_table is not None and (cache_batch_idx is not None or cache_leftpad is not None):
        raise ValueError("block_table goes with neither cache_batch_idx nor cache_leftpad")
    if (k is None) != (v is None) or (k is not None and cache_seqlens is None):
        raise ValueError("k and v go together, and need cache_seqlens")
    if (rotary_cos is None) != (rotary_sin is None) or (rotary_cos is not None and k is None):
        raise ValueError("rotary_cos and rotary_sin go together, and need k and v")
    query, *caches = _heads(4, q=q, k_cache=k_cache, v_cache=v_cache)
    batch, page_size, window = q.shape[0], k_cache.shape[1], _window(causal, window_size)
    table = block_table
    if table is None:  # a plain cache's rows are pages too
        rows = torch.arange(batch, device=q.device) if cache_batch_idx is None else cache_batch_idx
        table = index_vector("cache_batch_idx", rows)[:, None]
    lengths: Any = table.shape[-1] * page_size if cache_seqlens is None else cache_seqlens
    if not isinstance(lengths, Tensor):
        lengths = torch.full((batch,), integer("cache_seqlens", lengths, 0), device=q.device)
    masks = window if cache_leftpad is None else [*window, Padding(page_size - cache_leftpad, side="left")]
    with torch.no_grad():
        if k is not None:
            new = _heads(4, k=k, v=v)
            positions = lengths[:, None] + torch.arange(k.shape[1], device=q.device)
            if rotary_cos is not None and rotary_sin is not None:
                # Without a window or causality, FlashAttention puts every query at the first new position.
                ahead = torch.arange(q.shape[1], device=q.device) * bool(window)
                query = turned(query, lengths[:, None] + ahead, rotary_cos, rotary_sin, rotary_interleaved)
                new[0] = turned(new[0], positions, rotary_cos, rotary_sin, rotary_interleaved)
            append(caches, new, table, positions)
            lengths = lengths + k.shape[1]
        options: dict[str, Any] = {"page_table": table, "key_lengths": lengths}
        bias = _alibi(alibi_slopes)
        out, lse = _attend(
            [query, *caches], masks, bias, softmax_scale, softcap, return_softmax_lse, backend, **options
        )
    return out if lse is None else (out, lse)


def _attend(
    heads: list[Tensor],
    masks: list[Mask],
    bias: Bias | None,
    scale: float | None,
    softcap: float,
    wants_lse: bool,
    backend: str,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    options |= {"mask": joined(masks) if masks else None, "bias": bias, "scale": scale, "backend": backend}
    result = attention(*heads, softcap=None if softcap == 0 else softcap, return_lse=bool(wants_lse), **options)  # type: ignore[call-overload]
    out, lse = result if wants_lse else (result, None)
    # FlashAttention's output can be viewed as (B, T, H · D), and its LSE is +inf where a row sees no key.
    return out.transpose(1, 2).contiguous(), None if lse is None else lse.masked_fill(lse == -torch.inf, torch.inf)


def _heads(dims: int, **tensors: Any) -> list[Tensor]:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor) or tensor.dim() != dims:
            layout = "(tokens, heads, head dim)" if dims == 3 else "(batch, length, heads, head dim)"
            raise ValueError(f"{name} must be {layout}, got {describe(tensor)}")
    return [(tensor[None] if dims == 3 else tensor).transpose(1, 2) for tensor in tensors.values()]


def _unpacked(name: str, packed: Tensor, dims: int) -> tuple[Tensor, ...]:
    if not isinstance(packed, Tensor) or packed.dim() != dims or packed.shape[-3] != len(name):
        raise ValueError(f"{name} must have {dims} dims and end in ({len(name)}, H, D), got {describe(packed)}")
    return packed.unbind(-3)


def _window(causal: bool, window_size: tuple[int, int]) -> list[Mask]:
    left, right = (None if integer("window_size", size) < 0 else size for size in window_size)
    return [Window(left, 0 if causal else right)] if causal or left is not None or right is not None else []


def _alibi(slopes: Tensor | None) -> Bias | None:
    if slopes is not None and not isinstance(slopes, Tensor):
        raise TypeError(f"alibi_slopes must be a float tensor, got {describe(slopes)}")
    return None if slopes is None else ALiBi(slopes.detach())


def _alibi_by_sequence(slopes: Tensor, boundaries: Tensor, tokens: int, reach: int) -> Bias:
    """Each query's slope gates a table of distances."""
    if slopes.shape[0] != boundaries.shape[0] - 1:
        raise ValueError(f"alibi_slopes must have a row for each sequence, got shape {tuple(slopes.shape)}")
    sequences = torch.bucketize(
        torch.arange(tokens, device=slopes.device), boundaries[1:-1].to(slopes.device), right=True
    )
    distances = torch.arange(-reach, reach + 1, device=slopes.device, dtype=slopes.dtype).abs()
    return DistanceBias(-distances[None], gate=slopes.detach()[sequences].t()[None])


def _check_training(deterministic: bool, return_attn_probs: bool, dropout_p: float, *inputs: Tensor) -> None:
    if return_attn_probs and dropout_p:
        raise UnsupportedError("return_attn_probs with dropout_p asks for the dropout mask, which no backend keeps")
    may_vary = deterministic and torch.is_grad_enabled() and not torch.are_deterministic_algorithms_enabled()
    if may_vary and any(isinstance(x, Tensor) and x.requires_grad and not x.is_cpu for x in inputs):
        raise UnsupportedError("deterministic=True needs torch.use_deterministic_algorithms(True) on this device")

"""The products of each query with a table's entry for each key, as in Transformer-XL."""

from typing import Any

import torch
from torch import Tensor

from .._tracing import is_traced_size

_ALIGNMENT = 8  # cuBLAS's fast kernels need rows of whole 16-byte pieces


def relative_scores(query: Tensor, table: Tensor, entries: int | Tensor, k_len: int) -> Tensor:
    """(B, H, Tq, Tk): query[i] · table[n], with n clamped to the table. Shapes are as in `Term`.

    `entries` holds n, as (B or 1, 1, Tq, Tk). An int stands for n = j - i + entries.
    """
    q_len, last = query.shape[2], table.shape[1] - 1
    if isinstance(entries, Tensor) and not is_traced_size(entries):
        products, entries = _products(query, table), entries.clamp(0, last)
        if torch.jit.is_tracing():  # whose sizes `broadcast_shapes` would take for constants
            products = torch.broadcast_tensors(products, entries[..., :1])[0]
            return products.gather(3, torch.broadcast_tensors(entries, products[..., :1])[0])
        batch, heads = torch.broadcast_shapes(products.shape[:2], entries.shape[:2])
        return products.expand(batch, heads, -1, -1).gather(3, entries.expand(batch, heads, -1, -1))
    width = q_len + k_len + 1
    if not _is_recorded():
        width += -width % _ALIGNMENT
    first: Any = entries - q_len
    rows = torch.arange(first, first + width, device=table.device).clamp(0, last)
    return _by_key(_products(query, table.index_select(1, rows)), k_len)


def _is_recorded() -> bool:
    """A graph must serve other lengths and strides."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def _products(query: Tensor, table: Tensor) -> Tensor:
    """(B, H, Tq, N), contiguous within a head."""
    (batch, heads, q_len, head_dim), columns = query.shape, table.permute(0, 2, 3, 1)
    if head_dim == 1:
        return (query * columns.contiguous()).contiguous()
    if table.shape[0] > 1 or (heads == 1 and table.shape[2] > 1):
        return query @ columns
    # One product for each head, so that the table is not copied for each sample.
    by_head = query.transpose(0, 1).reshape(heads, batch * q_len, head_dim)
    products = torch.bmm(by_head, columns[0].expand(heads, -1, -1))
    return products.view(heads, batch, q_len, table.shape[1]).transpose(0, 1)


def _by_key(products: Tensor, k_len: int) -> Tensor:
    """Row i has key j in column Tq - i + j. So rows that are one element shorter line the keys up, with no copy."""
    outer, inner, q_len, width = products.shape
    if _is_recorded():
        return products.flatten(2)[:, :, q_len:].reshape(outer, inner, q_len, width - 1)[..., :k_len]
    # The same view, whose backward pass fills one tensor where two slices would fill two.
    strides = (*products.stride()[:2], width - 1, 1)
    return products.as_strided((outer, inner, q_len, k_len), strides, products.storage_offset() + q_len)

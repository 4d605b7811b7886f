"""The position term of Transformer-XL's scores, as a bias."""

import torch
from torch import Tensor

from ..kernels.bias_levels import row_levels
from ..masks._lowered import LoweredMask

_ALIGNMENT = 8  # cuBLAS's fast kernels need rows of whole 16-byte pieces


def position_bias(
    query: Tensor, table: Tensor, first_diagonal: int, k_len: int, bias: Tensor | None, mask: LoweredMask
) -> Tensor:
    """(B, H, Tq, Tk): query[i] · table[j - i - first_diagonal], plus `bias` less its level under `mask`.

    `query` is (B, H, Tq, D) and `table` (B or 1, n, H, D). Diagonals beyond the table get its nearest row.
    """
    batch, heads, q_len, head_dim = query.shape
    width = q_len + k_len + 1
    if not torch.compiler.is_compiling():
        width += -width % _ALIGNMENT
    first_row = -q_len - first_diagonal
    rows = torch.arange(first_row, first_row + width, device=table.device).clamp(0, table.shape[1] - 1)
    columns = table.index_select(1, rows).permute(0, 2, 3, 1)
    if table.shape[0] == 1:  # one product for each head, so that the table is not copied for each sample
        by_head = query.transpose(0, 1).reshape(heads, batch * q_len, head_dim)
        products = torch.bmm(by_head, columns[0]).view(heads, batch, q_len, width)
        scores = _by_key(products, k_len).transpose(0, 1)
    else:
        scores = _by_key(query @ columns, k_len)
    if bias is None:
        return scores
    # The sum would no longer be `finfo.min`, which hides a key.
    bias = bias.masked_fill(bias <= torch.finfo(bias.dtype).min, -torch.inf)
    bias = bias.to(torch.promote_types(bias.dtype, scores.dtype))
    if k_len > 0:
        bias = bias - row_levels(bias, mask.to_dense(q_len, k_len, query.device))
    return scores + bias


def _by_key(products: Tensor, k_len: int) -> Tensor:
    """Row i has key j in column Tq - i + j. So rows that are one element shorter line the keys up, with no copy."""
    outer, inner, q_len, width = products.shape
    if torch.compiler.is_compiling():
        return products.flatten(2)[:, :, q_len:].unflatten(2, (q_len, width - 1))[..., :k_len]
    # The same view, whose backward pass fills one tensor where two slices would fill two.
    strides = (*products.stride()[:2], width - 1, 1)
    return products.as_strided((outer, inner, q_len, k_len), strides, products.storage_offset() + q_len)

"""The block layout that keeps each block row's best-scoring key blocks. Nothing here reads a device value."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._checks import describe
from ..kernels.block_lists import capped_size, ceil_div, coarsened
from ._base import Mask, Union
from ._lowered import Extent, LoweredMask
from ._positions import Positional, positional_parts


def top_k_layout(query: Tensor, key: Tensor, count: int, block_shape: tuple[int, int], mask: Mask | None) -> Tensor:
    _check_heads(query, key)
    for part in [] if mask is None else mask._parts():
        if isinstance(part, Union) and any(isinstance(leaf, Positional) for leaf in part._leaves()):
            raise ValueError(f"top_k cannot find the diagonal of {part!r}; give it one side, and join the other after")
    (batch, heads, q_len, head_dim), key_heads, k_len = query.shape, key.shape[1], key.shape[2]
    rows, columns, device = capped_size(block_shape[0], q_len), capped_size(block_shape[1], k_len), query.device
    lowered = LoweredMask() if mask is None else mask._lower(Extent(batch, heads, q_len, k_len, device))
    lowered = lowered.without_union(k_len)
    shape = (batch, heads, ceil_div(q_len, rows), ceil_div(k_len, columns))
    if query.numel() == 0 or key.numel() == 0:
        return torch.zeros(shape, dtype=torch.bool, device=device)

    start, end = torch.broadcast_tensors(*lowered.key_intervals(q_len, k_len, device))
    start, end = _in_blocks(start, 1, rows), _in_blocks(end, 1, rows)  # (B or 1, block rows, rows)
    is_live = start < end
    block_start = torch.arange(shape[3], device=device) * columns
    first = start.masked_fill(~is_live, k_len + columns).amin(2, keepdim=True)
    last = end.masked_fill(~is_live, 0).amax(2, keepdim=True)
    reachable = ((block_start + columns > first) & (block_start < last))[:, None]
    required = _nearest_blocks(lowered, start, end, q_len, k_len, columns)
    pooled_rows = is_live
    hides_the_future = any(part._reach()[1] is not None for part in positional_parts(mask))
    if hides_the_future:
        # The rows of a block share one choice, so it may depend only on what the first of them knows.
        pooled_rows = is_live & (is_live.cumsum(2) == 1)
        required = required | (block_start + columns >= (end * pooled_rows).sum(2, keepdim=True))
    for grid, grid_rows, grid_columns in _grids(lowered):
        reachable = reachable & coarsened(coarsened(grid, 2, grid_rows, rows, q_len), 3, grid_columns, columns, k_len)

    real_keys = lowered.keys.contains(k_len)
    if real_keys is None:
        real_keys = torch.ones(1, k_len, dtype=torch.bool, device=device)
    pooled_query = _block_means(query, pooled_rows).reshape(batch, key_heads, -1, head_dim)
    scores = (pooled_query @ _block_means(key, _in_blocks(real_keys, 1, columns)).mT).reshape(shape)
    scores = scores.masked_fill(required[:, None], torch.inf).masked_fill(~reachable, -torch.inf)
    best = scores.topk(min(count, shape[3]), sorted=False).indices
    return required[:, None].expand(shape).scatter(3, best, True) & reachable


def _check_heads(query: Tensor, key: Tensor) -> None:
    for name, tensor in (("query", query), ("key", key)):
        if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
            raise TypeError(f"{name} must be a float tensor, got {describe(tensor)}")
        if tensor.dim() != 4:
            raise ValueError(f"{name} must be 4-D (batch, heads, length, head dim), got shape {tuple(tensor.shape)}")
    batch, heads, _, head_dim = query.shape
    if key.shape[0] != batch or key.shape[3] != head_dim or key.shape[1] == 0 or heads % key.shape[1]:
        raise ValueError(f"key must be ({batch}, a divisor of {heads}, length, {head_dim}), got {tuple(key.shape)}")
    if key.device != query.device:
        raise ValueError(f"key must be on the query's device, {query.device}, got {key.device}")


def _grids(mask: LoweredMask) -> list[tuple[Tensor, int, int]]:
    grids = [] if mask.dense is None else [(mask.dense, 1, 1)]
    return grids if mask.blocks is None else [*grids, (mask.blocks.layout, mask.blocks.rows, mask.blocks.columns)]


def _in_blocks(tensor: Tensor, dim: int, size: int) -> Tensor:
    """Splits `dim` into (blocks, size), filling the last block with zeros."""
    blocks = ceil_div(tensor.shape[dim], size)
    padding = (0, 0) * (tensor.dim() - 1 - dim) + (0, blocks * size - tensor.shape[dim])
    return F.pad(tensor, padding).unflatten(dim, (blocks, size))


def _block_means(heads: Tensor, included: Tensor) -> Tensor:
    """(B, H, blocks, D) means of the tokens that are `included`, (B or 1, blocks, size). The others may hold NaN."""
    included = included[:, None, :, :, None]
    tokens = torch.where(included, _in_blocks(heads.detach(), 2, included.shape[3]), 0)
    return tokens.sum(3, dtype=torch.promote_types(heads.dtype, torch.float32)) / included.sum(3).clamp(min=1)


def _nearest_blocks(mask: LoweredMask, start: Tensor, end: Tensor, q_len: int, k_len: int, columns: int) -> Tensor:
    """Where the rows of a block see different keys, the block of each row's nearest one, so that none is left blind."""
    key_blocks = ceil_div(k_len, columns)
    nearest = start.new_zeros(*start.shape[:2], key_blocks + 1, dtype=torch.bool)
    if mask.min_diagonal is not None or mask.max_diagonal is not None or not mask.rows.is_open():
        position = torch.arange(start.shape[1] * start.shape[2], device=start.device) + (k_len - q_len)
        block = position.view(start.shape[1:]).clamp(start, end - 1) // columns
        nearest = nearest.scatter(2, torch.where(start < end, block, key_blocks), True)
    return nearest[:, :, :key_blocks]

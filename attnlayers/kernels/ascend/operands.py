"""Tensors in the form that the kernels read: contiguous, and padded to whole tiles."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..block_lists import GRAIN
from ..broadcasts import unexpanded


def padded_length(length: int) -> int:
    return (length + GRAIN - 1) // GRAIN * GRAIN


def padded(tensor: Tensor, *sizes: int) -> Tensor:
    """Contiguous, with its last dims grown to `sizes` by zeros."""
    growth = [amount for dim, size in enumerate(reversed(sizes), 1) for amount in (0, size - tensor.shape[-dim])]
    return (F.pad(tensor, growth) if any(growth) else tensor).contiguous()


def padded_vector(tensor: Tensor) -> Tensor:
    return padded(tensor, padded_length(tensor.shape[-1]))


def padded_matrix(tensor: Tensor, dim: int) -> Tensor:
    return padded(tensor, padded_length(tensor.shape[2]), dim)


def bias_plane(bias: Tensor | None, device: torch.device) -> Tensor:
    if bias is None:
        return torch.zeros(1, 1, GRAIN, GRAIN, dtype=torch.float32, device=device)
    bias = unexpanded(bias)
    return _plane(bias.float().masked_fill(bias <= torch.finfo(bias.dtype).min, -torch.inf))


def mask_plane(mask: Tensor | None, device: torch.device) -> Tensor:
    if mask is None:
        return torch.ones(1, 1, GRAIN, GRAIN, dtype=torch.int8, device=device)
    return _plane(unexpanded(mask).to(torch.int8))


def _plane(plane: Tensor) -> Tensor:
    """A single row or column becomes one tile's worth, which the kernels read over and over."""
    rows, columns = (GRAIN if size == 1 else size for size in plane.shape[2:])
    return padded(plane.expand(-1, -1, rows, columns), padded_length(rows), padded_length(columns))


def key_reach(row_start: Tensor, row_end: Tensor) -> Tensor:
    """(B, query grains, 2): from which grain of keys to before which each grain of queries may see.

    Takes padded float32 (B, Tq) intervals. A grain that sees nothing gets an empty range.
    """
    is_empty = row_start >= row_end
    start, end = row_start.masked_fill(is_empty, torch.inf), row_end.masked_fill(is_empty, 0)
    end = end.unflatten(1, (-1, GRAIN)).amax(2)
    start = start.unflatten(1, (-1, GRAIN)).amin(2).minimum(end)
    return torch.stack([(start / GRAIN).floor(), (end / GRAIN).ceil()], 2)


def transposed_reach(reach: Tensor, key_grains: int) -> Tensor:
    """(B, key grains, 2): the range of query grains that reach each grain of keys."""
    keys = torch.arange(key_grains, dtype=torch.float32, device=reach.device)[:, None]
    queries = torch.arange(reach.shape[1], dtype=torch.float32, device=reach.device)
    reaches = (reach[:, None, :, 0] <= keys) & (keys < reach[:, None, :, 1])
    end = torch.where(reaches, queries + 1, 0).amax(2)
    return torch.stack([torch.where(reaches, queries, torch.inf).amin(2).minimum(end), end], 2)

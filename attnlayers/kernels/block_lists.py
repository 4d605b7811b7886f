"""A block layout as the lists that kernels walk."""

from typing import NamedTuple

import torch
from torch import Tensor

# Every kernel's tiles divide this, so a list in multiples of it never splits a tile.
GRAIN = 128
_CUDA_GRAIN = 64  # for such blocks the CUDA kernels have smaller tiles


class BlockLists(NamedTuple):
    """For each row of blocks, the columns to visit. All are contiguous int32, with the layout's batch and heads."""

    counts: Tensor  # (B or 1, H or 1, rows)
    indices: Tensor  # (B or 1, H or 1, rows, columns): the first `counts` are the visible ones, ascending
    order: Tensor  # (B or 1, H or 1, rows): the rows, fullest first


class Blocks(NamedTuple):
    """Query i sees key j when layout[b, h, i // rows, j // columns].

    The lists are over blocks of the `listed_size` of each side. Unless `is_exact`, a listed block may
    be visible only in part, and the kernel must look into the layout as well.
    """

    layout: Tensor  # contiguous bool
    rows: int
    columns: int
    by_query: BlockLists
    by_key: BlockLists  # the transpose, for the backward pass

    @property
    def is_exact(self) -> bool:
        return is_listed_exactly(self.rows, self.columns, self.layout.device)


def ceil_div(length: int, size: int) -> int:
    return (length + size - 1) // size


def capped_size(block_size: int, length: int) -> int:
    """A size that cuts `length` tokens into the same blocks, and that tensors can be shaped by."""
    if block_size <= length:
        return block_size
    return length if length > 0 else 1


def listed_size(block_size: int, device: torch.device) -> int:
    return block_size if block_size % (_CUDA_GRAIN if device.type == "cuda" else GRAIN) == 0 else GRAIN


def is_listed_exactly(rows: int, columns: int, device: torch.device) -> bool:
    return listed_size(rows, device) == rows and listed_size(columns, device) == columns


def list_blocks(layout: Tensor, rows: int, columns: int, q_len: int | None = None, k_len: int | None = None) -> Blocks:
    """Builds both lists on the layout's device, reading nothing on the host.

    No listed block starts beyond the lengths, which default to all that the layout covers.
    """
    listed = _regrouped(_regrouped(layout, 2, rows, q_len), 3, columns, k_len)
    return Blocks(layout.contiguous(), rows, columns, _lists(listed), _lists(listed.mT))


def coarsened(layout: Tensor, dim: int, block_size: int, stretch: int, length: int) -> Tensor:
    """Along `dim`, whether each stretch of the `length` tokens touches a visible block."""
    start = torch.arange(ceil_div(length, stretch), device=layout.device) * stretch
    # The clamps also serve a dim that broadcasts.
    first, last = ((token // block_size).clamp(max=layout.shape[dim] - 1) for token in (start, start + stretch - 1))
    running = layout.cumsum(dim, dtype=torch.int32)
    return layout.index_select(dim, first) | (running.index_select(dim, last) > running.index_select(dim, first))


def _regrouped(layout: Tensor, dim: int, block_size: int, length: int | None) -> Tensor:
    if listed_size(block_size, layout.device) == block_size:
        return layout
    return coarsened(layout, dim, block_size, GRAIN, layout.shape[dim] * block_size if length is None else length)


def _lists(layout: Tensor) -> BlockLists:
    counts = layout.sum(3, dtype=torch.int32)
    indices = layout.to(torch.uint8).argsort(dim=3, descending=True, stable=True)
    order = counts.argsort(dim=2, descending=True, stable=True)
    return BlockLists(counts.contiguous(), indices.int().contiguous(), order.int().contiguous())

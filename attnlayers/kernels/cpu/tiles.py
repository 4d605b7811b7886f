"""Moves tiles between whole tensors and the small dense ones that a step works on."""

import math

import torch
from torch import Tensor

from ..block_lists import ceil_div


class Scratch:
    """Buffers that every step reuses: fresh memory would cost a page fault per 4 KiB."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._buffers: dict[str, Tensor] = {}
        self._views: dict[tuple[str, tuple[int, ...]], Tensor] = {}

    def take(self, name: str, *shape: int) -> Tensor:
        if (name, shape) not in self._views:
            size = math.prod(shape)
            if name not in self._buffers or self._buffers[name].numel() < size:
                self._views.clear()  # or they would keep the old buffer alive
                self._buffers[name] = torch.empty(size + size // 4, dtype=self._dtype)  # steps grow a little at a time
            self._views[name, shape] = self._buffers[name][:size].view(shape)
        return self._views[name, shape]

    def gather(self, name: str, tiles: Tensor, index: Tensor, jobs: int) -> Tensor:
        """Each job's share of the indexed tiles, end to end: (jobs, count · rows, width)."""
        (count,), (_, rows, width) = index.shape, tiles.shape
        torch.index_select(tiles, 0, index, out=self.take(name, count, rows, width))
        return self.take(name, jobs, count // jobs * rows, width)


def as_tiles(tensor: Tensor, rows: int, dtype: torch.dtype) -> Tensor:
    """(B, H, T, width) to a contiguous (B · H · tiles, rows, width), filled up with zeros."""
    batch, heads, length, width = tensor.shape
    if length % rows or tensor.dtype != dtype or not tensor.is_contiguous():
        padded = torch.empty(batch, heads, ceil_div(length, rows) * rows, width, dtype=dtype)
        padded[:, :, :length], padded[:, :, length:] = tensor, 0
        tensor = padded
    return tensor.view(-1, rows, width)


def from_tiles(tiles: Tensor, batch: int, heads: int, length: int, dtype: torch.dtype) -> Tensor:
    """The inverse of `as_tiles`. Detached, since autograd forbids writes to a function's result that is a view."""
    return tiles.view(batch, heads, -1, tiles.shape[2])[:, :, :length].to(dtype).contiguous().detach()


def plane_index(plane: Tensor, sample: Tensor, head: Tensor, rows: Tensor, columns: Tensor) -> tuple[Tensor, ...]:
    """Picks (n, rows or 1, columns or 1) from a 4-D bias or mask, given (n,), (n,), (n, rows) and (n, columns).

    Clamping serves both the dims that broadcast and the tiles that overhang the end.
    """
    indices = sample[:, None, None], head[:, None, None], rows[:, :, None], columns[:, None, :]
    return tuple(
        (index if size > 1 else index[:, :1, :1]).clamp(max=size - 1)
        for index, size in zip(indices, plane.shape, strict=True)
    )

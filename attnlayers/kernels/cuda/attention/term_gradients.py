"""Where the backward kernels sum a position term's gradients, and what is left to do after them."""

from typing import Any

import torch
from torch import Tensor

from ...block_lists import ceil_div
from ...operands import SLOPE, VECTORS, Operands
from ..jit.toolchain import properties_of
from . import structs
from .geometry import Grid
from .programs import Kernel
from .tensors import NO_VIEW, Buffer, Gradient

NO_TERM_GRADIENTS = structs.TermGradients(NO_VIEW, NO_VIEW, 0, 0)
_MOST_RANKS = 16  # bounds the memory of the slots


class TermGradients:
    """`kernel` is the one that owns the keys of `grid`, and `dim` its head dim."""

    def __init__(
        self, given: Operands, used: Operands, grid: Grid, kernel: Kernel, dim: int, deterministic: bool
    ) -> None:
        assert given.table is not None
        (batch, heads, q_len, _), k_len, tiling = given.query.shape, given.key.shape[2], kernel.layout.tiling
        self.kind, self.center, self.scale = given.term, given.center, given.term_scale
        self.shape, self.dtype = given.table.shape, given.table.dtype
        lowest = max(given.min_diagonal, 1 - q_len)
        self.diagonals = range(lowest, max(lowest, min(given.max_diagonal, k_len - 1)) + 1)

        # For deterministic sums, a launch takes only as many of a head's tiles as have slots of their own to add to.
        self.launches: list[range | None] = [None]
        slots = 1
        if deterministic:
            tiles, sms = grid.row_tiles(tiling.tile_k), properties_of(given.query.get_device()).multi_processor_count
            ranks = min(ceil_div(sms, batch * heads), _MOST_RANKS, tiles)
            self.launches = [range(first, min(first + ranks, tiles)) for first in range(0, tiles, ranks)]
            slots = ranks if self.kind == VECTORS else ranks * tiling.warps

        is_shared = not deterministic and self.shape[0] == 1 and given.term_offset is None
        width = len(self.diagonals) * (dim if self.kind == VECTORS else 1)
        self.by_diagonal = Buffer.contiguous(1 if is_shared else batch, heads, slots, width, torch.float32)
        self.query, self.gate, self.by_query = None, None, None
        if given.table_query is not None and used.table_query is not None:
            if self.kind == VECTORS:
                self.query = Gradient(given.table_query, used.table_query, heads)
            else:
                self.gate = Buffer.like(given.table_query, 1)
                self.by_query = Buffer.contiguous(batch, heads, slots, q_len, torch.float32)
        self.struct = structs.TermGradients(
            by_diagonal=self.by_diagonal.view("by_diagonal"),
            by_query=NO_VIEW if self.by_query is None else self.by_query.view("by_query"),
            first_diagonal=lowest,
            diagonals=len(self.diagonals),
        )

    def allocated(self, beside: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """What the kernels know as "by_diagonal", "by_query" and "grad_table_query". `beside` is float32."""
        by_query = None if self.by_query is None else beside.new_zeros(self.by_query.shape)
        written = None if self.query is None else beside.new_empty_strided(*self.query.written[:2], dtype=self.dtype)
        return beside.new_zeros(self.by_diagonal.shape), by_query, written

    def finished(
        self, offset: Tensor | None, by_diagonal: Any, by_query: Any, written: Any
    ) -> tuple[Tensor, Tensor | None]:
        """The gradients of the table and of the term's query."""
        grad_query = None if self.query is None else self.query.finished(written)
        if self.gate is not None:
            grad_query = by_query.new_empty_strided(*self.gate[:2])
            grad_query.copy_(by_query.sum(2)[..., None].sum_to_size(self.gate.shape))
        return self._folded(by_diagonal, offset), grad_query

    def _folded(self, by_diagonal: Tensor, offset: Tensor | None) -> Tensor:
        sums = by_diagonal.sum(2) if by_diagonal.shape[2] > 1 else by_diagonal[:, :, 0]
        sums = sums.unflatten(2, (len(self.diagonals), -1))[..., : self.shape[3]]
        first, end = self.diagonals.start + self.center, self.diagonals.stop + self.center
        if self.kind == VECTORS and offset is None and (first, end) == (0, self.shape[2]):
            return (sums.sum_to_size(self.shape) * self.scale).to(self.dtype)  # each diagonal has an entry of its own
        entries = torch.arange(first, end, device=sums.device)[:, None]
        entries = entries if offset is None else entries - offset[:, None, None, None]
        if self.kind == SLOPE:
            return (sums * -entries.abs()).sum_to_size(self.shape)
        table = sums.new_zeros(*sums.shape[:2], *self.shape[2:])
        table.scatter_add_(2, entries.clamp(0, self.shape[2] - 1).expand(sums.shape), sums)
        table = table.sum_to_size(self.shape)
        return table if self.kind != VECTORS else (table * self.scale).to(self.dtype)

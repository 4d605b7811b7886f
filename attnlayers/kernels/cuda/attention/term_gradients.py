"""Where the backward kernels sum a position term's gradients, and what is left to do after them."""

import torch
from torch import Tensor

from ...block_lists import ceil_div
from ...operands import SLOPE, VECTORS, Operands
from . import structs
from .tensors import NO_VIEW, Buffer

NO_TERM_GRADIENTS = structs.TermGradients(NO_VIEW, NO_VIEW, 0, 0)
_MOST_RANKS = 16  # bounds the memory of the slots


def ordered_launches(row_tiles: int, batch_heads: int, sms: int) -> list[range]:
    """Splits a head's row tiles into launches. Within one, each tile has slots of its own to add to."""
    ranks = min(ceil_div(sms, batch_heads), _MOST_RANKS)
    return [range(first, min(first + ranks, row_tiles)) for first in range(0, row_tiles, ranks)]


class TermGradients:
    """`ranks` is the most row tiles in one of the `ordered_launches`, or None if any may add to the same sums."""

    def __init__(self, given: Operands, head_dim: int, warps: int, ranks: int | None) -> None:
        assert given.table is not None
        (batch, heads, q_len, _), k_len = given.query.shape, given.key.shape[2]
        self.kind, self.center, self.scale = given.term, given.center, given.term_scale
        self.shape, self.dtype = given.table.shape, given.table.dtype
        lowest = max(given.min_diagonal, 1 - q_len)
        self.diagonals = range(lowest, max(lowest, min(given.max_diagonal, k_len - 1)) + 1)
        slots = 1 if ranks is None else ranks if self.kind == VECTORS else ranks * warps
        is_shared = ranks is None and self.shape[0] == 1 and given.term_offset is None
        width = len(self.diagonals) * (head_dim if self.kind == VECTORS else 1)
        self.by_diagonal = Buffer.contiguous(1 if is_shared else batch, heads, slots, width, torch.float32)
        is_gated = self.kind != VECTORS and given.table_query is not None
        self.by_query = Buffer.contiguous(batch, heads, slots, q_len, torch.float32) if is_gated else None
        self.struct = structs.TermGradients(
            by_diagonal=self.by_diagonal.view("by_diagonal"),
            by_query=NO_VIEW if self.by_query is None else self.by_query.view("by_query"),
            first_diagonal=lowest,
            diagonals=len(self.diagonals),
        )

    def of_table(self, by_diagonal: Tensor, offset: Tensor | None) -> Tensor:
        sums = by_diagonal.sum(2) if by_diagonal.shape[2] > 1 else by_diagonal[:, :, 0]
        sums = sums.unflatten(2, (len(self.diagonals), -1))[..., : self.shape[3]]
        first, end = self.diagonals.start + self.center, self.diagonals.stop + self.center
        entries = torch.arange(first, end, device=sums.device)[:, None]
        entries = entries if offset is None else entries - offset[:, None, None, None]
        if self.kind == SLOPE:
            return (sums * -entries.abs()).sum_to_size(self.shape)
        table = sums.new_zeros(*sums.shape[:2], *self.shape[2:])
        table.scatter_add_(2, entries.clamp(0, self.shape[2] - 1).expand(sums.shape), sums)
        table = table.sum_to_size(self.shape)
        return (
            table
            if self.kind != VECTORS
            else torch.mul(table, self.scale, out=torch.empty_like(table, dtype=self.dtype))
        )

    @staticmethod
    def of_gate(by_query: Tensor, gate: Tensor) -> Tensor:
        result = gate.new_empty_strided(*Buffer.like(gate, 1)[:2])
        return result.copy_(by_query.sum(2)[..., None].sum_to_size(gate.shape))

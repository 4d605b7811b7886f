"""The lists of the tiles in which a bool mask shows anything. Each pass makes its own, at its kernel's tile size."""

import torch

from ...block_lists import ceil_div
from ..jit.launch import Launches
from ..jit.structs import Address
from . import structs
from .geometry import Grid
from .programs import Kernel, step_program
from .tensors import Buffer, end_pointer, view


class TileLists:
    """Adds the launches that fill them to a pass, which allocates `buffer` as "tile_lists"."""

    def __init__(self, launches: Launches, architecture: int) -> None:
        self.launches, self.architecture = launches, architecture
        self.buffer: Buffer | None = None

    def visibility(self, grid: Grid, kernel: Kernel) -> structs.Visibility:
        """For that kernel, which must be launched after this call."""
        mask, intervals, (tile_q, tile_k) = grid.operands.dense, grid.intervals, kernel.layout.tiling[:2]
        if not grid.lists_mask or mask is None:
            return grid.visibility
        plane, (height, width) = view("dense", mask), (tile_k, tile_q) if grid.is_transposed else (tile_q, tile_k)
        batch, heads = mask.shape[0] if plane.batch_stride else 1, mask.shape[1] if plane.head_stride else 1
        rows, columns = ceil_div(intervals.row_count, height), ceil_div(intervals.column_count, width)
        start, lists = 0 if self.buffer is None else self.buffer.shape[0], batch * heads * rows
        self.buffer = Buffer.flat(start + lists * (1 + columns), torch.int32)
        counts, indices = Address("tile_lists", 4 * start), Address("tile_lists", 4 * (start + lists))

        is_aligned = (mask.data_ptr() | plane.batch_stride | plane.head_stride | plane.row_stride) % 16 == 0
        piece_shift = (tile_k // 16 - is_aligned).bit_length()
        is_packed = intervals.packed_heads > 1  # then a row's number is not its query's
        listing = structs.ListTiles(
            mask=plane,
            mask_end=end_pointer("dense", mask),
            counts=counts,
            indices=indices,
            heads=heads,
            listed_rows=rows,
            listed_columns=columns,
            min_diagonal=intervals.min_diagonal - intervals.row_count * is_packed,
            max_diagonal=intervals.max_diagonal,
            q_len=grid.operands.query.shape[2],
            k_len=grid.operands.k_len,
            tile_q=tile_q,
            tile_k=tile_k,
            rows_are_keys=grid.is_transposed,
            piece_shift=piece_shift,
            lanes=32 if plane.row_stride else max(1, 2**piece_shift // 4),
        )
        program = step_program(structs.ListTiles, kernel.family, self.architecture, grid.operands.query.dtype)
        self.launches.add(program, lists, listing)
        blocks = structs.Blocks(
            counts=counts,
            indices=indices,
            batch_stride=heads if batch > 1 else 0,
            head_stride=int(heads > 1),
            listed_rows=rows,
            listed_columns=columns,
            listed_height=height,
            listed_width=width,
        )
        return structs.Visibility(intervals=intervals, blocks=blocks)

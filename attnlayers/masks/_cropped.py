"""A mask over a rectangle of the scores, for code that computes attention piece by piece."""

import torch
from torch import Tensor

from ..kernels.block_lists import Blocks, ceil_div
from ._base import Mask
from ._layout import Layout, lower_layouts
from ._lowered import Extent, LoweredMask, Span


class Lowered(Mask):
    """Hands `attention` a mask that is lowered already. Its maker vouches that it fits the call."""

    def __init__(self, lowered: LoweredMask) -> None:
        self.lowered = lowered

    def _lower(self, extent: Extent) -> LoweredMask:
        return self.lowered


def cropped_plane(plane: Tensor, rows: slice, keys: slice) -> Tensor:
    """A view of a 4-D bias or mask, whose broadcast dims stay as they are."""
    return plane[:, :, rows if plane.shape[2] > 1 else slice(None), keys if plane.shape[3] > 1 else slice(None)]


def cropped(mask: LoweredMask, rows: slice, keys: slice) -> Lowered:
    """What these rows see of these keys, with both counted from 0. The slices must lie within the scores."""
    q_len, k_len, shift = rows.stop - rows.start, keys.stop - keys.start, rows.start - keys.start

    def within(span: Span, part: slice) -> Span:
        return Span(*(None if bound is None else bound.clamp(part.start, part.stop) - part.start for bound in span))

    lowest = -q_len if mask.min_diagonal is None else mask.min_diagonal + shift
    highest = k_len if mask.max_diagonal is None else mask.max_diagonal + shift
    dense = None if mask.dense is None else cropped_plane(mask.dense, rows, keys)
    pattern = LoweredMask() if mask.blocks is None else _cropped_blocks(mask.blocks, rows, keys)
    rest = LoweredMask(
        None if lowest <= 1 - q_len else min(lowest, k_len),
        None if highest >= k_len - 1 else max(highest, -q_len),
        within(mask.keys, keys),
        within(mask.queries, rows),
        within(Span(*(None if bound is None else bound[..., rows] for bound in mask.rows)), keys),
        dense=dense,
    )
    return Lowered(pattern.intersect(rest))


def _cropped_blocks(blocks: Blocks, rows: slice, keys: slice) -> LoweredMask:
    layout, height, width = blocks.layout, blocks.rows, blocks.columns
    if rows.start % height or keys.start % width:
        block_row = torch.arange(rows.start, rows.stop, device=layout.device) // height
        block_column = torch.arange(keys.start, keys.stop, device=layout.device) // width
        return LoweredMask(dense=layout.index_select(2, block_row).index_select(3, block_column))
    layout = layout[
        :, :, rows.start // height : ceil_div(rows.stop, height), keys.start // width : ceil_div(keys.stop, width)
    ]
    extent = Extent(None, None, rows.stop - rows.start, keys.stop - keys.start, layout.device)
    return LoweredMask(blocks=lower_layouts([Layout(layout, height, width)], extent))

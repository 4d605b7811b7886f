"""A block layout, and the lists made from it: once for each device and each set of layouts that it is joined with."""

import math
import operator
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..kernels.block_lists import GRAIN, Blocks, ceil_div, is_listed_exactly, list_blocks, listed_size
from ._indices import to_device
from ._lowered import Extent
from ._modes import Handover, holds_values, outside_inference_mode


class Layout:
    """A private copy that never changes, so that no list can go stale."""

    def __init__(self, visible: Tensor, rows: int, columns: int) -> None:
        self.rows, self.columns = rows, columns
        # These lists do not depend on the lengths. Made now, they are plain inputs of a compiled or captured graph.
        self.listed: Blocks | None = None
        with outside_inference_mode():
            self.visible = visible.clone(memory_format=torch.contiguous_format)
            if is_listed_exactly(rows, columns, visible.device):
                self.listed = list_blocks(self.visible, rows, columns)

    def check_fits(self, extent: Extent) -> None:
        batch, heads, query_blocks, key_blocks = self.visible.shape
        needed = (
            batch if extent.batch is None else extent.batch,
            heads if extent.heads is None else extent.heads,
            ceil_div(extent.q_len, self.rows),
            ceil_div(extent.k_len, self.columns),
        )
        broadcasts = (batch == 1 or batch == needed[0]) and (heads == 1 or heads == needed[1])
        if not broadcasts or query_blocks != needed[2] or key_blocks != needed[3]:
            raise ValueError(
                f"layout must have shape {needed} (its first two dims may be 1) for {extent.q_len} queries and "
                f"{extent.k_len} keys in blocks of {(self.rows, self.columns)}, got {tuple(self.visible.shape)}"
            )


class _Cache:
    """A tree with one level for each layout under `&`. A branch lives as long as all of its layouts."""

    def __init__(self) -> None:
        self.blocks: dict[tuple, tuple[Blocks, Handover]] = {}
        self.joined: WeakKeyDictionary[Layout, _Cache] = WeakKeyDictionary()


_CACHE = _Cache()


def lower_layouts(layouts: Sequence[Layout], extent: Extent) -> Blocks:
    """The blocks that all of the layouts show, on the extent's device.

    No block is longer than the length, rounded up to `GRAIN`.
    """
    for layout in layouts:
        layout.check_fits(extent)
    rows = _common_size([layout.rows for layout in layouts if layout.visible.shape[2] > 1], extent.q_len)
    columns = _common_size([layout.columns for layout in layouts if layout.visible.shape[3] > 1], extent.k_len)
    first, listed = layouts[0], layouts[0].listed
    if len(layouts) == 1 and listed is not None and first.visible.device == extent.device and listed.is_exact:
        if first.visible.shape[2] > 1 and first.visible.shape[3] > 1:
            return listed
        return Blocks(listed.layout, rows, columns, listed.by_query, listed.by_key)
    if torch.compiler.is_compiling():
        return _merged(layouts, rows, columns, extent)

    cache = _CACHE
    for layout in layouts:
        cache = cache.joined.get(layout) or cache.joined.setdefault(layout, _Cache())
    sides = ((extent.q_len, rows), (extent.k_len, columns))
    counts = [(ceil_div(length, size), ceil_div(length, listed_size(size, extent.device))) for length, size in sides]
    key = (extent.device, rows, columns, *counts)
    if (kept := cache.blocks.get(key)) is not None:
        kept[1].to_current_stream()
        return kept[0]
    with outside_inference_mode():
        blocks = _merged(layouts, rows, columns, extent)
    if holds_values(blocks.by_query.counts):
        cache.blocks[key] = blocks, Handover([blocks.layout, *blocks.by_query, *blocks.by_key])
    return blocks


def _common_size(sizes: list[int], length: int) -> int:
    """The longest block that divides these, of the layouts that cut the length. A lone block's size says nothing."""
    if not sizes:
        return GRAIN * ceil_div(length, GRAIN) if length > 0 else GRAIN
    common = sizes[0]
    for size in sizes[1:]:
        # With dynamic shapes even a block size is symbolic, until `index` fixes it.
        common = math.gcd(operator.index(common), operator.index(size))
    return common


def _merged(layouts: Sequence[Layout], rows: int, columns: int, extent: Extent) -> Blocks:
    def refined(layout: Layout) -> Tensor:
        visible = to_device(layout.visible, extent, torch.bool)
        for dim, length, size, fine in (
            (2, extent.q_len, layout.rows, rows),
            (3, extent.k_len, layout.columns, columns),
        ):
            if visible.shape[dim] > 1 and size != fine:
                index = torch.arange(ceil_div(length, fine), device=extent.device) // (size // fine)
                visible = visible.index_select(dim, index)
        return visible

    visible = refined(layouts[0])
    for layout in layouts[1:]:
        visible = visible & refined(layout)
    return list_blocks(visible, rows, columns, extent.q_len, extent.k_len)

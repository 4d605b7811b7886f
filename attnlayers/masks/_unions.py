"""The union of two lowered masks. It keeps the parts' intervals where it can, and so takes linear memory."""

import torch

from ..kernels.operands import MOST_PARTS
from ._lowered import Extent, LoweredMask, Span


def union_of(first: LoweredMask, second: LoweredMask, extent: Extent) -> LoweredMask | None:
    """None hides nothing."""
    sides = first, second
    if any(side.is_band() and side.min_diagonal is None and side.max_diagonal is None for side in sides):
        return None
    if all(_is_rows(side) for side in sides):
        parts = _parts(first, extent) + _parts(second, extent)
        if len(parts) <= MOST_PARTS:
            return of_intervals(parts, extent)
    left, right = (side.to_dense(extent.q_len, extent.k_len, extent.device) for side in sides)
    assert left is not None and right is not None
    return LoweredMask(dense=left | right)


def of_intervals(parts: list[Span], extent: Extent) -> LoweredMask:
    """No part's bound may decrease from one row to the next. The backward kernels rely on that."""
    given = [(part.start, 0) for part in parts] + [(part.end, extent.k_len) for part in parts]
    bounds = [torch.full((1, 1), fill, device=extent.device) if bound is None else bound for bound, fill in given]
    stacked = torch.stack(torch.broadcast_tensors(*bounds)).expand(-1, -1, extent.q_len)
    return LoweredMask(rows=Span(stacked[: len(parts)], stacked[len(parts) :]))


def _is_rows(mask: LoweredMask) -> bool:
    return mask.keys.is_open() and mask.queries.is_open() and mask.blocks is None and mask.dense is None


def _parts(mask: LoweredMask, extent: Extent) -> list[Span]:
    start, end = mask.rows_within_diagonals(extent.q_len, extent.device)
    if start is None or end is None or not mask.is_union():
        return [Span(start, end)]
    return [Span(start[part], end[part]) for part in range(start.shape[0])]

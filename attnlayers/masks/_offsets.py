"""Where a call's queries stand among its keys, and how far from there they may see."""

import torch
from torch import Tensor

from ._base import Mask
from ._cached import CacheSlots
from ._indices import is_readable
from ._lengths import Packed
from ._lowered import Extent
from ._positions import Positional, placed, positional_parts


def _frame(mask: Mask | Tensor | None) -> CacheSlots | Packed | None:
    for part in mask._parts() if isinstance(mask, Mask) else []:
        if isinstance(part, (CacheSlots, Packed)) and part._is_frame:
            return part
    return None


def query_offset(mask: Mask | Tensor | None, extent: Extent, offset: int | Tensor | None = None) -> int | Tensor:
    """What to add to i for the key that query i lines up with: an int, or (B or 1, Tq or 1).

    `offset` is a part's own. It follows the cache or the restarting sequences in `mask`, but no other part.
    """
    frame = _frame(mask)
    return placed(offset, extent) if frame is None else frame._placed(offset, extent)


def term_offset(mask: Mask | Tensor | None, extent: Extent, offset: int | Tensor | None) -> int | Tensor:
    """The same for a position term, which also follows the offset that the mask was given."""
    leaves = mask._leaves() if isinstance(mask, Mask) else []
    for leaf in leaves:
        if isinstance(leaf, Packed):
            leaf._warn_if_apart(extent)
    offsets = [leaf.offset for leaf in leaves if isinstance(leaf, Positional)]
    given = [other for other in offsets if other is not None]
    if given and offset is not None and not any(is_same(offset, other) for other in given):
        raise ValueError(f"a position term's offset, {offset!r}, conflicts with that of the mask {mask!r}")
    if given and offset is None:
        offset, frame = given[0], _frame(mask)
        default = None if frame is not None else extent.k_len - extent.q_len
        if isinstance(frame, CacheSlots) or not all(is_same(offset, default if o is None else o) for o in offsets):
            raise ValueError(f"the offsets in the mask {mask!r} conflict, so give the position term its own offset")
    return query_offset(mask, extent, offset)


def is_same(first: int | Tensor, second: int | Tensor | None) -> bool:
    """As far as the host can tell."""
    if not isinstance(first, Tensor) and not isinstance(second, Tensor):
        return second is not None and first == second
    if not isinstance(first, Tensor) or not isinstance(second, Tensor):
        return False
    return first is second or (is_readable(first) and is_readable(second) and first.tolist() == second.tolist())


def visible_diagonals(mask: Mask | Tensor | None, q_len: int, k_len: int) -> tuple[int, int]:
    """Bounds on j - i over what the mask shows, from what the host knows. They cross if it shows nothing."""
    lowest, highest, frame = 1 - q_len, k_len - 1, _frame(mask)
    if isinstance(frame, Packed) and frame.key_cu_seqlens is not None:
        return lowest, highest
    extent = Extent(None, None, q_len, k_len, torch.device("cpu"))
    for part in positional_parts(mask):
        offset = part.offset if isinstance(part.offset, Tensor) else query_offset(mask, extent, part.offset)
        if not isinstance(offset, Tensor):
            behind, ahead = part._reach()
            lowest = lowest if behind is None else max(lowest, offset - behind)
            highest = highest if ahead is None else min(highest, offset + ahead)
    return lowest, highest


def visible_distances(mask: Mask | Tensor | None, behind: int, ahead: int) -> tuple[int, int]:
    """Narrows how far a query may see behind and ahead of its own position, wherever that is."""
    for part in positional_parts(mask):
        if part.offset is None:
            left, right = part._reach()
            behind = behind if left is None else min(behind, left)
            ahead = ahead if right is None else min(ahead, right)
    return behind, ahead

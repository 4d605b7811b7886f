"""Other libraries' (B, Tk) padding masks as structure."""

import torch
from torch import Tensor

from .._torch_private import are_transforms_active
from ..masks._indices import is_readable
from ..masks._lowered import LoweredMask, Span


def can_read(values: Tensor, *, may_wait: bool = False) -> bool:
    """Whether the code may branch on the values: `vmap` forbids it, and a trace would keep the branch for good."""
    is_at_hand = is_readable(values) or (may_wait and not values.is_meta)
    return is_at_hand and not are_transforms_active() and not torch.jit.is_tracing()


def lower_key_padding(visible: Tensor, *, may_wait: bool = False) -> LoweredMask:
    """The span from each sample's first visible key to its last, which lets the kernels skip the padding.

    Nothing forbids holes in such a mask, so it also stays as a dense row unless the host can see that it has none.
    The host looks at a mask on a device only with `may_wait`.
    """
    if visible.numel() == 0:
        return LoweredMask()
    readable = can_read(visible, may_wait=may_wait)
    return LoweredMask() if readable and visible.all() else key_spans(visible, readable=readable)


def key_spans(visible: Tensor, *, readable: bool) -> LoweredMask:
    start = visible.to(torch.uint8).argmax(1)
    end = (visible * torch.arange(1, visible.shape[1] + 1, device=visible.device)).amax(1)
    has_no_holes = readable and torch.equal(visible.sum(1), end - start)
    return LoweredMask(keys=Span(start, end), dense=None if has_no_holes else visible[:, None, None])

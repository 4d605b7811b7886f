"""Other libraries' padding masks as structure."""

import torch
from torch import Tensor

from .._checks import as_score_plane, check_fits_scores
from .._torch_private import are_transforms_active
from ..masks._indices import is_readable
from ..masks._lowered import LoweredMask, Span


def can_read(values: Tensor, *, may_wait: bool = False) -> bool:
    """Whether the code may branch on the values: `vmap` forbids it, and a trace would keep the branch for good."""
    is_at_hand = is_readable(values) or (may_wait and not values.is_meta and not torch.jit.is_tracing())
    return is_at_hand and not are_transforms_active()


def lower_key_padding(visible: Tensor, *, may_wait: bool = False) -> LoweredMask:
    """The span from each sample's first visible key to its last, which lets the kernels skip the padding.

    Nothing forbids holes in such a mask, so it also stays as a dense row unless the host can see that it has none.
    The host looks at a mask on a device only with `may_wait`.
    """
    if visible.numel() == 0:
        return LoweredMask()
    readable = can_read(visible, may_wait=may_wait)
    return LoweredMask() if readable and visible.all() else key_spans(visible, readable=readable)


def lower_padded_plane(visible: Tensor, scores: tuple[int, int, int, int]) -> LoweredMask:
    """The padding of the keys and of the queries in a mask that broadcasts to the (B, H, Tq, Tk) scores.

    The mask stays beside them unless the host can see, without waiting, that it hides nothing else.
    """
    plane = as_score_plane("attention_mask", visible)
    check_fits_scores("attention_mask", visible, scores, visible.device)
    batch, _, q_len, k_len = scores
    real_keys, real_queries = plane.any((1, 2)).expand(batch, k_len), plane.any((1, 3)).expand(batch, q_len)
    keys, queries = lower_key_padding(real_keys), lower_key_padding(real_queries)
    is_only_padding = (
        can_read(plane)
        and keys.dense is None
        and queries.dense is None
        and bool((plane == (real_queries[:, None, :, None] & real_keys[:, None, None])).all())
    )
    return LoweredMask(keys=keys.keys, queries=queries.keys, dense=None if is_only_padding else plane)


def key_spans(visible: Tensor, *, readable: bool) -> LoweredMask:
    start = visible.to(torch.uint8).argmax(1)
    end = (visible * torch.arange(1, visible.shape[1] + 1, device=visible.device)).amax(1)
    has_no_holes = readable and torch.equal(visible.sum(1), end - start)
    return LoweredMask(keys=Span(start, end), dense=None if has_no_holes else visible[:, None, None])

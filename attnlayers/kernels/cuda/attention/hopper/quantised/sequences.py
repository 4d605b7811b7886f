"""Which keys may share a mean and scales. Every mask that packs sequences shows that in its rows' intervals."""

import torch
from torch import Tensor


def key_sequences(row_start: Tensor | None, row_end: Tensor | None, k_len: int) -> Tensor:
    """For each key, the start and the end of its run of keys that overlapping intervals join; empty outside them all.

    The bounds are `Operands`', one of them at least. The result is int32, (B or 1, Tk, 2).
    """
    given = row_end if row_start is None else row_start
    assert given is not None
    start = torch.zeros_like(given) if row_start is None else row_start.clamp(0, k_len)
    end = torch.full_like(given, k_len) if row_end is None else row_end.clamp(0, k_len)
    is_empty = start >= end
    start, end = start.masked_fill(is_empty, k_len), end.masked_fill(is_empty, 0)
    if given.dim() == 3:
        start, end = start.amin(0), end.amax(0)
    # reach[j] is the furthest end among the rows that start before key j.
    reach = start.new_zeros(start.shape[0], k_len + 2).scatter_reduce_(1, start + 1, end, "amax").cummax(1).values
    keys = torch.arange(k_len, device=given.device)
    runs = (reach[:, :k_len] <= keys).cumsum(1)
    first, last = (torch.searchsorted(runs, runs, out_int32=True, right=right) for right in (False, True))
    return torch.stack([first, last.where(reach[:, 1:-1] > keys, first)], 2)

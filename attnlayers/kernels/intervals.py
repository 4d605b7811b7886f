"""Row intervals, transposed for the backward pass."""

import torch
from torch import Tensor


def queries_of_keys(
    row_start: Tensor | None, row_end: Tensor | None, k_len: int
) -> tuple[Tensor | None, Tensor | None]:
    """From the keys that each query sees, (B or 1, Tq), to the queries that see each key, (B or 1, Tk).

    Those are an interval too, because no mask's bounds decrease from one query to the next. None is an open side.
    A union's parts are transposed one by one.
    """

    if (either := row_end if row_start is None else row_start) is None:
        return None, None
    keys = torch.arange(k_len, device=either.device)

    def rows_up_to_each_key(bounds: Tensor | None) -> Tensor | None:
        if bounds is None:
            return None
        return torch.searchsorted(bounds.contiguous(), keys.expand(*bounds.shape[:-1], -1).contiguous(), right=True)

    return rows_up_to_each_key(row_end), rows_up_to_each_key(row_start)

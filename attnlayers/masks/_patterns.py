"""Block layouts that depend on positions only."""

import torch
from torch import Tensor

from ..kernels.block_lists import capped_size, ceil_div

_LONGEST = 2**61  # positions are int64, and a few of them are added up
_MOST_BLOCKS = 2**36


def local_global_random_layout(
    q_len: int,
    k_len: int,
    block_shape: tuple[int, int],
    local_blocks: int,
    global_blocks: int,
    random_blocks: int,
    num_heads: int,
    generator: torch.Generator | None,
    device: torch.device | str | None,
) -> Tensor:
    longest = max(q_len, k_len)  # not each side's own length, since a query may stand before the first key
    rows, columns = capped_size(block_shape[0], longest), capped_size(block_shape[1], longest)
    count = num_heads * max(1, ceil_div(q_len, rows)) * max(1, ceil_div(k_len, columns))
    if longest > _LONGEST or count > _MOST_BLOCKS:
        raise ValueError(
            f"the layout is too large: {num_heads} heads, {q_len} queries and {k_len} keys in blocks of {block_shape}"
        )
    local_blocks, global_blocks = min(local_blocks, 2 * longest), min(global_blocks, longest)
    row = torch.arange(ceil_div(q_len, rows), device=device)[:, None]
    column = torch.arange(ceil_div(k_len, columns), device=device)
    first = (row * rows + (k_len - q_len)) // columns
    last = (((row + 1) * rows).clamp(max=q_len) + (k_len - q_len - 1)) // columns
    is_local = torch.maximum(first - column, column - last) <= local_blocks
    layout = (is_local | (row < global_blocks) | (column < global_blocks)).expand(1, num_heads, -1, -1)
    if random_blocks == 0:
        return layout
    draws = torch.rand(layout.shape, generator=generator, device=device if generator is None else generator.device)
    chosen = draws.to(layout.device).masked_fill(layout, -1).topk(min(random_blocks, column.shape[0])).indices
    return layout.scatter(3, chosen, True)

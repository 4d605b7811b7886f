"""Block layouts to and from other libraries' formats. These run once, so they read and check device values."""

from typing import Any

import torch
from einops import reduce
from torch import Tensor

from .._checks import describe, integer
from ..kernels.block_lists import capped_size, ceil_div

_NO_BLOCK = 65535  # fills up the rows of the sabi format
_SCORES_AT_ONCE = 2**22


def _scattered(indices: Tensor, is_used: Tensor, key_blocks: int) -> Tensor:
    layout = indices.new_zeros(*indices.shape[:-1], key_blocks + 1, dtype=torch.bool)
    return layout.scatter_(-1, torch.where(is_used, indices.long(), key_blocks), True)[..., :key_blocks]


def layout_from_indices(indices: Tensor, num_key_blocks: int) -> Tensor:
    if not isinstance(indices, Tensor) or indices.is_floating_point() or indices.is_complex():
        raise TypeError(f"indices must be an integer tensor, got {describe(indices)}")
    if indices.dtype == torch.bool:
        raise TypeError("indices must be an integer tensor, got a bool one; a layout goes to BlockSparse(layout)")
    if indices.dim() != 4:
        raise ValueError(f"indices must be (B or 1, H or 1, query blocks, n), got {tuple(indices.shape)}")
    if (key_blocks := integer("num_key_blocks", num_key_blocks, 0)) > _NO_BLOCK:
        raise ValueError(f"num_key_blocks must be at most {_NO_BLOCK}, which marks unused entries; got {key_blocks}")
    indices = indices.long()
    is_used = (indices >= 0) & (indices < key_blocks)
    if not torch.compiler.is_compiling() and (wrong := (~is_used & (indices != _NO_BLOCK)).nonzero()).shape[0]:
        place = wrong[0].tolist()
        raise ValueError(
            f"indices must lie between 0 and {key_blocks - 1}, or be {_NO_BLOCK} for an unused entry; "
            f"got {indices[tuple(place)].item()} at {place}"
        )
    return _scattered(indices, is_used, key_blocks)


def layout_to_indices(layout: Tensor) -> Tensor:
    if (key_blocks := layout.shape[3]) > _NO_BLOCK:
        raise ValueError(f"uint16 indices can name at most {_NO_BLOCK} key blocks, but the layout has {key_blocks}")
    width = int(layout.sum(3).max()) if layout.numel() else 0
    column = torch.arange(key_blocks, dtype=torch.int32, device=layout.device)
    return torch.where(layout, column, _NO_BLOCK).sort(3).values[..., :width].to(torch.uint16).contiguous()


def layout_from_block_mask(block_mask: Any) -> Tensor:
    from torch.nn.attention.flex_attention import BlockMask  # it imports the compiler

    if not isinstance(block_mask, BlockMask):
        raise TypeError(f"block_mask must be a FlexAttention BlockMask, got {describe(block_mask)}")
    query_blocks, key_blocks = map(ceil_div, block_mask.seq_lengths, block_mask.BLOCK_SIZE)

    def listed(counts: Tensor, indices: Tensor) -> Tensor:
        is_used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
        layout = _scattered(indices, is_used & (indices < key_blocks), key_blocks)
        return layout[(None,) * (4 - layout.dim())][:, :, :query_blocks]

    layout = listed(block_mask.kv_num_blocks, block_mask.kv_indices)
    rows, columns = map(capped_size, block_mask.BLOCK_SIZE, block_mask.seq_lengths)
    for blocks in layout.nonzero().split(max(1, _SCORES_AT_ONCE // (rows * columns))):
        if blocks.numel():
            layout[blocks.unbind(1)] = _is_shown(block_mask, blocks, rows, columns)
    if block_mask.full_kv_num_blocks is None or block_mask.full_kv_indices is None:
        return layout
    return layout | listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices)


def _is_shown(block_mask: Any, blocks: Tensor, rows: int, columns: int) -> Tensor:
    """Whether `mask_mod` shows each of the (n, 4) blocks that FlexAttention lists as partial, such as the last ones."""
    from torch.nn.attention.flex_attention import create_mask

    q_len, k_len = block_mask.seq_lengths
    sample, head, block_row, block_column = blocks.unbind(1)

    def within_block(n: Tensor, _: Tensor, i: Tensor, j: Tensor) -> Tensor:
        row, column = block_row[n] * rows + i, block_column[n] * columns + j
        return block_mask.mask_mod(sample[n], head[n], row.clamp(max=q_len - 1), column.clamp(max=k_len - 1))

    visible = create_mask(within_block, blocks.shape[0], 1, rows, columns, blocks.device)
    is_shown, is_touched = (reduce(visible, "block 1 row column -> block", how) for how in ("all", "any"))
    if (split := blocks[is_touched & ~is_shown]).shape[0]:
        raise ValueError(
            f"block_mask must show or hide whole blocks of {block_mask.BLOCK_SIZE}, but its mask_mod splits the "
            f"block at {split[0].tolist()}; build it from the block pattern alone, and join the rest with &, as in "
            "BlockSparse.from_block_mask(block_mask) & Causal()"
        )
    return is_shown

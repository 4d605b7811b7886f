"""What the Triton kernels share: which tiles to visit, and the scores of one.

Every operand is contiguous and padded to whole tiles, so no load or store needs a mask. Positions are compared as
float32, because the 910B's vector unit does not order integers.
"""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, but a length of 1 or of a multiple of 16 compiles no kernel of its own."""
    return triton.jit(function, do_not_specialize=list(inspect.signature(function).parameters))


@triton.jit
def tile_at(tensor: tl.tensor, first_row: tl.tensor, ROWS: tl.constexpr, DIM: tl.constexpr) -> tl.tensor:
    return tensor + first_row * DIM + tl.arange(0, ROWS)[:, None] * DIM + tl.arange(0, DIM)[None, :]


@triton.jit
def plane_tile_at(
    plane: tl.tensor, row: tl.tensor, column: tl.tensor, width: tl.tensor, TILE_Q: tl.constexpr, TILE_K: tl.constexpr
) -> tl.tensor:
    return plane + (row * width + column) + tl.arange(0, TILE_Q)[:, None] * width + tl.arange(0, TILE_K)[None, :]


@triton.jit
def broadcast_row(
    sample: tl.tensor, head: tl.tensor, row: tl.tensor, samples: tl.tensor, heads: tl.tensor, rows: tl.tensor
) -> tl.tensor:
    """The flat row in a (samples, heads, rows, ...) tensor that repeats along any dim where it is too short."""
    return ((sample % samples) * heads + head % heads).to(tl.int64) * rows + row % rows


@triton.jit
def steps_within(
    reach: tl.tensor, listed: tl.tensor, count: tl.tensor, tiles_per_block: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The steps to take, a step being one tile of the listed blocks; and 1 if they are real, else 0.

    The blocks ascend, so their tiles from reach[0] to before reach[1] are a run of steps. An empty run becomes one step
    that the caller hides, because the 910B's compiler leaves it to a loop's first product to clear the accumulator.
    """
    first_tile = tl.load(reach)
    end_tile = tl.load(reach + 1)
    first_step = 0
    end_step = 0
    for position in range(count):
        block_start = tl.load(listed + position) * tiles_per_block
        first_step += tl.minimum(tl.maximum(first_tile - block_start, 0), tiles_per_block)
        end_step += tl.minimum(tl.maximum(end_tile - block_start, 0), tiles_per_block)
    is_real = tl.minimum(tl.maximum(end_step - first_step, 0), 1)
    return first_step * is_real, tl.maximum(end_step * is_real, 1), is_real


@triton.jit
def tile_of_step(listed: tl.tensor, step: tl.tensor, tiles_per_block: tl.tensor, is_real: tl.tensor) -> tl.tensor:
    return (tl.load(listed + step // tiles_per_block) * tiles_per_block + step % tiles_per_block) * is_real


@triton.jit
def hide_outside(scores: tl.tensor, start: tl.tensor, end: tl.tensor, column: tl.tensor) -> tl.tensor:
    columns = tl.arange(0, scores.shape[1]).to(tl.float32)[None, :] + column.to(tl.float32)
    scores = tl.where(columns >= start[:, None], scores, float("-inf"))
    return tl.where(columns < end[:, None], scores, float("-inf"))


@triton.jit
def shown(scores: tl.tensor, mask_tile: tl.tensor) -> tl.tensor:
    return tl.where(tl.load(mask_tile).to(tl.float16) > 0, scores, float("-inf"))


@triton.jit
def apply_planes(scores: tl.tensor, bias_tile: tl.tensor, mask_tile: tl.tensor, level: tl.tensor) -> tl.tensor:
    return shown(scores + (tl.load(bias_tile) - level[:, None]), mask_tile)


@triton.jit
def is_kept(query_seeds: tl.tensor, key_seeds: tl.tensor, drop_below: tl.tensor) -> tl.tensor:
    """Dropout's draw: a hash of the query's random seed and the key's, uniform over int32."""
    bits = query_seeds[:, None] + key_seeds[None, :]
    bits = (bits ^ (bits >> 16)) * 0x2F6B5A4D
    bits = (bits ^ (bits >> 15)) * 0x5C93D1A7
    return bits.to(tl.float32) >= drop_below

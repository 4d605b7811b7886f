"""The kernel that finds each row's largest visible bias. The others subtract it, lest it round the scores away."""

import triton.language as tl

from .tiles import broadcast_row, hide_outside, kernel, plane_tile_at, shown, steps_within, tile_of_step


@kernel
def bias_levels(
    RowStart: tl.tensor, RowEnd: tl.tensor, Level: tl.tensor,
    Reach: tl.tensor, Counts: tl.tensor, Indices: tl.tensor, Bias: tl.tensor, Mask: tl.tensor,
    first_job: tl.int32, heads: tl.int32, q_len: tl.int32,
    list_samples: tl.int32, list_heads: tl.int32, list_rows: tl.int32, list_width: tl.int32,
    tiles_per_list: tl.int32, tiles_per_block: tl.int32,
    bias_samples: tl.int32, bias_heads: tl.int32, bias_rows: tl.int32, bias_width: tl.int32,
    mask_samples: tl.int32, mask_heads: tl.int32, mask_rows: tl.int32, mask_width: tl.int32,
    TILE_Q: tl.constexpr, TILE_K: tl.constexpr,
) -> None:  # fmt: skip
    job = first_job + tl.program_id(0)
    tiles = q_len // TILE_Q
    tile, sample, head = job % tiles, job // tiles // heads, job // tiles % heads
    row = tile * TILE_Q
    rows = tl.arange(0, TILE_Q)

    list_row = broadcast_row(sample, head, tile // tiles_per_list, list_samples, list_heads, list_rows)
    listed = Indices + list_row * list_width
    reach = Reach + 2 * (sample * tiles + tile)
    first_step, end_step, is_real = steps_within(reach, listed, tl.load(Counts + list_row), tiles_per_block)

    start = tl.load(RowStart + (sample.to(tl.int64) * q_len + row) + rows)
    end = tl.load(RowEnd + (sample.to(tl.int64) * q_len + row) + rows) * is_real.to(tl.float32)
    bias_row = broadcast_row(sample, head, row, bias_samples, bias_heads, bias_rows)
    mask_row = broadcast_row(sample, head, row, mask_samples, mask_heads, mask_rows)
    level = tl.full([TILE_Q], float("-inf"), tl.float32)

    for step in range(first_step, end_step):
        column = tile_of_step(listed, step, tiles_per_block, is_real) * TILE_K
        bias = tl.load(plane_tile_at(Bias, bias_row, column % bias_width, bias_width, TILE_Q, TILE_K))
        mask = plane_tile_at(Mask, mask_row, column % mask_width, mask_width, TILE_Q, TILE_K)
        level = tl.maximum(level, tl.max(hide_outside(shown(bias, mask), start, end, column), 1))

    tl.store(Level + job.to(tl.int64) * TILE_Q + rows, level)

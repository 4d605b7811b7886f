"""The forward kernel: one program for each tile of queries, with an online softmax."""

import triton.language as tl

from .tiles import (
    apply_planes,
    broadcast_row,
    hide_outside,
    is_kept,
    kernel,
    plane_tile_at,
    steps_within,
    tile_at,
    tile_of_step,
)


@kernel
def attention_forward(
    Query: tl.tensor, Key: tl.tensor, Value: tl.tensor, RowStart: tl.tensor, RowEnd: tl.tensor,
    Sinks: tl.tensor, Out: tl.tensor, RowMax: tl.tensor, Total: tl.tensor,
    Reach: tl.tensor, Counts: tl.tensor, Indices: tl.tensor,
    Bias: tl.tensor, Level: tl.tensor, Mask: tl.tensor, QuerySeeds: tl.tensor, KeySeeds: tl.tensor,
    first_job: tl.int32, heads: tl.int32, group: tl.int32, q_len: tl.int32, k_len: tl.int32,
    list_samples: tl.int32, list_heads: tl.int32, list_rows: tl.int32, list_width: tl.int32,
    tiles_per_list: tl.int32, tiles_per_block: tl.int32,
    bias_samples: tl.int32, bias_heads: tl.int32, bias_rows: tl.int32, bias_width: tl.int32,
    mask_samples: tl.int32, mask_heads: tl.int32, mask_rows: tl.int32, mask_width: tl.int32,
    scale: float, drop_below: float, kept_scale: float,
    DIM: tl.constexpr, TILE_Q: tl.constexpr, TILE_K: tl.constexpr, EXTRAS: tl.constexpr,
) -> None:  # fmt: skip
    job = first_job + tl.program_id(0)
    tiles = q_len // TILE_Q
    tile, sample, head = job % tiles, job // tiles // heads, job // tiles % heads
    row = tile * TILE_Q
    flat_row = job.to(tl.int64) * TILE_Q
    first_key = (job // tiles // group).to(tl.int64) * k_len
    rows = tl.arange(0, TILE_Q)

    list_row = broadcast_row(sample, head, tile // tiles_per_list, list_samples, list_heads, list_rows)
    listed = Indices + list_row * list_width
    reach = Reach + 2 * (sample * tiles + tile)
    first_step, end_step, is_real = steps_within(reach, listed, tl.load(Counts + list_row), tiles_per_block)

    query = tl.load(tile_at(Query, flat_row, TILE_Q, DIM))
    start = tl.load(RowStart + (sample.to(tl.int64) * q_len + row) + rows)
    end = tl.load(RowEnd + (sample.to(tl.int64) * q_len + row) + rows) * is_real.to(tl.float32)
    sink = tl.load(Sinks + head * TILE_Q + rows)
    if EXTRAS:
        bias_row = broadcast_row(sample, head, row, bias_samples, bias_heads, bias_rows)
        mask_row = broadcast_row(sample, head, row, mask_samples, mask_heads, mask_rows)
        query_seeds = tl.load(QuerySeeds + flat_row + rows)
        level = tl.load(Level + flat_row + rows)
        sink -= level
    row_max = tl.maximum(sink, -3.4028234663852886e38)  # finite, so that a hidden score minus the maximum is no NaN
    total = tl.exp(sink - row_max)
    out = tl.zeros([TILE_Q, DIM], tl.float32)

    for step in range(first_step, end_step):
        column = tile_of_step(listed, step, tiles_per_block, is_real) * TILE_K
        key = tl.load(tile_at(Key, first_key + column, TILE_K, DIM))
        scores = tl.dot(query, tl.trans(key)) * scale
        if EXTRAS:
            bias = plane_tile_at(Bias, bias_row, column % bias_width, bias_width, TILE_Q, TILE_K)
            mask = plane_tile_at(Mask, mask_row, column % mask_width, mask_width, TILE_Q, TILE_K)
            scores = apply_planes(scores, bias, mask, level)
        scores = hide_outside(scores, start, end, column)
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        terms = tl.exp(scores - new_max[:, None])
        decay = tl.exp(row_max - new_max)
        total = total * decay + tl.sum(terms, 1)
        row_max = new_max
        if EXTRAS:
            key_seeds = tl.load(KeySeeds + ((job // tiles).to(tl.int64) * k_len + column) + tl.arange(0, TILE_K))
            terms = tl.where(is_kept(query_seeds, key_seeds, drop_below), terms, 0.0)
        value = tl.load(tile_at(Value, first_key + column, TILE_K, DIM))
        out = out * decay[:, None] + tl.dot(terms.to(value.dtype), value)

    out = tl.where(total[:, None] == 0, 0.0, out * (kept_scale / total)[:, None])
    tl.store(tile_at(Out, flat_row, TILE_Q, DIM), out.to(Out.dtype.element_ty))
    tl.store(RowMax + flat_row + rows, row_max)
    tl.store(Total + flat_row + rows, total)

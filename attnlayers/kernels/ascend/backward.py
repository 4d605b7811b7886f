"""The backward kernels. A program owns all that it writes, so there are no atomics and the result is repeatable.

A weight is exp(score - RowMax) · Share. The LSE alone would not do: beside a large row_max, float32 loses log(total).
"""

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
def attention_query_gradient(
    Query: tl.tensor, Key: tl.tensor, Value: tl.tensor, RowStart: tl.tensor, RowEnd: tl.tensor,
    OutGrad: tl.tensor, RowMax: tl.tensor, Share: tl.tensor, Shift: tl.tensor,
    QueryGrad: tl.tensor, ScoreGrad: tl.tensor, RowSum: tl.tensor,
    Reach: tl.tensor, Counts: tl.tensor, Indices: tl.tensor,
    Bias: tl.tensor, Level: tl.tensor, Mask: tl.tensor, QuerySeeds: tl.tensor, KeySeeds: tl.tensor,
    first_job: tl.int32, heads: tl.int32, group: tl.int32, q_len: tl.int32, k_len: tl.int32,
    list_samples: tl.int32, list_heads: tl.int32, list_rows: tl.int32, list_width: tl.int32,
    tiles_per_list: tl.int32, tiles_per_block: tl.int32,
    bias_samples: tl.int32, bias_heads: tl.int32, bias_rows: tl.int32, bias_width: tl.int32,
    mask_samples: tl.int32, mask_heads: tl.int32, mask_rows: tl.int32, mask_width: tl.int32,
    scale: float, drop_below: float, kept_scale: float, wants_score_grad: tl.int32,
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
    out_grad = tl.load(tile_at(OutGrad, flat_row, TILE_Q, DIM))
    start = tl.load(RowStart + (sample.to(tl.int64) * q_len + row) + rows)
    end = tl.load(RowEnd + (sample.to(tl.int64) * q_len + row) + rows) * is_real.to(tl.float32)
    row_max = tl.load(RowMax + flat_row + rows)
    share = tl.load(Share + flat_row + rows)
    shift = tl.load(Shift + flat_row + rows)
    if EXTRAS:
        bias_row = broadcast_row(sample, head, row, bias_samples, bias_heads, bias_rows)
        mask_row = broadcast_row(sample, head, row, mask_samples, mask_heads, mask_rows)
        query_seeds = tl.load(QuerySeeds + flat_row + rows)
        level = tl.load(Level + flat_row + rows)
    query_grad = tl.zeros([TILE_Q, DIM], tl.float32)
    row_sum = tl.zeros([TILE_Q], tl.float32)

    for step in range(first_step, end_step):
        column = tile_of_step(listed, step, tiles_per_block, is_real) * TILE_K
        key = tl.load(tile_at(Key, first_key + column, TILE_K, DIM))
        scores = tl.dot(query, tl.trans(key)) * scale
        if EXTRAS:
            bias = plane_tile_at(Bias, bias_row, column % bias_width, bias_width, TILE_Q, TILE_K)
            mask = plane_tile_at(Mask, mask_row, column % mask_width, mask_width, TILE_Q, TILE_K)
            scores = apply_planes(scores, bias, mask, level)
        weights = tl.exp(hide_outside(scores, start, end, column) - row_max[:, None]) * share[:, None]
        value = tl.load(tile_at(Value, first_key + column, TILE_K, DIM))
        weight_grad = tl.dot(out_grad, tl.trans(value))
        if EXTRAS:
            key_seeds = tl.load(KeySeeds + ((job // tiles).to(tl.int64) * k_len + column) + tl.arange(0, TILE_K))
            weight_grad = tl.where(is_kept(query_seeds, key_seeds, drop_below), weight_grad * kept_scale, 0.0)
        score_grad = weights * (weight_grad - shift[:, None])
        row_sum += tl.sum(score_grad, 1)
        if EXTRAS:  # noqa: SIM102, since only this one is decided at compile time
            if wants_score_grad != 0:
                tl.store(plane_tile_at(ScoreGrad, flat_row, column, k_len, TILE_Q, TILE_K), score_grad)
        query_grad += tl.dot(score_grad.to(key.dtype), key)

    tl.store(tile_at(QueryGrad, flat_row, TILE_Q, DIM), (query_grad * scale).to(QueryGrad.dtype.element_ty))
    tl.store(RowSum + flat_row + rows, row_sum)


@kernel
def attention_key_gradients(
    Query: tl.tensor, Key: tl.tensor, Value: tl.tensor, RowStart: tl.tensor, RowEnd: tl.tensor,
    OutGrad: tl.tensor, RowMax: tl.tensor, Share: tl.tensor, Shift: tl.tensor,
    KeyGrad: tl.tensor, ValueGrad: tl.tensor,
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
    """Writes float32 gradients for each query head, since heads that share keys may differ in their lists."""
    job = first_job + tl.program_id(0)
    tiles = k_len // TILE_K
    tile, sample, head = job % tiles, job // tiles // heads, job // tiles % heads
    column = tile * TILE_K
    flat_column = job.to(tl.int64) * TILE_K
    first_key = (job // tiles // group).to(tl.int64) * k_len
    rows = tl.arange(0, TILE_Q)

    list_row = broadcast_row(sample, head, tile // tiles_per_list, list_samples, list_heads, list_rows)
    listed = Indices + list_row * list_width
    reach = Reach + 2 * (sample * tiles + tile)
    first_step, end_step, is_real = steps_within(reach, listed, tl.load(Counts + list_row), tiles_per_block)

    key = tl.load(tile_at(Key, first_key + column, TILE_K, DIM))
    value = tl.load(tile_at(Value, first_key + column, TILE_K, DIM))
    if EXTRAS:
        key_seeds = tl.load(KeySeeds + flat_column + tl.arange(0, TILE_K))
    key_grad = tl.zeros([TILE_K, DIM], tl.float32)
    value_grad = tl.zeros([TILE_K, DIM], tl.float32)

    for step in range(first_step, end_step):
        row = tile_of_step(listed, step, tiles_per_block, is_real) * TILE_Q
        flat_row = (job // tiles).to(tl.int64) * q_len + row
        query = tl.load(tile_at(Query, flat_row, TILE_Q, DIM))
        scores = tl.dot(query, tl.trans(key)) * scale
        if EXTRAS:
            bias_row = broadcast_row(sample, head, row, bias_samples, bias_heads, bias_rows)
            mask_row = broadcast_row(sample, head, row, mask_samples, mask_heads, mask_rows)
            bias = plane_tile_at(Bias, bias_row, column % bias_width, bias_width, TILE_Q, TILE_K)
            mask = plane_tile_at(Mask, mask_row, column % mask_width, mask_width, TILE_Q, TILE_K)
            scores = apply_planes(scores, bias, mask, tl.load(Level + flat_row + rows))
        start = tl.load(RowStart + (sample.to(tl.int64) * q_len + row) + rows)
        end = tl.load(RowEnd + (sample.to(tl.int64) * q_len + row) + rows) * is_real.to(tl.float32)
        scores = hide_outside(scores, start, end, column)
        weights = (
            tl.exp(scores - tl.load(RowMax + flat_row + rows)[:, None]) * tl.load(Share + flat_row + rows)[:, None]
        )
        out_grad = tl.load(tile_at(OutGrad, flat_row, TILE_Q, DIM))
        weight_grad = tl.dot(out_grad, tl.trans(value))
        kept_weights = weights
        if EXTRAS:
            kept = is_kept(tl.load(QuerySeeds + flat_row + rows), key_seeds, drop_below)
            kept_weights = tl.where(kept, weights, 0.0)
            weight_grad = tl.where(kept, weight_grad * kept_scale, 0.0)
        score_grad = weights * (weight_grad - tl.load(Shift + flat_row + rows)[:, None])
        value_grad += tl.dot(tl.trans(kept_weights.to(query.dtype)), out_grad)
        key_grad += tl.dot(tl.trans(score_grad.to(query.dtype)), query)

    tl.store(tile_at(KeyGrad, flat_column, TILE_K, DIM), key_grad * scale)
    tl.store(tile_at(ValueGrad, flat_column, TILE_K, DIM), value_grad * kept_scale)

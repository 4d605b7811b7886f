"""The structs that all families' kernels take, under their C++ names. The headers explain the fields."""

from typing import NamedTuple

from ..jit.structs import Int64, Pointer, UInt32


class View(NamedTuple):
    data: Pointer
    batch_stride: Int64
    head_stride: Int64
    row_stride: Int64


class Span(NamedTuple):
    start: Pointer
    end: Pointer


class Intervals(NamedTuple):
    columns: Span
    rows: Span
    per_row: Span
    start_part_stride: Int64
    end_part_stride: Int64
    parts: int
    start_stride: int
    end_stride: int
    min_diagonal: int
    max_diagonal: int
    row_count: int
    column_count: int
    period: int
    packed_heads: int


class Blocks(NamedTuple):
    counts: Pointer = None
    indices: Pointer = None
    order: Pointer = None
    layout: Pointer = None
    batch_stride: int = 0
    head_stride: int = 0
    listed_rows: int = 0
    listed_columns: int = 0
    listed_height: int = 0
    listed_width: int = 0
    layout_size: int = 0
    layout_row_stride: int = 0
    layout_column_stride: int = 0
    layout_height: int = 0
    layout_width: int = 0


class Visibility(NamedTuple):
    intervals: Intervals
    blocks: Blocks


class PositionTerm(NamedTuple):
    table: View
    query: View
    offset: Pointer = None
    center: Int64 = 0
    offset_stride: int = 0
    entries: int = 0
    dim: int = 0
    ratio: float = 0


class Scoring(NamedTuple):
    bias: View
    mask: View
    bias_end: Pointer
    mask_end: Pointer
    parameter: float
    factor: float
    term: PositionTerm


class Dropout(NamedTuple):
    seed: Pointer
    threshold: UInt32
    keep_scale: float


class Divisor(NamedTuple):
    value: UInt32
    reciprocal: UInt32
    shift: UInt32


class TileScheduler(NamedTuple):
    next_work: Pointer
    work_tiles: int
    row_tiles: int
    first_head: int
    head_step: int
    first_rank: int
    leading: int
    full_groups: int
    work_per_group: Divisor
    heads_per_group: Divisor
    heads_in_last_group: Divisor
    heads: Divisor
    heads_per_key_head: Divisor
    splits: Divisor
    bundle: Divisor
    batch_size: int


class Outputs(NamedTuple):
    out: View
    residual: View
    sinks: Pointer
    lse: Pointer
    stats: Pointer
    partial_outputs: Pointer
    partial_stats: Pointer
    part_ranges: Pointer
    value_dim: int


class Workspace(NamedTuple):
    statistics: Pointer
    query_sums: Pointer
    statistics_blocks: int
    query_blocks: int
    query_columns: int


class TermGradients(NamedTuple):
    by_diagonal: View
    by_query: View
    first_diagonal: int
    diagonals: int


class PageTable(NamedTuple):
    entries: Pointer
    stride: int
    columns: int
    pages: int
    page_size: Divisor


class ForwardCall(NamedTuple):
    visibility: Visibility
    scoring: Scoring
    dropout: Dropout
    scheduler: TileScheduler
    outputs: Outputs
    pages: PageTable


class BackwardCall(NamedTuple):
    visibility: Visibility
    scoring: Scoring
    dropout: Dropout
    scheduler: TileScheduler
    workspace: Workspace
    grad_owned: View
    grad_value: View
    grad_bias: View
    grad_term: TermGradients
    head_dim: int
    value_dim: int
    scale: float


# The `Params` of the small kernels around the main ones.


class ListTiles(NamedTuple):
    mask: View
    mask_end: Pointer
    counts: Pointer
    indices: Pointer
    heads: int
    listed_rows: int
    listed_columns: int
    min_diagonal: int
    max_diagonal: int
    q_len: int
    k_len: int
    tile_q: int
    tile_k: int
    rows_are_keys: int
    piece_shift: int
    lanes: int


class MergeSplits(NamedTuple):
    outputs: Outputs
    scale: float
    splits: int
    heads: int
    rows: int
    period: int
    packed_heads: int
    flat_rows: int


class PrepareBackward(NamedTuple):
    workspace: Workspace
    out: View
    residual: View
    grad_out: View
    stats: Pointer
    grad_lse: Pointer
    counters: Pointer
    counter_count: int
    scale: float
    heads: int
    q_len: int
    value_dim: int


class FinishBackward(NamedTuple):
    workspace: Workspace
    grad_query: View
    scale: float
    heads: int
    q_len: int
    head_dim: int
    warps: int
    first_column: int
    columns: int

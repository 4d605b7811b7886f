"""The structs that follow from a call's sizes, in either pass: what each row sees, and which tile comes when."""

import functools

import torch
from torch import Tensor

from ...block_lists import GRAIN, ceil_div, is_listed_exactly, listed_size
from ...operands import SCALARS, SLOPE, VECTORS, Operands
from ...scoring import Scoring
from ..jit.structs import Address, Pointer
from ..jit.toolchain import properties_of
from . import structs
from .programs import Kernel
from .tensors import NO_VIEW, end_pointer, pointer, varies, view
from .variants import Term, Variant, padded_dim

# Lengths, diagonals and the numbers of work tiles are int32 in the kernels, and they add them to each other.
MAX_LENGTH = 2**30 - 2048

_OPEN = structs.Span(None, None)
_NO_BLOCKS = structs.Blocks()
_NO_PAGES = structs.PageTable(None, 0, 0, 0, structs.Divisor(1, 0, 0))
_NO_TERM = structs.PositionTerm(NO_VIEW, NO_VIEW)
_TERMS = {"": Term.NONE, SLOPE: Term.SLOPE, SCALARS: Term.SCALARS, VECTORS: Term.VECTORS}
_MOST_BUNDLES = 8  # in a group
_FEWEST_LISTED_COLUMNS = 384  # with fewer, there is too little to skip to pay for a launch


def variant_of(operands: Operands, architecture: int) -> Variant:
    dtype, bias, k_len, value_dim = operands.query.dtype, operands.bias, operands.k_len, operands.value.shape[3]
    layout, rows, term = operands.layout, operands.row_start, _TERMS[operands.term]
    sizes = operands.block_rows, operands.block_columns
    return Variant(
        architecture,
        dtype,
        head_dim=padded_dim(operands.query.shape[3], dtype),
        value_dim=padded_dim(value_dim, dtype),
        bias=varies(bias, k_len),
        bias_dtype=torch.float32 if bias is None else bias.dtype,
        mask=varies(operands.dense, k_len),
        transform=operands.scoring.functor,
        dropout=operands.dropout_p > 0,
        sparse=layout is not None,
        fine=layout is not None and any(listed_size(size, layout.device) % GRAIN for size in sizes),
        union=rows is not None and rows.dim() == 3,
        term=Term.GATED_SCALARS if term is Term.SCALARS and operands.table_query is not None else term,
        paged=operands.page_table is not None,
    )


def pending_scale(operands: Operands, variant: Variant) -> float:
    """As `Scoring::pending_scale`."""
    return 1.0 if variant.has_bias else operands.scoring.factor


def scoring(operands: Operands) -> structs.Scoring:
    bias, dense, plain = operands.bias, operands.dense, _without_planes(operands.scoring)
    if bias is None and dense is None and not operands.term:
        return plain
    return plain._replace(
        bias=view("bias", bias),
        mask=view("dense", dense),
        bias_end=end_pointer("bias", bias),
        mask_end=end_pointer("dense", dense),
        term=_position_term(operands),
    )


def _position_term(operands: Operands) -> structs.PositionTerm:
    table, offset = operands.table, operands.term_offset
    if table is None:
        return _NO_TERM
    return structs.PositionTerm(
        table=view("table", table),
        query=view("table_query", operands.table_query),
        offset=pointer("term_offset", offset),
        center=operands.center,
        offset_stride=0 if offset is None or offset.shape[0] == 1 else offset.stride(0),
        entries=table.shape[2],
        dim=table.shape[3],
        ratio=operands.term_scale / operands.scoring.factor if operands.term == VECTORS else 0,
    )


@functools.lru_cache(maxsize=64)
def _without_planes(of: Scoring) -> structs.Scoring:
    return structs.Scoring(NO_VIEW, NO_VIEW, None, None, parameter=of.parameter, factor=of.factor, term=_NO_TERM)


@functools.lru_cache(maxsize=64)
def dropout(rate: float) -> structs.Dropout:
    dropped = min(round(rate * 2**16), 2**16 - 1)
    # NaN is below nothing, so the smaller share is the one that is counted up from -inf, which is 0xFC00.
    below, negatives = min(dropped, 2**16 - dropped), 0x7C00
    threshold = (0xFC00 - below if below <= negatives else below - negatives - 1) | (below < dropped) << 31
    return structs.Dropout(seed=Address("seed") if rate else None, threshold=threshold, keep_scale=1 / (1 - rate))


@functools.lru_cache(maxsize=1024)
def divisor(value: int) -> structs.Divisor:
    shift = (value - 1).bit_length()
    return structs.Divisor(value=value, reciprocal=ceil_div(2 ** (31 + shift), value), shift=shift)


def page_table(operands: Operands) -> structs.PageTable:
    if (table := operands.page_table) is None:
        return _NO_PAGES
    pages, _, page_size, _ = operands.key.shape
    return structs.PageTable(Address("page_table"), table.stride(0), table.shape[1], pages, divisor(page_size))


def _span(name: str, start: Tensor | None, end: Tensor | None) -> structs.Span:
    if start is None and end is None:
        return _OPEN
    return structs.Span(start=pointer(f"{name}_start", start), end=pointer(f"{name}_end", end))


class Grid:
    """The scores as a kernel walks them. Its rows are queries; or, if `transposed`, keys."""

    def __init__(
        self, operands: Operands, variant: Variant, *, transposed: bool = False, packed_heads: int = 1
    ) -> None:
        self.operands, self.is_transposed, self.is_union = operands, transposed, variant.union
        columns = _span("key", operands.key_start, operands.key_end)
        rows = _span("query", operands.query_start, operands.query_end)
        row_count, column_count = operands.query.shape[2], operands.k_len
        lowest, highest = operands.min_diagonal, operands.max_diagonal
        start, end = operands.row_start, operands.row_end
        if transposed:
            columns, rows, row_count, column_count = rows, columns, column_count, row_count
            lowest, highest = -highest, -lowest
            start, end = end, start  # `queries_of_keys` makes each bound from the other, with the same batch
        period = row_count // packed_heads
        start_batch, end_batch = 1 if start is None else start.shape[-2], 1 if end is None else end.shape[-2]
        self.intervals = structs.Intervals(
            columns=columns,
            rows=rows,
            per_row=_span("column" if self.is_transposed else "row", start, end),
            start_part_stride=start_batch * period,
            end_part_stride=end_batch * period,
            parts=start.shape[0] if start is not None and variant.union else 1,
            start_stride=period if start_batch > 1 else 0,
            end_stride=period if end_batch > 1 else 0,
            min_diagonal=lowest,
            max_diagonal=highest,
            row_count=row_count,
            column_count=column_count,
            period=period,
            packed_heads=packed_heads,
        )
        self.blocks = _NO_BLOCKS if operands.layout is None else self._blocks(operands.layout)
        self.visibility = structs.Visibility(intervals=self.intervals, blocks=self.blocks)
        is_banded = lowest > 1 - period or highest < column_count - 1
        self.is_positional = is_banded or start is not None or end is not None  # what a row sees depends on its place
        is_padded = columns is not _OPEN or rows is not _OPEN
        self.lists_mask = variant.lists_mask and column_count >= _FEWEST_LISTED_COLUMNS
        self.is_listed = variant.sparse or self.lists_mask
        self.hides_tiles = self.is_positional or is_padded or self.is_listed

    def _blocks(self, layout: Tensor) -> structs.Blocks:
        batch, heads, layout_rows, layout_columns = layout.shape
        side, height, width = "query", self.operands.block_rows, self.operands.block_columns
        if self.is_transposed:
            side, height, width = "key", width, height
        listed_rows, listed_columns = getattr(self.operands, f"{side}_indices").shape[2:]
        return structs.Blocks(
            counts=Address(f"{side}_counts"),
            indices=Address(f"{side}_indices"),
            order=Address(f"{side}_order"),
            layout=None if is_listed_exactly(height, width, layout.device) else Address("layout"),
            batch_stride=heads if batch > 1 else 0,
            head_stride=int(heads > 1),
            listed_rows=listed_rows,
            listed_columns=listed_columns,
            listed_height=listed_size(height, layout.device),
            listed_width=listed_size(width, layout.device),
            layout_size=layout_rows * layout_columns,
            layout_row_stride=1 if self.is_transposed else layout_columns,
            layout_column_stride=layout_columns if self.is_transposed else 1,
            layout_height=height,
            layout_width=width,
        )

    def reach(self, rows: int = 1) -> int:
        """The most columns that so many neighbouring rows can see."""
        intervals = self.intervals
        lowest, highest = intervals.min_diagonal, intervals.max_diagonal
        seen = min(intervals.column_count, intervals.period + highest) - max(0, lowest)
        return max(0, min(seen, highest - lowest + rows))

    def row_tiles(self, tile_rows: int) -> int:
        if self.blocks is _NO_BLOCKS:
            return ceil_div(self.intervals.row_count, tile_rows)
        return self.blocks.listed_rows * self.blocks.listed_height // tile_rows

    def schedule(
        self,
        kernel: Kernel,
        heads: range,
        counter: Pointer,
        *,
        splits: int = 1,
        ranks: range | None = None,
        bundle: int = 1,
    ) -> tuple[int, structs.TileScheduler]:
        """How many blocks to launch, and their scheduler, which may use `counter`.

        They take `heads` of the batch × heads, and `ranks` of each one's row tiles, by default all. With a `bundle`,
        each of `heads` is the first of so many.
        """
        query, key, value = self.operands[:3]
        card, heads_per_key_head = properties_of(query.get_device()), query.shape[1] // key.shape[1]
        tiling = kernel.layout.tiling
        row_tiles = self.row_tiles(tiling.tile_k if self.is_transposed else tiling.tile_q)
        first_rank, rank_count = (0, row_tiles) if ranks is None else (ranks.start, len(ranks))
        blocks = work_tiles = rank_count * splits * len(heads)
        if kernel.family.is_persistent:
            blocks = min(work_tiles, card.multi_processor_count * tiling.resident_blocks)
        heads_per_group = 1
        if self.is_positional or self.is_listed:
            # As many heads as keep what streams past in L2, of which each half of the chip caches its own copy.
            head_bytes = self.intervals.column_count * (key.shape[3] + value.shape[3]) * key.element_size()
            head_bytes = 2 * bundle * head_bytes if self.is_transposed else head_bytes // heads_per_key_head
            heads_per_group = max(1, min(card.L2_cache_size // 3 // max(1, head_bytes), len(heads)))
            if bundle > 1:
                # Its longest tile takes so long that it needs two waves of others beside it, as far as L2 allows.
                wanted = max(heads_per_group, min(ceil_div(2 * card.multi_processor_count, row_tiles), _MOST_BUNDLES))
                heads_per_group = ceil_div(len(heads), max(1, len(heads) // wanted))
        full_groups, left_over = divmod(len(heads), heads_per_group)
        return blocks, structs.TileScheduler(
            next_work=counter if work_tiles > blocks and self.hides_tiles else None,
            work_tiles=work_tiles,
            row_tiles=row_tiles,
            first_head=heads.start,
            head_step=heads.step,
            first_rank=first_rank,
            leading=splits * len(heads) * self.is_union,
            full_groups=full_groups,
            work_per_group=divisor(heads_per_group * (rank_count - self.is_union) * splits or 1),
            heads_per_group=divisor(heads_per_group),
            heads_in_last_group=divisor(left_over or 1),
            heads=divisor(query.shape[1]),
            heads_per_key_head=divisor(heads_per_key_head),
            splits=divisor(splits),
            bundle=divisor(bundle),
            batch_size=query.shape[0],
        )

"""One attention call as the operators take it, and the structs that describe it to any of the kernels."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..block_lists import listed_size
from . import params
from .operands import address, as_plane, end_address, varies, view, with_aligned_rows
from .toolchain import architecture_of
from .variants import Target, Variant, padded_dim

# Lengths, diagonals and job numbers are int32 in the kernels, and they add them to each other.
MAX_LENGTH = 2**30 - 2048

_SPANS = "key_start", "key_end", "query_start", "query_end", "row_start", "row_end"
_NO_BLOCKS = bytes(params.BLOCKS.size)

card = functools.cache(torch.cuda.get_device_properties)
_architecture = functools.cache(architecture_of)


class Arguments(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    sinks: Tensor | None
    mask: Tensor | None
    scale: float  # positive
    softcap: float | None
    dropout_p: float
    portable: bool  # whether to take the mma.sync family even on Hopper
    min_diagonal: int
    max_diagonal: int
    key_start: Tensor | None  # these four are int64, (B,)
    key_end: Tensor | None
    query_start: Tensor | None
    query_end: Tensor | None
    row_start: Tensor | None  # int64, (B or 1, Tq)
    row_end: Tensor | None
    layout: Tensor | None = None  # from here on, a flattened `Blocks`
    block_rows: int = 0
    block_columns: int = 0
    query_counts: Tensor | None = None
    query_indices: Tensor | None = None
    query_order: Tensor | None = None
    key_counts: Tensor | None = None
    key_indices: Tensor | None = None
    key_order: Tensor | None = None

    def variant(self) -> Variant:
        dtype, bias, (_, _, k_len, value_dim) = self.query.dtype, self.bias, self.value.shape
        return Variant(
            Target.for_call(_architecture(self.query.get_device()), dtype, self.portable),
            dtype,
            padded_dim(self.query.shape[3], dtype),
            padded_dim(value_dim, dtype),
            varies(bias, k_len),
            torch.float32 if bias is None or bias.dtype == torch.float64 else bias.dtype,
            varies(self.mask, k_len),
            self.softcap is not None,
            self.dropout_p > 0,
            self.layout is not None,
        )

    def readable(self) -> "Arguments":
        """The same call on tensors that the kernels can read."""
        sinks = None if self.sinks is None else self.sinks.float().contiguous()
        query, key, value = with_aligned_rows(self.query), with_aligned_rows(self.key), with_aligned_rows(self.value)
        spans: dict[str, Any] = {
            name: span.contiguous() for name in _SPANS if (span := getattr(self, name)) is not None
        }
        bias, mask = as_plane(self.bias), as_plane(self.mask)
        return self._replace(query=query, key=key, value=value, bias=bias, sinks=sinks, mask=mask, **spans)

    @property
    def pending_scale(self) -> float:
        """As `Scoring::pending_scale`."""
        return 1.0 if self.bias is not None else self.softcap or self.scale

    def scoring(self) -> bytes:
        to_tanh = min(self.scale / self.softcap, 1e38) if self.softcap else 0.0
        planes = view(self.bias), view(self.mask), end_address(self.bias), end_address(self.mask)
        return params.SCORING.pack(*planes, to_tanh, self.softcap or self.scale)

    def dropout(self, seed: Tensor | None) -> bytes:
        threshold = min(round(self.dropout_p * 2**16), 2**16 - 1) << 16
        return params.DROPOUT.pack(address(seed), threshold, 1 / (1 - self.dropout_p))


class Visibility:
    """What rows see of columns. Rows are queries; or keys, given the `queries_of_keys` of the call's row intervals."""

    def __init__(
        self, call: Arguments, *, queries_of_keys: tuple[Tensor | None, ...] | None = None, packed_heads: int = 1
    ) -> None:
        self.call, self.transposed, self.packed_heads = call, queries_of_keys is not None, packed_heads
        self.rows, self.columns = call.query.shape[2], call.key.shape[2]
        self.period = self.rows // packed_heads
        self.diagonals = call.min_diagonal, call.max_diagonal
        keys, queries = (call.key_start, call.key_end), (call.query_start, call.query_end)
        spans: tuple[Tensor | None, ...] = (*keys, *queries, call.row_start, call.row_end)
        self.counts, self.indices, self.order = call.query_counts, call.query_indices, call.query_order
        self.block_shape = call.block_rows, call.block_columns
        if queries_of_keys is not None:
            spans = (*queries, *keys, *queries_of_keys)
            self.rows, self.columns, self.period = self.columns, self.rows, self.columns
            self.diagonals = -call.max_diagonal, -call.min_diagonal
            self.counts, self.indices, self.order = call.key_counts, call.key_indices, call.key_order
            self.block_shape = call.block_columns, call.block_rows
        self.spans = spans

    def is_positional(self) -> bool:
        """Whether what a row sees depends on where it is."""
        banded = self.diagonals[0] > 1 - self.period or self.diagonals[1] < self.columns - 1
        return banded or self.spans[4] is not None or self.spans[5] is not None

    def hides_tiles(self) -> bool:
        return self.is_positional() or self.counts is not None or any(span is not None for span in self.spans)

    def reach(self, rows: int = 1) -> int:
        """The most columns that so many neighbouring rows can see."""
        lowest, highest = self.diagonals
        return max(0, min(min(self.columns, self.period + highest) - max(0, lowest), highest - lowest + rows))

    def row_tiles(self, tile_rows: int) -> int:
        if self.counts is None:
            return -(-self.rows // tile_rows)
        return self.counts.shape[2] * listed_size(self.block_shape[0]) // tile_rows

    def sources(self) -> str:
        """Names the tensors behind the addresses here, and in the scoring, dropout and schedule that follow."""
        by_query = "key_start key_end query_start query_end row_start row_end query_counts query_indices query_order"
        by_key = "query_start query_end key_start key_end column_start column_end key_counts key_indices key_order"
        return f"{by_key if self.transposed else by_query} layout bias mask bias mask seed next_job"

    def pack(self) -> bytes:
        strides = [0 if bounds is None or bounds.shape[0] == 1 else self.period for bounds in self.spans[4:]]
        sizes = self.rows, self.columns, self.period, self.packed_heads
        return params.INTERVALS.pack(*map(address, self.spans), *strides, *self.diagonals, *sizes) + self._blocks()

    def _blocks(self) -> bytes:
        layout, (height, width) = self.call.layout, self.block_shape
        if layout is None or self.indices is None:
            return _NO_BLOCKS
        batch, heads, layout_rows, layout_columns = layout.shape
        is_exact = (listed_size(height), listed_size(width)) == self.block_shape
        return params.BLOCKS.pack(
            *(address(self.counts), address(self.indices), address(self.order), 0 if is_exact else address(layout)),
            *(heads if batch > 1 else 0, int(heads > 1), *self.indices.shape[2:]),
            *(listed_size(height), listed_size(width), layout_rows * layout_columns),
            *((1, layout_columns) if self.transposed else (layout_columns, 1)),
            *(height, width, 0),
        )


class Schedule:
    """The jobs of one launch, over `heads` of the batch × heads. It keeps its counter alive."""

    def __init__(
        self, visibility: Visibility, tile_rows: int, heads: range, *, persistent: bool, splits: int = 1
    ) -> None:
        query, key, value = visibility.call[:3]
        properties, heads_per_key_head = card(query.get_device()), query.shape[1] // key.shape[1]
        jobs_per_head = visibility.row_tiles(tile_rows) * splits
        jobs = jobs_per_head * len(heads)
        self.blocks = min(jobs, properties.multi_processor_count) if persistent else jobs
        uneven = jobs > self.blocks and visibility.hides_tiles()
        self.next_job = query.new_zeros(1, dtype=torch.int32) if uneven else None
        heads_per_group = 1
        if visibility.is_positional() or visibility.counts is not None:
            # As many heads as keep what streams past in L2, of which each half of the chip caches its own copy.
            head_bytes = visibility.columns * (key.shape[3] + value.shape[3]) * key.element_size()
            head_bytes = 2 * head_bytes if visibility.transposed else head_bytes // heads_per_key_head
            heads_per_group = max(1, min(properties.L2_cache_size // 3 // max(1, head_bytes), len(heads)))
        full_groups, left_over = divmod(len(heads), heads_per_group)
        groups = heads_per_group * jobs_per_head, heads_per_group, left_over or 1
        self.packed = params.SCHEDULE.pack(
            *(address(self.next_job), jobs, jobs_per_head // splits, heads.start, heads.step, full_groups, 0),
            *map(params.divisor, (*groups, query.shape[1], heads_per_key_head, splits)),
        )

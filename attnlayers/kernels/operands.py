"""One attention call as tensors and scalars: what all kernels and all operators take."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .scoring import Scoring

# The kinds of position term. With n = j - i - term_offset + center, clamped to the table, they add to a score:
SLOPE = "slope"  # -table[0] · |n|, where n is not clamped
SCALARS = "scalars"  # table[n] · table_query[i], or table[n] alone; these two are at least float32, with D = 1
VECTORS = "vectors"  # term_scale · table[n] · table_query[i], in the query's dtype and head dim


class Operands(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    sinks: Tensor | None
    # The mask: query i sees key j when every part allows it.
    dense: Tensor | None
    key_start: Tensor | None  # these four are int64, (B,), and bound what is not padding
    key_end: Tensor | None
    query_start: Tensor | None
    query_end: Tensor | None
    row_start: Tensor | None  # int64, (B or 1, Tq): other bounds on j. For a union, both are (parts, B or 1, Tq)
    row_end: Tensor | None
    layout: Tensor | None  # with its lists and `block_rows` and `block_columns`, a flattened `Blocks`
    query_counts: Tensor | None
    query_indices: Tensor | None
    query_order: Tensor | None
    key_counts: Tensor | None
    key_indices: Tensor | None
    key_order: Tensor | None
    table: Tensor | None  # of the position term: (B or 1, H or 1, N, D)
    table_query: Tensor | None  # (B or 1, H or 1, Tq, D)
    term_offset: Tensor | None  # int64, (B or 1,)
    # Without gradients, `key` and `value` may be as a cache stores them.
    page_table: Tensor | None  # (B, n): they are pools, (pages, Hkv, page size, D)
    key_scale: Tensor | None  # float32, with D = 1: they are int8
    value_scale: Tensor | None
    block_rows: int
    block_columns: int
    min_diagonal: int  # bounds on j - i
    max_diagonal: int
    dropout_p: float
    term: str  # its kind, or "" for none
    center: int
    term_scale: float
    scoring: Scoring

    @staticmethod
    def of(tensors: Sequence[Any], scalars: Sequence[Any]) -> "Operands":
        """Absent tensors at the end may be left out."""
        return Operands(*tensors, *[None] * (TENSORS - len(tensors)), *scalars)  # type: ignore[call-arg,arg-type]

    @property
    def k_len(self) -> int:
        return self.key.shape[2] * (1 if self.page_table is None else self.page_table.shape[1])

    def row_intervals(self) -> tuple[Tensor, Tensor]:
        """For kernels that are always given both."""
        assert self.row_start is not None and self.row_end is not None
        return self.row_start, self.row_end

    def flattened(self) -> tuple[Any, ...]:
        """As the arguments of an operator whose schema has `SCHEMA`, which lacks those from `page_table` on."""
        fields = tuple(self)  # the compiler of torch 2.8 cannot slice a named tuple
        return (*fields[:STORED], *fields[TENSORS:-1], *self.scoring)

    @staticmethod
    def unflattened(arguments: Sequence[Any], stored: Sequence[Any] = ()) -> "Operands":
        scalars = (*arguments[STORED:_SCORING], Scoring._make(arguments[_SCORING:]))
        return Operands.of((*arguments[:STORED], *stored), scalars)


TENSORS = Operands._fields.index("block_rows")  # how many of the first fields are tensors
TERM = Operands._fields.index("table")
STORED = Operands._fields.index("page_table")
DIFFERENTIABLE = (*range(Operands._fields.index("dense")), TERM, TERM + 1)  # the fields that may have a gradient
NO_TERM = "", 0, 1.0  # its scalars
MOST_PARTS = 3  # of a union
PAGE_PIECE = 16  # the kernels read pages whose size is a multiple of it
_SCORING = Operands._fields.index("scoring") - (TENSORS - STORED)  # among the flattened ones

_TYPES = {Tensor: "Tensor", Tensor | None: "Tensor?", int: "SymInt", float: "float", float | None: "float?", str: "str"}
SCHEMA = ", ".join(
    f"{_TYPES[kind]} {name}"
    for name, kind in (Operands.__annotations__ | Scoring.__annotations__).items()
    if kind is not Scoring and name not in Operands._fields[STORED:TENSORS]
)


class Results(NamedTuple):
    """Of a forward pass. Only the backward pass of the same kernels knows what the last two hold."""

    out: Tensor
    lse: Tensor | None = None
    saved: Tensor | None = None
    seed: Tensor | None = None


class Upstream(NamedTuple):
    """What a backward pass is asked."""

    grad_out: Tensor
    grad_lse: Tensor | None
    wants_bias: bool
    wants_sinks: bool
    wants_term: bool


InputGradients = tuple[Tensor | None, ...]  # for `DIFFERENTIABLE`; after the value's, only those that are wanted

# A pass at fixed sizes and scalars. It takes the operands' tensors, as `Operands.of` does.
ForwardPass = Callable[[Sequence[Any]], Results]
BackwardPass = Callable[[Sequence[Any], Results, Upstream], InputGradients]

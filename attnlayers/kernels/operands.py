"""One attention call as tensors and scalars: what all kernels and all operators take."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .scoring import Scoring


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
    row_start: Tensor | None  # int64, (B or 1, Tq): other bounds on j
    row_end: Tensor | None
    layout: Tensor | None  # from here to `block_columns`, a flattened `Blocks`
    query_counts: Tensor | None
    query_indices: Tensor | None
    query_order: Tensor | None
    key_counts: Tensor | None
    key_indices: Tensor | None
    key_order: Tensor | None
    block_rows: int
    block_columns: int
    min_diagonal: int  # bounds on j - i
    max_diagonal: int
    dropout_p: float
    scoring: Scoring

    @staticmethod
    def of(tensors: Sequence[Any], scalars: Sequence[Any]) -> "Operands":
        """Absent tensors at the end may be left out."""
        return Operands(*tensors, *[None] * (TENSORS - len(tensors)), *scalars)  # type: ignore[call-arg,arg-type]

    def row_intervals(self) -> tuple[Tensor, Tensor]:
        """For kernels that are always given both."""
        assert self.row_start is not None and self.row_end is not None
        return self.row_start, self.row_end

    def flattened(self) -> tuple[Any, ...]:
        """As the arguments of an operator whose schema has `SCHEMA`."""
        return (*tuple(self)[:-1], *self.scoring)  # the compiler of torch 2.8 cannot slice a named tuple

    @staticmethod
    def unflattened(arguments: Sequence[Any]) -> "Operands":
        return Operands._make((*arguments[:_SCORING], Scoring._make(arguments[_SCORING:])))


DIFFERENTIABLE = Operands._fields.index("dense")  # how many of the first fields may have a gradient
TENSORS = Operands._fields.index("block_rows")  # and how many are tensors
_SCORING = Operands._fields.index("scoring")

_TYPES = {Tensor: "Tensor", Tensor | None: "Tensor?", int: "SymInt", float: "float", float | None: "float?"}
SCHEMA = ", ".join(
    f"{_TYPES[kind]} {name}"
    for name, kind in (Operands.__annotations__ | Scoring.__annotations__).items()
    if kind is not Scoring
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


InputGradients = tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]  # the last two only if they are wanted

# A pass at fixed sizes and scalars. It takes the operands' tensors, as `Operands.of` does.
ForwardPass = Callable[[Sequence[Any]], Results]
BackwardPass = Callable[[Sequence[Any], Results, Upstream], InputGradients]

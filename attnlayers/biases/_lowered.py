"""The one form that every bias takes inside: a tensor, and terms that take linear memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.operands import SLOPE, TERM, VECTORS
from ..masks._cropped import cropped_plane
from ..masks._lowered import Span
from ._relative import relative_scores
from ._tensors import widened_bias


class Term(NamedTuple):
    """A position term of one of the kinds that `Operands` defines."""

    kind: str
    table: Tensor  # (B or 1, N, H or 1, D)
    query: Tensor | None  # (B or 1, H or 1, Tq, D)
    offset: Tensor | None  # int64, (B or 1, Tq or 1)
    center: int
    scale: float = 1.0

    def with_tensors(self, table: Any, query: Any) -> "Term":
        """The compiler of torch 2.8 cannot trace `_replace`."""
        return Term(self.kind, table, query, self.offset, self.center, self.scale)

    def after(self, tensors: tuple[Any, ...]) -> tuple[Any, ...]:
        """The tensors of `Operands`, given those before the term's. It must have one offset for each sample."""
        offset = None if self.offset is None else self.offset[:, 0]
        return *tensors, *[None] * (TERM - len(tensors)), self.table.transpose(1, 2), self.query, offset

    def widened(self) -> "Term":
        """In one dtype, at least float32."""
        if self.query is None:
            return self
        dtype = torch.promote_types(torch.promote_types(self.table.dtype, self.query.dtype), torch.float32)
        return self.with_tensors(self.table.to(dtype), self.query.to(dtype))

    def as_product(self, q_len: int) -> "Term":
        """Widened; and unless it is a slope, with a query and without a scale."""
        if self.kind == SLOPE:
            return self
        wide = self.widened()
        query = wide.table.new_ones(1, 1, q_len, 1) if wide.query is None else wide.query
        return Term(
            VECTORS, wide.table * self.scale if self.scale != 1 else wide.table, query, self.offset, self.center
        )

    def without_padding(self, real_queries: Span) -> "Term":
        """A weight of 0 does not stop a NaN on its way to the table's gradient."""
        if self.query is None or (is_real := real_queries.contains(self.query.shape[2])) is None:
            return self
        return self.with_tensors(self.table, torch.where(is_real[:, None, :, None], self.query, 0))

    def to_dense(self, q_len: int, k_len: int) -> Tensor:
        product = self.as_product(q_len)
        table, query = product.table, product.query
        if query is not None and self.offset is None:
            return relative_scores(query, table, self.center, k_len)
        row = torch.arange(q_len, device=table.device)[None] - self.center
        position = row if self.offset is None else row + self.offset
        entries = torch.arange(k_len, device=row.device) - position[:, None, :, None]
        if query is None:
            return entries.abs().to(table.dtype) * -table.transpose(1, 2)
        return relative_scores(query, table, entries, k_len)

    def cropped(self, rows: slice, keys: slice) -> "Term":
        """Views for these rows and keys, with both counted from 0."""
        table, offset, center = self.table, self.offset, self.center + keys.start - rows.start
        if offset is not None:
            offset = offset[:, rows] if offset.shape[1] > 1 else offset
        else:
            reached = center - (rows.stop - rows.start - 1), center + (keys.stop - keys.start - 1)
            first, last = (max(0, min(entry, table.shape[1] - 1)) for entry in reached)
            table, center = table[:, first : last + 1], center - first
        return Term(
            self.kind, table, None if self.query is None else self.query[:, :, rows], offset, center, self.scale
        )


class LoweredBias(NamedTuple):
    plane: Tensor | None  # 4-D
    terms: tuple[Term, ...]

    def tensors(self) -> list[Tensor | None]:
        """Those that may have a gradient."""
        return [self.plane, *(tensor for term in self.terms for tensor in (term.table, term.query))]

    def with_tensors(self, tensors: Sequence[Any]) -> "LoweredBias":
        pairs = zip(self.terms, tensors[1::2], tensors[2::2], strict=True)
        return LoweredBias(tensors[0], tuple(term.with_tensors(table, query) for term, table, query in pairs))

    def cropped(self, rows: slice, keys: slice) -> "LoweredBias":
        plane = None if self.plane is None else cropped_plane(self.plane, rows, keys)
        return LoweredBias(plane, tuple(term.cropped(rows, keys) for term in self.terms))

    def cropped_sums(self, sums: Sequence[Tensor | None], rows: slice, keys: slice) -> list[Tensor | None]:
        """The same views of the sums of its tensors' gradients. None stands for one that is not wanted."""
        whole = [own if total is None else total for own, total in zip(self.tensors(), sums, strict=True)]
        views = self.with_tensors(whole).cropped(rows, keys).tensors()
        return [None if total is None else view for view, total in zip(views, sums, strict=True)]

    def to_dense(self, q_len: int, k_len: int, real_queries: Span) -> Tensor:
        """It must have a term."""
        total, *others = [term.without_padding(real_queries).to_dense(q_len, k_len) for term in self.terms]
        for other in others:
            total = total + other
        return total if self.plane is None else total + widened_bias(self.plane, total.dtype)

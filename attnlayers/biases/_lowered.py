"""The one form that every bias takes inside: a tensor, and terms that take linear memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..masks._cropped import cropped_plane
from ._relative import relative_scores
from ._tensors import widened_bias


class Term(NamedTuple):
    """With n = j - i - offset + center, it adds query[i] · table[n], and n is clamped to the table.

    Without a query it adds -table[0] · |n|. It is computed in the table's dtype.
    """

    table: Tensor  # (B or 1, N, H or 1, D)
    query: Tensor | None  # (B or 1, H or 1, Tq, D)
    offset: Tensor | None  # int64, (B or 1, Tq or 1)
    center: int

    def to_dense(self, q_len: int, k_len: int) -> Tensor:
        if self.query is not None and self.offset is None:
            return relative_scores(self.query, self.table, self.center, k_len)
        row = torch.arange(q_len, device=self.table.device)[None] - self.center
        position = row if self.offset is None else row + self.offset
        entries = torch.arange(k_len, device=row.device) - position[:, None, :, None]
        if self.query is None:
            return entries.abs().to(self.table.dtype) * -self.table.transpose(1, 2)
        return relative_scores(self.query, self.table, entries, k_len)

    def cropped(self, rows: slice, keys: slice) -> "Term":
        """Views for these rows and keys, with both counted from 0."""
        table, offset, center = self.table, self.offset, self.center + keys.start - rows.start
        if offset is not None:
            offset = offset[:, rows] if offset.shape[1] > 1 else offset
        else:
            reached = center - (rows.stop - rows.start - 1), center + (keys.stop - keys.start - 1)
            first, last = (max(0, min(entry, table.shape[1] - 1)) for entry in reached)
            table, center = table[:, first : last + 1], center - first
        return Term(table, None if self.query is None else self.query[:, :, rows], offset, center)


class LoweredBias(NamedTuple):
    plane: Tensor | None  # 4-D
    terms: tuple[Term, ...]

    def tensors(self) -> list[Tensor | None]:
        """Those that may have a gradient."""
        return [self.plane, *(tensor for term in self.terms for tensor in (term.table, term.query))]

    def with_tensors(self, tensors: Sequence[Any]) -> "LoweredBias":
        pairs = zip(self.terms, tensors[1::2], tensors[2::2], strict=True)
        return LoweredBias(tensors[0], tuple(Term(table, query, t.offset, t.center) for t, table, query in pairs))

    def cropped(self, rows: slice, keys: slice) -> "LoweredBias":
        plane = None if self.plane is None else cropped_plane(self.plane, rows, keys)
        return LoweredBias(plane, tuple(term.cropped(rows, keys) for term in self.terms))

    def cropped_sums(self, sums: Sequence[Tensor | None], rows: slice, keys: slice) -> list[Tensor | None]:
        """The same views of the sums of its tensors' gradients. None stands for one that is not wanted."""
        whole = [own if total is None else total for own, total in zip(self.tensors(), sums, strict=True)]
        views = self.with_tensors(whole).cropped(rows, keys).tensors()
        return [None if total is None else view for view, total in zip(views, sums, strict=True)]

    def to_dense(self, q_len: int, k_len: int) -> Tensor:
        """It must have a term."""
        total = self.terms[0].to_dense(q_len, k_len)
        for term in self.terms[1:]:
            total = total + term.to_dense(q_len, k_len)
        return total if self.plane is None else total + widened_bias(self.plane, total.dtype)

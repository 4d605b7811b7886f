"""Position terms in linear memory: a block of queries at a time, with nothing of the scores kept for backward."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from .._recompute import add_gradients, as_leaves
from .._torch_private import autograd_inside_operator
from ..biases._lowered import LoweredBias
from ..masks._cropped import cropped
from ._base import AttentionCall
from ._dense_terms import attend_whole

# The most rows in a block, and the most scores. The CPU wastes less of a window on short blocks; other devices need
# tall ones to hide the launches.
_CPU_BLOCK = 128, 2**25
_DEVICE_BLOCK = 1024, 2**29
_FEWEST_ROWS = 16


class RowBlocks:
    """A call that is cut into blocks. `diagonals` bound the j - i that its mask shows."""

    def __init__(self, call: AttentionCall, bias: LoweredBias, diagonals: Sequence[int]) -> None:
        self.call, self.bias, (self.lowest, self.highest) = call, bias, diagonals

    def height(self) -> int:
        (batch, heads, _, _), k_len = self.call.query.shape, self.call.key.shape[2]
        height, scores = _CPU_BLOCK if self.call.query.is_cpu else _DEVICE_BLOCK
        entries = max(0 if term.offset is None else term.table.shape[1] for term in self.bias.terms)
        band = self.highest - self.lowest + 1
        while height > _FEWEST_ROWS:
            if batch * heads * height * max(entries, height + min(k_len, height + band)) <= scores:
                break
            height //= 2
        return height

    def __iter__(self) -> Iterator[tuple[slice, slice]]:
        """Rows and keys. Rows that see nothing get a hidden key, so that their results follow the usual rules."""
        q_len, k_len, height = self.call.query.shape[2], self.call.key.shape[2], self.height()
        for start in range(0, q_len, height):
            stop = min(start + height, q_len)
            first = max(0, min(start + self.lowest, k_len - 1))
            yield slice(start, stop), slice(first, max(first + 1, min(stop + self.highest, k_len)))

    def block(self, rows: slice, keys: slice) -> tuple[AttentionCall, LoweredBias]:
        call = self.call
        query, key, value, _ = _own_parts([call.query, call.key, call.value, None], rows, keys)
        mask = cropped(call._mask, rows, keys).lowered
        return call._with(query=query, key=key, value=value, _mask=mask), self.bias.cropped(rows, keys)

    def inputs(self) -> list[Any]:
        """The tensors that may have a gradient."""
        return _inputs(self.call, self.bias)

    def forward(self, backend: str, out: Tensor, lse: Tensor) -> None:
        """Fills `out` and, if the call asks for it, `lse`."""
        for rows, keys in self:
            out[:, :, rows], part_lse = attend_whole(backend, *self.block(rows, keys))
            if part_lse is not None:
                lse[:, :, rows] = part_lse

    def backward(self, backend: str, d_out: Tensor, d_lse: Tensor, sums: Sequence[Tensor | None]) -> None:
        """Adds to the sums of the gradients of `inputs`. None stands for one that is not wanted."""
        for rows, keys in self:
            call, bias = self.block(rows, keys)
            views = _own_parts(sums, rows, keys) + self.bias.cropped_sums(sums[4:], rows, keys)
            parts = as_leaves(_inputs(call, bias), views)
            call = call._with(query=parts[0], key=parts[1], value=parts[2], sinks=parts[3])
            with autograd_inside_operator():
                out, lse = attend_whole(backend, call, bias.with_tensors(parts[4:]))
                if lse is None or not lse.requires_grad:
                    add_gradients([out], [d_out[:, :, rows]], parts, views)
                else:
                    add_gradients([out, lse], [d_out[:, :, rows], d_lse[:, :, rows]], parts, views)


def _inputs(call: AttentionCall, bias: LoweredBias) -> list[Any]:
    return [call.query, call.key, call.value, call.sinks, *bias.tensors()]


def _own_parts(tensors: Sequence[Any], rows: slice, keys: slice) -> list[Any]:
    """Views of the query, key, value and sinks, or of their gradients."""
    heads = (t if t is None else t[:, :, part] for t, part in zip(tensors, (rows, keys, keys), strict=False))
    return [*heads, tensors[3]]

"""Tensors in the forms that the kernels read and write. Only those that they cannot use in place are copied."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...broadcasts import unexpanded
from ...operands import VECTORS, Operands
from ..common import round_up
from ..jit.structs import Address, Pointer
from .structs import View
from .variants import Varies

STATS_FLOATS = 4  # in a row's `SoftmaxStats`
NO_VIEW = View(None, 0, 0, 0)
_SPANS = "key_start", "key_end", "query_start", "query_end", "row_start", "row_end"


class Buffer(NamedTuple):
    """A tensor that each run of a pass allocates."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def contiguous(batch: int, heads: int, length: int, dim: int, dtype: torch.dtype) -> "Buffer":
        return Buffer((batch, heads, length, dim), (heads * length * dim, length * dim, dim, 1), dtype)

    @staticmethod
    def like(tensor: Tensor, dim: int) -> "Buffer":
        """With heads or tokens first, as in `tensor`, so that a layer merges its heads without a copy."""
        (batch, heads, length, _), strides = tensor.shape, tensor.stride()
        if strides[1] < strides[2]:
            return Buffer((batch, heads, length, dim), (length * heads * dim, dim, heads * dim, 1), tensor.dtype)
        return Buffer.contiguous(batch, heads, length, dim, tensor.dtype)

    @staticmethod
    def flat(size: int, dtype: torch.dtype = torch.float32) -> "Buffer":
        return Buffer((size,), (1,), dtype)

    def view(self, name: str, offset: int = 0) -> View:
        return _view(Address(name, offset), self.shape, self.strides, self.dtype.itemsize)


class Gradient:
    """An input's gradient. The kernels write so many `heads` of it, in padded rows, so it may need finishing."""

    def __init__(self, given: Tensor, used: Tensor, heads: int) -> None:
        batch, own_heads, length, dim = used.shape
        self.result = self.written = Buffer.like(given, given.shape[3])
        if (own_heads, dim) != (heads, given.shape[3]):
            self.written = Buffer.contiguous(batch, heads, length, dim, used.dtype)

    def finished(self, written: Tensor) -> Tensor:
        if self.written is self.result:
            return written
        _, heads, _, dim = self.result.shape
        return torch.sum(
            written[..., :dim].unflatten(1, (heads, -1)), 2, out=written.new_empty_strided(*self.result[:2])
        )


def _view(data: Address, shape: tuple[int, ...], strides: tuple[int, ...], size: int) -> View:
    batch, heads, rows, _ = shape
    return View(
        data=data,
        batch_stride=strides[0] * size if batch > 1 else 0,
        head_stride=strides[1] * size if heads > 1 else 0,
        row_stride=strides[2] * size if rows > 1 else 0,
    )


def view(name: str, tensor: Tensor | None, offset: int = 0) -> View:
    if tensor is None:
        return NO_VIEW
    return _view(Address(name, offset), tensor.shape, tensor.stride(), tensor.element_size())


def pointer(name: str, tensor: Tensor | None) -> Pointer:
    return None if tensor is None else Address(name)


def end_pointer(name: str, tensor: Tensor | None) -> Pointer:
    """Just past the last element."""
    if tensor is None:
        return None
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return Address(name, (last + 1) * tensor.element_size())


def saved_floats(query: Tensor, value_dim: int) -> int:
    """The size of what forward keeps for backward: each row's `SoftmaxStats`, then in 16 bits the output's residual."""
    batch, heads, q_len, _ = query.shape
    return batch * heads * q_len * (STATS_FLOATS + (round_up(value_dim, 8) // 2 if query.element_size() == 2 else 0))


def residual_view(shape: tuple[int, ...], dtype: torch.dtype) -> View:
    """For an output that the kernels write in this shape."""
    if dtype.itemsize != 2:
        return NO_VIEW
    batch, heads, rows, dim = shape
    return Buffer.contiguous(batch, heads, rows, dim, dtype).view("saved", 4 * STATS_FLOATS * batch * heads * rows)


def with_aligned_rows(tensor: Tensor) -> Tensor:
    """The kernels read rows in whole, aligned pieces of 16 bytes."""
    batch, heads, length, dim = tensor.shape
    piece = 16 // tensor.element_size()
    if dim % piece:
        return F.pad(tensor, (0, -dim % piece)).contiguous()
    batch_stride, head_stride, row_stride, column_stride = tensor.stride()
    used_strides = batch_stride * (batch > 1) | head_stride * (heads > 1) | row_stride * (length > 1)
    if column_stride == 1 and used_strides % piece == 0 and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def varies(plane: Tensor | None, k_len: int) -> Varies:
    """How a 4-D bias or mask broadcasts, whether by a size of 1 or by a stride of 0."""
    if plane is None:
        return Varies.ABSENT
    if k_len > 1 and (plane.shape[3] == 1 or plane.stride(3) == 0):
        return Varies.BY_QUERY
    return Varies.BY_KEY if plane.shape[2] == 1 or plane.stride(2) == 0 else Varies.BY_BOTH


def _as_plane(plane: Tensor) -> Tensor:
    """A bias or mask with contiguous keys, in at most 32 bits. Its broadcast dims are never written out."""
    if plane.dtype != torch.float64 and (plane.stride(3) <= 1 or plane.shape[3] == 1):
        return plane
    plane = unexpanded(plane)
    if plane.dtype == torch.float64:
        # Only what hid a key before may hide it after the cast.
        hidden, limit = plane <= torch.finfo(torch.float64).min, torch.finfo(torch.float32).max / 2
        plane = plane.clamp(-limit, limit).float().masked_fill(hidden, -torch.inf)
    return plane.contiguous()


def readable(operands: Operands) -> Operands:
    """The same call on tensors that the kernels can read: this very one, if it has no others."""
    changes: dict[str, Any] = {}
    for name, convert in _WITH_VECTORS if operands.term == VECTORS else _CONVERSIONS:
        if (given := getattr(operands, name)) is not None and (used := convert(given)) is not given:
            changes[name] = used
    return operands._replace(**changes) if changes else operands


_CONVERSIONS: list[tuple[str, Callable[[Tensor], Tensor]]] = [
    *((name, with_aligned_rows) for name in ("query", "key", "value")),
    *((name, _as_plane) for name in ("bias", "dense")),
    ("sinks", lambda sinks: sinks.float().contiguous()),
    *((name, Tensor.contiguous) for name in _SPANS),
    ("page_table", lambda table: table.int() if table.stride(1) == 1 else table.int().contiguous()),
]
_WITH_VECTORS = [*_CONVERSIONS, ("table", with_aligned_rows), ("table_query", with_aligned_rows)]

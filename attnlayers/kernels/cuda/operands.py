"""Brings tensors into the forms that the kernels read and write, copying only those that they cannot use in place."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..broadcasts import unexpanded
from . import params
from .variants import Varies, round_up

_NO_VIEW = params.VIEW.pack(0, 0, 0, 0)


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def end_address(tensor: Tensor | None) -> int:
    """Just past the last element."""
    if tensor is None:
        return 0
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.element_size()


def view(tensor: Tensor | None) -> bytes:
    if tensor is None:
        return _NO_VIEW
    (batch, heads, rows, _), (batch_stride, head_stride, row_stride, _) = tensor.shape, tensor.stride()
    size = tensor.element_size()
    strides = batch_stride * size * (batch > 1), head_stride * size * (heads > 1), row_stride * size * (rows > 1)
    return params.VIEW.pack(tensor.data_ptr(), *strides)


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


def empty_rows(like: Tensor, dim: int) -> Tensor:
    """Laid out like `like`, heads or tokens first, so that a layer merges its heads without a copy."""
    batch, heads, length, _ = like.shape
    if like.stride(1) < like.stride(2):
        return like.new_empty_strided((batch, heads, length, dim), (length * heads * dim, dim, heads * dim, 1))
    return like.new_empty((batch, heads, length, dim))


def writable(result: Tensor) -> Tensor:
    """`result`, or a stand-in whose rows are whole pieces of 16 bytes. Finish with `deliver`."""
    piece = 16 // result.element_size()
    return result if result.shape[3] % piece == 0 else empty_rows(result, round_up(result.shape[3], piece))


def deliver(result: Tensor, written: Tensor) -> None:
    if written is not result:
        result.copy_(written[..., : result.shape[3]])


def new_saved(query: Tensor, value_dim: int) -> Tensor:
    """What forward keeps for backward: each row's `Normaliser`, and in 16 bits the residual of the output."""
    words = 4 + (round_up(value_dim, 8) // 2 if query.element_size() == 2 else 0)
    return query.new_empty(query.shape[0] * query.shape[1] * query.shape[2] * words, dtype=torch.float32)


def residual_view(saved: Tensor | None, out: Tensor) -> bytes:
    if saved is None or out.element_size() != 2:
        return _NO_VIEW
    return view(saved[4 * out.shape[:3].numel() :].view(out.dtype).view(out.shape))


def varies(plane: Tensor | None, k_len: int) -> Varies:
    """How a 4-D bias or mask broadcasts, whether by a size of 1 or by a stride of 0."""
    if plane is None:
        return Varies.ABSENT
    if k_len > 1 and (plane.shape[3] == 1 or plane.stride(3) == 0):
        return Varies.BY_QUERY
    return Varies.BY_KEY if plane.shape[2] == 1 or plane.stride(2) == 0 else Varies.BY_BOTH


def as_plane(plane: Tensor | None) -> Tensor | None:
    """A bias or mask with contiguous keys, in at most 32 bits. Its broadcast dims are never written out."""
    if plane is None or (plane.dtype != torch.float64 and (plane.stride(3) <= 1 or plane.shape[3] == 1)):
        return plane
    plane = unexpanded(plane)
    if plane.dtype == torch.float64:
        # Only what hid a key before may hide it after the cast.
        hidden, limit = plane <= torch.finfo(torch.float64).min, torch.finfo(torch.float32).max / 2
        plane = plane.clamp(-limit, limit).float().masked_fill(hidden, -torch.inf)
    return plane.contiguous()

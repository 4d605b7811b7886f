"""Tensors that repeat themselves by a stride of 0."""

from torch import Tensor


def unexpanded(tensor: Tensor) -> Tensor:
    """A view with size 1 in those dims, so that a copy of it stays small."""
    return tensor[tuple(slice(1 if stride == 0 else None) for stride in tensor.stride())]

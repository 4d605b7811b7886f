"""Where the backward kernels write the bias's gradient, and what is left to do after them."""

import torch
from torch import Tensor

from ..common import round_up
from .tensors import Buffer
from .variants import BiasGradient


def choose(bias_shape: torch.Size, query: Tensor) -> BiasGradient:
    """Goes by the bias's shape, not its strides: an expanded bias needs a gradient for every element."""
    if bias_shape[3] == 1:
        return BiasGradient.NONE  # it shifts whole rows, which only the LSE and the sinks notice
    if bias_shape[2] == 1:
        return BiasGradient.PER_KEY
    is_shared = bias_shape[:2] != query.shape[:2]
    return BiasGradient.ADDED if is_shared or query.dtype == torch.float32 else BiasGradient.STORED


def buffer(kind: BiasGradient, bias_shape: torch.Size, query: Tensor) -> Buffer | None:
    batch, heads, q_len, k_len = bias_shape
    if kind is BiasGradient.STORED:
        return Buffer.contiguous(batch, heads, q_len, round_up(k_len, 16), query.dtype)
    if kind is BiasGradient.PER_KEY:
        batch, heads = query.shape[:2]
    return None if kind is BiasGradient.NONE else Buffer.contiguous(batch, heads, q_len, k_len, torch.float32)


def finish(written: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    if written.shape != shape:
        written = written[..., : shape[3]].sum_to_size(shape).to(dtype).contiguous()
    return written if written.dtype is dtype else written.to(dtype)


def ordered_launches(bias_shape: torch.Size, batch: int, heads: int) -> list[range]:
    """Splits the batch × heads into launches in none of which two heads add to the same element."""
    if bias_shape[0] == batch and bias_shape[1] == heads:
        return [range(batch * heads)]
    if bias_shape[1] == heads:
        return [range(sample * heads, (sample + 1) * heads) for sample in range(batch)]
    if bias_shape[0] == batch:
        return [range(head, batch * heads, heads) for head in range(heads)]
    return [range(head, head + 1) for head in range(batch * heads)]

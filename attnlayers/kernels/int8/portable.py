"""The int8 product in torch ops, for any device. It defines what the kernels must compute.

Products are written with `out=` or in place, which autocast leaves alone.
"""

import torch
from torch import Tensor

from ..._torch_private import has_vnni, int8_product

MAX_IN_FEATURES = 2**17  # 127 * 128 * 2**17 still fits int32
SMALLEST_ABSMAX = 2.0**-100  # a token or a weight row below this is zero; 127 / absmax could overflow
_EXACT_TERMS = 1024  # 127 * 128 * 1024 < 2**24, so float32 sums this many int8 products exactly
_WEIGHTS_AT_ONCE = 2**23  # 32 MiB as float32


def check_in_features(count: int) -> None:
    if count > MAX_IN_FEATURES:
        raise ValueError(f"in_features must be at most {MAX_IN_FEATURES}, or int32 sums overflow; got {count}")


def row_slices(weight: Tensor) -> list[slice]:
    """Pieces of a weight that are small enough to hold in floating point."""
    step = max(1, _WEIGHTS_AT_ONCE // weight.shape[1] // 8) * 8  # tensor cores want multiples of 8
    return [slice(start, start + step) for start in range(0, weight.shape[0], step)]


def quantize_rows(values: Tensor) -> tuple[Tensor, Tensor]:
    """Float32 rows as int8 rows and one float32 scale for each."""
    absmax = values.abs().amax(1, keepdim=True)
    # Dividing by or into a Python number may multiply by a reciprocal, which rounds differently.
    levels = torch.full_like(absmax, 127)
    factor = (levels / absmax).masked_fill_(absmax < SMALLEST_ABSMAX, 0)
    return (values * factor).round_().to(torch.int8), (absmax / levels).squeeze(1)


def int8_linear(
    x: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None, threshold: float | None, by_column: bool
) -> Tensor:
    """(M, K) times the transpose of int8 (N, K), in float32, rounded once to `x`'s dtype."""
    check_in_features(x.shape[1])
    out = x.new_empty(x.shape[0], weight.shape[0])
    if out.numel() == 0:
        return out
    inliers, outliers, columns = _split(x.detach().float(), threshold, by_column)
    quantized, token_scale = quantize_rows(inliers)
    for rows in row_slices(weight):
        y = _integer_product(quantized, weight[rows]).float().mul_(token_scale[:, None])
        if outliers is not None:
            y.addmm_(outliers, weight[rows][:, columns].float().T)
        y.mul_(weight_scale[rows])
        out[:, rows] = y if bias is None else y.add_(bias.detach()[rows].float())
    return out


def float_product(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    """`x @ (weight * scale)` in `x`'s dtype, with a few columns dequantised at a time."""
    x, scale = x.detach().contiguous(), scale.expand_as(weight)
    out = x.new_empty(x.shape[0], weight.shape[1])
    for columns in row_slices(weight.T):
        torch.mm(x, weight[:, columns].float().mul_(scale[:, columns]).to(x.dtype), out=out[:, columns])
    return out


def _split(x: Tensor, threshold: float | None, by_column: bool) -> tuple[Tensor, Tensor | None, Tensor | slice]:
    """The inliers, the outliers, and the columns that the outliers stand for."""
    if threshold is None:
        return x, None, slice(None)
    is_inlier = x.abs() <= threshold
    if by_column:
        is_inlier = is_inlier.all(0, keepdim=True)
    # Elsewhere the number of columns would have to be read on the host.
    columns = (~is_inlier.all(0)).nonzero().squeeze(1) if x.is_cpu else slice(None)
    return x.where(is_inlier, 0), x[:, columns].masked_fill(is_inlier[:, columns], 0), columns


def _integer_product(quantized: Tensor, weight: Tensor) -> Tensor:
    """`quantized @ weight.T` in int32, exactly."""
    if _suits_int_mm(quantized):
        return int8_product(_row_major(quantized), _row_major(weight).T)
    total = quantized.new_zeros(quantized.shape[0], weight.shape[0], dtype=torch.int32)
    part = torch.empty_like(total, dtype=torch.float32)
    for left, right in zip(quantized.split(_EXACT_TERMS, 1), weight.split(_EXACT_TERMS, 1), strict=True):
        total += torch.mm(left.float(), right.float().T, out=part).int()
    return total


def _suits_int_mm(quantized: Tensor) -> bool:
    """Whether torch's int8 product is safe and the faster way. On accelerators it refuses shapes, or is missing."""
    tokens, features = quantized.shape
    # oneDNN cannot tell one column from its transpose, and sums unsigned bytes, which halves the room in int32.
    if not quantized.is_cpu or not 1 < features <= MAX_IN_FEATURES // 2:
        return False
    return tokens == 1 or has_vnni()  # without VNNI it is a scalar loop


def _row_major(matrix: Tensor) -> Tensor:
    """`contiguous()` would keep any stride on a dim of size 1, and oneDNN trusts it."""
    return matrix.contiguous().view(-1).view(matrix.shape)

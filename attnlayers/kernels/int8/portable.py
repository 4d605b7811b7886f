"""The int8 product in torch ops, for any device. It defines what the kernels must compute.

Products are written with `out=` or in place, which autocast leaves alone.
"""

import itertools
from collections.abc import Callable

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


def row_slices(weight: Tensor, at_once: int | None = None) -> list[slice]:
    """Pieces of a weight that are small enough to hold in floating point."""
    pieces = max(1, -(-weight.numel() // (at_once or _WEIGHTS_AT_ONCE)))
    step = max(1, -(-weight.shape[0] // pieces // 16)) * 16  # tensor cores and our kernels want multiples of it
    return [slice(start, start + step) for start in range(0, weight.shape[0], step)]


def _absmax(values: Tensor, dim: int) -> Tensor:
    """`abs()` would copy them."""
    return values.amax(dim).maximum(-values.amin(dim))


def quantize_rows(values: Tensor, absmax: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Float32 rows as int8 rows and one float32 scale for each."""
    absmax = (_absmax(values, 1) if absmax is None else absmax).abs()  # not -0
    # Dividing by or into a Python number may multiply by a reciprocal, which rounds differently.
    levels = torch.full_like(absmax, 127)
    factor = (levels / absmax).masked_fill_(absmax < SMALLEST_ABSMAX, 0)
    return (values * factor[:, None]).round_().to(torch.int8), absmax / levels


def groups_of(group_ends: Tensor) -> list[tuple[int, slice]]:
    """Each group that has tokens, and those."""
    bounds = itertools.pairwise([0, *group_ends.tolist()])
    return [(group, slice(start, end)) for group, (start, end) in enumerate(bounds) if start < end]


def int8_linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    threshold: float | None,
    by_column: bool,
    group_ends: Tensor | None = None,
) -> Tensor:
    """(M, K) times the transpose of int8 (N, K), in float32, rounded once to `x`'s dtype.

    With `group_ends`, (G,), the tokens are sorted into groups, and the weight and its scales have one more dim, of G.
    Tokens after the last group are left unwritten.
    """
    check_in_features(x.shape[1])
    out = x.new_empty(x.shape[0], weight.shape[-2])
    if out.numel() == 0:
        return out
    inliers, absmax, outliers, columns = _split(x.detach().float(), threshold, by_column)
    quantized, token_scale = quantize_rows(inliers, absmax)
    for group, tokens in [(..., slice(None))] if group_ends is None else groups_of(group_ends):
        own = weight[group]
        for rows in row_slices(own):
            # Passes over the result take as long as the product on a CPU, so it is written where it stays.
            target = out[tokens, rows]
            is_in_place = target.dtype == torch.float32 and target.is_contiguous()
            y = target if is_in_place else torch.empty(target.shape, dtype=torch.float32, device=x.device)
            _integer_product(quantized[tokens], own[rows], y).mul_(token_scale[tokens, None])
            if outliers is not None:
                y.addmm_(outliers[tokens], own[rows][:, columns].float().T)
            if bias is None:
                torch.mul(y, weight_scale[group][rows], out=target)
            else:
                torch.addcmul(bias.detach()[rows].float(), y, weight_scale[group][rows], out=target)
    return out


def dequantized(weight: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return weight.float().mul_(scale).to(dtype)


def float_product(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    widen: Callable[..., Tensor] = dequantized,
    at_once: int | None = None,
) -> Tensor:
    """`x @ (weight * scale)` in `x`'s dtype, with a few columns dequantised at a time."""
    x, pieces = x.detach().contiguous(), row_slices(weight.T, at_once)
    out = x.new_empty(x.shape[0], weight.shape[1])
    if len(pieces) == 1:
        return torch.mm(x, widen(weight, scale, x.dtype), out=out)
    for columns in pieces:
        torch.mm(x, widen(weight[:, columns], scale.expand_as(weight)[:, columns], x.dtype), out=out[:, columns])
    return out


def _split(
    x: Tensor, threshold: float | None, by_column: bool
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | slice]:
    """The inliers, their rows' absmax if that is known, the outliers, and the columns that the outliers stand for."""
    if threshold is None:
        return x, None, None, slice(None)
    columns: Tensor | slice = slice(None)
    if x.is_cpu:  # elsewhere the host would have to wait for these
        if (absmax := _absmax(x, 1)).max() <= threshold:
            return x, absmax, None, columns
        columns = (~(_absmax(x, 0) <= threshold)).nonzero().squeeze(1)
    part, inliers = x[:, columns], x.clone()
    is_inlier = part.abs() <= threshold
    if by_column:
        is_inlier = is_inlier.all(0, keepdim=True)
    inliers[:, columns] = part.where(is_inlier, 0)
    return inliers, None, part.masked_fill(is_inlier, 0), columns


def _integer_product(quantized: Tensor, weight: Tensor, out: Tensor) -> Tensor:
    """`quantized @ weight.T`, summed exactly, into the contiguous float32 `out`."""
    if _suits_int_mm(quantized):
        return out.copy_(int8_product(_row_major(quantized), _row_major(weight).T, out.view(torch.int32)))
    if weight.shape[1] <= _EXACT_TERMS:
        return torch.mm(quantized.float(), weight.float().T, out=out)
    total = torch.zeros_like(out, dtype=torch.int32)
    for left, right in zip(quantized.split(_EXACT_TERMS, 1), weight.split(_EXACT_TERMS, 1), strict=True):
        total += torch.mm(left.float(), right.float().T, out=out).int()
    return out.copy_(total)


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

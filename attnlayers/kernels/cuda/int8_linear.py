"""Launches the int8 product. `kernels/int8/portable.py` defines what it computes."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from ..block_lists import ceil_div
from ..int8.portable import check_in_features
from . import driver, params
from .arguments import card
from .int8_programs import (
    Streaming,
    Tiled,
    choose_product,
    gather_program,
    gathering_tokens,
    job_count,
    product_program,
    quantise_program,
    target_of,
)
from .operands import address
from .toolchain import architecture_of
from .variants import Target, round_up

_PIECE = 16  # columns that a thread reads at once, as `kPieceWidth`
_STEP = 128  # and that a tile does, as `kStepWidth`
_NO_THRESHOLD = torch.finfo(torch.float32).max  # NaN and infinity still take the outliers' way to the output


def _in_whole_pieces(matrix: Tensor, *, dense: bool) -> Tensor:
    width, (row_stride, column_stride) = matrix.shape[1], matrix.stride()
    if width % _PIECE:
        return F.pad(matrix, (0, -width % _PIECE)).contiguous()
    is_aligned = column_stride == 1 and (matrix.data_ptr() | row_stride * matrix.element_size()) % 16 == 0
    if is_aligned and (row_stride == width or not dense):
        return matrix
    return matrix.clone(memory_format=torch.contiguous_format)


def _workspace(like: Tensor, *sizes: int) -> tuple[Tensor, list[int]]:
    """One allocation, and the addresses of parts of these many bytes."""
    starts = [0]
    for size in sizes:
        starts.append(starts[-1] + round_up(size, 128))
    memory = like.new_empty(starts.pop(), dtype=torch.uint8)
    return memory, [memory.data_ptr() + start for start in starts]


@functools.cache
def target_for(device: int) -> Target:
    return target_of(architecture_of(device))


def int8_linear(
    x: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None, threshold: float | None, by_column: bool
) -> Tensor:
    check_in_features(x.shape[1])
    count, features, device, dtype = x.shape[0], weight.shape[0], x.get_device(), x.dtype
    out = x.new_empty(count, features)
    if out.numel() == 0:
        return out
    # Every copy comes before the first launch, since a product may read the layer while the tokens are quantised.
    x, weight = _in_whole_pieces(x, dense=False), _in_whole_pieces(weight, dense=True)
    weight_scale = weight_scale.contiguous()
    if bias is not None:
        bias = (bias if bias.dtype == dtype else bias.float()).contiguous()
    peaks = torch.linalg.vector_norm(x, torch.inf, dim=0) if by_column and threshold is not None else None

    target, multiprocessors, width = target_for(device), card(device).multi_processor_count, x.shape[1]
    product = choose_product(target, count, features, multiprocessors)
    padded, tiles = round_up(width, _STEP), ceil_div(count, product.tokens)
    terms = 3 if dtype == torch.float32 else 1  # as `kTerms`
    for_gathering = (2 * terms * count * padded, 4 * tiles * padded, 4 * tiles) if isinstance(product, Tiled) else ()
    _memory, (levels, bits, scales, *gathered) = _workspace(
        x, count * padded, count * padded // 8, 4 * tiles * product.tokens, *for_gathering
    )
    row_bytes = x.stride(0) * x.element_size()
    tokens = params.INT8_TOKENS.pack(x.data_ptr(), row_bytes, levels, bits, scales, count, width, padded)
    layer = params.INT8_LAYER.pack(
        *(weight.data_ptr(), weight_scale.data_ptr(), address(bias), out.data_ptr()),
        *(features, bias is not None and bias.dtype == torch.float32),
    )

    limit = _NO_THRESHOLD if threshold is None else min(threshold, _NO_THRESHOLD)
    quantising = params.INT8_QUANTISE.pack(tokens, address(peaks), limit)
    driver.launch(quantise_program(target, dtype), device, count, quantising)
    program, jobs = product_program(target, dtype, product), job_count(product, count, features)
    if isinstance(product, Streaming):
        driver.launch(program, device, jobs, params.INT8_STREAMING.pack(tokens, layer))
        return out

    block_tokens = gathering_tokens(count, product.tokens, multiprocessors - jobs)
    gathering = params.INT8_GATHER.pack(tokens, *gathered, block_tokens, product.tokens)
    driver.launch(gather_program(target, dtype), device, ceil_div(count, block_tokens), gathering)
    maps = (
        driver.matrix_map(device, weight.data_ptr(), 1, features, width, product.features),
        driver.matrix_map(device, levels, 1, count, padded, product.tokens),
        driver.matrix_map(device, gathered[0], terms, count, 2 * padded, product.tokens),
    )
    driver.launch(program, device, min(jobs, multiprocessors), params.INT8_TILED.pack(*maps, tokens, layer, *gathered))
    return out

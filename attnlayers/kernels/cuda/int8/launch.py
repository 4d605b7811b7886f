"""Launches the int8 product. `kernels/int8/portable.py` defines what it computes."""

import functools
import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from ...block_lists import ceil_div
from ...int8.portable import check_in_features
from ..common import round_up, target_of
from ..jit.compiler import Target
from ..jit.launch import Launches
from ..jit.structs import Address, TensorMap
from ..jit.toolchain import architecture_of, properties_of
from . import structs
from .programs import (
    Streaming,
    Tiled,
    choose_product,
    gather_program,
    gathering_tokens,
    product_program,
    quantise_program,
    tile_count,
)

_NAMES = "x", "weight", "weight_scale", "bias", "column_maxima", "out", "workspace"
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


def _workspace(*sizes: int) -> tuple[int, list[Address]]:
    """The bytes of one allocation, and the addresses of parts of these many bytes."""
    *starts, total = itertools.accumulate((round_up(size, 128) for size in sizes), initial=0)
    return total, [Address("workspace", start) for start in starts]


def _matrix_map(start: Address, matrices: int, rows: int, row_bytes: int, box_rows: int) -> TensorMap:
    """A stack of dense matrices of any element type, in boxes of `box_rows` by 128 bytes."""
    return TensorMap(start, (row_bytes // 2, rows, matrices, 1), (row_bytes, rows * row_bytes, 16), 64, box_rows)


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
    maxima = torch.linalg.vector_norm(x, torch.inf, dim=0) if by_column and threshold is not None else None
    limit = _NO_THRESHOLD if threshold is None else min(threshold, _NO_THRESHOLD)
    sizes = count, x.shape[1], x.stride(0), features
    launches, workspace_bytes = _launches(
        target_for(device), device, dtype, *sizes, None if bias is None else bias.dtype, limit, maxima is not None
    )
    launches.run((x, weight, weight_scale, bias, maxima, out, weight.new_empty(workspace_bytes)))
    return out


@functools.lru_cache(maxsize=1024)
def _launches(
    target: Target,
    device: int,
    dtype: torch.dtype,
    count: int,
    width: int,
    row_stride: int,
    features: int,
    bias_dtype: torch.dtype | None,
    threshold: float,
    has_maxima: bool,
) -> tuple[Launches, int]:
    """And the bytes of their workspace."""
    multiprocessors = properties_of(device).multi_processor_count
    product = choose_product(target, count, features, multiprocessors)
    padded, token_tiles = round_up(width, _STEP), ceil_div(count, product.tokens)
    terms = 3 if dtype == torch.float32 else 1  # as `kTerms`
    sizes = [count * padded, count * padded // 8, 4 * token_tiles * product.tokens]
    if isinstance(product, Tiled):
        sizes += [2 * terms * count * padded, 4 * token_tiles * padded, 4 * token_tiles]
    workspace_bytes, (levels, bits, scales, *for_gathering) = _workspace(*sizes)
    tokens = structs.Tokens(
        input=Address("x"),
        input_stride=row_stride * dtype.itemsize,
        levels=levels,
        outlier_bits=bits,
        scales=scales,
        count=count,
        width=width,
        padded_width=padded,
    )
    layer = structs.Layer(
        weight=Address("weight"),
        scales=Address("weight_scale"),
        bias=None if bias_dtype is None else Address("bias"),
        out=Address("out"),
        features=features,
        bias_is_float32=bias_dtype == torch.float32,
    )

    launches, maxima = Launches(device, _NAMES), Address("column_maxima") if has_maxima else None
    quantising = structs.QuantiseParams(tokens=tokens, column_maxima=maxima, threshold=threshold)
    launches.add(quantise_program(target, dtype), count, quantising)
    program, tiles = product_program(target, dtype, product), tile_count(product, count, features)
    if isinstance(product, Streaming):
        launches.add(program, tiles, structs.StreamingParams(tokens=tokens, layer=layer))
        return launches, workspace_bytes

    values, columns, steps = for_gathering
    gathered = structs.Gathered(values=values, columns=columns, steps=steps)
    block_tokens = gathering_tokens(count, product.tokens, multiprocessors - tiles)
    gathering = structs.GatherParams(tokens, gathered, block_tokens=block_tokens, tile_tokens=product.tokens)
    launches.add(gather_program(target, dtype), ceil_div(count, block_tokens), gathering)
    multiplying = structs.TiledParams(
        weight=_matrix_map(Address("weight"), 1, features, width, product.features),
        levels=_matrix_map(levels, 1, count, padded, product.tokens),
        outliers=_matrix_map(values, terms, count, 2 * padded, product.tokens),
        tokens=tokens,
        layer=layer,
        gathered=gathered,
    )
    launches.add(program, min(tiles, multiprocessors), multiplying)
    return launches, workspace_bytes

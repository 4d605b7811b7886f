"""Launches the int8 product. `kernels/int8/portable.py` defines what it computes."""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...block_lists import ceil_div
from ...int8 import portable
from ..common import round_up, target_of, workspace
from ..jit.compiler import Target
from ..jit.launch import Launches
from ..jit.structs import Address, TensorMap
from ..jit.toolchain import architecture_of, properties_of
from . import programs, structs

_NAMES = "x", "weight", "weight_scale", "bias", "out", "workspace", "column_maxima", "group_ends"
_PIECE = 16  # columns that a thread reads at once, as `kPieceWidth`
_WINDOW = 128  # and that a tile does, as `kWindow`
_NO_THRESHOLD = torch.finfo(torch.float32).max  # NaN and infinity still take the outliers' way to the output


class Product(NamedTuple):
    """All that the launches of a call depend on."""

    device: int
    dtype: torch.dtype
    tokens: int
    width: int
    row_stride: int
    features: int
    bias_dtype: torch.dtype | None
    threshold: float | None
    by_column: bool = False
    groups: int = 0


def is_readable(matrix: Tensor, *, dense: bool) -> bool:
    """Whether the kernels can read its rows where they lie."""
    width, (row_stride, column_stride) = matrix.shape[1], matrix.stride()
    is_aligned = column_stride == 1 and (matrix.data_ptr() | row_stride * matrix.element_size()) % 16 == 0
    return width % _PIECE == 0 and is_aligned and (row_stride == width or not dense)


def _readable(matrix: Tensor, *, dense: bool) -> Tensor:
    if is_readable(matrix, dense=dense):
        return matrix
    return F.pad(matrix, (0, -matrix.shape[1] % _PIECE)).clone(memory_format=torch.contiguous_format)


def _matrix_map(start: Address, matrices: int, rows: int, row_bytes: int, box_rows: int) -> TensorMap:
    """A stack of dense matrices of any element type, in boxes of `box_rows` by 128 bytes."""
    return TensorMap(start, (row_bytes // 2, rows, matrices, 1), (row_bytes, rows * row_bytes, 16), 64, box_rows)


@functools.cache
def target_for(device: int) -> Target:
    return target_of(architecture_of(device))


def int8_linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    threshold: float | None,
    by_column: bool,
    group_ends: Tensor | None = None,
) -> Tensor:
    portable.check_in_features(x.shape[1])
    tokens, features, groups = x.shape[0], weight.shape[-2], 0 if group_ends is None else weight.shape[0]
    out = x.new_empty(tokens, features)
    if out.numel() == 0:
        return out
    # Every copy comes before the first launch, since a product may read the layer while the tokens are quantised.
    x, weight = _readable(x, dense=False), _readable(weight.flatten(0, -2), dense=True)
    weight_scale, group_ends = weight_scale.contiguous(), None if group_ends is None else group_ends.int().contiguous()
    if bias is not None:
        bias = (bias if bias.dtype == x.dtype else bias.float()).contiguous()
    maxima = torch.linalg.vector_norm(x, torch.inf, dim=0) if by_column and threshold is not None else None
    sizes, bias_dtype = (tokens, x.shape[1], x.stride(0), features), None if bias is None else bias.dtype
    product = Product(x.get_device(), x.dtype, *sizes, bias_dtype, threshold, maxima is not None, groups)
    launches, workspace_bytes = launches_of(product, target_for(product.device))
    launches.run((x, weight, weight_scale, bias, out, weight.new_empty(workspace_bytes), maxima, group_ends))
    return out


@functools.lru_cache(maxsize=1024)
def launches_of(call: Product, target: Target) -> tuple[Launches, int]:
    """And the bytes of their workspace."""
    device, dtype, count, width, row_stride, features, bias_dtype, threshold, by_column, groups = call
    multiprocessors, grouped, groups = properties_of(device).multi_processor_count, groups > 0, max(groups, 1)
    product = programs.choose_product(target, count, features, multiprocessors, groups)
    padded, token_tiles = round_up(width, _WINDOW), programs.most_token_tiles(count, product.tokens, groups)
    terms = 3 if dtype == torch.float32 else 1  # as `kTerms`
    sizes = [count * padded, count * padded // 8, 4 * (count + product.tokens)]
    if isinstance(product, programs.Tiled):
        sizes += [2 * terms * count * padded, 4 * token_tiles * padded, 8 * token_tiles]
    workspace_bytes, (levels, bits, scales, *for_gathering) = workspace(*sizes)
    tokens = structs.Tokens(
        input=Address("x"),
        input_stride=row_stride * dtype.itemsize,
        levels=levels,
        outlier_bits=bits,
        scales=scales,
        group_ends=Address("group_ends") if grouped else None,
        count=count,
        width=width,
        padded_width=padded,
        groups=groups,
    )
    layer = structs.Layer(
        weight=Address("weight"),
        scales=Address("weight_scale"),
        bias=None if bias_dtype is None else Address("bias"),
        out=Address("out"),
        features=features,
        bias_is_float32=bias_dtype == torch.float32,
    )

    launches, maxima = Launches(device, _NAMES), Address("column_maxima") if by_column else None
    limit = _NO_THRESHOLD if threshold is None else min(threshold, _NO_THRESHOLD)
    launches.add(programs.quantise_program(target, dtype), count, structs.QuantiseParams(tokens, maxima, limit))
    program = programs.product_program(target, dtype, product, grouped)
    tiles = token_tiles * ceil_div(features, product.features)
    if isinstance(product, programs.Streaming):
        launches.add(program, tiles, structs.StreamingParams(tokens, layer, token_tiles))
        return launches, workspace_bytes

    values, columns, lists = for_gathering
    gathered = structs.Gathered(values=values, columns=columns, lists=lists)
    block_tokens, splits = programs.gathering(token_tiles, product.tokens, multiprocessors - tiles)
    gathering = structs.GatherParams(tokens, gathered, block_tokens, tile_tokens=product.tokens, splits=splits)
    blocks = token_tiles * product.tokens // block_tokens * splits
    launches.add(programs.gather_program(target, dtype, grouped), blocks, gathering)
    if program.params is structs.TiledMmaParams:
        launches.add(program, tiles, structs.TiledMmaParams(tokens, layer, gathered, token_tiles))
        return launches, workspace_bytes
    multiplying = structs.TiledParams(
        weight=_matrix_map(Address("weight"), groups, features, width, product.features),
        levels=_matrix_map(levels, 1, count, padded, product.tokens),
        outliers=_matrix_map(values, terms, count, 2 * padded, product.tokens),
        tokens=tokens,
        layer=layer,
        gathered=gathered,
        token_tiles=token_tiles,
    )
    launches.add(program, min(tiles, multiprocessors), multiplying)
    return launches, workspace_bytes


def dequantized(weight: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    if not is_readable(weight, dense=False) or scale.stride(0) != 1 or scale.shape[1] * scale.stride(1) > 1:
        return portable.dequantized(weight, scale, dtype)
    out = weight.new_empty(weight.shape, dtype=dtype)
    _dequantising(weight.get_device(), dtype, *weight.shape, weight.stride(0)).run((weight, scale, out))
    return out


@functools.lru_cache(maxsize=256)
def _dequantising(device: int, dtype: torch.dtype, features: int, width: int, row_stride: int) -> Launches:
    names, program = ("weight", "scale", "out"), programs.dequantise_program(target_for(device), dtype)
    weight, scales, out = map(Address, names)
    params = structs.DequantiseParams(weight, scales, out, row_stride, features, width)
    launches = Launches(device, names)
    launches.add(program, ceil_div(features * width // 8, program.threads), params)
    return launches

"""The structs that the int8 kernels take, under their C++ names. The sources explain the fields."""

from typing import NamedTuple

from ..jit.structs import Int64, Pointer, TensorMap


class Tokens(NamedTuple):
    input: Pointer
    input_stride: Int64
    levels: Pointer
    outlier_bits: Pointer
    scales: Pointer
    group_ends: Pointer
    count: int  # type: ignore[assignment]
    width: int
    padded_width: int
    groups: int


class Layer(NamedTuple):
    weight: Pointer
    scales: Pointer
    bias: Pointer
    out: Pointer
    features: int
    bias_is_float32: int


class Gathered(NamedTuple):
    values: Pointer
    columns: Pointer
    lists: Pointer


class QuantiseParams(NamedTuple):
    tokens: Tokens
    column_maxima: Pointer
    threshold: float


class GatherParams(NamedTuple):
    tokens: Tokens
    gathered: Gathered
    block_tokens: int
    tile_tokens: int
    splits: int


class StreamingParams(NamedTuple):
    tokens: Tokens
    layer: Layer
    token_tiles: int


class TiledParams(NamedTuple):
    weight: TensorMap
    levels: TensorMap
    outliers: TensorMap
    tokens: Tokens
    layer: Layer
    gathered: Gathered
    token_tiles: int


class TiledMmaParams(NamedTuple):
    tokens: Tokens
    layer: Layer
    gathered: Gathered
    token_tiles: int


class DequantiseParams(NamedTuple):
    weight: Pointer
    scales: Pointer
    out: Pointer
    row_stride: Int64
    features: int
    width: int

"""The three kernels, and the structs that they take. The sources explain the fields."""

import functools
from pathlib import Path
from typing import NamedTuple

from .....block_lists import ceil_div
from ....common import SM90A, Macros, make_program, round_up
from ....jit.compiler import Program
from ....jit.structs import Pointer, TensorMap
from ...families import HOPPER
from ...programs import Kernel, make_kernel
from ...structs import Span, TileScheduler, View, Visibility
from ...tiling import Layout, Tiling, planes_bytes, work_info_bytes
from ...variants import Variant

MAX_DIM = 128
CHANNELS_PER_BLOCK = 32  # as `kWidth` in measure_channels.cu
MOST_SPAN = 128  # as `kSpan`


class Source(NamedTuple):
    rows: View
    dim: int


class Quantised(NamedTuple):
    real_keys: Span
    sequences: Pointer
    channels: Pointer
    key_scales: Pointer
    keys: Pointer
    values: Pointer
    sequences_stride: int
    heads: int
    k_len: int
    tiles: int


class KeysParams(NamedTuple):
    key: Source
    value: Source
    quantised: Quantised


class ForwardParams(NamedTuple):
    key: TensorMap
    value: TensorMap
    query: Source
    quantised: Quantised
    visibility: Visibility
    scheduler: TileScheduler
    out: View
    lse: Pointer
    scale: float
    value_dim: int


class Kernels(NamedTuple):
    measure: Program
    quantise: Program
    forward: Kernel
    dim: int  # to which both head dims are padded


def takes(variant: Variant) -> bool:
    is_bare = variant._replace(sparse=False, union=False).is_plain and not variant.paged
    return (
        HOPPER.runs(variant.architecture, variant.dtype)
        and is_bare
        and max(variant.head_dim, variant.value_dim) <= MAX_DIM
    )


def kernels_for(variant: Variant) -> Kernels:
    dim = round_up(max(variant.head_dim, variant.value_dim), 64)
    return _kernels(variant._replace(head_dim=dim, value_dim=dim))


@functools.cache
def _kernels(variant: Variant) -> Kernels:
    dim, folder, layout = variant.head_dim, Path(__file__).parent, _layout(variant)
    tile_k = layout.tiling.tile_k

    def step(name: str, threads: int) -> Program:
        macros: Macros = {"DIM": dim, "TILE_K": tile_k, "THREADS": threads}
        macros |= {"SPARSE": 0, "LISTS_MASK": 0, "UNION_PARTS": 1}  # for `Span`
        label = f"the 8-bit {name} step for {variant.dtype}, in tiles of {tile_k} × {dim}"
        return make_program(folder / f"{name}.cu", name, KeysParams, SM90A, variant.dtype, label, macros, threads)

    forward = make_kernel(HOPPER, folder / "forward_8bit.cu", ForwardParams, variant, layout, "in int8 and FP8")
    return Kernels(step("measure_channels", 512), step("quantise_keys", tile_k * dim // 32), forward, dim)


def _layout(variant: Variant) -> Layout:
    dim = variant.head_dim
    # Wide tiles halve what is spent on each tile besides its scores.
    tile_k, resident_blocks = (64, 2) if variant.fine else (256 if variant.is_plain else 128, 1)
    consumers = 1 if variant.fine else 2
    tiling = Tiling(64 * consumers, tile_k, 4 * consumers, stages=3, resident_blocks=resident_blocks)
    producers, computers = (40, 216) if variant.fine else (24, 240) if variant.is_plain else (40, 232)
    macros = {
        "DIM": dim,
        "OUTPUT_COLUMNS": dim + 8,
        "CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED": 1,
        "OWNS_KEYS": 0,
        "WHOLE_TILES": 1,
        "CONSUMERS": consumers,
        "PRODUCER_REGISTERS": producers,
        "CONSUMER_REGISTERS": computers,
        "PLANE_STAGES": tiling.plane_stages,
        "EVICTS_FIRST": 0,
    }
    queue = tiling.plane_stages * planes_bytes(variant, tiling) + 2 * work_info_bytes(variant, tiling.tile_q)
    stage = 2 * tile_k * dim + 1024 * ceil_div(tile_k, MOST_SPAN) + 32
    return Layout(tiling, round_up(tiling.stages * stage + tiling.tile_q * dim + queue + 96, 1024), macros)

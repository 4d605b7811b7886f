"""Which int8 kernels serve a call, and with what tiles."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...block_lists import ceil_div
from ...int8.portable import MAX_IN_FEATURES, SMALLEST_ABSMAX
from ..common import SM90A, make_program
from ..jit.compiler import Program, Target
from . import structs


class Streaming(NamedTuple):
    """The product for a few tokens. streaming.cu explains the fields."""

    feature_tiles: int
    token_tiles: int
    splits: int
    chunks: int
    resident_blocks: int

    @property
    def features(self) -> int:
        return 16 * self.feature_tiles

    @property
    def tokens(self) -> int:
        return 8 * self.token_tiles


class Tiled(NamedTuple):
    """The product for many."""

    features: int
    tokens: int


STREAMING = (
    Streaming(1, 1, 8, 2, resident_blocks=4),
    Streaming(2, 2, 8, 2, resident_blocks=2),
    Streaming(2, 4, 8, 2, resident_blocks=1),
)
TILES = Tiled(64, 32), Tiled(64, 64), Tiled(64, 128), Tiled(128, 128), Tiled(128, 256)
MMA_TILES = Tiled(128, 64), Tiled(128, 128), Tiled(128, 256)


@functools.lru_cache(maxsize=1024)
def choose_product(
    target: Target, tokens: int, features: int, multiprocessors: int, groups: int = 1
) -> Streaming | Tiled:
    """`groups` share the tokens, unevenly."""
    if (groups := min(groups, tokens)) > 1:
        tokens = 3 * tokens // (2 * groups)
    # Beyond 16 tokens, reading them again for every few features costs more than the tiled kernel's extra launch.
    if tokens <= 16:
        return STREAMING[tokens > 8]

    def tile_count(product: Streaming | Tiled) -> int:
        return groups * ceil_div(tokens, product.tokens) * ceil_div(features, product.features)

    if target != SM90A and (tokens <= 32 or 2 * tile_count(MMA_TILES[0]) < multiprocessors):
        return STREAMING[2]
    # A tile's time follows the rows that it loads from L2, not its products.
    tiles = TILES if target == SM90A else MMA_TILES
    return min(tiles, key=lambda tile: ceil_div(tile_count(tile), multiprocessors) * sum(tile))


def most_token_tiles(tokens: int, tile_tokens: int, groups: int) -> int:
    """However the tokens fall into groups."""
    return min(groups, tokens) + max(0, tokens - groups) // tile_tokens


def gathering(token_tiles: int, tile_tokens: int, idle_multiprocessors: int) -> tuple[int, int]:
    """The tokens of one block, and how many blocks share those.

    A product that leaves multiprocessors idle starts sooner if the gathering keeps to those.
    """
    sizes = [size for size in (32, 64, 128, 256) if size <= tile_tokens]
    size = next((size for size in sizes if token_tiles * tile_tokens // size <= idle_multiprocessors), 32)
    most_blocks = idle_multiprocessors if idle_multiprocessors > 0 else 32
    return size, max(1, min(8, most_blocks // (token_tiles * tile_tokens // size)))


def every_program(target: Target, dtype: torch.dtype) -> list[Program]:
    """All that calls of any size can need, with groups and without."""
    products = (*STREAMING[:2], *TILES) if target == SM90A else (*STREAMING, *MMA_TILES)
    programs = [quantise_program(target, dtype), dequantise_program(target, dtype)]
    for grouped in (False, True):
        programs.append(gather_program(target, dtype, grouped))
        programs += [product_program(target, dtype, product, grouped) for product in products]
    return programs


def _program(
    name: str, target: Target, dtype: torch.dtype, grouped: bool = False, detail: str = "", **macros: Any
) -> Program:
    return make_program(
        Path(__file__).with_name(f"{name}.cu"),
        f"int8_{name}",
        getattr(structs, f"{name.title().replace('_', '')}Params"),
        target,
        dtype,
        f"the {target} int8 {name} kernel for {dtype}{' in groups' * grouped}{detail}",
        {"OUTLIER": "F16" if dtype == torch.float16 else "BF16", "GROUPED": int(grouped), **macros},
        macros["THREADS"],
        macros.get("SHARED_BYTES", 0),
    )


@functools.cache
def quantise_program(target: Target, dtype: torch.dtype) -> Program:
    return _program("quantise", target, dtype, THREADS=512, SMALLEST_ABSMAX=SMALLEST_ABSMAX)


@functools.cache
def dequantise_program(target: Target, dtype: torch.dtype) -> Program:
    return _program("dequantise", target, dtype, THREADS=256)


@functools.cache
def gather_program(target: Target, dtype: torch.dtype, grouped: bool = False) -> Program:
    return _program("gather", target, dtype, grouped, THREADS=1024, MAX_WIDTH=MAX_IN_FEATURES)


@functools.cache
def product_program(target: Target, dtype: torch.dtype, product: Streaming | Tiled, grouped: bool = False) -> Program:
    detail = f", in tiles of {product.features} features × {product.tokens} tokens"
    if isinstance(product, Streaming):
        macros = {name.upper(): value for name, value in product._asdict().items()}
        return _program("streaming", target, dtype, grouped, detail, THREADS=32 * product.splits, **macros)
    stage_bytes, consumers = 128 * (product.features + product.tokens), product.features // 64
    if target != SM90A:
        stages = min(4, target.shared_limit // stage_bytes)
        macros = {"THREADS": 256, "TILE_TOKENS": product.tokens, "STAGES": stages, "SHARED_BYTES": stages * stage_bytes}
        return _program("tiled_mma", target, dtype, grouped, detail, **macros)
    stages = min(12, (target.shared_limit - 1024) // stage_bytes)
    return _program(
        *("tiled", target, dtype, grouped, detail),
        THREADS=128 * (consumers + 1),
        CONSUMERS=consumers,
        PING_PONG_ON=int(consumers > 1),
        EVICTS_FIRST=int(consumers == 1),
        TILE_TOKENS=product.tokens,
        STAGES=stages,
        SHARED_BYTES=stages * stage_bytes + 1024,
    )

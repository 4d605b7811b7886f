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
    """The mma.sync product. streaming.cu explains the fields."""

    feature_tiles: int
    token_tiles: int
    groups: int
    splits: int
    chunks: int
    resident_blocks: int

    @property
    def features(self) -> int:
        return 16 * self.feature_tiles * self.groups

    @property
    def tokens(self) -> int:
        return 8 * self.token_tiles


class Tiled(NamedTuple):
    """The wgmma product."""

    features: int
    tokens: int


ONE_FRAGMENT, TWO_FRAGMENTS = Streaming(1, 1, 1, 8, 2, resident_blocks=4), Streaming(2, 2, 1, 8, 2, resident_blocks=2)
SPLIT_WIDTH, WHOLE_WIDTH = Streaming(2, 4, 1, 8, 2, resident_blocks=1), Streaming(2, 4, 4, 1, 2, resident_blocks=2)
TILES = Tiled(64, 32), Tiled(64, 64), Tiled(64, 128), Tiled(128, 128), Tiled(128, 256)


@functools.lru_cache(maxsize=1024)
def choose_product(target: Target, tokens: int, features: int, multiprocessors: int) -> Streaming | Tiled:
    # Beyond 16 tokens, reading them again for every few features costs more than the tiled kernel's extra launch.
    if tokens <= 16:
        return ONE_FRAGMENT if tokens <= 8 else TWO_FRAGMENTS
    if target != SM90A:
        fills_the_card = tile_count(WHOLE_WIDTH, tokens, features) > multiprocessors
        return WHOLE_WIDTH if fills_the_card and tokens > 32 else SPLIT_WIDTH
    # A tile's time follows the rows that it loads from L2, not its products.
    return min(TILES, key=lambda tile: ceil_div(tile_count(tile, tokens, features), multiprocessors) * sum(tile))


def tile_count(product: Streaming | Tiled, tokens: int, features: int) -> int:
    return ceil_div(tokens, product.tokens) * ceil_div(features, product.features)


def gathering_tokens(tokens: int, tile_tokens: int, idle_multiprocessors: int) -> int:
    """Tokens in one block. A product that leaves multiprocessors idle starts sooner if the gathering keeps to those."""
    fitting = (size for size in (32, 64, 128, 256) if ceil_div(tokens, size) <= idle_multiprocessors)
    return next((size for size in fitting if size <= tile_tokens), 32)


def every_program(target: Target, dtype: torch.dtype) -> list[Program]:
    """All that calls of any size can need."""
    products = ONE_FRAGMENT, TWO_FRAGMENTS, *(TILES if target == SM90A else (SPLIT_WIDTH, WHOLE_WIDTH))
    steps = (quantise_program, gather_program) if target == SM90A else (quantise_program,)
    return [*(step(target, dtype) for step in steps), *(product_program(target, dtype, p) for p in products)]


def _program(name: str, target: Target, dtype: torch.dtype, detail: str = "", **macros: Any) -> Program:
    return make_program(
        Path(__file__).with_name(f"{name}.cu"),
        f"int8_{name}",
        getattr(structs, f"{name.title()}Params"),
        target,
        dtype,
        f"the {target} int8 {name} kernel for {dtype}{detail}",
        {"OUTLIER": "F16" if dtype == torch.float16 else "BF16", **macros},
        macros["THREADS"],
        macros.get("SHARED_BYTES", 0),
    )


@functools.cache
def quantise_program(target: Target, dtype: torch.dtype) -> Program:
    return _program("quantise", target, dtype, THREADS=512, SMALLEST_ABSMAX=SMALLEST_ABSMAX)


@functools.cache
def gather_program(target: Target, dtype: torch.dtype) -> Program:
    return _program("gather", target, dtype, THREADS=1024, MAX_WIDTH=MAX_IN_FEATURES)


@functools.cache
def product_program(target: Target, dtype: torch.dtype, product: Streaming | Tiled) -> Program:
    detail = f", in tiles of {product.features} features × {product.tokens} tokens"
    if isinstance(product, Streaming):
        macros = {name.upper(): value for name, value in product._asdict().items()}
        return _program("streaming", target, dtype, detail, THREADS=32 * product.groups * product.splits, **macros)
    stage_bytes, consumers = 128 * (product.features + product.tokens), product.features // 64
    stages = min(12, (target.shared_limit - 1024) // stage_bytes)
    return _program(
        *("tiled", target, dtype, detail),
        THREADS=128 * (consumers + 1),
        CONSUMERS=consumers,
        EVICTS_FIRST=int(consumers == 1),
        TILE_TOKENS=product.tokens,
        STAGES=stages,
        SHARED_BYTES=stages * stage_bytes + 1024,
    )

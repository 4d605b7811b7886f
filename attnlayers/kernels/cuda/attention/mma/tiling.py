"""Tile sizes of the mma.sync kernels."""

from collections.abc import Iterable

import torch

from ..tiling import (
    Layout,
    Tiling,
    first_that_fits,
    padded_tile_bytes,
    planes_bytes,
    statistics_bytes,
    term_scratch_bytes,
    work_info_bytes,
)
from ..variants import Gradients, SizeClass, Term, Variant


def _halvings(start: int, least: int = 16) -> list[int]:
    return [size for size in (128, 64, 32, 16) if least <= size <= start]


def _choose(variant: Variant, layouts: Iterable[Layout]) -> Layout:
    """Float32's long chains of products leave a lone block of four warps waiting, so room for two comes first."""
    candidates = list(layouts)
    if variant.dtype == torch.float32:
        half = (variant.shared_limit - 1024) // 2  # the driver keeps 1 KiB of each block's
        candidates.sort(key=lambda layout: layout.tiling.warps < 4 or layout.shared_bytes > half)
    return first_that_fits(variant, candidates)


def forward_layout(variant: Variant, tiling: Tiling) -> Layout:
    tiles = padded_tile_bytes(variant, tiling.tile_q + tiling.tile_k, variant.head_dim)
    tiles += padded_tile_bytes(variant, tiling.tile_k, variant.value_dim)
    return Layout(tiling, tiles + planes_bytes(variant, tiling) + work_info_bytes(variant, tiling.tile_q), {})


def forward(variant: Variant, size: SizeClass) -> Layout:
    is_float32, dim = variant.dtype == torch.float32, max(variant.head_dim, variant.value_dim)
    # Shared memory limits mma.sync, so a warp takes 32 rows if its registers allow, to use each key it reads twice.
    tallest = (32 if is_float32 else 128) // (1 if variant.is_plain else 2)
    is_short = size is SizeClass.SMALL or variant.fine or variant.term is Term.VECTORS
    warp_rows = 16 if is_short or dim > tallest else 32
    # A thread holds warp_rows / 32 × (value_dim + tile_k) outputs and scores.
    if is_float32:
        widest = (64 if dim <= 64 else 32) if variant.is_plain else (64 if dim <= 32 else 32 if dim <= 96 else 16)
    else:
        widest = (128 if dim <= 64 else 64) if variant.is_plain else (64 if dim <= 192 else 32)
    # Narrow float32 kernels miss a third block by a few registers. On Hopper it is worth spilling those.
    blocks = 3 if is_float32 and variant.is_plain and dim <= 32 and variant.architecture == 90 else 1
    tilings = (
        Tiling(warp_rows * warps, tile_k, warps, stages=1, resident_blocks=blocks)
        for warps in (4, 2, 1)
        for tile_k in _halvings(widest)
    )
    return _choose(variant, (forward_layout(variant, tiling) for tiling in tilings))


def backward_layout(variant: Variant, gradients: Gradients, tiling: Tiling, warp_rows: int = 16) -> Layout:
    dim = variant.head_dim
    owned, streamed = (
        (tiling.tile_q, tiling.tile_k) if gradients is Gradients.QUERIES else (tiling.tile_k, tiling.tile_q)
    )
    row_bytes = padded_tile_bytes(variant, 1, dim) + padded_tile_bytes(variant, 1, variant.value_dim)
    stage = streamed * row_bytes + statistics_bytes(variant, tiling)
    stage += planes_bytes(variant, tiling, gradients is not Gradients.QUERIES)
    is_paired = warp_rows * tiling.warps > owned
    posted_rows = (owned if is_paired or gradients is Gradients.ALL else 1) + (owned if is_paired else 1)
    total = owned * row_bytes + tiling.stages * stage + work_info_bytes(variant, owned)
    total += padded_tile_bytes(variant, posted_rows, streamed)
    total += term_scratch_bytes(variant, tiling, max(16, streamed * owned // (16 * tiling.warps)))
    rows, columns = _query_piece(dim, tiling, warp_rows)
    return Layout(tiling, total, {"FRAGMENTS": warp_rows // 16, "QUERY_ROWS": rows, "QUERY_COLUMNS": columns})


def _query_piece(dim: int, tiling: Tiling, warp_rows: int) -> tuple[int, int]:
    """dQ is cut into as few pieces as give every warp one, and none larger than the registers left over."""
    if warp_rows == 32 and tiling.tile_q // 32 * (dim // 32) % tiling.warps == 0:
        return 32, 32
    widest = min(64, dim * (tiling.tile_q // 16) // tiling.warps)
    return 16, max((columns for columns in (32, 48, 64) if columns <= widest and dim % columns == 0), default=16)


def _tilings_for_32_rows(variant: Variant, gradients: Gradients) -> list[Tiling]:
    """As in the forward pass, a warp with 32 rows uses what it reads twice. A feature would take the registers."""
    dim = max(variant.head_dim, variant.value_dim)
    if not variant.is_plain:
        return []
    if variant.dtype == torch.float32:
        return [Tiling(64, 64, 8, stages=1)] if gradients is Gradients.KEYS and 64 < dim <= 128 else []
    if gradients is not Gradients.ALL:
        return []
    if dim <= 64:
        return [Tiling(32, 128, 4, resident_blocks=3 if dim <= 32 else 2)]
    return [Tiling(64, 128 if dim <= 128 else 64, 8, stages) for stages in (2, 1)]


def backward(variant: Variant, gradients: Gradients) -> Layout:
    for preferred in _tilings_for_32_rows(variant, gradients):
        if (layout := backward_layout(variant, gradients, preferred, 32)).shared_bytes <= variant.shared_limit:
            return layout

    is_float32, dim = variant.dtype == torch.float32, max(variant.head_dim, variant.value_dim)
    owns_keys = gradients is not Gradients.QUERIES
    keeps_table = owns_keys and variant.learns_term and variant.term is Term.VECTORS  # its sums take registers too
    warps_per_row = 2 if owns_keys and dim > (56 if is_float32 else 32 if keeps_table else 128) else 1
    # A thread holds what it keeps, and for each streamed row a score and a d weight.
    kept = dim // warps_per_row if owns_keys else dim // 2
    if is_float32:
        longest = (64 if kept <= 32 else 32 if kept <= 64 else 16) if variant.is_plain else (32 if kept <= 48 else 16)
    else:
        longest = 64 if kept <= (128 if variant.is_plain else 64) else 32
    longest = min(64, longest * warps_per_row) if not is_float32 else longest
    # The more keys a block owns, the fewer additions dQ takes; but narrow heads gain more from three blocks at once.
    most_owned = 128 if gradients is Gradients.ALL and 64 < dim <= 128 and not (keeps_table or variant.fine) else 64
    if is_float32:  # eight warps would take the registers of two blocks
        most_owned //= warps_per_row
    if variant.is_wide:
        warps_per_row, most_owned, longest = 4, 32, 32
    resident_blocks = 3 if dim <= 64 and variant.is_plain and not is_float32 else 1

    def tiling(owned: int, streamed: int, stages: int) -> Tiling:
        tile_q, tile_k = (streamed, owned) if owns_keys else (owned, streamed)
        return Tiling(tile_q, tile_k, owned // 16 * warps_per_row, stages, resident_blocks=resident_blocks)

    tilings = (
        tiling(owned, streamed, stages)
        for owned in _halvings(most_owned)
        for streamed in _halvings(longest, 32 if owned * warps_per_row > 64 else 16)
        if not keeps_table or streamed <= owned <= 2 * streamed
        for stages in (2, 1)
    )
    return _choose(variant, (backward_layout(variant, gradients, tiling) for tiling in tilings))

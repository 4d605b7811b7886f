"""What the families' tile rules share: the size classes, and the room that the common parts take."""

from collections.abc import Iterable
from typing import NamedTuple

from ...operands import MOST_PARTS
from ..common import round_up
from .variants import SizeClass, Term, Variant, Varies

_TUNED_TILE_Q = 192  # the large tile that the size classes' thresholds were measured with


class Tiling(NamedTuple):
    tile_q: int
    tile_k: int
    warps: int  # that compute
    stages: int = 2  # slots for the tiles that stream past
    owned_stages: int = 1  # and for the tile that a work tile owns
    resident_blocks: int = 1  # per multiprocessor; bounds the registers
    plane_stages: int = 2  # where the planes have slots of their own


class Layout(NamedTuple):
    """A tiling, its shared memory, and the macros that only its kernel has."""

    tiling: Tiling
    shared_bytes: int  # the kernel checks this figure when it compiles
    macros: dict[str, int]


def size_class(batch_heads: int, q_len: int, reach: int, is_positional: bool, sms: int, large_tile_q: int) -> SizeClass:
    """`reach` is the most keys that a query can see."""

    def work_tiles(tile_q: int) -> int:
        return batch_heads * -(-q_len // tile_q)

    def rows_per_sm(tile_q: int) -> float:
        splits = key_splits(work_tiles(tile_q), -(-reach // 128), sms)
        return tile_q * -(-work_tiles(tile_q) // sms) / splits

    def scores_in_tiles(tile_q: int) -> int:
        """In proportion, under a causal mask or a window: a tile takes the keys that any of its rows sees."""
        padded = round_up(q_len, tile_q)
        return padded * (reach + padded - q_len + tile_q)

    if q_len <= 64 or (work_tiles(64) <= sms and work_tiles(64) * reach < 2048 * sms):
        return SizeClass.SMALL  # taller tiles would be half empty, or too few even with the keys shared out
    # With so much work, the ragged edges and the last wave of work tiles count for little.
    is_large = min(q_len, reach) >= 1024 and batch_heads * q_len >= 4 * _TUNED_TILE_Q * sms
    if is_large and is_positional:  # a large tile does a score about 15% faster, but more of them are hidden
        is_large = scores_in_tiles(large_tile_q) <= 1.15 * scores_in_tiles(128)
    # A tile of 256 queries does a row a tenth faster than one of 128, and a little slower than one of 192.
    most_rows = 0.93 * rows_per_sm(_TUNED_TILE_Q) if is_large else 1.1 * rows_per_sm(128)
    if not is_positional and rows_per_sm(256) <= most_rows:
        return SizeClass.EVEN
    return SizeClass.LARGE if is_large else SizeClass.MEDIUM


def key_splits(work_tiles: int, key_tiles: int, slots: int) -> int:
    """Split-KV: among how many work tiles to share each row's keys, when `slots` of them can run at once."""
    splits = min(slots // work_tiles, key_tiles // 2)
    if splits < 2 or key_tiles - key_tiles / splits < 4:  # merging takes about as long as four tiles
        return 1
    return -(-key_tiles // -(-key_tiles // splits))


def first_that_fits(variant: Variant, layouts: Iterable[Layout]) -> Layout:
    return next(layout for layout in layouts if layout.shared_bytes <= variant.shared_limit)


def padded_tile_bytes(variant: Variant, rows: int, columns: int) -> int:
    return rows * (columns * variant.dtype.itemsize + 16)


def planes_bytes(variant: Variant, tiling: Tiling, owns_keys: bool = False) -> int:
    """Of one stage of the bias, the dense mask and the position term."""

    def plane(varies: Varies, itemsize: int) -> int:
        rows = {Varies.BY_BOTH: tiling.tile_q, Varies.BY_KEY: 1}.get(varies, 0)
        return max(16, rows * (tiling.tile_k * itemsize + (32 if itemsize == 4 else 16)))

    diagonals = tiling.tile_q + tiling.tile_k
    term = {
        Term.SCALARS: 4 * diagonals + 16,
        Term.GATED_SCALARS: 4 * (diagonals + tiling.tile_q),
        Term.VECTORS: padded_tile_bytes(variant, diagonals + (tiling.tile_q if owns_keys else 1), variant.head_dim),
    }.get(variant.term, 16)
    return plane(variant.bias, variant.bias_dtype.itemsize) + plane(variant.mask, 1) + term


def term_scratch_bytes(variant: Variant, tiling: Tiling, score_columns: int) -> int:
    """As in term_gradients.cuh. A warp's fragment of the scores has `score_columns`."""
    if not variant.learns_term:
        return 16
    if variant.term is Term.VECTORS:
        return padded_tile_bytes(variant, tiling.tile_q, tiling.tile_k + 16)
    return 4 * tiling.warps * 8 * (score_columns + 8)


def work_info_bytes(variant: Variant, rows: int) -> int:
    return 80 + 8 * rows * (MOST_PARTS if variant.union else 1)


def statistics_per_row(variant: Variant) -> int:
    """As in `RowStatistics`."""
    return 3 + variant.has_bias


def statistics_bytes(variant: Variant, tiling: Tiling) -> int:
    return 4 * statistics_per_row(variant) * tiling.tile_q

"""Tile sizes of the Hopper kernels."""

from ...common import round_up
from ..tiling import (
    Layout,
    Tiling,
    first_that_fits,
    planes_bytes,
    statistics_bytes,
    term_scratch_bytes,
    work_info_bytes,
)
from ..variants import NARROW_DIM, SizeClass, Term, Variant

# CUTLASS keeps the other instruction widths in a header that takes longer to parse.
_COMMON_WIDTHS = {16, 32, 64, 96, 128, 192, 256}
_ONES_BYTES = 128
_NO_PING_PONG, _ON_MMA, _ON_EXP = range(3)  # as `PingPongOn` in ping_pong.cuh


def _slab(columns: int) -> int:
    """Columns per swizzle span: the widest that divides them."""
    return next(slab for slab in (64, 32, 16) if columns % slab == 0)


def _tile_bytes(rows: int, columns: int) -> int:
    return round_up(2 * rows * columns, 1024)


def _layout(variant: Variant, tiling: Tiling, owns_keys: bool, tiles: int, widths: set[int], **macros: int) -> Layout:
    consumers = tiling.warps // 4
    # The producers' and the consumers' registers together fill the multiprocessor's 64K.
    is_slim = variant.term in (Term.SLOPE, Term.VECTORS)  # whose producers manage with few
    has_planes = (variant._replace(term=Term.NONE) if is_slim else variant).has_planes
    of_two = (40, 232) if has_planes or variant.sparse or variant.union or variant.head_dim > NARROW_DIM else (24, 240)
    producers, computers = {1: (40, 216), 3: (32, 160), 4: (32, 112)}.get(consumers, of_two)
    macros |= {"CONSUMERS": consumers, "PRODUCER_REGISTERS": producers, "CONSUMER_REGISTERS": computers}
    macros |= {"PLANE_STAGES": tiling.plane_stages, "EVICTS_FIRST": int(consumers == 1 and not variant.fine)}
    if not widths <= _COMMON_WIDTHS:
        macros["CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED"] = 1
    pipeline = tiling.plane_stages * planes_bytes(variant, tiling, owns_keys)
    pipeline += 2 * work_info_bytes(variant, tiling.tile_k if owns_keys else tiling.tile_q)
    barriers = 96 + 16 * (tiling.owned_stages + 2 * tiling.stages)
    return Layout(tiling, round_up(tiles + pipeline + barriers, 1024), macros)


def _stored_dim(variant: Variant, dim: int) -> int:
    """Unused columns of shared memory cost less than narrow slabs, which are slow to load, while the room lasts."""
    if 64 < dim <= 128 and variant.is_light:
        return 128
    return dim if dim == 16 else round_up(dim, 32)


def forward_layout(variant: Variant, tiling: Tiling) -> Layout:
    head_dim, value_dim = (_stored_dim(variant, dim) for dim in (variant.head_dim, variant.value_dim))
    queries = tiling.owned_stages * _tile_bytes(tiling.tile_q, head_dim)
    streamed = tiling.stages * (_tile_bytes(tiling.tile_k, head_dim) + _tile_bytes(tiling.tile_k, value_dim))
    is_crowded = tiling.warps == 16 and tiling.tile_k > 64  # scores and weights do not fit side by side
    is_crowded |= variant.term is Term.VECTORS  # nor beside the term's product
    return _layout(
        variant,
        tiling,
        False,
        queries + streamed + _ONES_BYTES,
        {tiling.tile_k, variant.value_dim},
        HEAD_SLAB=_slab(head_dim),
        VALUE_SLAB=_slab(value_dim),
        OVERLAPS=int(not is_crowded),
        PING_PONG_ON=_forward_ping_pong(variant, tiling.warps // 4, is_crowded),
    )


def _forward_ping_pong(variant: Variant, consumers: int, is_crowded: bool) -> int:
    dim = max(variant.head_dim, variant.value_dim)
    most_dims = 0 if variant.term is Term.VECTORS else 64 if variant.transforms_scores or variant.dropout else 128
    if consumers == 1 or dim > most_dims:
        return _NO_PING_PONG  # long products keep the consumers out of step by themselves
    exponentials_limit = variant.is_light and dim <= 64 and (consumers == 2 or is_crowded)
    return _ON_EXP if exponentials_limit else _ON_MMA


def _consumers(variant: Variant, size: SizeClass) -> int:
    """With narrow heads the softmax outlasts the products, and more warps hide more of its latencies."""
    dim = max(variant.head_dim, variant.value_dim)
    if size is SizeClass.SMALL or variant.fine:
        return 1
    if size is SizeClass.MEDIUM or dim > 64 or not variant.is_light or variant.sparse or variant.term is not Term.NONE:
        return 2
    return 3 if size is SizeClass.LARGE and dim > 32 and variant.is_plain else 4  # where four would halve tile_k


def forward(variant: Variant, size: SizeClass) -> Layout:
    consumers = _consumers(variant, size)
    # A thread holds value_dim / 2 outputs and 3/4 tile_k scores and weights, and needs some 50 more registers.
    widest = 128 if variant.value_dim <= 128 else 96 if variant.value_dim <= 192 else 80 if variant.is_plain else 64
    if variant.head_dim > 128 and variant.has_planes:
        widest = min(widest, 96)  # a longer product needs more descriptors, in registers that the planes want
    if consumers == 4 and (variant.value_dim > 32 or variant.lists_mask):
        widest = 64  # each has only 112 registers
    if consumers == 1 and variant.head_dim + variant.value_dim >= 256:
        widest = 64  # memory is the limit, and smaller tiles start the products sooner
    if variant.fine:
        widest = 64
    widths = (128, 64, 32) if variant.sparse else (128, 96, 80, 64, 48, 32)
    # What memory is left lets the producers run ahead. With few queries, three stages of narrow tiles or two of wide
    # ones already fill the memory system, and more only lengthen its queues.
    depths = [(4, 2), (2, 2), (2, 1)]
    if consumers == 1:
        depths = [(3, 1), (2, 1)] if widest == 64 else [(2, 1)]
    tilings = (
        Tiling(64 * fewer, w, 4 * fewer, *depth)
        for fewer in (consumers, 1)  # the widest queries leave room for only 64 of them
        for w in widths
        if w <= widest
        for depth in depths
    )
    layouts = (forward_layout(variant, tiling) for tiling in tilings)
    if variant.fine and variant.value_dim <= 128 and not variant.has_planes:
        # A second block hides one's softmax, as a second consumer would.
        paired = forward_layout(variant, Tiling(64, 64, 4, 2, 1, resident_blocks=2))
        if 2 * (paired.shared_bytes + 1024) <= variant.shared_limit:
            return paired
    return first_that_fits(variant, layouts)


def backward_layout(variant: Variant, tiling: Tiling) -> Layout:
    dims, shares_keys = (variant.head_dim, variant.value_dim), tiling.tile_k == 64
    score_columns = tiling.tile_q // 2 if shares_keys else tiling.tile_q
    key_columns, value_columns = (dim // 2 if shares_keys else dim for dim in dims)
    query_columns = variant.head_dim if tiling.tile_q == 128 else variant.head_dim // 2
    owned = tiling.owned_stages * sum(_tile_bytes(tiling.tile_k, dim) for dim in dims)
    streamed = sum(_tile_bytes(tiling.tile_q, dim) for dim in dims) + statistics_bytes(variant, tiling)
    # With any of these the tensor cores are not the limit.
    takes_turns = not (variant.dropout or variant.learns_term or variant.term is Term.VECTORS)
    posted = (4 if shares_keys else 2) * _tile_bytes(tiling.tile_k, tiling.tile_q)
    return _layout(
        variant,
        tiling,
        True,
        owned + tiling.stages * streamed + posted + term_scratch_bytes(variant, tiling, score_columns),
        {score_columns, key_columns, value_columns, query_columns},
        SCORE_COLUMNS=score_columns,
        KEY_COLUMNS=key_columns,
        VALUE_COLUMNS=value_columns,
        QUERY_COLUMNS=query_columns,
        QUERY_SLAB=_slab(key_columns),
        KEY_SLAB=_slab(query_columns),
        VALUE_SLAB=_slab(query_columns if dims[0] == dims[1] else variant.value_dim),
        GRAD_OUT_SLAB=_slab(value_columns),
        # A consumer whose turn it is may wait for the next queries, which with one slot need the other's turn first.
        PING_PONG_ON=_ON_MMA if takes_turns and not shares_keys and tiling.stages > 1 else _NO_PING_PONG,
    )


def backward(variant: Variant) -> Layout:
    # A thread holds dK and dV, and tile_q scores and d weights.
    is_crowded = variant.has_planes and (variant.dropout or variant.transforms_scores)
    most_dims = 0 if variant.fine else 64 if variant.term is Term.VECTORS else 96 if is_crowded else 128
    dim = max(variant.head_dim, variant.value_dim)
    squeezes_in = variant.is_plain and variant.head_dim <= 192 and variant.value_dim <= 128  # as `kIsCrowded`
    tile_k = 128 if dim <= most_dims or squeezes_in else 64
    is_bare = variant._replace(sparse=False, term=Term.NONE).is_plain and not variant.fine
    tile_q = 128 if dim <= 64 and is_bare and variant.term in (Term.NONE, Term.SLOPE, Term.SCALARS) else 64
    depths = ((4, 2), (3, 2), (2, 2), (3, 1), (2, 1), (1, 1))
    tilings = (Tiling(tile_q, tile_k, 8, *depth, plane_stages=planes) for planes in (2, 1) for depth in depths)
    return first_that_fits(variant, (backward_layout(variant, tiling) for tiling in tilings))

"""The kernel for a few queries over stored keys. Both families launch it."""

import functools
from pathlib import Path
from typing import NamedTuple

from ....operands import VECTORS, Operands
from ...common import round_up
from ..family import Family
from ..programs import Kernel, make_kernel
from ..structs import ForwardCall, View
from ..tensors import view
from ..tiling import Layout, Tiling, first_that_fits, planes_bytes, work_info_bytes
from ..variants import NARROW_DIM, Variant

MOST_QUERIES = 32
TILE_HEIGHTS = 16, 32, 64
_FEWEST_BALANCED_KEYS = 1024  # below, the longest sample is over before a merge would pay
_WARPS_PER_SM = 8  # each may then have all the registers that it can address


class Pools(NamedTuple):
    key: View
    value: View
    key_scale: View
    value_scale: View
    head_dim: int
    value_dim: int


class DecodeParams(NamedTuple):
    query: View
    pools: Pools
    call: ForwardCall


def can_decode(operands: Operands) -> bool:
    is_few = operands.query.shape[2] <= MOST_QUERIES and operands.query.element_size() == 2
    return is_few and not operands.dropout_p and operands.layout is None and operands.term != VECTORS


def must_decode(used: Operands) -> bool:
    """For a call that it can run: whether the families' own kernels cannot, or would read the keys several times."""
    return used.key_scale is not None or max(used.query.shape[3], used.value.shape[3]) > NARROW_DIM


def may_be_uneven(used: Operands) -> bool:
    """Likewise, whether one sample may leave most of the card idle unless the keys are shared out on the device."""
    (batch, _, rows, _), has_lengths = used.query.shape, used.key_start is not None or used.key_end is not None
    return has_lengths and batch > 1 and rows <= TILE_HEIGHTS[-1] and used.k_len >= _FEWEST_BALANCED_KEYS


def may_be_latent(operands: Operands) -> bool:
    """Whether the values are the keys' first columns, if both start at one address."""
    (_, key, value), is_wide = operands[:3], operands.key.shape[3] > NARROW_DIM
    return is_wide and value.shape[3] <= key.shape[3] and key.stride() == value.stride() and operands.key_scale is None


def arguments(used: Operands, call: ForwardCall) -> DecodeParams:
    views = (view(name, getattr(used, name)) for name in Pools._fields[:4])
    pools = Pools._make((*views, used.key.shape[3], used.value.shape[3]))
    return DecodeParams(view("query", used.query), pools, call)


def tile_height(variant: Variant, rows: int) -> int:
    heights = TILE_HEIGHTS[:2] if variant.is_wide else TILE_HEIGHTS
    return next((height for height in heights if rows <= height), heights[-1])


def _layout(variant: Variant, tiling: Tiling, is_int8: bool, is_latent: bool) -> Layout:
    dims = (variant.head_dim,) if is_latent else (variant.head_dim, variant.value_dim)
    stage = tiling.tile_k * sum(dim + 16 + 4 if is_int8 else 2 * dim + 16 for dim in dims)
    stage += (2 * variant.value_dim + 16) * is_latent + planes_bytes(variant, tiling)
    posted = 64 * tiling.warps * tiling.tile_k if 16 * tiling.warps > tiling.tile_q else 16
    total = tiling.stages * stage + posted + work_info_bytes(variant, tiling.tile_q)
    fitting = (variant.shared_limit + 1024) // (total + 1024)  # the driver keeps 1 KiB for each block
    tiling = tiling._replace(resident_blocks=min(fitting, _WARPS_PER_SM // tiling.warps))
    return Layout(tiling, total, {"INT8": int(is_int8), "LATENT": int(is_latent)})


@functools.cache
def decode_kernel(
    family: Family, variant: Variant, tile_q: int, is_int8: bool = False, is_latent: bool = False, saves: bool = False
) -> Kernel:
    """`saves` says that a backward pass may follow."""
    dim = max(variant.head_dim, variant.value_dim)
    column_warps = 1 if dim <= 128 else 2 if dim <= 256 else 4
    head_dim, value_dim = (round_up(d, (32 if is_int8 else 16) * column_warps) for d in variant[2:4])
    variant = variant._replace(head_dim=head_dim, value_dim=value_dim, paged=False, balanced=True)
    tilings = (Tiling(tile_q, tile_k, tile_q // 16 * column_warps) for tile_k in (32, 16))
    layout = first_that_fits(variant, (_layout(variant, tiling, is_int8, is_latent) for tiling in tilings))
    detail = f"{tile_q} rows" + ", int8 keys" * is_int8 + ", latent values" * is_latent + " in training" * saves
    source = Path(__file__).with_name("decode.cu")
    return make_kernel(family, source, DecodeParams, variant, layout, detail, OWNS_KEYS=0, RESIDUAL=int(saves), PAGED=1)

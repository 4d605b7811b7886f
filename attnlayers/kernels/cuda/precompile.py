"""Fills the disk cache ahead of time. This needs no GPU."""

import itertools
from collections.abc import Iterator, Sequence

import torch

from ..scoring import Scoring
from .attention import structs
from .attention.decode import TILE_HEIGHTS, decode_kernel, tile_height
from .attention.families import family_for
from .attention.hopper.quantised import programs as quantised
from .attention.programs import backward_kernel, backward_launches, forward_kernel, step_program
from .attention.variants import (
    MAX_HEAD_DIM,
    MAX_VECTOR_TERM_DIM,
    NARROW_DIM,
    BiasGradient,
    Gradients,
    SizeClass,
    Term,
    Variant,
    Varies,
    padded_dim,
)
from .cache.launch import append_program
from .common import target_of
from .int8 import programs as int8_programs
from .jit.compiler import Program, fill_cache
from .jit.toolchain import find_toolchain

_PLANES = {None: Varies.ABSENT, "key": Varies.BY_KEY, "full": Varies.BY_BOTH}
_TERMS = {
    None: Term.NONE,
    "alibi": Term.SLOPE,
    "distance": Term.SCALARS,
    "gated-distance": Term.GATED_SCALARS,
    "relative-keys": Term.VECTORS,
}


def precompile(
    dtypes: Sequence[torch.dtype],
    head_dims: Sequence[int],
    *,
    architecture: int,
    value_dim: int | None = None,
    bias: str | None = None,
    bias_dtype: torch.dtype | None = None,
    dense_mask: str | None = None,
    softcap: bool = False,
    dropout: bool = False,
    block_sparse: bool = False,
    union: bool = False,
    term: str | None = None,
    backward: bool = False,
    int8: bool = False,
    pages: bool = False,
    int8_cache: bool = False,
    lossy: bool = False,
    jobs: int | None = None,
) -> Iterator[str]:
    """Compiles all that calls with these features can need, at any size, and yields a line for each kernel."""
    widest = (
        MAX_VECTOR_TERM_DIM if _TERMS[term] is Term.VECTORS else NARROW_DIM if torch.float32 in dtypes else MAX_HEAD_DIM
    )
    for dim in [*head_dims, *([] if value_dim is None else [value_dim])]:
        if not 1 <= dim <= widest:
            raise ValueError(f"head dims must lie between 1 and {widest}, got {dim}")
    if bias_dtype is not None and bias is None:
        raise ValueError("a bias dtype needs a bias")
    if jobs is not None and jobs < 1:
        raise ValueError(f"jobs must be at least 1, got {jobs}")
    if architecture not in (known := [number for number in find_toolchain().architectures if number >= 80]):
        raise ValueError(f"the architecture must be one of {known}, got {architecture}")
    variants = [
        Variant(
            architecture,
            dtype,
            padded_dim(head_dim, dtype),
            padded_dim(value_dim or head_dim, dtype),
            bias=_PLANES[bias],
            bias_dtype=torch.float32 if bias is None else bias_dtype or dtype,
            mask=_PLANES[dense_mask],
            transform=Scoring(1.0, 1.0 if softcap else None).functor,
            dropout=dropout,
            sparse=block_sparse,
            fine=fine,
            union=union,
            term=_TERMS[term],
            paged=paged,
        )
        for dtype in dtypes
        for head_dim in head_dims
        for fine in {False, block_sparse}
        for paged in {False, pages and not dropout}
    ]
    programs = [program for variant in variants for program in _programs(variant, backward, int8_cache)]
    target = target_of(architecture)
    programs += [append_program(target, dtype) for dtype in dtypes]
    if int8:
        programs += [program for dtype in dtypes for program in int8_programs.every_program(target, dtype)]
    if lossy:
        if not (able := [variant for variant in variants if quantised.takes(variant)]):
            raise ValueError("cutlass_8bit takes none of these calls")
        for kernels in map(quantised.kernels_for, able):
            programs += kernels.measure, kernels.quantise, kernels.forward.program
    return fill_cache(programs, jobs)


def _programs(variant: Variant, backward: bool, int8_cache: bool) -> Iterator[Program]:
    architecture, dtype = variant.architecture, variant.dtype
    family = family_for(architecture, dtype)
    yield from (forward_kernel(family, variant, size).program for size in SizeClass)
    yield step_program(structs.MergeSplits, family, architecture, dtype, variant.has_bias)
    if variant.lists_mask:
        yield step_program(structs.ListTiles, family, architecture, dtype)
    backward = backward and not variant.paged
    if dtype.itemsize == 2 and not (variant.dropout or variant.sparse or variant.term is Term.VECTORS):
        kinds = itertools.product({False, int8_cache}, {False, variant.head_dim > NARROW_DIM}, {False, backward})
        for (is_int8, is_latent, saves), rows in itertools.product(kinds, TILE_HEIGHTS):
            if family.balances and not (is_int8 or variant.is_wide):
                yield forward_kernel(family, variant._replace(balanced=True), SizeClass.SMALL, saves).program
            elif not (is_int8 and (is_latent or saves)) and not (is_latent and variant.value_dim > variant.head_dim):
                yield decode_kernel(family, variant, tile_height(variant, rows), is_int8, is_latent, saves).program
    if not backward:
        return
    yield from (forward_kernel(family, variant, size, True).program for size in SizeClass)
    launches = backward_launches(variant, deterministic=False)
    learned = {
        Varies.BY_KEY: [BiasGradient.PER_KEY],
        Varies.BY_BOTH: [BiasGradient.ADDED] + [BiasGradient.STORED] * (dtype != torch.float32),
    }
    for bias_gradient in (BiasGradient.NONE, *learned.get(variant.bias, ())):
        for learns_term, bundled in itertools.product({False, variant.term is not Term.NONE}, (False, True)):
            trained = variant._replace(learns_term=learns_term, bundled=bundled)
            yield from (backward_kernel(family, trained, gradients, bias_gradient).program for gradients in launches)
    yield step_program(structs.PrepareBackward, family, architecture, dtype, variant.has_bias)
    if Gradients.ALL in launches or variant.term is Term.VECTORS:
        yield step_program(structs.FinishBackward, family, architecture, dtype)

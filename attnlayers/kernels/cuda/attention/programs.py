"""Turns variants into the programs that the compiler takes."""

import functools
from pathlib import Path
from typing import NamedTuple

import torch

from ...operands import MOST_PARTS
from ..common import ELEMENTS, Macros, make_program
from ..jit.compiler import Program
from . import structs
from .families import FAMILIES, family_for
from .family import Family
from .tiling import Layout
from .variants import BiasGradient, Gradients, SizeClass, Term, Variant

_STEPS = {
    structs.ListTiles: "list_tiles",
    structs.MergeSplits: "merge_splits",
    structs.PrepareBackward: "prepare_backward",
    structs.FinishBackward: "finish_backward",
}


class Kernel(NamedTuple):
    family: Family
    program: Program
    layout: Layout


def make_kernel(
    family: Family, source: Path, params: type, variant: Variant, layout: Layout, detail: str, **own: int | str
) -> Kernel:
    """`source` is the family's own, or one that the families share."""
    tiling, direction, is_own = layout.tiling, source.stem, source.is_relative_to(family.folder)
    threads = 32 * tiling.warps + family.producer_threads * is_own
    macros: Macros = {
        "HEAD_DIM": variant.head_dim,
        "VALUE_DIM": variant.value_dim,
        "HAS_BIAS": int(variant.has_bias),
        "BIAS_ELEMENT": ELEMENTS[variant.bias_dtype],
        "BIAS_VARIES": variant.bias.value,
        "MASK_VARIES": variant.mask.value,
        "SCORE_TRANSFORM": variant.transform,
        "DROPOUT": int(variant.dropout),
        "SPARSE": int(variant.sparse),
        "LISTS_MASK": int(variant.lists_mask),
        "UNION_PARTS": MOST_PARTS if variant.union else 1,
        "BUNDLED": int(variant.bundled),
        "BALANCED": int(variant.balanced),
        "TERM": variant.term.value,
        "LAST_TILE_FIRST": int(variant.term is Term.SLOPE and direction == "forward"),
        "WHOLE_TILES": 0,
        "TILE_Q": tiling.tile_q,
        "TILE_K": tiling.tile_k,
        "STAGES": tiling.stages,
        "OWNED_STAGES": tiling.owned_stages,
        "RESIDENT_BLOCKS": tiling.resident_blocks,
        "WARPS": tiling.warps,
        "THREADS": threads,
        "SHARED_BYTES": layout.shared_bytes,
        **layout.macros,
        **own,
    }
    program = make_program(
        source=source,
        name=f"{family.folder.name}_{direction}" if is_own else direction,
        params=params,
        target=family.target(variant.architecture),
        dtype=variant.dtype,
        label=f"the {family.label(variant.architecture)} {direction} kernel for {variant}, {detail}",
        macros=macros,
        threads=threads,
        shared_bytes=layout.shared_bytes,
    )
    return Kernel(family, program, layout)


@functools.cache
def forward_kernel(family: Family, variant: Variant, size: SizeClass, saves: bool = False) -> Kernel:
    """`saves` says that a backward pass may follow."""
    variant, has_residual = variant.for_forward(), saves and variant.dtype.itemsize == 2
    layout, detail = family.forward_layout(variant, size), f"{size.value} sizes" + " in training" * has_residual
    macros = {"OWNS_KEYS": 0, "RESIDUAL": int(has_residual), "PAGED": int(variant.paged)}
    return make_kernel(family, family.folder / "forward.cu", family.forward_params, variant, layout, detail, **macros)


@functools.cache
def backward_kernel(family: Family, variant: Variant, gradients: Gradients, bias_gradient: BiasGradient) -> Kernel:
    variant = variant.for_backward()
    able = [other for other in (family, *FAMILIES) if other.has_backward(variant, gradients)]
    family = family_for(variant.architecture, variant.dtype, able)
    if gradients is Gradients.QUERIES:
        variant = variant._replace(learns_term=variant.learns_term and variant.term is Term.VECTORS, bundled=False)
        bias_gradient = BiasGradient.NONE
    return make_kernel(
        family,
        family.folder / "backward.cu",
        family.backward_params,
        variant,
        family.backward_layout(variant, gradients),
        gradients.value + (" with the bias's gradient" if bias_gradient is not BiasGradient.NONE else ""),
        OWNS_KEYS=int(gradients is not Gradients.QUERIES),
        ADDS_QUERY=int(gradients is Gradients.ALL),
        BIAS_GRADIENT=bias_gradient.value,
        TERM_GRADIENT=int(variant.learns_term),
    )


def backward_launches(variant: Variant, deterministic: bool) -> tuple[Gradients, ...]:
    """A kernel of its own for dQ costs little beside float32's slow products, or the additions of wide heads."""
    is_apart = deterministic or variant.dtype == torch.float32 or variant.is_wide
    return (Gradients.KEYS, Gradients.QUERIES) if is_apart else (Gradients.ALL,)


@functools.cache
def step_program(
    params: type, family: Family, architecture: int, dtype: torch.dtype, has_bias: bool = False
) -> Program:
    """The small kernel that takes these `params`."""
    name = _STEPS[params]
    source, label = Path(__file__).with_name(f"{name}.cu"), f"the {family.label(architecture)} {name} step for {dtype}"
    return make_program(
        source,
        name,
        params,
        family.target(architecture),
        dtype,
        label + " with a bias" * has_bias,
        {"HAS_BIAS": int(has_bias)},
        threads=1024 if params is structs.ListTiles else 128,
    )

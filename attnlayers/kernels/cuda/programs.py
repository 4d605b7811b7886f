"""Turns variants into the programs that the compiler takes."""

import functools
from struct import Struct
from typing import NamedTuple

import torch

from . import hopper_tiling, params, portable_tiling
from .compiler import Program
from .tiling import Layout
from .variants import ELEMENTS, BiasGradient, Gradients, SizeClass, Target, Variant


class Kernel(NamedTuple):
    program: Program
    layout: Layout


def make_program(
    source: str,
    target: Target,
    dtype: torch.dtype,
    arguments: Struct,
    label: str,
    macros: dict[str, int | str],
    threads: int = 128,
    shared_bytes: int = 0,
) -> Program:
    common: dict[str, int | str] = {
        "ELEMENT": ELEMENTS[dtype],
        "HOPPER": int(target.hopper),
        "PARAMS_BYTES": arguments.size,
    }
    return Program(
        source=f"{source}.cu",
        entry=f"attnlayers_{source.replace('/', '_')}",
        arch=f"sm_{target.architecture}{'a' if target.hopper else ''}",
        macros=tuple({**common, **macros}.items()),
        threads=threads,
        shared_bytes=shared_bytes,
        starts_early=target.hopper,
        label=label,
    )


def _kernel(
    direction: str, variant: Variant, layout: Layout, arguments: Struct, detail: str, **own: int | str
) -> Kernel:
    tiling, target = layout.tiling, variant.target
    threads = 32 * tiling.warps + (128 if target.hopper else 0)
    macros: dict[str, int | str] = {
        "HEAD_DIM": variant.head_dim,
        "VALUE_DIM": variant.value_dim,
        "BIAS_ELEMENT": ELEMENTS[variant.bias_dtype],
        "BIAS_VARIES": variant.bias.value,
        "MASK_VARIES": variant.mask.value,
        "SOFTCAP": int(variant.softcap),
        "DROPOUT": int(variant.dropout),
        "SPARSE": int(variant.sparse),
        "TILE_Q": tiling.tile_q,
        "TILE_K": tiling.tile_k,
        "STAGES": tiling.stages,
        "OWNED_STAGES": tiling.owned_stages,
        "RESIDENT_BLOCKS": tiling.resident_blocks,
        "THREADS": threads,
        "SHARED_BYTES": layout.shared_bytes,
        **layout.macros,
        **own,
    }
    source = f"{'hopper' if target.hopper else 'portable'}/{direction}"
    label = f"the {target} {direction} kernel for {variant}, {detail}"
    return Kernel(
        make_program(source, target, variant.dtype, arguments, label, macros, threads, layout.shared_bytes), layout
    )


@functools.cache
def forward_kernel(variant: Variant, size: SizeClass, residual: bool = False) -> Kernel:
    hopper = variant.target.hopper
    return _kernel(
        "forward",
        variant,
        (hopper_tiling if hopper else portable_tiling).forward(variant, size),
        params.HOPPER_FORWARD if hopper else params.PORTABLE_FORWARD,
        f"{size.value} sizes" + " in training" * residual,
        OWNS_KEYS=0,
        RESIDUAL=int(residual),
    )


@functools.cache
def backward_kernel(variant: Variant, gradients: Gradients, bias_gradient: BiasGradient) -> Kernel:
    variant = variant.for_backward()
    if gradients is Gradients.QUERIES:  # only the mma.sync family has a kernel that owns queries
        variant, bias_gradient = variant._replace(target=variant.target._replace(hopper=False)), BiasGradient.NONE
    hopper = variant.target.hopper
    return _kernel(
        "backward",
        variant,
        hopper_tiling.backward(variant) if hopper else portable_tiling.backward(variant, gradients),
        params.HOPPER_BACKWARD if hopper else params.PORTABLE_BACKWARD,
        gradients.value + (" with the bias's gradient" if bias_gradient is not BiasGradient.NONE else ""),
        OWNS_KEYS=int(gradients is not Gradients.QUERIES),
        ADDS_QUERY=int(gradients is Gradients.ALL),
        BIAS_GRADIENT=bias_gradient.value,
    )


def backward_launches(dtype: torch.dtype, deterministic: bool) -> tuple[Gradients, ...]:
    """In float32 the products are slow enough that a kernel of its own for dQ costs little."""
    return (Gradients.KEYS, Gradients.QUERIES) if deterministic or dtype == torch.float32 else (Gradients.ALL,)


@functools.cache
def step_program(name: str, target: Target, dtype: torch.dtype) -> Program:
    """One of the small kernels around the main ones: merge_splits, prepare_backward or finish_backward."""
    return make_program(name, target, dtype, getattr(params, name.upper()), f"the {target} {name} step for {dtype}", {})

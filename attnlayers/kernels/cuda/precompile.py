"""Fills the disk cache ahead of time. This needs no GPU."""

import logging
import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor

import torch

from . import cache, int8_programs
from .compiler import Program, cache_key, cached_cubin
from .programs import backward_kernel, backward_launches, forward_kernel, step_program
from .toolchain import ToolchainError, find_toolchain
from .variants import MAX_HEAD_DIM, BiasGradient, Gradients, SizeClass, Target, Variant, Varies, padded_dim

_PLANES = {None: Varies.ABSENT, "key": Varies.BY_KEY, "full": Varies.BY_BOTH}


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
    backward: bool = False,
    int8: bool = False,
    jobs: int | None = None,
) -> Iterator[str]:
    """Compiles all that calls with these features can need, at any size, and yields a line for each kernel."""
    for dim in [*head_dims, *([] if value_dim is None else [value_dim])]:
        if not 1 <= dim <= MAX_HEAD_DIM:
            raise ValueError(f"head dims must lie between 1 and {MAX_HEAD_DIM}, got {dim}")
    if bias_dtype is not None and bias is None:
        raise ValueError("a bias dtype needs a bias")
    if jobs is not None and jobs < 1:
        raise ValueError(f"jobs must be at least 1, got {jobs}")
    if architecture not in (known := [number for number in find_toolchain().architectures if number >= 80]):
        raise ValueError(f"the architecture must be one of {known}, got {architecture}")
    variants = [
        Variant(
            Target.for_call(architecture, dtype, portable=False),
            dtype,
            padded_dim(head_dim, dtype),
            padded_dim(value_dim or head_dim, dtype),
            bias=_PLANES[bias],
            bias_dtype=torch.float32 if bias is None else bias_dtype or dtype,
            mask=_PLANES[dense_mask],
            softcap=softcap,
            dropout=dropout,
            sparse=block_sparse,
        )
        for dtype in dtypes
        for head_dim in head_dims
    ]
    programs = [program for variant in variants for program in _programs(variant, backward)]
    if int8:
        target = int8_programs.target_of(architecture)
        programs += [program for dtype in dtypes for program in int8_programs.every_program(target, dtype)]
    return fill_cache(programs, jobs)


def _programs(variant: Variant, backward: bool) -> Iterator[Program]:
    yield from (forward_kernel(variant, size).program for size in SizeClass)
    yield step_program("merge_splits", variant.target, variant.dtype)
    if not backward:
        return
    yield from (forward_kernel(variant, size, variant.dtype != torch.float32).program for size in SizeClass)
    launches = backward_launches(variant.dtype, deterministic=False)
    learned = {
        Varies.BY_KEY: [BiasGradient.PER_KEY],
        Varies.BY_BOTH: [BiasGradient.ADDED] + [BiasGradient.STORED] * (variant.dtype != torch.float32),
    }
    for bias_gradient in (BiasGradient.NONE, *learned.get(variant.bias, ())):
        yield from (backward_kernel(variant, gradients, bias_gradient).program for gradients in launches)
    yield step_program("prepare_backward", variant.target, variant.dtype)
    if Gradients.ALL in launches:
        yield step_program("finish_backward", variant.target, variant.dtype)


def fill_cache(programs: Sequence[Program], jobs: int | None = None) -> Iterator[str]:
    missing = {}
    for key, program in {cache_key(program): program for program in programs}.items():
        if cache.read(key) is None:
            missing[key] = program
        else:
            yield f"found {program.label}"
    # NVRTC does not compile in parallel across threads.
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), logging.disable) as pool:
        for (key, program), _ in zip(missing.items(), pool.map(cached_cubin, missing.values()), strict=True):
            if cache.read(key) is None:
                raise ToolchainError(
                    f"cannot write to {cache.cache_dir()}; set ATTNLAYERS_CACHE_DIR to a writable folder"
                )
            yield f"compiled {program.label}"

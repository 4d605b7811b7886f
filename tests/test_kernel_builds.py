"""A covering set of kernels compiles, with no GPU, and without spills or serialised wgmma."""

import itertools
import re

import pytest
from contract import TUNED_FOR
from torch import bfloat16, float16, float32

from attnlayers.kernels.cuda import int8_programs as int8
from attnlayers.kernels.cuda.compiler import compile_program
from attnlayers.kernels.cuda.programs import backward_kernel, backward_launches, forward_kernel, step_program
from attnlayers.kernels.cuda.variants import BiasGradient, Gradients, SizeClass, Target, Variant, Varies, padded_dim

SMALL, MEDIUM, EVEN, LARGE = SizeClass
ALL, KEYS, QUERIES = Gradients
NONE, STORED, ADDED, PER_KEY = BiasGradient
ABSENT, BY_QUERY, BY_KEY, BY_BOTH = Varies
HOPPER = Target(90, hopper=True)
SM80, SM89, SM90, SM100, SM120 = (Target(architecture, hopper=False) for architecture in (80, 89, 90, 100, 120))
EVERYTHING = {"bias": BY_BOTH, "mask": BY_BOTH, "softcap": True, "dropout": True, "sparse": True}

# Each row is compiled forward and backward. Between them they reach every tile rule and every feature.
COVERING = [
    (Variant(HOPPER, float16, 16, 16), MEDIUM, ALL, NONE),
    (Variant(HOPPER, bfloat16, 64, 64), LARGE, ALL, NONE),
    (Variant(HOPPER, bfloat16, 64, 64, dropout=True), MEDIUM, ALL, NONE),
    (Variant(HOPPER, bfloat16, 64, 64, BY_BOTH, bfloat16), MEDIUM, ALL, STORED),
    (Variant(HOPPER, float16, 48, 80, BY_KEY, float16, BY_QUERY), SMALL, KEYS, PER_KEY),
    (Variant(HOPPER, bfloat16, 128, 128), LARGE, ALL, NONE),
    (Variant(HOPPER, bfloat16, 128, 128, sparse=True), LARGE, ALL, NONE),
    (Variant(HOPPER, float16, 128, 128, BY_BOTH, float16, dropout=True), MEDIUM, ALL, ADDED),
    (Variant(HOPPER, float16, 128, 128, **EVERYTHING), MEDIUM, ALL, ADDED),
    (Variant(HOPPER, bfloat16, 192, 128, BY_QUERY, mask=BY_KEY, softcap=True), MEDIUM, KEYS, NONE),
    (Variant(HOPPER, bfloat16, 256, 256), LARGE, ALL, NONE),
    (Variant(HOPPER, float16, 256, 256, **EVERYTHING), MEDIUM, ALL, STORED),
    (Variant(SM80, bfloat16, 64, 64), LARGE, ALL, NONE),
    (Variant(SM80, float16, 128, 128), LARGE, ALL, NONE),
    (Variant(SM80, bfloat16, 256, 256), LARGE, ALL, NONE),
    (Variant(SM80, float32, 24, 24), MEDIUM, KEYS, NONE),
    (Variant(SM80, bfloat16, 64, 64, BY_BOTH, bfloat16, dropout=True), MEDIUM, ALL, STORED),
    (Variant(SM89, bfloat16, 128, 128, BY_KEY, bfloat16), SMALL, ALL, PER_KEY),
    (Variant(SM89, float16, 256, 256, **EVERYTHING), MEDIUM, ALL, ADDED),
    # With a dense mask as well, this forward kernel spills 64 bytes: its result alone takes half the registers.
    (Variant(SM89, float32, 256, 256, BY_BOTH), MEDIUM, QUERIES, NONE),
    (Variant(SM89, float32, 64, 64, mask=BY_BOTH, dropout=True), MEDIUM, KEYS, NONE),
    (Variant(SM90, float32, 128, 128, BY_BOTH), MEDIUM, KEYS, ADDED),
    (Variant(SM90, bfloat16, 96, 96, sparse=True), MEDIUM, QUERIES, NONE),
    (Variant(SM100, bfloat16, 128, 128), LARGE, ALL, NONE),
    (Variant(SM120, float16, 64, 64, dropout=True), MEDIUM, ALL, NONE),
]
INT8_PRODUCTS = [
    (HOPPER, float16, int8.ONE_FRAGMENT),
    (HOPPER, bfloat16, int8.TWO_FRAGMENTS),
    (SM80, float16, int8.WHOLE_WIDTH),
    (SM89, float32, int8.SPLIT_WIDTH),
    (SM120, bfloat16, int8.ONE_FRAGMENT),
    *((HOPPER, dtype, tile) for dtype, tile in zip((float16, float32, bfloat16) * 2, int8.TILES[::-1], strict=False)),
]
FOUR_CONSUMERS = [
    Variant(HOPPER, float16, 32, 32),
    Variant(HOPPER, bfloat16, 32, 32, BY_KEY, mask=BY_KEY),
    Variant(HOPPER, bfloat16, 64, 64, BY_KEY, bfloat16),
]
PROGRAMS = [
    *(forward_kernel(variant, EVEN).program for variant in FOUR_CONSUMERS),
    *(forward_kernel(variant, size).program for variant, size, _, _ in COVERING),
    *(forward_kernel(variant, size, True).program for variant, size, _, _ in COVERING if variant.dtype != float32),
    *(backward_kernel(variant, gradients, bias).program for variant, _, gradients, bias in COVERING),
    *(step_program(name, HOPPER, bfloat16) for name in ("merge_splits", "prepare_backward", "finish_backward")),
    *(step_program(name, SM80, float32) for name in ("merge_splits", "prepare_backward")),
    *(
        program(target, dtype)
        for program in (int8.quantise_program, int8.gather_program)
        for target, dtype in ((HOPPER, float16), (HOPPER, float32))
    ),
    int8.quantise_program(SM80, bfloat16),
    *(int8.product_program(target, dtype, product) for target, dtype, product in INT8_PRODUCTS),
]


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.label)
def test_a_kernel_compiles_cleanly(cuda_toolchain, program):
    if int(program.arch.removeprefix("sm_").removesuffix("a")) not in cuda_toolchain.architectures:
        pytest.skip(f"this NVRTC predates {program.arch}")
    cubin, log = compile_program(program)
    assert program.entry.encode() in cubin
    assert not re.search(r"C75\d\d|warning", log), log
    if cuda_toolchain.nvrtc_version in TUNED_FOR:
        assert re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", log) == ["0", "0", "0"]


@pytest.mark.parametrize("target", [HOPPER, SM80, SM89, SM120], ids=str)
def test_every_variant_has_tiles_that_fit_the_card(target):
    assert SM89.shared_limit == SM120.shared_limit == 99 * 1024
    dtypes = [float16] if target.hopper else [float16, float32]
    dims = [1, 24, 48, 64, 80, 128, 144, 192, 208, 256]
    for dtype, head_dim, value_dim, features in itertools.product(
        dtypes, dims, dims, [{}, {"bias": BY_KEY}, EVERYTHING]
    ):
        variant = Variant(target, dtype, padded_dim(head_dim, dtype), padded_dim(value_dim, dtype), **features)
        launches = {*backward_launches(dtype, deterministic=False), *backward_launches(dtype, deterministic=True)}
        kernels = [forward_kernel(variant, size) for size in SizeClass]
        kernels += [backward_kernel(variant, gradients, NONE) for gradients in launches]
        assert all(kernel.program.shared_bytes <= target.shared_limit for kernel in kernels), variant


@pytest.mark.parametrize("target", [HOPPER, SM80], ids=str)
def test_precompile_knows_every_int8_product(target):
    sizes = itertools.product([1, 9, 17, 33, 100, 300, 600, 9000], [7, 1024, 4096, 30000])
    chosen = {int8.product_program(target, float16, int8.choose_product(target, *size, 132)) for size in sizes}
    steps = {int8.quantise_program(target, float16), int8.gather_program(target, float16)}
    assert set(int8.every_program(target, float16)) - steps == chosen

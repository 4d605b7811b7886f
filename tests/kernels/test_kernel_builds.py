"""A covering set of kernels compiles, with no GPU, and without spills or serialised wgmma."""

import itertools
import multiprocessing
import re

import pytest
from contract import TUNED_FOR
from torch import bfloat16, float16, float32

from attnlayers.kernels.cuda.attention.decode import TILE_HEIGHTS, decode_kernel, tile_height
from attnlayers.kernels.cuda.attention.families import HOPPER, MMA
from attnlayers.kernels.cuda.attention.hopper.quantised.programs import kernels_for
from attnlayers.kernels.cuda.attention.programs import backward_kernel, backward_launches, forward_kernel, step_program
from attnlayers.kernels.cuda.attention.structs import FinishBackward, ListTiles, MergeSplits, PrepareBackward
from attnlayers.kernels.cuda.attention.variants import (
    BiasGradient,
    Gradients,
    SizeClass,
    Term,
    Variant,
    Varies,
    padded_dim,
)
from attnlayers.kernels.cuda.cache.launch import append_program
from attnlayers.kernels.cuda.common import SM90A
from attnlayers.kernels.cuda.int8 import programs as int8
from attnlayers.kernels.cuda.jit.compiler import Target, compile_program
from attnlayers.kernels.cuda.norm.launch import norm_program

SMALL, MEDIUM, EVEN, LARGE = SizeClass
ALL, KEYS, QUERIES = Gradients
NONE, STORED, ADDED, PER_KEY = BiasGradient
ABSENT, BY_QUERY, BY_KEY, BY_BOTH = Varies
_, SLOPE, SCALARS, GATED, VECTORS = Term
SM80, SM89, SM120 = map(Target, (80, 89, 120))
EVERYTHING = {"bias": BY_BOTH, "mask": BY_BOTH, "transform": "Softcap", "dropout": True, "sparse": True}

# Each row is compiled forward and backward. Between them they reach every tile rule and every feature.
COVERING = [
    (HOPPER, Variant(90, float16, 16, 16), MEDIUM, ALL, NONE),
    (HOPPER, Variant(90, bfloat16, 64, 64), LARGE, ALL, NONE),
    (HOPPER, Variant(90, bfloat16, 64, 64, dropout=True), MEDIUM, ALL, NONE),
    (HOPPER, Variant(90, bfloat16, 64, 64, BY_BOTH, bfloat16), MEDIUM, ALL, STORED),
    (HOPPER, Variant(90, float16, 48, 80, BY_KEY, float16, BY_QUERY), SMALL, KEYS, PER_KEY),
    (HOPPER, Variant(90, bfloat16, 128, 128), LARGE, ALL, NONE),
    (HOPPER, Variant(90, bfloat16, 128, 128, sparse=True), LARGE, ALL, NONE),
    (HOPPER, Variant(90, float16, 128, 128, BY_BOTH, float16, dropout=True), MEDIUM, ALL, ADDED),
    (HOPPER, Variant(90, float16, 128, 128, **EVERYTHING), MEDIUM, ALL, ADDED),
    (HOPPER, Variant(90, bfloat16, 192, 128, BY_QUERY, mask=BY_KEY, transform="Softcap"), MEDIUM, KEYS, NONE),
    (HOPPER, Variant(90, bfloat16, 192, 128, bundled=True), LARGE, ALL, NONE),
    (HOPPER, Variant(90, bfloat16, 256, 256), LARGE, ALL, NONE),
    (HOPPER, Variant(90, bfloat16, 512, 512, bundled=True), LARGE, KEYS, NONE),
    (HOPPER, Variant(90, float16, 256, 256, **EVERYTHING), MEDIUM, ALL, STORED),
    (HOPPER, Variant(90, bfloat16, 128, 128, sparse=True, fine=True), LARGE, ALL, NONE),
    (HOPPER, Variant(90, bfloat16, 128, 128, mask=BY_BOTH), LARGE, ALL, NONE),
    (HOPPER, Variant(90, bfloat16, 128, 128, union=True), LARGE, ALL, NONE),
    (HOPPER, Variant(90, bfloat16, 128, 128, term=SLOPE), LARGE, ALL, NONE),
    # At head dim 64 this backward kernel spills 40 bytes, and still beats the smaller tiles that would spill none.
    (HOPPER, Variant(90, bfloat16, 32, 32, term=SCALARS, learns_term=True), LARGE, ALL, NONE),
    (HOPPER, Variant(90, bfloat16, 64, 64, term=VECTORS, learns_term=True), LARGE, ALL, NONE),
    (HOPPER, Variant(90, float16, 128, 128, dropout=True, term=VECTORS, learns_term=True), MEDIUM, ALL, NONE),
    (MMA, Variant(80, bfloat16, 64, 64, dropout=True, term=VECTORS, learns_term=True), MEDIUM, ALL, NONE),
    (MMA, Variant(89, float32, 64, 64, term=VECTORS, learns_term=True), MEDIUM, QUERIES, NONE),
    (MMA, Variant(89, float16, 64, 64, union=True, term=GATED, learns_term=True), MEDIUM, KEYS, NONE),
    (MMA, Variant(80, bfloat16, 64, 64), LARGE, ALL, NONE),
    (MMA, Variant(80, float16, 128, 128), LARGE, ALL, NONE),
    (MMA, Variant(80, bfloat16, 256, 256), LARGE, ALL, NONE),
    (MMA, Variant(80, float32, 24, 24), MEDIUM, KEYS, NONE),
    (MMA, Variant(80, bfloat16, 64, 64, BY_BOTH, bfloat16, dropout=True), MEDIUM, ALL, STORED),
    (MMA, Variant(89, bfloat16, 128, 128, BY_KEY, bfloat16), SMALL, ALL, PER_KEY),
    (MMA, Variant(89, float16, 256, 256, **EVERYTHING), MEDIUM, ALL, ADDED),
    # With a dense mask as well, this forward kernel spills 64 bytes: its result alone takes half the registers.
    (MMA, Variant(89, float32, 256, 256, BY_BOTH), MEDIUM, QUERIES, NONE),
    (MMA, Variant(89, float32, 64, 64, mask=BY_BOTH, dropout=True), MEDIUM, KEYS, NONE),
    (MMA, Variant(90, float32, 128, 128, BY_BOTH), MEDIUM, KEYS, ADDED),
    (MMA, Variant(90, bfloat16, 96, 96, sparse=True), MEDIUM, QUERIES, NONE),
    (MMA, Variant(100, bfloat16, 128, 128), LARGE, ALL, NONE),
    (MMA, Variant(120, float16, 64, 64, dropout=True), MEDIUM, ALL, NONE),
]
INT8_PRODUCTS = [
    (SM90A, float16, int8.STREAMING[0]),
    (SM90A, bfloat16, int8.STREAMING[1]),
    (SM80, float16, int8.MMA_TILES[2]),
    (SM89, float32, int8.STREAMING[2]),
    (SM89, float32, int8.MMA_TILES[0]),
    (SM120, bfloat16, int8.STREAMING[0]),
    *((SM90A, dtype, tile) for dtype, tile in zip((float16, float32, bfloat16) * 2, int8.TILES[::-1], strict=False)),
]
FOUR_CONSUMERS = [
    Variant(90, float16, 32, 32),
    Variant(90, float16, 32, 32, BY_KEY, float16),
    Variant(90, bfloat16, 32, 32, BY_KEY, mask=BY_KEY),
    Variant(90, bfloat16, 64, 64, BY_KEY, bfloat16),
]
PROGRAMS = [
    *(forward_kernel(HOPPER, variant, EVEN, saves).program for variant in FOUR_CONSUMERS for saves in (False, True)),
    *(
        forward_kernel(family, variant._replace(learns_term=False, bundled=False), size, saves).program
        for family, variant, size, _, _ in COVERING
        for saves in (False, True)
    ),
    forward_kernel(HOPPER, Variant(90, bfloat16, 128, 128, paged=True), LARGE).program,
    forward_kernel(MMA, Variant(80, float16, 64, 64, paged=True), LARGE).program,
    forward_kernel(HOPPER, Variant(90, bfloat16, 128, 128, paged=True, balanced=True), SMALL).program,
    decode_kernel(HOPPER, Variant(90, bfloat16, 128, 128), 16, is_int8=True).program,
    decode_kernel(HOPPER, Variant(90, bfloat16, 576, 512), 32, is_latent=True).program,
    decode_kernel(MMA, Variant(80, float16, 256, 256, BY_KEY, transform="Softcap"), 64, saves=True).program,
    append_program(SM80, bfloat16),
    *(backward_kernel(family, variant, gradients, bias).program for family, variant, _, gradients, bias in COVERING),
    *(step_program(step, HOPPER, 90, bfloat16) for step in (ListTiles, MergeSplits, PrepareBackward, FinishBackward)),
    *(step_program(step, MMA, 80, float32, True) for step in (MergeSplits, PrepareBackward)),
    *(
        program(target, dtype)
        for program in (int8.quantise_program, int8.gather_program)
        for target, dtype in ((SM90A, float16), (SM90A, float32))
    ),
    int8.quantise_program(SM80, bfloat16),
    int8.dequantise_program(SM80, float32),
    int8.product_program(SM90A, bfloat16, int8.TILES[-1], grouped=True),
    int8.product_program(SM80, bfloat16, int8.STREAMING[0], grouped=True),
    *kernels_for(Variant(90, bfloat16, 128, 128))[:2],
    kernels_for(Variant(90, bfloat16, 128, 128)).forward.program,
    kernels_for(Variant(90, float16, 64, 64)).forward.program,
    kernels_for(Variant(90, float16, 128, 128, sparse=True, fine=True, union=True)).forward.program,
    *(norm_program(target, dtype) for target, dtype in ((SM90A, bfloat16), (SM80, float16))),
    *(int8.product_program(target, dtype, product) for target, dtype, product in INT8_PRODUCTS),
]


@pytest.fixture(scope="module")
def fresh_process():
    """In one that has run other work on a GPU, NVRTC may allocate a register differently."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        yield pool


@pytest.mark.parametrize("program", list(dict.fromkeys(PROGRAMS)), ids=lambda program: program.label)
def test_a_kernel_compiles_cleanly(cuda_toolchain, fresh_process, program):
    if program.target.architecture not in cuda_toolchain.architectures:
        pytest.skip(f"this NVRTC predates {program.target}")
    cubin, log = fresh_process.apply(compile_program, [program])
    assert program.entry.encode() in cubin
    assert not re.search(r"C75\d\d|warning", log), log
    if cuda_toolchain.nvrtc_version in TUNED_FOR:
        spilled = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", log)
        is_one_short = (
            cuda_toolchain.nvrtc_version == (13, 2) and "forward kernel for float32, head dims 256" in program.label
        )
        assert spilled == ["0", "0", "0"] or (is_one_short and spilled == ["8", "4", "4"])


@pytest.mark.parametrize(("family", "target"), [(HOPPER, SM90A), (MMA, SM80), (MMA, SM89), (MMA, SM120)])
def test_every_variant_has_tiles_that_fit_the_card(family, target):
    assert SM89.shared_limit == SM120.shared_limit == 99 * 1024
    dtypes = [float16] if family is HOPPER else [float16, float32]
    dims = [1, 24, 48, 64, 80, 128, 144, 192, 208, 256, 320, 576]
    learned = [
        more | {"term": term, "learns_term": True}
        for more in ({}, EVERYTHING | {"union": True})
        for term in (GATED, VECTORS)
    ]
    mixes = [{}, {"bias": BY_KEY}, EVERYTHING, {"sparse": True, "fine": True}, *learned]
    for dtype, head_dim, value_dim, features in itertools.product(dtypes, dims, dims, mixes):
        if max(head_dim, value_dim) > (128 if features.get("term") is VECTORS else 256 if dtype == float32 else 576):
            continue
        variant = Variant(
            target.architecture, dtype, padded_dim(head_dim, dtype), padded_dim(value_dim, dtype), **features
        )
        launches = {*backward_launches(variant, deterministic=False), *backward_launches(variant, deterministic=True)}
        kernels = [forward_kernel(family, variant, size) for size in SizeClass]
        kernels += [backward_kernel(family, variant, gradients, NONE) for gradients in launches]
        if dtype == float16 and features.get("term") is not VECTORS:
            heights = {tile_height(variant, rows) for rows in TILE_HEIGHTS}
            kernels += [decode_kernel(family, variant, rows, int8) for rows in heights for int8 in (False, True)]
        assert all(kernel.program.shared_bytes <= target.shared_limit for kernel in kernels), variant


@pytest.mark.parametrize("head_dim", [64, 128, 192, 256])
def test_a_plain_hopper_kernel_loads_ahead(head_dim):
    """At 256 a few bytes decide it, and with one stage the backward pass takes a third longer."""
    variant = Variant(90, bfloat16, head_dim, head_dim)
    kernels = forward_kernel(HOPPER, variant, LARGE), backward_kernel(HOPPER, variant, ALL, NONE)
    assert all(kernel.layout.tiling.stages >= 2 for kernel in kernels)


@pytest.mark.parametrize("target", [SM90A, SM80], ids=str)
def test_precompile_knows_every_int8_product(target):
    sizes = itertools.product([1, 9, 17, 33, 100, 300, 600, 9000], [7, 1024, 4096, 30000])
    products = {int8.choose_product(target, *size, 132) for size in sizes}
    chosen = {int8.product_program(target, float16, each, grouped) for each in products for grouped in (False, True)}
    assert {each for each in int8.every_program(target, float16) if "tiles" in each.label} == chosen

"""Blocks and counts far beyond the lengths."""

import sys

import pytest
import torch
from contract import check_backends, random_inputs, with_gradients
from torch.nn.attention.flex_attention import BlockMask

from attnlayers import BlockSparse, Causal, attention
from attnlayers.masks._lowered import Extent

HUGE = [2**31, 2**40, sys.maxsize, 10**30]
huge_sizes = pytest.mark.parametrize("size", HUGE)
Q_LEN, K_LEN = 140, 270


def blocks(block_shape):
    shape = (2, 2, -(-Q_LEN // block_shape[0]), -(-K_LEN // block_shape[1]))
    return torch.arange(torch.Size(shape).numel()).view(shape) % 5 != 1, block_shape


@huge_sizes
@pytest.mark.parametrize(
    "shapes",
    [[(128, None)], [(None, 128)], [(None, None)], [(50, None)], [(None, None), (None, 256)], [(None, 64), (7, None)]],
    ids=str,
)
def test_a_block_beyond_the_length(device, shapes, size):
    layouts = [blocks((rows or size, columns or size)) for rows, columns in shapes]
    masks = [BlockSparse(layout.to(device), shape) for layout, shape in layouts]
    mask = masks[0] if len(masks) == 1 else masks[0] & masks[1]
    arguments = with_gradients(random_inputs(device, torch.float16, q_len=Q_LEN, k_len=K_LEN))
    lowered = mask._lower(Extent(2, 2, Q_LEN, K_LEN, arguments["query"].device)).blocks
    assert lowered.rows <= 256 and lowered.columns <= 384
    assert masks[0].block_shape == layouts[0][1]
    same_as = [
        ("BlockSparse", {"layout": layout, "block_shape": (min(rows, Q_LEN), min(columns, K_LEN))})
        for layout, (rows, columns) in layouts
    ]
    check_backends(arguments | {"mask": mask}, same_as=same_as)


def test_one_lone_block_serves_every_length(device):
    for size in (2**31, sys.maxsize):
        mask = BlockSparse(torch.ones(1, 1, 1, 1, dtype=torch.bool), (size, size))
        for length in (5, 300, 130):
            arguments = random_inputs(device, torch.float16, q_len=length, k_len=length)
            check_backends(arguments | {"mask": mask})


@pytest.mark.parametrize("size", [2**31, sys.maxsize, 10**30])
def test_a_huge_block_compiles(device, size):
    mask = BlockSparse(torch.tensor([True, False], device=device).view(1, 2, 1, 1), (size, size))
    torch.compiler.reset()
    compiled = torch.compile(attention, fullgraph=True, dynamic=True, backend="eager")
    for length in (40, 300):
        arguments = random_inputs(device, torch.float16, q_len=length, k_len=length + 3) | {"backend": "block_sparse"}
        torch.testing.assert_close(compiled(**arguments, mask=mask), attention(**arguments, mask=mask))


@huge_sizes
@pytest.mark.parametrize("mask", [None, Causal()], ids=str)
def test_top_k(device, size, mask):
    query, key, _ = random_inputs(device, torch.float32, q_len=Q_LEN, k_len=K_LEN).values()
    for huge, same in [((size, 32), (Q_LEN, 32)), ((32, size), (32, K_LEN))]:
        got, expected = (BlockSparse.top_k(query, key, 2, shape, mask=mask) for shape in (huge, same))
        assert got.block_shape == huge and torch.equal(got.layout, expected.layout)
    assert BlockSparse.top_k(query, key, size, (size, 32), mask=mask).layout.all()


@huge_sizes
def test_patterns_and_converters(size):
    pattern = BlockSparse.local_global_random
    for huge, same in [((size, 16), (1000, 16)), ((16, size), (16, 1000))]:
        for local in (0, 1):
            got, expected = (pattern(270, 40, shape, local_blocks=local, global_blocks=0) for shape in (huge, same))
            assert torch.equal(got.layout, expected.layout)
    for count in ("local_blocks", "global_blocks", "random_blocks"):
        assert pattern(270, 40, (4, 4), **{count: size}).layout.all()
    with pytest.raises(ValueError, match="too large"):
        pattern(size, size)
    with pytest.raises(ValueError, match="too large"):
        pattern(2000, 2000, num_heads=size)
    first = torch.zeros(1, 1, 1, 1, dtype=torch.int32)
    assert BlockSparse.from_indices(first, 1, (size, size)).to_dense(9, 11).all()
    flex = BlockMask.from_kv_blocks(first[0] + 1, first, BLOCK_SIZE=size, seq_lengths=(9, 11))
    assert BlockSparse.from_block_mask(flex).to_dense(9, 11).all()

"""`block_sparse` never reads a tile that the mask hides: a NaN there would reach the results through a weight of 0."""

import pytest
import torch
from contract import random_inputs, with_gradients
from reference import error

from attnlayers import BlockSparse, Causal, Global, Window, attention
from attnlayers.diagnostics._measure import peak_bytes

LENGTH = 1024


def with_a_gap(shape, device):
    visible = torch.ones(shape, dtype=torch.bool, device=device)
    return visible.index_fill(-1, torch.arange(320, 640, device=device), False)


MASKS = {
    "a bool tensor": lambda device: with_a_gap((384, LENGTH), device),
    "its rows misaligned": lambda device: with_a_gap((2, 1, 384, LENGTH + 3), device)[..., :LENGTH],
    "one row of it": lambda device: with_a_gap((2, 1, 1, LENGTH), device),
    "a union": lambda device: Window(70, 70) | Global(5),
    "blocks of 64": lambda device: BlockSparse(
        ((torch.arange(16, device=device) - 6.5).abs() > 1).expand(1, 1, 6, 16), (64, 64)
    ),
}


@pytest.mark.parametrize("name", MASKS)
def test_hidden_tiles_are_not_read(device, name):
    clean, mask = random_inputs(device, torch.bfloat16, q_len=384, k_len=LENGTH, head_dim=64), MASKS[name](device)
    poisoned = clean | {"value": clean["value"].clone()}
    poisoned["value"][:, :, 400:500] = torch.nan
    for backend in ["block_sparse", "cutlass_mma"][: 1 + (device == "cuda")]:
        found = []
        for tensors in map(with_gradients, (poisoned, clean)):
            out = attention(**tensors, mask=mask, backend=backend)
            found.append([out, *torch.autograd.grad(out, [tensors["query"], tensors["value"]], clean["query"])])
        assert max(error(got, expected.double()) for got, expected in zip(*found, strict=True)) < 0.01


@pytest.mark.parametrize(
    "mask",
    [Window(64, 64) | Global(4, 4), Causal() | Global(4), (Window(64, 0) | Global(4)) & Causal()],
    ids=["Longformer", "a prefix", "StreamingLLM"],
)
def test_the_usual_unions_hold_nothing_of_the_scores_size(device, mask):
    length = 16384
    query = torch.randn(1, 1, length, 16, device=device, requires_grad=True)

    def step():
        return torch.autograd.grad(attention(query, query, query, mask=mask).sum(), query)

    assert peak_bytes(step, [] if device == "cpu" else [query.device]) < length**2 / 2

"""A call of a known signature skips the checks and the choice, and nothing else, on backends with no launches too."""

import gc
import weakref

import pytest
import torch
from contract import random_inputs
from torch.nn.attention import SDPBackend, sdpa_kernel

from attnlayers import ALiBi, BlockSparse, Causal, Global, Padding, Window, attention, explain, functional
from attnlayers.backends._plans import CACHE


def lengths():
    return torch.randint(1, 10, (2,))


ARGUMENTS = {
    "plain": lambda: {},
    "band": lambda: {"mask": Window(2, 1), "scale": 0.3},
    "padding": lambda: {"mask": Padding(lengths()) & Causal()},
    "union": lambda: {"mask": Window(1, 1) | Global(2, 2)},
    "dense": lambda: {"mask": torch.rand(2, 1, 9, 9) < 0.6},
    "blocks": lambda: {"mask": BlockSparse(torch.rand(1, 1, 3, 3) < 0.7, (3, 3))},
    "bias": lambda: {"bias": torch.randn(2, 1, 9, 9, dtype=torch.float64)},
    "flat bias": lambda: {"bias": torch.randn(9, 9, dtype=torch.float64)},
    "term": lambda: {"bias": ALiBi(torch.rand(2))},
    "scoring": lambda: {"softcap": 2.0, "sinks": torch.randn(2, dtype=torch.float64), "return_lse": True},
}


@pytest.mark.parametrize("backend", ["auto", "block_sparse"])
@pytest.mark.parametrize("kind", ARGUMENTS)
def test_a_later_call_uses_its_own_values(backend, kind):
    torch.manual_seed(0)
    for _ in range(3):
        heads = torch.randn(3, 2, 2, 9, 8, dtype=torch.float64, requires_grad=True)
        arguments, found = ARGUMENTS[kind](), []
        for name in (backend, "naive"):
            outputs = attention(*heads, **arguments, backend=name)
            out = outputs[0] if kind == "scoring" else outputs
            found.append((outputs, torch.autograd.grad(out.square().sum(), heads)))
        torch.testing.assert_close(*found)


@pytest.mark.parametrize("backend", ["auto", "sdpa", "block_sparse"])
def test_it_is_checked_once_and_no_tensor_is_kept(monkeypatch, device, backend):
    tensors, mask = random_inputs(device, torch.float32), torch.rand(2, 1, 9, 11, device=device) < 0.6
    first = attention(**tensors, mask=mask, backend=backend).detach()
    monkeypatch.setattr(functional, "checked_call", None)
    assert torch.equal(attention(**tensors, mask=mask, backend=backend), first)
    references = [weakref.ref(tensor) for tensor in (*tensors.values(), mask)]
    del tensors, mask
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


@pytest.mark.parametrize("backend", ["auto", "sdpa"])
def test_autocast_counts_after_a_call_without_it(device, backend):
    tensors = random_inputs(device, torch.float32)
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float32):
        with torch.autocast(device, dtype, enabled=dtype != torch.float32):
            assert attention(**tensors, backend=backend).dtype == dtype


def test_auto_chooses_again_without_torchs_fused_kernel():
    heads = torch.randn(3, 1, 4, 1024, 8).unbind()
    assert explain(*heads).backend == "sdpa"
    attention(*heads)
    with sdpa_kernel(SDPBackend.MATH):
        assert explain(*heads).backend == "block_sparse"
        found = attention(*heads)
        CACHE.clear()
        assert torch.equal(found, attention(*heads, backend="block_sparse"))

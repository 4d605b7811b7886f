"""A large level in the bias, offsets in the heads, huge scores, and very few or very many keys."""

import copy

import pytest
import torch
from contract import (
    assert_within_bounds,
    backend_results,
    build_mask,
    check_backends,
    exact_results,
    random_inputs,
    with_gradients,
)
from large_values import LEVEL_CASES, levelled_call, offset_call, opposed_call
from reference import error

from attnlayers import Causal, MultiHeadAttention, RelPositionMultiHeadAttention, attention

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("level", "length"), [(-1e9, 20), (-1e9, 330), (1e9, 330), (-3e4, 150), (1e30, 20)])
@pytest.mark.parametrize("case", LEVEL_CASES)
def test_a_large_level_rounds_no_score_away(device, case, level, length, dtype):
    arguments, parts, exact = levelled_call(case, device, dtype, level, length)
    for options in ({}, {"return_lse": True}):
        expected = exact(**options)
        naive = check_backends(arguments | options, parts, exact=expected)["naive"]
        # In 16 bits the others are held to naive's error, so that needs a bound of its own.
        for name in ("out", "query", "key", "value"):
            assert error(naive[name], expected[name]) < max(8 * torch.finfo(dtype).eps, 1e-5), name


def test_naive_keeps_its_other_derivatives_beside_a_level():
    query, key, value = with_gradients(
        random_inputs("cpu", torch.float64, batch=1, q_len=3, k_len=3, head_dim=2)
    ).values()
    bias, sinks = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(3, 3), (2,)])

    def attend(query, bias, sinks):
        return attention(query, key, value, mask=Causal(), bias=bias, sinks=sinks, return_lse=True, backend="naive")

    assert torch.autograd.gradcheck(attend, (query, bias, sinks), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(attend, (query, bias, sinks))
    levels = torch.tensor([0, -1e15, 1e15], dtype=torch.float64)
    outs, _ = torch.func.vmap(lambda level: attend(query, level.expand(3, 3), level.expand(2)))(levels)
    torch.testing.assert_close(outs, outs[:1].expand_as(outs))


def test_returned_weights_ignore_the_level(device):
    layer, x = MultiHeadAttention(32, 2, device=device), torch.randn(1, 9, 32, device=device)
    got = layer(x, attn_bias=torch.full((9, 9), -1e9, device=device), need_weights=True)
    torch.testing.assert_close(got, layer(x, need_weights=True))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("level", [-1e9, 1e9])
@pytest.mark.parametrize("length", [24, 600, 1100], ids=["whole", "cpu_blocks", "blocks"])
def test_a_large_level_rounds_no_position_score_away(device, length, level, dtype):
    """Only the first half of the keys has the level, and the first half of the queries sees no other."""
    layer = RelPositionMultiHeadAttention(16, 1, device=device, dtype=dtype)
    x, half = 2 * torch.randn(1, length, 16, device=device, dtype=dtype), length // 2
    bias = torch.where(torch.arange(length, device=device) < half, level, 0.0).to(dtype)[None, None, None]
    exact_layer = copy.deepcopy(layer).double()
    exact_layer.backend = "naive"
    got, exact = layer(x, mask=Causal(), attn_bias=bias)[:, :half], exact_layer(x[:, :half].double(), mask=Causal())
    bound = max(4 * torch.finfo(dtype).eps, 1e-5)
    assert error(got, exact) < bound
    gradients = [
        torch.autograd.grad(y.square().sum(), m.pos_proj.weight)[0] for y, m in [(got, layer), (exact, exact_layer)]
    ]
    assert error(*gradients) < 2 * bound


@pytest.fixture(params=["block_sparse", "cutlass", "cutlass_mma"])
def kernels(request):
    """One of the backends whose kernels are ours, and its device."""
    if request.param != "block_sparse" and not torch.cuda.is_available():
        pytest.skip("it needs a GPU")
    return request.param, "cpu" if request.param == "block_sparse" else "cuda"


def check(backend, arguments, parts=()):
    exact = exact_results(arguments, parts)
    arguments = arguments | {"mask": build_mask(parts, arguments["query"].device)}
    assert_within_bounds(backend_results(backend, arguments), exact, backend_results("naive", arguments), backend)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("offset", [8, 64])
@pytest.mark.parametrize("k_len", [1, 2, 3, 256])
def test_our_kernels_with_offsets(kernels, k_len, offset, dtype):
    backend, device = kernels
    check(backend, offset_call(dtype, offset, device, k_len=k_len), [("Causal", {"offset": 0})])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("q_len", "k_len"), [(1024, 1024), (40, 4096)], ids=["square", "split"])
def test_our_kernels_with_offsets_and_more_keys(kernels, q_len, k_len, dtype):
    backend, device = kernels
    check(backend, offset_call(dtype, 8, device, q_len=q_len, k_len=k_len))


@pytest.mark.parametrize("k_len", [1, 2, 3, 4, 300])
def test_our_kernels_with_huge_equal_scores(kernels, k_len):
    backend, device = kernels
    check(backend, opposed_call(torch.bfloat16, k_len, device))
    arguments = opposed_call(torch.float32, k_len, device)
    got, exact = backend_results(backend, arguments), exact_results(arguments)
    assert all(error(got[name], exact[name]) < 1e-5 for name in ("out", "value"))
    # In float32 the bound grows with the inputs' scale. On a GPU, a lone key's d score is a difference that rounds.
    assert error(got["query"], exact["query"]) < 1e-5 * 1e4
    assert error(got["key"], exact["key"]) < (1e-5 if device == "cpu" or k_len > 1 else 1e-5 * 1e4)


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
def test_our_kernels_with_very_many_keys(kernels, dtype):
    backend, device = kernels
    arguments = random_inputs(device, dtype, batch=1, heads=1, q_len=3, k_len=2**19 + 5, head_dim=4)
    arguments["value"] += 1
    check(backend, with_gradients(arguments) | {"return_lse": True})
    # Equal terms make the rounding errors of a running sum add up.
    arguments["key"][:, :, 1:], arguments["value"][:] = 0, 0.7
    check(backend, with_gradients(arguments) | {"return_lse": True})

"""Dropout draws from torch's generator, and backward sees forward's draw, even when forward is recomputed."""

import functools

import pytest
import torch
from contract import (
    able_backends,
    expected_refusals,
    half_and_single,
    needs_cuda,
    random_inputs,
    results,
    upstream_gradients,
    with_gradients,
)
from hypothesis import given
from hypothesis import strategies as st
from reference import error, exact_attention
from torch.utils.checkpoint import checkpoint

from attnlayers import Causal, Padding, RelPositionMultiHeadAttention, attention
from attnlayers.kernels.cuda.attention import geometry

RATE = 0.3


def revealing_call(device, dtype, **options):
    """The values are the identity, so the output is the weights after dropout."""
    arguments = random_inputs(device, dtype, q_len=64, k_len=64, head_dim=64)
    value = torch.eye(64, device=device, dtype=dtype).repeat(2, 2, 1, 1)
    return arguments | {"value": value, "dropout_p": RATE} | options


def assert_one_draw_explains(got, arguments, label):
    """The output and all gradients are those of the formula with the draw that the output shows."""
    kept = got["out"] != 0
    assert kept.float().mean().item() == pytest.approx(1 - RATE, abs=0.02), label

    def formula(query, key, value, bias=None):
        return (exact_attention(query, key, value.detach(), bias=bias)[0] * kept / (1 - RATE)) @ value

    tensors = {name: t.detach().double() for name, t in arguments.items() if isinstance(t, torch.Tensor)}
    exact = results(formula, with_gradients(tensors), upstream_gradients(arguments))
    # Another draw would be off by tenths.
    bound = 1e-5 if got["out"].dtype == torch.float32 else 4 * torch.finfo(got["out"].dtype).eps
    for name, tensor in got.items():
        assert error(tensor, exact[name]) < bound, (label, name)


@half_and_single
@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("with_bias", [False, True])
def test_kept_weights_are_rescaled_and_backward_sees_the_draw(device, dtype, gradients, with_bias):
    arguments = revealing_call(device, dtype, bias=torch.randn(64, 64).to(device, dtype) if with_bias else None)
    arguments = with_gradients(arguments) if gradients else arguments
    for backend in able_backends(arguments):
        assert_one_draw_explains(results(attention, arguments | {"backend": backend}), arguments, backend)


@half_and_single
def test_the_seed_decides_the_draw(device, dtype):
    arguments = revealing_call(device, dtype)
    for backend in able_backends(arguments):
        torch.manual_seed(1)
        first, second = (attention(**arguments, backend=backend) != 0 for _ in range(2))
        torch.manual_seed(1)
        assert torch.equal(attention(**arguments, backend=backend) != 0, first), backend
        for one, other in [(first, second), (first[0], first[1]), (first[:, 0], first[:, 1])]:
            agreement = (one == other).float().mean().item()
            assert agreement == pytest.approx(RATE**2 + (1 - RATE) ** 2, abs=0.03), backend


@half_and_single
def test_hidden_keys_stay_hidden_and_the_lse_precedes_dropout(device, dtype):
    mask = Causal() & Padding([40, 0])
    arguments = revealing_call(device, dtype, mask=mask)
    for backend in able_backends(arguments):
        assert not attention(**arguments, backend=backend).masked_select(~mask.to_dense(64, 64, device=device)).any()
    arguments["return_lse"] = True
    for backend in able_backends(arguments):
        _, lse = attention(**arguments, backend=backend)
        _, undropped = attention(**arguments | {"dropout_p": 0.0}, backend=backend)
        assert error(lse, undropped.double()) < 2 * torch.finfo(dtype).eps, backend


@half_and_single
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_repeats_the_draw(device, dtype, use_reentrant):
    for backend in able_backends(with_gradients(revealing_call(device, dtype))):
        arguments = with_gradients(revealing_call(device, dtype))
        leaves = {name: arguments[name] for name in ("query", "key", "value")}
        attend = functools.partial(attention, dropout_p=RATE, backend=backend)
        out = checkpoint(attend, *leaves.values(), use_reentrant=use_reentrant)
        out.backward(upstream_gradients(arguments)["out"].to(dtype))
        assert_one_draw_explains({"out": out} | {name: leaf.grad for name, leaf in leaves.items()}, arguments, backend)


def check_compiled(arguments, backend, compiler, *, checkpointed, budget):
    def attend(query, key, value, bias):
        return attention(query, key, value, bias=bias, dropout_p=RATE, backend=backend)

    def step(query, key, value, dropout_p, bias=None):
        if checkpointed:
            return checkpoint(attend, query, key, value, bias, use_reentrant=False)
        return attend(query, key, value, bias)

    torch.compiler.reset()
    function = torch.compile(step, fullgraph=True, backend=compiler)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        if reasons := expected_refusals(backend, arguments, compile_budget=budget):
            # The compiler wraps the error, and that of torch 2.8 drops its message.
            with pytest.raises(RuntimeError, match=reasons[0] if torch.__version__ >= "2.9" else "UnsupportedError"):
                results(function, arguments)
        else:
            assert_one_draw_explains(results(function, arguments), arguments, backend)


@pytest.mark.parametrize(
    ("checkpointed", "budget"), [(False, 1.0), (True, 1.0), (False, 0.0), (False, 0.05), (True, 0.0)]
)
@pytest.mark.parametrize("with_bias", [False, True])
def test_compiled_recomputation_repeats_the_draw(device, checkpointed, budget, with_bias):
    bias = torch.randn(64, 64).to(device, torch.float16) if with_bias else None
    arguments = with_gradients(revealing_call(device, torch.float16, bias=bias))
    for backend in able_backends(arguments):
        if backend != "auto":
            check_compiled(arguments, backend, "aot_eager", checkpointed=checkpointed, budget=budget)


@pytest.mark.usefixtures("inductor")
@pytest.mark.parametrize("backend", ["naive", "sdpa"])
def test_inductor_repeats_the_draw_with_no_memory_budget(device, backend):
    arguments = with_gradients(revealing_call(device, torch.float16 if device == "cuda" else torch.float32))
    check_compiled(arguments, backend, "inductor", checkpointed=False, budget=0.0)


@pytest.mark.parametrize("backend", ["block_sparse", "relative"])
def test_two_compiled_calls_on_the_same_tensors_draw_apart(device, backend):
    layer = RelPositionMultiHeadAttention(16, 1, dropout=0.5, device=device)
    x = torch.randn(1, 1100, 16, device=device, requires_grad=True)  # long enough to be taken in blocks

    def once():
        return layer(x) if backend == "relative" else attention(*[x[None]] * 3, dropout_p=0.5, backend=backend)

    torch.compiler.reset()
    first, second = torch.compile(lambda: (once(), once()), fullgraph=True, backend="aot_eager_decomp_partition")()
    assert not torch.equal(first, second)


@given(rate=st.floats(0, 1, exclude_max=True) | st.sampled_from([n / 2**16 for n in (1, *range(31743, 31748), 2**15)]))
def test_the_kernels_threshold_drops_that_share_of_all_draws(rate):
    draws, threshold = torch.arange(2**16).short().view(torch.float16), geometry.dropout(rate).threshold
    is_dropped = (draws < draws[threshold & 0xFFFF]) ^ bool(threshold >> 31)
    assert abs(is_dropped.sum().item() - rate * 2**16) <= 1.5


@needs_cuda
@pytest.mark.parametrize("backend", ["cutlass", "cutlass_mma"])
@pytest.mark.parametrize("rate", [0.002, 0.1, 0.49, 0.51, 0.995])
def test_the_kernels_drop_at_any_rate(backend, rate):
    zeros = torch.zeros(4, 16, 512, 64, device="cuda", dtype=torch.bfloat16)
    value = torch.eye(64).to(zeros).repeat(4, 16, 1, 1).requires_grad_()
    out = attention(zeros, zeros[:, :, :64], value, dropout_p=rate, backend=backend)
    for half in (out[..., ::2], out[..., 1::2]):
        assert abs((half == 0).float().mean().item() - rate) < 5 * (rate * (1 - rate) / half.numel()) ** 0.5
    (gradient,) = torch.autograd.grad(out.sum(), value)
    torch.testing.assert_close(gradient[..., 0].float(), out.float().sum(2), rtol=0.02, atol=0)

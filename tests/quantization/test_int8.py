"""Int8Linear against the formula in float64: values, gradients, bad input, and inside the attention layers."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import bfloat16, float16, float32, float64, nn
from torch.autograd import forward_ad

from attnlayers import (
    Causal,
    Int8Linear,
    MultiHeadAttention,
    Padding,
    TransformerEncoder,
    available_backends,
    compare_backends,
    quantize_int8,
    set_backend,
)
from attnlayers.diagnostics._measure import peak_bytes
from attnlayers.kernels.int8 import operators, portable


def dequantised(layer):
    return layer.weight.double() * layer.weight_scale.double()[:, None]


def holding(weight, **options):
    layer = Int8Linear(weight.shape[1], weight.shape[0], bias=False, **options)
    layer.load_state_dict({"weight": weight})
    return layer


def assert_follows_formula(layer, x):
    got, weight, wide = layer(x), dequantised(layer), x.double().reshape(-1, x.shape[-1])
    is_outlier = wide.abs() > (torch.inf if layer.threshold is None else layer.threshold)
    if layer.outliers == "column":
        is_outlier = is_outlier.any(0).expand_as(wide)
    step = wide.masked_fill(is_outlier, 0).abs().amax(1, keepdim=True) / 127
    levels = (wide / step).masked_fill(is_outlier | (step == 0), 0)
    rounded = torch.where(is_outlier, wide, levels.round() * step)
    bias = 0 if layer.bias is None else layer.bias.double()
    exact = rounded @ weight.T + bias

    # Float32 may round a level that is all but halfway in the other direction.
    bound = (((levels.abs() % 1 - 0.5).abs() < 1e-4) * step) @ weight.abs().T
    bound += 2e-6 * (rounded.abs() @ weight.abs().T + abs(bias)) + torch.finfo(x.dtype).eps / 2 * (exact.abs() + bound)
    assert got.dtype == x.dtype and got.shape == (*x.shape[:-1], layer.out_features) and got.is_contiguous()
    assert ((got.double().view_as(exact) - exact).abs() <= bound + 1e-7).all()


def distance(got, exact):
    return ((got.double() - exact.double()).norm() / exact.double().norm()).item()


@settings(max_examples=120)
@given(
    leading=st.lists(st.integers(0, 5), max_size=3),
    in_features=st.sampled_from([1, 2, 7, 16, 65, 1030]),
    out_features=st.sampled_from([1, 3, 8, 33]),
    dtype=st.sampled_from([float16, bfloat16, float32, float64]),
    bias_dtype=st.sampled_from([None, float16, float32, float64]),
    threshold=st.sampled_from([None, 0.5, 6.0]),
    outliers=st.sampled_from(["token", "column"]),
    spread=st.sampled_from([0, 0.01, 1, 4, 500]),
    layout=st.sampled_from(["contiguous", "transposed", "sliced"]),
    seed=st.integers(0, 1000),
)
def test_random_calls_follow_the_formula(
    leading, in_features, out_features, dtype, bias_dtype, threshold, outliers, spread, layout, seed
):
    torch.manual_seed(seed)
    options = {"threshold": threshold, "outliers": outliers, "dtype": bias_dtype}
    layer = Int8Linear(in_features, out_features, bias_dtype is not None, **options)
    x = (torch.randn(*leading, 2 * in_features) * spread).to(dtype)[..., ::2]
    if layout != "sliced":
        x = x.contiguous() if layout == "contiguous" else x.transpose(0, -1).contiguous().transpose(0, -1)
    before = x.clone()
    assert_follows_formula(layer, x)
    assert torch.equal(x, before)


@pytest.mark.parametrize("outliers", ["token", "column"])
@pytest.mark.parametrize("share", [0, 0.43, 1])
def test_any_share_of_outlier_columns(device, outliers, share):
    x = torch.randn(2, 3, 100, device=device)
    x[0, :, : int(100 * share)] += 40
    assert_follows_formula(Int8Linear(100, 37, outliers=outliers, device=device), x.half())


@pytest.mark.parametrize("has_vnni", [False, True])
@pytest.mark.parametrize("shape", [(1, 1, 5), (3, 1, 5), (3, 9, 1), (1, 2**16, 2), (2, 2**16, 2), (2, 2**17, 2)])
def test_both_integer_products_are_exact(monkeypatch, has_vnni, shape):
    monkeypatch.setattr(torch.cpu, "_is_vnni_supported", lambda: has_vnni)
    tokens, features, outputs = shape
    levels, weight = torch.randint(100, 128, (tokens, features)), torch.randint(-128, -100, (outputs, features))
    levels[0], weight[0] = 127, -128
    got = portable._integer_product(levels.to(torch.int8), weight.to(torch.int8), torch.empty(tokens, outputs))
    assert torch.equal(got, (levels @ weight.T).float())


def test_weights_handled_in_pieces(monkeypatch):
    monkeypatch.setattr(portable, "_WEIGHTS_AT_ONCE", 1)
    linear, x, upstream = nn.Linear(21, 19), (torch.randn(5, 21) * 4).requires_grad_(), torch.randn(5, 19)
    layer = Int8Linear.from_float(linear)
    assert distance(dequantised(layer), linear.weight) < 0.01
    assert_follows_formula(layer, x)
    assert distance(torch.autograd.grad(layer(x), x, upstream)[0], upstream.double() @ dequantised(layer)) < 1e-6


def test_the_portable_path_reads_no_value_on_other_devices():
    layer, x = Int8Linear(20, 9, device="meta"), torch.empty(3, 20, device="meta", dtype=float16)
    for by_column in (False, True):
        assert portable.int8_linear(x, layer.weight, layer.weight_scale, layer.bias, 6.0, by_column).shape == (3, 9)
    assert layer(x[None]).shape == (1, 3, 9)


def test_halves_round_to_even_and_the_threshold_is_an_inlier(device):
    x = torch.tensor([127, 0.5, 1.5, -2.5, 127.25], device=device)
    got = holding(torch.eye(5), threshold=127).to(device)(x)
    assert got.tolist() == pytest.approx([127, 0, 2, -2, 127.25], rel=1e-6)


def test_a_batch_mate_does_not_change_a_token(device):
    layer, x = holding(torch.eye(16)).to(device), torch.zeros(2, 16, device=device)
    x[0, 0], x[0, 1], x[1, 1] = 5, 0.01, 10
    assert torch.equal(layer(x)[:1], layer(x[:1])) and layer(x)[0, 1] == 0
    layer.outliers = "column"
    assert layer(x[:1])[0, 1] == 0 and layer(x)[0, 1].item() == pytest.approx(0.01)


def test_a_large_bfloat16_input_with_outlier_handling_off(device):
    x = torch.ones(1, 16, dtype=bfloat16, device=device)
    x[0, 3] = 131072
    assert holding(torch.eye(16), threshold=None).to(device)(x)[0].tolist() == [0, 0, 0, 131072] + [0] * 12


def test_the_most_input_features_all_at_the_maximum(device):
    layer = holding(torch.ones(2, 2**17)).to(device)
    assert layer(torch.ones(2**17, device=device)).tolist() == pytest.approx([2**17] * 2, rel=1e-6)
    with pytest.raises(ValueError, match="at most 131072, or int32"):
        Int8Linear(140_000, 1)


@pytest.mark.parametrize("options", [{}, {"outliers": "column"}, {"threshold": None}], ids=str)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_non_finite_input_spoils_its_token_and_no_other(device, options, value):
    weight, x = torch.randn(8, 16), torch.randn(3, 16, device=device)
    weight[0], weight[1, 5], x[1, 5] = 0, 0, value
    got = holding(weight, **options).to(device)(x)
    assert not got[1].isfinite().any() and distance(got[::2], x[::2] @ weight.T.to(device)) < 0.02


@pytest.mark.parametrize("size", [0, 1e-44, 1e-38])
def test_vanishing_tokens_and_weight_rows_give_the_bias(device, size):
    layer = Int8Linear(16, 4, device=device)
    assert torch.equal(layer(torch.full((16,), size, device=device).float()), layer.bias)
    layer.load_state_dict({"weight": torch.full((4, 16), float(size)), "bias": layer.bias})
    assert torch.equal(layer(torch.ones(16, device=device)), layer.bias)


def test_a_fresh_layer_is_drawn_like_nn_linear():
    weight = dequantised(Int8Linear(400, 100))
    assert weight.std().item() == pytest.approx(nn.Linear(400, 100).weight.std().item(), rel=0.02)
    assert weight.mean().abs() < 1e-3


def test_autocast_casts_the_input_and_nothing_else(device):
    layer, x = Int8Linear(64, 16, device=device), (torch.randn(5, 64, device=device) * 4).requires_grad_()
    with torch.autocast(device, dtype=bfloat16):
        got = layer(x)
        (gradient,) = torch.autograd.grad(got.sum(), x)
        assert layer(x.double()).dtype == float64
    assert got.dtype == bfloat16 and torch.equal(got, layer(x.bfloat16()))
    assert gradient.dtype == float32 and distance(gradient, dequantised(layer).sum(0).expand(5, 64)) < 0.01


@pytest.mark.parametrize(("dtype", "bound"), [(float32, 1e-6), (float16, 1e-3), (bfloat16, 8e-3)])
def test_gradients_are_the_dequantised_layers(device, dtype, bound):
    layer = Int8Linear(33, 20, device=device, dtype=dtype)
    x, upstream = (torch.randn(2, 3, width, device=device).mul(4).to(dtype).requires_grad_() for width in (33, 20))
    grad_x, grad_bias = torch.autograd.grad(layer(x), (x, layer.bias), upstream, create_graph=True)
    assert distance(grad_x, upstream.double() @ dequantised(layer)) < bound
    assert distance(grad_bias, upstream.double().sum((0, 1))) < bound
    (second,) = torch.autograd.grad(grad_x, upstream, x)
    assert distance(second, x.double() @ dequantised(layer).T) < bound


def test_an_empty_batch_has_gradients(device):
    layer, x = Int8Linear(8, 4, device=device), torch.empty(2, 0, 8, device=device, requires_grad=True)
    layer(x).sum().backward()
    assert x.grad.shape == x.shape and layer.bias.grad.tolist() == [0] * 4


def test_training_keeps_no_input_and_never_dequantises_the_whole_weight(monkeypatch):
    monkeypatch.setattr(portable, "_WEIGHTS_AT_ONCE", 2**14)
    layer, x, saved = Int8Linear(512, 512), torch.randn(2, 512, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.data_ptr()) or t, lambda t: t):
        layer(x)
    assert saved == [layer.weight.data_ptr(), layer.weight_scale.data_ptr()]
    assert peak_bytes(lambda: layer(x).sum().backward(), []) < layer.weight.nbytes


def test_a_call_like_an_earlier_one_notices_every_change(device):
    layer, x = Int8Linear(64, 24, device=device), 4 * torch.randn(2, 3, 64, device=device)

    def check(x):
        for _ in range(2):
            fresh = Int8Linear(64, 24, layer.bias is not None, threshold=layer.threshold, outliers=layer.outliers)
            fresh.load_state_dict(layer.state_dict())
            torch.testing.assert_close(layer(x).cpu(), fresh(x.cpu()), rtol=1e-5, atol=1e-5)

    with torch.no_grad():
        for each in (x, x.transpose(0, 1), x[:, :2], x[0, 0], x[:0], x.flatten()[1:65], x.double(), -x):
            check(each)
        for name, value in (("threshold", 2.0), ("outliers", "column"), ("threshold", None), ("bias", None)):
            setattr(layer, name, value)
            check(x)
        layer.outliers, layer.weight_scale = "token", 2 * layer.weight_scale
        check(x)
        with torch.autocast(device, torch.bfloat16):
            assert layer(x).dtype == layer(x).dtype == torch.bfloat16
    layer.bias, upstream = nn.Parameter(torch.zeros(24, device=device)), torch.randn(2, 3, 24, device=device)
    exact = (upstream.requires_grad_() @ (layer.weight * layer.weight_scale[:, None]), upstream.sum((0, 1)))
    for twice in (False, False, True):
        got = torch.autograd.grad(layer(x.requires_grad_()), (x, layer.bias), upstream, create_graph=twice)
        torch.testing.assert_close(got, exact)
    torch.testing.assert_close(*(torch.autograd.grad(each[0].sum(), upstream) for each in (got, exact)))


def test_lora_learns_over_frozen_int8_weights():
    base = quantize_int8(nn.Sequential(nn.Linear(16, 32), nn.Linear(32, 16))).requires_grad_(False)
    lora, before = nn.Sequential(nn.Linear(16, 2), nn.Linear(2, 32)), copy.deepcopy(base.state_dict())
    x, optimiser, losses = torch.randn(64, 16), torch.optim.Adam(lora.parameters(), 0.03), []
    target = base[1](base[0](x) + x[:, :1] * torch.randn(32))
    for _ in range(100):
        optimiser.zero_grad()
        losses.append(F.mse_loss(base[1](base[0](x) + lora(x)), target))
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < losses[0] / 100
    torch.testing.assert_close(base.state_dict(), before, rtol=0, atol=0)


def test_forward_mode_is_refused_instead_of_dropped():
    x = torch.randn(2, 8)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        Int8Linear(8, 4)(forward_ad.make_dual(x, x))


def test_the_operators_agree_with_their_fakes():
    layer, x = Int8Linear(16, 8), torch.randn(16, 3).mul(4).T.requires_grad_()
    results = torch.library.opcheck(operators.train, (x, layer.weight, layer.weight_scale, layer.bias, 6.0, False))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"threshold": 0}, ValueError, "pass None"),
        ({"threshold": -1.0}, ValueError, "above 0"),
        ({"threshold": torch.nan}, ValueError, "threshold"),
        ({"threshold": True}, TypeError, "threshold"),
        ({"outliers": "row"}, ValueError, "'token' or 'column'"),
        ({"dtype": torch.int8}, TypeError, "the bias's"),
        ({"bias": None}, TypeError, "bias"),
        ({"in_features": 0}, ValueError, "in_features"),
        ({"out_features": 2.0}, TypeError, "out_features"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        Int8Linear(**{"in_features": 4, "out_features": 2} | arguments)


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (torch.ones(2, 4, dtype=torch.int8), TypeError, "float tensor.*skip"),
        ([1.0] * 4, TypeError, "float tensor"),
        (torch.ones(2, 4).to_sparse(), TypeError, "strided"),
        (torch.ones(4, 2), ValueError, r"\(\.\.\., 4\), got shape \(4, 2\)"),
        (torch.tensor(1.0), ValueError, r"\(\.\.\., 4\)"),
        (torch.ones(2, 4, device="meta"), ValueError, "weight's device"),
    ],
)
def test_bad_inputs(x, error, message):
    with pytest.raises(error, match=message):
        Int8Linear(4, 2)(x)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("weight", nn.Parameter(torch.ones(2, 4)), "must stay int8"),
        ("weight_scale", torch.ones(2).half(), "float32"),
        ("weight_scale", torch.ones(1), r"weight_scale must be \(2,\)"),
        ("bias", nn.Parameter(torch.ones(2, device="meta")), "bias must be .* on cpu"),
        ("threshold", 0, "pass None"),
        ("outliers", None, "'token' or 'column'"),
    ],
)
def test_bad_assignments(name, value, message):
    layer = Int8Linear(4, 2)
    with pytest.raises((TypeError, ValueError), match=message):
        setattr(layer, name, value)
        layer(torch.ones(4))


@pytest.fixture(params=["attention", "encoder"])
def models(request, device):
    """A float model, its quantised copy, and an input."""
    torch.compiler.reset()
    options = {"device": device, "dtype": float16 if device == "cuda" else float32}
    is_encoder = request.param == "encoder"
    model = TransformerEncoder(1, 128, 2, 96, **options) if is_encoder else MultiHeadAttention(128, 2, **options)
    quantised = quantize_int8(copy.deepcopy(model))
    assert not any(type(module) is nn.Linear for module in quantised.modules())
    return model, quantised, torch.randn(2, 9, 128, **options).mul(2).requires_grad_()


def padded_causal_mask(x):
    return Causal() & Padding(torch.tensor([x.shape[1], 5], device=x.device))


def output_and_gradient(model, x):
    out = model(x, mask=padded_causal_mask(x))
    return out, torch.autograd.grad(out, x, x.detach().flip(1))[0]


def test_quantised_layers_under_every_backend(models, device):
    model, quantised, x = models
    exact, exact_gradient = output_and_gradient(model, x)
    for backend in [*available_backends(device), "auto"]:
        set_backend(quantised, backend)
        out, gradient = output_and_gradient(quantised, x)
        assert 0 < distance(out, exact) < 0.03 and distance(gradient, exact_gradient) < 0.05, backend


def test_quantised_layers_compile_whole(models, device):
    _, quantised, x = models
    for backend in available_backends(device):
        torch.compiler.reset()
        set_backend(quantised, backend)
        compiled = torch.compile(quantised, fullgraph=True, backend="aot_eager")
        for got, eager in zip(output_and_gradient(compiled, x), output_and_gradient(quantised, x), strict=True):
            assert distance(got, eager) < 5e-3, backend


@pytest.mark.usefixtures("inductor")
def test_inductor_changes_no_bit(device):
    torch.compiler.reset()
    layer = Int8Linear(48, 24, device=device, dtype=float16).requires_grad_(False)
    x, upstream = (torch.randn(2, 40, width, device=device).mul(4).half() for width in (48, 24))
    compiled = torch.compile(layer, fullgraph=True)
    got, eager = (module(x.requires_grad_()) for module in (compiled, layer))
    assert torch.equal(got, eager)
    assert torch.equal(*(torch.autograd.grad(out, x, upstream)[0] for out in (got, eager)))


def test_a_compiled_layer_takes_any_length_and_notices_new_options():
    torch.compiler.reset()
    layer = Int8Linear(16, 8)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for length, threshold in [(3, 6.0), (7, 6.0), (7, 1.0), (5, None)]:
        layer.threshold, x = threshold, torch.randn(2, length, 16) * 4
        with torch.no_grad(), torch.autocast("cpu", enabled=threshold is None):
            assert torch.equal(compiled(x), layer(x))


def test_an_exported_layer():
    layer, x = Int8Linear(16, 8), torch.randn(2, 3, 16) * 4
    assert torch.equal(torch.export.export(layer, (x,)).module()(x), layer(x))


@pytest.mark.parametrize("gradients", [False, True])
def test_a_cuda_graph_of_quantised_layers_follows_a_new_outlier_count(models, device, gradients):
    if device != "cuda":
        pytest.skip("needs a CUDA device")
    _, quantised, start = models
    x, mask = start.detach().clone(), padded_causal_mask(start)

    def call():  # a leaf of its own ties autograd to the current stream
        with torch.set_grad_enabled(gradients):
            out = quantised(leaf := x.detach().requires_grad_(gradients), mask=mask)
        return [out.detach(), *(torch.autograd.grad(out, leaf, x.flip(1)) if gradients else ())]

    for backend in available_backends(device):
        set_backend(quantised, backend)
        x.copy_(start.detach().clamp(-5, 5))
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            call()
        with torch.cuda.graph(graph, stream=stream):
            replayed = call()
        x[..., :50] *= 3
        graph.replay()
        for got, eager in zip(replayed, call(), strict=True):
            assert distance(got, eager) < 5e-3, backend


def test_compare_backends_on_a_quantised_model():
    encoder = quantize_int8(TransformerEncoder(1, 16, 2, 32))
    comparison = compare_backends(encoder, torch.randn(1, 4, 16) * 3, mask=Causal())
    assert comparison.note is None and encoder.layers[0].ffn.up_proj.weight_scale.dtype == float32
    assert all(comparison[backend].error < 5e-3 for backend in available_backends("cpu"))

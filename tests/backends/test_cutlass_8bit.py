"""`cutlass_8bit`: its masks exactly, its values within the stated bound, and what it refuses."""

import math

import pytest
import torch
from contract import build_mask, random_inputs
from hypothesis import given
from hypothesis import strategies as st
from reference import Definitions, exact_attention
from strategies import INTERVAL_MASKS, Features, calls, laid_out, masks

import attnlayers as al
from attnlayers import UnsupportedError, attention, available_backends, explain
from attnlayers.backends import _registry
from attnlayers.kernels.cuda.attention.hopper.quantised.sequences import key_sequences
from attnlayers.masks._lowered import Extent

NAME = "cutlass_8bit"
needs_hopper = pytest.mark.skipif(NAME not in available_backends("cuda", lossy=True), reason="needs a Hopper GPU")
FEATURES = [
    Features(torch.bfloat16, 128, 128),
    Features(torch.float16, 64, 32),
    Features(torch.float16, 64, 96, union=True),
    Features(torch.bfloat16, 128, 128, block_sparse=True),
    Features(torch.bfloat16, 64, 64, block_sparse=True, union=True),
]


def l2_error(got, exact):
    return ((got.double() - exact).norm() / exact.norm().clamp(min=1e-30)).item()


def exact_of(inputs, **options):
    return exact_attention(*(inputs[name].double() for name in ("query", "key", "value")), **options)


@needs_hopper
@pytest.mark.parametrize("features", FEATURES, ids=str)
@given(data=st.data())
def test_it_sees_what_the_mask_shows_and_keeps_its_bound(features, data):
    call = data.draw(calls(features, 700))
    arguments, parts = call.build("cuda")
    arguments.pop("sinks", None)
    arguments |= {"mask": build_mask(parts, "cuda", call.index_dtype), "return_lse": True, "backend": NAME}
    visible, scale = Definitions(*call.shape).visible(parts), arguments["scale"]
    (out, lse), (exact, exact_lse) = attention(**arguments), exact_of(arguments, visible=visible, scale=scale)
    assert l2_error(out, exact) < (0.05 if visible.any(3).sum() > 20 else 0.1)
    torch.testing.assert_close(lse.double(), exact_lse, rtol=0, atol=0.15)

    # With equal weights and values that FP8 holds, nothing is rounded, so a single wrong key shows.
    whole = laid_out((4 * arguments["value"]).round().clamp(-15, 15), call.layouts["value"])
    arguments |= {"query": torch.zeros_like(arguments["query"]), "value": whole}
    (out, lse), (exact, exact_lse) = attention(**arguments), exact_of(arguments, visible=visible)
    torch.testing.assert_close(lse.double(), exact_lse, rtol=0, atol=2e-4)
    torch.testing.assert_close(out.double(), exact, rtol=2**-8, atol=4e-3)


@needs_hopper
@pytest.mark.parametrize(("head_dim", "dtype"), [(64, torch.float16), (128, torch.bfloat16)], ids=str)
@pytest.mark.parametrize("spread", [0.01, 1, 3, 10])
def test_the_error_follows_the_spread_of_the_scores(head_dim, dtype, spread):
    inputs = random_inputs("cuda", dtype, heads=4, key_heads=2, q_len=300, k_len=5000, head_dim=head_dim)
    inputs["query"] *= spread
    assert l2_error(attention(**inputs, backend=NAME), exact_of(inputs)[0]) < 0.05 + 0.01 * max(0, spread - 1)


@needs_hopper
@pytest.mark.parametrize("trait", ["shared offset", "large channel", "large key", "sink", "values of any size"])
def test_what_real_keys_and_values_are_like(trait):
    inputs = random_inputs("cuda", torch.bfloat16, q_len=200, k_len=9000, head_dim=128)
    query, key, value = inputs.values()
    if trait == "shared offset":
        key += 20 * torch.randn(128, device="cuda")
    elif trait == "large channel":
        key[..., 5] *= 30
        query[..., 5] /= 30
    elif trait == "large key":
        query[..., :64], key[:, :, 77, :64] = 0, 40
    elif trait == "sink":  # each other key has a 60,000th of its weight, and together they count
        query[..., 0], key[..., 0], key[:, :, 0], value[:, :, 0] = 8, 0, 0, 0
        key[:, :, 0, 0] = 11 * math.sqrt(128) / 8
    else:
        value *= torch.logspace(-12, 12, 128, device="cuda").to(value)
    (out, lse), (exact, exact_lse) = attention(**inputs, return_lse=True, backend=NAME), exact_of(inputs)
    size = exact.square().mean((0, 1, 2)).sqrt()
    assert l2_error(out / size, exact / size) < {"large key": 0.1, "sink": 0.1, "large channel": 0.07}.get(trait, 0.05)
    torch.testing.assert_close(lse.double(), exact_lse, rtol=0, atol=0.15)


@needs_hopper
@pytest.mark.parametrize("spoiler", [math.nan, math.inf, 3e4])
def test_padding_and_other_sequences_change_nothing(spoiler):
    inputs = random_inputs("cuda", torch.float16, batch=1, q_len=400, k_len=400, head_dim=64)
    own = slice(70, 301)
    spoilt = {name: torch.full_like(tensor, spoiler) for name, tensor in inputs.items()}
    for name, tensor in inputs.items():
        spoilt[name][:, :, own] = tensor[:, :, own]
    padding = al.Padding([301], [301]) & al.Padding([330], [330], side="left")
    packed = al.Packed([0, 69, 70, 301, 390])
    for mask in (padding, packed, packed & al.Causal(), packed & (al.Window(9, 9) | al.Global(80))):
        first, second = (attention(**each, mask=mask, backend=NAME) for each in (inputs, spoilt))
        assert torch.equal(first[:, :, own], second[:, :, own]) and not second[:, :, 390:].any()


@needs_hopper
@pytest.mark.parametrize("name", ["query", "key", "value"])
@pytest.mark.parametrize("spoiler", [math.nan, math.inf])
def test_a_real_element_that_is_not_finite_shows(name, spoiler):
    inputs = random_inputs("cuda", torch.float16, q_len=200, k_len=200, head_dim=64)
    inputs[name][0, 0, 150, 3] = spoiler
    is_finite = attention(**inputs, backend=NAME).isfinite()
    assert not is_finite[0, 0, 150, 3] and is_finite[1].all() and is_finite[0, 1].all()


@needs_hopper
def test_it_refuses_the_rest_with_the_reason():
    inputs = random_inputs("cuda", torch.float16)
    refused = {
        "gradients": {"query": inputs["query"].clone().requires_grad_()},
        "softcap": {"softcap": 5.0},
        "sinks": {"sinks": torch.zeros(2, device="cuda")},
        "dropout_p": {"dropout_p": 0.1},
        "bias": {"bias": al.ALiBi(2)},
        "bool tensor": {"mask": torch.ones(9, 11, dtype=torch.bool, device="cuda")},
        "dtype": random_inputs("cuda", torch.float32),
        "head dim": random_inputs("cuda", torch.float16, head_dim=136),
    }
    for reason, changes in refused.items():
        with pytest.raises(UnsupportedError, match=reason):
            attention(**inputs | changes, backend=NAME)
    assert "int8 and FP8" in explain(**inputs, backend=NAME).kernel and explain(**inputs).backend == "cutlass"


@needs_hopper
@torch.no_grad()
def test_models_caches_graphs_and_compiled_calls():
    model = al.TransformerDecoder(2, 128, 2, 64, cross_attention=False, rotary=al.RotaryEmbedding(64)).cuda().half()
    x, mask = torch.randn(2, 150, 128).cuda().half(), al.Padding(torch.tensor([150, 40]).cuda())
    table = al.compare_backends(model, x, mask=mask, lossy=True)
    assert table["cutlass"].error < table[NAME].error < 0.05
    exact, model.backend = model.eval()(x, mask=mask).double(), NAME
    got = model(x, mask=mask)
    assert torch.equal(torch.compile(model, backend="aot_eager", fullgraph=True)(x, mask=mask)[0], got[0])
    for options in ({}, {"num_pages": 8}, {"dtype": torch.int8}):
        cache = al.KVCache(200, **options)
        steps = torch.cat([model(part, cache=cache) for part in x.split([148, 1, 1], 1)], 1)
        assert l2_error(steps[0], exact[0]) < 0.02
    al.optimize(model)
    for _ in range(4):
        assert l2_error(model(x, mask=mask)[1, :40], exact[1, :40]) < 0.02


def test_it_is_listed_only_on_request(monkeypatch):
    layer, x = al.MultiHeadAttention(8, 2), torch.randn(1, 3, 8)
    monkeypatch.setattr("attnlayers.diagnostics._measure._TIMING_SECONDS", 0)
    assert NAME not in [row.backend for row in al.compare_backends(layer, x).rows] + available_backends("cuda")
    assert "NVIDIA GPU" in al.compare_backends(layer, x, lossy=True)[NAME].reason
    inputs = random_inputs("cpu", torch.float16)
    assert NAME not in explain(**inputs).reasons and "NVIDIA GPU" in explain(**inputs, backend=NAME).reasons[NAME][0]
    with pytest.raises(UnsupportedError, match="NVIDIA GPU"):
        attention(**inputs, backend=NAME)


def test_a_users_backend_keeps_the_name(monkeypatch):
    class Ones(al.Backend):
        def refusals(self, call):
            return []

        def run(self, call):
            return torch.ones_like(call.query), None

    monkeypatch.setitem(_registry.BACKENDS, NAME, None)
    del _registry.BACKENDS[NAME]
    al.register_backend(NAME, Ones())
    assert (attention(**random_inputs("cpu", torch.float32), backend=NAME) == 1).all()


@pytest.mark.parametrize("names", [["Packed"], ["Restart", "Longformer"], *(["Packed", n] for n in INTERVAL_MASKS)])
@given(data=st.data())
def test_a_rows_keys_lie_in_one_sequence_and_no_two_packed_ones_share_it(names, data):
    shape, parts = data.draw(masks(names))
    lowered = build_mask(parts, "cpu")._lower(Extent(*shape, torch.device("cpu")))
    start, end = key_sequences(*lowered.rows, shape[3])[0].T
    packing = parts[0][1]
    bounds = torch.tensor(packing.get("key_cu_seqlens") or packing["cu_seqlens"])
    assert not ((start[:, None] < bounds) & (bounds < end[:, None])).any()
    for row in Definitions(*shape).visible(parts)[0, 0]:
        for key in row.nonzero()[:1]:
            assert (start[row] == start[key]).all() and not row[: start[key]].any() and not row[end[key] :].any()

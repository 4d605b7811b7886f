"""Inputs on which attention kernels commonly go wrong, each with its right value."""

import math

import pytest
import torch
from contract import (
    able_backends,
    backend_results,
    build_mask,
    check_backends,
    exact_results,
    half_and_single,
    random_inputs,
    upstream_gradients,
    with_gradients,
)
from reference import Definitions
from torch import bfloat16, float16, float32, float64

from attnlayers import Causal, attention, available_backends

every_dtype = pytest.mark.parametrize("dtype", [float16, bfloat16, float32, float64], ids=str)


def ramp(q_len, k_len, device, dtype, heads=1):
    """Equal scores, and j + 1 throughout value row j: the output is the mean of the visible 1...Tk."""
    query, key = (torch.zeros(1, heads, length, 16, device=device, dtype=dtype) for length in (q_len, k_len))
    value = torch.arange(1, k_len + 1, device=device).to(dtype)[:, None].repeat(1, heads, 1, 16)
    return {"query": query, "key": key, "value": value}


def check_every_mode(arguments, parts=(), **options):
    """Checks the call with and without gradients and the LSE, and returns all (backend, results)."""
    checked = []
    for call in (arguments, with_gradients(arguments)):
        for return_lse in (False, True):
            checked += check_backends(call | {"return_lse": return_lse}, parts, **options).items()
    return checked


def assert_rows(checked, rows):
    for backend, got in checked:
        expected = torch.tensor(rows).to(got["out"])[..., None].expand_as(got["out"])
        tolerance = 2 * torch.finfo(expected.dtype).eps * (1 if expected.itemsize == 2 else 8)
        assert torch.allclose(got["out"], expected, rtol=tolerance, atol=0), (backend, got["out"][..., 0])


@every_dtype
def test_a_row_that_sees_no_key(device, dtype):
    visible = torch.ones(8, 8, dtype=torch.bool)
    visible[2] = False
    checked = check_every_mode(ramp(8, 8, device, dtype), [("Dense", {"visible": visible})])
    assert_rows(checked, [4.5, 4.5, 0, 4.5, 4.5, 4.5, 4.5, 4.5])
    assert all(got["lse"][0, 0, 2] == -math.inf for _, got in checked if "lse" in got)


@half_and_single
@pytest.mark.parametrize("sinks", [None, [0.5, -math.inf]])
@pytest.mark.parametrize(
    "part",
    [
        ("Causal", {}),
        ("Window", {"left": 2, "right": 0}),
        ("Chunked", {"size": 5}),
        ("Padding", {"key_lengths": [60], "query_lengths": [60], "side": "left"}),
    ],
    ids=lambda part: part[0],
)
def test_whole_tiles_of_rows_that_see_no_key(device, dtype, part, sinks):
    arguments = random_inputs(device, dtype, batch=1, q_len=260, k_len=60)
    arguments["sinks"] = sinks and torch.tensor(sinks, device=device)
    lse = torch.tensor(sinks or [-math.inf] * 2, device=device)[:, None].expand(2, 200)
    for backend, got in check_every_mode(arguments, [part]):
        assert not any(got[name][:, :, :200].any() for name in ("out", "query") if name in got), backend
        assert "lse" not in got or torch.allclose(got["lse"][0, :, :200], lse), backend


@half_and_single
def test_a_wholly_masked_head(device, dtype):
    visible = torch.tensor([True, False]).view(1, 2, 1, 1).repeat(1, 1, 8, 8)
    assert_rows(check_every_mode(ramp(8, 8, device, dtype, heads=2), [("Dense", {"visible": visible})]), [[4.5], [0]])


@every_dtype
@pytest.mark.parametrize("name", ["key", "value"])
def test_nan_in_padded_keys_or_values(device, dtype, name):
    arguments, parts = ramp(8, 8, device, dtype), [("Padding", {"key_lengths": [4]})]
    arguments[name][:, :, 4:] = math.nan
    for call in (arguments, with_gradients(arguments)):
        clean = call | {name: call[name].detach().nan_to_num().requires_grad_(call[name].requires_grad)}
        assert_rows(check_backends(call, parts, exact=exact_results(clean, parts)).items(), [2.5])


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("extra", ["plain", "causal", "bias", "lse", "softcap_and_sinks"])
@half_and_single
def test_nothing_in_padding_reaches_outputs_or_gradients(device, dtype, extra, side, poison):
    padding = {"key_lengths": [130, 5, 0, 200], "query_lengths": [70, 150, 9, 0], "side": side}
    parts = [("Padding", padding)] + [("Causal", {})] * (extra == "causal")
    clean = random_inputs(device, dtype, batch=4, key_heads=1, q_len=150, k_len=200)
    if extra == "bias":
        clean["bias"] = torch.randn(4, 2, 150, 200).to(device, dtype)
    elif extra == "softcap_and_sinks":
        clean |= {"softcap": 3.0, "sinks": torch.randn(2, device=device)}
    clean["return_lse"] = extra == "lse"

    definitions = Definitions(4, 2, 150, 200)
    real_keys = definitions.Padding(padding["key_lengths"], side=side).to(device)
    real_rows = definitions.Padding([200] * 4, padding["query_lengths"], side)[..., :1].to(device)
    real = {"query": real_rows, "key": real_keys.mT, "value": real_keys.mT, "bias": real_rows & real_keys}
    real |= {"out": real_rows, "lse": real_rows[..., 0]}

    def poisoned(tensors):
        return tensors | {name: tensors[name].masked_fill(~real[name], poison) for name in real.keys() & tensors}

    check_backends(poisoned(clean), parts, exact=exact_results(clean, parts))
    exact, upstream = exact_results(with_gradients(clean), parts), poisoned(upstream_gradients(clean))
    for backend, got in check_backends(with_gradients(poisoned(clean)), parts, exact=exact, upstream=upstream).items():
        for name in (real.keys() & got) - {"lse"}:
            assert not got[name].masked_select(~real[name]).any(), (backend, name)


@half_and_single
def test_nan_in_the_trailing_tokens_of_a_packed_batch(device, dtype):
    clean = random_inputs(device, dtype, batch=1, q_len=150, k_len=150)
    parts = [("Packed", {"cu_seqlens": [0, 30, 30, 100]})]
    trailing = (torch.arange(150, device=device) >= 100)[:, None]
    poisoned = {name: tensor.masked_fill(trailing, math.nan) for name, tensor in clean.items()}
    check_backends(poisoned, parts, exact=exact_results(clean, parts))
    check_backends(with_gradients(poisoned), parts, exact=exact_results(with_gradients(clean), parts))


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("beyond", [1, 2**31, 2**32 + 3, 2**63 - 12])
def test_lengths_that_cannot_be_checked_are_clamped(device, side, beyond, monkeypatch):
    if device == "cpu":  # treat them like values on a device
        for module in ("_indices", "_lengths"):
            monkeypatch.setattr(f"attnlayers.masks.{module}.is_readable", lambda values: False)
    lowest = -beyond if beyond < 2**62 else -(2**63)
    wild = {"key_lengths": [11 + beyond, lowest, 4], "query_lengths": [9 + beyond, 9, lowest], "side": side}
    tame = {"key_lengths": [11, 0, 4], "query_lengths": [9, 9, 0], "side": side}
    arguments = random_inputs(device, float16, batch=3) | {"mask": build_mask([("Padding", wild)], device)}
    check_every_mode(arguments, same_as=[("Padding", tame)])

    wild = {"cu_seqlens": [lowest, 4, 9 + beyond], "key_cu_seqlens": [lowest, 5, 11 + beyond]}
    tame = {"cu_seqlens": [0, 4, 9], "key_cu_seqlens": [0, 5, 11]}
    arguments = random_inputs(device, float16, batch=1) | {"mask": build_mask([("Packed", wild)], device)}
    check_every_mode(arguments, same_as=[("Packed", tame)])


@half_and_single
@pytest.mark.parametrize(("q_len", "rows"), [(2, [2, 2.5]), (1, [2.5])])
def test_causal_aligns_with_the_last_key(device, dtype, q_len, rows):
    assert_rows(check_every_mode(ramp(q_len, 4, device, dtype), [("Causal", {})]), rows)


@half_and_single
def test_causal_with_a_dense_mask(device, dtype):
    parts = [("Causal", {}), ("Dense", {"visible": torch.tensor([True, False, True]).repeat(3, 1)})]
    assert_rows(check_every_mode(ramp(3, 3, device, dtype), parts), [1, 1, 2])


def test_a_float_mask_is_not_taken_for_a_bias(device):
    for backend in [*available_backends(device), "auto"]:
        with pytest.raises(TypeError, match="bias="):
            attention(**ramp(1, 3, device, float16), mask=torch.tensor([[1.0, 0, 0]], device=device), backend=backend)


@half_and_single
@pytest.mark.parametrize("bias_dtype", [float16, bfloat16, float32, float64], ids=str)
def test_a_bias_row_of_finfo_min_hides_every_key(device, dtype, bias_dtype):
    for hiding in (torch.finfo(bias_dtype).min, -math.inf):
        bias = torch.full((1, 4), hiding, dtype=bias_dtype, device=device)
        checked = check_every_mode(ramp(1, 4, device, dtype) | {"bias": bias})
        assert_rows(checked, [0])
        assert not any(got["value"].any() for _, got in checked if "value" in got)


@half_and_single
@pytest.mark.parametrize("level", [-65504.0, -1e9, 1e9, -1e30, -3e38, 3e38])
def test_any_other_bias_is_only_added(device, dtype, level):
    bias = torch.full((1, 4), level, device=device)
    bias[0, 3] = -math.inf
    assert_rows(check_every_mode(ramp(1, 4, device, dtype) | {"bias": bias}), [2])


@half_and_single
def test_a_large_negative_bias_works_as_a_mask(device, dtype):
    bias = torch.zeros(2, 1, 1, 300, device=device)
    bias[0, ..., :270] = bias[1, ..., 20:] = -1e9
    check_every_mode(random_inputs(device, dtype, q_len=40, k_len=300) | {"bias": bias})


def test_a_float32_bias_on_float64_inputs(device):
    bias = torch.zeros(1, 16, device=device)
    bias[:, 8:] = -1e4
    assert_rows(check_every_mode(ramp(1, 16, device, float64) | {"bias": bias}), [4.5])


def test_an_8_bit_float_bias():
    lowest = torch.finfo(torch.float8_e5m2).min
    bias = torch.tensor([[1, 1, lowest], [lowest] * 3]).to(torch.float8_e5m2)
    assert_rows(check_backends(ramp(2, 3, "cpu", float32) | {"bias": bias}).items(), [1.5, 0])


@pytest.mark.parametrize("dtype", [float16, bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (1, 2, 1, 1), (1, 1, 300, 1)])
def test_a_bias_that_is_constant_along_keys_has_no_gradient(device, dtype, shape):
    arguments = random_inputs(device, dtype, q_len=300, k_len=6, head_dim=64)
    check_backends(with_gradients(arguments | {"bias": torch.randn(shape).to(device, dtype)}))


@pytest.mark.parametrize("dtype", [float16, bfloat16], ids=str)
@pytest.mark.parametrize("k_len", [2, 3, 8])
def test_the_gradient_of_a_bias_over_few_keys(device, dtype, k_len):
    for _ in range(10):
        arguments = random_inputs(device, dtype, q_len=3, k_len=k_len, head_dim=64)
        check_backends(with_gradients(arguments | {"bias": torch.randn(1, 1, 1, k_len).to(device, dtype)}))


def test_scores_far_below_zero_give_finite_gradients(device):
    arguments = random_inputs(device, bfloat16, batch=1, q_len=192, k_len=192, head_dim=64)
    arguments["query"].fill_(3.5)
    arguments["key"].fill_(-3.5)
    checked = check_every_mode(arguments, [("Dense", {"visible": torch.ones(192, 192, dtype=torch.bool)})])
    assert all(got["query"].isfinite().all() for _, got in checked if "query" in got)


@pytest.mark.parametrize(("dtype", "size"), [(float16, 200.0), (bfloat16, 2.0**15), (float32, 2.0**15)], ids=str)
@pytest.mark.parametrize("sign", [1, -1])
def test_very_large_scores(device, dtype, size, sign):
    arguments = ramp(2, 200, device, dtype)
    arguments["query"][..., :2] = size  # in float16, only the scaled product is finite
    arguments["key"][..., :2] = sign * size
    arguments["key"][:, :, 149, :2] = (sign + 0.5) * size
    assert_rows([*check_backends(arguments).items(), *check_backends(arguments | {"return_lse": True}).items()], [150])


@half_and_single
def test_maxima_that_rise_or_fall_far_below_zero(device, dtype):
    arguments = random_inputs(device, dtype, q_len=40, k_len=700)
    arguments["query"][..., 0] = torch.tensor([4, 4, -4, 0] * 10)
    arguments["key"][..., 0] = torch.stack([torch.linspace(-90, 9, 700), torch.linspace(-30, -70, 700)])
    check_backends(with_gradients(arguments) | {"return_lse": True})


@half_and_single
@pytest.mark.parametrize("scale", [0, -0.25, 1e-30, 1e-60, -1e-60])
@pytest.mark.parametrize("offset", [0, 3])
def test_zero_tiny_and_negative_scales_keep_hidden_keys_hidden(device, dtype, scale, offset):
    arguments = random_inputs(device, dtype, q_len=70, k_len=70) | {"scale": scale}
    check_every_mode(arguments, [("Causal", {"offset": offset})])


@half_and_single
@pytest.mark.parametrize("level", [-1e9, 100.0, 1e9])
def test_very_large_sinks(device, dtype, level):
    check_every_mode(random_inputs(device, dtype) | {"sinks": torch.tensor([level, 0.0], device=device)})


def test_a_nan_in_a_visible_input_is_not_swallowed():
    for name in ("query", "key", "value", "bias"):
        arguments = random_inputs("cpu", float16) | {"bias": torch.zeros(2, 2, 9, 11)}
        arguments[name][0, 0, 0, 0] = math.nan
        for backend in able_backends(arguments):
            out = attention(**arguments, backend=backend)
            assert out[0, 0, 0, 0].isnan() and out[1].isfinite().all(), (backend, name)


@pytest.mark.parametrize(("batch", "heads", "key_heads"), [(65_537, 1, 1), (1, 65_536, 65_536), (1, 65_536, 2)])
def test_more_samples_or_heads_than_a_grid_axis_holds(device, batch, heads, key_heads):
    arguments = random_inputs(device, float16, batch=batch, heads=heads, key_heads=key_heads, q_len=2, k_len=2)
    arguments["query"].zero_()
    mean = arguments["value"].float().mean(2, keepdim=True).repeat_interleave(heads // key_heads, 1)
    for backend in able_backends(arguments):
        assert torch.allclose(attention(**arguments, backend=backend).float(), mean, rtol=2e-3, atol=1e-3), backend


@half_and_single
@pytest.mark.parametrize("length", [33, 43])
def test_a_transposed_query_with_a_bias_of_unaligned_rows(device, dtype, length):
    arguments = random_inputs(device, dtype, q_len=length, k_len=length)
    arguments["query"] = arguments["query"].transpose(1, 2).contiguous().transpose(1, 2)
    check_every_mode(arguments | {"bias": torch.randn(2, 2, length, length).to(device, dtype)})


@half_and_single
@pytest.mark.parametrize("head_dim", [1, 7, 24, 36, 40, 44])
def test_odd_head_dims(device, dtype, head_dim):
    check_every_mode(random_inputs(device, dtype, q_len=33, k_len=45, head_dim=head_dim))


@half_and_single
def test_block_sparse_with_a_layout_per_sample_and_an_empty_block_row(device, dtype):
    layout = torch.tensor([[[1, 0, 1], [0, 0, 0]], [[0, 1, 0], [1, 1, 0]]]).bool()[:, None]
    check_every_mode(random_inputs(device, dtype, q_len=200, k_len=300), [("BlockSparse", {"layout": layout})])


@pytest.mark.skipif(
    "cutlass" not in available_backends("cuda" if torch.cuda.is_available() else "cpu"), reason="needs the CUDA kernels"
)
def test_a_dense_mask_of_over_four_billion_entries():
    length = 66_000
    visible = torch.zeros(length, length, dtype=torch.bool, device="cuda")
    visible.diagonal().fill_(True)
    zeros = torch.zeros(1, 1, length, 16, dtype=float16, device="cuda")
    value = zeros + (torch.arange(length, device="cuda") % 251).half()[:, None]
    assert torch.equal(attention(zeros, zeros, value, mask=visible, backend="cutlass"), value)
    del visible
    torch.cuda.empty_cache()


@half_and_single
@pytest.mark.parametrize("empty", ["batch", "q_len", "k_len"])
@pytest.mark.parametrize("extras", [False, True])
def test_empty_inputs(device, dtype, empty, extras):
    arguments = random_inputs(device, dtype, value_dim=8, **{empty: 0})
    (batch, _, q_len, _), k_len = arguments["query"].shape, arguments["key"].shape[2]
    parts = [("Causal", {}), ("Padding", {"key_lengths": [k_len] * batch})] if extras else []
    if extras:
        arguments |= {"bias": torch.randn(q_len, k_len, device=device), "sinks": torch.randn(2, device=device)}
    for backend, got in check_every_mode(arguments, parts):
        assert got["out"].shape == (batch, 2, q_len, 8) and not got["out"].any(), backend


@pytest.mark.parametrize("dtype", [float16, bfloat16], ids=str)
def test_autocast_casts_the_inputs_but_not_the_bias(device, dtype):
    arguments = random_inputs(device, dtype)
    bias = torch.randn(9, 11, device=device)
    bias[0], bias[1, 1:] = torch.finfo(float32).min, -1e9
    arguments |= {"query": arguments["query"].float(), "value": arguments["value"].float(), "bias": bias}
    for call in (arguments, with_gradients(arguments)):
        exact = exact_results(call)
        with torch.autocast(device, dtype):
            for backend, got in check_backends(call, exact=exact).items():
                assert got["out"].dtype == dtype and not got["out"][:, :, 0].any(), backend
            assert attention(**call, return_lse=True)[1].dtype == float32


def test_autocast_leaves_float64_alone(device):
    arguments = random_inputs(device, float64)
    with torch.autocast(device, bfloat16):
        assert all(got["out"].dtype == float64 for got in check_backends(arguments).values())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inputs_that_require_gradients_run_everywhere_when_none_are_recorded(device, mode):
    arguments = with_gradients(random_inputs(device, float16))
    with mode():
        assert not any(got["out"].requires_grad for got in check_backends(arguments, [("Causal", {})]).values())


@half_and_single
@pytest.mark.parametrize("with_bias", [False, True])
def test_deterministic_mode_gives_identical_gradients(device, dtype, with_bias):
    length = 700 if device == "cuda" else 150
    arguments = random_inputs(device, dtype, heads=4, key_heads=2, q_len=length, k_len=length, head_dim=64)
    arguments |= {"mask": Causal(), "bias": torch.randn(1, 4, 1, length).to(device, dtype) if with_bias else None}
    arguments = with_gradients(arguments)
    torch.use_deterministic_algorithms(True)
    try:
        for backend in able_backends(arguments):
            first, *others = (backend_results(backend, arguments) for _ in range(3))
            assert all(torch.equal(first[name], other[name]) for other in others for name in first), backend
    finally:
        torch.use_deterministic_algorithms(False)


def test_meta_tensors_give_shapes():
    arguments = random_inputs("meta", float32, value_dim=8)
    arguments["mask"] = build_mask([("Padding", {"key_lengths": [3, 4]}), ("Chunked", {"size": 2})], "meta")
    for backend in able_backends(arguments):
        assert attention(**arguments, backend=backend).shape == (2, 2, 9, 8)

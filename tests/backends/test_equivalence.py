"""Every backend gives the float64 answer, or refuses, whatever the shapes, dtypes, strides and masks."""

import pytest
import torch
from contract import (
    DIFFERENTIABLE,
    backend_results,
    check_backends,
    exact_results,
    inputs,
    random_inputs,
    with_gradients,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import error
from strategies import LAYOUTS, Features, any_features, calls, laid_out
from torch import bfloat16, float16, float32, float64

# Each row costs a fused backend a few compiles, so the rows are few and far apart.
FEATURES = [
    Features(float16, 16, 16),
    Features(bfloat16, 32, 32, dense="k"),
    Features(float16, 48, 48, bias="k"),
    Features(float16, 64, 64),
    Features(bfloat16, 64, 64, bias="qk"),
    Features(float16, 64, 64, dense="qk"),
    Features(bfloat16, 64, 64, softcap=True),
    Features(float16, 64, 128, bias="qk", bias_dtype=float32),
    Features(bfloat16, 80, 80, bias="k", bias_dtype=float32, dense="qk"),
    Features(float16, 96, 96, bias="q", dense="k"),
    Features(bfloat16, 112, 48, bias="qk", bias_dtype=float16, dense="q"),
    Features(bfloat16, 128, 128),
    Features(float16, 128, 128, bias="qk", dense="qk", softcap=True),
    Features(bfloat16, 128, 16, bias="", bias_dtype=float32),
    Features(float16, 160, 160, bias="k", bias_dtype=bfloat16, softcap=True),
    Features(bfloat16, 192, 128),
    Features(float16, 208, 176, dense=""),
    Features(bfloat16, 32, 256, bias="k", bias_dtype=float64),
    Features(float16, 256, 256),
    Features(bfloat16, 256, 256, bias="qk", bias_dtype=float32, dense="qk"),
    Features(float16, 32, 32, bias="qk", bias_dtype=float64),
    Features(float16, 272, 272),
    Features(bfloat16, 64, 64, block_sparse=True),
    Features(bfloat16, 64, 64, union=True),
    Features(float16, 128, 128, bias="k", dense="qk", union=True),
    Features(float32, 32, 32, union=True),
    Features(float32, 64, 64),
    Features(float32, 32, 48, bias="qk", dense="k"),
    Features(float64, 16, 32, bias="k", bias_dtype=float32, block_sparse=True),
]
LONGEST = {"cpu": 140, "cuda": 700}


def check_outputs(call, device):
    arguments, parts = call.build(device)
    check_backends(arguments, parts, index_dtype=call.index_dtype)


def check_gradients(call, device, data):
    arguments, parts = call.build(device)
    some = st.sets(st.sampled_from(list(inputs(arguments))), min_size=1)
    names = data.draw(st.just(DIFFERENTIABLE) | some, label="requires_grad")
    check_backends(with_gradients(arguments, names), parts, index_dtype=call.index_dtype)


@pytest.mark.parametrize("features", FEATURES, ids=str)
@settings(max_examples=16)
@given(data=st.data())
def test_outputs_match_float64(device, features, data):
    check_outputs(data.draw(calls(features, LONGEST[device])), device)


@pytest.mark.parametrize("features", FEATURES, ids=str)
@settings(max_examples=8)
@given(data=st.data())
def test_gradients_match_float64(device, features, data):
    check_gradients(data.draw(calls(features, LONGEST[device])), device, data)


@settings(max_examples=300)
@given(call=any_features().flatmap(lambda features: calls(features, 24)))
def test_outputs_match_float64_with_any_mix_of_features(call):
    check_outputs(call, "cpu")


@settings(max_examples=400)
@given(call=any_features().flatmap(lambda features: calls(features, 24)), data=st.data())
def test_gradients_match_float64_with_any_mix_of_features(call, data):
    check_gradients(call, "cpu", data)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_of_every_tensor(device, layout):
    tensors = random_inputs(device, float16, heads=4, key_heads=2, q_len=136, k_len=200, head_dim=64)
    tensors["bias"] = torch.randn(2, 4, 136, 200).to(device, float16)
    arguments = {name: laid_out(tensor, layout) for name, tensor in tensors.items()}
    parts = [("Dense", {"visible": laid_out(torch.rand(2, 4, 136, 200, device=device) < 0.7, layout)})]
    check_backends(arguments, parts)
    check_backends(with_gradients(arguments), parts)


@pytest.mark.parametrize("dtype", [float16, bfloat16], ids=str)
def test_naive_is_a_tight_yardstick_in_16_bits(device, dtype):
    arguments = random_inputs(device, dtype, q_len=70, k_len=90, head_dim=64)
    arguments |= {"bias": torch.randn(70, 90, device=device), "softcap": 5.0, "return_lse": True}
    arguments = with_gradients(arguments)
    exact = exact_results(arguments)
    for name, got in backend_results("naive", arguments).items():
        assert error(got, exact[name]) < 2 * torch.finfo(dtype).eps, name


def test_inputs_are_left_unchanged(device):
    arguments = random_inputs(device, float16) | {"bias": torch.randn(9, 11).to(device, float16)}
    before = {name: tensor.clone() for name, tensor in arguments.items()}
    check_backends(arguments, [("Padding", {"key_lengths": [4, 11], "query_lengths": [9, 2]})])
    assert all(torch.equal(arguments[name], tensor) for name, tensor in before.items())

import math
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from layer_checks import assert_same_with_gradients, half_dtypes, rotary_formula
from reference import error
from torch._subclasses import FakeTensorMode

from attnlayers import Causal, KVCache, MultiHeadAttention, Packed, Padding, RotaryEmbedding
from attnlayers.layers import _rotary


@given(pairs=st.integers(1, 5), rest=st.integers(0, 3), interleaved=st.booleans(), base=st.sampled_from([2.0, 1e6]))
def test_matches_the_formula(device, pairs, rest, interleaved, base):
    torch.manual_seed(0)
    x = torch.randn(2, 3, 4, 2 * pairs + rest, device=device, requires_grad=True)
    rotary = RotaryEmbedding(2 * pairs, base=base, interleaved=interleaved)
    positions = torch.randint(-9, 10**7, (2, 4), device=device)
    for given_positions, meant in [
        (positions, positions),
        (positions[0], positions[:1]),
        (None, torch.arange(4)[None]),
    ]:
        exact = rotary_formula(x, meant, 2 * pairs, base, interleaved)
        assert_same_with_gradients(rotary(x, given_positions), exact, [x], [x], bound=1e-6)


@pytest.mark.parametrize(("interleaved", "expected"), [(False, [-3, -4, 1, 2]), (True, [-2, 1, -4, 3])])
def test_a_quarter_turn(interleaved, expected):
    rotary = RotaryEmbedding(4, base=1, interleaved=interleaved)
    out = rotary(torch.tensor([1.0, 2, 3, 4]).view(1, 1, 1, 4), torch.tensor([math.pi / 2]))
    assert out.flatten().tolist() == pytest.approx(expected, abs=1e-6)


@half_dtypes
@pytest.mark.parametrize("autocast", [False, True])
def test_16_bits_keep_far_positions_apart(device, dtype, autocast):
    rotary = RotaryEmbedding(64).to(device, dtype)
    x, positions = torch.randn(1, 2, 8, 64, device=device, dtype=dtype), torch.arange(8, device=device) + 5_000_000
    with torch.autocast(device, dtype, enabled=autocast):
        out = rotary(x, positions)
    assert out.dtype == dtype and error(out, rotary_formula(x, positions[None], 64)) < 1.5 * torch.finfo(dtype).eps


def test_a_layer_built_on_the_meta_device_needs_only_its_state_dict():
    layer, x = MultiHeadAttention(8, 2, rotary=RotaryEmbedding(4)), torch.randn(1, 5, 8)
    with torch.device("meta"):
        loaded = MultiHeadAttention(8, 2, rotary=RotaryEmbedding(4))
    loaded.to_empty(device="cpu").load_state_dict(layer.state_dict())
    assert layer.state_dict().keys() == MultiHeadAttention(8, 2).state_dict().keys()
    assert torch.equal(loaded(x), layer(x))


def test_packed_and_left_padded_sequences_come_out_as_they_do_alone(device):
    layer = MultiHeadAttention(32, 2, rotary=RotaryEmbedding(16), device=device)
    x = torch.randn(1, 300, 32, device=device)
    alone = layer(x[:, -5:], mask=Causal())
    for mask in (Packed([0, 295, 300]), Padding([5], side="left")):
        assert error(layer(x, mask=mask & Causal())[:, -5:], alone) < 1e-5


def test_fewer_queries_line_up_with_the_last_keys():
    layer, x = MultiHeadAttention(8, 2, rotary=RotaryEmbedding(4)), torch.randn(2, 7, 8)
    assert error(layer(x[:, 4:], x, mask=Causal()), layer(x, mask=Causal())[:, 4:]) < 1e-6


@torch.no_grad()
def test_overrides_apply_with_and_without_a_cache():
    class Slower(RotaryEmbedding):
        def frequencies(self, device, dtype):
            return super().frequencies(device, dtype) / 4

    class Closer(RotaryEmbedding):
        def forward(self, x, positions):
            return super().forward(x, positions / 4)

    layer, x = MultiHeadAttention(8, 2, rotary=RotaryEmbedding(4)), torch.randn(2, 7, 8)
    plain = layer(x, mask=Causal())
    layer.rotary = Slower(4)
    scaled = layer(x, mask=Causal())
    assert error(scaled, plain) > 1e-2
    for layer.rotary in (Slower(4), Closer(4)):
        cache = KVCache(7)
        assert error(torch.cat([layer(part, mask=Causal(), cache=cache) for part in x.split(3, 1)], 1), scaled) < 1e-6


@pytest.mark.parametrize(
    "customise",
    [
        lambda rotary: rotary.register_forward_hook(lambda module, inputs, out: inputs[0]),
        lambda rotary: rotary.register_forward_pre_hook(lambda module, inputs: (inputs[0], 0 * inputs[1])),
        lambda rotary: setattr(rotary, "forward", lambda x, positions: x),
    ],
    ids=["hook", "pre-hook", "own forward"],
)
@torch.no_grad()
def test_a_hook_that_undoes_the_turn_applies_with_and_without_a_cache(customise):
    layer, x, cache = MultiHeadAttention(8, 2), torch.randn(2, 7, 8), KVCache(7)
    unturned = layer(x, mask=Causal())
    layer.rotary = RotaryEmbedding(4)
    customise(layer.rotary)
    assert error(layer(x, mask=Causal()), unturned) < 1e-6
    assert error(torch.cat([layer(part, mask=Causal(), cache=cache) for part in x.split(3, 1)], 1), unturned) < 1e-6


def test_a_backward_hook_fires_for_the_query_and_the_key():
    layer, fired = MultiHeadAttention(8, 2, rotary=RotaryEmbedding(4)), []
    layer.rotary.register_full_backward_hook(lambda module, *gradients: fired.append(module))
    layer(torch.randn(2, 7, 8)).sum().backward()
    assert fired == [layer.rotary] * 2


def test_the_kept_frequencies_follow_every_change_to_the_module(monkeypatch):
    rotary, x, positions = RotaryEmbedding(8), torch.randn(1, 2, 5, 8), torch.arange(5)[None]
    for rotary.dim, rotary.base, rotary.interleaved in [(8, 9.0, False), (4, 9.0, False), (4, 7.0, True), (4, 7, True)]:
        assert error(rotary(x), rotary_formula(x, positions, rotary.dim, rotary.base, rotary.interleaved)) < 1e-6
    rotary.base = 7.0
    monkeypatch.setattr(RotaryEmbedding, "frequencies", lambda self, device, dtype: torch.zeros(2, dtype=dtype))
    assert torch.equal(rotary(x), x)


def under(mode):
    def call(rotary, x):
        with mode():
            rotary(x)

    return call


@pytest.mark.parametrize(
    "first_call",
    [
        under(torch.inference_mode),
        under(lambda: torch.device("meta")),
        under(lambda: FakeTensorMode(allow_non_fake_inputs=True)),
        lambda rotary, x: torch.func.functionalize(rotary)(x),
        lambda rotary, x: torch.func.grad(lambda x: rotary(x).sum())(x),
    ],
    ids=["inference mode", "default device", "fake tensors", "functionalize", "grad"],
)
def test_the_first_call_leaves_nothing_of_its_mode(first_call):
    rotary, x, positions = RotaryEmbedding(4), torch.randn(1, 2, 5, 4), torch.arange(5.0)[None].requires_grad_()
    with mock.patch.object(_rotary, "_constants", {}):
        first_call(rotary, x)
        out = rotary(x, positions)
    assert_same_with_gradients(out, rotary_formula(x, positions, 4), [positions], [positions])


def test_a_base_that_changes_at_every_call_keeps_a_bounded_number_of_tensors():
    rotary, x = RotaryEmbedding(4), torch.randn(1, 1, 3, 4)
    with mock.patch.object(_rotary, "_constants", kept := {}):
        for rotary.base in map(float, range(2, 100)):
            assert error(rotary(x), rotary_formula(x, torch.arange(3)[None], 4, rotary.base)) < 1e-6
    assert len(kept) == 64


X = torch.zeros(2, 1, 3, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: RotaryEmbedding(5), "even"),
        (lambda: RotaryEmbedding(4, base=0), "positive"),
        (lambda: RotaryEmbedding(4, interleaved="half"), "interleaved must be a bool"),
        (lambda: RotaryEmbedding(6)(X), "at least 6"),
        (lambda: RotaryEmbedding(4)(X.long()), "float tensor"),
        (lambda: RotaryEmbedding(4)(X, torch.arange(2)), r"\(3,\) or \(2, 3\)"),
        (lambda: RotaryEmbedding(4)(X, torch.arange(3).half()), "positions must be an integer"),
        (lambda: MultiHeadAttention(8, 2, rotary=True), "RotaryEmbedding"),
        (lambda: MultiHeadAttention(8, 2, rotary=RotaryEmbedding(8)), "at most the head dim, 4"),
        (
            lambda: MultiHeadAttention(4, 1, rotary=RotaryEmbedding(4))(X[0], X[1], mask=Packed([0, 1, 3], [0, 2, 3])),
            "packed apart",
        ),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()

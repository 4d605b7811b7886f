"""NeMo's Transformer family, converted, and our stand-in for its attention, against NeMo's own modules in float64."""

import copy
import pickle

import pytest
import torch
from converting import CPU_BACKENDS, assert_alike, calls, first, randomised, sequences  # noqa: F401
from nemo_modules import load_nemo

from attnlayers import Causal, Padding, UnsupportedError, compare_backends, convert
from attnlayers.interop.nemo import MultiHeadAttention

VALID = (torch.arange(6) < torch.tensor([[6], [3], [0]])).double()  # the last sample has only empty rows


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize(("mask_future", "pre_ln"), [(False, False), (True, True)])
def test_a_converted_encoder_equals_nemos(backend, mask_future, pre_ln):
    original = randomised(load_nemo().encoders.TransformerEncoder(2, 8, 12, mask_future, 2, pre_ln=pre_ln))
    module, x = convert(copy.deepcopy(original), backend), sequences(3, 6, 8)
    assert list(module.state_dict()) == list(original.state_dict())
    assert_alike(module, original, lambda each: each(x, VALID), [x])


def test_a_converted_decoder_equals_nemos_in_a_pass_and_in_a_step(calls):
    original = randomised(load_nemo().decoders.TransformerDecoder(2, 8, 12, 2))
    module = convert(copy.deepcopy(original), "spy")
    x, memory, ones = sequences(3, 4, 8), sequences(3, 6, 8), torch.ones(3, 4)
    assert_alike(module, original, lambda each: first(each(x, ones, memory, VALID)), [x, memory])
    assert len(calls) == 4
    seen = first(original(x, ones, memory, VALID, return_mems=True))
    step = x[:, :1], ones[:, :1], memory, VALID, seen
    torch.testing.assert_close(module(*step), original(*step))  # with the cross-attention weights


def test_an_older_nemo_gets_a_tensor_back():
    module, x = load_nemo().modules.MultiHeadAttention(8, 2), torch.randn(2, 3, 8)
    exact = first(module(x, x, x, None))
    vars(module).pop("return_xatt_scores", None)
    torch.testing.assert_close(convert(module)(x, x, x, None), exact)


def test_copies_and_comparison(monkeypatch):
    module, x = convert(load_nemo().encoders.TransformerEncoder(1, 8, 12, False, 2), "naive"), torch.randn(2, 6, 8)
    duplicate = pickle.loads(pickle.dumps(module))
    assert duplicate.layers[0].first_sub_layer.backend == "naive"
    assert torch.equal(duplicate(x, VALID[:2]), module(x, VALID[:2]))
    monkeypatch.setattr("attnlayers.diagnostics._measure._TIMING_SECONDS", 0)
    assert all(0 < compare_backends(module, x, VALID[:2])[backend].error < 1e-5 for backend in CPU_BACKENDS)


def test_a_subclass_with_its_own_forward_is_refused():
    class Adapter(load_nemo().modules.MultiHeadAttention):
        def forward(self, x):
            return x

    with pytest.raises(UnsupportedError, match=r"Adapter.*its forward"):
        convert(Adapter(8, 2))


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize("key_batch", [3, 1])
def test_our_stand_in_loads_nemos_weights_and_equals_it(backend, key_batch):
    nemo = load_nemo()
    original, module = randomised(nemo.modules.MultiHeadAttention(8, 2)), MultiHeadAttention(8, 2, backend=backend)
    module.double().load_state_dict(original.state_dict())
    inputs = sequences(3, 4, 8), sequences(key_batch, 6, 8), sequences(key_batch, 6, 8)
    assert isinstance(module(*inputs), torch.Tensor)
    for mask in (None, nemo.form_attention_mask(VALID), sequences(4, 6)):
        assert_alike(module, original, lambda each, mask=mask: first(each(*inputs, mask)), inputs)


def test_our_stand_in_takes_our_masks_too():
    module, x = MultiHeadAttention(8, 2), torch.randn(2, 6, 8)
    additive = load_nemo().form_attention_mask(VALID[:2], 0)
    torch.testing.assert_close(module(x, x, x, Causal() & Padding([6, 3])), module(x, x, x, additive))


def test_both_dropouts_follow_the_mode(calls):
    module, x = MultiHeadAttention(8, 2, 0.25, 0.5, backend="spy"), torch.randn(4, 50, 8)
    assert 0.4 < (module(x, x, x) == 0).float().mean() < 0.6 and module.eval()(x, x, x).all()
    assert [call.dropout_p for call in calls] == [0.25, 0]


def test_the_stand_ins_arguments():
    assert MultiHeadAttention(8, 2).backend == "auto" and MultiHeadAttention(8, 2, 0.0, 0.0, True).backend == "sdpa"
    with pytest.raises(ValueError, match="contradicts"):
        MultiHeadAttention(8, 2, use_pytorch_sdpa=True, backend="naive")
    with pytest.raises(ValueError, match="must divide"):
        MultiHeadAttention(8, 3)
    x = torch.randn(2, 6, 8)
    with pytest.raises(TypeError, match="add to the scores"):
        MultiHeadAttention(8, 2)(x, x, x, torch.ones(6, 6, dtype=torch.bool))

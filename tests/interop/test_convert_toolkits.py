"""ESPnet's and SpeechBrain's own attention and blocks, before and after `convert`."""

import copy
import pickle

import pytest
import torch
from converting import CPU_BACKENDS, assert_alike, calls, randomised, sequences  # noqa: F401
from other_libraries import load

from attnlayers import convert, describe, restore
from attnlayers.backends import _naive

pytestmark = pytest.mark.filterwarnings("error:convert leaves")
ESPNET = "espnet.nets.pytorch_backend"
IS_REAL = torch.arange(7) < torch.tensor([[7], [4]])
TRIANGLE = torch.ones(7, 7, dtype=torch.bool).tril()
ESPNET_MASKS = {
    "none": None,
    "padding": IS_REAL[:, None],
    "as integers": IS_REAL[:, None].to(torch.uint8),
    "causal, for all samples": TRIANGLE[None],
    "with empty rows": IS_REAL[:, None] & IS_REAL[:, :, None] & TRIANGLE,
}
# The class, its options, the rows of its embeddings, and whether we compute their scores.
ESPNET_MODULES = {
    "plain": ("MultiHeadedAttention", {"qk_norm": True}, None, False),
    "latest": ("RelPositionMultiHeadedAttention", {}, 13, True),
    "zero_triu": ("RelPositionMultiHeadedAttention", {"zero_triu": True}, 13, False),
    "legacy": ("LegacyRelPositionMultiHeadedAttention", {}, 7, False),
}


def espnet(name, dropout=0.0):
    cls, options, rows, _ = ESPNET_MODULES[name]
    module = randomised(getattr(load(f"{ESPNET}.transformer.attention"), cls)(2, 16, dropout, **options))
    x = sequences(2, 7, 16)
    return module, [x, x, x, *([sequences(1, rows, 16)] if rows else [])]


@pytest.mark.parametrize("name", ESPNET_MODULES)
@pytest.mark.parametrize("mask", ESPNET_MASKS)
def test_espnets_attention_and_its_weights(name, mask, calls):
    original, inputs = espnet(name)
    converted = convert(copy.deepcopy(original), "spy")

    def run(module):  # text to speech trains on the weights
        return torch.cat([module(*inputs, ESPNET_MASKS[mask]).flatten(), module.attn.flatten()])

    assert_alike(converted, original, run, inputs[2:])
    assert len(calls) == 1


@pytest.mark.parametrize("name", ESPNET_MODULES)
def test_espnets_positions_are_a_term_where_they_go_by_distance_and_weights_wait(name, monkeypatch):
    (module, inputs), biases = espnet(name), []
    attend = convert(module, "sdpa")._attention
    module._attention = lambda *heads, **options: biases.append(options["bias"]) or attend(*heads, **options)
    monkeypatch.setattr(_naive, "softmax", None)
    module(*inputs, None)
    assert (biases[0] is not None and not isinstance(biases[0], torch.Tensor)) == ESPNET_MODULES[name][3]


def test_espnets_cross_attention_over_one_shared_memory():
    original, _ = espnet("plain")
    x, memory = sequences(2, 3, 16), sequences(2, 7, 16)
    converted = convert(copy.deepcopy(original))
    assert_alike(converted, original, lambda m: m(x, memory, memory, IS_REAL[:, None], expand_kv=True), [x, memory])


@pytest.mark.parametrize("way", ["use_sdpa", "use_flash_attn", None])
def test_espnets_dropout_rate_holds_in_each_of_its_ways(way, calls):
    module = load(f"{ESPNET}.transformer.attention").MultiHeadedAttention(2, 16, 0.25, **({way: True} if way else {}))
    x = torch.randn(2, 7, 16)
    for is_training in (True, False):
        convert(module, "spy").train(is_training)(x, x, x, None)
    assert [call.dropout_p for call in calls] == [0.25, 0.0]


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize("prefix", ["", "legacy_"])
def test_espnets_conformer(backend, prefix):
    positions = {"pos_enc_layer_type": f"{prefix}rel_pos", "selfattention_layer_type": f"{prefix}rel_selfattn"}
    sizes = {"attention_dim": 16, "attention_heads": 2, "linear_units": 24, "num_blocks": 2, "input_layer": "linear"}
    original = randomised(load(f"{ESPNET}.conformer.encoder").Encoder(8, **sizes, **positions)).eval()
    converted, x = convert(copy.deepcopy(original), backend), sequences(2, 7, 8)
    assert_alike(converted, original, lambda module: module(x, IS_REAL[:, None])[0], [x])
    assert f"self_attn and 1 more ({type(original.encoders[0].self_attn).__name__}): runs on" in describe(converted)


def test_an_espnet_module_pickles_compiles_and_restores_after_a_call():
    original, inputs = espnet("latest")
    converted = convert(copy.deepcopy(original), "naive")
    with torch.no_grad():
        exact = original(*inputs, IS_REAL[:, None])
        converted(*inputs, IS_REAL[:, None])
        stored = pickle.loads(pickle.dumps(converted))
        torch.testing.assert_close([stored.attn, copy.deepcopy(converted).attn], [original.attn] * 2)
        for module in (stored, torch.compile(stored, backend="eager", fullgraph=True), restore(converted)):
            torch.testing.assert_close(module(*inputs, IS_REAL[:, None]), exact)


def test_a_subclass_of_espnets_with_its_own_way_is_left_with_a_warning():
    cls = load(f"{ESPNET}.transformer.attention").MultiHeadedAttention
    own = type("Own", (cls,), {"forward_attention": lambda *_: None})
    with pytest.warns(UserWarning, match=r"1 \(Own\): its forward_attention is not MultiHeadedAttention's own"):
        convert(torch.nn.Sequential(cls(2, 16, 0.0), own(2, 16, 0.0)))


SPEECHBRAIN_MASKS = {
    "none": {},
    "padding": {"key_padding_mask": ~IS_REAL},
    "causal": {"attn_mask": ~TRIANGLE, "key_padding_mask": ~IS_REAL},
    "added, by head": {"attn_mask": torch.randn(4, 7, 7)},
}


@pytest.mark.parametrize("options", [{}, {"vbias": True, "mask_pos_future": True}])
@pytest.mark.parametrize("mask", SPEECHBRAIN_MASKS)
@pytest.mark.parametrize("keys", ["the query", "an equal copy", "others"])
def test_speechbrains_relative_attention_and_its_weights(options, mask, keys, calls):
    original = randomised(load("speechbrain.nnet.attention").RelPosMHAXL(16, 2, **options)).float()
    x, embeddings = torch.randn(2, 7, 16, requires_grad=True), torch.randn(1, 13, 16)

    def run(module):
        memory = {"the query": x, "an equal copy": x.clone(), "others": x.sin()}[keys]
        return torch.cat([each.flatten() for each in module(x, memory, memory, embeddings, **SPEECHBRAIN_MASKS[mask])])

    assert_alike(convert(copy.deepcopy(original), "spy"), original, run, [x], tolerance=1e-4)
    assert len(calls) == 1


@pytest.mark.parametrize("q_len", [1, 4, 9])
def test_speechbrains_shift_with_other_queries_than_keys(q_len):
    original = randomised(load("speechbrain.nnet.attention").RelPosMHAXL(16, 2)).float()
    x, memory, embeddings = torch.randn(2, q_len, 16), torch.randn(2, 7, 16), torch.randn(1, 13, 16)

    def run(module):
        return module(x, memory, memory, embeddings, return_attn_weights=False)

    assert_alike(convert(copy.deepcopy(original)), original, run, tolerance=1e-4)


@pytest.mark.parametrize("kind", ["RelPosMHAXL", "regularMHA", "RoPEMHA"])
def test_speechbrains_conformer_computes_weights_only_when_they_are_read(kind, calls, monkeypatch):
    encoder = load("speechbrain.lobes.models.transformer.Conformer").ConformerEncoder
    original = randomised(encoder(2, 16, 24, 2, kernel_size=3, attention_type=kind)).float().eval()
    x, embeddings = torch.randn(2, 7, 16), torch.randn(1, 13, 16) if kind == "RelPosMHAXL" else None

    def run(module):
        return module(x, src_key_padding_mask=~IS_REAL, pos_embs=embeddings)

    converted = convert(copy.deepcopy(original), "spy")
    assert_alike(converted, original, lambda module: run(module)[0], tolerance=1e-4)
    assert len(calls) == 2
    with monkeypatch.context() as patch:
        patch.setattr(_naive, "softmax", None)
        _, weights = run(convert(converted, "sdpa"))
    for got, exact in zip(weights, run(original)[1], strict=True):
        assert got is exact is None or (got.shape == exact.shape and torch.allclose(got, exact, atol=1e-5))

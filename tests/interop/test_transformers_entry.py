"""Our name at load time, and transformers' masks as intervals under `torch.compile` and `device_map`."""

import copy
import subprocess
import sys

import pytest
import torch
from converting import assert_alike, calls, randomised  # noqa: F401

transformers = pytest.importorskip("transformers")

import attnlayers.interop.transformers  # noqa: E402, F401
from attnlayers import UnsupportedError, convert, describe, restore  # noqa: E402
from attnlayers.interop import _transformers_attention  # noqa: E402
from attnlayers.interop._transformers_masks import build_mask  # noqa: E402

SIZES = {"vocab_size": 20, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "head_dim": 8}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "pad_token_id": 0}
WINDOWS = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "Qwen3": {},
    "Gemma3Text": WINDOWS,
    "GptOss": {**WINDOWS, "num_local_experts": 2, "num_experts_per_tok": 1},
    "Llama4Text": {"attention_chunk_size": 3, "num_local_experts": 2, "intermediate_size_mlp": 24},
}
TOKENS = torch.randint(1, 20, (2, 12), generator=torch.Generator().manual_seed(0))
PACKED = torch.tensor([[0, 1, 2, 3, 4, 0, 1, 2, 3, 4, 5, 6], [0, 1, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9]])
INPUTS = {
    "padded": {"input_ids": TOKENS, "attention_mask": (torch.arange(12) < torch.tensor([[12], [9]])).long()},
    "packed": {"input_ids": TOKENS[:1], "position_ids": PACKED[:1]},
    "a batch of packs": {"input_ids": TOKENS, "position_ids": PACKED},
}


def build(name):
    config = getattr(transformers, f"{name}Config")(**SIZES, **MODELS[name], use_cache=False)
    return randomised(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")).float().eval()


def logits(inputs):
    return lambda model: model(**INPUTS[inputs]).logits[:, :9]


@pytest.mark.parametrize("name", ["Gemma3Text", "GptOss"])
def test_from_pretrained_takes_our_name(name, tmp_path, calls, monkeypatch):
    original = build(name)
    original.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="attnlayers")
    assert "runs on backend='auto', by attn_implementation" in describe(loaded)
    monkeypatch.setattr(_transformers_attention._UNCONVERTED, "backend", "spy")
    assert_alike(loaded, original, logits("padded"), tolerance=1e-4)
    assert [call._mask.min_diagonal for call in calls] == [-2, None]
    assert_alike(convert(loaded, "naive"), original, logits("padded"), tolerance=1e-4)
    assert len(calls) == 2


def test_the_import_alone_registers_the_name():
    check = "import attnlayers.interop.transformers, transformers as t; assert 'attnlayers' in t.AttentionInterface()"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def test_a_model_that_would_not_call_us_raises():
    config = transformers.BloomConfig(vocab_size=20, hidden_size=16, n_layer=1, n_head=2)
    with pytest.raises((UnsupportedError, ValueError), match="attnlayers"):
        transformers.AutoModel.from_config(config, attn_implementation="attnlayers")(TOKENS)


def masks_of(graph):
    """Our operator's tensors that have a dim for the queries and one for the keys."""
    calls = [node for node in graph.graph.nodes if "attnlayers" in str(node.target)]
    values = [each.meta["example_value"] for node in calls for each in node.all_input_nodes]
    return len(calls), [value for value in values if value.dtype == torch.bool and value.shape[-2:] == (12, 12)]


@pytest.mark.parametrize(
    ("name", "inputs"),
    [("Qwen3", "packed"), ("Gemma3Text", "padded"), ("Gemma3Text", "a batch of packs"), ("Llama4Text", "packed")],
)
def test_compiled_masks_stay_intervals(name, inputs):
    torch.compiler.reset()
    found, converted = [], convert(build(name), "block_sparse")

    def keep(graph, _):
        found.append(masks_of(graph))
        return graph

    compiled = torch.compile(copy.deepcopy(converted), backend=keep, fullgraph=True)
    assert_alike(compiled, converted, logits(inputs), tolerance=1e-4)
    assert found == [(2, [])]


def test_a_compiled_union_stays_dense():
    masks = transformers.masking_utils

    def visible(blocks):
        union = masks.or_masks(masks.causal_mask_function, masks.blockwise_overlay(blocks))
        function = masks.and_masks(union, masks.sliding_window_overlay(4))
        return build_mask(1, 6, 6, mask_function=function, dtype=torch.bool).as_tensor()

    torch.compiler.reset()
    blocks = torch.tensor([[0, -1, -1, 0, -1, 0]])
    assert torch.equal(torch.compile(visible, backend="eager", fullgraph=True)(blocks), visible(blocks))


@pytest.mark.parametrize("inputs", ["padded", "packed"])
def test_device_maps_hooks_keep_the_intervals(inputs, device, tmp_path, calls):
    pytest.importorskip("accelerate")
    original = build("Gemma3Text")
    original.save_pretrained(tmp_path / "model")
    places = {name: "cpu" for name in ("model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head")}
    places |= {"model.layers.0": "disk", "model.layers.1": "cpu" if device == "cpu" else 0}
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", device_map=places, offload_folder=tmp_path / "offloaded"
    )
    with torch.no_grad():
        got, exact = logits(inputs)(convert(loaded, "spy")), logits(inputs)(original)
    torch.testing.assert_close(got.cpu(), exact, rtol=1e-4, atol=1e-4)
    assert len(calls) == 2 and all(call.bias is None and call._mask.dense is None for call in calls)


def test_a_mask_that_moves_stays_intervals_and_one_that_is_cast_does_not():
    mask = build_mask(2, 12, 12, attention_mask=INPUTS["padded"]["attention_mask"].bool(), dtype=torch.float32)
    moved = mask.to("meta", non_blocking=True)
    assert moved.tensor is None and moved.structure.lowered.keys.end.is_meta and mask.to("cpu") is mask
    assert torch.equal(mask.to(torch.float64), mask.as_tensor().double())


def test_continuous_batching_works_after_restore():
    pytest.importorskip("psutil")
    model = build("Qwen3")
    model.set_attn_implementation("sdpa")
    settings = transformers.GenerationConfig(max_new_tokens=3, do_sample=False, eos_token_id=-1, pad_token_id=0)
    exact = model.generate(TOKENS[:1], generation_config=settings)[0, 12:].tolist()
    pool = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)
    results = restore(convert(model)).generate_batch(TOKENS[:1].tolist(), settings, pool, progress_bar=False)
    assert [result.generated_tokens for result in results.values()] == [exact]

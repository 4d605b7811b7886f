"""`Int8Config`, `save_pretrained` and `from_pretrained`, and peft in either order."""

import copy
import json
import pickle
import subprocess
import sys

import pytest
import torch

transformers = pytest.importorskip("transformers")

import int8_sweep  # noqa: E402

from attnlayers import Int8Linear, quantize_int8  # noqa: E402
from attnlayers.interop.transformers import Int8Config  # noqa: E402
from attnlayers.quantization import _hf_quantizer  # noqa: E402

TOKENS = torch.randint(2, 99, (2, 9), generator=torch.Generator().manual_seed(0))
LM = transformers.AutoModelForCausalLM


def build(family="llama", **changes):
    config = int8_sweep.tiny_config(transformers.CONFIG_MAPPING[family])
    config.update(changes)
    return LM.from_config(config).eval()


def int8_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, Int8Linear)]


@torch.no_grad()
def assert_same(first, second):
    assert int8_names(first) == int8_names(second)
    assert torch.equal(first(TOKENS)[0], second(TOKENS)[0])


@pytest.mark.parametrize(
    "family",
    ["llama", "gpt2", "bert", "t5", "mamba", "mixtral", "vit", "wav2vec2", "bart", "falcon", "swinv2", "zamba"],
)
@pytest.mark.filterwarnings("ignore:These layers stay", "ignore:Most weights")
def test_a_sample_of_the_sweep(family):
    int8_sweep.check(*int8_sweep.float_model(family))


@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        ("llama", {}, {}),
        ("llama", {"tie_word_embeddings": True}, {"skip": "mlp", "threshold": 0.5, "outliers": "column"}),
        ("gpt2", {}, {"threshold": None}),
    ],
)
def test_quantising_while_loading_equals_quantising_after_it_and_reloads(family, changes, options, tmp_path):
    build(family, **changes).bfloat16().save_pretrained(tmp_path / "float", max_shard_size="20KB")
    exact = quantize_int8(LM.from_pretrained(tmp_path / "float"), **options)
    loaded = LM.from_pretrained(tmp_path / "float", quantization_config=Int8Config(**options))
    assert_same(loaded, exact)
    for name, model in (("while", loaded), ("after", exact)):
        model.save_pretrained(tmp_path / name)
        assert_same(LM.from_pretrained(tmp_path / name), exact)
    assert_same(pickle.loads(pickle.dumps(loaded)), exact)


def test_one_float_weight_is_held_at_a_time(tmp_path, monkeypatch):
    build().save_pretrained(tmp_path)
    held, convert = [], _hf_quantizer._Quantize.convert

    def counting(self, *args, model, **kwargs):
        layers = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
        held.append(sum(layer.weight.is_floating_point() and not layer.weight.is_meta for layer in layers))
        return convert(self, *args, model=model, **kwargs)

    monkeypatch.setattr(_hf_quantizer._Quantize, "convert", counting)
    LM.from_pretrained(tmp_path, quantization_config=Int8Config())
    assert held == [0] * 15


def test_a_part_of_a_model_and_a_float_twin_of_its_config_both_reload(tmp_path):
    model = build()
    twin = type(model)(model.config).eval()
    quantize_int8(model.model.layers[1])
    for name, each in (("part", model), ("twin", twin)):
        each.save_pretrained(tmp_path / name)
        assert_same(LM.from_pretrained(tmp_path / name), each)


def test_what_release_0_1_saved_loads_with_the_config(tmp_path):
    model = quantize_int8(build(), skip="lm_head")
    del model.config.quantization_config
    model.save_pretrained(tmp_path)
    assert_same(LM.from_pretrained(tmp_path, quantization_config=Int8Config()), model)


def test_without_us_transformers_names_the_module_to_import(tmp_path):
    quantize_int8(build()).save_pretrained(tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    check = f"from transformers.quantizers import AutoHfQuantizer as A; A.supports_quant_method({settings})"
    assert (
        "attnlayers.interop.transformers"
        in subprocess.run([sys.executable, "-c", check], capture_output=True).stderr.decode()
    )


def test_a_layer_that_transformers_keeps_in_float32_reloads_as_int8(tmp_path):
    model = transformers.AutoModel.from_config(int8_sweep.tiny_config(transformers.T5Config))
    quantize_int8(model).save_pretrained(tmp_path)
    name = "encoder.block.0.layer.1.DenseReluDense.wo"
    got, exact = (each.get_submodule(name) for each in (type(model).from_pretrained(tmp_path, dtype="float16"), model))
    torch.testing.assert_close([got.weight, got.weight_scale], [exact.weight, exact.weight_scale], rtol=0, atol=0)
    other = type(model).from_pretrained(tmp_path, dtype="bfloat16").get_submodule(name)
    assert torch.equal(other.weight_scale, exact.weight_scale)


def test_a_new_head_stays_in_float(tmp_path):
    build().save_pretrained(tmp_path)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path, quantization_config=Int8Config())
    assert len(int8_names(model)) == 14 and model.score.weight.requires_grad


def test_a_weight_that_cannot_be_quantised_is_named(tmp_path, caplog, monkeypatch):
    model = build()
    model.model.layers[1].mlp.up_proj.weight.data[3, 0] = torch.nan
    model.save_pretrained(tmp_path)
    monkeypatch.setattr(transformers.logging.get_logger(), "propagate", True)
    with pytest.raises(RuntimeError):
        LM.from_pretrained(tmp_path, quantization_config=Int8Config())
    assert "model.layers.1.mlp.up_proj cannot be quantised" in caplog.text


def test_it_loads_under_a_device_map_that_offloads(tmp_path):
    pytest.importorskip("accelerate")
    (model := build()).save_pretrained(tmp_path / "float")
    places = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head", "model.layers.1"), "cpu")
    options = {"device_map": places | {"model.layers.0": "disk"}, "offload_folder": tmp_path / "offloaded"}
    with pytest.raises(ValueError, match="would read from the float checkpoint"):
        LM.from_pretrained(tmp_path / "float", quantization_config=Int8Config(), **options)
    loaded = LM.from_pretrained(
        tmp_path / "float", quantization_config=Int8Config(), device_map="auto", max_memory={"cpu": "1GB"}
    )
    assert_same(loaded, quantize_int8(model))
    model.save_pretrained(tmp_path / "int8")
    assert_same(LM.from_pretrained(tmp_path / "int8", **options), model)


def test_weights_that_stay_in_float_are_not_passed_over_in_silence():
    with pytest.warns(UserWarning, match="Most weights stay in float.*above all in Conv1d"):
        quantize_int8(torch.nn.ModuleList([build(), torch.nn.Conv1d(99, 99, 9)]))


@pytest.mark.parametrize("order", ["adapter first", "int8 first", "loaded as int8"])
def test_lora_trains_in_either_order_and_never_merges(order, tmp_path):
    peft, model = pytest.importorskip("peft"), build()
    model.save_pretrained(tmp_path)
    if order == "loaded as int8":
        model = LM.from_pretrained(tmp_path, quantization_config=Int8Config())
    lora = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"])
    model = peft.get_peft_model(quantize_int8(model) if order == "int8 first" else model, lora)
    model = quantize_int8(model) if order == "adapter first" else model
    assert sum(name.endswith("base_layer") for name in int8_names(model)) == 4
    optimiser, losses = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 0.02), []
    for _ in range(10):
        losses.append(model(TOKENS, labels=TOKENS).loss)
        losses[-1].backward()
        optimiser.step()
        optimiser.zero_grad()
    assert losses[-1] < losses[0] - 0.05
    with pytest.raises(RuntimeError, match="cannot be merged"):
        copy.deepcopy(model).merge_and_unload()


def test_dora_over_int8_raises():
    peft = pytest.importorskip("peft")
    with pytest.raises(RuntimeError, match="only plain LoRA"):
        peft.get_peft_model(quantize_int8(build()), peft.LoraConfig(target_modules=["q_proj"], use_dora=True))(TOKENS)

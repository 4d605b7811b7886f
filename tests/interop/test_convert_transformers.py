"""Converted transformers models, tiny and random, against the same models under eager attention."""

import copy
import inspect
import pickle
import subprocess
import sys

import pytest
import torch
from contract import needs_cuda
from converting import CPU_BACKENDS, assert_alike, calls, results  # noqa: F401
from hypothesis import given
from hypothesis import strategies as st

from attnlayers import UnsupportedError, compare_backends, convert, set_backend
from attnlayers.interop import _key_padding

transformers = pytest.importorskip("transformers")
masking_utils = pytest.importorskip("transformers.masking_utils")

TOKENS = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
ENCODER = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 24, **TOKENS}
ENCODER["initializer_range"] = 0.3
DECODER = {**ENCODER, "num_key_value_heads": 1, "head_dim": 16}
SEQ2SEQ = {"d_model": 32, "decoder_start_token_id": 1, "init_std": 0.3, **TOKENS}
for side in ("encoder", "decoder"):
    SEQ2SEQ |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 24}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1, "experts_implementation": "eager"}
MODELS = {
    "bert": ("BertModel", ENCODER),
    "roberta": ("RobertaModel", ENCODER),
    "distilbert": ("DistilBertModel", {"dim": 32, "n_heads": 2, "n_layers": 2, "hidden_dim": 24, **TOKENS}),
    "modernbert": ("ModernBertModel", {**ENCODER, "local_attention": 4, "cls_token_id": 1, "sep_token_id": 2}),
    "t5": (
        "T5ForConditionalGeneration",
        {"d_model": 32, "d_kv": 16, "d_ff": 24, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 1, **TOKENS},
    ),
    "bart": ("BartForConditionalGeneration", {**SEQ2SEQ, "forced_eos_token_id": None}),
    "whisper": (
        "WhisperForConditionalGeneration",
        {**SEQ2SEQ, "num_mel_bins": 8, "max_source_positions": 20, "eos_token_id": 2, "begin_suppress_tokens": None},
    ),
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 32, "n_head": 2, "n_layer": 2, "initializer_range": 0.3, **TOKENS}),
    "llama": ("LlamaForCausalLM", DECODER),
    "mistral": ("MistralForCausalLM", {**DECODER, "sliding_window": 4}),
    "gemma2": ("Gemma2ForCausalLM", {**DECODER, "sliding_window": 4, "attn_logit_softcapping": 0.5}),
    "gpt_oss": ("GptOssForCausalLM", {**DECODER, **EXPERTS, "sliding_window": 4}),  # with sinks
    "llama4": (
        "Llama4ForCausalLM",
        {**DECODER, "attention_chunk_size": 3, "moe_layers": [], "intermediate_size_mlp": 24},
    ),
    "doge": ("DogeForCausalLM", DECODER),  # which computes with its mask
    "bloom": ("BloomModel", {"hidden_size": 32, "n_head": 2, "n_layer": 2, **TOKENS}),
}
DECODERS = ["gpt2", "llama", "mistral", "gemma2", "gpt_oss", "llama4"]


def build(name, implementation="eager", **changes):
    kind, settings = MODELS[name]
    cls = getattr(transformers, kind)
    return cls(cls.config_class(**settings | changes, attn_implementation=implementation)).eval()


def pair(name, backend="auto", implementation="eager", **changes):
    original = build(name, implementation, **changes)
    return convert(copy.deepcopy(original), backend), original


def batch(side="right", device="cpu"):
    real = torch.arange(9) < torch.tensor([[9], [4], [7]])
    real = real.flip(1) if side == "left" else real
    return {"input_ids": (torch.randint(3, 50, (3, 9)) * real).to(device), "attention_mask": real.long().to(device)}


def at_real_tokens(inputs):
    if "decoder_input_ids" in inputs:
        return lambda model: model(**inputs)[0]
    return lambda model: model(**inputs)[0][inputs["attention_mask"].bool()]


def generated(model, inputs, **options):
    chunks_fit = "block_sequence_ids" in inspect.signature(masking_utils.create_chunked_causal_mask).parameters
    if options.get("cache_implementation") == "static" and "llama4" in model.config.model_type and not chunks_fit:
        pytest.skip("this transformers cannot build Llama 4's mask for a static cache, under any implementation")
    options = {"max_new_tokens": 6, "do_sample": False, "disable_compile": True, **options}
    out = model.generate(**inputs, **options, return_dict_in_generate=True, output_logits=True)
    return out.sequences, torch.stack(out.logits)


def close(got, exact):
    torch.testing.assert_close(got, exact, rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize("name", [name for name in MODELS if name not in ("bloom", "whisper")])
def test_a_padded_batch_equals_eager_in_outputs_and_gradients(device, name):
    model, eager = (each.to(device) for each in pair(name))
    inputs = batch("left" if name in DECODERS else "right", device)
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.randint(3, 50, (3, 5), device=device)
    for backend in ["naive", "block_sparse", "auto"]:
        assert_alike(convert(model, backend), eager, at_real_tokens(inputs), tolerance=1e-3)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", [*DECODERS, "t5", "bart"])
def test_generation_from_a_padded_batch_gives_eagers_tokens(name, cache):
    model, eager = pair(name)
    inputs = batch("left" if name in DECODERS else "right")
    close(generated(model, inputs, cache_implementation=cache), generated(eager, inputs, cache_implementation=cache))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_llama_generates_on_every_device(device, cache):
    model, eager = (model.to(device) for model in pair("llama", implementation="sdpa"))
    inputs = batch("left", device)
    close(generated(model, inputs, cache_implementation=cache), generated(eager, inputs, cache_implementation=cache))


@pytest.mark.parametrize("name", ["llama", "t5", "whisper"])
def test_bfloat16_is_as_close_to_float32_as_eager_is(device, name):
    # One ReLU that rounding flips changes the gradients more than all the attention does.
    smooth = {"feed_forward_proj": "gated-gelu"} if name == "t5" else {}
    models = pair(name, "cutlass" if device == "cuda" else "auto", **smooth)
    model, eager = (each.to(device, torch.bfloat16) for each in models)
    inputs = {} if name == "whisper" else batch("left" if name == "llama" else "right", device)
    if name != "llama":
        inputs["decoder_input_ids"] = torch.randint(3, 50, (3, 5), device=device)
    features = torch.randn(3, 8, 40, device=device).bfloat16()

    def run(each):
        return at_real_tokens(inputs | ({"input_features": features.to(each.dtype)} if name == "whisper" else {}))(each)

    def flattened(each):
        out, gradients = results(each, run)
        return out.float(), torch.cat([gradient.float().flatten() for gradient in gradients])

    for got, stock, exact in zip(*map(flattened, (model, eager, copy.deepcopy(eager).float())), strict=True):
        assert (got - exact).norm() <= 2 * (stock - exact).norm()


@needs_cuda
@torch.no_grad()
def test_a_step_with_a_static_cache_replays_in_a_cuda_graph():
    model, eager = (each.cuda() for each in pair("llama", "cutlass"))
    ids, real = torch.randint(3, 50, (3, 14), device="cuda"), torch.ones(3, 14, dtype=torch.bool, device="cuda")
    real[1, :5] = False
    cache, token = transformers.StaticCache(config=model.config, max_cache_len=14), ids[:, 9:10].clone()
    model(ids[:, :9], real[:, :9], past_key_values=cache)
    steps = [model(token, real, past_key_values=cache).logits]  # which compiles the step's kernels
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        logits = model(token, real, past_key_values=cache).logits
    for position in range(10, 14):
        token.copy_(ids[:, position : position + 1])
        graph.replay()
        steps.append(logits.clone())
    close(torch.cat(steps, 1), eager(ids, real).logits[:, 9:])


def test_beam_search_and_steps_of_several_tokens():
    model, eager = pair("mistral")
    inputs = batch("left")
    for options in ({"num_beams": 2}, {"prefill_chunk_size": 4, "cache_implementation": "static"}):
        close(generated(model, inputs, **options), generated(eager, inputs, **options))


def test_whisper_and_its_token_timestamps_stay_on_the_backend(calls):
    model, eager = pair("whisper", "spy", "sdpa")
    features = torch.randn(2, 8, 40)
    assert_alike(model, eager, lambda m: m(features, decoder_input_ids=torch.tensor([[1, 5, 7]] * 2))[0], (), 1e-3)
    outputs = []
    for each in (eager, model):
        calls.clear()
        each.generation_config.alignment_heads = [[0, 1]]
        each.generation_config._from_model_config = False
        outputs.append(each.generate(features, max_new_tokens=5, return_token_timestamps=True))
    for field in ("sequences", "token_timestamps"):
        close(outputs[1][field], outputs[0][field])
    assert len(calls) >= 3 and model.config._attn_implementation.startswith("attnlayers")


def test_padding_causality_and_windows_arrive_as_structure_lowered_once(device, calls):
    convert(build("mistral").to(device), "spy")(**batch("left", device))
    mask = calls[0]._mask
    assert len(calls) == 2 and calls[1]._mask is mask and calls[0].bias is None and calls[0].key.shape[1] == 1
    assert (mask.min_diagonal, mask.max_diagonal, mask.dense) == (-3, 0, None)
    assert mask.keys.start.tolist() == [0, 5, 2]


@pytest.mark.parametrize("name", DECODERS)
def test_a_static_cache_needs_no_dense_mask(name, calls):
    generated(convert(build(name), "spy"), batch("left"), cache_implementation="static", max_new_tokens=2)
    assert len(calls) == 4 and all(call._mask.dense is None and call.bias is None for call in calls)


def test_packed_position_ids_and_cu_seq_lens_keep_sequences_apart(calls):
    model, eager = pair("mistral", "spy")
    ids, positions = torch.randint(3, 50, (1, 9)), torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 5]])
    exact = torch.cat([eager(part).logits for part in ids.split([3, 6], 1)], 1)
    close(model(ids, position_ids=positions, use_cache=False).logits, exact)
    bounds = torch.tensor([0, 3, 9], dtype=torch.int32)
    close(model(ids, position_ids=positions, cu_seq_lens_q=bounds, cu_seq_lens_k=bounds).logits, exact)
    assert all(call._mask.dense is None for call in calls)


@given(st.data())
def test_any_mask_shows_what_transformers_own_shows(monkeypatch, data):
    from attnlayers.interop._transformers_masks import build_bool_mask

    q_len, seen, unfilled, size = (data.draw(st.integers(least, 5)) for least in (1, 0, 0, 1))
    kv_offset = data.draw(st.integers(0, seen))
    function = data.draw(
        st.sampled_from(
            [
                masking_utils.causal_mask_function,
                masking_utils.bidirectional_mask_function,
                masking_utils.sliding_window_causal_mask_function(size),
                masking_utils.sliding_window_bidirectional_mask_function(size),
                masking_utils.chunked_causal_mask_function(size, torch.tensor([0, 2])),
                masking_utils.or_masks(masking_utils.causal_mask_function, lambda b, h, q, k: k < size),
                masking_utils.and_masks(masking_utils.causal_mask_function, lambda b, h, q, k: (q + k) % 2 == 0),
            ]
        )
    )
    row = st.lists(st.booleans(), min_size=seen + q_len, max_size=seen + q_len)
    padding = data.draw(st.none() | st.tuples(row, row).map(torch.tensor))
    q_offset = data.draw(st.sampled_from([seen, torch.tensor(seen)]))
    on_the_host = data.draw(st.booleans())
    monkeypatch.setattr(_key_padding, "is_readable", lambda values: on_the_host)
    arguments = 2, q_len, seen + q_len + unfilled - kv_offset, q_offset, kv_offset, function, padding
    exact = masking_utils.sdpa_mask(*arguments, allow_is_causal_skip=False)
    mask = build_bool_mask(*arguments)
    q_offset += 1  # as a static cache does in place, before the first layer attends
    assert torch.equal(mask, exact) and torch.equal(~mask[:, 0], ~exact[:, 0])


def test_a_device_is_asked_for_its_padding_only_where_transformers_asks(monkeypatch, calls):
    monkeypatch.setattr(_key_padding, "is_readable", lambda values: False)
    model = convert(build("llama", num_hidden_layers=1), "spy")
    generated(model, batch("left"), cache_implementation="static", max_new_tokens=2)
    prompt, step = (call._mask for call in calls)
    assert prompt.dense is None and step.dense is not None


def test_a_mask_whose_values_cannot_be_read():
    with torch.device("meta"):
        model = convert(build("mistral"), "naive")
        cache = transformers.StaticCache(config=model.config, max_cache_len=16)
    inputs = batch("left", "meta")
    assert model(**inputs, past_key_values=cache).logits.shape == (3, 9, 50)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_the_callers_own_4d_mask_is_honoured(dtype):
    model, eager = pair("t5")
    visible = (torch.rand(3, 1, 9, 9) < 0.5) | torch.eye(9, dtype=torch.bool)
    additive, ids = torch.where(visible, 0, torch.finfo(torch.float32).min), batch()["input_ids"]
    close(model.encoder(ids, visible if dtype == torch.bool else additive)[0], eager.encoder(ids, additive)[0])


def test_a_model_that_needs_a_bool_mask_still_gets_one():
    seen = []
    model = convert(build("bert", "sdpa"))
    model.encoder.layer[0].register_forward_pre_hook(lambda module, args: seen.append(args[1].logical_not()))
    inputs = batch()
    model(**inputs)
    assert torch.equal(seen[0][:, 0, 0], inputs["attention_mask"] == 0)


@pytest.mark.parametrize("name", ["bert", "gpt2", "gemma2"])
def test_output_attentions_gives_eagers_weights(name):
    inputs = batch()
    got, exact = (model(**inputs, output_attentions=True).attentions for model in pair(name))
    assert len(got) == 2
    close(*([weights[:, :, :4] for weights in each] for each in (got, exact)))


def test_training_with_dropout_and_checkpointing(calls):
    model, inputs = convert(build("llama", attention_dropout=0.25), "spy"), batch()
    model(**inputs)
    assert {call.dropout_p for call in calls} == {0}
    recomputing = copy.deepcopy(model.train())
    recomputing.gradient_checkpointing_enable()

    def run(each):
        torch.manual_seed(0)
        return each(**inputs, use_cache=False).logits

    assert_alike(recomputing, model, run, tolerance=1e-5)
    assert calls[-1].dropout_p == 0.25


def test_one_layer_converts_alone_and_stays_causal(calls):
    stock = build("llama", "sdpa")
    model = copy.deepcopy(stock)
    convert(model.model.layers[1], "spy")
    inputs = batch()
    close(model(inputs["input_ids"]).logits, stock(inputs["input_ids"]).logits)  # where the mask is None
    close(model(**inputs).logits, stock(**inputs).logits)
    assert len(calls) == 2


def test_parameters_keys_saving_and_a_shared_config_are_kept(tmp_path, calls):
    model = build("t5")
    sibling, inputs = type(model)(model.config), {**batch(), "decoder_input_ids": torch.ones(3, 2, dtype=torch.long)}
    parameters, keys = list(model.parameters()), list(model.state_dict())
    assert convert(model, "spy") is model and list(model.state_dict()) == keys
    assert all(now is before for now, before in zip(model.parameters(), parameters, strict=True))
    assert sibling.config._attn_implementation == "eager" and model.config is not sibling.config
    model.save_pretrained(tmp_path)
    close(type(model).from_pretrained(tmp_path)(**inputs).logits, model(**inputs).logits)
    assert len(calls) == 6


def test_switching_backends(calls):
    model, inputs = convert(build("gemma2"), "sdpa"), batch()
    with pytest.raises(UnsupportedError, match="softcap"):
        model(**inputs)
    kind = type(model.model.layers[0].self_attn)
    convert(model, "spy")(**inputs)
    assert len(calls) == 2 and type(model.model.layers[0].self_attn) is kind and "backend='spy'" in repr(model)
    model.set_attn_implementation("eager")
    exact = model(**inputs).logits
    assert len(calls) == 2
    set_backend(model, "spy")
    close(model(**inputs).logits[:, :4], exact[:, :4])
    assert len(calls) == 4


def test_compare_backends(monkeypatch):
    monkeypatch.setattr("attnlayers.diagnostics._measure._TIMING_SECONDS", 0)
    table = compare_backends(convert(build("mistral")), **batch("left"))
    assert all(0 < table[backend].error < 1e-4 for backend in CPU_BACKENDS)


def test_copies_have_backends_of_their_own(calls):
    model, inputs = convert(build("gpt2"), "spy"), batch()
    for duplicate in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        calls.clear()
        close(duplicate(**inputs).logits, model(**inputs).logits)
        convert(duplicate, "naive")(**inputs)
        model(**inputs)
        assert len(calls) == 6


def test_a_pickle_runs_in_a_process_that_never_converted(tmp_path):
    model, inputs = convert(build("bert")), batch()
    torch.save((model, inputs, model(**inputs)[0]), tmp_path / "model.pt")
    script = "import sys, torch; m, x, y = torch.load(sys.argv[1], weights_only=False); assert m(**x)[0].allclose(y)"
    finished = subprocess.run([sys.executable, "-c", script, tmp_path / "model.pt"], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr


def test_a_compiled_model_generates_with_a_static_cache():
    model, eager = pair("llama", num_hidden_layers=1)
    torch.compiler.reset()
    graphs = []
    model.forward = torch.compile(model.forward, fullgraph=True, backend=lambda graph, _: graphs.append(0) or graph)
    inputs = batch("left")
    close(generated(model, inputs, cache_implementation="static"), generated(eager, inputs))
    assert len(graphs) == 2  # the prompt, and every step
    close(at_real_tokens(inputs)(model), at_real_tokens(inputs)(eager))


def test_a_model_that_does_not_route_is_refused_by_name_and_left_alone():
    model = torch.nn.ModuleDict({"bert": build("bert"), "bloom": build("bloom")})
    before = [(type(module), getattr(module, "config", None)) for module in model.modules()]
    with pytest.raises(UnsupportedError, match=r"bloom\.h\.0\.self_attention and 1 more \(BloomAttention\)"):
        convert(model)
    for module, (kind, config) in zip(model.modules(), before, strict=True):
        assert type(module) is kind and getattr(module, "config", None) is config
    assert model.bert.config._attn_implementation == "eager"


def test_what_cannot_be_honoured_is_refused():
    with pytest.raises(UnsupportedError, match=r"config\.output_attentions"):
        convert(build("bert", output_attentions=True))
    with torch.device("meta"):
        sparse = transformers.DeepseekV32Model(transformers.DeepseekV32Config(num_hidden_layers=1))
    with pytest.raises(UnsupportedError, match=r"DeepseekV32Attention.*indices"):
        convert(sparse)
    with pytest.raises(UnsupportedError, match="LlamaAttention passes block_indices"):
        convert(build("llama"))(**batch(), block_indices=torch.zeros(1))

"""In an unpadded batch of 1, `position_ids` that return to their smallest value start a new sequence."""

import copy
import pickle
import threading

import pytest
import torch
from converting import calls  # noqa: F401
from test_convert_transformers import DECODERS, build, close, generated, masking_utils, pair, transformers

from attnlayers import convert
from attnlayers.interop import _key_padding

IDS = torch.randint(3, 50, (1, 9), generator=torch.Generator().manual_seed(0))
POSITIONS, ONES = torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]]), torch.ones(1, 9, dtype=torch.long)


def one_by_one(model, positions=POSITIONS):
    parts = zip(IDS.split([4, 5], 1), positions.split([4, 5], 1), strict=True)
    return torch.cat([model(ids, position_ids=part)[0] for ids, part in parts], 1)


def without_hooks(model):
    """As release 0.1 pickled it."""
    for module in model.modules():
        module._forward_pre_hooks.clear()
        module._forward_hooks.clear()
        vars(module).pop("_attnlayers_hooked", None)
    return model


@pytest.mark.parametrize("first", [0, 3])  # transformers counts Llama 4's chunks of 3 from position 0
@pytest.mark.parametrize("name", [*DECODERS, "doge", "bert", "roberta", "distilbert", "modernbert"])
def test_packed_sequences_equal_separate_calls(device, name, first):
    model, eager = pair(name)
    exact, positions = one_by_one(eager, POSITIONS + first), (POSITIONS + first).to(device)
    model.to(device)
    old = without_hooks(copy.deepcopy(model))
    for options in ({"attention_mask": ONES.to(device)}, {"use_cache": True}, {"use_cache": False}):
        for run in (model, model.forward, old):
            close(run(IDS.to(device), position_ids=positions, **options)[0].cpu(), exact)


@pytest.mark.parametrize("hooks", [True, False])
@pytest.mark.parametrize("implementation", ["eager", "sdpa", "flash_attention_2"])
@pytest.mark.parametrize("name", ["llama", "mistral", "bert"])
def test_they_arrive_as_intervals_lowered_once(name, implementation, hooks, calls):
    model = build(name)
    exact = one_by_one(model)
    model.config._attn_implementation_internal = implementation
    model = pickle.loads(pickle.dumps(convert(model, "spy")))
    close((model if hooks else without_hooks(model))(IDS, ONES, position_ids=POSITIONS)[0], exact)
    assert calls[0]._mask is calls[1]._mask and calls[0]._mask.dense is None


def test_converting_again_adds_missing_hooks_once_and_they_see_positional_arguments():
    model, eager = pair("modernbert")
    convert(convert(without_hooks(model)))
    close(model(IDS, ONES, POSITIONS)[0], one_by_one(eager))
    assert len(model._forward_pre_hooks) == 1


def test_layers_that_were_converted_alone_and_get_no_mask():
    stock = build("llama", "sdpa")
    model = copy.deepcopy(stock)
    convert(model.model.layers)
    close(model(IDS, position_ids=POSITIONS, use_cache=True)[0], one_by_one(stock))


@pytest.mark.parametrize("hooks", [True, False])
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("name", ["llama", "mistral", "llama4"])
def test_a_sequence_goes_on_from_the_cache_and_the_next_does_not_see_it(name, static, hooks):
    model, eager = pair(name)
    model = model if hooks else without_hooks(model)
    cache = transformers.StaticCache(model.config, 12) if static else transformers.DynamicCache(config=model.config)
    steps = [
        model(IDS[:, start:end], ONES[:, :end], position_ids=POSITIONS[:, start:end], past_key_values=cache)[0]
        for start, end in ((0, 2), (2, 9))
    ]
    close(torch.cat(steps, 1), one_by_one(eager))


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_mask_that_generate_builds_ahead_of_the_model(name):
    model, eager = pair(name)
    inputs = {"input_ids": IDS, "attention_mask": ONES, "position_ids": POSITIONS}
    logits = generated(model, inputs, cache_implementation="static", max_new_tokens=1)[1]
    close(logits[0], one_by_one(eager)[:, -1])


@pytest.mark.parametrize("hooks", [True, False])
@pytest.mark.parametrize("readable", [True, False])
def test_padding_other_batches_and_the_callers_own_mask_are_not_split(monkeypatch, readable, hooks):
    monkeypatch.setattr(_key_padding, "is_readable", lambda values: readable)
    model, eager = pair("llama")
    model = model if hooks else without_hooks(model)
    for real in (torch.arange(9) >= 3, torch.arange(9) < 6, (torch.arange(9) - 4).abs() > 1):
        for filler in (0, 1):
            inputs = {
                "attention_mask": real[None].long(),
                "position_ids": torch.where(real, real.cumsum(0) - 1, filler)[None],
            }
            close(model(IDS, **inputs)[0][:, real], eager(IDS, **inputs)[0][:, real])
    causal = torch.full((1, 1, 9, 9), -torch.inf).triu(1)
    for ids, mask in ((IDS.repeat(2, 1), ONES.repeat(2, 1)), (IDS, causal)):
        close(model(ids, mask, position_ids=POSITIONS)[0], eager(ids, mask, position_ids=POSITIONS)[0])
    for cache in ("dynamic", "static"):
        options = {"cache_implementation": cache, "prefill_chunk_size": 4, "max_new_tokens": 2}
        close(*(generated(each, {"input_ids": IDS, "attention_mask": ONES}, **options) for each in (model, eager)))


@pytest.mark.parametrize("hooks", [True, False])
@pytest.mark.parametrize("memory_mask", [None, ONES])
@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_cross_attention_over_as_many_keys_is_not_split(name, memory_mask, hooks):
    model, eager = pair(name, is_decoder=True, add_cross_attention=True)
    model = model if hooks else without_hooks(model)
    memory = {"encoder_hidden_states": torch.randn(1, 9, 32), "encoder_attention_mask": memory_mask}
    exact = one_by_one(lambda ids, **options: eager(ids, **options, **memory))
    close(model(IDS, attention_mask=ONES, position_ids=POSITIONS, **memory)[0], exact)


def test_only_the_text_row_of_multi_axis_positions_counts():
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 24}
    config = transformers.Qwen2VLTextConfig(
        **sizes, vocab_size=50, num_hidden_layers=1, rope_parameters=rope, initializer_range=0.3
    )
    eager = transformers.Qwen2VLTextModel(config).eval()
    model, axes = convert(copy.deepcopy(eager)), POSITIONS.expand(3, 1, 9)
    for positions in (axes, torch.cat([torch.arange(9)[None, None], axes])):
        close(model(IDS, ONES, positions)[0], eager(IDS, ONES, positions)[0])
    close(model(IDS, ONES, POSITIONS.expand(4, 1, 9))[0], one_by_one(eager))


def test_a_device_is_not_asked_for_its_positions(monkeypatch, calls):
    monkeypatch.setattr(_key_padding, "is_readable", lambda values: False)
    model, eager = pair("llama", "spy")
    close(model(IDS, position_ids=POSITIONS, use_cache=True)[0], one_by_one(eager))
    model(IDS, position_ids=torch.arange(9)[None], use_cache=True)
    assert not calls[-1]._mask.is_band()
    for options in ({}, {"attention_mask": ONES, "position_ids": torch.arange(9)[None]}):  # whose padding is read
        model(IDS, **options)
        assert calls[-1]._mask.is_band()


@pytest.mark.parametrize(("name", "hooks"), [("llama", False), ("llama4", True), ("modernbert", True)])
def test_one_graph_serves_packed_and_plain_positions(name, hooks):
    model, eager = pair(name, "sdpa", num_hidden_layers=1)
    model = model if hooks else without_hooks(model)
    torch.compiler.reset()
    graphs = []
    compiled = torch.compile(
        lambda positions: model(IDS, ONES, position_ids=positions)[0],
        fullgraph=True,
        backend=lambda graph, _: graphs.append(0) or graph,
    )
    close(compiled(POSITIONS), one_by_one(eager))
    close(compiled(torch.arange(9)[None].clone()), eager(IDS)[0])
    assert len(graphs) == 1


def test_a_compiled_module_whose_hooks_run_outside_its_graph():
    model, eager = pair("modernbert", num_hidden_layers=1)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    close(compiled(IDS, ONES, POSITIONS)[0], one_by_one(eager))
    close(model.forward(IDS)[0], eager(IDS)[0])


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("name", ["llama", "modernbert"])
def test_an_exported_base_model_follows_new_positions(name, strict):
    model, eager = (each.base_model for each in pair(name, num_hidden_layers=1, use_cache=False))
    plain = torch.arange(9)[None].clone()
    exported = torch.export.export(model, (IDS, ONES), {"position_ids": plain}, strict=strict).module()
    close(exported(IDS, ONES, position_ids=POSITIONS)[0], one_by_one(eager))
    close(exported(IDS, ONES, position_ids=plain)[0], eager(IDS)[0])


def test_positions_reach_neither_another_thread_nor_a_later_call():
    model, eager = pair("modernbert")
    seen = []

    def in_another_thread(*_):
        handle.remove()
        thread = threading.Thread(target=lambda: seen.append(model.forward(IDS)[0]))
        thread.start()
        thread.join()
        raise ZeroDivisionError

    handle = model.embeddings.register_forward_hook(in_another_thread)
    with pytest.raises(ZeroDivisionError):
        model(IDS, position_ids=POSITIONS)
    close([*seen, model.forward(IDS)[0]], [eager(IDS)[0]] * 2)


def test_a_mask_that_is_kept_follows_new_positions_and_leaves_inference_mode():
    model, eager = pair("llama")
    mask = masking_utils.create_causal_mask(model.config, torch.empty(1, 9, 0), None, None)
    with torch.inference_mode():
        positions = POSITIONS.clone()
        close(model(IDS, mask, positions)[0], one_by_one(eager))
        close(model(IDS, mask, positions.copy_(torch.arange(9)))[0], eager(IDS)[0])
        mask.as_tensor()
    (mask * torch.ones(9, requires_grad=True)).sum().backward()

"""Converted Parakeet, w2v-BERT and WavLM, tiny and random, against transformers' own modules."""

import copy
import pickle

import pytest
import torch
from converting import CPU_BACKENDS, assert_alike, calls, randomised, sequences  # noqa: F401
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from attnlayers import UnsupportedError, attention, compare_backends, convert, quantize_int8, set_backend
from attnlayers.biases._base import Bias
from attnlayers.interop import _key_padding
from attnlayers.interop._family import adopt
from attnlayers.layers._switch import Switchable, attention_layers

transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 8, "layerdrop": 0.0}
PARAKEET = {"num_mel_bins": 4, "subsampling_factor": 2, "subsampling_conv_channels": 2, "conv_kernel_size": 3}
W2V = {"feature_projection_input_dim": 4, "conv_depthwise_kernel_size": 3, "mask_time_prob": 0.0}
W2V |= {"left_max_position_embeddings": 4, "right_max_position_embeddings": 2, "max_source_positions": 20}
WAVLM = {"conv_dim": [4], "conv_stride": [2], "conv_kernel": [2], "num_buckets": 8, "max_bucket_distance": 6}
WAVLM |= {"num_conv_pos_embeddings": 3, "num_conv_pos_embedding_groups": 2, "mask_time_prob": 0.0}
MODELS = {  # the class, its settings, the inputs for a frame and their shape
    "parakeet": ("ParakeetEncoder", PARAKEET, 2, (4,)),
    "shaw": ("Wav2Vec2BertModel", {**W2V, "position_embeddings_type": "relative_key"}, 1, (4,)),
    "xl": ("Wav2Vec2BertModel", {**W2V, "position_embeddings_type": "relative"}, 1, (4,)),
    "rotary": ("Wav2Vec2BertModel", {**W2V, "position_embeddings_type": "rotary"}, 1, (4,)),
    "none": ("Wav2Vec2BertModel", {**W2V, "position_embeddings_type": None}, 1, (4,)),
    "wavlm": ("WavLMModel", WAVLM, 2, ()),
    "wavlm_large": ("WavLMModel", {**WAVLM, "do_stable_layer_norm": True}, 2, ()),
}
WITH_TERMS = ["parakeet", "shaw", "xl", "wavlm"]
LENGTHS = [11, 4, 7]


def build(name, **changes):
    """Parakeet's eager attention takes its softmax in float32, so the default implementation is the reference."""
    kind, settings, *_ = MODELS[name]
    cls = getattr(transformers, kind)
    config = cls.config_class(**SIZES | settings)
    no_dropout = {key: 0.0 for key in vars(config) if "dropout" in key}
    return randomised(cls(cls.config_class(**SIZES | settings | no_dropout | changes))).eval()


def pair(name, backend="auto", **changes):
    stock = build(name, **changes)
    return convert(copy.deepcopy(stock), backend), stock


def batch(name, lengths=LENGTHS):
    """The inputs, their mask and which output frames are real."""
    *_, stride, shape = MODELS[name]
    real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return sequences(len(lengths), max(lengths) * stride, *shape), real.repeat_interleave(stride, 1).long(), real


def seeded(x, mask, real):
    def run(model):
        torch.manual_seed(2)
        # In training, WavLM sets `requires_grad` on a view of its input.
        return model(x.detach() if model.training else x, attention_mask=mask)[0][real]

    return run


def attentions(model):
    return [module for module in model.modules() if type(module).__name__.endswith("Attention")]


def close(got, exact, tolerance=1e-9):
    torch.testing.assert_close(got, exact, rtol=tolerance, atol=tolerance)


@pytest.fixture
def biases(monkeypatch):
    """What each call of `attention` got as its bias. A backend may see a term only after a rewrite."""
    seen = []

    def noting(*args, bias=None, **options):
        seen.append(bias)
        return attention(*args, bias=bias, **options)

    monkeypatch.setattr(Switchable, "_attention", staticmethod(noting))
    return seen


def are_terms(biases, count):
    return len(biases) == count and all(isinstance(bias, Bias) for bias in biases)


@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_all_gradients_equal_the_stock_models(name):
    (model, stock), (x, mask, real) = pair(name), batch(name)
    for backend in CPU_BACKENDS:
        assert_alike(convert(model, backend), stock, seeded(x, mask, real), [x])
    assert_alike(model, stock, lambda each: each(x)[0], [x])


@pytest.mark.parametrize(
    ("name", "changes"),
    [("parakeet", {"dropout_positions": 0.3}), ("shaw", {"add_adapter": True}), ("wavlm", {})],
)
def test_training_with_layer_drop_and_checkpointing(name, changes, biases):
    model, stock = (each.train() for each in pair(name, num_hidden_layers=4, layerdrop=0.5, **changes))
    x, mask, real = batch(name)
    run = seeded(x, mask, real[:, ::2] if "add_adapter" in changes else real)
    if "add_adapter" in changes:  # a dropped adapter layer would change the output's length
        model.adapter.layerdrop = stock.adapter.layerdrop = 0.0
    assert_alike(model, stock, run)
    assert 1 < sum(isinstance(bias, Bias) for bias in biases) < 4
    model.gradient_checkpointing_enable()
    assert_alike(model, stock, run)


@pytest.mark.parametrize("name", MODELS)
def test_each_layer_makes_one_call_with_a_term_and_structured_padding(name, biases, calls):
    model, inputs = convert(build(name, attention_dropout=0.25), "spy"), batch(name)
    seeded(*inputs)(model)
    assert are_terms(biases, 2) if name not in ("rotary", "none") else biases == [None, None]
    assert [(call._mask.keys.end.tolist(), call._mask.dense) for call in calls] == [(LENGTHS, None)] * 2
    seeded(*inputs)(model.train())
    assert [call.dropout_p for call in calls] == [0, 0, 0.25, 0.25]


@pytest.mark.parametrize("name", WITH_TERMS)
def test_no_float_tensor_outside_attention_is_quadratic(name, monkeypatch):
    sizes, frames = [], 200

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            sizes.append(out.numel() if isinstance(out, torch.Tensor) and out.dtype != torch.bool else 0)
            return out

    monkeypatch.setattr(Switchable, "_attention", staticmethod(lambda query, *_, **__: query))
    run = seeded(*batch(name, [frames, 50]))
    for model, is_quadratic in zip(pair(name), (False, True), strict=True):
        with Sizes():
            run(model)
        assert (max(sizes) >= frames**2) == is_quadratic


@pytest.mark.parametrize("name", ["parakeet", "wavlm"])
def test_padding_that_the_host_cannot_read_still_gives_intervals(name, monkeypatch, calls):
    monkeypatch.setattr(_key_padding, "is_readable", lambda values: False)
    assert_alike(*pair(name, "spy"), seeded(*batch(name)))
    assert calls[0]._mask.keys.end.tolist() == LENGTHS


def test_parakeets_module_with_grouped_heads_its_own_scale_and_any_mask():
    model, stock = (attentions(each)[0] for each in pair("parakeet", num_key_value_heads=1))
    model.scaling = stock.scaling = 0.7
    x, positions = sequences(2, 5, 16), sequences(2, 9, 16)
    band = torch.ones(5, 5, dtype=torch.bool).tril(1)
    for mask in (band, band.long()[None, None], torch.tensor([1, 0, 1, 1, 0]).bool().expand(2, 1, 1, 5)):
        assert_alike(model, stock, lambda each, mask=mask: each(x, positions, mask)[0], [x, positions])
    with pytest.raises(ValueError, match="at least 9"):
        model(x, positions[:, :5])
    with pytest.raises(ValueError, match="attention_mask must broadcast"):
        model(x, positions, band[None, None, :4])


@pytest.mark.parametrize("name", ["shaw", "xl", "wavlm"])
@pytest.mark.parametrize("index", [0, 1])
def test_one_layer_converts_alone(name, index, biases):
    stock = build(name, attn_implementation="eager")  # whose mask is a tensor to add
    model = copy.deepcopy(stock)
    convert(model.encoder.layers[index])
    assert_alike(model, stock, seeded(*batch(name)))
    assert [isinstance(bias, Bias) for bias in biases] == [(name, index) != ("wavlm", 1)]


def test_wavlms_module_takes_holes_and_returns_the_stock_bias_outside_an_encoder():
    stock = attentions(build("wavlm"))[0]
    model, x, mask = convert(copy.deepcopy(stock)), sequences(2, 5, 16), torch.tensor([[0, 1, 0, 1, 1], [1] * 5])
    close(model(x, mask, output_attentions=True), stock(x, mask))
    with pytest.raises(ValueError, match=r"attention_mask must be \(B, T\)"):
        model(x, mask[:, :4])


@pytest.mark.parametrize("name", WITH_TERMS)
def test_output_attentions_gives_the_stock_weights(name):
    x, mask, _ = batch(name)
    models = pair(name, attn_implementation="eager")
    got, exact = (each(x, attention_mask=mask, output_attentions=True).attentions for each in models)
    assert len(got) == 2
    # In transformers 5.17, eager Parakeet gives NaN for a padded sample.
    close(*([weights[:1] if name == "parakeet" else weights for weights in each] for each in (got, exact)), 1e-6)


def test_wavlms_config_may_ask_for_weights_under_checkpointing():
    (model, stock), (x, mask, _) = pair("wavlm", output_attentions=True), batch("wavlm")
    convert(model).train().gradient_checkpointing_enable()
    assert_alike(model, stock, lambda each: torch.stack(each(x.detach(), mask).attentions))
    assert len(model.encoder._forward_pre_hooks) == 1


@pytest.mark.parametrize("name", WITH_TERMS)
def test_autocast_is_as_close_to_float32_as_the_stock_model_is(name):
    (model, stock), (x, mask, real) = (each.float() for each in pair(name)), batch(name)
    run = seeded(x.float(), mask, real)
    exact = run(stock)
    with torch.autocast("cpu", torch.bfloat16):
        got, rounded = run(model), run(stock)
    assert got.dtype == rounded.dtype and (got - exact).norm() <= 2 * (rounded - exact).norm()
    got.sum().backward()
    assert all(p.grad.isfinite().all() for layer in attention_layers(model) for p in layer.parameters())


class LowRank(nn.Module):
    """Like peft's wrappers, it shows its base layer's weight."""

    weight = property(lambda self: self.base.weight)
    bias = property(lambda self: self.base.bias)

    def __init__(self, base):
        super().__init__()
        self.base, width = base, base.weight.shape[0 if isinstance(base, nn.Linear) else 1]
        self.update = nn.Sequential(nn.Linear(width, 2), nn.Linear(2, width)).double()

    def forward(self, x):
        return (out := self.base(x)) + self.update(out)


@pytest.mark.parametrize("name", WITH_TERMS)
def test_wrapped_projections_count_as_in_the_stock_model(name):
    stock = build(name)
    for module in attentions(stock):
        for child_name, child in module.named_children():
            if isinstance(child, (nn.Linear, nn.Embedding)):
                setattr(module, child_name, LowRank(child))
    assert_alike(convert(copy.deepcopy(stock)), stock, seeded(*batch(name)))


@pytest.mark.parametrize("name", WITH_TERMS)
def test_parameters_keys_and_hooks_stay_and_copies_stay_converted(name, biases):
    model, run, fired = build(name), seeded(*batch(name)), []
    parameters, keys, exact = list(model.parameters()), list(model.state_dict()), run(model)
    with attentions(model)[1].register_forward_hook(lambda *_: fired.append(True)):
        run(convert(model, "naive"))
    assert fired == [True] and list(model.state_dict()) == keys
    assert all(now is before for now, before in zip(model.parameters(), parameters, strict=True))
    # torch cannot pickle the weight norm of WavLM's convolution.
    for module in model.modules():
        if nn.utils.parametrize.is_parametrized(module):
            nn.utils.parametrize.remove_parametrizations(module, "weight")
            module._load_state_dict_pre_hooks.clear()
    for duplicate in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        close(run(duplicate), exact)
    assert are_terms(biases, 6)


@pytest.mark.parametrize("name", ["parakeet", "shaw"])
def test_a_pickle_that_was_only_routed_runs_and_gets_terms_when_converted_again(name, biases):
    from attnlayers.interop._transformers_attention import Routed

    (model, stock), run = pair(name), seeded(*batch(name))
    for module in attentions(model):
        adopt(module, Routed)
    model = pickle.loads(pickle.dumps(model))
    assert_alike(model, stock, run)
    assert [type(bias) for bias in biases] == [torch.Tensor] * 2
    assert_alike(pickle.loads(pickle.dumps(convert(model))), stock, run)
    assert are_terms(biases[2:], 2)


@pytest.mark.parametrize("name", ["parakeet", "xl"])
def test_set_attn_implementation_leads_away_and_set_backend_back(name, biases):
    model, run = convert(build(name)), seeded(*batch(name))
    model.set_attn_implementation("sdpa")
    exact = run(model)
    assert not biases
    set_backend(model, "naive")
    close(run(model), exact)
    assert are_terms(biases, 2)


@pytest.mark.parametrize("name", WITH_TERMS)
def test_the_model_compiles_whole(name):
    (model, stock), (x, mask, real) = pair(name, num_hidden_layers=2 if name == "wavlm" else 1), batch(name)
    torch.compiler.reset()
    model.compile(fullgraph=True, backend="eager")
    assert_alike(model, stock, seeded(x, mask, real), [x])


def test_quantising_leaves_the_weights_that_wavlm_reads_in_float():
    (model, stock), (x, mask, real) = (each.float() for each in pair("wavlm")), batch("wavlm")
    with pytest.warns(UserWarning, match="WavLMAttention reads its weight"):
        got, exact = (seeded(x.float(), mask, real)(quantize_int8(each)) for each in (model, stock))
    close(got, exact, 1e-3)


def test_compare_backends(monkeypatch):
    monkeypatch.setattr("attnlayers.diagnostics._measure._TIMING_SECONDS", 0)
    x, mask, _ = batch("wavlm")
    table = compare_backends(convert(build("wavlm").float()), x.detach().float(), mask)
    assert all(0 < table[backend].error < 1e-4 for backend in CPU_BACKENDS)


@pytest.mark.parametrize("on_instance", [False, True])
@pytest.mark.parametrize(
    ("name", "method"),
    [
        *((name, "forward") for name in ("parakeet", "shaw", "wavlm")),
        ("parakeet", "_rel_shift"),
        ("wavlm", "compute_bias"),
        ("wavlm", "torch_multi_head_self_attention"),
    ],
)
def test_an_override_is_kept_with_a_warning_or_refused(name, method, on_instance):
    model = build(name)
    last = attentions(model)[-1]
    if on_instance:
        setattr(last, method, print)
    else:
        last.__class__ = type("Custom", (type(last),), {method: lambda *_: None})
    before, config, override = [type(module) for module in model.modules()], model.config, getattr(last, method)
    if name != "wavlm":
        with pytest.warns(UserWarning, match="keeps its dense position bias") as caught:
            convert(model, "naive")
        assert len(caught) == 1 and getattr(last, method) == override and last.backend == "naive"
        return
    with pytest.raises(UnsupportedError, match=f"layers.1.* its {method} is not"):
        convert(model)
    assert [type(module) for module in model.modules()] == before and model.config is config


@pytest.mark.parametrize("name", ["parakeet", "shaw", "wavlm"])
def test_a_dropout_rate_of_1_is_refused(name):
    with pytest.raises(UnsupportedError, match="must be below 1"):
        convert(build(name, attention_dropout=1.0))

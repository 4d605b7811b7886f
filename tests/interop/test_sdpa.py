"""`interop.sdpa` against torch's function, and `convert` on modules that call torch's."""

import copy
import inspect
import pickle
import threading

import pytest
import torch
import torch.nn.functional as F
from converting import CPU_BACKENDS, assert_alike, calls, randomised, sequences  # noqa: F401
from hypothesis import given, settings
from hypothesis import strategies as st
from other_libraries import load
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as under_another_name

from attnlayers import UnsupportedError, compare_backends, convert, describe, restore
from attnlayers.interop.sdpa import scaled_dot_product_attention

pytestmark = pytest.mark.filterwarnings("error:convert leaves", "error:this converted")


@settings(max_examples=80)
@given(st.data())
def test_it_means_what_torchs_function_means(device, data):
    def some_ones(shape):
        kept = [data.draw(st.sampled_from([size, size, 1])) for size in shape]
        return kept[data.draw(st.integers(0, len(kept))) :] if data.draw(st.integers(0, 3)) == 0 else kept

    lead = data.draw(st.sampled_from([(), (4,), (2, 4), (2, 4), (3, 2, 4)]))
    q_len, k_len = data.draw(st.integers(1, 7)), data.draw(st.integers(1, 7))
    gqa = bool(lead) and data.draw(st.booleans())
    leads = [(*lead[:-1], data.draw(st.sampled_from([1, 2, 4]))) if gqa else some_ones(lead) for _ in "kv"]
    shapes = (*lead, q_len, 8), (*leads[0], k_len, 8), (*leads[1], k_len, 3)
    inputs = [torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in shapes]
    kind = data.draw(st.sampled_from(["none", "causal", "bool", "float"]))
    options = {"is_causal": kind == "causal", "scale": data.draw(st.sampled_from([None, 0.7])), "enable_gqa": gqa}
    if kind in ("bool", "float"):
        shape = *some_ones(lead), data.draw(st.sampled_from([1, q_len])), k_len
        plane = torch.randn(shape, dtype=torch.float64, device=device)
        options["attn_mask"] = plane > -0.5 if kind == "bool" else plane.requires_grad_()
    sources = [*inputs, *[options.get("attn_mask")] * (kind == "float")]
    with sdpa_kernel(SDPBackend.MATH):
        exact = F.scaled_dot_product_attention(*inputs, **options)
    backend = data.draw(st.sampled_from(CPU_BACKENDS if device == "cpu" else ["auto"]))
    got, upstream = scaled_dot_product_attention(*inputs, **options, backend=backend), torch.randn_like(exact)
    torch.testing.assert_close(got, exact)
    torch.testing.assert_close(*(torch.autograd.grad(out, sources, upstream) for out in (got, exact)))


def test_it_takes_torchs_arguments_in_torchs_order():
    theirs = [argument.name for argument in torch.ops.aten.scaled_dot_product_attention.default._schema.arguments]
    assert list(inspect.signature(scaled_dot_product_attention).parameters) == [*theirs, "backend"]


@pytest.mark.parametrize("corner", ["causal_upper_left", "causal_lower_right"])
def test_torchs_causal_bias_stays_a_band(corner, calls):
    from torch.nn.attention import bias

    query, key = sequences(1, 2, 3, 4), sequences(1, 2, 7, 4)
    visible = torch.ones(3, 7, dtype=torch.bool).tril(0 if corner == "causal_upper_left" else 4)
    got = scaled_dot_product_attention(query, key, key, getattr(bias, corner)(3, 7), backend="spy")
    torch.testing.assert_close(got, F.scaled_dot_product_attention(query, key, key, visible))
    assert calls[0]._mask.is_band()


def test_dropout_of_one_gives_zeros():
    x = torch.randn(2, 3, 4)
    assert not scaled_dot_product_attention(x, x, x, dropout_p=1.0).any()


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(1, 4, 3, 8), (1, 2, 3, 8)], {}, "be equal or 1, unless enable_gqa"),
        ([(1, 4, 3, 8), (1, 3, 3, 8)], {"enable_gqa": True}, "divide the query's"),
        ([(8,), (3, 8)], {}, "query must be a tensor with at least 2 dims"),
        ([(3, 8), (3, 8)], {"attn_mask": torch.ones(3, 3, dtype=torch.int64)}, "bool or a float tensor"),
        ([(3, 8), (3, 8)], {"attn_mask": torch.ones(2, 3, 3)}, "at most the inputs' 2 dims"),
    ],
)
def test_bad_arguments_are_named(shapes, options, message):
    query, key = map(torch.randn, shapes)
    with pytest.raises((TypeError, ValueError), match=message):
        scaled_dot_product_attention(query, key, key, **options)


def through_a_function(x):
    return under_another_name(x, x, x, is_causal=True)


class Direct(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return F.scaled_dot_product_attention(self.linear(x), key=x, value=x, scale=0.3)


class InAHelper(Direct):
    def forward(self, x):
        return through_a_function(self.linear(x))


class InAStaticMethod(nn.Module):
    @staticmethod
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x)

    def forward(self, x):
        return InAStaticMethod.attend(x)


class InAnAttribute(nn.Module):
    def __init__(self):
        super().__init__()
        self.attend = F.scaled_dot_product_attention

    def forward(self, x):
        return self.attend(x, x, x)


class Inherited(Direct):
    def forward(self, x):
        return super().forward(x).tanh()


@pytest.mark.parametrize("cls", [Direct, InAHelper, InAStaticMethod, InAnAttribute, Inherited])
def test_a_module_that_calls_sdpa_reaches_the_backend_and_so_do_its_copies(cls, calls):
    original, x = randomised(cls()), sequences(2, 3, 5, 4)
    converted = convert(copy.deepcopy(original), "spy")
    for count, module in enumerate([converted, copy.deepcopy(converted), pickle.loads(pickle.dumps(converted))], 1):
        assert_alike(module, original, lambda module: module(x), [x])
        assert len(calls) == count
    assert type(restore(converted)) is cls
    converted(x)
    assert len(calls) == 3


def test_compare_backends_takes_it():
    comparison = compare_backends(convert(Direct()), torch.randn(2, 3, 5, 4))
    assert {"naive", "sdpa", "block_sparse"} <= {row.backend for row in comparison.rows}


def test_no_other_module_or_thread_is_affected_even_after_an_error(calls):
    x, model = torch.randn(1, 2, 3, 4), nn.Sequential(Direct(), Direct())
    convert(model, "spy", skip="1")
    beside = threading.Thread(target=model[1], args=(x,))
    hook = model[0].linear.register_forward_hook(lambda *_: beside.start() or beside.join())
    model(x)
    hook.remove()
    assert len(calls) == 1
    with pytest.raises(RuntimeError):
        model(torch.randn(1, 2, 3, 5))
    through_a_function(x)
    assert len(calls) == 1


@pytest.mark.parametrize("cls", [Direct, InAHelper, InAStaticMethod])
def test_it_compiles_as_one_graph_that_holds_our_operator(cls):
    torch.compiler.reset()
    graphs, original, x = [], randomised(cls()), sequences(2, 3, 5, 4)

    def keep(graph, _):
        graphs.append(graph.code)
        return graph

    compiled = torch.compile(convert(copy.deepcopy(original), "block_sparse"), backend=keep, fullgraph=True)
    assert_alike(compiled, original, lambda module: module(x), [x])
    assert len(graphs) == 1 and "ops.attnlayers" in graphs[0] and "scaled_dot_product" not in graphs[0]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda module: setattr(module, "backend", "xformers"), "it has its own attribute 'backend'"),
        (lambda module: setattr(module, "forward", module.forward), "its forward was replaced on the instance"),
        (lambda module: setattr(module, "linear", Direct()), "so does the Direct inside it"),
    ],
)
def test_what_cannot_be_routed_is_left_with_a_warning(change, reason):
    model = nn.Sequential(Direct(), Direct())
    change(model[1])
    with pytest.warns(UserWarning, match=rf"1 \(Direct\): .*{reason}"):
        convert(model, "naive")
    assert model[0].backend == "naive" and type(model[1]) is Direct
    assert "1 (Direct): left as it is: " in describe(model)


def test_nested_tensors_stay_with_torch_under_auto_alone():
    x = torch.nested.nested_tensor([torch.randn(2, 3, 4), torch.randn(2, 5, 4)])
    exact, converted = InAStaticMethod()(x), convert(InAStaticMethod())
    with pytest.warns(UserWarning, match="with plain tensors"):
        torch.testing.assert_close(converted(x).unbind(), exact.unbind())
    with pytest.raises(TypeError, match="plain strided"):
        convert(converted, "naive")(x)


def whisper():
    model = load("whisper.model").TextDecoder(n_vocab=20, n_ctx=8, n_state=16, n_head=2, n_layer=1)
    tokens, audio = torch.randint(20, (2, 6)), torch.randn(2, 9, 16)
    return model, lambda module: module(tokens, audio), 2


def timm():
    x = torch.randn(2, 7, 16)
    return load("timm.layers.attention").Attention(16, 2, qkv_bias=True), lambda module: module(x), 1


def diffusers():
    model = load("diffusers.models.attention_processor").Attention(16, cross_attention_dim=12, heads=2, dim_head=8)
    x, text, mask = torch.randn(2, 7, 16), torch.randn(2, 5, 12), torch.randn(2, 1, 5)
    return model, lambda module: module(x, text, mask), 1


def flux():
    model = load("diffusers.models.transformers.transformer_flux").FluxAttention(16, heads=2, dim_head=8, pre_only=True)
    x = torch.randn(2, 7, 16)
    return model, lambda module: module(x), 1


def torchaudio(name="wav2vec2_model", **more):
    model = getattr(load("torchaudio.models.wav2vec2.model"), name)(
        **{"extractor_mode": "layer_norm", "extractor_conv_layer_config": [(8, 4, 4)], "extractor_conv_bias": True},
        **{f"encoder_{name}": 0.0 for name in ("projection_dropout", "attention_dropout", "dropout", "layer_drop")},
        **{"encoder_embed_dim": 16, "encoder_pos_conv_kernel": 4, "encoder_pos_conv_groups": 2, "aux_num_out": None},
        **{"encoder_num_layers": 2, "encoder_num_heads": 2, "encoder_ff_interm_features": 24},
        **{"encoder_ff_interm_dropout": 0.0, "encoder_layer_norm_first": True, **more},
    )
    audio, lengths = torch.randn(2, 40), None if more else torch.tensor([40, 24])
    return model, lambda module: module(audio, lengths)[0], 2


def wavlm():
    return torchaudio("wavlm_model", encoder_num_buckets=8, encoder_max_distance=6)


def speechbrains_rotary():
    x, is_padding = torch.randn(2, 7, 16), torch.arange(7) >= torch.tensor([[7], [4]])
    return load("speechbrain.nnet.attention").RoPEMHA(16, 2), lambda module: module(x, x, x, is_padding)[0], 1


@pytest.mark.parametrize("build", [whisper, timm, diffusers, flux, torchaudio, wavlm, speechbrains_rotary])
def test_a_librarys_own_module(build, calls):
    converted, run, count = build()
    original = randomised(build()[0]).float()
    converted.load_state_dict(original.state_dict())
    assert_alike(convert(converted, "spy"), original, run, tolerance=2e-4)
    assert len(calls) == count


def test_whispers_own_way_for_word_timestamps_warns():
    model, run, _ = whisper()
    convert(randomised(model).float())
    with load("whisper.model").disable_sdpa(), pytest.warns(UserWarning, match="made no call to torch's scaled_dot"):
        run(model)


def test_torchaudios_emformer_is_named_as_left():
    with pytest.raises(UnsupportedError, match=r"attention \(_EmformerAttention\): it computes attention itself"):
        convert(load("torchaudio.models.emformer").Emformer(16, 2, 24, 1, 4))

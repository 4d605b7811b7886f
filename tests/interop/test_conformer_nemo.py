"""Our relative-position layer, and converted Conformers, against NeMo's own modules."""

import copy
import pickle

import pytest
import torch
from layer_checks import route  # noqa: F401
from nemo_modules import load_nemo
from reference import error

from attnlayers import (
    Chunked,
    Padding,
    RelPositionMultiHeadAttention,
    UnsupportedError,
    Window,
    available_backends,
    compare_backends,
    convert,
)

OUR_NAMES = {f"linear_{name}": f"{name}_proj" for name in ("q", "k", "v", "out", "pos")}
CAUSAL = {"causal_downsampling": True, "conv_context_size": "causal"}
ENCODERS = {
    "rel_pos": {},
    "shared_biases": {"untie_biases": False, "use_bias": False},
    "sdpa_window": {"use_pytorch_sdpa": True, "att_context_size": [3, 1]},
    "chunks": {"att_context_size": [4, 1], "att_context_style": "chunked_limited", **CAUSAL},
    "abs_pos": {"self_attention_model": "abs_pos"},
    "abs_pos_chunks": {"self_attention_model": "abs_pos", "att_context_size": [4, 0], **CAUSAL},
    "longformer": {"self_attention_model": "rel_pos_local_attn", "att_context_size": [3, 3]},
}
LENGTHS = torch.tensor([60, 31, 3])


def nemo_encoder(**options):
    sizes = {"feat_in": 8, "n_layers": 2, "d_model": 16, "n_heads": 2, "subsampling_conv_channels": 2}
    encoder = load_nemo().ConformerEncoder(**sizes, conv_kernel_size=3, pos_emb_max_len=100, xscaling=False, **options)
    for name, parameter in encoder.named_parameters():
        if "pos_bias" in name:
            torch.nn.init.normal_(parameter)
    return encoder.eval()


def output_and_gradients(out, inputs):
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    return [out, *torch.autograd.grad(out, inputs, upstream)]


def worst_error(got, expected):
    return max(error(*pair) for pair in zip(got, expected, strict=True))


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize(
    ("name", "mask"), [("rel_pos", Window(None, None)), ("sdpa_window", Window(3, 1)), ("chunks", Chunked(2, 2))]
)
def test_our_layer_equals_nemos(name, mask):
    encoder, ours = nemo_encoder(**ENCODERS[name]), RelPositionMultiHeadAttention(16, 2)
    theirs, x, lengths = encoder.layers[0].self_attn, torch.randn(3, 13, 16, requires_grad=True), [13, 6, 1]
    renamed = {".".join(OUR_NAMES.get(word, word) for word in n.split(".")): p for n, p in theirs.named_parameters()}
    ours.load_state_dict(renamed)
    _, blocked = encoder._create_masks(encoder.att_context_size, torch.tensor(lengths), 13, None, x.device)
    expected = output_and_gradients(theirs(x, x, x, blocked, encoder.pos_enc(x)[1]), [x, *renamed.values()])
    for ours.backend in available_backends("cpu"):
        out = ours(x, mask=mask & Padding(lengths, lengths))
        assert worst_error(output_and_gradients(out, [x, *map(ours.get_parameter, renamed)]), expected) < 1e-5


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("name", ENCODERS)
def test_a_converted_encoder_keeps_its_parameters_outputs_and_gradients(name):
    encoder, audio = nemo_encoder(**ENCODERS[name]).double(), torch.randn(3, 8, 60, dtype=torch.float64)
    parameters, keys = list(encoder.parameters()), list(encoder.state_dict())
    expected = output_and_gradients(encoder(audio_signal=audio, length=LENGTHS)[0], parameters)
    for backend in available_backends("cpu"):
        convert(encoder, backend)
        assert [layer.self_attn.backend for layer in encoder.layers] == [backend] * 2
        got = output_and_gradients(encoder(audio_signal=audio, length=LENGTHS)[0], parameters)
        assert worst_error(got, expected) < 1e-10
    assert list(encoder.state_dict()) == keys
    assert list(map(id, encoder.parameters())) == list(map(id, parameters))
    with pytest.raises(UnsupportedError, match="cutlass"):
        convert(encoder, "cutlass")(audio_signal=audio, length=LENGTHS)


@torch.no_grad()
def test_nemos_streaming_cache():
    original = nemo_encoder(**ENCODERS["chunks"])
    converted, chunks = convert(copy.deepcopy(original)), torch.randn(4, 2, 8, 17)

    def stream(encoder):
        encoder.setup_streaming_params()
        state, results = encoder.get_initial_cache_state(2), []
        for chunk in chunks:
            out, _, *state = encoder(chunk, torch.tensor([17, 12]), *state)
            results += [out, *state]
        return results

    torch.testing.assert_close(stream(converted), stream(original))


def test_the_cache_of_plain_attention():
    """On its own, since NeMo's encoder cannot stream with absolute positions."""
    module, x, cache = load_nemo().mha.MultiHeadAttention(2, 16, 0.0), torch.randn(2, 3, 16), torch.randn(2, 4, 16)
    module.cache_drop_size, blocked = 1, torch.rand(2, 3, 7) < 0.3
    expected = module(x, x, x, blocked, cache=cache)
    torch.testing.assert_close(convert(module)(x, x, x, blocked, cache=cache), expected)


@pytest.mark.usefixtures("route")
def test_masks_with_holes_broadcast_masks_and_a_table_for_each_sample():
    original = nemo_encoder().layers[0].self_attn
    converted = convert(copy.deepcopy(original))
    query, key, pos_emb = torch.randn(2, 6, 16), torch.randn(2, 9, 16), torch.randn(2, 17, 16, requires_grad=True)
    for shape in [(2, 6, 9), (1, 6, 9), (2, 1, 9), None]:
        blocked = shape and torch.rand(shape) < 0.6
        got, expected = (
            output_and_gradients(module(query, key, key, blocked, pos_emb), pos_emb) for module in (converted, original)
        )
        assert worst_error(got, expected) < 1e-5
    blocked = ~Window(2, 1).to_dense(6, 9)[0]
    torch.testing.assert_close(
        converted(query, key, key, Window(2, 1), pos_emb), original(query, key, key, blocked, pos_emb)
    )


def test_local_attention_with_holes_in_its_padding():
    original = nemo_encoder(**ENCODERS["longformer"]).layers[0].self_attn
    x, pos_emb, is_padding = torch.randn(2, 14, 16), torch.randn(1, 7, 16), torch.rand(2, 14) < 0.4
    expected = original(x, x, x, is_padding, pos_emb)
    torch.testing.assert_close(convert(original)(x, x, x, is_padding, pos_emb), expected)


@pytest.mark.parametrize("name", ["rel_pos", "sdpa_window", "abs_pos", "longformer"])
def test_dropout_follows_the_training_mode(name):
    module = convert(nemo_encoder(**ENCODERS[name], dropout_att=0.5)).layers[0].self_attn
    x, pos_emb = torch.randn(1, 4, 16), torch.randn(1, 7, 16)
    mask = torch.zeros(1, 4, dtype=torch.bool) if name == "longformer" else None
    assert torch.equal(module(x, x, x, mask, pos_emb), module(x, x, x, mask, pos_emb))
    module.train()
    assert not torch.equal(module(x, x, x, mask, pos_emb), module(x, x, x, mask, pos_emb))


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("separate", [False, True], ids=["shared", "separate"])
@pytest.mark.parametrize(("count", "spacing"), [(1, 1), (3, 1), (3, 4), (40, 1)])
def test_global_tokens_keep_their_outputs_and_gradients(count, spacing, separate):
    options = {"global_tokens": count, "global_tokens_spacing": spacing, "global_attn_separate": separate}
    encoder = nemo_encoder(**ENCODERS["longformer"] | options).double()
    audio, parameters = torch.randn(3, 8, 60, dtype=torch.float64), list(encoder.parameters())

    def results():
        return output_and_gradients(encoder(audio_signal=audio, length=LENGTHS)[0], parameters)

    expected = results()
    for backend in ("auto", "naive", "block_sparse"):
        convert(encoder, backend)
        assert worst_error(results(), expected) < 1e-10
    convert(encoder, "sdpa")
    with pytest.raises(UnsupportedError, match="return_lse"):
        results()


def test_an_uneven_window_is_refused_by_name():
    encoder = nemo_encoder(**ENCODERS["longformer"] | {"att_context_size": [4, 2]})
    with pytest.raises(UnsupportedError, match=r"layers.0.self_attn and 1 more \(.*Longformer\): .*uneven window"):
        convert(encoder)
    assert type(encoder.layers[0].self_attn) is load_nemo().mha.RelPositionMultiHeadAttentionLongformer


def test_a_subclass_with_scores_of_its_own_is_refused():
    class Unshifted(load_nemo().mha.RelPositionMultiHeadAttention):
        def rel_shift(self, x):
            return x

    with pytest.raises(UnsupportedError, match="its rel_shift is not"):
        convert(Unshifted(2, 16, 0.0, None, None))


def test_bad_calls_are_named():
    relative, local = (convert(nemo_encoder(**ENCODERS[n])).layers[0].self_attn for n in ("rel_pos", "longformer"))
    x, pos_emb, no_padding = torch.randn(2, 4, 16), torch.randn(1, 7, 16), torch.zeros(2, 4, dtype=torch.bool)
    with pytest.raises(ValueError, match=r"pos_emb must be \(1 or 2, at least 7"):
        relative(x, x, x, None, pos_emb[:, :4])
    with pytest.raises(TypeError, match="True where blocked"):
        relative(x, x, x, torch.zeros(2, 4, 4), pos_emb)
    with pytest.raises(ValueError, match="mask must broadcast"):
        relative(x, x, x, no_padding, pos_emb)
    with pytest.raises(UnsupportedError, match="no cache"):
        local(x, x, x, no_padding, pos_emb, cache=x)
    local.att_context_size = [4, 2]
    with pytest.raises(UnsupportedError, match="uneven window"):
        local(x, x, x, no_padding, pos_emb)


@pytest.mark.parametrize(("name", "tokens"), [("rel_pos", 0), ("abs_pos", 0), ("longformer", 0), ("longformer", 2)])
@torch.no_grad()
def test_a_converted_module_pickles_compiles_and_compares(name, tokens):
    torch.compiler.reset()
    module, x = convert(nemo_encoder(**ENCODERS[name], global_tokens=tokens)).layers[0].self_attn, torch.randn(2, 4, 16)
    inputs = x, x, x, torch.rand((2, 4) if name == "longformer" else (2, 4, 4)) < 0.3, torch.randn(1, 7, 16)
    torch.testing.assert_close(pickle.loads(pickle.dumps(module))(*inputs), module(*inputs))
    torch.testing.assert_close(torch.compile(module, fullgraph=True, backend="eager")(*inputs), module(*inputs))
    errors = [row.error for row in compare_backends(module, *inputs).rows if row.error is not None]
    assert len(errors) >= 3 and max(errors) < 1e-5


@pytest.mark.parametrize("cached", [0, 5])
@pytest.mark.parametrize("name", ["rel_pos", "shared_biases"])
def test_under_autocast_the_projections_are_one_product_unless_one_is_hooked(name, cached):
    encoder, x = nemo_encoder(**ENCODERS[name]), torch.randn(2, 7, 16, requires_grad=True)
    stock, positions = encoder.layers[0].self_attn, encoder.pos_enc(x, cached)[1]
    ours, cache = convert(copy.deepcopy(stock)), torch.randn(2, cached, 16) if cached else None

    def run(layer, autocast):
        layer.cache_drop_size = 0
        with torch.autocast("cpu", enabled=autocast), torch.autograd.profiler.profile() as profile:
            out = layer(x, x, x, None, positions, cache)
        products = sum(event.name == "aten::linear" and event.cpu_parent is None for event in profile.function_events)
        return output_and_gradients((out[0] if cached else out).float(), [x, layer.linear_v.weight]), products

    (got, products), (exact, _) = run(ours, True), run(stock, False)
    assert products == 3 and worst_error(got, exact) < 3e-2
    for layer in (ours, stock):
        layer.linear_v.register_forward_hook(lambda *call: 3 * call[2])
    (got, products), (exact, _) = run(ours, True), run(stock, False)
    assert products == 5 and worst_error(got, exact) < 3e-2

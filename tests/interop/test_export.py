"""Traced and ONNX programs hold standard operators, and run at other sizes than the recorded ones."""

import copy
import io

import pytest
import torch
from converting import randomised
from nemo_modules import load_nemo
from torch import nn

from attnlayers import (
    ALiBi,
    Causal,
    Chunked,
    ConformerEncoder,
    DistanceBias,
    Global,
    Packed,
    Padding,
    RelativeKeys,
    RotaryEmbedding,
    TransformerDecoder,
    UnsupportedError,
    Window,
    attention,
    convert,
    optimize,
    restore,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
]
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
TRACING = [pytest.param(way, marks=needs_torchscript) for way in ("trace", "onnx by tracing")]
WAYS = [*TRACING, "onnx by dynamo"]
RECORDED, OTHERS = (2, 12), [(1, 5), (3, 41)]  # batch and length


class Calling(nn.Module):
    def __init__(self, function, module=None):
        super().__init__()
        self.function, self.module = function, module

    def forward(self, x, lengths):
        return self.function(self.module, x, lengths)


def recorded(way, model, inputs, length_dim):
    """The program as a function of tensors."""
    if way == "trace":
        traced = torch.jit.trace(model, inputs, check_trace=False)
        assert not any(word in str(traced.inlined_graph) for word in ("attnlayers::", "PythonOp"))
        return traced
    pytest.importorskip("onnx")
    runtime, names = pytest.importorskip("onnxruntime"), ["x", "lengths"]
    if way == "onnx by tracing":
        stored, axes = io.BytesIO(), {"x": {0: "batch", length_dim: "length"}, "lengths": {0: "batch"}}
        torch.onnx.export(model, inputs, stored, dynamo=False, input_names=names, dynamic_axes=axes)
        program = stored.getvalue()
    else:
        pytest.importorskip("onnxscript")
        free = torch.export.Dim.DYNAMIC
        shapes = {0: free, length_dim: free}, {0: free}
        made = torch.onnx.export(model, inputs, dynamo=True, input_names=names, dynamic_shapes=shapes, verbose=False)
        program = made.model_proto.SerializeToString()
    session = runtime.InferenceSession(program, providers=["CPUExecutionProvider"])

    def run(*tensors):
        given = dict(zip(names, tensors, strict=True))
        return torch.from_numpy(session.run(None, {i.name: given[i.name].numpy() for i in session.get_inputs()})[0])

    return run


def assert_serves_other_sizes(way, model, make, length_dim=1, reference=None, others=OTHERS):
    def inputs(batch, length):
        return make(batch, length), torch.tensor([length, length - 3, 4][:batch])

    with torch.no_grad():
        program = recorded(way, model.eval(), inputs(*RECORDED), length_dim)
        for size in others:
            given = inputs(*size)
            torch.testing.assert_close(program(*given), (reference or model).eval()(*given), rtol=2e-4, atol=2e-5)


def features(batch, length):
    return torch.randn(batch, length, 16)


TABLE, KEYS, SINKS = torch.randn(4, 9), torch.randn(4, 15, 4), torch.randn(4)
CALLS = {
    "causal": lambda q, n: {"mask": Causal()},
    "top-left causal": lambda q, n: {"mask": Causal(0)},
    "a window wider than the trace": lambda q, n: {"mask": Window(20, 15) & Padding(n, n)},
    "chunks and left padding": lambda q, n: {"mask": Chunked(4, 1) & Padding(n, side="left")},
    "a union": lambda q, n: {"mask": (Window(2, 2) | Global(2, 1)) & Padding(n)},
    "an offset from a size": lambda q, n: {"mask": Window(None, 0, q.shape[2] // 2)},
    "ALiBi": lambda q, n: {"mask": Causal(), "bias": ALiBi(q.shape[1])},
    "DistanceBias": lambda q, n: {"mask": Padding(n), "bias": DistanceBias(TABLE, gate=q[..., 0])},
    "RelativeKeys": lambda q, n: {"bias": RelativeKeys(q, KEYS, center=q.shape[2] - 1)},
    "softcap and sinks": lambda q, n: {"mask": Causal() & Padding(n), "softcap": 2.0, "sinks": SINKS},
}


def with_heads(options):
    def call(_, x, lengths):
        heads = x.reshape(x.shape[0], x.shape[1], 4, 4).transpose(1, 2)
        key = torch.cat([heads, heads.flip(3)], 2)[:, :2, :-2]
        return attention(heads, key, key.sin(), **options(heads, lengths))

    return Calling(call)


@pytest.mark.parametrize("way", TRACING)
@pytest.mark.parametrize("name", CALLS)
def test_masks_and_position_terms(way, name):
    assert_serves_other_sizes(way, with_heads(CALLS[name]), features)


@pytest.mark.parametrize("name", ["a window wider than the trace", "ALiBi", "DistanceBias", "softcap and sinks"])
def test_masks_and_position_terms_by_dynamo(name):
    assert_serves_other_sizes("onnx by dynamo", with_heads(CALLS[name]), features)


@needs_torchscript
def test_packed_sequences_follow_their_boundaries():
    def call(x, boundaries):
        return attention(x, x, x, mask=Packed(boundaries, restart=True) & Chunked(3), bias=ALiBi(2))

    traced = torch.jit.trace(call, (torch.randn(1, 2, 9, 4), torch.tensor([0, 4, 9])))
    given = torch.randn(1, 2, 20, 4), torch.tensor([0, 2, 11, 19])
    torch.testing.assert_close(traced(*given), call(*given))


@needs_torchscript
@pytest.mark.parametrize("backend", ["block_sparse", "cutlass"])
def test_a_backend_of_kernels_is_recorded_as_standard_operators(backend):
    model = with_heads(lambda q, n: {"mask": Causal(), "bias": ALiBi(4), "backend": backend})
    assert_serves_other_sizes("trace", model, features, reference=with_heads(CALLS["ALiBi"]))


@pytest.mark.parametrize("way", WAYS)
def test_our_conformer(way):
    encoder = randomised(ConformerEncoder(1, 16, 2, 24, kernel_size=5, backend="block_sparse")).float()
    model = Calling(lambda module, x, n: module(x, mask=Padding(n, n) & Window(20, 3)), encoder)
    assert_serves_other_sizes(way, model, features)


@pytest.mark.parametrize("way", TRACING)
def test_an_optimised_decoder_with_rotary(way):
    decoder = TransformerDecoder(1, 16, 4, 24, num_kv_heads=2, rotary=RotaryEmbedding(4), cross_attention=False)
    model = Calling(lambda module, x, n: module(x, mask=Causal() & Padding(n)), randomised(decoder).float())
    reference = Calling(model.function, copy.deepcopy(decoder))
    assert_serves_other_sizes(way, optimize(model), features, reference=reference)


@pytest.mark.parametrize("way", WAYS)
def test_nemos_conformer(way):
    def build():
        torch.manual_seed(0)
        encoder = load_nemo().ConformerEncoder(feat_in=8, n_layers=1, d_model=16, n_heads=2, conv_kernel_size=5)
        return Calling(lambda module, x, n: module(x, 4 * n)[0], randomised(encoder).float())

    def make(batch, length):
        return torch.randn(batch, 8, 4 * length)

    assert_serves_other_sizes(way, convert(build(), "block_sparse"), make, 2, build())


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["Llama", "Mistral"])
def test_a_language_model_with_grouped_heads(way, name):
    transformers = pytest.importorskip("transformers")

    def logits(module, tokens, lengths):
        is_real = torch.arange(tokens.shape[1]) < lengths[:, None]
        return module(tokens, attention_mask=is_real.long(), use_cache=False).logits * is_real[..., None]

    def build():
        torch.manual_seed(0)
        sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
        heads = {
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "sliding_window": 20 if name == "Mistral" else None,
        }
        config = getattr(transformers, f"{name}Config")(**sizes, **heads)
        return Calling(logits, randomised(getattr(transformers, f"{name}ForCausalLM")(config)).float())

    assert_serves_other_sizes(way, convert(build()), lambda *size: torch.randint(50, size), reference=build())


@pytest.mark.parametrize("way", TRACING)
def test_torchs_encoder(way):
    def encoded(module, x, lengths):
        is_padding = torch.arange(x.shape[1]) >= lengths[:, None]
        return module(x, src_key_padding_mask=is_padding)

    layer = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True)
    assert_serves_other_sizes(way, convert(Calling(encoded, nn.TransformerEncoder(layer, 1))), features)


@needs_torchscript
def test_scripting_points_to_restore():
    model = convert(nn.TransformerEncoderLayer(16, 2, 24).eval())
    with pytest.raises(UnsupportedError, match=r"cannot compile this MultiheadAttention.*restore\(model\)"):
        torch.jit.script(model)
    exact = model(x := features(5, 2))
    torch.testing.assert_close(torch.jit.script(restore(model))(x), exact)

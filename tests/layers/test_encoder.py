import copy
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from layer_checks import (
    affine,
    assert_same_with_gradients,
    attention_formula,
    common_backends,
    every_backend,
    half_dtypes,
    masks,
    with_distinct_norms,
)
from reference import error
from torch import nn

from attnlayers import Causal, Packed, Padding, TransformerEncoder, TransformerEncoderLayer

ACTIVATIONS = {
    "relu": lambda x: x.clamp(min=0),
    "gelu": lambda x: x * (1 + torch.erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x / (1 + torch.exp(-x)),
    torch.sin: torch.sin,
}


def encoder_formula(encoder, x, visible=True, bias=None, *, activation="relu", norm_first=False, layer_norm_eps=1e-5):
    def normalised(norm, x):
        centred = x - x.mean(2, keepdim=True)
        scaled = centred / (centred.square().mean(2, keepdim=True) + layer_norm_eps).sqrt() * norm.weight.double()
        return scaled if norm.bias is None else scaled + norm.bias.double()

    def attend(block, x):
        return attention_formula(block.self_attn, x, x, x, visible, bias)[0]

    def feed_forward(block, x):
        return affine(block.ffn.down_proj, ACTIVATIONS[activation](affine(block.ffn.up_proj, x)))

    x = x.double()
    for block in encoder.layers:
        for branch, norm in [(attend, block.self_attn_norm), (feed_forward, block.ffn_norm)]:
            x = x + branch(block, normalised(norm, x)) if norm_first else normalised(norm, x + branch(block, x))
    return normalised(encoder.final_norm, x) if norm_first else x


@common_backends
@given(data=st.data())
def test_matches_the_formula(device, backend, data):
    torch.manual_seed(0)
    options = {
        "activation": data.draw(st.sampled_from(list(ACTIVATIONS))),
        "norm_first": data.draw(st.booleans()),
        "layer_norm_eps": data.draw(st.sampled_from([1e-5, 0.1])),
    }
    shape = {"num_kv_heads": data.draw(st.sampled_from([1, 2, 4])), "head_dim": data.draw(st.sampled_from([None, 6]))}
    num_layers, batch, length = data.draw(st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 12)))
    encoder = TransformerEncoder(
        num_layers, 16, 4, 24, **options, **shape, bias=data.draw(st.booleans()), backend=backend, device=device
    )
    with_distinct_norms(encoder)
    x = torch.randn(batch, length, 16, device=device, requires_grad=True)
    mask, visible = data.draw(masks(batch, length, length, device))
    bias = torch.randn(length, length, device=device) if data.draw(st.booleans()) else None
    exact = encoder_formula(encoder, x, visible, bias, **options)
    leaves = [x, *encoder.parameters()]
    assert_same_with_gradients(encoder(x, mask=mask, attn_bias=bias), exact, leaves, leaves)


@common_backends
@pytest.mark.parametrize(("norm_first", "activation"), [(False, "relu"), (True, "gelu")])
def test_matches_torch_nn(device, backend, norm_first, activation):
    options = {"dropout": 0.0, "activation": activation, "norm_first": norm_first, "device": device}
    theirs = with_distinct_norms(nn.TransformerEncoderLayer(16, 4, 24, batch_first=True, **options)).double()
    ours = TransformerEncoderLayer(16, 4, 24, backend=backend, **options)
    names = {"linear1": "ffn.up_proj", "linear2": "ffn.down_proj", "norm1": "self_attn_norm", "norm2": "ffn_norm"}
    state = {}
    for name, tensor in theirs.state_dict().items():
        child, kind = name.split(".", 1)
        if kind.startswith("in_proj_"):
            kind = kind.removeprefix("in_proj_")
            state |= {f"self_attn.{x}_proj.{kind}": part for x, part in zip("qkv", tensor.chunk(3), strict=True)}
        else:
            state[f"{names.get(child, child)}.{kind}"] = tensor
    ours.load_state_dict(state)
    x = torch.randn(2, 7, 16, device=device, requires_grad=True)
    exact = theirs(x.double(), torch.ones(7, 7, dtype=torch.bool, device=device).triu(1))
    assert_same_with_gradients(ours(x, mask=Causal()), exact, [x, ours.ffn.up_proj.weight], [x, theirs.linear1.weight])


@half_dtypes
@pytest.mark.parametrize("autocast", [False, True])
def test_16_bit_padded_batch_on_every_backend(device, dtype, autocast):
    stored = torch.float32 if autocast else dtype
    encoder = TransformerEncoder(2, 128, 2, 96, device=device, dtype=stored).eval()
    x, lengths = torch.randn(3, 150, 128, device=device, dtype=stored), torch.tensor([150, 1, 70], device=device)
    real = torch.arange(150, device=device) < lengths[:, None]
    exact = encoder_formula(encoder, x, real[:, None, None])[real]
    x[~real] = torch.nan
    errors, eps = {}, torch.finfo(dtype).eps
    for encoder.backend in every_backend(device):
        with torch.no_grad(), torch.autocast(device, dtype, enabled=autocast):
            errors[encoder.backend] = error(encoder(x, mask=Padding(lengths, lengths))[real], exact)
    assert errors["naive"] < 8 * eps
    assert all(value <= 2 * errors["naive"] + 2 * eps for value in errors.values()), errors


@common_backends
def test_training_under_autocast(device, backend):
    encoder = TransformerEncoder(1, 16, 2, 24, activation="gelu", backend=backend, device=device)
    x, upstream = torch.randn(2, 2, 9, 16, device=device)
    weight = encoder.layers[0].self_attn.v_proj.weight
    with torch.autocast(device, torch.bfloat16):
        out = encoder(x)
    (gradient,) = torch.autograd.grad((out * upstream).sum(), weight)
    (exact,) = torch.autograd.grad((encoder_formula(encoder, x, activation="gelu") * upstream).sum(), weight)
    assert gradient.dtype == torch.float32 and error(gradient, exact) < 0.05


@common_backends
def test_packed_sequences_equal_separate_calls(device, backend):
    encoder, x = TransformerEncoder(2, 16, 2, 24, backend=backend, device=device), torch.randn(1, 9, 16, device=device)
    separate = torch.cat([encoder(part) for part in x.split([2, 7], 1)], 1)
    assert error(encoder(x, mask=Packed([0, 2, 9])), separate) < 1e-5


@common_backends
@pytest.mark.parametrize("causal", [True, False], ids=["causal", "constant bias"])
def test_eval_and_no_grad_change_nothing(device, backend, causal):
    encoder, x = TransformerEncoder(2, 16, 2, 24, backend=backend, device=device), torch.randn(2, 6, 16, device=device)
    options = {"mask": Causal()} if causal else {"attn_bias": torch.full((6, 6), 0.5, device=device)}
    exact = encoder_formula(encoder, x, torch.ones(6, 6, device=device).tril() if causal else True)
    assert error(encoder(x, **options), exact) < 1e-5
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert error(encoder.eval()(x, **options), exact) < 1e-5


def test_layers_are_initialised_independently():
    first, second = TransformerEncoder(2, 16, 2, 24, activation=nn.PReLU(), dtype=torch.float64).layers
    for (name, one), other in zip(first.named_parameters(), second.parameters(), strict=True):
        assert one is not other and one.dtype == torch.float64
        assert "proj" not in name or not torch.equal(one, other)


def test_state_dict_keys_and_shapes():
    block = {
        "self_attn.q_proj": (12, 8),
        "self_attn.k_proj": (6, 8),
        "self_attn.v_proj": (6, 8),
        "self_attn.out_proj": (8, 12),
        "self_attn_norm": (8,),
        "ffn.up_proj": (20, 8),
        "ffn.down_proj": (8, 20),
        "ffn_norm": (8,),
    }
    modules = {f"layers.{i}.{name}": shape for i in range(2) for name, shape in block.items()} | {"final_norm": (8,)}
    weights = {f"{name}.weight": shape for name, shape in modules.items()}
    biases = {f"{name}.bias": shape[:1] for name, shape in modules.items()}
    for bias, expected in [(True, weights | biases), (False, weights)]:
        encoder = TransformerEncoder(2, 8, 4, 20, num_kv_heads=2, head_dim=3, norm_first=True, bias=bias)
        for encoder.backend in ("naive", "sdpa"):
            assert {name: tuple(tensor.shape) for name, tensor in encoder.state_dict().items()} == expected


@pytest.mark.parametrize(
    ("norm_first", "final_norm", "expected"),
    [(False, None, False), (True, None, True), (False, True, True), (True, False, False)],
)
def test_final_norm(norm_first, final_norm, expected):
    encoder, x = TransformerEncoder(1, 8, 2, 8, norm_first=norm_first, final_norm=final_norm), torch.randn(1, 3, 8)
    assert (encoder.final_norm is not None) == expected
    last = encoder.layers[0](x)
    assert torch.equal(encoder(x), F.layer_norm(last, (8,)) if expected else last)


def test_the_backend_of_a_stack_follows_its_layers():
    encoder = TransformerEncoder(2, 8, 2, 8, backend="naive")
    assert encoder.backend == encoder.layers[1].backend == encoder.layers[1].self_attn.backend == "naive"
    encoder.layers[0].backend = "sdpa"
    assert encoder.layers[0].self_attn.backend == "sdpa" and encoder.backend is None
    encoder.backend = "auto"
    for module in (encoder, encoder.layers[0]):
        with pytest.raises(ValueError, match="backend must be one of"):
            module.backend = "flash"
    assert [block.self_attn.backend for block in encoder.layers] == ["auto", "auto"]


@pytest.mark.parametrize(("dropout", "attn_dropout"), [(0.3, None), (0.3, 0.0), (0.0, 0.3)])
def test_dropout_is_seeded_and_for_training_only(device, dropout, attn_dropout):
    encoder = TransformerEncoder(1, 16, 2, 24, dropout=dropout, attn_dropout=attn_dropout, device=device)
    assert encoder.layers[0].self_attn.dropout == (dropout if attn_dropout is None else attn_dropout)
    x, outputs = torch.randn(2, 9, 16, device=device), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        outputs.append(encoder(x))
    assert torch.equal(outputs[0], outputs[1]) and not torch.equal(outputs[0], outputs[2])
    assert error(encoder.eval()(x), encoder_formula(encoder, x)) < 1e-5


@common_backends
@pytest.mark.parametrize("shape", [(0, 3, 8), (2, 0, 8)])
def test_empty_inputs(device, backend, shape):
    encoder = TransformerEncoder(2, 8, 2, 8, backend=backend, device=device)
    out = encoder(torch.randn(shape, device=device), mask=Padding([0] * shape[0]))
    out.sum().backward()
    assert out.shape == shape and not any(parameter.grad.any() for parameter in encoder.parameters())


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda activation: getattr(activation, "__name__", activation))
def test_pickle_and_deepcopy(activation):
    encoder, x = TransformerEncoder(2, 8, 2, 8, activation=activation, backend="naive"), torch.randn(1, 3, 8)
    for twin in (copy.deepcopy(encoder), pickle.loads(pickle.dumps(encoder))):
        assert twin.backend == "naive" and torch.equal(twin(x), encoder(x))


@common_backends
def test_built_on_the_meta_device_and_loaded_later(backend):
    source, x = TransformerEncoder(2, 8, 2, 8, norm_first=True, backend=backend), torch.randn(2, 3, 8)
    encoder = TransformerEncoder(2, 8, 2, 8, norm_first=True, backend=backend, device="meta")
    assert all(parameter.is_meta for parameter in encoder.parameters())
    assert encoder(x.to("meta"), mask=Causal() & Padding([3, 1])).shape == x.shape
    encoder.load_state_dict(source.state_dict(), assign=True)
    assert torch.equal(encoder(x), source(x))


@common_backends
def test_compiles_whole_for_training(device, backend):
    torch.compiler.reset()
    encoder = TransformerEncoder(1, 16, 2, 24, num_kv_heads=1, backend=backend, device=device)
    compiled = torch.compile(encoder, fullgraph=True, backend="aot_eager")
    for length in (5, 9):  # the second length makes the graph dynamic
        x = torch.randn(2, length, 16, device=device, requires_grad=True)
        mask = Causal() & Padding(torch.tensor([length, 2], device=device))
        leaves = [x, *encoder.parameters()]
        assert_same_with_gradients(compiled(x, mask=mask), encoder(x, mask=mask), leaves, leaves)


def test_a_compiled_encoder_follows_the_switch(device):
    torch.compiler.reset()
    graphs = []

    def record(graph, inputs):
        graphs.append(graph.code)
        return graph

    encoder = TransformerEncoder(1, 128, 2, 24, device=device, dtype=torch.float16)
    compiled = torch.compile(encoder, fullgraph=True, backend=record)
    x = torch.randn(2, 9, 128, device=device, dtype=torch.float16)
    for encoder.backend in every_backend(device):
        with torch.no_grad():
            assert error(compiled(x, mask=Causal()), encoder(x, mask=Causal())) < 4e-3
        if encoder.backend != "auto":
            assert ("scaled_dot_product_attention" in graphs[-1]) == (encoder.backend == "sdpa")


@pytest.mark.parametrize(
    ("options", "exception", "message"),
    [
        ({"num_layers": 0}, ValueError, "num_layers"),
        ({"ffn_dim": 0}, ValueError, "ffn_dim"),
        ({"ffn_dim": 8 / 3}, TypeError, "ffn_dim"),
        ({"num_heads": 3}, ValueError, "num_heads"),
        ({"dropout": -0.1, "attn_dropout": 0.0}, ValueError, "^dropout"),
        ({"attn_dropout": 2}, ValueError, "attn_dropout"),
        ({"activation": "swiglu"}, ValueError, "activation must be one of"),
        ({"activation": None}, TypeError, "activation must be one of"),
        ({"activation": nn.GELU}, TypeError, r"write GELU\(\)"),
        ({"norm_first": "pre"}, TypeError, "norm_first"),
        ({"final_norm": nn.LayerNorm(8)}, TypeError, "final_norm"),
        ({"layer_norm_eps": -1.0}, ValueError, "layer_norm_eps"),
        ({"backend": "flash"}, ValueError, "backend"),
    ],
)
def test_bad_constructor_arguments(options, exception, message):
    with pytest.raises(exception, match=message):
        TransformerEncoder(**{"num_layers": 1, "embed_dim": 8, "num_heads": 2, "ffn_dim": 8} | options)


@pytest.mark.parametrize("norm_first", [False, True])
def test_bad_inputs(norm_first):
    encoder = TransformerEncoder(1, 8, 2, 8, norm_first=norm_first)
    with pytest.raises(ValueError, match=r"x must be \(batch, length, 8\), got shape \(2, 3, 7\)"):
        encoder(torch.zeros(2, 3, 7))
    with pytest.raises(TypeError, match="x must be a float tensor"):
        encoder(torch.zeros(2, 3, dtype=torch.long))

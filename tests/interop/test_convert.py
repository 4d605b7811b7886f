"""`convert` itself, and converted torch.nn modules against the originals in float64."""

import copy
import pickle

import pytest
import torch
from converting import CPU_BACKENDS, assert_alike, calls, randomised, sequences  # noqa: F401
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, parametrize

from attnlayers import MultiHeadAttention, UnsupportedError, compare_backends, convert, set_backend
from attnlayers.interop import _key_padding

pytestmark = pytest.mark.filterwarnings("ignore:.*(nested.tensor|Support for mismatched|torch.jit)")

PADDING = torch.arange(6) >= torch.tensor([[6], [3]])
FUTURE = torch.ones(6, 6, dtype=torch.bool).triu(1)


def pair(original, backend="auto"):
    return convert(copy.deepcopy(randomised(original)), backend), original


def encoder(width=8, **options):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(width, 2, 12, 0.0, batch_first=True, **options), 2)


def drawn_mask(data, shape):
    kind = data.draw(st.sampled_from([None, "bool", "infinite", "bias"]))
    hidden = torch.rand(shape) < 0.4
    hidden[..., 1] = False  # torch gives NaN for a row that sees nothing
    if kind in (None, "bool"):
        return kind and hidden
    scores = torch.randn(shape, dtype=torch.float64) * (kind == "bias")
    return scores.masked_fill(hidden, -torch.inf).requires_grad_(kind == "bias")


@settings(max_examples=150)
@given(st.data())
def test_any_call_of_multihead_attention_equals_torchs(monkeypatch, data):
    def flag():
        return data.draw(st.booleans())

    torch.manual_seed(data.draw(st.integers(0, 99)))
    on_the_host = flag()
    monkeypatch.setattr(_key_padding, "is_readable", lambda values: on_the_host)
    inputs = data.draw(st.sampled_from(["self", "cross", "own widths"]))
    widths = (8, 5, 3) if inputs == "own widths" else (8, 8, 8)
    original = nn.MultiheadAttention(8, 2, 0.0, flag(), flag(), flag(), *widths[1:], batch_first=flag())
    module, original = pair(original, data.draw(st.sampled_from(CPU_BACKENDS)))
    batch, q_len, k_len = data.draw(st.sampled_from([(), (3,)])), 4, 4 if inputs == "self" else 5
    query, key, value = (
        sequences(*((*batch, length) if original.batch_first else (length, *batch)), width)
        for length, width in zip((q_len, k_len, k_len), widths, strict=True)
    )
    key, value = (query, query) if inputs == "self" else (key, value)
    padding = drawn_mask(data, (*batch, k_len))
    mask = drawn_mask(data, (6 if batch else 2, q_len, k_len) if flag() else (q_len, k_len))
    if is_causal := data.draw(st.integers(0, 3)) == 3:
        mask = torch.ones(q_len, k_len, dtype=torch.bool).triu(1)
        padding = None if padding is None else (torch.arange(k_len) > 2).expand(*batch, -1)
    arguments = query, key, value, padding, flag(), mask, flag(), is_causal
    leaves = [tensor for tensor in arguments if isinstance(tensor, torch.Tensor) and tensor.requires_grad]
    assert_alike(module, original, lambda each: each(*arguments)[0], leaves)
    torch.testing.assert_close(module(*arguments)[1], original(*arguments)[1])


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize("norm_first", [False, True])
def test_a_transformer_equals_torchs(backend, norm_first):
    module, original = pair(nn.Transformer(8, 2, 2, 2, 12, 0.0, norm_first=norm_first), backend)
    source, target = sequences(6, 2, 8), sequences(6, 2, 8)
    masks = {f"{name}_key_padding_mask": PADDING for name in ("src", "tgt", "memory")}
    assert_alike(module, original, lambda each: each(source, target, tgt_mask=FUTURE, **masks), [source, target])


def test_a_padded_causal_encoder_on_every_device(device):
    module, original = pair(encoder(32))
    x = sequences(2, 6, 32)
    got = module.to(device, torch.float32)(x.to(device, torch.float32), FUTURE.to(device), PADDING.to(device))
    torch.testing.assert_close(got.cpu().double(), original(x, FUTURE, PADDING), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "masks",
    [
        {},
        {"src_key_padding_mask": PADDING},
        {"mask": FUTURE, "is_causal": True},
        {"mask": torch.full((6, 6), 0.5, dtype=torch.float64)},
    ],
    ids=["plain", "padded", "causal", "bias"],
)
def test_the_fast_path_does_not_bypass_the_backend(masks, calls):
    module, original = pair(encoder().eval(), "spy")
    x = sequences(2, 6, 8)
    exact = original(x, **masks)
    with torch.no_grad():
        torch.testing.assert_close(module(x, **masks), exact)
    assert len(calls) == 2


def test_an_encoder_built_around_converted_attention_does_not_bypass_it(calls):
    original = randomised(encoder().eval())
    module, x = copy.deepcopy(original), sequences(2, 6, 8)
    for layer in module.layers:
        convert(layer.self_attn, "spy")
    with torch.no_grad():
        torch.testing.assert_close(module(x, src_key_padding_mask=PADDING), original(x, src_key_padding_mask=PADDING))
    assert len(calls) == 2


def test_padding_and_causality_arrive_as_structure(calls):
    module, x = convert(encoder().double(), "spy"), sequences(2, 6, 8)
    module(x, src_key_padding_mask=PADDING)
    module(x, FUTURE)
    assert calls[0]._mask.keys.end.tolist() == [6, 3] and calls[2]._mask.max_diagonal == 0
    assert all(call.bias is None and call._mask.dense is None for call in calls)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_rows_and_heads_that_see_nothing_give_zero_and_finite_gradients(backend):
    module, _ = pair(nn.MultiheadAttention(8, 2, bias=False, batch_first=True), backend)
    x = sequences(2, 6, 8)
    outside_window = (torch.arange(6) - torch.arange(6)[:, None]).abs() > 1
    mask = outside_window.repeat(4, 1, 1)
    mask[0] = True
    out, weights = module(x, x, x, PADDING, attn_mask=mask, average_attn_weights=False)
    assert not out[1, 4:].any() and not weights[0, 0].any() and weights[0, 1].sum().item() == pytest.approx(6)
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(out.sum(), [x, *module.parameters()]))


def test_a_large_bias_does_not_bring_back_a_padded_key():
    module = convert(nn.MultiheadAttention(8, 2).half(), "naive")
    x, padding = torch.randn(2, 8).half(), torch.tensor([torch.finfo(torch.half).min] * 2).half().requires_grad_()
    assert not module(x, x, x, padding, attn_mask=torch.full((2, 2), 100.0).half())[1].any()


def test_everything_that_a_user_holds_is_kept():
    module, x = encoder(), torch.randn(2, 6, 8)
    attention, hooked = module.layers[0].self_attn, []
    optimiser, keys = torch.optim.SGD(module.parameters(), 0.1), list(module.state_dict())
    for part in (attention, attention.out_proj):
        part.register_forward_hook(lambda part, args, out: hooked.append(part))
    before = attention.in_proj_weight.clone()
    assert convert(module) is module and list(module.state_dict()) == keys
    (module(x) * x).sum().backward()
    optimiser.step()
    assert module.layers[0].self_attn is attention and isinstance(attention, nn.MultiheadAttention)
    assert hooked == [attention.out_proj, attention] and not torch.equal(attention.in_proj_weight, before)


def test_a_parametrised_weight_works_and_can_be_removed():
    module, original = pair(parametrizations.weight_norm(nn.MultiheadAttention(8, 2), "in_proj_weight"))
    x = sequences(6, 8)
    assert_alike(module, original, lambda each: each(x, x, x)[0], [x])
    parametrize.remove_parametrizations(module, "in_proj_weight")
    assert module.backend == "auto" and module(x, x, x)[0].allclose(original(x, x, x)[0])


def test_dropout_follows_the_mode(calls):
    module, x = convert(nn.MultiheadAttention(8, 2, 0.25), "spy"), torch.randn(6, 8)
    module(x, x, x), module.eval()(x, x, x)
    assert [call.dropout_p for call in calls] == [0.25, 0]


def test_switching_and_comparing(monkeypatch):
    model = nn.Sequential(convert(encoder(), "naive"), encoder(), MultiHeadAttention(8, 2))
    layers = [model[0].layers[0].self_attn, model[1].layers[1].self_attn, model[2]]
    convert(model, "sdpa")
    assert [layer.backend for layer in layers] == ["sdpa"] * 3 and len(layers[0]._forward_pre_hooks) == 1
    set_backend(model, "cutlass")
    with pytest.raises(UnsupportedError, match="NVIDIA"):
        model(torch.randn(2, 6, 8))
    monkeypatch.setattr("attnlayers.diagnostics._measure._TIMING_SECONDS", 0)
    table = compare_backends(model[0], torch.randn(2, 6, 8), FUTURE, PADDING)
    assert all(0 < table[backend].error < 1e-5 for backend in CPU_BACKENDS)


def test_deepcopy_and_pickle(calls):
    module, x = convert(encoder().eval(), "spy"), torch.randn(2, 6, 8)
    with torch.no_grad():
        outs = [each(x) for each in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module)))]
    assert len(calls) == 6 and torch.equal(outs[0], outs[1]) and torch.equal(outs[0], outs[2])


def test_compile_and_autocast():
    module, x = convert(encoder().layers[0]), torch.randn(2, 6, 8)
    exact = module(x, FUTURE, PADDING, True)
    compiled = torch.compile(module, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(x, FUTURE, PADDING, True), exact)
    with torch.autocast("cpu"):
        torch.testing.assert_close(module(x, FUTURE, PADDING, True), exact, rtol=0.05, atol=0.05)


class OwnForward(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x)[0] * 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: OwnForward(8, 2), r"odd \(OwnForward\): its forward"),
        (lambda: nn.MultiheadAttention(8, 2, dropout=1.0), r"odd \(MultiheadAttention\): its dropout"),
        pytest.param(
            lambda: torch.jit.script(nn.MultiheadAttention(8, 2)),
            r"odd .*TorchScript",
            marks=pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch makes no TorchScript"),
        ),
    ],
)
def test_a_refusal_names_the_module_and_changes_nothing(make, message):
    model = nn.ModuleDict({"fine": encoder(), "ours": MultiHeadAttention(8, 2), "odd": make()})
    with pytest.raises(UnsupportedError, match=message):
        convert(model, "naive")
    attention = model.fine.layers[0].self_attn
    assert type(attention) is nn.MultiheadAttention and not attention._forward_pre_hooks
    assert model.fine.use_nested_tensor and model.ours.backend == "auto"


def test_bad_arguments():
    module, x = nn.MultiheadAttention(8, 2), torch.randn(6, 2, 8)
    with pytest.raises(ValueError, match="backend must be one of"):
        convert(module, "flash")
    with pytest.raises(ValueError, match=r"needs convert\(model\) first"):
        set_backend(module, "sdpa")
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module"):
        convert(module.state_dict())
    with pytest.raises(UnsupportedError, match="Linear holds no"):
        convert(nn.Linear(2, 2))
    convert(module)
    with pytest.raises(ValueError, match=r"key_padding_mask must have shape \(2, 6\)"):
        module(x, x, x, PADDING.T)
    with pytest.raises(TypeError, match="attn_mask must be a bool tensor"):
        module(x, x, x, attn_mask=FUTURE.long())
    with pytest.raises(ValueError, match="all 3-D"):
        module(x, x[0], x[0])

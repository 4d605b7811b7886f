"""Which layers quantize_int8 replaces, and that the model still computes the same thing."""

import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from nemo_modules import load_nemo
from torch import nn

from attnlayers import (
    Int8Linear,
    KVCache,
    RelPositionMultiHeadAttention,
    TransformerDecoder,
    TransformerEncoder,
    quantize_int8,
)

pytestmark = pytest.mark.filterwarnings("error:These layers stay in float")


def names_of(kind, model):
    """Of float layers, for `nn.Linear`."""
    found = [(name, module) for name, module in model.named_modules(remove_duplicate=False) if isinstance(module, kind)]
    return [name for name, module in found if kind is Int8Linear or not isinstance(module, Int8Linear)]


def assert_close(got, exact):
    assert 0 < (got - exact).norm() / exact.norm() < 0.03


def test_layers_are_replaced_in_place_and_their_float_weights_freed(device):
    model = nn.Sequential(nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 4, bias=False)).to(device).eval()
    x, bias, weight = torch.randn(5, 16, device=device), model[0].bias, weakref.ref(model[0].weight)
    with torch.no_grad():
        exact = model(x)
    assert quantize_int8(model, threshold=2, outliers="column") is model
    layer = model[0]
    assert weight() is None and layer.bias is bias and not layer.training
    assert (layer.threshold, layer.outliers) == (2, "column") and names_of(Int8Linear, model) == ["0", "2"]
    assert_close(model(x), exact)
    assert quantize_int8(model)[0] is layer


@pytest.mark.parametrize(
    ("skip", "left"),
    [
        ("layers.10.ffn.up_proj", ["layers.10.ffn.up_proj"]),
        (["1.ffn"], ["layers.1.ffn.up_proj", "layers.1.ffn.down_proj"]),
        (iter(["layers.0.*.[qk]_proj"]), ["layers.0.self_attn.q_proj", "layers.0.self_attn.k_proj"]),
        ({"v_proj", "ffn_norm"}, [f"layers.{index}.self_attn.v_proj" for index in range(12)]),
    ],
)
def test_skip(skip, left):
    assert names_of(nn.Linear, quantize_int8(TransformerEncoder(12, 4, 1, 4), skip=skip)) == left


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"skip": ["ffn", "qproj"]}, ValueError, "'qproj', which names no module.*did you mean 'q_proj'"),
        ({"skip": "proj"}, ValueError, "names no module"),
        ({"skip": ""}, ValueError, "names no module"),
        ({"skip": [nn.Linear]}, TypeError, "names of modules"),
        ({"skip": "layers"}, ValueError, "no linear layer to quantise"),
        ({"skip_tied": "no"}, TypeError, "skip_tied"),
        ({"threshold": 0}, ValueError, "^threshold"),
        ({"outliers": "all"}, ValueError, "^outliers"),
        ({}, ValueError, "layers.0.ffn.down_proj cannot be quantised: weight must be finite"),
    ],
)
def test_a_refusal_changes_nothing(arguments, error, message):
    model = TransformerEncoder(1, 4, 1, 4)
    model.layers[0].ffn.down_proj.weight.data[2, 1] = torch.inf
    modules, before = list(model.modules()), copy.deepcopy(model.state_dict())
    with pytest.raises(error, match=message):
        quantize_int8(model, **arguments)
    assert list(model.modules()) == modules
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_wrong_kinds_of_model():
    with pytest.raises(TypeError, match="from_float"):
        quantize_int8(nn.Linear(2, 2))
    with pytest.raises(TypeError, match="Module"):
        quantize_int8({})
    with pytest.raises(TypeError, match="Linear"):
        Int8Linear.from_float(nn.Embedding(2, 2))


@pytest.mark.parametrize("tie", ["parameter", "storage", "meta"])
def test_a_tied_head_is_left_alone_by_default(tie):
    with torch.device("meta" if tie == "meta" else "cpu"):
        model = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 8), nn.Linear(8, 10))
    model[2].weight = nn.Parameter(model[0].weight.detach()) if tie == "storage" else model[0].weight
    assert names_of(Int8Linear, quantize_int8(model)) == ["1"]
    assert names_of(Int8Linear, quantize_int8(model, skip_tied=False)) == ["1", "2"]
    assert model[0].weight.dtype == torch.float32


def test_shared_layers_and_weights_stay_shared():
    def build():
        first, tied, transposed = (nn.Linear(8, 8) for _ in range(3))
        tied.weight, transposed.weight = first.weight, nn.Parameter(first.weight.detach().T)
        return nn.Sequential(first, first, tied, transposed)

    model, x = build(), torch.randn(5, 8)
    exact = model(x)
    quantize_int8(model)
    assert model[0] is model[1] and model[2].weight is model[0].weight and model[3].weight is not model[0].weight
    assert_close(model(x), exact)
    assert names_of(Int8Linear, quantize_int8(build().append(nn.Linear(8, 8)), skip="1")) == ["4"]


def test_hooks_their_handles_and_attributes_carry_over():
    model, calls = nn.Sequential(nn.Linear(4, 4)), []
    model[0].role = "output"
    handles = [
        model[0].register_forward_pre_hook(lambda layer, args, kwargs: calls.append("before"), with_kwargs=True),
        model[0].register_forward_hook(lambda layer, args, out: calls.append(type(layer))),
        model[0].register_full_backward_hook(lambda *_: calls.append("backward")),
    ]
    quantize_int8(model)
    for _ in range(2):
        model(torch.randn(4, requires_grad=True)).sum().backward()
        for handle in handles:
            handle.remove()
    assert calls == ["before", Int8Linear, "backward"] and model[0].role == "output"


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class ZeroBias(nn.Linear):
    def reset_parameters(self):
        super().reset_parameters()
        nn.init.zeros_(self.bias)


def after(change):
    linear = nn.Linear(4, 4)
    change(linear)
    return linear


@pytest.mark.parametrize(
    ("special", "reason"),
    [
        (Doubled(4, 4), "a forward of its own"),
        (after(lambda linear: setattr(linear, "forward", torch.sin)), "a forward of its own"),
        (after(nn.utils.parametrizations.weight_norm), "more than a weight and a bias"),
        (after(nn.utils.spectral_norm), "more than a weight and a bias"),
        (after(lambda linear: linear.register_load_state_dict_pre_hook(print)), "state_dict hooks"),
        (nn.LazyLinear(4), "not a plain float parameter"),
        (nn.Linear(4, 4, dtype=torch.complex64), "not a plain float parameter"),
    ],
)
def test_a_layer_that_is_more_than_a_linear_stays(special, reason):
    model = nn.Sequential(ZeroBias(4, 4), special)
    with pytest.warns(UserWarning, match=f"- 1: .*{reason}"):
        assert names_of(Int8Linear, quantize_int8(model)) == ["0"]
    assert quantize_int8(model, skip="1")[1] is special
    with pytest.raises(ValueError, match=reason):
        Int8Linear.from_float(special)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("called", "measured", "initialised", "checked", "cast", "direct", "helped", "inner"):
            self.add_module(name, nn.Linear(8, 8))
        self.blocks = nn.ModuleList([nn.ModuleDict({"indexed": nn.Linear(8, 8)})])

    def reset_parameters(self):
        nn.init.eye_(self.initialised.weight)

    @property
    def matrix(self):
        return self.helped.weight.float()

    def cast_unless_int8(self, x):
        return x if self.checked.weight.dtype == torch.int8 else x.to(self.checked.weight.dtype)

    @torch.no_grad()
    def forward(self, x):
        x = self.called(self.initialised(self.measured(x.view(-1, self.measured.weight.shape[1]))))
        x = self.cast(self.checked(self.cast_unless_int8(x)).to(self.cast.weight.dtype))
        x = sum(x @ self.inner.weight.float() for _ in range(2)) @ self.matrix
        return F.linear(x, self.direct.weight * 1.0) @ self.blocks[0].indexed.weight.float()


class DerivedReader(Reader):
    def forward(self, x):
        return super().forward(x)


def test_a_layer_whose_weight_its_parent_reads_stays():
    model, x = DerivedReader(), torch.randn(5, 8)
    exact = model(x)
    with pytest.warns(UserWarning, match=r"cast \(and 4 more\): DerivedReader reads its weight"):
        assert names_of(Int8Linear, quantize_int8(model)) == ["called", "measured", "initialised", "checked"]
    assert_close(model(x), exact)


def times_weight(layer, x):
    return x @ layer.weight.float()


class ReadsInAFunction(nn.Module):
    def __init__(self):
        super().__init__()
        self.called, self.read, self.list = nn.Linear(8, 8), nn.Linear(8, 8), nn.ModuleList([nn.Linear(8, 8)])

    def forward(self, x):
        return times_weight(self.read, self.called(x)) + times_weight(self.list[0], x)


class ReadsByALocal(ReadsInAFunction):
    def forward(self, x):
        layer = self.read
        return self.called(x) @ layer.weight.float() + sum(x * each.weight[0] for each in self.list)


@pytest.mark.parametrize("cls", [ReadsInAFunction, ReadsByALocal])
def test_a_layer_that_is_read_by_another_route_stays(cls):
    model, x = cls(), torch.randn(5, 8)
    exact = model(x)
    with pytest.warns(UserWarning, match=r"read \(and 1 more\): \w+ reads its weight"):
        assert names_of(Int8Linear, quantize_int8(model)) == ["called"]
    assert_close(model(x), exact)


class CastsLikeItsParameters(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.head = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
        self.unused = next(self.second.parameters()).dtype

    def table(self):
        return torch.linspace(0, 1, 8).to(next(self.head.parameters()).dtype)

    def forward(self, x):
        x = x.to(next(self.second.parameters()).device, next(iter(self.parameters())).dtype)
        return self.head(self.second(self.first(x)))


def test_a_layer_stays_if_a_dtype_is_taken_from_it_as_a_first_parameter():
    model, x = CastsLikeItsParameters(), torch.randn(5, 8)
    exact = model(x), model.table()
    with pytest.warns(UserWarning, match=r"first \(and 1 more\): \w+ reads its weight"):
        assert names_of(Int8Linear, quantize_int8(model)) == ["second", "head.1"]
    assert_close(model(x), exact[0])
    assert torch.equal(model.table(), exact[1])


def test_a_checkpoint_of_0_1_with_such_a_layer_in_int8_loads():
    stored, model = ReadsByALocal(), quantize_int8(ReadsByALocal(), skip=["read", "list"])
    stored.called, stored.read = Int8Linear.from_float(stored.called), Int8Linear.from_float(stored.read)
    model.load_state_dict(stored.state_dict())
    assert torch.equal(model.read.weight, stored.read.weight * stored.read.weight_scale[:, None])


@torch.no_grad()
def test_nemos_conformer_still_finds_its_linear_input_layer():
    model = load_nemo().ConformerEncoder(feat_in=8, n_layers=1, d_model=16, n_heads=2, subsampling=None).eval()
    x, lengths = torch.randn(2, 8, 9), torch.tensor([9, 6])
    exact = model(x, lengths)[0]
    model.pre_encode = Int8Linear.from_float(model.pre_encode)
    assert_close(model(x, lengths)[0], exact)


@torch.no_grad()
def test_nemos_conformer_extends_its_positions_in_float():
    model = load_nemo().ConformerEncoder(8, 1, 16, n_heads=2, subsampling=None, pos_emb_max_len=4).eval()
    stock, x, lengths = copy.deepcopy(model), torch.randn(2, 8, 9), torch.tensor([9, 6])
    with pytest.warns(UserWarning, match="pre_encode: ConformerEncoder reads its weight"):
        quantize_int8(model)
    assert_close(model(x, lengths)[0], stock(x, lengths)[0])
    assert torch.equal(model.pos_enc.pe, stock.pos_enc.pe)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@torch.no_grad()
def test_torchs_encoder_leaves_its_fused_path():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3]])
    exact = model(x, src_key_padding_mask=padding)
    with pytest.warns(UserWarning, match="out_proj .*MultiheadAttention reads its weight"):
        assert len(names_of(Int8Linear, quantize_int8(model))) == 4
    assert_close(model(x, src_key_padding_mask=padding)[~padding], exact[~padding])


@torch.no_grad()
def test_a_quantised_decoder_gives_the_same_tokens_one_at_a_time():
    decoder = TransformerDecoder(1, 32, 2, 48, cross_attention=False, gated=True, qk_norm=True)
    x, cache = torch.randn(2, 5, 32) * 4, KVCache(5)
    exact = decoder(x)
    assert names_of(nn.Linear, quantize_int8(decoder)) == []
    assert_close(decoder(x), exact)
    steps = torch.cat([decoder(token, cache=cache) for token in x.split(1, 1)], 1)
    torch.testing.assert_close(steps, decoder(x), rtol=0, atol=5e-3)  # a last bit may move an int8 level


def test_relative_position_attention_is_quantised_whole():
    layer, x = RelPositionMultiHeadAttention(32, 2), torch.randn(2, 5, 32)
    exact = layer(x)
    assert names_of(nn.Linear, quantize_int8(layer)) == []
    assert_close(layer(x), exact)


class Linear(nn.Module):
    """The outline of peft's LoRA layer."""

    adapter_layer_names = ("lora_A",)

    def __init__(self, variant):
        super().__init__()
        self.base_layer, self.lora_A, self.lora_variant = nn.Linear(4, 4), nn.Linear(4, 2), variant

    def merge(self):
        return "merged"


def test_peft_adapters_stay_trainable_and_cannot_merge_into_int8():
    model = nn.Sequential(Linear({}), Linear({"default": "dora"}))
    with pytest.warns(UserWarning, match=r"1\.base_layer"):
        assert names_of(Int8Linear, quantize_int8(model)) == ["0.base_layer"]
    assert model[1].merge() == "merged"
    with pytest.raises(RuntimeError, match="cannot be merged"):
        model[0].merge()


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


@torch.no_grad()
def test_gpt2_and_its_transposed_float_checkpoints(transformers):
    config = transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=1, n_head=2, initializer_range=0.1)
    model, other = (transformers.GPT2LMHeadModel(config).eval() for _ in range(2))
    tokens, float_state = torch.randint(50, (2, 6)), copy.deepcopy(model.state_dict())
    exact = model(tokens).logits
    assert len(names_of(Int8Linear, quantize_int8(model))) == 4 and names_of(nn.Linear, model) == ["lm_head"]
    assert_close(model(tokens).logits, exact)
    for state in (float_state, model.state_dict()):
        quantize_int8(other).load_state_dict(state)
        assert torch.equal(other(tokens).logits, model(tokens).logits)


@torch.no_grad()
def test_t5_keeps_only_a_float32_layer_among_half_ones(transformers):
    config = transformers.T5Config(vocab_size=50, d_model=32, d_kv=16, d_ff=32, num_layers=1, num_heads=2)
    model, tokens = transformers.T5EncoderModel(config).eval(), torch.randint(50, (2, 6))
    mixed, exact = copy.deepcopy(model).half(), model(tokens)[0]
    assert names_of(nn.Linear, quantize_int8(model)) == []
    assert_close(model(tokens)[0], exact)

    mixed.encoder.block[0].layer[1].DenseReluDense.wo.float()  # as from_pretrained does: it overflows float16
    with pytest.warns(UserWarning, match=r"\.wo: "):
        assert len(names_of(nn.Linear, quantize_int8(mixed))) == 1
    assert_close(mixed(tokens)[0].float(), exact)

"""Our layers with torch.nn's and NeMo's weights, against those modules in float64."""

import copy

import pytest
import torch
from converting import first, randomised, sequences
from nemo_modules import load_nemo
from torch import nn
from torch.ao.quantization import observer as observers

from attnlayers import (
    MultiHeadAttention,
    Padding,
    RelPositionMultiHeadAttention,
    TransformerDecoder,
    TransformerEncoder,
    load_checkpoint,
)

pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor")

LENGTHS = torch.tensor([6, 3])
VALID = torch.arange(6) < LENGTHS[:, None]
FUTURE = torch.ones(4, 4, dtype=torch.bool).triu(1)


def check(ours, theirs, run_ours, run_theirs, inputs):
    """Outputs and the inputs' gradients agree, and so do the weights' gradients, which are loaded like weights."""
    assert load_checkpoint(ours.double(), randomised(theirs).state_dict()) is ours
    got, exact = run_ours(*inputs), first(run_theirs(*inputs))
    torch.testing.assert_close(got, exact)
    upstream = torch.randn_like(exact)
    got = torch.autograd.grad(got, [*inputs, *ours.parameters()], upstream)
    exact = torch.autograd.grad(exact, [*inputs, *theirs.parameters()], upstream)
    load_checkpoint(ours, dict(zip(dict(theirs.named_parameters()), exact[len(inputs) :], strict=True)))
    torch.testing.assert_close(got, (*exact[: len(inputs)], *ours.parameters()))


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("width", [8, 5])
def test_torch_attention(bias, width):
    ours = MultiHeadAttention(8, 2, kv_dim=width, bias=bias)
    theirs = nn.MultiheadAttention(8, 2, bias=bias, kdim=width, vdim=width, batch_first=True)
    inputs = sequences(2, 4, 8), sequences(2, 6, width), sequences(2, 6, width)
    check(ours, theirs, lambda *x: ours(*x, mask=Padding(LENGTHS)), lambda *x: theirs(*x, ~VALID), inputs)


@pytest.mark.parametrize("norm_first", [False, True])
def test_a_torch_transformer_inside_a_model_of_ones_own(norm_first):
    options = {"norm_first": norm_first, "final_norm": True}
    stacks = {"encoder": TransformerEncoder, "decoder": TransformerDecoder}
    ours = nn.ModuleDict({name: stack(2, 8, 2, 12, **options) for name, stack in stacks.items()})
    theirs = nn.Transformer(8, 2, 2, 2, 12, 0.0, batch_first=True, norm_first=norm_first)
    ours.head, theirs.head = nn.Linear(8, 3), nn.Linear(8, 3)
    padding, hidden = Padding(LENGTHS), {"src_key_padding_mask": ~VALID, "memory_key_padding_mask": ~VALID}
    check(
        ours,
        theirs,
        lambda x, y: ours.head(ours.decoder(y, ours.encoder(x, mask=padding), memory_mask=padding)),
        lambda x, y: theirs.head(theirs(x, y, tgt_mask=FUTURE, **hidden)),
        (sequences(2, 6, 8), sequences(2, 4, 8)),
    )


def test_a_torch_encoder_that_ran_causally_fits_a_decoder_without_cross_attention():
    ours = TransformerDecoder(2, 8, 2, 12, cross_attention=False)
    theirs = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 12, 0.0, batch_first=True), 2)
    check(ours, theirs, ours, lambda x: theirs(x, FUTURE), [sequences(2, 4, 8)])


@pytest.mark.parametrize("pre_ln", [False, True])
def test_a_nemo_encoder(pre_ln):
    ours = TransformerEncoder(2, 8, 2, 12, norm_first=pre_ln, activation="gelu")
    theirs = load_nemo().encoders.TransformerEncoder(2, 8, 12, False, 2, hidden_act="gelu", pre_ln=pre_ln)
    check(ours, theirs, lambda x: ours(x, mask=Padding(LENGTHS)), lambda x: theirs(x, VALID), [sequences(2, 6, 8)])


@pytest.mark.parametrize("pre_ln", [False, True])
def test_a_nemo_decoder(pre_ln):
    ours = TransformerDecoder(2, 8, 2, 12, norm_first=pre_ln)
    theirs = load_nemo().decoders.TransformerDecoder(2, 8, 12, 2, pre_ln=pre_ln)
    check(
        ours,
        theirs,
        lambda x, memory: ours(x, memory, memory_mask=Padding(LENGTHS)),
        lambda x, memory: theirs(x, torch.ones(2, 4), memory, VALID),
        (sequences(2, 4, 8), sequences(2, 6, 8)),
    )


def test_nemos_conformer_attention():
    ours, theirs = MultiHeadAttention(8, 2), load_nemo().mha.MultiHeadAttention(2, 8, 0.0)
    check(ours, theirs, ours, lambda x: theirs(x, x, x, None), [sequences(2, 6, 8)])


def test_nemos_relative_position_attention():
    ours = RelPositionMultiHeadAttention(8, 2)
    theirs = load_nemo().mha.RelPositionMultiHeadAttention(2, 8, 0.0, None, None)
    angles = torch.arange(5, -6, -1).double()[:, None] / 10000 ** (torch.arange(0, 8, 2).double() / 8)
    positions = torch.stack([angles.sin(), angles.cos()], -1).flatten(1)[None]
    check(ours, theirs, ours, lambda x: theirs(x, x, x, None, positions), [sequences(2, 6, 8)])


@pytest.mark.parametrize("prefix", ["speech.encoder", "speech.encoder."])
def test_a_prefix_picks_one_part_and_our_own_keys_load_too(prefix):
    model, source = TransformerEncoder(1, 8, 2, 12), TransformerEncoder(1, 8, 2, 12)
    parameters = list(model.parameters())
    load_checkpoint(model, {**source.state_dict(prefix="speech.encoder."), "speech.encoder_2.x": 1}, prefix=prefix)
    torch.testing.assert_close(parameters, list(source.parameters()), rtol=0, atol=0)


def torch_encoder(layers=2, ffn_dim=12, **options):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, ffn_dim, **options), layers).state_dict()


def spoiled(value):
    return {**torch_encoder(), "layers.1.norm2.bias": value}


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: torch_encoder(layers=1), ValueError, r"nothing found for layers\.1\.self_attn\.q_proj\.weight"),
        (lambda: torch_encoder(layers=3), ValueError, r"no place for layers\.2\.self_attn\.in_proj_weight"),
        (lambda: torch_encoder(ffn_dim=9), ValueError, r"layers\.0\.linear1\.weight for .* shape \(12, 8\)"),
        (lambda: torch_encoder(device="meta"), ValueError, "meta device"),
        (lambda: {"state_dict": torch_encoder()}, ValueError, "no place for state_dict"),
        (lambda: {**torch_encoder(), "layers.0.self_attn.bias_k": 0}, ValueError, "no place for .*bias_k"),
        (lambda: {**torch_encoder(), "layers.0.ffn_norm.bias": torch.ones(8)}, ValueError, "no place for .*norm2"),
        (lambda: spoiled(None), ValueError, "got None"),
        (lambda: spoiled(torch.ones(8, dtype=torch.int8)), ValueError, r"got torch\.int8"),
        (
            lambda: spoiled(torch.ones(8).to_sparse()),
            RuntimeError,
            r"layers\.1\.ffn_norm\.bias",
        ),  # found by torch, last
        (lambda: "model.pt", TypeError, r"torch\.load"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(make, error, message):
    model = TransformerEncoder(2, 8, 2, 12)
    before = [parameter.clone() for parameter in model.parameters()]
    with pytest.raises(error, match=message):
        load_checkpoint(model, make())
    torch.testing.assert_close(list(model.parameters()), before, rtol=0, atol=0)


def test_a_model_without_storage_is_refused():
    with pytest.raises(ValueError, match="to_empty"):
        load_checkpoint(TransformerEncoder(2, 8, 2, 12, device="meta"), torch_encoder())


def assert_refused(model, state, message):
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=message):
        load_checkpoint(model, state)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, equal_nan=True)


def observed(eps=1e-3):
    return nn.Sequential(observers.MinMaxObserver(eps=eps), observers.PerChannelMinMaxObserver(), nn.BatchNorm1d(3))


@pytest.mark.parametrize("container", [lambda state: state, dict])
@pytest.mark.parametrize("prefix", ["", "part."])
def test_observers_keep_their_eps_and_resize_their_buffers(container, prefix):
    source = observed()
    source(torch.randn(4, 3))
    model = load_checkpoint(observed(0.5), container(source.state_dict(prefix=prefix)), prefix=prefix)
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)


class Versioned(nn.LayerNorm):
    _version = 3

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        self.loaded_version = metadata.get("version")
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def test_a_renamed_module_learns_the_checkpoints_version():
    model, state = TransformerEncoder(2, 8, 2, 12), torch_encoder()
    model.layers[1].ffn_norm = Versioned(8)
    state._metadata["layers.1.norm2"]["version"] = 2
    assert load_checkpoint(model, state).layers[1].ffn_norm.loaded_version == 2
    assert load_checkpoint(model, dict(state)).layers[1].ffn_norm.loaded_version == 3


def test_modules_upgrade_their_old_checkpoints():
    source = observed()
    source(torch.randn(4, 3))
    state = source.state_dict()
    del state["2.num_batches_tracked"]
    assert_refused(observed(), state, "nothing found for 2.num_batches_tracked")
    state._metadata["2"]["version"] = 1
    assert torch.equal(load_checkpoint(observed(), state)[2].running_mean, source[2].running_mean)
    assert_refused(observed(), changed(state, {"2.running_mean": torch.ones(4)}), r"needs shape \(3,\)")
    del state["2.bias"]
    assert_refused(observed(), state, "nothing found for 2.bias")


def changed(state, changes):
    state = copy.deepcopy(state)
    state.update(changes)
    return state


def test_a_checkpoint_that_was_once_assigned_is_still_copied():
    state, model = nn.Linear(2, 2).state_dict(), nn.Linear(2, 2)
    nn.Linear(2, 2).load_state_dict(state, assign=True)
    weight = model.weight
    assert load_checkpoint(model, state).weight is weight


class Noted(nn.Module):
    def __init__(self, note):
        super().__init__()
        self.notes = {"seen": [note]}

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes["seen"][:] = state["seen"]


def test_the_rollback_restores_versions_shapes_and_extra_state_past_hooks():
    def double(module, state, prefix, *_):
        state[f"{prefix}weight"] = 2 * state[f"{prefix}weight"]

    def fail(*_):
        raise KeyError("always")

    model, source = (nn.Sequential(Noted(eps), observed(eps), nn.Linear(3, 3)) for eps in (1e-3, 0.5))
    source[1](torch.randn(4, 3))
    model[1][2].register_load_state_dict_pre_hook(double)
    model[2].register_load_state_dict_pre_hook(fail)
    before = copy.deepcopy(model[1:].state_dict())
    with pytest.raises(KeyError, match="always"):
        load_checkpoint(model, source.state_dict())
    torch.testing.assert_close(model[1:].state_dict(), before, rtol=0, atol=0)
    assert model[0].notes == {"seen": [1e-3]}


def test_extra_state_may_swap_places_but_not_differ_for_one_module():
    model = nn.Sequential(Noted(1), Noted(2))
    load_checkpoint(model, {"0._extra_state": model[1].notes, "1._extra_state": model[0].notes})
    assert [module.notes["seen"] for module in model] == [[2], [1]]
    with pytest.raises(ValueError, match="ties"):
        load_checkpoint(nn.Sequential(*[Noted(0)] * 2), model.state_dict())
    load_checkpoint(nn.Sequential(*[Noted(0)] * 2), nn.Sequential(Noted(1), Noted(1)).state_dict())


def tied(how):
    layer, memory = MultiHeadAttention(8, 2, bias=False), torch.randn(16, 8)
    views = {
        "storage": (memory[:8], memory[:8]),
        "transpose": (memory[:8], memory[:8].T),
        "overlap": (memory[:8], memory[4:12]),
        "interleaved": (memory[::2], memory[1::2]),
    }
    if how == "module":
        layer.k_proj = layer.q_proj
    elif how == "parameter":
        layer.k_proj.weight = layer.q_proj.weight
    else:
        layer.q_proj.weight, layer.k_proj.weight = map(nn.Parameter, views[how])
    return layer


@pytest.mark.parametrize("how", ["module", "parameter", "storage", "transpose", "overlap"])
def test_tied_weights_take_only_equal_values(how):
    for source in (MultiHeadAttention, nn.MultiheadAttention):
        assert_refused(tied(how), source(8, 2, bias=False).state_dict(), r"ties: q_proj\.weight and k_proj\.weight")
    source = tied(how)
    source.q_proj.weight.data[5] = torch.nan
    state = {key: value.double() for key, value in source.state_dict().items()}
    torch.testing.assert_close(load_checkpoint(tied(how), state).state_dict(), source.state_dict(), equal_nan=True)


def test_views_that_share_no_element_are_not_tied():
    state = MultiHeadAttention(8, 2, bias=False).state_dict()
    torch.testing.assert_close(load_checkpoint(tied("interleaved"), state).state_dict(), state)


def test_a_checkpoint_of_the_models_own_layers_in_another_order():
    model = TransformerEncoder(2, 8, 2, 12)
    state = nn.ModuleDict({"layers": model.layers[::-1]}).state_dict()
    expected = copy.deepcopy(state)
    torch.testing.assert_close(load_checkpoint(model, state).state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("source", "target", "fits", "beyond"),
    [
        (torch.float32, torch.float16, [65519, -torch.inf, torch.nan, 1e-20], 1e6),
        (torch.bfloat16, torch.float16, [-65280], -65536),
        (torch.float32, torch.bfloat16, [3e38], torch.finfo(torch.float32).max),
        (torch.float64, torch.float32, [3e38, torch.inf], 1e39),
        (torch.float32, torch.float8_e4m3fn, [450, 0.3], 500),
        (torch.float32, torch.float8_e4m3fn, [torch.nan], torch.inf),
        (torch.float8_e5m2, torch.float8_e4m3fn, [448], 1024),
        (torch.complex128, torch.complex64, [1e38j], 1e39j),
        (torch.int64, torch.int8, [-128, 127], 128),
        (torch.int64, torch.int32, [2**31 - 1], 2**32),
        (torch.int8, torch.uint8, [127], -1),
        (torch.int64, torch.bool, [0, 1], 2),
    ],
)
def test_values_must_lie_in_the_range_of_the_models_dtype(source, target, fits, beyond):
    model = nn.Module()
    model.register_buffer("values", torch.zeros(len(fits), dtype=target))
    assert_refused(model, {"values": torch.tensor([*fits[1:], beyond], dtype=source)}, f"beyond the range of {target}")
    values = torch.tensor(fits, dtype=source)
    torch.testing.assert_close(
        load_checkpoint(model, {"values": values}).values, values.to(target), rtol=0, atol=0, equal_nan=True
    )


def test_a_packed_weight_that_overflows_and_complex_values_for_integers():
    state = nn.MultiheadAttention(8, 2).state_dict()
    state["in_proj_weight"][20, 0] = 1e6
    assert_refused(MultiHeadAttention(8, 2).half(), state, "in_proj_weight .* 1000000.0, which is beyond")
    model = nn.BatchNorm1d(2)
    assert_refused(model, changed(model.state_dict(), {"num_batches_tracked": torch.tensor(1j)}), "got torch.complex64")

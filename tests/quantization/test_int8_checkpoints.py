"""Int8Linear's weights survive casts, copies and checkpoints, and a bad checkpoint changes nothing."""

import copy
import pickle

import pytest
import torch
from torch import nn

from attnlayers import Int8Linear, TransformerEncoder, quantize_int8


def assert_same(got, expected):
    torch.testing.assert_close(dict(got), dict(expected), rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_from_float_rounds_each_row_to_its_own_scale(dtype):
    linear = nn.Linear(40, 6).eval()
    linear.weight.data *= torch.logspace(-2, 3, 6)[:, None]
    linear.to(dtype).bias.requires_grad_(False)
    before, random_state = copy.deepcopy(linear.state_dict()), torch.get_rng_state()
    layer = Int8Linear.from_float(linear, threshold=3, outliers="column")

    step = linear.weight.double().abs().amax(1) / 127
    torch.testing.assert_close(layer.weight_scale, step.float(), rtol=2e-7, atol=0)
    assert layer.weight.dtype == torch.int8 and (layer.weight - linear.weight / step[:, None]).abs().max() < 0.5001
    assert (layer.threshold, layer.outliers, layer.training, layer.bias.requires_grad) == (3, "column", False, False)
    assert layer.bias.dtype == dtype and torch.equal(layer.bias, linear.bias)
    layer.bias.zero_()
    assert_same(linear.state_dict(), before)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_only_int8_weights_and_scales_stay_in_memory():
    layer = Int8Linear.from_float(nn.Linear(32, 8))
    layer(torch.randn(3, 32, requires_grad=True) * 9).sum().backward()
    assert set(layer.state_dict()) == {"weight", "weight_scale", "bias"}
    assert sum(t.untyped_storage().nbytes() for t in (*layer.parameters(), *layer.buffers())) == 32 * 8 + 2 * 8 * 4
    assert not any(isinstance(value, torch.Tensor) for value in vars(layer).values())


@pytest.mark.parametrize(
    "cast",
    [
        lambda model, device: model.half().to(device),
        lambda model, device: model.to(device, torch.bfloat16),
        lambda model, device: model.to(device).double(),
        lambda model, device: model.type(torch.float16).to(device),
    ],
)
def test_casts_reach_only_the_bias(device, cast):
    layer = Int8Linear(8, 4)
    layer.weight_scale *= 1e-7  # below float16's range
    before = copy.deepcopy(layer.state_dict())
    dtype = cast(nn.Sequential(layer, nn.LayerNorm(4)), device)[1].weight.dtype
    assert_same(layer.state_dict(), before | {"bias": before["bias"].to(dtype)})
    assert {tensor.device.type for tensor in layer.state_dict().values()} == {device}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_copies(duplicate):
    layer, x = Int8Linear(8, 4, threshold=1, outliers="column"), torch.randn(3, 8)
    layer.load_state_dict(layer.state_dict())
    twin, expected = duplicate(layer), layer(x)
    layer.reset_parameters()
    assert torch.equal(twin(x), expected) and repr(twin) == repr(layer)


@pytest.mark.parametrize("target", ["itself", "fresh", "emptied", "assigned"])
@pytest.mark.parametrize("container", ["torch", "safetensors"])
def test_round_trips_after_a_forward_and_across_devices(tmp_path, device, container, target):
    save, load = torch.save, torch.load
    if container == "safetensors":
        safetensors = pytest.importorskip("safetensors.torch")
        save, load = safetensors.save_file, safetensors.load_file
    layer, x = Int8Linear(16, 8), torch.randn(3, 16) * 4
    expected = layer(x)
    layer.to(device)(x.to(device))
    save(layer.state_dict(), tmp_path / "layer")
    if target != "itself":
        layer = Int8Linear(16, 8, device="cpu" if target == "fresh" else "meta")
    if target == "emptied":
        layer.to_empty(device="cpu")
    layer.load_state_dict(load(tmp_path / "layer"), assign=target == "assigned")
    assert torch.equal(layer.cpu()(x), expected)


@pytest.mark.parametrize("assign", [False, True])
def test_a_float_checkpoint_is_quantised_as_it_loads(assign):
    source = TransformerEncoder(1, 16, 2, 24, dtype=torch.bfloat16)
    model = quantize_int8(TransformerEncoder(1, 16, 2, 24, dtype=torch.bfloat16, device="meta" if assign else "cpu"))
    state = source.state_dict()
    model.load_state_dict(state, assign=assign)
    assert_same(state, source.state_dict())
    assert_same(model.state_dict(), quantize_int8(source).state_dict())


@pytest.mark.parametrize(
    "layout", [{}, {"weight_format": torch.tensor(0, dtype=torch.uint8)}, {"weight_format": "row"}]
)
@pytest.mark.parametrize("assign", [False, True])
def test_a_bitsandbytes_checkpoint(layout, assign):
    layer, weight = Int8Linear(2, 2, bias=False), torch.tensor([[127, 0], [-127, 127]], dtype=torch.int8)
    layer.load_state_dict({"weight": weight, "SCB": torch.tensor([0.5, 3]).half(), **layout}, assign=assign)
    assert layer(torch.tensor([1.0, -1.0])).tolist() == pytest.approx([0.5, -6])


def test_a_bias_loads_alone():
    layer = Int8Linear(4, 2)
    expected = copy.deepcopy(layer.state_dict()) | {"bias": torch.ones(2)}
    assert layer.load_state_dict({"bias": torch.ones(2)}, strict=False).missing_keys == ["weight", "weight_scale"]
    assert_same(layer.state_dict(), expected)


def test_a_float_weight_that_a_hook_renames_is_quantised_too():
    layer, linear = Int8Linear(4, 2, bias=False), nn.Linear(4, 2, bias=False)
    layer.register_load_state_dict_pre_hook(lambda _, state, *rest: state.update(weight=state.pop("kernel").T))
    layer.load_state_dict({"kernel": linear.weight.T})
    assert_same(layer.state_dict(), Int8Linear.from_float(linear).state_dict())


LEVELS, ONES = torch.ones(2, 4, dtype=torch.int8), torch.ones(2)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"weight": LEVELS}, "int8 weight with no scale"),
        ({"weight_scale": ONES}, "no weight with weight_scale"),
        ({"weight": LEVELS.half(), "weight_scale": ONES}, "float16 weight with weight_scale"),
        ({"weight": LEVELS, "weight_scale": ONES, "SCB": ONES}, "with weight_scale and SCB"),
        ({"weight": LEVELS, "weight_scale": ONES[:1]}, r"weight_scale must have shape \(2,\)"),
        ({"weight": LEVELS, "weight_scale": ONES.int()}, "weight_scale must be a dense tensor"),
        ({"weight": LEVELS, "weight_scale": ONES.to("meta")}, "meta device"),
        ({"weight": LEVELS, "SCB": ONES / 0}, "SCB must be finite"),
        ({"weight": LEVELS, "SCB": ONES, "weight_format": torch.tensor(2)}, "row-major"),
        ({"weight": LEVELS.T, "weight_scale": ONES}, r"weight must have shape \(2, 4\)"),
        ({"weight": LEVELS.to(torch.uint8), "weight_scale": ONES}, "uint8"),
        ({"weight": LEVELS.to(torch.float8_e4m3fn)}, "float8"),
        ({"weight": LEVELS * torch.tensor([[1], [torch.nan]])}, "row 1 is not"),
        ({"weight": LEVELS.float(), "bias": ONES[:1]}, "bias must have shape"),
        ({"weight": None}, "got None"),
    ],
)
def test_a_bad_checkpoint_leaves_the_layer_as_it_was(state, message, assign):
    model = nn.Sequential(Int8Linear(4, 2))
    before = copy.deepcopy(model.state_dict())
    state = {f"0.{name}": value for name, value in ({"bias": ONES} | state).items()}
    with pytest.raises(RuntimeError, match=f"0 was left as it was: .*{message}"):
        model.load_state_dict(state, strict=False, assign=assign)
    assert_same(model.state_dict(), before)


def two_layers():
    return nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 2)))


@pytest.mark.parametrize("duplicate", [quantize_int8, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("weight", [LEVELS, LEVELS.T.float(), LEVELS * -torch.inf, LEVELS.double() * 1e300])
def test_a_bad_last_layer_leaves_a_whole_quantised_model_as_it_was(duplicate, weight):
    model, state = duplicate(quantize_int8(two_layers())), two_layers().state_dict() | {"0.bias": torch.ones(4)}
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match=r"the model was left as it was, since 2\.0 cannot load: .*weight"):
        model.load_state_dict(state | {"2.0.weight": weight})
    assert_same(model.state_dict(), before)
    model.load_state_dict(state)
    assert torch.equal(model[2][0].bias, state["2.0.bias"])


@pytest.mark.parametrize("place", ["", "2", "2.0"])
def test_a_hook_may_mend_an_entry_of_a_quantised_model(place):
    def transpose(module, state, *_):
        state["2.0.weight"] = state["2.0.weight"].T

    model, source = quantize_int8(two_layers()), two_layers()
    model.get_submodule(place).register_load_state_dict_pre_hook(transpose)
    model.load_state_dict(source.state_dict() | {"2.0.weight": source[2][0].weight.T})
    assert_same(model.state_dict(), quantize_int8(source).state_dict())


def assert_refused(model, state, message, **options):
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict(state, **options)
    assert_same(model.state_dict(), before)


def twins(how=None):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    if how == "module":
        model[1] = model[0]
    elif how:
        setattr(model[1], how, getattr(model[0], how))
    return model


@pytest.mark.parametrize("stored", [lambda model: model, quantize_int8])
@pytest.mark.parametrize("how", ["module", "weight", "bias"])
def test_tied_layers_take_only_equal_values(how, stored):
    model, source, different = quantize_int8(twins(how)), twins(how), stored(twins()).state_dict()
    assert_refused(model, different, "left as it was, since 0.* and 1.* are tied")
    model.load_state_dict(stored(copy.deepcopy(source)).state_dict())
    assert_same(model.state_dict(), quantize_int8(source).state_dict())
    with pytest.raises(RuntimeError, match="is tied to 0"):  # in a container that quantize_int8 never saw
        nn.Sequential(*model).load_state_dict(different)
    if how == "module":
        assert_refused(model, different, "are tied", assign=True)
    else:
        model.load_state_dict(different, assign=True)
        assert torch.equal(model[0].bias, different["0.bias"])


def test_a_tied_weight_does_not_load_without_its_twins_scales():
    model = quantize_int8(twins("weight"))
    model[1].weight_scale = model[1].weight_scale.clone()  # as a move to another device leaves them
    assert_refused(model, {"0.weight": torch.ones(4, 4)}, "would keep its old scales", strict=False)


def test_values_beyond_the_models_dtypes_are_refused():
    model, large = quantize_int8(two_layers().half()), torch.full((4,), 1e6)
    for key in ("0.weight", "1.bias"):
        assert_refused(model, two_layers().state_dict() | {key: large}, "beyond the range of torch.float16")
    assert_refused(model[1], {"bias": large}, "beyond the range", strict=False)
    assert_refused(model[1], model[1].state_dict() | {"weight_scale": large.double() * 1e40}, "finite in float32")
    model[1].load_state_dict({"bias": large}, strict=False, assign=True)

    source = two_layers().double()
    source[1].bias.data[0] = 1e300  # which the layer would add in float32
    for quantize in (quantize_int8, lambda model: Int8Linear.from_float(model[1])):
        with pytest.raises(ValueError, match=r"bias does not fit.*float32"):
            quantize(source)


def test_a_checkpoint_of_the_models_own_layers_in_another_order():
    model = quantize_int8(twins())
    state = nn.Sequential(model[1], model[0]).state_dict()
    expected = copy.deepcopy(state)
    model.load_state_dict(state)
    assert_same(model.state_dict(), expected)

"""`skip`, `register_converter`, and what `convert` and `describe` say of the modules that they leave."""

import copy
import pickle
import warnings

import pytest
import torch
from converting import assert_alike, calls, randomised, sequences  # noqa: F401
from torch import nn

from attnlayers import MultiHeadAttention, UnsupportedError, convert, describe, optimize, register_converter, restore
from attnlayers.interop import _converters


class ByHand(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(8, 8) for _ in range(4))

    def forward(self, x):
        return self.out((self.query(x) @ self.key(x).mT / 8**0.5).softmax(-1) @ self.value(x))


class OwnForward(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x)[0]


def as_ours(module):
    layer = MultiHeadAttention(8, 1, dropout=0.5)
    layer.q_proj, layer.k_proj, layer.v_proj, layer.out_proj = module.query, module.key, module.value, module.out
    return layer


def block():
    return nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)


@pytest.fixture(autouse=True)
def no_converters(monkeypatch):
    monkeypatch.setattr(_converters, "_CONVERTERS", {})


def test_one_warning_names_all_that_is_left_and_skip_silences_it():
    model = nn.Sequential(block(), ByHand(), ByHand(), nn.Softmax(-1))
    with pytest.warns(UserWarning) as caught:
        convert(model)
    assert len(caught) == 1 and caught[0].filename == __file__
    assert str(caught[0].message).endswith(
        ":\n  - 1 and 1 more (ByHand): it computes attention itself; register_converter can replace it"
    )
    assert "1 and 1 more (ByHand): left as it is: it computes attention itself" in describe(model)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        convert(model, skip=["1", "2"])
    assert "1 and 1 more (ByHand): skipped" in describe(model)


def test_a_warning_that_is_an_error_changes_nothing():
    model = nn.Sequential(block(), ByHand())
    with warnings.catch_warnings(), pytest.raises(UserWarning):
        warnings.simplefilter("error")
        convert(model)
    assert type(model[0].self_attn) is nn.MultiheadAttention


def test_skip_leaves_a_refused_module_and_all_inside_a_named_one(calls):
    model = nn.Sequential(block(), block(), OwnForward(8, 2, batch_first=True))
    with pytest.raises(UnsupportedError, match="OwnForward"):
        convert(model, "spy", skip="1")
    assert "skipped" not in describe(model)
    convert(model, "spy", skip=["1", "2"])(torch.randn(2, 3, 8))
    assert len(calls) == 1 and "1.self_attn (MultiheadAttention): skipped" in describe(model)
    convert(model, "naive", skip=["0", "2"])
    assert (model[0].self_attn.backend, model[1].self_attn.backend) == ("spy", "naive")
    assert "skipped" not in describe(restore(model))


def test_skip_must_name_something_and_leave_something():
    with pytest.raises(ValueError, match="did you mean 'self_attn'"):
        convert(block(), skip="selfattn")
    with pytest.raises(UnsupportedError, match="other than any that were skipped"):
        convert(block(), skip="self_attn")


def test_optimize_keeps_to_what_was_skipped():
    model = convert(nn.TransformerEncoder(block(), 2), skip="layers.0")
    with pytest.raises(UnsupportedError, match="convert was told to skip a part of it"):
        optimize(model)


def test_describe_tells_of_the_lost_nested_path_until_optimize():
    model = nn.TransformerEncoder(block(), 2)
    assert "nested" not in describe(model)
    assert "without torch's nested fast path" in describe(convert(model)) and "optimize(model)" in describe(model)
    assert "nested" not in describe(optimize(model))


@pytest.mark.parametrize("name", ["Llama", "WavLM"])
@pytest.mark.parametrize("skipped", ["layers.0", "layers.1"])
def test_a_transformers_layer_can_be_skipped(name, skipped, calls):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 20, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    speech = {"conv_dim": [8], "conv_stride": [4], "conv_kernel": [4], "num_conv_pos_embedding_groups": 2}
    config = getattr(transformers, f"{name}Config")(**sizes, num_attention_heads=2, **speech)
    original = randomised(getattr(transformers, f"{name}Model")(config)).eval()
    x = torch.randint(20, (2, 24)) if name == "Llama" else torch.randn(2, 24, dtype=torch.float64)
    is_real = (torch.arange(24) < torch.tensor([[24], [16]])).long()
    converted = convert(copy.deepcopy(original), "spy", skip=skipped)
    assert_alike(converted, original, lambda module: module(x, attention_mask=is_real)[0], tolerance=1e-5)
    assert len(calls) == 1
    assert_alike(restore(converted), original, lambda module: module(x, attention_mask=is_real)[0])


def test_a_registered_converter_replaces_the_module_in_place(calls):
    register_converter(ByHand, as_ours)
    original, x, seen = randomised(ByHand()).eval(), sequences(2, 5, 8), []
    converted = copy.deepcopy(original)
    parameters = list(converted.parameters())
    assert convert(converted, "spy") is converted and isinstance(converted, MultiHeadAttention)
    assert_alike(pickle.loads(pickle.dumps(converted)), original, lambda module: module(x), [x])
    assert len(calls) == 1 and set(converted.parameters()) == set(parameters)
    assert type(restore(converted)) is ByHand and converted.state_dict().keys() == original.state_dict().keys()
    converted.register_forward_hook(lambda *_: seen.append(1))
    torch.testing.assert_close(convert(converted)(x), original(x))
    assert seen == [1]


class Around(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.inner, self.layer = module, as_ours(module)

    def forward(self, x):
        return self.layer(x) - self.inner(x)


@pytest.mark.filterwarnings("error")
def test_a_replacement_may_hold_the_module_and_is_replaced_once():
    register_converter(ByHand, Around)
    shared, seen = ByHand().eval(), []
    shared.register_forward_hook(lambda *_: seen.append(1))
    model = convert(convert(nn.Sequential(shared, shared)), "naive")
    assert model[0] is model[1] and type(model[0].inner) is ByHand and model[0].layer.backend == "naive"
    assert shared(torch.randn(1, 3, 8)).abs().max() < 1e-6 and seen == [1]


def test_restore_refuses_a_replacement_with_weights_of_its_own():
    register_converter(ByHand, lambda module: MultiHeadAttention(8, 1))
    model = convert(nn.Sequential(block(), ByHand()))
    with pytest.raises(UnsupportedError, match=r"1 \(MultiHeadAttention\): a registered converter replaced it"):
        restore(model)
    assert model[0].self_attn.backend == "auto"


def half_done(module):
    del module.query
    raise KeyError("query")


@pytest.mark.parametrize(
    ("second", "other", "error"),
    [
        (half_done, block, KeyError),
        (lambda m: m, block, TypeError),
        (as_ours, lambda: OwnForward(8, 2), UnsupportedError),
    ],
)
def test_a_failure_undoes_the_replacements_before_it(second, other, error):
    functions = iter([as_ours, second])
    register_converter(ByHand, lambda module: next(functions)(module))
    model = nn.Sequential(ByHand(), ByHand(), other())
    keys = list(model.state_dict())
    with pytest.raises(error):
        convert(model)
    assert type(model[0]) is type(model[1]) is ByHand and list(model.state_dict()) == keys


def test_register_converter_checks_its_arguments():
    for cls, function in ((ByHand(), as_ours), (MultiHeadAttention, as_ours), (ByHand, None)):
        with pytest.raises(TypeError, match=r"cls must be|function must take"):
            register_converter(cls, function)

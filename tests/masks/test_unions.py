"""`|`, `Global` and `Packed(restart=True)` against their definitions."""

import pickle
import warnings

import pytest
import strategies
import torch
from contract import build_mask, check_backends, random_inputs, with_gradients
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import Definitions, error

from attnlayers import (
    ALiBi,
    BlockSparse,
    Causal,
    Chunked,
    Global,
    KVCache,
    MultiHeadAttention,
    Packed,
    Padding,
    RelPositionMultiHeadAttention,
    RotaryEmbedding,
    Window,
    attention,
)
from attnlayers.masks._lowered import Extent

pytestmark = pytest.mark.filterwarnings("ignore:the queries and the keys are packed apart")


@st.composite
def new_masks(draw):
    others = st.lists(st.sampled_from(["Union", "Global", "Chunked", "Window", "Causal", "Padding"]), max_size=2)
    first = draw(st.sampled_from([["Union"], ["Restart"], ["Restart", "Union"], ["Global"], ["Union", "Packed"]]))
    return draw(strategies.masks(draw(st.permutations(first + draw(others)))))


@settings(max_examples=400)
@given(new_masks())
def test_to_dense_follows_the_definitions(case):
    shape, parts = case
    mask = build_mask(parts, "cpu")
    visible = mask if isinstance(mask, torch.Tensor) else mask.to_dense(*shape[2:])
    assert torch.equal(visible.expand(shape), Definitions(*shape).visible(parts))


@settings(max_examples=60)
@given(case=new_masks())
def test_outputs_and_gradients_on_every_backend(device, case):
    (batch, heads, q_len, k_len), parts = case
    arguments = random_inputs(device, torch.float32, batch=batch, heads=heads, q_len=q_len, k_len=k_len)
    check_backends(with_gradients(arguments), parts)


@pytest.mark.parametrize("local", [("Causal", {}), ("Window", {"left": 9, "right": 2}), ("Chunked", {"size": 50})])
def test_sequences_that_restart_across_many_tiles(device, local):
    bounds = {"cu_seqlens": [0, 150, 150, 170, 400], "key_cu_seqlens": [0, 20, 90, 330, 500], "restart": True}
    arguments = random_inputs(device, torch.float32, batch=1, q_len=410, k_len=500)
    check_backends(with_gradients(arguments), [("Packed", bounds), local])


@settings(max_examples=200)
@given(strategies.masks(["Restart", "Window", "Chunked"]))
def test_no_bound_of_a_restarting_mask_decreases(case):
    """The backward kernels find each key's queries by a search."""
    shape, parts = case
    lowered = build_mask(parts, "cpu")._lower(Extent(*shape, torch.device("cpu")))
    assert lowered.dense is None and all((bound.diff() >= 0).all() for bound in lowered.rows)


def test_the_usual_patterns():
    def rows(mask):
        return ["".join(".x"[seen] for seen in row) for row in mask.to_dense(5, 5)[0, 0].tolist()]

    assert rows(Window(1, 1) | Global(1, 1)) == ["xxxxx", "xxx..", "xxxx.", "x.xxx", "x..xx"]
    assert rows(Causal() | Global(3)) == ["xxx..", "xxx..", "xxx..", "xxxx.", "xxxxx"]
    assert rows((Window(1, 0) | Global(1)) & Causal()) == ["x....", "xx...", "xxx..", "x.xx.", "x..xx"]
    assert rows(Window(0, 0) & Padding([3], side="left") | Global(1))[2:] == ["..x..", "..xx.", "..x.x"]
    assert rows(Packed([0, 2, 5], restart=True) & (Window(0, 0) | Global(1))) == [
        *("x....", "xx...", "..x..", "..xx.", "..x.x")
    ]


def test_nan_in_padding_stays_hidden_on_either_side(device):
    arguments, padding = random_inputs(device, torch.float32), Padding([11, 4], [9, 3])
    clean = attention(**arguments, mask=(Window(1, 1) | Global(6, 1)) & padding)
    for name, length in (("query", 3), ("key", 4), ("value", 4)):
        arguments[name][1, :, length:] = torch.nan
    for mask in (Window(1, 1) & padding | Global(6, 1), Window(1, 1) | padding & Global(6, 1)):
        assert torch.equal(attention(**arguments, mask=mask), clean)


@pytest.mark.parametrize("rotary", [False, True], ids=["relative", "rotary"])
def test_a_restarting_pack_equals_its_sequences_one_by_one(rotary):
    layer = MultiHeadAttention(16, 2, rotary=RotaryEmbedding(8)) if rotary else RelPositionMultiHeadAttention(16, 2)
    layer, mask = layer.double(), Chunked(2, 1) | Global(1)
    queries, keys = ([torch.randn(1, n, 16, dtype=torch.float64) for n in ns] for ns in ([3, 5, 2], [6, 5, 3]))
    packed = Packed([0, 3, 8, 10], [0, 6, 11, 14], restart=True)
    got = layer(torch.cat(queries, 1), torch.cat(keys, 1), mask=mask & packed, attn_bias=ALiBi(2))
    alone = [layer(query, key, mask=mask, attn_bias=ALiBi(2)) for query, key in zip(queries, keys, strict=True)]
    assert error(got, torch.cat(alone, 1)) < 1e-12


def test_positions_beside_sequences_that_are_packed_apart_warn():
    arguments = random_inputs("cpu", torch.float32, batch=1)
    with pytest.warns(UserWarning, match="restart=True"):
        attention(**arguments, mask=Packed([0, 3, 9], [0, 5, 11]) & Causal())
    with pytest.warns(UserWarning, match="restart=True"):
        attention(**arguments, mask=Packed([0, 3, 9], [0, 5, 11]), bias=ALiBi(2))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        attention(**arguments, mask=Packed([0, 3, 9], [0, 5, 11]) & Padding([10]))
        attention(**arguments, mask=Packed([0, 3, 9], [0, 3, 9]) & Causal())
        attention(**arguments, mask=Packed([0, 3, 9], [0, 5, 11], restart=True) & Causal())


@pytest.mark.parametrize(
    ("mask", "capacity", "rolling"),
    [((Window(2, 0) | Global(2)) & Causal(), 12, False), (Window(1, 0) | Chunked(3, 1) & Causal(), 5, True)],
    ids=["fixed", "rolling"],
)
@torch.no_grad()
def test_decoding_after_a_left_padded_prompt_equals_the_full_pass(device, mask, capacity, rolling):
    layer, x = MultiHeadAttention(32, 2, device=device), torch.randn(2, 11, 32, device=device)
    cache = KVCache(capacity, rolling=rolling)
    steps = [layer(x[:, :5], mask=mask & Padding([5, 3], side="left"), cache=cache)]
    got = torch.cat(steps + [layer(token, mask=mask, cache=cache) for token in x[:, 5:].split(1, 1)], 1)
    assert error(got[:1], layer(x[:1], mask=mask)) < 1e-5
    assert error(got[1:, 2:], layer(x[1:, 2:], mask=mask)) < 1e-5


def test_what_a_cache_cannot_do_is_refused():
    layer, x = MultiHeadAttention(8, 2), torch.randn(1, 4, 8)
    refused = [
        ((Window(2, 0) | Global(1)) & Window(3, 0), True, "forgets the first keys"),
        (Window(2, 0) | Causal(), True, "forgets old tokens"),
        (Window(2, 0) | Window(9, 0), True, "looks back 9 tokens"),
        (Causal() | BlockSparse(torch.ones(1, 1, 1, 1, dtype=torch.bool)), False, "BlockSparse mask cannot"),
        (Causal() | torch.ones(4, 4, dtype=torch.bool), False, "a column for each"),
        (Packed([0, 4], restart=True), False, "Packed mask cannot"),
    ]
    for mask, rolling, message in refused:
        with pytest.raises(ValueError, match=message):
            layer(x, mask=mask, cache=KVCache(8, rolling=rolling))


def test_bad_masks_are_named():
    arguments = random_inputs("cpu", torch.float32, batch=1)
    with pytest.raises(ValueError, match="keys must be at least 0"):
        Global(-1)
    with pytest.raises(ValueError, match="queries must be at least 0"):
        attention(**arguments, mask=Global(1, [-1]))
    with pytest.raises(ValueError, match="keys must have one entry per sample"):
        attention(**arguments, mask=Global([1, 2]))
    with pytest.raises(TypeError, match="restart must be a bool"):
        Packed([0, 3], restart=1)
    with pytest.raises(TypeError, match="mask must be bool"):
        Causal() | torch.ones(3, 3)
    with pytest.raises(ValueError, match="joined to another one"):
        attention(**arguments, mask=Packed([0, 3], restart=True) & Packed([0, 4], restart=True))
    with pytest.raises(ValueError, match="cannot find the diagonal"):
        BlockSparse.top_k(arguments["query"], arguments["key"], 1, mask=Causal() | Global(2))


def test_they_are_built_inside_a_compiled_graph_and_pickle():
    def masks(visible, bounds):
        return (Window(1, 1) | Global(2, 1)) & Packed(bounds, restart=True), visible | Causal(), Causal() | visible

    def run(arguments, *tensors):
        return [attention(**arguments, mask=mask) for mask in masks(*tensors)]

    torch.compiler.reset()
    arguments = random_inputs("cpu", torch.float32, batch=1)
    tensors = torch.rand(9, 11) < 0.3, torch.tensor([0, 4, 9])
    expected = [attention(**arguments, mask=mask) for mask in pickle.loads(pickle.dumps(masks(*tensors)))]
    torch.testing.assert_close(torch.compile(run, fullgraph=True, backend="eager")(arguments, *tensors), expected)

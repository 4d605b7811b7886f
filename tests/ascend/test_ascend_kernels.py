"""Our kernels' lowered code, run on the CPU by `attention` itself, against float64."""

import math

import pytest
import torch
from ascend_checks import blocks, check, every_block_shape, random_blocks
from contract import backend_results, build_mask, random_inputs, results, upstream_gradients, with_gradients
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import error, exact_attention
from strategies import Features, calls
from torch import bfloat16, float16, float32

from attnlayers import BlockSparse, Causal, Padding, TransformerEncoder, attention, set_backend
from attnlayers._validation import checked_call
from attnlayers.backends._registry import choose
from attnlayers.kernels.ascend import launch
from attnlayers.kernels.ascend.configurations import DIMS, DTYPES

pytestmark = pytest.mark.usefixtures("triton_device")
RATE = 0.3


def training_call(dtype, options=(), **shape):
    return with_gradients(random_inputs("cpu", dtype, **shape) | {"return_lse": True} | dict(options))


@every_block_shape
def test_every_block_shape(block_shape):
    rows, columns = block_shape
    arguments = training_call(bfloat16, batch=1, key_heads=1, q_len=rows + 37, k_len=2 * columns + 21)
    # The second head has an empty row of blocks, and neither head sees the middle keys from the first rows.
    got = check(arguments, [blocks([[[1, 0, 1], [0, 1, 0]], [[0, 0, 0], [1, 0, 1]]], block_shape)])
    assert not got["out"][0, 1, :rows].any() and not got["query"][0, 1, :rows].any()


@pytest.mark.parametrize("extras", [False, True], ids=["plain", "extras"])
@pytest.mark.parametrize("dim", DIMS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_configuration(dtype, dim, extras):
    options = {"sinks": torch.randn(2), "bias": torch.randn(1, 2, 140, 150).to(dtype) if extras else None}
    arguments = training_call(dtype, options, batch=1, key_heads=1, q_len=140, k_len=150, head_dim=dim)
    dense = [("Dense", {"visible": torch.rand(140, 150) < 0.7})] if extras else []
    check(arguments, [("Causal", {}), blocks([[[1, 1], [0, 1]], [[1, 0], [1, 1]]]), *dense])


@pytest.mark.parametrize(
    "features",
    [
        Features(float32, 32, 16),
        Features(float32, 16, 32, bias="qk", bias_dtype=bfloat16, block_sparse=True),
        Features(float32, 16, 16, bias="q", dense="k"),
        Features(bfloat16, 16, 16, bias="k", bias_dtype=float32, dense="qk"),
        Features(bfloat16, 16, 16, bias="", dense="q", block_sparse=True),
    ],
    ids=str,
)
@settings(max_examples=10)
@given(data=st.data())
def test_random_calls(features, data):
    arguments, parts = data.draw(calls(features, 200)).build("cpu")
    check(with_gradients(arguments), parts)


@pytest.mark.parametrize("block_shape", [(128, 128), (256, 128), (128, 384), (64, 64), (1000, 100), (2048, 2048)])
def test_a_layout_per_sample_with_a_window_and_padding(block_shape):
    parts = [
        random_blocks(2, 1, 400, 530, block_shape),
        ("Window", {"left": 150, "right": 20}),
        ("Padding", {"key_lengths": [530, 300], "query_lengths": [390, 400], "side": "left"}),
    ]
    check(training_call(float32, heads=1, q_len=400, k_len=530), parts)


@pytest.mark.parametrize(
    "part",
    [
        ("Causal", {}),
        ("Window", {"left": 40, "right": 40}),
        ("Chunked", {"size": 128, "left_chunks": 0}),
        ("Packed", {"cu_seqlens": [0, 128, 256, 384]}),
        blocks([[1, 0, 0], [1, 1, 1], [0, 1, 1]]),
    ],
    ids=lambda part: part[0],
)
def test_hidden_tiles_are_skipped(part):
    """A NaN would show in a product, even at a weight of 0. The first 128 queries see none of the last 128 keys."""

    def run(name, poisoned):
        arguments = random_inputs("cpu", float32, batch=1, heads=1, q_len=384, k_len=384)
        arguments[name][:, :, poisoned] = math.nan
        return backend_results("block_sparse", with_gradients(arguments) | {"mask": build_mask([part], "cpu")})

    got = run("value", slice(256, None))
    assert got["out"][:, :, :128].isfinite().all() and got["query"][:, :, :128].isfinite().all()
    got = run("query", slice(128))
    assert got["key"][:, :, 256:].isfinite().all() and got["key"][:, :, :128].isnan().all()


@pytest.mark.parametrize("side", ["left", "right"])
def test_nan_in_padding_reaches_nothing(side):
    mask = Padding([140, 0], [100, 150], side=side)
    hidden = ~mask.to_dense(150, 200)
    queries, keys = hidden.all(3)[..., None], hidden.all(2)[..., None]
    clean = training_call(float32, {"bias": torch.randn(2, 1, 150, 200), "sinks": torch.ones(2)}, q_len=150, k_len=200)
    padding = {"query": ~Padding([100, 150], side=side).to_dense(1, 150).mT, "key": keys, "value": keys, "bias": hidden}
    dirty = with_gradients(clean | {name: clean[name].masked_fill(where, math.nan) for name, where in padding.items()})
    upstream = upstream_gradients(clean)
    upstream["out"] = upstream["out"].masked_fill(queries, math.nan)
    got = backend_results("block_sparse", dirty | {"mask": mask}, upstream)
    expected = check(clean, [("Padding", {"key_lengths": [140, 0], "query_lengths": [100, 150], "side": side})])
    assert all(torch.equal(got[name], expected[name]) for name in expected)


def test_an_empty_row_ignores_nan_in_values_and_in_its_upstream_gradients():
    arguments = training_call(float32) | {"mask": Causal(-3)}
    upstream = {name: t.index_fill(2, torch.arange(3), math.nan) for name, t in upstream_gradients(arguments).items()}
    got = backend_results("block_sparse", arguments, upstream)
    assert (got["lse"][:, :, :3] == -math.inf).all() and not got["query"][:, :, :3].any()
    assert all(got[name].isfinite().all() for name in ("out", "query", "key", "value"))
    out, _ = attention(**arguments | {"value": arguments["value"] * math.nan}, backend="block_sparse")
    assert not out[:, :, :3].any() and out[:, :, 3:].isnan().all()


@pytest.mark.parametrize("bias_dtype", DTYPES, ids=str)
def test_the_lowest_bias_hides_a_key(bias_dtype):
    bias = torch.randn(9, 11).to(bias_dtype)
    bias[0], bias[1], bias[2, 1:] = torch.finfo(bias_dtype).min, -math.inf, torch.finfo(bias_dtype).min
    got = check(training_call(float32, {"bias": bias}))
    assert not got["out"][:, :, :2].any() and (got["lse"][:, :, :2] == -math.inf).all()


@pytest.mark.parametrize("level", [-1e9, 1e9, -3e38, 3e38])
def test_a_whole_row_of_any_other_bias_is_only_added(level):
    arguments = random_inputs("cpu", float32, batch=1, heads=1, q_len=2, k_len=70)
    arguments["query"].zero_()
    arguments = with_gradients(arguments | {"bias": torch.zeros(2, 70)})
    got = backend_results("block_sparse", with_gradients(arguments | {"bias": torch.full((2, 70), level)}))
    for name, unshifted in check(arguments).items():
        assert torch.equal(got[name], unshifted), name


def test_a_bias_that_is_constant_along_keys_has_no_gradient():
    arguments = random_inputs("cpu", bfloat16, q_len=300, k_len=6) | {"bias": torch.randn(1, 2, 1, 1).bfloat16()}
    assert not check(with_gradients(arguments))["bias"].any()


def test_a_bias_that_needs_no_gradient():
    arguments = random_inputs("cpu", float32, k_len=200) | {"bias": torch.randn(9, 200)}
    assert "bias" not in check(with_gradients(arguments, ["query", "key", "value"]))


def test_the_mask_may_change_before_backward():
    arguments, visible = training_call(float32), torch.rand(9, 11) < 0.5
    expected = check(arguments, [("Dense", {"visible": visible})])

    def attend_then_change(**arguments):
        outputs = attention(**arguments, mask=visible, backend="block_sparse")
        visible.logical_not_()
        return outputs

    assert torch.equal(results(attend_then_change, arguments)["key"], expected["key"])


def test_jobs_beyond_one_launch(triton_device, monkeypatch):
    monkeypatch.setattr(launch, "JOBS_PER_LAUNCH", 5)
    check(training_call(float32, heads=3, q_len=130), [("Causal", {"offset": [0, -70]})])
    assert len(triton_device.launches) == 3 + 2 * 5 + 3


def revealing_call(dtype=float32):
    """The values are the identity, so the output is the weights after dropout."""
    arguments = random_inputs("cpu", dtype, key_heads=1, q_len=130, k_len=128)
    return arguments | {"value": torch.eye(128, dtype=dtype).repeat(2, 1, 1, 1), "dropout_p": RATE}


def assert_one_draw_explains(got, arguments):
    kept = got["out"] != 0
    assert kept.float().mean().item() == pytest.approx(1 - RATE, abs=0.01)

    def formula(query, key, value, bias, return_lse):
        weights, lse = exact_attention(query, key, value.detach(), bias=bias)
        return (weights * kept / (1 - RATE)) @ value, lse

    tensors = {name: t.detach().double() for name, t in arguments.items() if isinstance(t, torch.Tensor)}
    exact = results(formula, with_gradients(tensors) | {"return_lse": True})
    assert got.keys() == exact.keys()
    for name, tensor in got.items():
        assert error(tensor, exact[name]) < 1e-5, name


@pytest.mark.parametrize("budget", [None, 1.0, 0.0], ids=["eager", "compiled", "recomputed"])
def test_backward_sees_dropouts_draw(budget):
    def attend(**arguments):
        return attention(**arguments, backend="block_sparse")

    arguments = with_gradients(revealing_call() | {"bias": torch.randn(130, 128), "return_lse": True})
    function = attend if budget is None else torch.compile(attend, fullgraph=True, backend="aot_eager")
    with torch._functorch.config.patch(activation_memory_budget=1.0 if budget is None else budget):
        assert_one_draw_explains(results(function, arguments), arguments)


def test_draws_follow_the_seed_and_are_independent():
    arguments = revealing_call()
    torch.manual_seed(1)
    first, second = (attention(**arguments, backend="block_sparse") != 0 for _ in range(2))
    torch.manual_seed(1)
    assert torch.equal(attention(**arguments, backend="block_sparse") != 0, first)
    signs = (first.double() - (1 - RATE)) / math.sqrt(RATE * (1 - RATE))
    others = [(second.double() - (1 - RATE)) / math.sqrt(RATE * (1 - RATE))]
    others += [signs.roll(1, dim) for dim in range(4)] + [signs.roll(64, 2), signs.roll(64, 3)]
    others += [signs.roll(1, 2) * signs.roll(1, 3) * signs.roll((1, 1), (2, 3))]  # the corners of a square
    for other in others:
        assert (signs * other).mean().abs() < 6 / math.sqrt(signs.numel())
    # A weak hash makes some rows alike, which no mean over all of them shows.
    rows = signs.flatten(0, 2)
    assert (rows @ rows.T).triu(1).abs().max() / 128 < 6 / math.sqrt(128)


def test_compiled_calls_equal_eager_ones_at_any_length():
    def attend(query, key, value, bias, sinks, lengths, return_lse):
        mask = Causal() & Padding(lengths) & layout
        return attention(query, key, value, mask=mask, bias=bias, sinks=sinks, return_lse=True, backend="block_sparse")

    layout = build_mask([blocks([[1, 1], [0, 1]])], "cpu")
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (130, 150):
        options = {"bias": torch.randn(length, length), "sinks": torch.randn(2), "lengths": torch.tensor([length, 70])}
        arguments = training_call(float32, options, key_heads=1, q_len=length, k_len=length, value_dim=8)
        got, expected = results(compiled, arguments), results(attend, arguments)
        assert all(torch.equal(got[name], expected[name]) for name in expected)


def test_the_operators_fakes_and_schemas_are_true():
    tensors = training_call(float32, {"bias": torch.randn(1, 1, 9, 11)}, key_heads=1, value_dim=8)
    call = checked_call(
        *(tensors[name] for name in ("query", "key", "value")), None, tensors["bias"], 0.25, 0, None, None, True
    )
    inputs = choose("block_sparse", call)[1].operands(call).flattened()
    operators, utilities = torch.ops.attnlayers, ("test_schema", "test_faketensor")
    report = torch.library.opcheck(operators._attention_train_v2, ("ascend", True, None, *inputs), test_utils=utilities)
    inputs = [t.detach() if torch.is_tensor(t) else t for t in inputs]
    out, lse, saved, seeds = operators._attention_train_v2("ascend", True, None, *inputs)
    inputs = ["ascend", None, saved, seeds, out, lse, True, False, False, *inputs]
    assert report == torch.library.opcheck(operators._attention_backward_v2, inputs, test_utils=utilities)
    assert set(report.values()) == {"SUCCESS"}


def test_an_encoder_trains_as_it_does_on_naive():
    encoder, x = TransformerEncoder(1, 32, 2, 32), torch.randn(2, 20, 32)
    gradients = []
    for backend in ("naive", "block_sparse"):
        set_backend(encoder, backend)
        loss = encoder(x, mask=Padding([20, 7]))[..., 0].sum()
        gradients.append(torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(encoder.parameters()))]))
    assert error(gradients[1], gradients[0].double()) < 1e-5


def test_float16_scores_do_not_overflow_before_they_are_scaled():
    arguments = random_inputs("cpu", float16, batch=1, heads=1, head_dim=64)
    arguments |= {name: torch.full_like(arguments[name], 40) for name in ("query", "key")}
    check(arguments)


def test_the_operator_of_release_0_1_still_runs():
    tensors = training_call(float32, {}, key_heads=1, value_dim=8)
    heads, layout = [tensors[name] for name in ("query", "key", "value")], torch.ones(1, 1, 1, 1, dtype=torch.bool)
    blocks = BlockSparse(layout)._layout.listed
    masks = (None, torch.zeros(2, 9).long(), torch.full((2, 9), 7), *blocks.by_query[:2], *blocks.by_key[:2], 128, 128)
    got = torch.ops.attnlayers._ascend_forward(*heads, None, None, *masks, 0.25, 0.0)[0]
    expected = attention(*heads, mask=Padding([7, 7]), scale=0.25, backend="naive")
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), heads) for out in (got, expected)))

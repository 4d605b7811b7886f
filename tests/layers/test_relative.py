"""`RelPositionMultiHeadAttention` against its formula in float64, whole and in blocks."""

import copy
import math
import sys

import pytest
import strategies
import torch
from contract import build_mask
from hypothesis import given, settings
from hypothesis import strategies as st
from layer_checks import route, take_blocks  # noqa: F401
from reference import Definitions, error, error_bound, exact_attention
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from attnlayers import (
    Backend,
    Causal,
    Chunked,
    KVCache,
    Padding,
    RelPositionMultiHeadAttention,
    UnsupportedError,
    Window,
    available_backends,
    compare_backends,
)
from attnlayers.backends import _registry
from attnlayers.backends._registered import Registered


def random_layer(*sizes, **options):
    layer = RelPositionMultiHeadAttention(*sizes, **options)
    torch.nn.init.normal_(layer.pos_bias_u)
    torch.nn.init.normal_(layer.pos_bias_v)
    return layer


def formula(layer, query, key=None, *, visible=None, attn_bias=None):
    """One sinusoid for each pair of a query and a key."""
    key = query if key is None else key
    q_len, k_len, width = query.shape[1], key.shape[1], layer.embed_dim
    q, k, v = (
        projection(x).unflatten(2, (-1, layer.head_dim)).transpose(1, 2)
        for projection, x in ((layer.q_proj, query), (layer.k_proj, key), (layer.v_proj, key))
    )
    distance = (torch.arange(q_len)[:, None] + k_len - q_len - torch.arange(k_len)).double()
    waves = [(torch.cos if n % 2 else torch.sin)(distance / 10000 ** (n // 2 * 2 / width)) for n in range(width)]
    positions = layer.pos_proj(torch.stack(waves, 2)).unflatten(2, (-1, layer.head_dim))
    bias = torch.einsum("bhid,ijhd->bhij", q + layer.pos_bias_v[:, None], positions) / math.sqrt(layer.head_dim)
    bias = bias if attn_bias is None else bias + attn_bias
    out, _ = exact_attention(q + layer.pos_bias_u[:, None], k, v, visible=visible, bias=bias)
    return layer.out_proj(out.transpose(1, 2).flatten(2))


def results(function, layer, inputs):
    """The output, then the gradients of the inputs and of the parameters."""
    inputs = [tensor.detach().to(layer.pos_bias_u).requires_grad_() for tensor in inputs]
    out = function(layer, *inputs)
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    return [tensor.cpu() for tensor in (out, *torch.autograd.grad(out, [*inputs, *layer.parameters()], upstream))]


def exact(function, layer, inputs):
    return results(function, copy.deepcopy(layer).to("cpu", torch.float64), inputs)


def errors(got, expected):
    return [error(*pair) for pair in zip(got, expected, strict=True)]


@settings(max_examples=50)
@given(st.data())
def test_any_mask_and_bias_on_every_backend_whole_and_in_blocks(data):
    names = st.lists(st.sampled_from([*strategies.INTERVAL_MASKS, "Dense", "BlockSparse"]), max_size=3)
    shape, parts = data.draw(strategies.masks(data.draw(names)))
    batch, heads, q_len, k_len = shape
    width, key_heads = data.draw(st.sampled_from([6, 7])), data.draw(st.sampled_from([heads, 1]))
    torch.manual_seed(0)
    layer = random_layer(width, heads, num_kv_heads=key_heads, head_dim=4, dtype=torch.float64)
    inputs = [torch.randn(batch, q_len, width), torch.randn(batch, k_len, width)]
    if spans := data.draw(st.sampled_from([None, "qk", "k"])):
        inputs.append(torch.randn(data.draw(strategies.plane_shapes(spans, shape))))
    visible, mask = Definitions(*shape).visible(parts), build_mask(parts, "cpu")
    expected = exact(lambda m, q, k, b=None: formula(m, q, k, visible=visible, attn_bias=b), layer, inputs)
    for height in (None, data.draw(st.sampled_from([4, 3, 8, 32]))):
        with pytest.MonkeyPatch.context() as patch:
            if height:
                take_blocks(patch, height)
            for layer.backend in available_backends("cpu"):
                got = results(lambda m, q, k, b=None: m(q, k, mask=mask, attn_bias=b), layer, inputs)
                assert max(errors(got, expected)) < 1e-12, (layer.backend, height)


@pytest.mark.parametrize("height", [None, 80], ids=["whole", "blocks"])
@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "bfloat16"])
def test_rounding_errors_on_every_backend(device, monkeypatch, height, autocast):
    if height:
        take_blocks(monkeypatch, height)
    layer, inputs = random_layer(32, 2, device=device), [torch.randn(2, 151, 32)]
    parts = [
        ("Window", {"left": 70, "right": 30}),
        ("Padding", {"key_lengths": [151, 90], "query_lengths": [151, 90]}),
    ]
    visible, mask = Definitions(2, 2, 151, 151).visible(parts), build_mask(parts, device)
    expected = exact(lambda m, x: formula(m, x, visible=visible), layer, inputs)

    def errors_of(backend):
        layer.backend = backend
        run = torch.autocast(device, torch.bfloat16, enabled=autocast)(lambda m, x: m(x, mask=mask))
        return errors(results(run, layer, inputs), expected)

    # The key bias's gradient is 0, so all of it is rounding error: take the worst of naive's as the yardstick.
    bound = error_bound([torch.bfloat16 if autocast else torch.float32], max(errors_of("naive")))
    for backend in ["auto", "sdpa", "block_sparse"]:
        assert max(errors_of(backend)) <= bound, backend


def test_a_long_input_in_real_blocks():
    layer, inputs = random_layer(4, 1, dtype=torch.float64), [torch.randn(1, 600, 4)]
    visible = Definitions(1, 1, 600, 600).Chunked(50, 3)
    got = results(lambda m, x: m(x, mask=Chunked(50, 3)), layer, inputs)
    assert max(errors(got, exact(lambda m, x: formula(m, x, visible=visible), layer, inputs))) < 1e-12


class Work(TorchDispatchMode):
    """The largest tensor that any op makes."""

    largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        sizes = [t.numel() for t in (out if isinstance(out, (tuple, list)) else [out]) if isinstance(t, torch.Tensor)]
        self.largest = max([self.largest, *sizes])
        return out


class Counting(Backend):
    def __init__(self):
        self.scores = []

    def refusals(self, call):
        return []

    def run(self, call):
        self.scores.append(call.bias.numel())
        return _registry.BACKENDS["sdpa"].run(call)


@pytest.mark.parametrize("mask", [None, Window(20, 9), Chunked(16, 2) & Padding([700])], ids=str)
def test_memory_is_linear_and_so_is_work_under_a_local_mask(monkeypatch, mask):
    def measure(length):
        monkeypatch.setitem(_registry.BACKENDS, "counting", Registered(counter := Counting()))
        with Work() as work:
            random_layer(4, 1, backend="counting")(torch.randn(1, length, 4), mask=mask).sum().backward()
        return max(work.largest, *counter.scores), sum(counter.scores)

    (short_peak, short_work), (long_peak, long_work) = measure(1024), measure(2048)
    assert long_peak <= 2.01 * short_peak
    assert long_work == 2 * 2048**2 if mask is None else long_work < 2.1 * short_work


@pytest.mark.usefixtures("route")
def test_unlimited_distances_and_far_offsets():
    layer, x = random_layer(8, 2), torch.randn(1, 9, 8)
    torch.testing.assert_close(layer(x, mask=Window(sys.maxsize, sys.maxsize)), layer(x))
    for blind in (Causal(-sys.maxsize), Window(3, 3, sys.maxsize)):
        assert torch.equal(layer(x, mask=blind), layer.out_proj.bias.expand_as(x))


@pytest.mark.parametrize("backend", ["naive", "sdpa", "block_sparse"])
@pytest.mark.usefixtures("route")
def test_nan_in_padding_reaches_no_output_and_no_input_gradient(backend):
    layer, x = random_layer(8, 2, backend=backend), torch.randn(2, 9, 8)
    mask = Window(2, 1) & Padding([9, 4], [9, 4])
    clean = results(lambda m, x: m(x, mask=mask), layer, [x])
    x[1, 4:] = math.nan
    torch.testing.assert_close(results(lambda m, x: m(x, mask=mask), layer, [x])[:2], clean[:2])


@pytest.mark.usefixtures("route")
def test_a_bias_of_finfo_min_still_hides():
    layer, x = random_layer(8, 2), torch.randn(1, 9, 8)
    bias = torch.full((9, 9), torch.finfo(torch.float16).min, dtype=torch.float16)
    assert torch.equal(layer(x, attn_bias=bias), layer.out_proj.bias.expand_as(x))


@pytest.mark.usefixtures("route")
def test_weights_give_the_output():
    layer, x = random_layer(8, 2), torch.randn(2, 9, 8)
    out, weights = layer(x, mask=Window(2, 1), need_weights=True)
    mixed = weights @ layer.v_proj(x).unflatten(2, (2, 4)).transpose(1, 2)
    torch.testing.assert_close(layer.out_proj(mixed.transpose(1, 2).flatten(2)), out)
    torch.testing.assert_close(out, layer(x, mask=Window(2, 1)))


@pytest.mark.parametrize("backend", ["auto", "naive", "sdpa", "block_sparse"])
def test_backward_sees_the_dropout_of_forward_in_blocks(device, monkeypatch, backend):
    take_blocks(monkeypatch, 4)
    layer = random_layer(32, 2, dropout=0.5, bias=False, backend=backend, device=device)
    x, value = torch.randn(2, 2, 11, 32, device=device)
    value.requires_grad_()
    for run in (layer, lambda *inputs: checkpoint(layer, *inputs, use_reentrant=False)):
        # The output is linear in the value, so this holds only if both passes drop the same weights.
        out, upstream = run(x, x, value), torch.randn_like(x)
        (gradient,) = torch.autograd.grad(out, value, upstream)
        torch.testing.assert_close((gradient * value).sum(), (out * upstream).sum(), atol=1e-3, rtol=1e-3)
    assert not torch.equal(layer(x), layer(x))
    torch.testing.assert_close(*(torch.manual_seed(3) and layer(x) for _ in range(2)))
    torch.testing.assert_close(layer.eval()(x), layer(x))


def test_backward_in_blocks_leaves_the_generator_alone(monkeypatch):
    take_blocks(monkeypatch, 4)
    out = random_layer(8, 2, dropout=0.5)(torch.randn(1, 9, 8))
    state = torch.get_rng_state()
    out.sum().backward()
    assert torch.equal(torch.get_rng_state(), state)


def test_other_derivatives_are_right_or_refused_in_blocks(monkeypatch):
    layer, (x, tangent) = random_layer(8, 2, backend="naive"), torch.randn(2, 1, 9, 8)
    expected = torch.func.jvp(layer, (x,), (tangent,))[1]
    take_blocks(monkeypatch, 4)
    torch.testing.assert_close(torch.func.jvp(layer, (x,), (tangent,))[1], expected)
    with forward_ad.dual_level():
        torch.testing.assert_close(forward_ad.unpack_dual(layer(forward_ad.make_dual(x, tangent))).tangent, expected)
    (gradient,) = torch.autograd.grad(layer(x.requires_grad_()).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        gradient.sum().backward()


@pytest.mark.usefixtures("route")
def test_inference_mode_and_masks_made_in_it():
    layer, x = random_layer(8, 2), torch.randn(2, 9, 8)
    with torch.inference_mode():
        mask = Padding([9, 4]) & (torch.rand(9, 9) < 0.8)
        expected = layer(x, mask=mask)
    torch.testing.assert_close(results(lambda m, x: m(x, mask=mask), layer, [x])[0], expected)


@pytest.mark.usefixtures("route")
def test_bad_calls_are_named():
    layer, x = random_layer(8, 2), torch.randn(2, 9, 8)
    with pytest.raises(ValueError, match="key_lengths must lie between 0 and the sequence length, 9"):
        layer(x, mask=Padding([9, 10]))
    with pytest.raises(ValueError, match="bias must broadcast"):
        layer(x, attn_bias=torch.zeros(1, 3, 9, 9))
    with pytest.raises(TypeError, match="mask must be bool"):
        layer(x, mask=torch.ones(9, 9))
    layer.backend = "cutlass"
    with pytest.raises(UnsupportedError, match="cutlass"):
        layer(x)


@pytest.mark.usefixtures("route")
def test_compare_backends():
    comparison = compare_backends(random_layer(8, 2), torch.randn(2, 9, 8), mask=Window(2, 2))
    errors = [row.error for row in comparison.rows if row.error is not None]
    assert len(errors) >= 3 and max(errors) < 1e-5


STREAMS = {
    "causal": (Causal(), 40, False),
    "chunks": (Chunked(4, 1), 40, False),
    "rolling_chunks": (Chunked(4, 2), 11, True),
    "rolling_window": (Window(5, 0), 5, True),
}


@pytest.mark.parametrize("side", [None, "right", "left"])
@pytest.mark.parametrize("stream", STREAMS)
@pytest.mark.usefixtures("route")
def test_streaming_equals_the_full_pass(device, stream, side):
    mask, capacity, rolling = STREAMS[stream]
    layer, x = random_layer(32, 2, device=device), torch.randn(2, 28, 32, device=device)
    cache, expected = KVCache(capacity, rolling=rolling), layer(x, mask=mask)
    done = [0, 0]
    for counts in [(8, 4), (4, 0), (4, 8), (8, 8)] if side else [(8, 8), (4, 4), (16, 16)]:
        size = max(counts)
        places = [slice(size - count, size) if side == "left" else slice(count) for count in counts]
        chunk = torch.full((2, size, 32), math.nan, device=device)
        for sample, count in enumerate(counts):
            chunk[sample, places[sample]] = x[sample, done[sample] : done[sample] + count]
        with torch.no_grad():
            out = layer(chunk, mask=mask & Padding(counts, side=side) if side else mask, cache=cache)
        for sample, count in enumerate(counts):
            assert error(out[sample, places[sample]], expected[sample, done[sample] : done[sample] + count]) < 1e-5
            done[sample] += count


@pytest.mark.usefixtures("route")
def test_gradients_with_a_table_for_each_sample():
    def cached(layer, x):
        return layer(x, mask=Window(3, 0) & Padding([9, 5], [9, 5]), cache=KVCache(12))

    layer, inputs = random_layer(8, 2, dtype=torch.float64), [torch.randn(2, 9, 8)]
    visible = Definitions(2, 2, 9, 9).visible([("Window", {"left": 3, "right": 0})])
    visible &= Definitions(2, 2, 9, 9).Padding([9, 5], [9, 5])
    expected = exact(lambda m, x: formula(m, x, visible=visible), layer, inputs)
    assert max(errors(results(cached, layer, inputs), expected)) < 1e-12


@pytest.mark.parametrize("rolling", [False, True])
@torch.no_grad()
def test_a_streaming_step_compiles(rolling):
    torch.compiler.reset()
    layer, x, mask = random_layer(8, 2), torch.randn(2, 20, 8), Chunked(4, 1)
    cache, compiled = KVCache(20, rolling=rolling), torch.compile(layer, fullgraph=True, backend="eager")
    outputs = [layer(x[:, :4], mask=mask, cache=cache), compiled(x[:, 4:8], mask=mask, cache=cache)]
    with torch.compiler.set_stance("fail_on_recompile"):
        outputs += [compiled(chunk, mask=mask, cache=cache) for chunk in x[:, 8:].split(4, 1)]
    torch.testing.assert_close(torch.cat(outputs, 1), layer(x, mask=mask))


def test_cached_cross_attention_is_refused():
    with pytest.raises(ValueError, match="self-attention only"):
        random_layer(8, 2)(torch.randn(1, 2, 8), torch.randn(1, 5, 8), cache=KVCache(8))


class Local(torch.nn.Module):
    def __init__(self, mask, **options):
        super().__init__()
        self.layer, self.mask = random_layer(32, 2, **options), mask
        self.pos_bias_u = self.layer.pos_bias_u

    def forward(self, x, lengths):
        return self.layer(x, mask=self.mask & Padding(lengths, lengths))


def test_one_graph_serves_every_length(device):
    torch.compiler.reset()
    model = Local(Window(20, 9) & Chunked(16, 1), device=device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, length in enumerate([37, 5, 21, 600]):
        x, lengths = torch.randn(3, length, 32), torch.tensor([length, 3, length - 1], device=device)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            got = results(lambda m, x, lengths=lengths: compiled(x, lengths), model, [x])
        assert max(errors(got, results(lambda m, x, lengths=lengths: m(x, lengths), model, [x]))) < 1e-4


def test_a_compiled_layer_keeps_one_dropout_draw():
    torch.compiler.reset()
    layer = random_layer(8, 2, dropout=0.5, bias=False)
    layer = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    x, value = torch.randn(3, 11, 8), torch.randn(3, 11, 8, requires_grad=True)
    out, upstream = layer(x, x, value), torch.randn_like(x)
    (gradient,) = torch.autograd.grad(out, value, upstream)
    torch.testing.assert_close((gradient * value).sum(), (out * upstream).sum(), atol=1e-4, rtol=1e-4)
    assert not torch.equal(layer(x, x, value), out)


@pytest.mark.parametrize("longest", [None, 300])
def test_export_with_a_dynamic_length(longest):
    model = Local(Window(20, 9), backend="sdpa").eval()
    shapes = {"x": {1: torch.export.Dim("length", min=2, max=longest)}, "lengths": None}
    program = torch.export.export(model, (torch.randn(2, 37, 32), torch.tensor([37, 9])), dynamic_shapes=shapes)
    assert ("attnlayers" in program.graph_module.code) == (longest is None)
    for length in (4, 300):
        inputs = torch.randn(2, length, 32), torch.tensor([3, length])
        torch.testing.assert_close(program.module()(*inputs), model(*inputs))

"""KVCache: whatever the steps, the result is the full pass's."""

import copy
import functools
import pickle
import runpy
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from cache_checks import Launches, as_on_a_device
from contract import needs_cuda
from example_scripts import EXAMPLES
from hypothesis import given, settings
from hypothesis import strategies as st
from layer_checks import every_backend, exactly, language_model
from reference import error
from torch.utils.checkpoint import checkpoint

from attnlayers import (
    Backend,
    BlockSparse,
    Causal,
    Chunked,
    KVCache,
    MultiHeadAttention,
    Packed,
    Padding,
    RotaryEmbedding,
    TransformerEncoder,
    Window,
    available_backends,
    compare_backends,
)
from attnlayers.backends._registered import Registered
from attnlayers.backends._registry import BACKENDS
from attnlayers.cache import _room, _step

LogDistanceAttention = runpy.run_path(str(EXAMPLES / "subclass_alibi.py"))["LogDistanceAttention"]


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def in_steps(model, x, sizes, cache, *memory, **options):
    return torch.cat([model(part, *memory, cache=cache, **options) for part in x.split(sizes, 1)], 1)


def ragged_steps(model, x, steps, cache, mask=None):
    """Each step is its width, each sample's number of real tokens, and the side that NaN pads them on."""
    outputs, done = [[] for _ in x], [0] * len(x)
    for width, counts, side in steps:
        spans = [slice(count) if side == "right" else slice(width - count, width) for count in counts]
        tokens = x.new_full((len(x), width, x.shape[2]), torch.nan)
        for sample, count in enumerate(counts):
            tokens[sample, spans[sample]] = x[sample, done[sample] : done[sample] + count]
        padding = Padding(counts, counts if width % 2 else None, side)
        step_mask = mask if min(counts) == width else padding if mask is None else mask & padding
        positions = cache.positions(tokens, step_mask)
        out = model(tokens, mask=step_mask, cache=cache)
        for sample, count in enumerate(counts):
            assert positions[sample, spans[sample]].tolist() == list(range(done[sample], done[sample] + count))
            assert positions[sample].sum() == positions[sample, spans[sample]].sum()
            outputs[sample].append(out[sample, spans[sample]])
            done[sample] += count
        assert cache.lengths.tolist() == done
    return [torch.cat(parts) for parts in outputs]


@st.composite
def ragged_step(draw):
    width = draw(st.integers(0, 6))
    counts = draw(st.just([width] * 2) | st.lists(st.integers(0, width), min_size=2, max_size=2))
    return width, counts, draw(st.sampled_from(["left", "right"]))


@settings(max_examples=40)
@given(
    steps=st.lists(ragged_step(), min_size=2, max_size=5),
    setting=st.sampled_from(
        [
            (None, None),
            (Window(2, 0), None),
            (Chunked(3, 1), None),
            (Window(3, 0), 3),
            (Chunked(2, 1), 3),
            (Chunked(3, 0), 7),
        ]
    ),
    pretend=st.booleans(),
    subclass=st.booleans(),
)
def test_any_steps_equal_the_full_pass_on_every_backend(device, steps, setting, pretend, subclass):
    torch.manual_seed(0)
    (mask, history), model = setting, language_model(device)
    if subclass and device == "cpu":
        model.layers[0].self_attn = LogDistanceAttention(32, 2, device)
    longest = max(1, *map(sum, zip(*(counts for _, counts, _ in steps), strict=True)))
    x = torch.randn(2, longest, 32, device=device)
    exact = exactly(model, x, mask=mask)
    for model.backend in available_backends(device):
        cache = KVCache(history or longest, rolling=history is not None)
        with as_on_a_device(pretend):
            for got, expected in zip(ragged_steps(model, x, steps, cache, mask), exact, strict=True):
                assert error(got, expected[: len(got)]) < 1e-5, model.backend


@pytest.mark.parametrize("rolling", [False, True])
def test_an_encoder_streams_whole_chunks_and_a_ragged_end(device, rolling):
    encoder = TransformerEncoder(2, 32, 2, 16, rotary=RotaryEmbedding(16), device=device)
    x, lengths, mask = torch.randn(2, 22, 32, device=device), [22, 9], Chunked(4, 1)
    exact = exactly(encoder, x, mask=mask & Padding(lengths))
    steps = [(8, [8, 8], "right"), (4, [4, 1], "right"), (4, [4, 0], "right"), (8, [6, 0], "right")]
    for encoder.backend in every_backend(device):
        outputs = ragged_steps(encoder, x, steps, KVCache(7 if rolling else 22, rolling=rolling), mask)
        assert max(error(outputs[n], exact[n, :length]) for n, length in enumerate(lengths)) < 1e-5


@pytest.mark.parametrize("autocast", [False, True])
def test_16_bit_decoding_over_several_tiles(device, autocast):
    stored = torch.float32 if autocast else torch.bfloat16
    model = language_model(device, 1, head_dim=64, qk_norm=True, dtype=stored)
    x, errors = torch.randn(2, 304, 32, device=device, dtype=stored), {}
    exact = exactly(model, x)
    for model.backend in every_backend(device):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            steps = [(300, [300, 131], "left"), (1, [1, 1], "left"), (3, [3, 3], "left")]
            outputs = ragged_steps(model, x, steps, KVCache(700))
        errors[model.backend] = max(error(out, exact[n, : len(out)]) for n, out in enumerate(outputs))
    eps = torch.finfo(torch.bfloat16).eps
    assert errors["naive"] < 4 * eps and max(errors.values()) <= 2 * errors["naive"] + 2 * eps, errors


def test_blocks_called_one_by_one_with_masks_of_their_own():
    blocks, x, cache = language_model().layers, torch.randn(2, 6, 32), KVCache(6)

    def model(x, cache=None):
        return blocks[1](blocks[0](x, mask=Window(1, 0), cache=cache), cache=cache)

    assert error(in_steps(model, x, 2, cache), model(x)) < 1e-5 and cache.lengths.tolist() == [6, 6]


def test_a_window_added_by_a_subclass_gets_the_positions():
    class Local(MultiHeadAttention):
        def attend(self, *heads, mask, **options):
            return super().attend(*heads, mask=Window(2, 0) & mask, **options)

    layer, x = Local(8, 2), torch.randn(2, 7, 8)
    for cache in (KVCache(9), KVCache(2, rolling=True)):
        with as_on_a_device():
            assert error(in_steps(layer, x, 2, cache, mask=Causal()), layer(x, mask=Causal())) < 1e-6


def test_tensor_masks_biases_offsets_and_weights_use_absolute_positions():
    layer, x, cache = MultiHeadAttention(8, 2), torch.randn(2, 6, 8), KVCache(8)
    visible, bias = torch.rand(6, 8) < 0.7, torch.randn(1, 2, 6, 8)
    exact, exact_weights = layer(x, mask=visible[:, :6] & Causal(-1), attn_bias=bias[..., :6], need_weights=True)
    for start in (0, 2, 4):
        rows = slice(start, start + 2)
        mask = visible[rows] & Causal(start - 1)
        out, weights = layer(x[:, rows], mask=mask, attn_bias=bias[:, :, rows], cache=cache, need_weights=True)
        assert error(out, exact[:, rows]) < 1e-6 and error(weights[..., :6], exact_weights[:, :, rows]) < 1e-6
    _, weights = layer(x[:, :1], cache=cache, need_weights=True)
    assert weights.shape == (2, 2, 1, 8) and (weights[..., :7] > 0).all() and not weights[..., 7].any()


def count_calls(module):
    calls = []
    module.register_forward_hook(lambda module, inputs, out: calls.append(inputs[0].shape[1]))
    return calls


def test_memory_is_projected_once_and_again_when_it_is_another_tensor(device):
    model, cache = language_model(device, cross_attention=True), KVCache(6)
    x, (memory, other) = torch.randn(2, 6, 32, device=device), torch.randn(2, 2, 9, 32, device=device)
    options = {"memory_mask": Padding([9, 4]) & Window(3, 3, offset=0)}
    exact = [exactly(model, x, source, **options) for source in (memory, other)]
    calls = count_calls(model.layers[1].cross_attn.k_proj)
    for model.backend in every_backend(device):
        for source, expected in zip((memory, other), exact, strict=True):
            cache.reset()
            calls.clear()
            out = in_steps(model, x, [3, 1, 2], cache, source, memory_mask=Padding([9, 4]) & Window(3, 3))
            assert error(out, expected) < 1e-5 and calls == [9]

    one = language_model(device, 1, cross_attention=True)
    one(x[:, :3], memory, cache=(cache := KVCache(6)))
    assert error(one(x[:, 3:], other, cache=cache), exactly(one, x, other)[:, 3:]) < 1e-5


def test_memory_that_changed_in_place_is_not_reused():
    model, cache = language_model("cpu", cross_attention=True), KVCache(6)
    x, memory = torch.randn(2, 2, 32), torch.randn(2, 9, 32).add_(1).add_(1)
    model(x[:, :1], memory, cache=cache)
    twin, twins_memory, twins_cache = copy.deepcopy((model, memory, cache))
    assert error(twin(x[:, 1:], twins_memory, cache=twins_cache), exactly(model, x, memory)[:, 1:]) < 1e-5
    memory.neg_()
    with pytest.raises(ValueError, match="changed in place"):
        model(x[:, 1:], memory, cache=cache)
    cache.reset()
    assert error(model(x, memory, cache=cache), exactly(model, x, memory)) < 1e-5


def test_a_project_override_still_shapes_the_queries_of_cached_cross_attention():
    class Sharper(MultiHeadAttention):
        def project(self, *inputs):
            query, key, value = super().project(*inputs)
            return 3 * query, 2 * key, value

    layer, x, memory = Sharper(8, 2), torch.randn(2, 6, 8), torch.randn(2, 9, 8)
    exact, calls = layer(x, memory), count_calls(layer.k_proj)
    assert error(in_steps(layer, x, 2, KVCache(1), memory), exact) < 1e-6 and sum(calls) == 9


@pytest.mark.parametrize("rolling", [False, True])
@pytest.mark.parametrize("indices", [[2, 0, 0], [1, 1, 2, 0], [2]])
def test_reordered_beams_continue_their_parents(device, rolling, indices):
    model, cache = language_model(device, cross_attention=True), KVCache(6, rolling=rolling)
    x, memory, lengths = torch.randn(3, 4, 32, device=device), torch.randn(3, 5, 32, device=device), [4, 1, 3]
    model(x, memory, mask=Window(4, 0) & Padding(lengths), cache=cache)
    cache.reorder(torch.tensor(indices, device=device))
    new = torch.randn(len(indices), 2, 32, device=device)
    out = model(new, memory if len(indices) == 3 else memory[indices], mask=Window(4, 0), cache=cache)
    for beam, parent in enumerate(indices):
        whole = torch.cat([x[parent, : lengths[parent]], new[beam]])[None]
        assert error(out[beam], exactly(model, whole, memory[parent][None], mask=Window(4, 0))[0, -2:]) < 1e-5


@pytest.mark.parametrize("pretend", [False, True])
def test_truncated_tokens_leave_no_trace_and_free_their_room(device, pretend):
    model, x, cache = language_model(device), torch.randn(2, 6, 32, device=device), KVCache(6)
    with as_on_a_device(pretend):
        model(x[:, :4], cache=cache)
        model(torch.full_like(x[:, :2], torch.nan), cache=cache)
        cache.truncate([4, 2])
        out = model(torch.stack([x[0, 4:], x[1, 2:4]]), cache=cache)
    exact = exactly(model, x)
    assert error(out, torch.stack([exact[0, 4:], exact[1, 2:4]])) < 1e-5
    cache.truncate(5)
    assert cache.lengths.tolist() == [5, 4]


@pytest.mark.parametrize("rolling", [False, True])
def test_one_sample_starts_afresh_while_the_other_goes_on(device, rolling):
    model, x, cache = language_model(device), torch.randn(2, 6, 32, device=device), KVCache(6, rolling=rolling)
    with torch.inference_mode():
        model(torch.stack([x[0, :3], x[1, :3] * torch.nan]), mask=Window(4, 0), cache=cache)
    cache.reset([1])
    out, exact = (
        model(torch.stack([x[0, 3:], x[1, :3]]), mask=Window(4, 0), cache=cache),
        exactly(model, x, mask=Window(4, 0)),
    )
    assert error(out, torch.stack([exact[0, 3:], exact[1, :3]])) < 1e-5


def test_a_deep_copy_serves_the_same_model_and_shares_no_state():
    model, x, memory = language_model(cross_attention=True), torch.randn(2, 6, 32), torch.randn(2, 5, 32)
    model(x[:, :3], memory, cache=(cache := KVCache(6)))
    twin, (other_model, other) = copy.deepcopy(cache), copy.deepcopy((model, cache))
    model(torch.randn(2, 3, 32), memory, cache=cache)
    for stack, copied in [(model, twin), (other_model, other)]:
        assert error(stack(x[:, 3:], memory, cache=copied), model(x, memory)[:, 3:]) < 1e-5
    with pytest.raises(TypeError, match="deepcopy"):
        pickle.dumps(cache)


@pytest.mark.parametrize("rolling", [False, True])
def test_gradients_reach_the_tokens_of_their_own_call(rolling):
    model, x, cache = language_model(), torch.randn(2, 6, 32), KVCache(6, rolling=rolling)
    with torch.enable_grad():
        parts = [part.requires_grad_() for part in x.split(2, 1)]
        outputs = [model(part, mask=Window(3, 0), cache=cache) for part in parts]
        upstream = torch.randn(2, 2, 32)
        earlier, own = torch.autograd.grad(outputs[1], parts[:2], upstream, allow_unused=True)
        whole = model(torch.cat(parts, 1), mask=Window(3, 0))
        (exact,) = torch.autograd.grad(whole[:, 2:4], parts[1], upstream)
    assert earlier is None and error(own, exact) < 1e-5 and error(torch.cat(outputs, 1), whole) < 1e-5


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_is_refused_before_it_repeats_a_step(device, reentrant):
    model, x, cache = language_model(device), torch.randn(2, 2, 32, device=device), KVCache(4, rolling=True)
    with torch.enable_grad(), pytest.raises(ValueError, match="checkpointing"):
        step = functools.partial(model, mask=Window(3, 0), cache=cache)
        checkpoint(step, x.requires_grad_(), use_reentrant=reentrant).sum().backward()
    assert cache.lengths.tolist() == [2, 2]


def test_compare_backends_repeats_the_same_step():
    model, x, cache = language_model(num_layers=1), torch.randn(2, 4, 32), KVCache(4)
    model(x[:, :3], cache=cache)
    comparison = compare_backends(model, x[:, 3:], cache=cache)
    assert 0 < comparison["sdpa"].error < 1e-5 and cache.lengths.tolist() == [3, 3]


def test_overflow_names_the_numbers_and_changes_nothing(device):
    model, x, cache = language_model(device), torch.randn(2, 6, 32, device=device), KVCache(5)
    model(x[:, :4], cache=cache)
    with pytest.raises(ValueError, match=r"overflow.* 4 tokens.* 6, but the capacity is 5"):
        model(x[:, 4:], cache=cache)
    assert error(model(x[:, 4:5], cache=cache), exactly(model, x)[:, 4:5]) < 1e-5


@pytest.mark.parametrize("rolling", [False, True])
@pytest.mark.parametrize("start", [0, 2])
def test_a_failure_in_a_later_block_changes_nothing(rolling, start):
    model, x, cache = language_model(), torch.randn(2, 4, 32), KVCache(4, rolling=rolling)
    if start:
        model(x[:, :start], mask=Window(3, 0), cache=cache)
    with mock.patch.object(model.layers[1].ffn, "forward", side_effect=MemoryError), pytest.raises(MemoryError):
        model(x[:, :2] * torch.nan, mask=Window(3, 0), cache=cache)
    assert error(model(x[:, start:], mask=Window(3, 0), cache=cache), model(x)[:, start:]) < 1e-5


def test_replay_keeps_the_count_and_a_bare_replay_past_the_end_gives_nan():
    model, x, cache, outputs = language_model(), torch.randn(2, 6, 32), KVCache(4), []
    model(x[:, :2], mask=Padding([2, 1]), cache=cache)

    def replay():
        """As under a graph: the device does the step, and the host's count neither moves nor is asked."""
        tokens = x[torch.arange(2), cache.lengths][:, None]
        with as_on_a_device(), mock.patch.object(_room, "counts_after", lambda counts, *_: counts.clone()):
            outputs.append(model(tokens, cache=cache)[:, 0])

    cache.replay(graph := SimpleNamespace(replay=replay))
    cache.replay(graph)
    with pytest.raises(ValueError, match="overflow"):
        cache.replay(graph)
    assert cache.lengths.tolist() == [4, 3]
    graph.replay()
    assert outputs[2][0].isnan().all() and error(outputs[2][1], model(x)[1, 3]) < 1e-5
    cache.truncate(3)
    assert error(model(x[:, 3:4], cache=cache), model(x)[:, 3:4]) < 1e-5


def test_capturing_adds_nothing_to_the_count_and_needs_a_used_cache():
    model, x, cache = language_model(), torch.randn(2, 1, 32), KVCache(2)
    with mock.patch.object(_step, "is_capturing", return_value=True), pytest.raises(ValueError, match="first call"):
        model(x, cache=cache)
    model(x, cache=cache)
    with mock.patch.object(_room, "is_capturing", return_value=True):
        model(x, cache=cache)
    cache.replay(graph := mock.Mock())
    with pytest.raises(ValueError, match="overflow"):
        cache.replay(graph)
    assert graph.replay.call_count == 1


@needs_cuda
@pytest.mark.parametrize("backend", ["cutlass", "sdpa"])
@pytest.mark.parametrize("rolling", [False, True])
def test_a_cuda_graph_decodes_and_no_step_waits_for_the_device(rolling, backend):
    model = language_model("cuda", cross_attention=True, backend=backend)
    cache = KVCache(4 if rolling else 9, rolling=rolling)
    x, memory = torch.randn(2, 9, 32, device="cuda"), torch.randn(2, 5, 32, device="cuda")
    mask, lengths, samples = Window(4, 0), torch.tensor([4, 2], device="cuda"), torch.arange(2, device="cuda")
    exact, token, graph = exactly(model, x, memory, mask=mask), x[:, :1].clone(), torch.cuda.CUDAGraph()
    model(token, memory, mask=mask, cache=cache)  # compiles the step's kernels
    cache.reset()
    model(x[:, :4], memory, mask=mask & Padding(lengths), cache=cache)
    with torch.cuda.graph(graph):  # it raises if anything waits for the device
        out = model(token, memory, mask=mask, cache=cache)
    for step in range(5):
        token.copy_(x[samples, lengths + step][:, None])
        cache.replay(graph)
        assert error(out[:, 0], exact[samples, lengths + step]) < 1e-5
    if not rolling:
        with pytest.raises(ValueError, match="overflow"):
            cache.replay(graph)
        graph.replay()
        assert out[0].isnan().all() and out[1].isfinite().all()


@needs_cuda
def test_a_16_bit_cuda_graph_equals_eager_steps_through_reordering_and_new_prompts():
    options = {"head_dim": 64, "qk_norm": True, "gated": True, "norm": "rms", "dtype": torch.bfloat16}
    model, graph = language_model("cuda", backend="cutlass", **options), torch.cuda.CUDAGraph()
    x = torch.randn(2, 304, 32, device="cuda", dtype=torch.bfloat16)
    token, cache, swap = x[:, :1].clone(), KVCache(700), torch.tensor([1, 0], device="cuda")
    model(token, cache=cache)
    with torch.cuda.graph(graph):
        out = model(token, cache=cache)
    for lengths in ([300, 131], [5, 255]):
        cache.reset()
        eager = KVCache(700)
        for each in (cache, eager):
            model(x[:, :300], mask=Padding(lengths, side="left"), cache=each)
        for step in range(300, 304):
            cache.reorder(swap)
            eager.reorder(swap)
            token.copy_(x[:, step, None])
            cache.replay(graph)
            assert error(out, model(token, cache=eager)) < torch.finfo(torch.bfloat16).eps


@pytest.mark.parametrize(("rolling", "per_block"), [(False, 8), (True, 10)])
def test_a_step_reaches_the_backend_as_intervals_and_blocks_share_the_bookkeeping(rolling, per_block):
    masks = []

    class Spy(Backend):
        def refusals(self, call):
            return []

        def run(self, call):
            masks.append(call._mask)
            return call.query, None

    def launches(num_layers):
        model, x = language_model(num_layers=num_layers, backend="spy"), torch.randn(2, 1, 32)
        cache = KVCache(8, rolling=rolling)
        model(x, mask=Chunked(2, 1), cache=cache)
        with Launches() as seen:
            model(x, mask=Chunked(2, 1), cache=cache)
        return len(seen.names)

    with mock.patch.dict(BACKENDS, spy=Registered(Spy())), as_on_a_device():
        with_cache = launches(3) - launches(2)
        assert all(mask.dense is None and mask.blocks is None and mask.rows.end.shape == (2, 1) for mask in masks)
        model = language_model(num_layers=1, backend="spy", rotary=None)
        x = torch.randn(2, 1, 32)
        with Launches() as plain:
            model.layers[0](x)
    assert with_cache - len(plain.names) == per_block  # 3 to turn the queries, 3 for the keys, and the writes


def test_a_step_reads_no_value():
    model, x = language_model("meta", cross_attention=True), torch.empty(2, 3, 32, device="meta")
    for cache in (KVCache(6), KVCache(2, rolling=True)):
        lengths = torch.empty(2, dtype=torch.int64, device="meta")
        model(x, x, mask=Window(2, 0) & Padding(lengths, side="left"), cache=cache)
        cache.reorder(lengths)
        assert model(x, x, mask=Window(2, 0), cache=cache).shape == x.shape


X = torch.zeros(2, 2, 32)


def twice(model, cache):
    model.layers[1] = model.layers[0]
    model(X, mask=Window(1, 0), cache=cache)


def fewer(model, cache):
    del model.layers[1]
    model(X, mask=Window(1, 0), cache=cache)


def sliced_apart(model, cache):
    for _ in range(2):
        model.layers[0].self_attn(X[:, :1], X[:, :1], cache=cache)


@pytest.mark.parametrize(
    ("rolling", "call", "message"),
    [
        (False, lambda model, cache: model(X[:1], cache=cache), "holds 2 samples"),
        (False, lambda model, cache: model.double()(X.double(), cache=cache), "holds torch.float32"),
        (False, lambda model, cache: model(X, cache={}), "must be a KVCache"),
        (False, lambda model, cache: model(X, mask=Padding([4, 4]), cache=cache), "between 0 and the sequence length"),
        (False, lambda model, cache: model(X[:1], mask=Packed([0, 2]), cache=KVCache(4)), "Packed mask cannot"),
        (False, lambda model, cache: model(X, mask=BlockSparse(X[None, :1] == 0), cache=cache), "BlockSparse mask"),
        (False, lambda model, cache: model(X, attn_bias=torch.zeros(2, 4), cache=cache), "each of the cache's 6"),
        (
            False,
            lambda model, cache: model(X, mask=Padding([1, 2], side="left") & (X[0, :, :6] == 0), cache=cache),
            "left Padding",
        ),
        (False, lambda model, cache: model.layers[0](X, cache=cache), "same module every time"),
        (False, twice, "ran twice"),
        (True, fewer, "same attention layers"),
        (False, sliced_apart, "rotary serves self-attention only"),
        (False, lambda _, cache: sliced_apart(language_model(rotary=None), cache), "leave key out"),
        (False, lambda model, cache: cache.reorder([0, 2]), "between 0 and 1, got 2"),
        (False, lambda model, cache: cache.reset([-1]), "between 0 and 1, got -1"),
        (False, lambda model, cache: cache.truncate([1]), "one entry per sample"),
        (False, lambda model, cache: cache.truncate(-1), "at least 0"),
        (False, lambda model, cache: KVCache(0), "capacity must be at least 1"),
        (True, lambda model, cache: cache.truncate(1), "cannot be truncated"),
        (True, lambda model, cache: model(X, cache=cache), "must hide them"),
        (True, lambda model, cache: model(X, mask=Window(7, 0), cache=cache), "looks back 7 tokens"),
        (True, lambda model, cache: model(X, mask=Chunked(4, 1), cache=cache), "looks back 7 tokens"),
        (True, lambda model, cache: model(X, mask=Window(1, 0, offset=2), cache=cache), "leave them None"),
        (True, lambda model, cache: model(X, mask=Window(1, 0), attn_bias=X[0, :, :8], cache=cache), "rolling cache"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(rolling, call, message):
    model, cache = language_model(), KVCache(6, rolling=rolling)
    model(X, mask=Window(1, 0), cache=cache)
    with pytest.raises((TypeError, ValueError), match=message):
        call(model, cache)
    assert cache.lengths.tolist() == [2, 2]

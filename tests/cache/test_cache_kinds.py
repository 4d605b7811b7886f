"""Pages, 8 bits, the ring and selections, beyond what the state machine covers."""

import copy
import pickle

import pytest
import torch
from cache_checks import as_on_a_device
from contract import needs_cuda
from layer_checks import every_backend, exactly, language_model, rotary_formula
from reference import error
from replaying import replays

from attnlayers import (
    ALiBi,
    Chunked,
    ConformerEncoder,
    KVCache,
    MultiHeadAttention,
    Padding,
    RotaryEmbedding,
    Window,
    optimize,
)

PAGED = {"num_pages": 12, "page_size": 16}
KINDS = {"plain": {}, "paged": PAGED, "rolling": {"rolling": True}}
kinds = pytest.mark.parametrize("options", KINDS.values(), ids=KINDS)
stored_as = pytest.mark.parametrize("dtype", [None, torch.int8], ids=str)
WINDOW = Window(20, 0)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def pools(cache):
    return [pool for track in cache._tracks.values() for own in track.storage.pools.values() for pool in own]


def stream(model, x, sizes, **options):
    return torch.cat([model(part, **options) for part in x.split(sizes, 1)], 1)


@kinds
@stored_as
def test_every_backend_decodes_from_it(device, options, dtype):
    precision = torch.float16 if device == "cuda" else torch.float32
    model, x = language_model(device).to(precision), torch.randn(2, 58, 32, device=device, dtype=precision)
    arguments = {"mask": WINDOW, "attn_bias": ALiBi(2)}
    exact = exactly(model, x, **arguments)
    for model.backend in every_backend(device):
        got = stream(
            model,
            x,
            [47, 1, 9, 1],
            cache=KVCache(64 - 44 * ("rolling" in options), dtype=dtype, **options),
            **arguments,
        )
        assert error(got, exact) < (1e-5 if dtype is None and device == "cpu" else 1e-2), model.backend


@kinds
@stored_as
def test_a_conformer_streams_through_it(device, options, dtype, exact_convolutions):
    model = ConformerEncoder(1, 32, 2, 16, kernel_size=5, causal_conv=True, conv_norm="layer", device=device).eval()
    x, mask = torch.randn(2, 100, 32, device=device), Chunked(4, 2)
    got = stream(
        model,
        x,
        [4, 52, 8, 32, 4],
        mask=mask,
        cache=KVCache(
            11 if "rolling" in options else 100,
            dtype=dtype,
            **options | ({"num_pages": 14} if "num_pages" in options else {}),
        ),
    )
    assert error(got, exactly(model, x, mask=mask)) < (1e-5 if dtype is None else 1e-2)


@kinds
@stored_as
def test_a_subclass_written_for_the_first_release_gets_plain_tensors(device, options, dtype):
    class Doubled(MultiHeadAttention):
        def attend(self, query, key, value, *, mask=None, attn_bias=None, need_weights=False):
            assert key.dtype == query.dtype and key.shape[:2] == value.shape[:2] == (len(query), 2)
            distances = self.query_positions(query, key, mask)[:, None, :, None] - torch.arange(
                key.shape[2], device=device
            )
            return super().attend(query, key, 2 * value, mask=mask, attn_bias=-0.1 * distances.to(query.dtype))

    layer, x = Doubled(32, 2, rotary=RotaryEmbedding(16), device=device), torch.randn(3, 40, 32, device=device)
    cache, exact = KVCache(48, dtype=dtype, **options), exactly(layer, x, mask=WINDOW)
    assert error(stream(layer, x[:, :38], [37, 1], mask=WINDOW, cache=cache), exact[:, :38]) < (1e-2 if dtype else 1e-5)
    assert error(layer(x[[2, 0], 38:], mask=WINDOW, cache=cache.select([2, 0])), exact[[2, 0], 38:]) < (
        1e-2 if dtype else 1e-5
    )


@kinds
@stored_as
def test_a_steps_own_tokens_get_their_gradients(device, options, dtype):
    layer, x = MultiHeadAttention(32, 2, device=device), torch.randn(2, 30, 32, device=device)
    cache, new, mask = KVCache(40, dtype=dtype, **options), x[:, 25:].clone().requires_grad_(), Window(20, 0)
    layer(x[:, :25], mask=mask, cache=cache)
    with torch.enable_grad():
        out = layer(new, mask=mask, cache=cache)
        layer(x[:, :3], mask=mask, cache=cache)  # which must not reach what backward reads
        exact = exactly(layer, torch.cat([x[:, :25], new], 1), mask=mask)[:, 25:]
        got, right = (torch.autograd.grad(result.square().sum(), new)[0] for result in (out, exact))
    assert error(got, right.double()) < (1e-2 if dtype else 1e-5)


def test_the_weights_of_a_paged_cache_have_a_column_for_each_position(device):
    layer, x = MultiHeadAttention(32, 2, device=device), torch.randn(2, 20, 32, device=device)
    bias = torch.randn(20, 41, device=device)
    paged, plain = (
        layer(x, attn_bias=bias, cache=KVCache(41, **options), need_weights=True) for options in (PAGED, {})
    )
    torch.testing.assert_close(paged, plain)


def test_reorder_shares_full_pages_and_reset_frees_them(device):
    model, cache = language_model(device), KVCache(100, **PAGED)
    assert cache.free_pages == 12 and KVCache(100).free_pages is None
    model(torch.randn(1, 70, 32, device=device), cache=cache)
    before = [pool.clone() for pool in pools(cache)]
    cache.reorder([0, 0, 0])
    assert cache.free_pages == 12 - 4 - 3
    for pool, then in zip(pools(cache), before, strict=True):
        assert (pool != then).flatten(1).any(1).sum() == 2  # the copies of the last page
    cache.reset([0, 1])
    assert cache.free_pages == 12 - 5
    cache.reset()
    assert cache.free_pages == 12


def test_an_exhausted_pool_says_what_it_needs_and_changes_nothing(device):
    model, x, cache = (
        language_model(device),
        torch.randn(2, 90, 32, device=device),
        KVCache(100, num_pages=5, page_size=16),
    )
    with pytest.raises(ValueError, match=r"needs 12 more pages of 16 tokens.*only 5 of its 5 are free"):
        model(x, cache=cache)
    assert cache.lengths is None
    model(x[:, :30], cache=cache)
    for change in (lambda: model(x[:, 30:33], cache=cache), lambda: cache.reorder([0, 0, 0, 1])):
        with pytest.raises(ValueError, match=r"needs 2 more pages of 16 tokens, which would make 6"):
            change()
        assert cache.lengths.tolist() == [30, 30] and cache.free_pages == 1
    assert error(model(x[:, 30:32], cache=cache), exactly(model, x[:, :32])[:, 30:]) < 1e-5


def test_pages_follow_the_real_lengths_of_a_padded_prompt(device):
    model, cache = language_model(device), KVCache(100, num_pages=7, page_size=16)
    model(torch.randn(3, 80, 32, device=device), mask=Padding(torch.tensor([80, 3, 0], device=device)), cache=cache)
    assert cache.free_pages == 1


def test_a_rolling_step_writes_only_its_own_tokens(device):
    model, cache = language_model(device), KVCache(20, rolling=True)
    model(torch.randn(2, 70, 32, device=device), mask=WINDOW, cache=cache)
    before = [pool.clone() for pool in pools(cache)]
    model(torch.randn(2, 3, 32, device=device), mask=WINDOW, cache=cache)
    assert all((pool != then).any(3).sum() == 2 * 3 for pool, then in zip(pools(cache), before, strict=True))


def test_int8_takes_a_byte_for_each_value_and_keeps_a_nan(device):
    layer, x, cache = (
        MultiHeadAttention(32, 2, device=device),
        torch.randn(2, 5, 32, device=device),
        KVCache(9, dtype=torch.int8),
    )
    layer(x.index_fill(0, torch.tensor([1], device=device), torch.nan), cache=cache)
    assert sum(pool.nbytes for pool in pools(cache)) == 2 * 10 * 2 * 2 * (16 + 4)
    assert layer(x[:, :1], cache=cache).isnan().flatten(1).all(1).tolist() == [False, True]


@needs_cuda
@stored_as
@pytest.mark.parametrize("precision", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("dim", "interleaved"), [(80, False), (24, True), (24, False), (None, False)])
def test_one_launch_turns_and_stores_as_torchs_operators_do(dim, interleaved, precision, dtype):
    rotary = dim and RotaryEmbedding(dim, interleaved=interleaved)
    layer = MultiHeadAttention(64, 4, num_kv_heads=2, head_dim=80, value_head_dim=48, rotary=rotary).to(
        "cuda", precision
    )
    x, caches = torch.randn(3, 19, 64).to("cuda", precision), [KVCache(40, dtype=dtype, **PAGED) for _ in range(2)]
    outs = []
    for cache, layer.backend in zip(caches, ("cutlass", "naive"), strict=True):
        outs.append(layer(x, mask=Padding([19, 0, 5], side="left"), cache=cache))
    for fused, plain in zip(*map(pools, caches), strict=True):
        assert error(fused[:-1], plain[:-1].double()) <= (
            1 / 127 if fused.dtype == torch.int8 else torch.finfo(precision).eps
        )
    assert error(outs[0], outs[1].double()) < 2e-2
    if dim and not dtype:
        turned = rotary_formula(layer.project(x, x, x)[1][:1], torch.arange(19)[None], dim, interleaved=interleaved)
        assert error(pools(caches[0])[0][0], turned[0, :, :16]) < 3 * torch.finfo(precision).eps


@kinds
@stored_as
def test_steps_replay_under_optimize_while_prompts_join_and_leave(replaying, options, dtype):
    stock = language_model(replaying).to(torch.float16 if replaying == "cuda" else torch.float32)
    model, x = optimize(copy.deepcopy(stock)), torch.randn(3, 60, 32).to(stock.final_norm.weight)

    def run(model):
        cache, outs = KVCache(60, dtype=dtype, **options), []
        model(x[:, :13], mask=WINDOW, cache=cache)
        outs += [model(x[:, t, None], mask=WINDOW, cache=cache) for t in range(13, 19)]
        cache.reset([1])
        outs.append(model(x[:1, 20:50], mask=WINDOW, cache=cache.select([1])))
        for t, samples in enumerate(([0, 1], [2, 1], [1, 0], [1, 2], [0, 1, 2]), 50):
            outs.append(model(x[samples, t, None], mask=WINDOW, cache=cache.select(samples)))
        outs.append(model(x[:, 59:], mask=WINDOW, cache=cache))
        assert cache.lengths.tolist() == [23, 36, 23]
        return outs

    with as_on_a_device():
        torch.testing.assert_close(run(model), run(stock), atol=5e-3 if replaying == "cuda" else 1e-5, rtol=0)
    assert replays(model) == 5 + 3 + 1


@needs_cuda
def test_a_bare_replay_past_a_samples_pages_gives_nan_from_then_on():
    model, x, cache = language_model("cuda"), torch.randn(2, 15, 32, device="cuda"), KVCache(60, **PAGED)
    model(x, mask=Padding([14, 2]), cache=cache)
    model(token := x[:, :1].clone(), cache=cache)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = model(token, cache=cache)
    for lost in (False, True):
        graph.replay()
        assert out.isnan().flatten(1).all(1).tolist() == [lost, False]
    assert model(x[:, :5], cache=cache).isnan().flatten(1).all(1).tolist() == [True, False]
    cache.reset([0])
    cache.replay(graph)
    assert out.isfinite().all()


def test_a_selection_is_a_cache_of_its_samples(device):
    model, x, cache = language_model(device), torch.randn(3, 9, 32, device=device), KVCache(20, **PAGED)
    with pytest.raises(ValueError, match="no sample to select yet"):
        cache.select([0])
    model(x[:, :0], cache=cache)
    view = cache.select(torch.tensor([2, 0], device=device))
    model(x[:2], mask=Padding([9, 4]), cache=view)
    assert (cache.lengths.tolist(), view.lengths.tolist(), view.select([1]).lengths.tolist()) == (
        [4, 0, 9],
        [9, 4],
        [4],
    )
    fork = copy.deepcopy(view)
    view.truncate([7, 9])
    view.reset([1])
    assert cache.lengths.tolist() == [0, 0, 7] and fork.lengths.tolist() == [9, 4]
    wrong = {
        "must not repeat": lambda: cache.select([1, 1]),
        "between 0 and 2": lambda: cache.select([3]),
        "holds 2 samples": lambda: model(x, cache=view),
        "cannot be reordered": lambda: view.reorder([0, 0]),
        "has not used the whole cache": lambda: language_model(device)(x[:2], cache=view),
        "out of date": lambda: (cache.reorder([0, 1]), model(x[:2], cache=view)),
    }
    for message, call in wrong.items():
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_pages": 0}, "num_pages must be at least 1"),
        ({"num_pages": 4, "page_size": 8}, "at least 16"),
        ({"num_pages": 4, "page_size": 48}, "power of two"),
        ({"page_size": 16}, "without num_pages"),
        ({"num_pages": 4, "rolling": True}, "takes no num_pages"),
        ({"dtype": torch.float16}, "torch.int8, or None"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        KVCache(9, **options)


def test_an_unused_cache_keeps_its_options_in_a_pickle():
    cache = pickle.loads(pickle.dumps(KVCache(9, dtype=torch.int8, **PAGED)))
    assert repr(cache) == "KVCache(9, rolling=False, num_pages=12, page_size=16, dtype=torch.int8)"

"""`interop.flash_attn` against a float64 formula, one sequence at a time."""

import inspect
import itertools

import pytest
import torch
from converting import calls  # noqa: F401
from hypothesis import given
from hypothesis import strategies as st

from attnlayers import UnsupportedError
from attnlayers.interop import flash_attn as flash

HEADS, KEY_HEADS, WIDTH = 4, 2, 16
SIDES = st.sampled_from([-1, -1, 0, 2, 5])
OPTIONS = st.fixed_dictionaries(
    {
        "softmax_scale": st.sampled_from([None, 0.4]),
        "causal": st.booleans(),
        "window_size": st.tuples(SIDES, SIDES),
        "softcap": st.sampled_from([0.0, 1.5]),
    }
)
SLOPES = st.sampled_from([None, "shared", "each"])


def formula(q, k, v, slopes, softmax_scale, causal, window_size, softcap):
    """The (Tq, H, D) output and the (H, Tq) LSE of one sequence."""
    q, k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k) * (softmax_scale or q.shape[2] ** -0.5)
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    ahead = torch.arange(len(k), device=q.device) - torch.arange(len(k) - len(q), len(k), device=q.device)[:, None]
    scores = scores if slopes is None else scores - slopes.double()[:, None, None] * ahead.abs()
    left, right = window_size[0], 0 if causal else window_size[1]
    weights = scores.exp() * (((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0)))
    total = weights.sum(2)
    out = torch.einsum("hij,jhd->ihd", weights / total.where(total > 0, 1)[..., None], v)
    return out, total.log().where(total > 0, torch.inf)


def randn(device, *shape):
    """In float64 on the CPU. On a GPU, in a dtype that the kernels take."""
    return torch.randn(shape, dtype=torch.float64 if device == "cpu" else torch.float16, device=device)


def slopes_for(kind, count, device):
    """The argument, and each sequence's row."""
    slopes = torch.rand(count, HEADS, device=device)
    return {None: (None, [None] * count), "shared": (slopes[0], [slopes[0]] * count), "each": (slopes, slopes)}[kind]


def assert_close(got, exact):
    tolerance = 1e-9 if got[0].is_cpu else 1e-2
    torch.testing.assert_close([x.double() for x in got], [x.double() for x in exact], rtol=tolerance, atol=tolerance)


def with_gradients(out, lse, inputs):
    upstream = torch.linspace(-1, 1, out.numel(), device=out.device).view(out.shape).to(out.dtype)
    return out, lse, *torch.autograd.grad(out, inputs, upstream, allow_unused=True, materialize_grads=True)


@given(st.integers(1, 9), st.integers(1, 9), OPTIONS, SLOPES)
def test_a_batch(device, q_len, k_len, options, kind):
    q, kv = randn(device, 2, q_len, HEADS, WIDTH), randn(device, 2, k_len, 2, KEY_HEADS, WIDTH)
    inputs, (slopes, rows) = [q.requires_grad_(), kv.requires_grad_()], slopes_for(kind, 2, device)
    exact = [formula(q[n], kv[n, :, 0], kv[n, :, 1], rows[n], **options) for n in range(2)]
    out, lse, _ = flash.flash_attn_kvpacked_func(q, kv, alibi_slopes=slopes, return_attn_probs=True, **options)
    assert out.is_contiguous()
    assert_close(with_gradients(out, lse, inputs), with_gradients(*map(torch.stack, zip(*exact, strict=True)), inputs))


def boundaries(lengths, device):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def in_pages(rows, size):
    """(B, slots, H, D) as a shuffled pool, and its table."""
    pages = rows.unflatten(1, (-1, size)).flatten(0, 1)
    order = torch.randperm(len(pages), device=rows.device)
    return pages[order], order.argsort().view(len(rows), -1).int()


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 20)), max_size=3), OPTIONS, SLOPES, st.booleans())
def test_sequences_end_to_end(device, lengths, options, kind, is_paged):
    q_lens, k_lens = zip((3, 4), *lengths, strict=True)
    q, rows = randn(device, sum(q_lens), HEADS, WIDTH), randn(device, len(k_lens), 32, 2, KEY_HEADS, WIDTH)
    inputs, (slopes, each) = [q.requires_grad_(), rows.requires_grad_()], slopes_for(kind, len(q_lens), device)
    keys = [row[:length] for row, length in zip(rows, k_lens, strict=True)]
    exact = [formula(x, *kv.unbind(1), s, **options) for x, kv, s in zip(q.split(q_lens), keys, each, strict=True)]
    kv, table = in_pages(rows, 16) if is_paged else (torch.cat(keys), None)
    sequences = boundaries(q_lens, device), boundaries(k_lens, device), max(q_lens), max(k_lens)
    out, lse, _ = flash.flash_attn_varlen_func(
        q, *kv.unbind(-3), *sequences, alibi_slopes=slopes, return_attn_probs=True, block_table=table, **options
    )
    whole = torch.cat([part[0] for part in exact]), torch.cat([part[1] for part in exact], 1)
    assert_close(with_gradients(out, lse, inputs), with_gradients(*whole, inputs))


def test_the_packed_forms_hand_on_their_arguments_in_order(calls):
    qkv, bounds, slopes = randn("cpu", 6, 3, HEADS, WIDTH), boundaries([6], "cpu"), torch.rand(HEADS)
    options = 0.0, 0.4, False, (2, 1), 1.5, slopes, True, True
    exact = formula(*qkv.unbind(1), slopes, *options[1:5])
    out, lse, _ = flash.flash_attn_qkvpacked_func(qkv[None], *options, backend="spy")
    assert_close((out[0], lse[0]), exact)
    assert_close(flash.flash_attn_varlen_qkvpacked_func(qkv, bounds, 6, *options, backend="spy")[:2], exact)
    got = flash.flash_attn_varlen_kvpacked_func(qkv[:, 0], qkv[:, 1:], bounds, bounds, 6, 6, *options, backend="spy")
    assert_close(got[:2], exact)
    flash.flash_attn_qkvpacked_func(qkv[None], 0.25, backend="spy")
    assert [call.dropout_p for call in calls] == [0, 0, 0, 0.25]


def rotated(x, angles, interleaved):
    """(T, H, D) by (T, pairs), as complex numbers."""
    pairs, x = angles.shape[1], x.double().clone()
    first, second = (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
    first, second = (first, second) if interleaved else (slice(0, pairs), slice(pairs, 2 * pairs))
    turned = torch.complex(x[..., first], x[..., second]) * torch.exp(1j * angles.double())[:, None]
    x[..., first], x[..., second] = turned.real, turned.imag
    return x


@given(st.data(), OPTIONS, SLOPES)
def test_a_step_on_a_cache(device, data, options, kind):
    layout = data.draw(st.sampled_from(["rows", "chosen rows", "left padding", "pages"]))
    new, held = data.draw(st.integers(0, 3)), data.draw(st.lists(st.integers(0, 28), min_size=2, max_size=2))
    pairs, interleaved = data.draw(st.sampled_from([0, 4, 8])) if new else 0, data.draw(st.booleans())
    q, rows = randn(device, 2, new or 2, HEADS, WIDTH), randn(device, 3, 32, 2, KEY_HEADS, WIDTH)
    kv, angles = randn(device, 2, new, 2, KEY_HEADS, WIDTH), randn(device, 32, pairs)
    (slopes, each), chosen, starts = slopes_for(kind, 2, device), [2, 0] if layout == "chosen rows" else [0, 1], [0, 0]

    def indices(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    more = {"cache_seqlens": held[0] if held[0] == held[1] else indices(held), "rotary_interleaved": interleaved}
    more |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()} if pairs else {}
    more |= {"k": kv[:, :, 0], "v": kv[:, :, 1]} if new else {}
    cache, table = in_pages(rows, 16) if layout == "pages" else (rows.clone(), None)
    if layout == "left padding":
        more["cache_leftpad"] = indices(starts := [length // 2 for length in held])
    more |= {"chosen rows": {"cache_batch_idx": indices(chosen)}}.get(layout, {})
    more |= {} if table is None else {"block_table": table[:2]}
    got = flash.flash_attn_with_kvcache(
        q, *cache.unbind(2), alibi_slopes=slopes, return_softmax_lse=True, **options, **more
    )

    rows, exact = rows.double(), []
    for n, (row, start, end) in enumerate(zip(chosen, starts, held, strict=True)):
        is_local = options["causal"] or options["window_size"] != (-1, -1)
        query = rotated(q[n], angles[end : end + (len(q[n]) if is_local else 1)], interleaved) if pairs else q[n]
        rows[row, end : end + new] = kv[n]
        if pairs:
            rows[row, end : end + new, 0] = rotated(kv[n, :, 0], angles[end : end + new], interleaved)
        exact.append(formula(query, *rows[row, start : end + new].unbind(1), each[n], **options))
    assert_close(got, list(map(torch.stack, zip(*exact, strict=True))))
    assert_close([cache if table is None else cache[table.long()].flatten(1, 2)], [rows])


def test_without_lengths_the_whole_cache_counts():
    q, cache = randn("cpu", 2, 1, HEADS, WIDTH), randn("cpu", 2, 5, KEY_HEADS, WIDTH)
    torch.testing.assert_close(flash.flash_attn_with_kvcache(q, cache, cache), flash.flash_attn_func(q, cache, cache))


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"window_size": (70, 20)}, {"causal": True, "softcap": 5.0, "softmax_scale": 0.2}]
)
def test_flashattention_4_gives_the_same(head_dim, options):
    theirs = pytest.importorskip("flash_attn.cute")
    q, (k, v) = randn("cuda", 2, 300, 8, head_dim), randn("cuda", 2, 2, 500, 2, head_dim)
    ours = flash.flash_attn_func(q, k, v, return_attn_probs=True, **options)
    assert_close(ours[:2], theirs.flash_attn_func(q, k, v, return_lse=True, **options))
    packed = [x.flatten(0, 1) for x in (q, k, v)]
    sequences = {"cu_seqlens_q": boundaries([1, 399, 200], "cuda"), "cu_seqlens_k": boundaries([301, 399, 300], "cuda")}
    sequences |= {"max_seqlen_q": 399, "max_seqlen_k": 399}
    ours = flash.flash_attn_varlen_func(*packed, **sequences, return_attn_probs=True, **options)
    assert_close(ours[:2], theirs.flash_attn_varlen_func(*packed, **sequences, return_lse=True, **options))


ONE, TWO = torch.ones(1, 1, 2, 4), torch.ones(1, 2, 2, 4)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"num_splits": 2}, UnsupportedError, "num_splits must be 0"),
        ({"k": ONE, "v": ONE}, ValueError, "need cache_seqlens"),
        ({"k": TWO, "v": TWO, "cache_seqlens": 3}, ValueError, "with the new tokens, must lie between 0 and"),
        ({"k": ONE, "v": ONE.double(), "cache_seqlens": 0}, ValueError, "v must be torch.float32"),
        ({"rotary_cos": ONE[0, 0], "rotary_sin": ONE[0, 0]}, ValueError, "need k and v"),
        ({"block_table": torch.zeros(1, 1).int(), "cache_leftpad": torch.zeros(1).int()}, ValueError, "neither"),
        ({"k": ONE, "v": ONE, "cache_seqlens": 0, "cache_batch_idx": torch.tensor([-1])}, ValueError, "rows that take"),
    ],
)
def test_what_a_step_cannot_honour_raises_and_leaves_the_cache(arguments, error, message):
    cache = torch.zeros(1, 4, 2, 4)
    with pytest.raises(error, match=message):
        flash.flash_attn_with_kvcache(ONE, cache, cache, **arguments)
    assert not cache.any()


def test_what_a_training_call_cannot_honour_raises():
    with pytest.raises(UnsupportedError, match="dropout mask"):
        flash.flash_attn_func(ONE, ONE, ONE, 0.1, return_attn_probs=True)
    elsewhere = torch.ones(1, 1, 2, 4, device="meta", requires_grad=True)
    with pytest.raises(UnsupportedError, match="use_deterministic_algorithms"):
        flash.flash_attn_func(elsewhere, elsewhere, elsewhere, deterministic=True)
    with pytest.raises(ValueError, match="max_seqlen_q"):
        flash.flash_attn_varlen_func(TWO[0], TWO[0], TWO[0], *[boundaries([2], "cpu")] * 2, 1, 2)
    with pytest.raises(ValueError, match=r"q must be \(batch, length, heads, head dim\)"):
        flash.flash_attn_func(ONE[0], ONE, ONE)


def test_each_function_adds_only_the_backend_to_flashattentions_arguments():
    for name in flash.__all__:
        parameters = inspect.signature(getattr(flash, name)).parameters.values()
        assert [each.name for each in parameters if each.kind is each.KEYWORD_ONLY] == ["backend"]

"""`page_table=` and `key_lengths=` on every backend, against each sample's own keys in float64."""

import itertools

import pytest
import torch
from contract import needs_cuda
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import Definitions, error, error_bound, exact_attention

from attnlayers import (
    ALiBi,
    Backend,
    BlockSparse,
    Causal,
    Chunked,
    Global,
    Packed,
    Padding,
    Window,
    attention,
    available_backends,
    explain,
    register_backend,
)
from attnlayers.backends._registry import BACKENDS

SLOPES = torch.tensor([0.5, 0.1, 0.02, 0.0])
MASKS = {
    "none": (None, []),
    "causal": (Causal(), [("Causal", {})]),
    "window": (Window(21, 2), [("Window", {"left": 21, "right": 2})]),
    "chunked": (Chunked(12, 1), [("Chunked", {"size": 12, "left_chunks": 1})]),
    "top-left": (Causal(0), [("Causal", {"offset": 0})]),
    "union": (
        Window(9, 0) | Global(3),
        [("Union", {"first": [("Window", {"left": 9, "right": 0})], "second": [("Global", {"keys": 3})]})],
    ),
}


class Pool:
    """Sequences in shuffled pages. All else in the pool is NaN, and all else in the table names no page."""

    def __init__(self, lengths, page_size, device, dtype, heads=2, dims=(32, 32)):
        counts = [-(-length // page_size) for length in lengths]
        order = iter(torch.randperm(sum(counts) + 2).tolist())
        self.pages = [[next(order) for _ in range(count)] for count in counts]
        table = [row + [10**6, -7][n % 2 :][:1] * (max(counts) + 1 - len(row)) for n, row in enumerate(self.pages)]
        self.table, self.lengths = torch.tensor(table, dtype=torch.int32, device=device), lengths
        self.heads = [[torch.randn(1, heads, length, dim).to(dtype) for dim in dims] for length in lengths]
        pools = [torch.full((sum(counts) + 2, heads, page_size, dim), torch.nan, dtype=dtype) for dim in dims]
        for pages, heads in zip(self.pages, self.heads, strict=True):
            for pool, own in zip(pools, heads, strict=True):
                for page, part in zip(pages, own[0].split(page_size, 1), strict=False):
                    pool[page, :, : part.shape[1]] = part
        self.key, self.value = (pool.to(device) for pool in pools)

    def arguments(self):
        lengths = torch.tensor(self.lengths, device=self.table.device)
        return {"key": self.key, "value": self.value, "page_table": self.table, "key_lengths": lengths}

    def exact(self, queries, parts=(), slopes=None, **options):
        """For each sequence, the output and the LSE."""
        for query, (key, value) in zip(queries, self.heads, strict=True):
            places = Definitions(1, query.shape[1], query.shape[2], key.shape[2])
            visible, bias = places.visible(parts), None if slopes is None else places.ALiBi(slopes.double())
            yield exact_attention(
                query.cpu().double(), key.double(), value.double(), visible=visible, bias=bias, **options
            )


def check(arguments, exact, dim=0):
    exact = [torch.cat(parts, dim) for parts in zip(*exact, strict=True)]
    naive = attention(**arguments, return_lse=True, backend="naive")
    for backend in [*available_backends(arguments["query"].device), "auto"]:
        if backend == "sdpa" and "sinks" in arguments:
            continue
        got = attention(**arguments, return_lse=backend != "sdpa", backend=backend)
        for ours, theirs, right in zip([got] if backend == "sdpa" else got, naive, exact, strict=False):
            bound = error_bound([arguments["query"].dtype], error(theirs.cpu(), right))
            assert error(ours.cpu(), right) <= bound, backend


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@settings(max_examples=20)
@given(
    lengths=st.lists(st.integers(0, 300), min_size=1, max_size=3),
    q_len=st.sampled_from([1, 3, 70]),
    page_size=st.sampled_from([16, 64, 256, 48, 5]),
    mask=st.sampled_from(list(MASKS)),
    has_slopes=st.booleans(),
)
def test_pages_equal_each_samples_own_keys(device, dtype, lengths, q_len, page_size, mask, has_slopes):
    pool, query = Pool(lengths, page_size, device, dtype), torch.randn(len(lengths), 4, q_len, 32).to(device, dtype)
    slopes = SLOPES if has_slopes and mask in ("none", "causal") else None
    options = {"mask": MASKS[mask][0], "bias": None if slopes is None else ALiBi(slopes.to(device))}
    check({"query": query} | pool.arguments() | options, pool.exact(query.split(1), MASKS[mask][1], slopes))


@settings(max_examples=10)
@given(
    lengths=st.lists(st.tuples(st.integers(0, 9), st.integers(0, 70)), min_size=1, max_size=4),
    mask=st.sampled_from(["none", "causal", "window"]),
)
def test_a_pack_has_a_row_for_each_sequence(device, lengths, mask):
    pool = Pool([keys for _, keys in lengths], 16, device, torch.float32)
    queries = [torch.randn(1, 4, count, 32, device=device) for count, _ in lengths]
    packed = Packed([0, *itertools.accumulate(count for count, _ in lengths)], restart=True)
    options = {"mask": packed if mask == "none" else packed & MASKS[mask][0], "bias": ALiBi(SLOPES.to(device))}
    exact = pool.exact(queries, MASKS[mask][1], SLOPES)
    check({"query": torch.cat(queries, 2)} | pool.arguments() | options, exact, dim=2)


def test_planes_and_layouts_have_a_column_for_every_slot_of_the_table(device):
    pool, query = Pool([40, 9], 16, device, torch.float32), torch.randn(2, 4, 5, 32, device=device)
    dense, layout = torch.rand(2, 1, 5, 64, device=device) < 0.7, torch.tensor([[[[True, False, True, True]]]])
    bias, sinks = torch.randn(5, 64, device=device), torch.randn(4, device=device)
    visible = dense.cpu() & layout.repeat_interleave(16, 3)

    def exact(n, length):
        inputs = query[n, None], *pool.heads[n], bias[:, :length], sinks
        q, key, value, own_bias, own_sinks = (tensor.cpu().double() for tensor in inputs)
        return exact_attention(
            q, key, value, visible=visible[n, ..., :length], bias=own_bias, sinks=own_sinks, softcap=2
        )

    options = {"mask": BlockSparse(layout.to(device), (16, 16)) & dense, "bias": bias, "sinks": sinks, "softcap": 2}
    check({"query": query} | pool.arguments() | options, itertools.starmap(exact, enumerate(pool.lengths)))


def test_gradients_reach_the_pages_in_use_and_no_others(device):
    pool, query = Pool([20, 35], 16, device, torch.float32), torch.randn(2, 4, 3, 32, device=device)
    leaves = [tensor.requires_grad_() for tensor in (pool.key, pool.value)]
    own = [[tensor.requires_grad_() for tensor in heads] for heads in pool.heads]
    got = torch.autograd.grad(attention(query, **pool.arguments()).square().sum(), leaves)
    sum(out.square().sum() for out, _ in pool.exact(query.split(1))).backward()
    for at, gradient in enumerate(got):
        assert not gradient[leaves[at].isnan()].any()
        for pages, heads in zip(pool.pages, own, strict=True):
            in_order = gradient[pages].transpose(0, 1).flatten(1, 2)[:, : heads[at].shape[2]]
            assert error(in_order.cpu(), heads[at].grad[0].double()) < 1e-5


def test_a_backend_written_for_the_first_release_gets_gathered_keys(monkeypatch):
    class Plain(Backend):
        def refusals(self, call):
            return []

        def run(self, call):
            return exact_attention(*call.zero_padded(), visible=call.visible())[0], None

    monkeypatch.setitem(BACKENDS, "plain", None)
    del BACKENDS["plain"]
    register_backend("plain", Plain())
    pool, query = Pool([20, 35], 16, "cpu", torch.float64), torch.randn(2, 4, 3, 32).double()
    arguments = {"query": query, "mask": Causal(), "backend": "plain"} | pool.arguments()
    exact = torch.cat([out for out, _ in pool.exact(query.split(1), [("Causal", {})])])
    assert error(attention(**arguments), exact) < 1e-12
    assert "pages gathered" in explain(**arguments).kernel


@torch.no_grad()
def test_a_compiled_call_follows_the_table_and_the_lengths(device):
    compiled = torch.compile(
        lambda query, **pages: attention(query, **pages, mask=Causal()), backend="aot_eager", fullgraph=True
    )
    for lengths in ([20, 35], [33, 17]):
        pool, query = Pool(lengths, 16, device, torch.float32), torch.randn(2, 4, 3, 32, device=device)
        exact = torch.cat([out for out, _ in pool.exact(query.split(1), [("Causal", {})])])
        assert error(compiled(query, **pool.arguments()).cpu(), exact) < 1e-5


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"key_lengths": None}, ValueError, "go together"),
        ({"page_table": None}, ValueError, "go together"),
        ({"page_table": torch.zeros(2, 3)}, TypeError, "int32 or int64"),
        ({"page_table": torch.zeros(3, 3).long()}, ValueError, r"must be \(2, n\)"),
        ({"key_lengths": [20]}, ValueError, r"key_lengths \(2,\)"),
        ({"key_lengths": [20, 65]}, ValueError, "key_lengths must lie between 0 and"),
        ({"key_lengths": [33, 35]}, ValueError, r"page_table\[0, 2\] is in use.* 7 pages; got 1000000"),
        ({"key_lengths": [20, 49]}, ValueError, r"page_table\[1, 3\] is in use.*got -7"),
        ({"value": torch.zeros(6, 2, 16, 32)}, ValueError, "value must have the key's"),
        ({"key": torch.zeros(7, 2, 16, 32).half()}, TypeError, "one dtype"),
        ({"mask": Packed([0, 1, 3], [0, 1, 3], restart=True)}, ValueError, "leave key_cu_seqlens out"),
        ({"mask": Packed([0, 1, 3], restart=True), "bias": torch.zeros(3, 55)}, ValueError, "no columns"),
        ({"mask": Packed([0, 3], restart=True)}, ValueError, "a row for each sequence"),
    ],
)
def test_bad_pages_are_named(change, kind, message):
    with pytest.raises(kind, match=message):
        attention(torch.randn(2, 4, 3, 32), **Pool([20, 35], 16, "cpu", torch.float32).arguments() | change)


@needs_cuda
@pytest.mark.parametrize("backend", ["cutlass", "cutlass_mma"])
@pytest.mark.parametrize("page_size", [16, 32, 128, 1024])
@pytest.mark.parametrize(("q_len", "head_dim"), [(1, 128), (5, 64), (300, 128), (1100, 64)])
def test_the_kernels_read_long_samples_in_their_pages(q_len, head_dim, page_size, backend):
    pool = Pool([5003, 0, 1, 1300, 2048], page_size, "cuda", torch.bfloat16, dims=(head_dim, head_dim))
    query = torch.randn(5, 8, q_len, head_dim, device="cuda").bfloat16()
    arguments = {"query": query, "mask": Causal(), "backend": backend} | pool.arguments()
    assert "gathered" not in explain(**arguments).kernel
    heads = [torch.zeros(5, 2, pool.table.shape[1] * page_size, head_dim).to(query) for _ in range(2)]
    for n, own in enumerate(pool.heads):
        for padded, part in zip(heads, own, strict=True):
            padded[n, :, : part.shape[2]] = part[0]
    unpaged = Causal(arguments["key_lengths"] - q_len) & Padding(arguments["key_lengths"])
    assert torch.equal(attention(**arguments), attention(query, *heads, mask=unpaged, backend=backend))


@needs_cuda
@pytest.mark.parametrize("q_len", [1, 70])
def test_on_a_gpu_a_page_or_a_length_out_of_range_is_clamped(q_len):
    key, query = torch.randn(3, 2, 512, 64).cuda().bfloat16(), torch.randn(2, 4, q_len, 64).cuda().bfloat16()
    wrong = torch.tensor([[10**9, 1], [-5, 3]]).cuda(), torch.tensor([10**12, 900]).cuda()
    right = torch.tensor([[2, 1], [0, 2]]).cuda(), torch.tensor([1024, 900]).cuda()
    for backend in ("cutlass", "cutlass_mma", "naive"):
        got, clamped = (
            attention(query, key, key, page_table=t, key_lengths=n, backend=backend) for t, n in (wrong, right)
        )
        assert torch.equal(got, clamped)

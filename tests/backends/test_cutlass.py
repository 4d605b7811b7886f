"""What only the fused kernels can get wrong: persistent blocks, size classes, streams and threads."""

import gc
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from contract import (
    assert_within_bounds,
    backend_results,
    build_mask,
    exact_results,
    random_inputs,
    upstream_gradients,
    with_gradients,
)
from reference import error
from torch import bfloat16, float16, float32

import attnlayers
from attnlayers import Causal, Padding, attention, explain
from attnlayers.kernels.cuda.attention import backward, decode, programs
from attnlayers.kernels.cuda.jit.compiler import Target

pytestmark = pytest.mark.skipif(
    "cutlass" not in attnlayers.available_backends("cuda"), reason="needs an NVIDIA GPU and the cuda extra"
)

# (batch, heads, q_len, k_len), each with several jobs for every block
SIZES = {
    "small": (37, 12, 45, 531),
    "medium": (13, 12, 333, 405),
    "even": (11, 12, 470, 405),
    "large": (9, 12, 1091, 1030),
}


families = pytest.mark.parametrize("backend", ["cutlass", "cutlass_mma"])


def check(arguments, parts=(), backend="cutlass"):
    """Outputs and gradients, and that inference gives training's outputs."""
    is_large = arguments["query"].shape[:3] == SIZES["large"][:3]  # backward has no size classes
    arguments = arguments if is_large else with_gradients(arguments)
    exact = exact_results(arguments, parts)
    arguments = arguments | {"mask": build_mask(parts, "cuda")}
    got = backend_results(backend, arguments)
    assert_within_bounds(got, exact, backend_results("naive", arguments), str(parts)[:200])
    with torch.no_grad():
        assert torch.equal(backend_results(backend, arguments)["out"], got["out"])


def sized_inputs(size, dtype, head_dim):
    batch, heads, q_len, k_len = SIZES[size]
    tensors = random_inputs(
        "cuda", dtype, batch=batch, heads=heads, key_heads=4, q_len=q_len, k_len=k_len, head_dim=head_dim
    )
    assert size in explain(**tensors, backend="cutlass_mma").kernel
    return tensors | {"return_lse": True}


def ragged(size, side="right"):
    batch, _, q_len, k_len = SIZES[size]
    keys, queries = ([0, n, *torch.randint(n, (batch - 2,)).tolist()] for n in (k_len, q_len))
    return "Padding", {"key_lengths": keys, "query_lengths": queries[::-1], "side": side}


def check_interval_masks(size, dtype, head_dim, backend):
    arguments = sized_inputs(size, dtype, head_dim)
    check(arguments, [], backend)
    check(arguments, [("Causal", {})], backend)
    check(arguments, [("Window", {"left": 150, "right": 20}), ragged(size, "left")], backend)
    check(arguments | {"sinks": torch.randn(12, device="cuda")}, [("Chunked", {"size": 100}), ragged(size)], backend)


@families
@pytest.mark.parametrize("head_dim", [24, 64, 80, 128, 192, 256])
def test_blocks_work_through_many_uneven_jobs(head_dim, backend):
    for size in SIZES:
        check_interval_masks(size, bfloat16, head_dim, backend)


@pytest.mark.parametrize("head_dim", [24, 64, 256])
def test_float32_keeps_its_accuracy(head_dim):
    check_interval_masks("medium", float32, head_dim, "cutlass")


def test_float32_sums_do_not_drift_over_many_keys():
    arguments = random_inputs("cuda", float32, batch=1, q_len=4500, k_len=9000, head_dim=24)
    check(arguments | {"value": arguments["value"] + 3})


@pytest.fixture
def small_shared_memory(monkeypatch):
    """The tiles of a card with 99 KB of shared memory, on this one."""
    monkeypatch.setattr(Target, "shared_limit", 99 * 1024)
    for kernels in (programs.forward_kernel, programs.backward_kernel, decode.decode_kernel):
        kernels.cache_clear()
    yield
    for kernels in (programs.forward_kernel, programs.backward_kernel, decode.decode_kernel):
        kernels.cache_clear()


@pytest.mark.parametrize(("dtype", "head_dim"), [(bfloat16, 128), (bfloat16, 256), (float32, 256)], ids=str)
def test_tiles_for_small_shared_memory(small_shared_memory, dtype, head_dim):
    check_interval_masks("medium", dtype, head_dim, "cutlass_mma")


def wide_inputs(head_dim, value_dim, **sizes):
    sizes = {"batch": 3, "heads": 4, "key_heads": 2, "q_len": 333, "k_len": 405} | sizes
    return random_inputs("cuda", bfloat16, head_dim=head_dim, value_dim=value_dim, **sizes) | {"return_lse": True}


UNEVEN = "Padding", {"key_lengths": [0, 405, 131], "query_lengths": [333, 7, 200], "side": "left"}


@families
@pytest.mark.parametrize(
    "dims", [(192, 128), (136, 40), (64, 256), (264, 264), (512, 512), (576, 512), (64, 570)], ids=str
)
def test_wide_and_unequal_head_dims(dims, backend):
    check(wide_inputs(*dims, batch=12), [("Causal", {})], backend)
    check(wide_inputs(*dims) | {"sinks": torch.randn(4, device="cuda")}, [UNEVEN], backend)
    check(wide_inputs(*dims, q_len=3), [], backend)


@families
@pytest.mark.parametrize("dims", [(192, 128), (512, 512)], ids=str)
def test_wide_heads_take_planes_and_a_softcap(dims, backend):
    arguments = wide_inputs(*dims) | {"bias": torch.randn(3, 1, 1, 405, device="cuda"), "softcap": 3.0}
    check(arguments, [("Dense", {"visible": torch.rand(333, 405) < 0.8}), UNEVEN], backend)


def test_wide_heads_fit_small_shared_memory(small_shared_memory):
    for q_len in (333, 3):
        check(wide_inputs(576, 512, q_len=q_len), [("Causal", {})], "cutlass_mma")


@pytest.fixture
def bundled(monkeypatch):
    """What large calls go through: a block sums dK and dV over all the query heads of a key head."""
    monkeypatch.setattr(backward, "_bundle", lambda grid, _: grid.operands.query.shape[1] // grid.operands.key.shape[1])


@families
@pytest.mark.parametrize("dims", [(64, 64), (128, 128), (192, 128), (256, 256), (512, 512)], ids=str)
def test_a_block_sums_the_gradients_of_grouped_heads(bundled, dims, backend):
    check(wide_inputs(*dims, batch=20, heads=6), [("Causal", {})], backend)
    check(wide_inputs(*dims, heads=6), [("Window", {"left": 150, "right": 20}), UNEVEN], backend)


@pytest.mark.parametrize(("backend", "dtype"), [("cutlass", bfloat16), ("cutlass_mma", bfloat16), ("cutlass", float32)])
def test_grouped_heads_keep_what_is_their_own(bundled, backend, dtype):
    arguments = random_inputs("cuda", dtype, batch=3, heads=6, key_heads=2, q_len=333, k_len=405, head_dim=64)
    layout = ("BlockSparse", {"layout": torch.rand(3, 6, 3, 4) < 0.5})
    check(arguments | {"bias": torch.randn(3, 6, 1, 405, device="cuda")}, [layout], backend)
    term = attnlayers.DistanceBias(torch.randn(6, 99, device="cuda", requires_grad=True))

    def gradients(group):
        leaves = with_gradients(arguments)
        key, value = (leaves[name].repeat_interleave(group, 1) for name in ("key", "value"))
        torch.manual_seed(1)
        out = attention(leaves["query"], key, value, bias=term, dropout_p=0.2, backend=backend)
        return torch.autograd.grad(out, [*leaves.values(), term.table], out.detach())

    for got, apart in zip(gradients(1), gradients(3), strict=True):
        assert error(got, apart.double()) < (1e-5 if dtype == float32 else 1e-2)


@families
@pytest.mark.parametrize("bias_shape", ["11qk", "bhqk", "b11k"])
def test_planes_keep_pace_with_many_jobs(bias_shape, backend):
    batch, heads, q_len, k_len = SIZES["medium"]
    shape = [{"b": batch, "h": heads, "q": q_len, "k": k_len, "1": 1}[letter] for letter in bias_shape]
    arguments = sized_inputs("medium", bfloat16, 64) | {"bias": torch.randn(shape, device="cuda").bfloat16()}
    check(arguments, [ragged("medium")], backend)
    check(arguments, [("Dense", {"visible": torch.rand(batch, 1, q_len, k_len) < 0.8}), ("Causal", {})], backend)


@pytest.mark.parametrize("head_dim", [24, 64])
def test_tall_tiles_take_planes_over_keys(head_dim):
    batch, _, _, k_len = SIZES["even"]
    arguments = sized_inputs("even", float16, head_dim)
    arguments["bias"] = 4 * torch.randn(batch, 1, 1, k_len, device="cuda").half()
    check(arguments, [ragged("even")])
    check(arguments, [("Dense", {"visible": torch.rand(batch, 1, 1, k_len) < 0.8})])


@families
@pytest.mark.parametrize(("q_len", "head_dim"), [(900, 32), (900, 64), (330, 128)])
def test_few_tall_tiles_split_the_keys(q_len, head_dim, backend):
    arguments = random_inputs("cuda", bfloat16, batch=1, heads=4, q_len=q_len, k_len=12_001, head_dim=head_dim)
    arguments |= {"return_lse": True, "sinks": torch.randn(4, device="cuda") + 8}
    assert re.search("(medium|even) sizes.*keys split", explain(**arguments, backend=backend).kernel)
    check(arguments, [], backend)
    check(arguments, [("Causal", {}), ("Padding", {"key_lengths": [700], "query_lengths": [q_len - 99]})], backend)


@families
@pytest.mark.parametrize(("side", "size", "head_dim"), [("left", "medium", 64), ("right", "even", 24)])
def test_nan_in_padding_changes_no_bit(side, size, head_dim, backend, deterministic):
    arguments = sized_inputs(size, bfloat16, head_dim)
    mask = arguments["mask"] = build_mask([ragged(size, side)], "cuda")
    upstream = upstream_gradients(arguments)
    clean = backend_results(backend, with_gradients(arguments), upstream)

    def poisoned(tensor, lengths):
        return tensor.masked_fill(~Padding(lengths, side=side).to_dense(1, tensor.shape[2]).mT, torch.nan)

    for name, lengths in (("query", mask.query_lengths), ("key", mask.key_lengths), ("value", mask.key_lengths)):
        arguments[name] = poisoned(arguments[name], lengths)
    upstream["out"] = poisoned(upstream["out"], mask.query_lengths)
    got = backend_results(backend, with_gradients(arguments), upstream)
    assert all(torch.equal(got[name], clean[name]) for name in clean)


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@families
@pytest.mark.parametrize("head_dim", [64, 256])
def test_deterministic_mode_orders_the_sums_of_a_shared_bias(head_dim, backend, deterministic):
    tensors = random_inputs("cuda", bfloat16, batch=5, heads=4, key_heads=2, q_len=333, k_len=700, head_dim=head_dim)
    for shared in ((1, 1), (1, 4), (5, 1)):
        arguments = tensors | {"bias": torch.randn(*shared, 333, 700, device="cuda")}
        check(arguments, [("Causal", {})], backend)
        first, *others = (backend_results(backend, with_gradients(arguments)) for _ in range(3))
        assert all(torch.equal(first[name], other[name]) for other in others for name in first)


@pytest.mark.parametrize(("backend", "dtype"), [("cutlass", bfloat16), ("cutlass_mma", bfloat16), ("cutlass", float32)])
@pytest.mark.parametrize("q_len", [1, 5])
def test_few_queries_split_the_keys_and_pack_the_heads(q_len, dtype, backend):
    arguments = random_inputs("cuda", dtype, batch=3, heads=8, key_heads=2, q_len=q_len, k_len=5003, head_dim=64)
    arguments["query"] = arguments["query"].transpose(1, 2).contiguous().transpose(1, 2)
    arguments |= {"return_lse": True, "sinks": torch.randn(8, device="cuda") + 8}
    assert re.search("4 heads to a tile, keys split", explain(**arguments, backend=backend).kernel)
    lengths = ("Padding", {"key_lengths": [0, 130, 4999]})
    check(arguments, [], backend)
    check(arguments, [("Causal", {"offset": [3000, 2, 4000]}), lengths], backend)
    check(arguments | {"bias": torch.randn(3, 8, q_len, 5003, device="cuda").to(dtype)}, [lengths], backend)


@families
@pytest.mark.parametrize(("batch", "q_len", "k_len"), [(3, 1, 5003), (37, 45, 531)])
def test_a_repeated_launch_reads_the_new_tensors(batch, q_len, k_len, backend, monkeypatch):
    def fresh():
        arguments = random_inputs("cuda", bfloat16, batch=batch, heads=8, q_len=q_len, k_len=k_len, head_dim=64)
        bias = torch.randn(batch, 8, q_len, k_len, device="cuda").bfloat16()
        lengths = {"key_lengths": torch.randint(k_len, (batch,)).tolist(), "query_lengths": [q_len] * batch}
        parts = [("Padding", lengths), ("Causal", {"offset": torch.randint(k_len, (batch,)).tolist()})]
        return arguments | {"bias": bias, "sinks": torch.randn(8, device="cuda"), "return_lse": True}, parts

    first, parts = fresh()
    check(first | {"value": first["key"]}, parts, backend)
    with monkeypatch.context() as patch:
        patch.setattr("attnlayers.kernels.cuda.attention.passes.Forward", None)  # so that planning again would fail
        check(*fresh(), backend)
    shifted = torch.randn(first["key"].numel() + 1, device="cuda").bfloat16()[1:].view_as(first["key"])
    check(first | {"key": shifted}, parts, backend)  # the same strides, but not aligned


@pytest.mark.parametrize(("backend", "dtype"), [("cutlass", bfloat16), ("cutlass_mma", bfloat16), ("cutlass", float32)])
@pytest.mark.parametrize("key_heads", [2, 8])
def test_a_repeated_backward_pass_reads_the_new_tensors(key_heads, dtype, backend, monkeypatch):
    def fresh():
        tensors = random_inputs("cuda", dtype, batch=9, heads=8, key_heads=key_heads, q_len=150, k_len=333, head_dim=64)
        lengths = {"key_lengths": torch.randint(333, (9,)).tolist(), "query_lengths": torch.randint(150, (9,)).tolist()}
        parts = [("Padding", lengths), ("Chunked", {"size": 50, "left_chunks": 2, "offset": torch.randint(333, (9,))})]
        return tensors | {"return_lse": True}, parts

    first, parts = fresh()
    check(first | {"value": first["key"]}, parts, backend)
    with monkeypatch.context() as patch:
        patch.setattr("attnlayers.kernels.cuda.attention.passes.Backward", None)  # so that planning again would fail
        check(*fresh(), backend)


def test_upstream_gradients_need_not_be_plain_memory():
    leaves = list(with_gradients(random_inputs("cuda", bfloat16, head_dim=64)).values())
    out = attention(*leaves, backend="cutlass")
    upstream = torch.randn_like(out)

    def gradient(grad_out, **options):
        return torch.autograd.grad(out, leaves[2], grad_out, retain_graph=True, **options)[0]

    expected = gradient(upstream)
    shifted = upstream.new_empty(upstream.numel() + 1)[1:].view_as(upstream).copy_(upstream)
    assert torch.equal(gradient(shifted), expected)
    assert torch.equal(gradient((-upstream)._neg_view()), expected)
    assert torch.equal(gradient(torch.stack([upstream, upstream]), is_grads_batched=True)[1], expected)


def test_double_backward_says_what_to_use():
    query, key, value = with_gradients(random_inputs("cuda", bfloat16, head_dim=64)).values()
    (gradient,) = torch.autograd.grad(attention(query, key, value, backend="cutlass").sum(), query, create_graph=True)
    with pytest.raises(RuntimeError, match=r"no double backward.*naive"):
        gradient.sum().backward()


@families
def test_a_whole_training_step_replays_as_a_graph_with_fresh_dropout(backend):
    model = attnlayers.TransformerEncoder(2, 128, 2, 256, attn_dropout=0.3, backend=backend, device="cuda")
    optimiser = torch.optim.SGD(model.parameters(), lr=torch.tensor(0.0, device="cuda"), fused=True)
    tokens, target = torch.randn(2, 4, 200, 128, device="cuda")
    mask = Padding(torch.tensor([200, 17, 130, 64], device="cuda"))

    def step():
        optimiser.zero_grad()
        with torch.autocast("cuda", bfloat16, cache_enabled=False):
            loss = torch.nn.functional.mse_loss(model(tokens, mask=mask), target)
        loss.backward()
        optimiser.step()
        return loss.detach()

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        loss = step()

    def replay():
        graph.replay()
        return loss.item()

    frozen = [replay() for _ in range(4)]
    assert len(set(frozen)) == 4
    optimiser.param_groups[0]["lr"].fill_(1.0)
    assert [replay() for _ in range(30)][-1] < 0.8 * frozen[0]


@families
@pytest.mark.parametrize("start", [0, -300])
@pytest.mark.parametrize("step", [-0.5, 0.03, 0.5])
def test_a_row_maximum_that_keeps_moving(step, start, backend):
    arguments = random_inputs("cuda", float16, q_len=70, k_len=900, head_dim=64)
    bias = torch.arange(900, device="cuda").view(1, 1, 1, -1) * step + start
    check(arguments | {"bias": bias, "return_lse": True}, [], backend)


@pytest.mark.parametrize("poison", [torch.nan, -torch.nan, torch.inf])
@pytest.mark.parametrize("size", ["medium", "even"])
def test_a_bad_score_spoils_its_rows_and_no_others(size, poison):
    arguments = sized_inputs(size, float16, 24) | {"return_lse": False, "backend": "cutlass"}
    bias = torch.zeros(SIZES[size][0], 1, 1, SIZES[size][3], device="cuda").half()
    clean = attention(**arguments, bias=bias)
    bias[0, ..., 3] = bias[1, ..., 300] = poison
    out = attention(**arguments, bias=bias)
    assert out[:2].isnan().all() and torch.equal(out[2:], clean[2:])


def test_the_kernel_runs_on_the_current_stream():
    query, key, value = random_inputs("cuda", bfloat16, head_dim=64).values()
    expected = attention(query, key, value, backend="cutlass")
    late_value = torch.zeros_like(value)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        out = attention(query, key, late_value.copy_(value), backend="cutlass")
    torch.cuda.synchronize()
    assert torch.equal(out, expected)


def test_threads_compile_and_launch_at_once():
    problems = [
        random_inputs("cuda", float16, batch=20, heads=8, q_len=200 + n, k_len=300, head_dim=144) for n in range(6)
    ]
    torch.cuda.synchronize()
    start = threading.Barrier(len(problems))

    def work(tensors):
        start.wait()
        with torch.cuda.stream(torch.cuda.Stream()):
            return [attention(**tensors, mask=Causal(), backend="cutlass") for _ in range(30)]

    with ThreadPoolExecutor(len(problems)) as pool:
        results = list(pool.map(work, problems))
    torch.cuda.synchronize()
    for tensors, outputs in zip(problems, results, strict=True):
        check(tensors, [("Causal", {})])
        expected = attention(**tensors, mask=Causal(), backend="cutlass")
        assert all(torch.equal(out, expected) for out in outputs)


def test_the_first_call_of_a_variant_may_be_inside_a_graph_capture():
    tensors = random_inputs("cuda", bfloat16, head_dim=224)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attention(**tensors, backend="cutlass")
    graph.replay()
    check(tensors)
    assert torch.equal(out, attention(**tensors, backend="cutlass"))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_kernel_runs_on_the_tensors_device():
    tensors = random_inputs("cuda:0", bfloat16, head_dim=64)
    out = attention(**{name: tensor.to("cuda:1") for name, tensor in tensors.items()}, backend="cutlass")
    assert torch.equal(out.cpu(), attention(**tensors, backend="cutlass").cpu())
    assert torch.cuda.current_device() == 0


def test_the_output_is_laid_out_like_the_query():
    tokens_first = torch.randn(2, 50, 4, 20, device="cuda").half().transpose(1, 2)
    assert attention(tokens_first, tokens_first, tokens_first, backend="cutlass").transpose(1, 2).is_contiguous()
    heads_first = tokens_first.contiguous()
    assert attention(heads_first, heads_first, heads_first, backend="cutlass").is_contiguous()


def test_memory_is_linear_in_length():
    query = torch.randn(1, 2, 50_001, 64, device="cuda", dtype=bfloat16)
    mask = attnlayers.Chunked(64, 3) & Causal() & Padding(torch.tensor([49_000], device="cuda"))
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = attention(query.requires_grad_(), query, query, mask=mask, backend="cutlass")
    assert torch.cuda.max_memory_allocated() - before < 2.5 * query.nbytes  # the output and its residual
    out.backward(query.detach())
    assert torch.cuda.max_memory_allocated() - before < 8 * query.nbytes  # those, three gradients, dQ's sums


def test_forward_mode_gradients_are_refused_not_dropped():
    query, key, value = random_inputs("cuda", float16).values()
    with torch.autograd.forward_ad.dual_level(), pytest.raises(attnlayers.UnsupportedError, match="forward-mode"):
        attention(torch.autograd.forward_ad.make_dual(query, query), key, value, backend="cutlass")

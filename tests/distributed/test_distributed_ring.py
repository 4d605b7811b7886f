"""`ring_attention` gives each rank its share of the float64 answer, in memory and work that shrink with the share."""

import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from contract import (
    assert_within_bounds,
    backend_results,
    build_mask,
    exact_results,
    random_inputs,
    results,
    upstream_gradients,
    with_gradients,
)
from hypothesis import assume, given
from hypothesis import strategies as st
from ranks import assert_close, gathered, groups, on_every_rank, summed
from reference import exact_attention
from strategies import FLOATS, INTERVAL_MASKS, LAYOUTS, laid_out, mask_part, plane_shapes
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

from attnlayers import ALiBi, Backend, BlockSparse, Causal, Padding, UnsupportedError, Window, register_backend
from attnlayers.backends import _registry
from attnlayers.diagnostics._measure import peak_bytes
from attnlayers.distributed import ring_attention, shard_sequence, unshard_sequence

HEADS = ("query", "key", "value")


def shares(arguments, mesh, layout="contiguous"):
    """The call as this rank makes it."""
    cut = {name: laid_out(shard_sequence(arguments[name].detach(), mesh, 2), layout) for name in HEADS}
    return (
        arguments | {name: t.requires_grad_(arguments[name].requires_grad) for name, t in cut.items()} | {"group": mesh}
    )


def ring_results(mesh, arguments, layout="contiguous"):
    """What `contract.results` gives in one process."""
    upstream = {name: shard_sequence(t, mesh, 2) for name, t in upstream_gradients(arguments).items()}
    got = results(ring_attention, shares(arguments, mesh, layout), upstream)
    return {
        name: summed(t, mesh) if name in ("bias", "sinks") else unshard_sequence(t, mesh, 2) for name, t in got.items()
    }


def check_call(mesh, arguments, parts, backends, layout="contiguous"):
    exact = exact_results(arguments, parts)
    arguments = arguments | {"mask": build_mask(parts, mesh.device_type)}
    naive = backend_results("naive", arguments)
    for backend in backends:
        assert_within_bounds(ring_results(mesh, arguments | {"backend": backend}, layout), exact, naive, backend)


@st.composite
def ring_calls(draw, size):
    names = draw(st.lists(st.sampled_from([*INTERVAL_MASKS, "Dense", "BlockSparse", "Union", "Global"]), max_size=3))
    names += draw(st.sampled_from([[], [], ["Restart"]]))
    batch = 1 if {"Packed", "Restart"} & set(names) else 2
    heads, key_heads = draw(st.sampled_from([(4, 2), (2, 2), (3, 1)]))
    q_chunk = draw(st.sampled_from([4, 3, 1]))
    k_chunk = draw(st.sampled_from([q_chunk, q_chunk, 2, 7]))
    shape = (batch, heads, 2 * size * q_chunk, 2 * size * k_chunk)
    spans = st.sampled_from(["qk", "k", "q", ""])
    parts = [draw(mask_part(name, shape, draw(spans))) for name in names]
    for rows, columns in (part["block_shape"] for name, part in parts if name == "BlockSparse"):
        assume(q_chunk % rows == 0 and k_chunk % columns == 0)
    options = {
        "scale": draw(st.sampled_from([None, -0.5, 0.0])),
        "softcap": draw(st.sampled_from([None, 2.0])),
        "return_lse": draw(st.booleans()),
    }
    dtype, backend = draw(st.sampled_from(FLOATS[::-1])), draw(st.sampled_from(["naive", "block_sparse"]))
    layout, has_sinks = draw(st.sampled_from(LAYOUTS[:5])), draw(st.booleans())
    bias_shape = draw(st.none() | plane_shapes(draw(spans), shape))
    return shape, key_heads, parts, options, bias_shape, has_sinks, layout, dtype, backend


def check_drawn_call(mesh, shape, key_heads, parts, options, bias_shape, has_sinks, layout, dtype, backend):
    sizes = dict(zip(("batch", "heads", "q_len", "k_len"), shape, strict=True))
    arguments = random_inputs("cpu", dtype, key_heads=key_heads, head_dim=5, value_dim=3, **sizes) | options
    if bias_shape is not None:
        arguments["bias"] = torch.randn(bias_shape).to(dtype).masked_fill(torch.rand(bias_shape) < 0.2, -math.inf)
    if has_sinks:
        arguments["sinks"] = torch.randn(shape[1]).to(dtype)
    check_call(mesh, with_gradients(arguments), parts, [backend], layout)


@groups()
@given(data=st.data())
def test_any_call_equals_float64(ranks, data):
    ranks.run(check_drawn_call, *data.draw(ring_calls(ranks.size)))


MASKS = {
    "none": [],
    "causal": [("Causal", {})],
    "window_and_padding": [
        ("Window", {"left": 70, "right": 3}),
        ("Padding", {"key_lengths": [150], "query_lengths": [170], "side": "left"}),
    ],
    "packed_causal": [("Packed", {"cu_seqlens": [0, 5, 100, 101, 180]}), ("Causal", {})],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("mask", MASKS)
@on_every_rank(gpu=True)
def test_narrow_dtypes_keep_the_accuracy_of_one_process(mesh, mask, dtype):
    device = mesh.device_type
    arguments = random_inputs(device, dtype, batch=1, heads=4, key_heads=2, q_len=192, k_len=192, head_dim=64)
    arguments |= {"sinks": torch.randn(4, device=device), "return_lse": True} if mask == "causal" else {}
    check_call(mesh, with_gradients(arguments), MASKS[mask], ["cutlass" if device == "cuda" else "auto"])


@on_every_rank()
def test_a_block_layout_and_a_float32_bias_beside_float16(mesh):
    arguments = random_inputs("cpu", torch.float16, q_len=64, k_len=32) | {"bias": torch.randn(1, 2, 64, 32)}
    layout = {"layout": torch.rand(2, 2, 16, 16) < 0.4, "block_shape": (4, 2)}
    check_call(mesh, with_gradients(arguments), [("BlockSparse", layout), ("Causal", {})], ["auto", "block_sparse"])


@on_every_rank()
def test_nan_in_the_padding_reaches_nothing(mesh):
    arguments = with_gradients(random_inputs("cpu", torch.float64, q_len=16, k_len=16) | {"return_lse": True})
    parts = [("Padding", {"key_lengths": [5, 0], "query_lengths": [5, 0]})]
    exact = exact_results(arguments, parts)
    for name in HEADS:
        arguments[name].data[0, :, 5:] = arguments[name].data[1] = math.nan
    for backend in ("naive", "block_sparse"):
        assert_close(ring_results(mesh, arguments | {"mask": build_mask(parts, "cpu"), "backend": backend}), exact)


@on_every_rank(sizes=[2])
def test_rows_of_a_huge_bias_still_have_weights_that_sum_to_one(mesh):
    arguments = with_gradients(random_inputs("cpu", torch.float32, q_len=8, k_len=8), ["value"])
    arguments["query"].zero_()
    assert_close(ring_results(mesh, arguments | {"bias": torch.full((8, 8), -1e9)}), exact_results(arguments), 1e-5)


@on_every_rank()
def test_a_bias_that_is_constant_along_rows_gets_no_gradient_from_rounding(mesh):
    arguments = random_inputs("cpu", torch.bfloat16, heads=4, q_len=24, k_len=24)
    arguments["bias"] = torch.tensor([0.5, -1, 2, torch.finfo(torch.bfloat16).min]).bfloat16().view(1, 4, 1, 1)
    check_call(mesh, with_gradients(arguments), [], ["naive", "block_sparse"])


@pytest.mark.parametrize("empty", ["batch", "q_len", "k_len"])
@on_every_rank(sizes=[2])
def test_empty_calls(mesh, empty):
    arguments = random_inputs("cpu", torch.float64, **{"q_len": 8, "k_len": 8} | {empty: 0})
    check_call(mesh, with_gradients(arguments | {"return_lse": True}), [("Causal", {})], ["auto"])


@pytest.mark.parametrize("name", ["query", "value", "bias", "sinks"])
@on_every_rank(sizes=[2])
def test_one_input_alone_may_need_a_gradient(mesh, name):
    arguments = random_inputs("cpu", torch.float64, q_len=8, k_len=8)
    arguments |= {"bias": torch.randn(8, 8).double(), "sinks": torch.randn(2).double()}
    check_call(mesh, with_gradients(arguments, [name]), [("Causal", {})], ["auto"])


@on_every_rank(sizes=[2])
def test_masks_may_change_between_forward_and_backward(mesh):
    arguments = with_gradients(random_inputs("cpu", torch.float64, q_len=8, k_len=8))
    lengths, visible = torch.tensor([7, 3]), torch.rand(8, 8) < 0.7
    exact = exact_results(arguments, [("Padding", {"key_lengths": [7, 3]}), ("Dense", {"visible": visible})])
    ours = shares(arguments, mesh)
    out = ring_attention(**ours, mask=Padding(lengths) & visible)
    lengths.fill_(1), visible.fill_(False)
    out.backward(shard_sequence(upstream_gradients(arguments)["out"], mesh, 2))
    assert_close({name: unshard_sequence(ours[name].grad, mesh, 2) for name in HEADS}, {n: exact[n] for n in HEADS})


@pytest.mark.parametrize("recompute", [False, True])
@on_every_rank(gpu=True)
def test_backward_sees_the_forward_draw_and_no_two_blocks_draw_alike(mesh, recompute):
    device, length, rate = mesh.device_type, 64, 0.25
    arguments = random_inputs(device, torch.float32, q_len=length, k_len=length, head_dim=length)
    arguments["value"] = torch.eye(length, device=device).repeat(2, 2, 1, 1)  # so the output is the dropped weights
    d_out = upstream_gradients(arguments)["out"]
    for backend in ["cutlass"] if device == "cuda" else ["naive", "block_sparse"]:
        ours = shares(with_gradients(arguments), mesh) | {"dropout_p": rate, "backend": backend}
        out = checkpoint(ring_attention, use_reentrant=False, **ours) if recompute else ring_attention(**ours)
        again = ring_attention(**ours)
        out.backward(shard_sequence(d_out, mesh, 2))
        got = {"out": out} | {name: ours[name].grad for name in HEADS}
        got = {name: unshard_sequence(tensor.detach(), mesh, 2) for name, tensor in got.items()}

        kept = got["out"] != 0
        query, key, value = (arguments[name].double().requires_grad_() for name in HEADS)
        exact = (exact_attention(query, key, value.detach())[0] * kept / (1 - rate)) @ value
        exact.backward(d_out)
        assert_close(got, {"out": exact, "query": query.grad, "key": key.grad, "value": value.grad}, 1e-5)
        assert kept.float().mean().item() == pytest.approx(1 - rate, abs=0.02)
        chunk = length // (2 * mesh.size())
        blocks = kept.unfold(2, chunk, chunk).unfold(3, chunk, chunk).movedim((2, 3), (0, 1)).flatten(2).flatten(0, 1)
        assert len(blocks.unique(dim=0)) == len(blocks), "two blocks drew alike"
        assert not torch.equal(again != 0, out != 0), "two calls drew alike"


class Counting(Backend):
    """A user's backend, which takes no sinks."""

    scores = 0

    def refusals(self, call):
        return [] if call.sinks is None else ["sinks"]

    def run(self, call):
        self.scores += call.query.shape[2] * call.key.shape[2]
        return exact_attention(call.query, call.key, call.value, visible=call.visible(), scale=call.scale)


@on_every_rank()
def test_a_registered_backend_runs_it_and_a_causal_mask_gives_all_ranks_equal_work(mesh):
    chunk, size, counting = 3, mesh.size(), Counting()
    arguments = random_inputs("cpu", torch.float64, q_len=2 * size * chunk, k_len=2 * size * chunk)
    arguments = with_gradients(arguments | {"sinks": torch.randn(2).double()})
    with mock.patch.dict(_registry.BACKENDS):
        register_backend("counting", counting)
        check_call(mesh, arguments, [("Causal", {})], ["counting"])
        assert counting.scores == 2 * (2 * size + 1) * chunk**2, counting.scores  # both passes, of 4 · size blocks
        counting.scores = 0
        ring_attention(**shares(arguments, mesh), mask=Window(2, 0), backend="counting")
        assert counting.scores <= 4 * chunk**2, counting.scores


def memory_of_a_share(mesh):
    """What stays between the passes, and the peak over both, in shares of the key, for 128 tokens a rank."""
    heads = with_gradients(random_inputs("cpu", torch.float32, batch=1, heads=4, q_len=128, k_len=128, head_dim=256))
    saved = []

    def step():
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes) or t, lambda t: t):
            out = ring_attention(**heads, group=mesh, mask=Causal(), backend="block_sparse")
        torch.autograd.grad(out, list(heads.values()), out)

    peak = peak_bytes(step, [])
    return sum(saved) / heads["key"].nbytes, peak / heads["key"].nbytes


@on_every_rank(sizes=[4])
def test_memory_follows_the_share_and_not_the_sequence(mesh):
    three = dist.new_group([0, 1, 2])  # the fewest ranks among which keys and gradients travel at once
    saved, peak = memory_of_a_share(mesh)
    assert saved < 4.1, saved  # query, key, value, output and LSE
    if dist.get_rank() < 3:
        assert (saved, peak) == pytest.approx(memory_of_a_share(three), abs=0.1)


@on_every_rank(sizes=[4])
def test_groups_need_not_be_the_world(mesh):
    strided = init_device_mesh("cpu", (2, 2), mesh_dim_names=("cp", "dp"))["cp"]  # ranks 0 and 2, and 1 and 3
    torch.manual_seed(dist.get_rank() % 2)
    check_call(
        strided, with_gradients(random_inputs("cpu", torch.float64, q_len=8, k_len=8)), MASKS["causal"], ["auto"]
    )


@on_every_rank()
def test_messages_are_contiguous_and_every_rank_posts_the_same_batches(mesh):
    arguments = with_gradients(random_inputs("cpu", torch.bfloat16, q_len=16, k_len=16, value_dim=8))
    with mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as exchange:
        posted = []
        exchange.side_effect = lambda operations: posted.append(list(operations)) or mock.DEFAULT
        ring_results(mesh, arguments | {"mask": Window(1, 0, offset=-12)}, "heads_inside")  # most ranks see nothing
    assert len(posted) == 2 * mesh.size(), len(posted)
    assert all(operation.tensor.is_contiguous() for batch in posted for operation in batch)
    sent, received = (
        [[(o.tensor.shape, o.tensor.dtype) for o in batch if o.op is kind] for batch in posted]
        for kind in (dist.isend, dist.irecv)
    )
    everyones = [None] * mesh.size()
    dist.all_gather_object(everyones, sent)
    assert everyones == [received] * mesh.size()


@on_every_rank(gpu=True)
def test_autocast_and_no_host_reads(mesh):
    device = mesh.device_type
    arguments = with_gradients(random_inputs(device, torch.float32, heads=4, q_len=32, k_len=32, head_dim=64))
    ours = shares(arguments, mesh) | {"mask": Causal() & Padding(torch.tensor([32, 9], device=device))}
    narrow = ring_attention(**ours | {name: ours[name].bfloat16() for name in HEADS})
    narrow.sum().backward()  # NCCL connects, and the kernels load
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    with torch.autocast(device, torch.bfloat16):
        out = ring_attention(**ours)
        out.sum().backward()
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("default")
    assert out.dtype == torch.bfloat16 and torch.equal(out, narrow)


@on_every_rank()
def test_shares_are_zigzag_and_come_back_whole_with_their_gradient(mesh):
    rank, size = mesh.get_local_rank(), mesh.size()
    tokens = torch.arange(4 * size)
    last = 2 * (2 * size - 1 - rank)
    assert shard_sequence(tokens, mesh, dim=0).tolist() == [2 * rank, 2 * rank + 1, last, last + 1]
    assert torch.equal(unshard_sequence(shard_sequence(tokens[None], dist.group.WORLD), mesh, -1), tokens[None])
    share = shard_sequence(torch.randn(2, 4 * size, 3), mesh).requires_grad_()
    weights = torch.randn(size, 2, 4 * size, 3).double()
    (unshard_sequence(share.double(), mesh) * weights[rank]).sum().backward()
    assert_close({"share": share.grad}, {"share": shard_sequence(weights.sum(0), mesh)}, 1e-6)


@on_every_rank()
def test_bad_calls_raise_on_every_rank_and_leave_the_group_usable(mesh):
    size = mesh.size()
    x = torch.randn(1, 2, 4, 8, requires_grad=True)
    longer = torch.randn(1, 2, 4 + 2 * mesh.get_local_rank(), 8)
    whole_blocks = BlockSparse(torch.ones(1, 1, size, size, dtype=torch.bool), (4, 4))
    for error, message, call in [
        (ValueError, f"multiple of {2 * size}.* pad it to {2 * size} ", lambda: shard_sequence(x[:, :1], mesh)),
        (ValueError, "dim must be", lambda: shard_sequence(x, mesh, dim=4)),
        (TypeError, "x must be a tensor", lambda: unshard_sequence([x], mesh)),
        (TypeError, "group must be", lambda: ring_attention(x, x, x, None)),
        (ValueError, "1-D mesh", lambda: ring_attention(x, x, x, init_device_mesh("cpu", (1, size)))),
        (ValueError, "every rank must pass the same shapes", lambda: ring_attention(x, longer, longer, mesh)),
        (ValueError, "every rank must pass the same shape", lambda: unshard_sequence(longer, mesh, 2)),
        (ValueError, "two equal chunks", lambda: ring_attention(x[:, :, :3], x, x, mesh)),
        (ValueError, rf"bias must be \(Tq, Tk\) = \({4 * size},", lambda: ring_attention(x, x, x, mesh, bias=x[0, 0])),
        (ValueError, "key_lengths must lie", lambda: ring_attention(x, x, x, mesh, mask=Padding([4 * size + 1]))),
        (UnsupportedError, "whole blocks", lambda: ring_attention(x, x, x, mesh, mask=whole_blocks)),
        (UnsupportedError, "LSE", lambda: ring_attention(x, x, x, mesh, mask=Causal(2 - 4 * size), backend="sdpa")),
        (
            RuntimeError,
            "no second derivative",
            lambda: torch.autograd.grad(ring_attention(x, x, x, mesh).sum(), x, create_graph=True),
        ),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert [rank.item() for rank in gathered(torch.tensor(mesh.get_local_rank()), mesh)] == list(range(size))


@on_every_rank(sizes=(2,))
def test_a_mask_may_change_before_backward_when_only_a_term_learns(mesh):
    arguments = shares(random_inputs("cpu", torch.float64, q_len=8, k_len=8), mesh)
    slopes, visible = torch.rand(2, dtype=torch.float64, requires_grad=True), torch.rand(8, 8) < 0.7

    def loss():
        return ring_attention(**arguments, mask=visible, bias=ALiBi(slopes)).square().sum()

    expected, pending = torch.autograd.grad(loss(), slopes), loss()
    visible.fill_(True)
    torch.testing.assert_close(torch.autograd.grad(pending, slopes), expected)

"""Block-sparse attention is right for every block shape, really skips, and needs memory linear in the length."""

import gc
import itertools
import math
import weakref

import pytest
import torch
import torch.nn.functional as F
from contract import (
    assert_within_bounds,
    backend_results,
    build_mask,
    exact_results,
    needs_cuda,
    random_inputs,
    results,
    with_gradients,
)
from reference import Definitions
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.profiler import ProfilerActivity, profile

from attnlayers import (
    BlockSparse,
    Causal,
    Chunked,
    Packed,
    Padding,
    UnsupportedError,
    Window,
    attention,
    explain,
    merge_attention,
)
from attnlayers.kernels.block_lists import listed_size
from attnlayers.masks._lowered import Extent

SHAPES = list(itertools.product([128, 256, 512, 1024], repeat=2))
ODD_SHAPES = [(1, 1), (3, 7), (16, 16), (64, 32), (100, 130), (192, 320), (128, 48), (5000, 1)]


def inputs_for(device, **sizes):
    """One dtype and head dim on CUDA, where each needs kernels of its own."""
    dtype, head_dim = (torch.bfloat16, 64) if device == "cuda" else (torch.float32, 16)
    return random_inputs(device, dtype, **{"head_dim": head_dim} | sizes)


def random_blocks(block_shape, q_len, k_len, leading=(1, 2), density=0.5):
    layout = torch.rand(*leading, math.ceil(q_len / block_shape[0]), math.ceil(k_len / block_shape[1])) < density
    return "BlockSparse", {"layout": layout, "block_shape": block_shape}


def check(arguments, parts, function=None):
    exact = exact_results(arguments, parts)
    arguments = arguments | {"mask": build_mask(parts, arguments["query"].device)}
    got = results(function, arguments) if function else backend_results("block_sparse", arguments)
    assert_within_bounds(got, exact, backend_results("naive", arguments), "block_sparse")


@pytest.mark.parametrize("block_shape", SHAPES, ids=str)
def test_every_block_shape_with_gradients_of_output_lse_and_both(device, block_shape):
    (rows, columns), q_len, k_len = block_shape, block_shape[0] + 37, 2 * block_shape[1] + 70
    layout = torch.tensor([[[[1, 0, 1], [0, 0, 0]], [[0, 1, 0], [1, 1, 1]]]]).bool()
    parts = [("BlockSparse", {"layout": layout, "block_shape": (rows, columns)})]
    head_dim = {"head_dim": 128} if device == "cuda" else {}
    arguments = with_gradients(inputs_for(device, batch=1, key_heads=1, q_len=q_len, k_len=k_len, **head_dim))
    both = arguments | {"return_lse": True}
    exact_out, exact_both = exact_results(arguments, parts), exact_results(both, parts)
    # Gradients are linear in the upstream ones.
    exact_lse = exact_both | {name: exact_both[name] - exact_out[name] for name in ("query", "key", "value")}

    def lse_only(**call):
        out, lse = attention(**call)
        return out.detach(), lse

    mask = build_mask(parts, device)
    for label, function, call, exact in [
        ("output", attention, arguments, exact_out),
        ("both", attention, both, exact_both),
        ("lse", lse_only, with_gradients(both | {"value": both["value"].detach()}, ("query", "key")), exact_lse),
    ]:
        got, naive = (results(function, call | {"mask": mask, "backend": name}) for name in ("block_sparse", "naive"))
        assert_within_bounds(got, {name: exact[name] for name in naive}, naive, label)


@pytest.mark.parametrize("block_shape", ODD_SHAPES, ids=str)
def test_other_block_shapes(device, block_shape):
    arguments = with_gradients(inputs_for(device, q_len=385, k_len=401)) | {"return_lse": True}
    check(arguments, [random_blocks(block_shape, 385, 401, (2, 1), density=0.3)])


@pytest.mark.parametrize(
    "other",
    [
        ("Causal", {}),
        ("Window", {"left": 140, "right": 3, "offset": [0, 77]}),
        ("Chunked", {"size": 90, "left_chunks": 1}),
        ("Padding", {"key_lengths": [530, 131], "query_lengths": [200, 300], "side": "left"}),
        ("BlockSparse", {"layout": torch.tensor([[[[1, 0], [1, 1]]]]).bool(), "block_shape": (256, 384)}),
        ("BlockSparse", {"layout": torch.arange(36).view(2, 1, 3, 6) % 4 > 0, "block_shape": (100, 96)}),
    ],
    ids=["causal", "window", "chunks", "padding", "coarser_blocks", "odd_blocks"],
)
def test_joined_with_another_mask(device, other):
    arguments = with_gradients(inputs_for(device, heads=4, key_heads=2, q_len=300, k_len=530)) | {"return_lse": True}
    check(arguments, [random_blocks((128, 128), 300, 530, (2, 4), density=0.7), other])


@pytest.mark.parametrize("few_pairs", [0, math.inf], ids=["grouped_by_reach", "in_one_group"])
@pytest.mark.parametrize(
    "part",
    [
        ("Causal", {"offset": -200}),
        ("Window", {"left": 140, "right": 3, "offset": [0, 77]}),
        ("Padding", {"key_lengths": [700, 0], "query_lengths": [129, 600], "side": "left"}),
        ("Union", {"first": [("Window", {"left": 130, "right": 0})], "second": [("Global", {"keys": 3})]}),
    ],
    ids=lambda part: part[0],
)
def test_both_ways_of_planning_on_the_cpu(monkeypatch, few_pairs, part):
    monkeypatch.setattr("attnlayers.kernels.cpu.plan._FEW_PAIRS", few_pairs)
    check(with_gradients(inputs_for("cpu", q_len=600, k_len=700)), [part])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("bias_shape", [(2, 4, 300, 400), (1, 4, 1, 400), (2, 1, 300, 1)], ids=str)
def test_every_argument_at_once_on_the_cpu(dtype, bias_shape):
    arguments = random_inputs("cpu", dtype, heads=4, key_heads=2, q_len=300, k_len=400, value_dim=24)
    arguments |= {"bias": torch.randn(bias_shape).to(dtype), "sinks": torch.randn(4).to(dtype), "softcap": 2.0}
    parts = [random_blocks((128, 128), 300, 400, (2, 1)), ("Dense", {"visible": torch.rand(300, 400) < 0.9})]
    check(with_gradients(arguments) | {"return_lse": True}, [*parts, ("Causal", {})])


def test_merging_split_keys_equals_one_call(device):
    part = random_blocks((128, 128), 300, 600)
    part[1]["layout"][:, 0, 1, :2] = part[1]["layout"][:, 1, 2] = False

    def split_and_merged(query, key, value, mask, return_lse):
        pieces = zip(key.split(256, 2), value.split(256, 2), mask.layout.split(2, 3), strict=True)
        parts = [
            attention(query, keys, values, mask=BlockSparse(layout), return_lse=True, backend="block_sparse")
            for keys, values, layout in pieces
        ]
        return merge_attention(*zip(*parts, strict=True))

    check(with_gradients(inputs_for(device, q_len=300, k_len=600)) | {"return_lse": True}, [part], split_and_merged)


def test_backward_repeats_the_dropout_of_every_tile(device):
    """The output is linear in the values, so <out, g> = <value, dV> only if both passes drop the same weights."""
    arguments = inputs_for(device, q_len=400, k_len=500)
    value = arguments["value"].requires_grad_()
    call = arguments | {"mask": build_mask([random_blocks((128, 128), 400, 500)], device), "backend": "block_sparse"}
    out, threads = attention(**call, dropout_p=0.5), torch.get_num_threads()
    noise = (out - attention(**call)).detach()
    torch.set_num_threads(threads + 1)
    try:
        (d_value,) = torch.autograd.grad(out, value, noise)
    finally:
        torch.set_num_threads(threads)
    forward, backward = ((a.double() * b.double()).sum().item() for a, b in [(out, noise), (value, d_value)])
    assert forward > 1 and backward == pytest.approx(forward, rel=2e-2 if device == "cuda" else 1e-5)


def test_hidden_blocks_are_never_read(device):
    clean = inputs_for(device, q_len=300, k_len=640)
    part = random_blocks((128, 128), 300, 640, density=0.8)
    part[1]["layout"][..., [1, 4]] = False
    poisoned = {name: tensor.clone() for name, tensor in clean.items()}
    for name in ("key", "value"):
        poisoned[name][:, :, 128:256] = poisoned[name][:, :, 512:] = math.nan
    mask = {"mask": build_mask([part], device)}
    got = backend_results("block_sparse", with_gradients(poisoned) | mask)
    naive = backend_results("naive", with_gradients(clean) | mask)
    assert_within_bounds(got, exact_results(with_gradients(clean), [part]), naive, "block_sparse")


def training_profile(length, mask):
    query, key, value = (torch.randn(1, 1, length, 8, requires_grad=True) for _ in range(3))
    with profile(activities=[ProfilerActivity.CPU], with_flops=True, profile_memory=True) as profiler:
        attention(query, key, value, mask=mask, backend="block_sparse").sum().backward()
    return profiler.events()


@pytest.mark.parametrize(
    ("mask", "tiles"),
    [
        (None, 64),
        (BlockSparse(torch.eye(8, dtype=torch.bool)[None, None]), 8),
        (BlockSparse(torch.eye(32, dtype=torch.bool)[None, None], (32, 32)), 2),
        (BlockSparse(~torch.eye(8, dtype=torch.bool)[None, None]) & Causal(), 28),
        (Causal(), 36),
        (Window(100, 0), 15),
        (Chunked(256, 0), 16),
        (Padding([300], [500]), 12),
        (Packed([0, 128, 512]), 10),
        (torch.eye(1024, dtype=torch.bool), 8),
    ],
    ids=["none", "blocks", "small_blocks", "joined", "causal", "window", "chunks", "padding", "packed", "tensor"],
)
def test_the_cpu_multiplies_only_the_visible_tiles(mask, tiles):
    flops = sum(event.flops for event in training_profile(1024, mask) if event.name == "aten::bmm")
    assert flops == tiles * 7 * (2 * 128 * 128 * 8)  # two products forward and five backward


def test_memory_is_linear_in_the_length(device):
    length, mask = 45_001, Window(128, 128)
    if device == "cpu":
        # A Tq × Tk tensor of single bits would take 250 MB.
        largest = max(event.self_cpu_memory_usage for event in training_profile(length, mask))
        assert length * 8 * 4 <= largest < 100e6
        return
    arguments = with_gradients(inputs_for(device, batch=1, heads=1, q_len=length, k_len=length))
    mask = mask & BlockSparse.local_global_random(length, length, device=device)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    attention(**arguments, mask=mask, backend="block_sparse").sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 100e6


def lowered_blocks(mask, q_len, k_len, device):
    return mask._lower(Extent(None, None, q_len, k_len, torch.empty(0, device=device).device)).blocks


@pytest.mark.parametrize("block_shapes", [[(256, 128)], [(192, 100)], [(256, 512), (384, 256)], [(128, 64), (96, 128)]])
def test_the_lists_name_the_blocks_that_hold_a_visible_score(device, block_shapes):
    parts = [random_blocks(shape, 769, 1001, density=0.4) for shape in block_shapes]
    blocks = lowered_blocks(build_mask(parts, device), 769, 1001, device)
    visible = Definitions(1, 2, 769, 1001).visible(parts).float()
    touched = F.max_pool2d(
        visible, [listed_size(size, blocks.layout.device) for size in (blocks.rows, blocks.columns)], ceil_mode=True
    ).bool()
    for lists, expected in [(blocks.by_query, touched), (blocks.by_key, touched.mT)]:
        assert all(tensor.dtype == torch.int32 and tensor.is_contiguous() for tensor in lists)
        counts, indices, order = (tensor.cpu() for tensor in lists)
        assert indices.shape == expected.shape
        for row, count, listed in zip(expected.flatten(0, 2), counts.flatten(), indices.flatten(0, 2), strict=True):
            assert listed[:count].tolist() == row.nonzero().flatten().tolist()
        assert (counts.gather(2, order.long()).diff() <= 0).all()
        assert (order.sort().values == torch.arange(order.shape[2])).all()


def test_lists_are_made_once_and_die_with_their_masks(device):
    first, second, odd = (build_mask([random_blocks((size, size), 512, 512)], "cpu") for size in (128, 256, 100))
    for make in (lambda: first, lambda: odd & Causal(), lambda: first & Causal() & second):
        assert lowered_blocks(make(), 512, 512, device) is lowered_blocks(make(), 512, 512, device)
    merged = weakref.ref(lowered_blocks(first & second, 512, 512, device).layout)
    second = None
    gc.collect()
    assert merged() is None


def test_a_mask_made_and_used_in_inference_mode_serves_training(device):
    arguments = inputs_for(device, q_len=300, k_len=300)
    for sizes in ([128], [128, 256]):
        parts = [random_blocks((size, size), 300, 300, density=0.8) for size in sizes]
        with torch.inference_mode():
            mask = build_mask(parts, "cpu")
            attention(**arguments, mask=mask, backend="block_sparse")
        call = with_gradients(arguments) | {"mask": mask}
        got, naive = backend_results("block_sparse", call), backend_results("naive", call)
        assert_within_bounds(got, exact_results(call, parts), naive, "block_sparse")


def test_tracing_leaves_nothing_in_the_cache():
    parts = [random_blocks((size, size), 300, 300, density=0.8) for size in (128, 100)]
    call = inputs_for("cpu", q_len=300, k_len=300) | {"mask": build_mask(parts, "cpu"), "backend": "block_sparse"}
    with FakeTensorMode(allow_non_fake_inputs=True):
        attention(**call)
    torch.compiler.reset()
    naive = backend_results("naive", call)
    exact = exact_results({name: call[name] for name in ("query", "key", "value")}, parts)
    for function in (torch.compile(attention, fullgraph=True, dynamic=True, backend="aot_eager"), attention):
        assert_within_bounds(results(function, call), exact, naive, "block_sparse")


@needs_cuda
def test_capture_leaves_nothing_in_the_cache():
    parts = [random_blocks((size, size), 300, 300, density=0.8) for size in (128, 256)]
    arguments = inputs_for("cuda", q_len=300, k_len=300) | {"backend": "block_sparse"}
    expected, mask = attention(**arguments, mask=build_mask(parts, "cuda")), build_mask(parts, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = attention(**arguments, mask=mask)
    assert torch.equal(attention(**arguments, mask=mask), expected)
    graph.replay()
    assert torch.equal(replayed, expected)


def test_derivatives_that_the_cpu_path_lacks_are_refused():
    query, key, value = with_gradients(inputs_for("cpu")).values()

    def attend(query):
        return attention(query, key, value, backend="block_sparse").sum()

    (gradient,) = torch.autograd.grad(attend(query), query, create_graph=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        gradient.sum().backward()
    with pytest.raises(UnsupportedError, match=r"torch\.func"):
        torch.func.grad(attend)(query)
    with forward_ad.dual_level(), pytest.raises(UnsupportedError, match="forward-mode"):
        attend(forward_ad.make_dual(query, torch.ones_like(query)))


@pytest.mark.usefixtures("inductor")
def test_inductor_repeats_the_cpu_draw_and_draws_anew_for_each_call():
    query, key, value = inputs_for("cpu", q_len=40, k_len=16).values()
    values = [torch.eye(16).expand_as(value).clone().requires_grad_() for _ in range(2)]

    def attend(first, second):
        return [attention(query, key, v, dropout_p=0.5, backend="block_sparse") for v in (first, second, second)]

    torch.compiler.reset()
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        weights = torch.compile(attend, fullgraph=True)(*values)
        sum(weights).sum().backward()
    torch.testing.assert_close(values[0].grad[..., 0], weights[0].sum(2))
    assert not torch.equal(weights[1], weights[2])


@pytest.mark.parametrize(
    ("length", "options", "backend"),
    [
        (2048, {}, "sdpa"),
        (2048, {"mask": Causal()}, "sdpa"),
        (2048, {"mask": Padding([9])}, "sdpa"),
        (256, {"mask": Window(9, 9)}, "sdpa"),
        (256, {"return_lse": True}, "naive"),
        (2048, {"mask": Window(9, 9)}, "block_sparse"),
        (2048, {"mask": BlockSparse.local_global_random(2048, 2048)}, "block_sparse"),
        (2048, {"return_lse": True}, "block_sparse"),
        (2048, {"dropout_p": 0.1}, "block_sparse"),
        (20_000, {"mask": Causal(), "bias": torch.zeros(1, 1, 1, 20_000)}, "block_sparse"),
    ],
)
def test_what_auto_picks_on_the_cpu(length, options, backend):
    assert explain(**inputs_for("cpu", batch=1, q_len=length, k_len=length), **options).backend == backend

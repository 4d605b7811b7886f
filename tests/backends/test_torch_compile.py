"""No call reads a device value on the host, so whole-graph compilation and CUDA graphs work."""

import functools

import pytest
import torch
from contract import (
    able_backends,
    assert_within_bounds,
    backend_results,
    build_mask,
    exact_results,
    needs_cuda,
    random_inputs,
    results,
    upstream_gradients,
    with_gradients,
)
from strategies import laid_out

from attnlayers import (
    BlockSparse,
    Causal,
    Chunked,
    Packed,
    Padding,
    Window,
    attention,
    merge_attention,
)

BOOLS = torch.rand(9, 11, generator=torch.Generator().manual_seed(0)) < 0.7
MASKS = {  # for one sample of 9 queries and 11 keys
    "none": [],
    "causal": [("Causal", {"offset": 0})],
    "window_and_padding": [("Window", {"left": 3, "right": 1}), ("Padding", {"key_lengths": [7]})],
    "chunks_and_left_padding": [
        ("Chunked", {"size": 2, "left_chunks": 1, "offset": [1]}),
        ("Padding", {"key_lengths": [8], "query_lengths": [6], "side": "left"}),
    ],
    "packed_and_dense": [("Packed", {"cu_seqlens": [0, 3, 8]}), ("Dense", {"visible": BOOLS})],
    "block_sparse": [("BlockSparse", {"layout": BOOLS[None, None, :3, :3], "block_shape": (4, 4)})],
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def check_function(function, arguments, parts, label):
    """`function` stands for attention on these arguments under the mask that `parts` describe."""
    naive = backend_results("naive", arguments | {"mask": build_mask(parts, arguments["query"].device)})
    assert_within_bounds(results(function, arguments), exact_results(arguments, parts), naive, label)


def check_compiled_attention(arguments, parts):
    arguments = arguments | {"mask": build_mask(parts, arguments["query"].device)}
    for backend in able_backends(arguments):
        torch.compiler.reset()
        check_function(functools.partial(compiled(attention), backend=backend), arguments, parts, backend)


@pytest.mark.parametrize("name", MASKS)
def test_masks_built_outside_the_graph(device, name):
    check_compiled_attention(random_inputs(device, torch.float16, batch=1), MASKS[name])


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("extras", [False, True])
def test_every_argument_compiles(device, gradients, extras):
    arguments = random_inputs(device, torch.float16, batch=1, key_heads=1)
    arguments |= {"bias": torch.randn(9, 11).to(device, torch.float16), "scale": -0.2}
    if extras:
        arguments |= {"softcap": 2.0, "sinks": torch.randn(2, device=device), "return_lse": True}
    check_compiled_attention(with_gradients(arguments) if gradients else arguments, MASKS["window_and_padding"])


@pytest.mark.parametrize("layout", ["heads_inside", "odd_offset"])
def test_strided_inputs_compile(device, layout):
    arguments = {name: laid_out(tensor, layout) for name, tensor in random_inputs(device, torch.float16).items()}
    check_compiled_attention(arguments, [])


def test_masks_built_inside_the_graph(device):
    arguments = random_inputs(device, torch.float16, batch=1)
    bounds, visible = torch.tensor([0, 3, 8], device=device), BOOLS.to(device)
    parts = [
        ("Dense", {"visible": BOOLS}),
        ("Window", {"left": 4, "right": None}),
        ("Causal", {"offset": [3]}),
        ("Chunked", {"size": 2}),
        ("Packed", {"cu_seqlens": [0, 3, 8]}),
        ("Padding", {"key_lengths": [7]}),
    ]

    def attend(query, key, value, backend):
        mask = Window(4, None) & visible & Causal(bounds[1:2]) & Chunked(2) & Packed(bounds) & Padding([7])
        return attention(query, key, value, mask=mask, backend=backend)

    for backend in able_backends(arguments):
        check_function(functools.partial(compiled(attend), backend=backend), arguments, parts, backend)


def test_a_tensor_on_the_left_and_a_block_mask_built_inside_the_graph(device):
    visible = BOOLS.to(device)

    def attend(query, key, value):
        mask = visible & BlockSparse(visible[None, None, :3, :3], (4, 4))
        mask &= visible
        return attention(query, key, value, mask=mask)

    parts = [("Dense", {"visible": BOOLS}), *MASKS["block_sparse"]]
    check_function(compiled(attend), random_inputs(device, torch.float16, batch=1), parts, "auto")


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("padded", [False, True])
def test_one_graph_serves_many_lengths(device, gradients, padded):
    def attend(query, key, value, lengths, backend):
        mask = Window(5, 0) & Padding(lengths) if padded else Causal()
        return attention(query, key, value, mask=mask, backend=backend)

    def call(q_len, k_len):
        arguments = random_inputs(device, torch.float16, batch=3, q_len=q_len, k_len=k_len)
        return with_gradients(arguments) if gradients else arguments

    for backend in able_backends(call(9, 11)):
        if backend == "auto":  # one of the others
            continue
        torch.compiler.reset()
        function = compiled(attend, dynamic=True)
        for q_len, k_len in [(9, 11), (12, 21), (32, 40), (20, 35), (13, 18)]:
            lengths = [k_len, k_len // 2, 0]
            parts = [("Window", {"left": 5, "right": 0}), ("Padding", {"key_lengths": lengths})]
            bound = functools.partial(function, lengths=torch.tensor(lengths, device=device), backend=backend)
            # Going over the limit raises. SDPA may tell aligned lengths from the others.
            with torch._dynamo.config.patch(recompile_limit=3 if device == "cuda" else 1):
                check_function(bound, call(q_len, k_len), parts if padded else [("Causal", {})], backend)


def test_lengths_are_clamped_when_compiled(device):
    lengths = torch.tensor([-3, 99], device=device)

    def attend(query, key, value):
        return attention(query, key, value, mask=Padding(lengths, side="left"))

    parts = [("Padding", {"key_lengths": [0, 11]})]
    check_function(compiled(attend), random_inputs(device, torch.float16), parts, "auto")


def test_autocast_and_merge_compile(device):
    def attend(query, key, value, return_lse):
        with torch.autocast(device, torch.float16):
            halves = zip(key.float().chunk(2, 2), value.chunk(2, 2), strict=True)
            parts = [attention(query, keys, values, return_lse=True) for keys, values in halves]
        return merge_attention([out for out, _ in parts], [lse for _, lse in parts])

    check_function(compiled(attend), random_inputs(device, torch.float16) | {"return_lse": True}, [], "auto")


@pytest.mark.usefixtures("inductor")
@pytest.mark.parametrize("gradients", [False, True])
def test_inductor(device, gradients):
    parts = MASKS["window_and_padding"]
    arguments = random_inputs(device, torch.float16 if device == "cuda" else torch.float32, batch=1)
    arguments |= {"mask": build_mask(parts, device), "bias": torch.randn(9, 11).to(arguments["query"])}
    arguments = with_gradients(arguments) if gradients else arguments
    check_function(compiled(attention, "inductor"), arguments, parts, "auto")


@needs_cuda
@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("index_dtype", [torch.int32, None], ids=["device_lengths", "host_lengths"])
def test_no_call_waits_for_the_device(name, gradients, index_dtype):
    arguments = random_inputs("cuda", torch.float16, batch=1) | {"mask": build_mask(MASKS[name], "cuda", index_dtype)}
    arguments = with_gradients(arguments) if gradients else arguments
    upstream = upstream_gradients(arguments)
    for call in (arguments, arguments | {"sinks": torch.randn(2, device="cuda"), "return_lse": True}):
        for backend in able_backends(call):
            expected = backend_results(backend, call, upstream)
            torch.cuda.set_sync_debug_mode("error")
            try:
                got = backend_results(backend, call, upstream)
            finally:
                torch.cuda.set_sync_debug_mode("default")
            torch.testing.assert_close(got["out"], expected["out"])


@needs_cuda
@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("side", ["right", "left"])
def test_a_cuda_graph_follows_new_inputs_and_lengths(gradients, side):
    def fresh_inputs():
        return random_inputs("cuda", torch.float16, q_len=150, k_len=300, head_dim=64)

    lengths, offsets = torch.tensor([300, 300], device="cuda"), torch.tensor([150, 150], device="cuda")
    tensors = fresh_inputs() | {"mask": Padding(lengths, side=side) & Causal(offsets)}
    upstream = upstream_gradients(tensors)
    for backend in able_backends(with_gradients(tensors) if gradients else tensors):
        # Leaves of their own tie autograd to the capturing stream; they share their memory with `tensors`.
        def call():
            return with_gradients(tensors) if gradients else tensors

        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            backend_results(backend, call(), upstream)
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, stream=stream):
            got = backend_results(backend, call(), upstream)

        for new_lengths, new_offsets in [([17, 260], [290, 3]), ([0, 129], [0, 200])]:
            lengths.copy_(torch.tensor(new_lengths))
            offsets.copy_(torch.tensor(new_offsets))
            for name, tensor in fresh_inputs().items():
                tensors[name].copy_(tensor)
            graph.replay()
            parts = [("Padding", {"key_lengths": new_lengths, "side": side}), ("Causal", {"offset": new_offsets})]
            assert_within_bounds(got, exact_results(call(), parts), backend_results("naive", call()), backend)

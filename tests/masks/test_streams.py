"""What a mask keeps, or has yet to copy, is right whatever stream, thread or mode comes next."""

import pytest
import torch
from contract import build_mask, needs_cuda, random_inputs, with_gradients

from attnlayers import BlockSparse, Causal, Packed, Padding, attention


def keep_busy():
    torch.cuda._sleep(100_000_000)


@needs_cuda
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32], ids=str)
@pytest.mark.parametrize("kind", [Padding, Causal, Packed])
def test_pinned_values_count_as_they_were_at_the_call(kind, dtype, compiled):
    tensors = random_inputs("cuda", torch.float16, batch=1 if kind is Packed else 2, q_len=64, k_len=64)
    steps = [[0, 10 + 5 * step] for step in range(6)]
    expected = [attention(**tensors, mask=kind(torch.tensor(values).cuda())) for values in steps]
    pinned = torch.tensor(steps[0], dtype=dtype).pin_memory()
    torch.compiler.reset()
    run = torch.compile(attention, fullgraph=True, backend="aot_eager") if compiled else attention
    run(**tensors, mask=kind(pinned))
    keep_busy()
    got = [run(**tensors, mask=kind(pinned.copy_(torch.tensor(values)))) for values in steps]
    assert all(map(torch.equal, got, expected))


@needs_cuda
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_graph_refuses_lengths_that_it_could_not_read_again():
    tensors = random_inputs("cuda", torch.float16)
    attention(**tensors, mask=Padding([3, 4]))
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(ValueError, match="must be on the GPU"):
        attention(**tensors, mask=Padding([3, 4]))


@needs_cuda
@pytest.mark.parametrize("backend", ["cutlass", "sdpa"])
@pytest.mark.parametrize(("block", "place", "count"), [(64, "cuda", 1), (128, "cpu", 1), (128, "cuda", 2)])
def test_a_layout_may_be_first_used_on_two_streams(block, place, count, backend):
    tensors = random_inputs("cuda", torch.float16, q_len=512, k_len=512)
    layouts = (torch.rand(count, 2, 2, 512 // block, 512 // block) < 0.7).to(place)
    parts = [("BlockSparse", {"layout": layout, "block_shape": (block, block)}) for layout in layouts]
    attention(**tensors, mask=build_mask([(name, part | {"layout": ~part["layout"]}) for name, part in parts], place))
    expected = attention(**tensors, mask=build_mask(parts, place).to_dense(512, 512, device="cuda"), backend="naive")
    mask, streams = build_mask(parts, place), [torch.cuda.Stream(), torch.cuda.Stream()]
    for stream in streams:  # a stream's first allocation waits for the device
        with torch.cuda.stream(stream):
            attention(**tensors, mask=BlockSparse(~layouts[0], (block, block)), backend=backend)
    torch.cuda.synchronize()
    with torch.cuda.stream(streams[0]):
        keep_busy()
        first = attention(**tensors, mask=mask, backend=backend)
    with torch.cuda.stream(streams[1]):
        second = attention(**tensors, mask=mask, backend=backend)
    torch.cuda.synchronize()
    for out in (first, second):
        torch.testing.assert_close(out, expected, atol=4e-3, rtol=0)


FIRST_USES = {
    "inference mode": lambda attend, query: torch.inference_mode()(attend)(query),
    "autocast": lambda attend, query: torch.autocast(query.device.type, torch.bfloat16)(attend)(query),
    "grad": lambda attend, query: torch.func.grad(lambda query: attend(query).sum())(query),
    "vmap": lambda attend, query: torch.vmap(attend)(query[None]),
    "functionalize": lambda attend, query: torch.func.functionalize(attend)(query),
    "compile": lambda attend, query: torch.compile(attend, fullgraph=True, backend="aot_eager")(query),
}


@pytest.mark.parametrize("first_use", FIRST_USES)
def test_a_layout_outlives_the_mode_of_its_first_use(device, first_use):
    tensors, layout = random_inputs(device, torch.float32), torch.rand(1, 1, 3, 3, device=device) < 0.7
    mask, query = BlockSparse(layout, (4, 4)), tensors.pop("query")
    FIRST_USES[first_use](lambda query: attention(query, **tensors, mask=mask, backend="naive"), query)
    tensors = with_gradients(tensors | {"query": query})
    out = attention(**tensors, mask=mask, backend="block_sparse")
    expected = attention(**tensors, mask=BlockSparse(layout, (4, 4)), backend="naive")
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(*(torch.autograd.grad(result.sum(), tensors["key"]) for result in (out, expected)))
    assert not torch._is_functional_tensor(out)

"""On the CPU, `auto` builds nothing large of Tq × Tk, and a local mask takes work linear in the length."""

import contextlib

import pytest
import torch
from contract import check_backends, random_inputs, with_gradients
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from attnlayers import BlockSparse, Causal, Chunked, Packed, Padding, Window, attention


class Elements(TorchDispatchMode):
    """Counts the elements of what every operator returns."""

    total = largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        returned = func(*args, **kwargs or {})
        if not func.is_view:
            sizes = [leaf.numel() for leaf in tree_leaves(returned) if isinstance(leaf, torch.Tensor)]
            self.total, self.largest = self.total + sum(sizes), max([self.largest, *sizes])
        return returned


def largest_allocation(arguments):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        attention(**arguments).sum().backward()
    return max(event.self_cpu_memory_usage for event in profiler.events())


def transposed(tensor):
    return torch.empty(tensor.mT.shape, dtype=tensor.dtype).mT.copy_(tensor)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("sizes", "layout"),
    [
        ({"head_dim": 12, "value_dim": 8}, torch.clone),
        ({"head_dim": 8, "value_dim": 12}, torch.clone),
        ({"heads": 4, "key_heads": 2}, torch.clone),
        ({}, transposed),
        ({"head_dim": 1}, transposed),
        ({"head_dim": 8, "value_dim": 12, "key_heads": 1}, transposed),
    ],
    ids=["narrow_values", "narrow_keys", "grouped", "strided", "strided_single", "all"],
)
def test_sdpa_stays_on_torchs_fused_kernel(sizes, layout, dtype):
    arguments = random_inputs("cpu", dtype, q_len=70, k_len=70, **sizes)
    arguments = with_gradients({name: layout(tensor) for name, tensor in arguments.items()})
    for mask in (Causal(), Padding([70, 9])):
        with Elements() as elements:
            attention(**arguments, mask=mask, backend="sdpa").sum().backward()
        assert elements.largest < 2 * 2 * 70 * 70
    check_backends(arguments, [("Causal", {})])


def shape(batch, heads, q_len, k_len):
    return {"batch": batch, "heads": heads, "q_len": q_len, "k_len": k_len}


# Each has 2²⁴ scores.
LONG, MANY, FEW_QUERIES = shape(1, 1, 4096, 4096), shape(1024, 1, 64, 256), shape(1, 1, 64, 2**18)
LARGE_CALLS = {
    "flash_off": (LONG, dict),
    "learned_key_bias": (LONG, lambda: {"bias": torch.zeros(1, 1, 1, 4096, requires_grad=True)}),
    "dropout_and_key_mask": (LONG, lambda: {"dropout_p": 0.1, "mask": torch.rand(1, 1, 1, 4096) < 0.1}),
    "expanded_bias": (LONG, lambda: {"bias": torch.zeros(4096).expand(4096, -1)}),
    "row_bias_and_padding": (LONG, lambda: {"bias": torch.zeros(1, 1, 4096, 1), "mask": Padding([100])}),
    "small_blocks": (LONG, lambda: {"mask": BlockSparse(torch.eye(512).bool()[None, None], (8, 8))}),
    "many_softcap": (MANY, lambda: {"softcap": 5.0}),
    "many_padded_queries": (MANY, lambda: {"mask": Padding([9] * 1024, [50] * 1024)}),
    "many_heads_causal": (shape(1, 64, 512, 512), lambda: {"mask": Causal(), "bias": torch.zeros(1, 64, 1, 512)}),
    "shared_bias_and_padding": (MANY, lambda: {"bias": torch.zeros(64, 256), "mask": Padding([9] * 1024)}),
    "few_queries_causal": (FEW_QUERIES, lambda: {"mask": Causal()}),
    "few_queries_sinks": (FEW_QUERIES, lambda: {"sinks": torch.zeros(1)}),
}


@pytest.mark.parametrize("name", LARGE_CALLS)
def test_auto_holds_no_float_for_every_score(name):
    sizes, options = LARGE_CALLS[name]
    arguments = with_gradients(random_inputs("cpu", torch.float32, head_dim=4, **sizes)) | options()
    with sdpa_kernel(SDPBackend.MATH) if name == "flash_off" else contextlib.nullcontext():
        assert largest_allocation(arguments) < 2 * 2**24


LOCAL_MASKS = {
    "window": lambda length: Window(64, 0),
    "chunks": lambda length: Chunked(100, 1),
    "packed": lambda length: Packed(torch.arange(0, length + 1, 64)),
    "packed_causal": lambda length: Packed(torch.arange(0, length + 1, 256)) & Causal(),
    "window_and_key_mask": lambda length: Window(64, 0) & (torch.arange(length) % 7 > 0)[None, None, None],
}


@pytest.mark.parametrize("name", LOCAL_MASKS)
def test_planning_a_local_mask_takes_linear_work(name):
    """Both passes follow this plan, and their steps' work is counted in test_block_sparse.py."""
    from attnlayers._validation import checked_call
    from attnlayers.kernels.cpu.weights import TiledCall

    def work(length):
        heads = torch.zeros(1, 1, length, 1)
        with Elements() as elements:
            call = checked_call(heads, heads, heads, LOCAL_MASKS[name](length), None, 1.0, 0.0, None, None, False)
            list(TiledCall(call._operands_by_row(), None).steps())
        return elements.total

    assert work(2**18) < 16.5 * work(2**14)
    assert work(2**20) < 16.5 * work(2**16)  # both beyond the shortcuts for small calls

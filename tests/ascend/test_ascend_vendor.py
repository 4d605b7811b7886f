"""The adapter for torch_npu's operator, against a strict stand-in; and the choice between it and our kernels."""

import math

import pytest
import torch
from ascend_checks import blocks, check, every_block_shape, random_blocks
from contract import backend_results, build_mask, random_inputs, results, with_gradients
from torch import bfloat16, float16, float32, float64

from attnlayers import BlockSparse, Causal, Chunked, Padding, UnsupportedError, attention, explain
from attnlayers.backends import _block_sparse

both_dtypes = pytest.mark.parametrize("dtype", [float16, bfloat16], ids=str)


@every_block_shape
def test_every_block_shape(vendor_calls, block_shape):
    rows, columns = block_shape
    shape = {"batch": 1, "q_len": rows + 37, "k_len": 2 * columns + 21, "head_dim": 128}
    # One head has an empty row of blocks, and no query sees the first keys.
    parts = [blocks([[[0, 0, 1], [0, 1, 0]], [[0, 0, 0], [0, 1, 1]]], block_shape)]
    got = check(with_gradients(random_inputs("cpu", bfloat16, **shape)), parts)
    assert vendor_calls == ["forward", "backward"]
    assert not got["out"][0, 1, :rows].any() and not got["query"][0, 1, :rows].any()
    assert not got["key"][:, :, :columns].any() and not got["value"][:, :, :columns].any()


@both_dtypes
@pytest.mark.parametrize("leading", [(1, 1), (2, 1), (1, 4), (2, 4)])
@pytest.mark.parametrize("gradients", [False, True])
def test_broadcast_layouts_and_strided_inputs(vendor_calls, dtype, leading, gradients):
    shape = {"key_heads": 4, "head_dim": 128} if gradients else {"key_heads": 2, "head_dim": 64}
    arguments = random_inputs("cpu", dtype, heads=4, q_len=150, k_len=300, **shape)
    arguments = {name: t.transpose(1, 2).contiguous().transpose(1, 2) for name, t in arguments.items()} | {"scale": 0.2}
    arguments = with_gradients(arguments) if gradients else arguments | {"return_lse": True}
    check(arguments, [random_blocks(*leading, 150, 300, (48 if gradients else 40, 128))])
    assert vendor_calls == ["forward", "backward"][: 1 + gradients]


def test_no_mask(vendor_calls):
    check(with_gradients(random_inputs("cpu", float16, q_len=130, k_len=257, head_dim=128)))
    assert vendor_calls == ["forward", "backward"]


def test_the_softmax_is_in_float32(vendor_calls):
    arguments = random_inputs("cpu", float16, head_dim=64)
    arguments |= {name: torch.full_like(arguments[name], 100) for name in ("query", "key")}
    out = attention(**arguments, backend="block_sparse")  # its scores are beyond float16
    assert torch.allclose(out.float(), arguments["value"].float().mean(2, keepdim=True), atol=2e-3)


def test_nan_in_an_empty_row_reaches_nothing(vendor_calls):
    arguments = random_inputs("cpu", float16, q_len=200, k_len=100, head_dim=128)
    arguments["query"][:, :, :128] = math.nan
    upstream = {"out": arguments["query"].clone()}
    arguments = with_gradients(arguments) | {"mask": build_mask([blocks([[0], [1]])], "cpu")}
    assert all(tensor.isfinite().all() for tensor in backend_results("block_sparse", arguments, upstream).values())


def test_a_compiled_call_equals_an_eager_one(vendor_calls):
    def attend(**arguments):
        return attention(**arguments, mask=mask, backend="block_sparse")

    mask = build_mask([blocks([[0, 0], [0, 1]])], "cpu")
    arguments = with_gradients(random_inputs("cpu", bfloat16, q_len=130, k_len=140, head_dim=128))
    got = results(torch.compile(attend, fullgraph=True, backend="aot_eager"), arguments)
    assert vendor_calls == ["forward", "backward"]
    assert all(torch.equal(got[name], expected) for name, expected in results(attend, arguments).items())


def call(dtype=float16, **shape):
    return random_inputs("cpu", dtype, **{"head_dim": 128} | shape)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (call(float32), "float16 and bfloat16"),
        (call(head_dim=32), "head dims 64 and 128"),
        (call(value_dim=64), "values"),
        (with_gradients(call(head_dim=64)), "backward"),
        (call(heads=3, key_heads=1), "per key head"),
        (call(heads=128, key_heads=1), "per key head"),
        (with_gradients(call(heads=2, key_heads=1)), "grouped heads"),
        (with_gradients(call(q_len=30)) | {"mask": build_mask([blocks([[1], [1]], (24, 128))], "cpu")}, "of 16"),
        (call(k_len=100) | {"mask": build_mask([blocks([[1, 1]], (128, 64))], "cpu")}, "key blocks"),
        (call() | {"mask": Causal()}, "no mask but"),
        (call() | {"mask": Chunked(4)}, "no mask but"),
        (call() | {"mask": Padding([1, 2])}, "no mask but"),
        (call() | {"mask": torch.rand(9, 11) < 0.5}, "no mask but"),
        (call() | {"bias": torch.ones(9, 11)}, "bias"),
        (call() | {"dropout_p": 0.1}, "dropout"),
        (call() | {"sinks": torch.ones(2)}, "sinks"),
        (call() | {"scale": 0.0}, "scale"),
        (with_gradients(call()) | {"return_lse": True}, "LSE"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_explain_gives_the_one_limit_that_sends_a_call_to_our_kernels(ascend, arguments, reason):
    kernel = explain(**arguments, backend="block_sparse").kernel
    assert kernel.startswith("our Triton-Ascend kernels") and reason in kernel and ";" not in kernel


def test_auto_takes_block_sparse_for_a_layout_only(ascend, monkeypatch):
    monkeypatch.setitem(_block_sparse._BY_DEVICE, "meta", _block_sparse._BY_DEVICE["npu"])
    heads = [torch.empty(1, 3, 118806, 128, dtype=bfloat16, device="meta")] * 3
    layout = BlockSparse(torch.ones(1, 1, 929, 929, dtype=torch.bool, device="meta"))
    assert [explain(*heads, mask=mask).backend for mask in (layout, layout & Causal())] == ["block_sparse"] * 2
    assert [explain(*heads, mask=mask).backend for mask in (None, Causal())] == ["sdpa"] * 2
    assert explain(*heads, mask=layout, softcap=1.0).backend == "naive"


def test_deterministic_gradients_come_from_our_kernels(ascend):
    assert explain(**with_gradients(call()), backend="block_sparse").kernel.startswith("torch_npu.npu_block_sparse")
    torch.use_deterministic_algorithms(True)
    try:
        assert "deterministic" in explain(**with_gradients(call()), backend="block_sparse").kernel
        assert explain(**call(), backend="block_sparse").kernel.startswith("torch_npu")
    finally:
        torch.use_deterministic_algorithms(False)


def test_what_neither_can_do_is_refused_with_every_reason(ascend):
    with pytest.raises(UnsupportedError, match=r"(?s)dtype.*head dim.*softcap"):
        attention(**call(float64, head_dim=257), softcap=1.0, backend="block_sparse")
    with pytest.raises(UnsupportedError, match="softcap"):
        attention(**call(), softcap=1.0, backend="block_sparse")
    long = torch.zeros(1, 1, 1, 1).expand(1, 1, 2**24 + 1, 1)
    with pytest.raises(UnsupportedError, match="size"):
        attention(long[:, :, :1], long, long, backend="block_sparse")
    query, key, value = call().values()
    with pytest.raises(UnsupportedError, match=r"torch\.func"):
        torch.func.vmap(lambda query: attention(query, key, value, backend="block_sparse"))(query[None])
    with torch.autograd.forward_ad.dual_level(), pytest.raises(UnsupportedError, match="forward-mode"):
        attention(torch.autograd.forward_ad.make_dual(query, query), key, value, backend="block_sparse")

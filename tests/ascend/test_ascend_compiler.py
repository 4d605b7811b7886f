"""Every kernel that a call can launch passes the 910B's compiler, through buffer placement."""

import re

import pytest
import torch
from contract import backend_results, random_inputs, with_gradients
from offline_triton import chip_library_functions, compile_for_chip

from attnlayers.kernels.ascend.configurations import DIMS, DTYPES, Configuration

KERNELS = ["attention_forward", "attention_query_gradient", "attention_query_gradient", "attention_key_gradients"]


def launched(device, arguments):
    device.executes, device.launches = False, []
    backend_results("block_sparse", with_gradients(arguments))
    return device.launches


def assert_fits_on_chip(kernel):
    messages, placed = compile_for_chip(kernel.linalg)
    assert placed is not None, f"{kernel.name}: {messages}"
    # Where a tile barely fits, this compiler reports an overflow and tries again with fewer buffers.
    assert "overflow" not in messages, f"{kernel.name}: {messages}"
    assert not re.search(r"memref\.store .*address_space<ub>", placed), f"{kernel.name} has an elementwise loop"
    called = set(re.findall(r"func\.func private @(\w+)", placed))
    assert called and called <= chip_library_functions(), f"{kernel.name} would not link"


@pytest.mark.parametrize("extras", [False, True], ids=["plain", "extras"])
@pytest.mark.parametrize("dim", DIMS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_configuration_fits_on_chip(triton_device, dtype, dim, extras):
    kernels = launched(triton_device, random_inputs("cpu", dtype, head_dim=dim) | {"dropout_p": 0.1 * extras})
    assert [kernel.name for kernel in kernels] == KERNELS
    for kernel in set(kernels):
        assert (kernel.constants["DIM"], kernel.constants["EXTRAS"]) == (dim, extras)
        assert_fits_on_chip(kernel)


def test_the_kernel_for_a_bias_level_fits_on_chip(triton_device):
    kernel = launched(triton_device, random_inputs("cpu", torch.float16) | {"bias": torch.ones(9, 11)})[0]
    assert kernel.name == "bias_levels"
    assert_fits_on_chip(kernel)


def test_an_oversized_tile_fails(triton_device, monkeypatch):
    monkeypatch.setattr(Configuration, "tile", (128, 128))
    kernel = launched(triton_device, random_inputs("cpu", torch.bfloat16, head_dim=128))[-1]
    messages, placed = compile_for_chip(kernel.linalg)
    assert placed is None and "overflow" in messages


def test_nothing_but_dtype_dim_and_extras_makes_a_new_kernel(triton_device):
    def kernels(options, **shape):
        return set(launched(triton_device, random_inputs("cpu", torch.float16, **shape) | options))

    ones = {"batch": 1, "heads": 1, "q_len": 1, "k_len": 1, "head_dim": 1}
    assert kernels({"scale": 1}, **ones) == kernels({"sinks": torch.ones(2).half()}, q_len=300, head_dim=64)
    with_dropout = kernels({"dropout_p": 0.5}, **ones)
    with_bias = kernels({"bias": torch.ones(9, 11).bfloat16()}, key_heads=1)
    assert with_dropout < with_bias and [kernel.name for kernel in with_bias - with_dropout] == ["bias_levels"]
    assert with_dropout == kernels({"mask": torch.ones(9, 11).bool()}, value_dim=40)

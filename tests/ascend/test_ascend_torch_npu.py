"""Our calls against the real torch_npu's schemas and meta functions. It patches torch, so it gets its own process."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import strict_vendor
import torch
from empty_cann import build_empty_cann, build_library

HERE = Path(__file__).parent
ROOT = HERE.parents[1]


@pytest.fixture(scope="module")
def report(ascend_tools, tmp_path_factory):
    home = tmp_path_factory.mktemp("cann")
    libraries = home / "lib64"
    for name in ("lib64", "runtime", "compiler"):
        (home / name).mkdir()
    build_empty_cann(libraries)
    build_library(libraries / "libopapi.so", "int aclnnBlockSparseAttention, aclnnBlockSparseAttentionGrad;")
    paths = {"ASCEND_HOME_PATH": home, "ASCEND_OPP_PATH": home, "LD_LIBRARY_PATH": libraries, "PYTHONPATH": ROOT}
    command = [sys.executable, HERE / "real_torch_npu.py", home / "report.json"]
    finished = subprocess.run(command, env=os.environ | paths, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    return json.loads((home / "report.json").read_text())


def test_the_stand_in_has_the_real_schemas(report):
    assert report["schemas"] == [str(torch._C.parse_schema(f"npu::{schema}")) for schema in strict_vendor.SCHEMAS]


def test_the_meta_functions_accept_the_adapters_calls(report):
    adapter = report["adapter"]
    assert {"npu::npu_block_sparse_attention", "npu::npu_block_sparse_attention_backward"} <= set(adapter["operators"])
    queries, keys = [2, 4, 300, 128, "torch.bfloat16"], [2, 4, 2100, 128, "torch.bfloat16"]
    assert adapter["training"] == 16 * [[queries, queries, keys, keys]]
    assert adapter["inference"] == [[2, 4, 300, 64, "torch.float16"], [2, 4, 300, "torch.float32"]]


def test_the_probes_find_the_operator_and_miss_the_device(report):
    assert report["vendor_problems"] == []
    assert report["cann"] == ""  # this one is empty
    assert report["device_problems"] == ["device: torch_npu sees no NPU; check the driver with npu-smi info"]


def test_nothing_on_the_device_is_float64_or_falls_back_to_the_cpu(report):
    device = report["device"]
    assert "torch.float32" in device["dtypes"] and "torch.float64" not in device["dtypes"]
    assert "aten::amin" in device["native"]  # from inside our operator
    assert device["others"] == ["aten::special_airy_ai"]  # the script's own control


def test_the_meta_function_accepts_the_benchmarks_dense_baseline(report):
    assert report["baseline"]["fits"] and "npu::npu_fusion_attention" in report["baseline"]["operators"]

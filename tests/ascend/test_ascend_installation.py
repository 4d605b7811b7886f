"""A missing or mismatched part of an Ascend installation gets a message that says what to install."""

import importlib.metadata
import shutil
import sys
from types import SimpleNamespace

import pytest
import strict_vendor
import torch
from contract import random_inputs
from empty_cann import build_library

from attnlayers import Causal, UnsupportedError, attention, available_backends, explain
from attnlayers.diagnostics._cli import main
from attnlayers.diagnostics._copies import copied
from attnlayers.kernels.ascend import toolchain

RELEASE = ".".join(torch.__version__.split(".")[:2])


@pytest.fixture(autouse=True)
def uncached_probes(monkeypatch):
    for name in ("device_problems", "triton_problems", "vendor_problems"):
        getattr(toolchain, name).cache_clear()
        monkeypatch.setattr(toolchain, name, getattr(toolchain, name).__wrapped__)
    monkeypatch.setattr(toolchain, "_cann_version", lambda: "8.5.0")


def torch_npu(version=f"{RELEASE}.0.post1", available=True, chip="Ascend910B2"):
    npu = SimpleNamespace(is_available=lambda: available, get_device_name=lambda index: chip)
    return SimpleNamespace(__version__=version, npu=npu)


@pytest.mark.parametrize(
    ("module", "cann", "advice"),
    [
        (None, "cann", f'pip install "torch-npu=={RELEASE}.*"'),
        (torch_npu("2.1.0"), "cann", f'pip install "torch-npu=={RELEASE}.*"'),
        (torch_npu(), "", "set_env.sh"),
        (torch_npu(available=False), "cann", "npu-smi"),
        (torch_npu(chip="Ascend310P3"), "cann", "got Ascend310P3"),
        (torch_npu(chip="Ascend910B"), "cann", "got Ascend910B"),
    ],
)
def test_device_problems(monkeypatch, module, cann, advice):
    monkeypatch.setitem(sys.modules, "torch_npu", module)
    monkeypatch.setenv("ASCEND_HOME_PATH", cann)
    (problem,) = toolchain.device_problems(0)
    assert advice in problem


@pytest.mark.parametrize("chip", ["Ascend910B2", "Ascend910B4-1", "Ascend910_9382"])
def test_a_sound_device(monkeypatch, chip):
    monkeypatch.setitem(sys.modules, "torch_npu", torch_npu(chip=chip))
    monkeypatch.setenv("ASCEND_HOME_PATH", "cann")
    assert toolchain.device_problems(0) == ()


@pytest.mark.parametrize("triton", [None, SimpleNamespace(__version__="3.6.0")], ids=["missing", "nvidia"])
def test_triton_problems(monkeypatch, triton):
    monkeypatch.setitem(sys.modules, "triton", triton)
    monkeypatch.setitem(sys.modules, "triton.backends", SimpleNamespace(backends={"nvidia": None}))
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    package, cann, compiler = toolchain.triton_problems()
    assert "attnlayers[npu]" in package and "bishengir-compile and bisheng" in cann and "g++" in compiler


@pytest.mark.parametrize(
    ("triton", "cann", "release", "named"),
    [
        ("3.2.0", "8.5.0", "2.9.0+cpu", []),
        ("3.2.0", "9.0.0", "2.10.0+cpu", ["CANN 9.0.0"]),
        ("3.2.0", "9.1.0", "2.14.0+cpu", ["CANN 9.1.0", "C++20"]),
        ("3.2.1", "9.0.0", "2.10.0+cpu", []),
    ],
)
def test_combinations_that_cannot_build_are_named(monkeypatch, triton, cann, release, named):
    monkeypatch.setattr(importlib.metadata, "distributions", lambda name: [SimpleNamespace(version=triton)])
    monkeypatch.setattr(toolchain, "_cann_version", lambda: cann)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(release))
    problems = [problem for problem in toolchain.triton_problems() if "3.2.0 " in problem and "build" in problem]
    assert len(problems) == len(named) and all(map(str.__contains__, problems, named))


def test_the_real_triton_ascend_is_recognised(ascend_tools, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda tool: tool)
    assert toolchain.triton_problems() == ()


@pytest.mark.skipif(shutil.which("gcc") is None, reason="needs gcc")
def test_vendor_problems(monkeypatch, tmp_path):
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    assert "torch-npu 2.10" in toolchain.vendor_problems()[0]
    (tmp_path / "lib64").mkdir()
    with strict_vendor.installed():
        build_library(tmp_path / "lib64/libopapi.so", "int aclnnBlockSparseAttention;")
        assert "CANN lacks aclnnBlockSparseAttentionGrad;" in toolchain.vendor_problems()[0]
        (tmp_path / "lib64/libopapi_transformer.so").write_text("not a library")
        assert "does not load" in toolchain.vendor_problems()[0]
        build_library(tmp_path / "lib64/libopapi_transformer.so", "int aclnnBlockSparseAttentionGrad;")
        assert toolchain.vendor_problems() == ()


def test_either_route_works_without_the_other(ascend, monkeypatch):
    arguments = random_inputs("cpu", torch.float16, head_dim=64) | {"backend": "block_sparse"}
    monkeypatch.setattr(toolchain, "triton_problems", lambda: ("install Triton",))
    assert explain(**arguments).kernel.startswith("torch_npu")
    with pytest.raises(UnsupportedError, match=r"(?s)install Triton.*no mask but BlockSparse"):
        attention(**arguments, mask=Causal())
    monkeypatch.setattr(toolchain, "vendor_problems", lambda: ("it is too old",))
    assert "block_sparse" not in available_backends("cpu")
    monkeypatch.setattr(toolchain, "triton_problems", lambda: ())
    assert "it is too old" in explain(**arguments).kernel


def test_check_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    with pytest.raises(SystemExit):
        main(["check", "--device", "npu"])
    assert f'pip install "torch-npu=={RELEASE}.*"' in capsys.readouterr().err


def test_compare_backends_takes_its_float64_reference_off_the_npu():
    class OnNpu(torch.Tensor):
        device = SimpleNamespace(type="npu")

        def cpu(self):
            return self.as_subclass(torch.Tensor)

    tensors = [torch.ones(2).as_subclass(OnNpu), torch.arange(2).as_subclass(OnNpu)]
    (x, lengths), devices = copied(tensors, widen=True)
    assert devices == {torch.device("cpu")} and type(x) is type(lengths) is torch.Tensor
    assert (x.dtype, lengths.tolist()) == (torch.float64, [0, 1])

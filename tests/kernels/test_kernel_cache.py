"""The kernel compiler and its disk cache."""

import importlib.util
import os
import subprocess
import sys

import pytest
import torch

from attnlayers.diagnostics._cli import main
from attnlayers.kernels.cuda.attention import structs
from attnlayers.kernels.cuda.attention.families import MMA
from attnlayers.kernels.cuda.attention.programs import step_program
from attnlayers.kernels.cuda.jit import compiler, toolchain
from attnlayers.kernels.cuda.jit import disk_cache as cache
from attnlayers.kernels.int8 import operators as int8_operators

SMALLEST = step_program(structs.FinishBackward, MMA, 80, torch.float16)
COMPILE_SMALLEST = """
import sys, torch
from attnlayers.kernels.cuda.jit import compiler
from attnlayers.kernels.cuda.attention import families, programs, structs
program = programs.step_program(structs.FinishBackward, families.MMA, 80, torch.float16)
sys.stdout.buffer.write(compiler.cached_cubin(program))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNLAYERS_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


def test_a_kernel_is_compiled_once_and_says_so_in_one_line(cuda_toolchain, folder, caplog):
    assert compiler.cached_cubin(SMALLEST) == compiler.cached_cubin(SMALLEST)
    assert caplog.messages == [f"attnlayers: compiling {SMALLEST.label} (a few seconds, once)"]


@pytest.mark.parametrize("damage", [lambda entry: b"", lambda entry: entry[:-1], lambda entry: entry[:-1] + b"?"])
def test_a_damaged_entry_is_a_miss(folder, damage):
    cache.write("key", b"cubin")
    assert cache.read("key") == b"cubin"
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cache.read("key") is None


def test_an_entry_under_the_wrong_name_is_a_miss(folder):
    cache.write("key", b"cubin")
    (folder / "key.kernel").rename(folder / "other.kernel")
    assert cache.read("other") is None


def test_a_damaged_entry_is_compiled_again_and_replaced(cuda_toolchain, folder):
    cubin = compiler.cached_cubin(SMALLEST)
    (path,) = folder.iterdir()
    path.write_bytes(path.read_bytes()[:100])
    assert compiler.cached_cubin(SMALLEST) == cubin == cache.read(compiler.cache_key(SMALLEST))


def test_an_unwritable_folder_costs_only_a_warning(cuda_toolchain, folder, caplog):
    folder.write_text("a file in the way stops even root")
    assert compiler.cached_cubin(SMALLEST).startswith(b"\x7fELF")
    assert "set ATTNLAYERS_CACHE_DIR" in caplog.messages[-1]


def test_processes_fill_the_cache_at_once(cuda_toolchain, folder):
    processes = [subprocess.Popen([sys.executable, "-c", COMPILE_SMALLEST], stdout=subprocess.PIPE) for _ in range(3)]
    cubins = {process.communicate()[0] for process in processes}
    assert cubins == {cache.read(compiler.cache_key(SMALLEST))}
    assert len(os.listdir(folder)) == 1


def test_the_key_follows_source_flags_and_toolchain(cuda_toolchain, monkeypatch):
    keys = {compiler.cache_key(SMALLEST), compiler.cache_key(SMALLEST._replace(target=compiler.Target(89)))}
    keys.add(compiler.cache_key(SMALLEST._replace(macros=(*SMALLEST.macros, ("MORE", 1)))))
    monkeypatch.setattr(compiler, "_digest", lambda source: "edited")
    keys.add(compiler.cache_key(SMALLEST))
    monkeypatch.setattr(compiler, "find_toolchain", lambda: cuda_toolchain._replace(fingerprint="upgraded"))
    keys.add(compiler.cache_key(SMALLEST))
    assert len(keys) == 5


def test_the_key_follows_a_header_that_another_includes(cuda_toolchain, tmp_path):
    (tmp_path / "kernel.cu").write_text('#include "outer.cuh"')
    (tmp_path / "outer.cuh").write_text('#include "inner.cuh"')
    keys = set()
    for text in ("// before", "// after"):
        (tmp_path / "inner.cuh").write_text(text)
        compiler._digest.cache_clear()
        keys.add(compiler.cache_key(SMALLEST._replace(source=tmp_path / "kernel.cu")))
    assert len(keys) == 2


def test_a_compile_error_carries_the_log(cuda_toolchain):
    with pytest.raises(RuntimeError, match=r"(?s)could not compile.*ELEMENT"):
        compiler.compile_program(SMALLEST._replace(macros=()))


@pytest.mark.parametrize("package", ["cuda", "cutlass_library"])
def test_without_the_extra_the_error_says_what_to_install(monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(toolchain.ToolchainError, match=r"pip install '\.\[cuda(12)?\]'"):
        toolchain.find_toolchain.__wrapped__()


def install_headers(root, cuda):
    versions = {
        12: ("CCCL_VERSION 2005000", "CUDART_VERSION  12060"),
        13: ("CCCL_VERSION 3000001", "CUDART_VERSION  13020"),
    }
    folders = [root / "nvidia" / headers.by_cuda[cuda][1] for headers in toolchain._HEADERS]
    for folder, headers, version in zip(folders, toolchain._HEADERS, versions[cuda], strict=True):
        (folder / headers.version_file).parent.mkdir(parents=True, exist_ok=True)
        (folder / headers.version_file).write_text(f"#define {version}\n")
    return folders


@pytest.mark.parametrize(("loaded", "other", "extra"), [(12, 13, "cuda12"), (13, 12, "cuda")])
def test_the_headers_match_the_compiler_that_torch_loaded(cuda_toolchain, monkeypatch, tmp_path, loaded, other, extra):
    from cuda import pathfinder
    from cuda.bindings import nvrtc

    cutlass = importlib.util.find_spec("cutlass_library")
    wrong = dict(zip(("cccl", "cudart"), install_headers(tmp_path, other), strict=True))
    monkeypatch.setattr(nvrtc, "nvrtcVersion", lambda: (0, loaded, 0))
    monkeypatch.setattr(pathfinder, "find_nvidia_header_directory", lambda name: str(wrong[name]))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: cutlass)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    with pytest.raises(toolchain.ToolchainError, match=rf"to match NVRTC {loaded}.*`{extra}` extra"):
        toolchain.find_toolchain.__wrapped__()
    right = install_headers(tmp_path, loaded)
    assert list(toolchain.find_toolchain.__wrapped__().include_dirs[1:3]) == right


def test_a_compiler_that_is_newer_than_the_driver_is_refused(cuda_toolchain, monkeypatch):
    monkeypatch.setattr(toolchain, "find_toolchain", lambda: cuda_toolchain._replace(nvrtc_version=(13, 0)))
    monkeypatch.setattr(toolchain, "_newest_cuda_of_driver", lambda: 12)
    with pytest.raises(toolchain.ToolchainError, match=r"driver for CUDA 12.*`cuda12` extra"):
        toolchain.check_compiles_for(0)


def test_a_card_that_is_newer_than_the_compiler_is_named(cuda_toolchain, monkeypatch):
    monkeypatch.setattr(toolchain, "_newest_cuda_of_driver", lambda: 13)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "future card")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: [(9, 0), (99, 0)][device])
    monkeypatch.setattr(toolchain, "architecture_of", toolchain.architecture_of.__wrapped__)
    toolchain.check_compiles_for(0)
    for needs_kernels in (toolchain.check_compiles_for, int8_operators.has_kernels):
        with pytest.raises(toolchain.ToolchainError, match="too old for the future card; upgrade it"):
            needs_kernels(1)


def test_precompile_fills_the_cache(cuda_toolchain, folder, capsys):
    command = ["precompile", "--dtype", "float16", "--head-dim", "16", "--arch", "80", "--jobs", "1"]
    assert main(command) == 0
    compiled = capsys.readouterr().out
    assert compiled.count("compiled the ") == len(os.listdir(folder)) > 0
    assert main(command) == 0
    assert capsys.readouterr().out == compiled.replace("compiled", "found")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
def test_after_precompile_training_at_any_length_compiles_nothing(cuda_toolchain, folder):
    assert main(["precompile", "--dtype", "bfloat16", "--head-dim", "40", "--backward"]) == 0
    training = """
import torch, attnlayers
for q_len, k_len in ((1, 5000), (333, 77), (2049, 2049)):
    q, k = (torch.randn(8, 8, n, 40, device="cuda").bfloat16().requires_grad_() for n in (q_len, k_len))
    attnlayers.attention(q[: 1 if q_len == 1 else 8], *[k[: 1 if q_len == 1 else 8]] * 2).sum().backward()
"""
    assert (
        "compiling"
        not in subprocess.run([sys.executable, "-c", training], capture_output=True, text=True, check=True).stderr
    )

"""Finds NVRTC and the headers that the kernels need."""

import functools
import hashlib
import importlib.util
from pathlib import Path
from typing import NamedTuple

import torch


class ToolchainError(RuntimeError):
    """Something that compiling needs is not installed."""


class Toolchain(NamedTuple):
    nvrtc_version: tuple[int, int]
    architectures: tuple[int, ...]
    include_dirs: tuple[Path, ...]
    fingerprint: str  # changes with the compiler and the headers, but not with where they are installed


def _missing(what: str) -> ToolchainError:
    extra = "cuda12" if (torch.version.cuda or "").startswith("12.") else "cuda"
    return ToolchainError(
        f"the CUDA kernels need {what}: install attnlayers' `{extra}` extra (pip install '.[{extra}]' in a clone)"
    )


@functools.cache
def find_toolchain() -> Toolchain:
    try:
        from cuda import pathfinder
        from cuda.bindings import nvrtc
    except ImportError as error:
        raise _missing("cuda-bindings and cuda-pathfinder") from error
    try:
        library = pathfinder.load_nvidia_dynamic_lib("nvrtc")
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError as error:
        raise _missing("NVRTC") from error

    cutlass = importlib.util.find_spec("cutlass_library")
    cutlass_dir = Path(cutlass.origin).parent / "source/include" if cutlass and cutlass.origin else None
    packages = (
        ("the CUTLASS headers", cutlass_dir, "cutlass/version.h"),
        ("the CCCL headers", pathfinder.find_nvidia_header_directory("cccl"), "cuda/std/__cccl/version.h"),
        ("the CUDA runtime headers", pathfinder.find_nvidia_header_directory("cudart"), "cuda_runtime_api.h"),
    )
    # NVRTC does not report its patch release; the library's size tells those apart.
    digest = hashlib.sha256(f"{major}.{minor} {Path(library.abs_path).stat().st_size}".encode())
    include_dirs = []
    for name, folder, version_header in packages:
        if folder is None or not Path(folder, version_header).is_file():
            raise _missing(name)
        digest.update(Path(folder, version_header).read_bytes())
        include_dirs.append(Path(folder))
    include_dirs.append(include_dirs[1].parent)  # under CUDA 13, CUTLASS writes <cccl/cuda/std/...>
    return Toolchain((major, minor), tuple(nvrtc.nvrtcGetSupportedArchs()[1]), tuple(include_dirs), digest.hexdigest())


def architecture_of(device: int | None) -> int:
    """As NVRTC numbers it: 90 for compute capability 9.0."""
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def check_compiles_for(device: int | None) -> None:
    toolchain = find_toolchain()
    if architecture_of(device) not in toolchain.architectures:
        version, name = ".".join(map(str, toolchain.nvrtc_version)), torch.cuda.get_device_name(device)
        raise ToolchainError(f"device: NVRTC {version} is too old for the {name}; upgrade it")

"""Finds NVRTC and the headers that the kernels need."""

import functools
import hashlib
import importlib.util
import re
import sys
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


def _missing(what: str, cuda: int | None = None) -> ToolchainError:
    extra = "cuda12" if str(cuda or torch.version.cuda).startswith("12") else "cuda"
    return ToolchainError(
        f"the CUDA kernels need {what}: install attnlayers' `{extra}` extra (pip install '.[{extra}]' in a clone)"
    )


class _Headers(NamedTuple):
    library: str  # as pathfinder names it
    version_file: str
    major_version: str  # finds it in that file
    by_cuda: dict[int, tuple[str, str]]  # for each CUDA, that major version, and the wheel's folder under nvidia/

    def folder_for(self, cuda: int, default: str | None) -> Path:
        """torch decides which NVRTC is loaded, and both CUDAs' headers may be installed."""
        if cuda not in self.by_cuda:
            raise ToolchainError(f"the CUDA kernels need NVRTC {' or '.join(map(str, self.by_cuda))}, got {cuda}")
        version, wheel = self.by_cuda[cuda]
        for folder in [*(Path(root, "nvidia", wheel) for root in sys.path), *([Path(default)] if default else [])]:
            path = folder / self.version_file
            if path.is_file() and re.findall(self.major_version, path.read_text("latin-1"))[:1] == [version]:
                return folder
        raise _missing(f"the {self.library} headers of CUDA {cuda}, to match NVRTC {cuda}", cuda)


_HEADERS = (
    _Headers(
        "cccl",
        "cuda/std/__cccl/version.h",
        r"define CCCL_VERSION +(\d+)\d{6}",
        {12: ("2", "cuda_cccl/include"), 13: ("3", "cu13/include/cccl")},
    ),
    _Headers(
        "cudart",
        "cuda_runtime_api.h",
        r"define CUDART_VERSION +(\d+)\d{3}",
        {12: ("12", "cuda_runtime/include"), 13: ("13", "cu13/include")},
    ),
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
    if cutlass is None or cutlass.origin is None:
        raise _missing("the CUTLASS headers")
    include_dirs = [Path(cutlass.origin).parent / "source/include"]
    # NVRTC does not report its patch release; the library's size tells those apart.
    digest = hashlib.sha256(f"{major}.{minor} {Path(library.abs_path).stat().st_size}".encode())
    digest.update((include_dirs[0] / "cutlass/version.h").read_bytes())
    for headers in _HEADERS:
        include_dirs.append(headers.folder_for(major, pathfinder.find_nvidia_header_directory(headers.library)))
        digest.update((include_dirs[-1] / headers.version_file).read_bytes())
    include_dirs.append(include_dirs[1].parent)  # under CUDA 13, CUTLASS writes <cccl/cuda/std/...>
    return Toolchain((major, minor), tuple(nvrtc.nvrtcGetSupportedArchs()[1]), tuple(include_dirs), digest.hexdigest())


properties_of = functools.cache(torch.cuda.get_device_properties)


@functools.cache
def architecture_of(device: int) -> int:
    """As NVRTC numbers it: 90 for compute capability 9.0."""
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def _newest_cuda_of_driver() -> int:
    from cuda.bindings import driver

    return driver.cuDriverGetVersion()[1] // 1000


def check_compiles_for(device: int) -> None:
    toolchain = find_toolchain()
    if (cuda := toolchain.nvrtc_version[0]) > (newest := _newest_cuda_of_driver()):
        raise _missing(f"an NVRTC whose code this driver for CUDA {newest} can run, not NVRTC {cuda}", newest)
    if architecture_of(device) not in toolchain.architectures:
        version, name = ".".join(map(str, toolchain.nvrtc_version)), torch.cuda.get_device_name(device)
        raise ToolchainError(f"device: NVRTC {version} is too old for the {name}; upgrade it")

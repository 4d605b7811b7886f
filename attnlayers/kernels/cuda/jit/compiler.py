"""Compiles a kernel with NVRTC. This needs no GPU."""

import functools
import hashlib
import logging
import multiprocessing
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from . import disk_cache
from .structs import layout_of
from .toolchain import ToolchainError, find_toolchain

_SHORT_TYPE_LISTS = "-D_CCCL_META_UNROLL_LIMIT=4"  # at the default of 16, CCCL's type_list.h takes half a second
_FLAGS = ("-std=c++17", "-default-device", "-DNDEBUG", "--ftz=true", "--ptxas-options=-v", _SHORT_TYPE_LISTS)
_log = logging.getLogger("attnlayers")


class Target(NamedTuple):
    """A kind of card, and which of its instructions a kernel may use."""

    architecture: int  # 90 is compute capability 9.0
    is_specific: bool = False  # those of this architecture alone, such as wgmma

    @property
    def shared_limit(self) -> int:
        """Bytes of shared memory that a block may have."""
        return 1024 * {80: 163, 87: 163, 90: 227, 100: 227, 103: 227}.get(self.architecture, 99)

    def __str__(self) -> str:
        return f"sm_{self.architecture}{'a' * self.is_specific}"


class Program(NamedTuple):
    """One variant of one kernel."""

    source: Path
    entry: str
    params: type  # declares the source's `Params`, the kernel's one argument
    target: Target
    macros: tuple[tuple[str, int | str], ...]
    threads: int
    shared_bytes: int
    uses_pdl: bool  # programmatic dependent launch: it waits for the kernel before it itself, so the two may overlap
    label: str

    def flags(self) -> list[str]:
        return [*_FLAGS, f"-arch={self.target}", *(f"-D{name}={value}" for name, value in self.macros)]

    def text(self) -> bytes:
        return self.source.read_bytes() + layout_of(self.params).assertions().encode()


class Compiled(NamedTuple):
    cubin: bytes
    log: str  # with ptxas's report on registers and spills


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"NVRTC failed with {result[0].name}")
    return result[-1]


def compile_program(program: Program) -> Compiled:
    include_dirs = find_toolchain().include_dirs
    from cuda.bindings import nvrtc

    options = [option.encode() for option in (*program.flags(), *(f"-I{folder}" for folder in include_dirs))]
    handle = _checked(nvrtc.nvrtcCreateProgram(program.text(), bytes(program.source), 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(handle, len(options), options)
        log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(handle)))
        _checked(nvrtc.nvrtcGetProgramLog(handle, log))
        report = log.rstrip(b"\0").decode(errors="replace")
        if status:
            raise RuntimeError(f"NVRTC could not compile {program.label} ({status.name}):\n{report}")
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(handle)))
        _checked(nvrtc.nvrtcGetCUBIN(handle, cubin))
        return Compiled(bytes(cubin), report)
    finally:
        nvrtc.nvrtcDestroyProgram(handle)


@functools.cache
def _digest(source: Path) -> str:
    """Of a file and all that it includes by a relative path."""
    text = source.read_text(encoding="utf-8")
    included = (_digest((source.parent / name).resolve()) for name in re.findall(r'#include "(.+)"', text))
    return hashlib.sha256("\0".join((text, *included)).encode()).hexdigest()


def cache_key(program: Program) -> str:
    sources = _digest(program.source), layout_of(program.params).assertions()
    return hashlib.sha256("\0".join((*sources, find_toolchain().fingerprint, *program.flags())).encode()).hexdigest()


def cached_cubin(program: Program) -> bytes:
    key = cache_key(program)
    cubin = disk_cache.read(key)
    if cubin is None:
        _log.warning("attnlayers: compiling %s (a few seconds, once)", program.label)
        cubin = compile_program(program).cubin
        disk_cache.write(key, cubin)
    return cubin


def fill_cache(programs: Sequence[Program], jobs: int | None = None) -> Iterator[str]:
    """Compiles what the disk cache lacks, and yields a line for each program."""
    missing = {}
    for key, program in {cache_key(program): program for program in programs}.items():
        if disk_cache.read(key) is None:
            missing[key] = program
        else:
            yield f"found {program.label}"
    # NVRTC does not compile in parallel across threads.
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), logging.disable) as pool:
        for (key, program), _ in zip(missing.items(), pool.map(cached_cubin, missing.values()), strict=True):
            if disk_cache.read(key) is None:
                raise ToolchainError(
                    f"cannot write to {disk_cache.cache_dir()}; set ATTNLAYERS_CACHE_DIR to a writable folder"
                )
            yield f"compiled {program.label}"

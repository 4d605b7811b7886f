"""The headers that all kernels share, and the macros that those need."""

import itertools
from pathlib import Path

import torch

from ..jit.compiler import Program, Target
from ..jit.structs import Address

ELEMENTS = {torch.float16: "F16", torch.bfloat16: "BF16", torch.float32: "F32"}  # as in numerics.cuh
SM90A = Target(90, is_specific=True)  # with wgmma and TMA

Macros = dict[str, int | str]


def target_of(architecture: int) -> Target:
    """For kernels other than attention's, whose family decides."""
    return SM90A if architecture == 90 else Target(architecture)


def make_program(
    source: Path,
    name: str,
    params: type,
    target: Target,
    dtype: torch.dtype,
    label: str,
    macros: Macros,
    threads: int = 128,
    shared_bytes: int = 0,
) -> Program:
    shared: Macros = {"ELEMENT": ELEMENTS[dtype], "HOPPER": int(target == SM90A)}
    return Program(
        source=source,
        entry=f"attnlayers_{name}",
        params=params,
        target=target,
        macros=tuple((shared | macros).items()),
        threads=threads,
        shared_bytes=shared_bytes,
        uses_pdl=target == SM90A,
        label=label,
    )


def round_up(number: int, multiple: int) -> int:
    return (number + multiple - 1) // multiple * multiple


def workspace(*sizes: int) -> tuple[int, list[Address]]:
    """The bytes of one allocation, and the addresses of parts of these many bytes."""
    *starts, total = itertools.accumulate((round_up(size, 128) for size in sizes), initial=0)
    return total, [Address("workspace", start) for start in starts]

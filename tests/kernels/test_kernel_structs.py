"""The kernels' argument structs: Python packs them as C++ reads them, and a mismatch does not compile."""

import ctypes
import shutil
import struct
from typing import NamedTuple

import pytest
import torch

from attnlayers.kernels.cuda.attention import structs
from attnlayers.kernels.cuda.attention.families import MMA
from attnlayers.kernels.cuda.attention.programs import step_program
from attnlayers.kernels.cuda.jit.compiler import compile_program
from attnlayers.kernels.cuda.jit.structs import Address, Int64, Pointer, UInt32, layout_of

PROGRAM = step_program(structs.FinishBackward, MMA, 80, torch.float16)


def redeclared(declaration, **kinds):
    return NamedTuple(declaration.__name__, list((declaration.__annotations__ | kinds).items()))


def swapped(declaration, first, second):
    names = [{first: second, second: first}.get(name, name) for name in declaration._fields]
    return NamedTuple(declaration.__name__, [(name, declaration.__annotations__[name]) for name in names])


@pytest.mark.parametrize(
    ("params", "field"),
    [
        (swapped(structs.FinishBackward, "heads", "q_len"), "q_len"),
        (
            redeclared(structs.FinishBackward, grad_query=swapped(structs.View, "head_stride", "row_stride")),
            "row_stride",
        ),
        (redeclared(structs.FinishBackward, scale=int), "scale"),
    ],
    ids=["swapped", "swapped inside", "another type"],
)
def test_a_wrong_declaration_in_python_does_not_compile(cuda_toolchain, params, field):
    with pytest.raises(RuntimeError, match=rf"Python declares [\w.]*{field} as"):
        compile_program(PROGRAM._replace(params=params))


def test_two_fields_swapped_in_a_header_do_not_compile(cuda_toolchain, tmp_path):
    shutil.copytree(PROGRAM.source.parents[1], tmp_path / "cuda")
    header = tmp_path / "cuda/attention/workspace.cuh"
    header.write_text(
        header.read_text().replace("statistics_blocks, query_blocks;", "query_blocks, statistics_blocks;")
    )
    with pytest.raises(RuntimeError, match=r"Python declares workspace\.query_blocks as int"):
        compile_program(PROGRAM._replace(source=header.with_name(PROGRAM.source.name)))


def test_fields_are_packed_as_c_lays_them_out():
    class Inner(NamedTuple):
        wide: Int64
        narrow: UInt32

    class Outer(NamedTuple):
        first: int
        inner: Inner
        after: float
        pointer: Pointer

    class CInner(ctypes.Structure):
        _fields_ = (("wide", ctypes.c_int64), ("narrow", ctypes.c_uint32))

    class COuter(ctypes.Structure):
        _fields_ = (("first", ctypes.c_int), ("inner", CInner), ("after", ctypes.c_float), ("pointer", ctypes.c_void_p))

    layout, params = layout_of(Outer), Outer(-1, Inner(2**40, 2**32 - 1), 0.5, Address("x"))
    layout.pack_numbers(params, packed := bytearray(layout.size), 0)
    assert packed == bytes(COuter(-1, CInner(2**40, 2**32 - 1), 0.5, None))
    assert list(layout.places(params)) == [(COuter.pointer.offset, Address("x"))]
    with pytest.raises(struct.error):
        layout.pack_numbers(params._replace(first=2**31), packed, 0)

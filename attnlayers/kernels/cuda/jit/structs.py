"""A kernel's argument struct, declared as a `NamedTuple` with the C++ struct's field names.

Fields lie as C lays them out. The compiler is given an assertion on the offset and the type of each, so a declaration
that differs from the C++ does not compile.
"""

import functools
import itertools
import operator
import struct
from collections.abc import Callable, Iterator
from typing import Annotated, Any, NamedTuple


class Address(NamedTuple):
    """A place in one of a launch's tensors, which are named."""

    tensor: str
    offset: int = 0


class TensorMap(NamedTuple):
    """A TMA descriptor of 16-bit elements. Dims go from the innermost out, and strides are in bytes."""

    address: Address
    sizes: tuple[int, int, int, int]
    strides: tuple[int, int, int]
    box_columns: int  # one swizzle span
    box_rows: int


Pointer = Address | None
Int64 = Annotated[int, "int64"]
UInt32 = Annotated[int, "uint32"]

# For each kind of field, its code in the `struct` module, its alignment, and its type in C++.
_KINDS: dict[Any, tuple[str, int, str]] = {
    int: ("i", 4, "int"),
    UInt32: ("I", 4, "unsigned"),
    Int64: ("q", 8, "int64_t"),
    float: ("f", 4, "float"),
    Pointer: ("8x", 8, "void*"),
    TensorMap: ("128x", 64, "TensorMap"),
}

_TYPE_TEST = """
template <class Got, class Declared> constexpr bool kIsDeclaredAs = false;
template <class Same> constexpr bool kIsDeclaredAs<Same, Same> = true;
template <class Any> constexpr bool kIsDeclaredAs<Any*, void*> = true;
"""


class _Field(NamedTuple):
    path: str
    offset: int
    kind: Any


@functools.cache
def _alignment(kind: Any) -> int:
    return _KINDS[kind][1] if kind in _KINDS else max(map(_alignment, kind.__annotations__.values()))


def _placed(kind: Any, path: str, offset: int, fields: list[_Field]) -> int:
    """Adds the fields of a member that starts at or after `offset`, and returns where it ends."""
    offset += -offset % _alignment(kind)
    if kind in _KINDS:
        fields.append(_Field(path[1:], offset, kind))
        return offset + struct.calcsize(_KINDS[kind][0])
    for name, member in kind.__annotations__.items():
        offset = _placed(member, f"{path}.{name}", offset, fields)
    return offset + -offset % _alignment(kind)


def _getter(fields: list[_Field]) -> Callable[[Any], tuple[Any, ...]]:
    paths = [field.path for field in fields]
    if len(paths) > 1:
        return operator.attrgetter(*paths)
    return lambda params: tuple(operator.attrgetter(path)(params) for path in paths)


class Layout:
    """Where the fields of one struct lie, nested ones included."""

    def __init__(self, declaration: type) -> None:
        self.fields: list[_Field] = []
        self.size = _placed(declaration, "", 0, self.fields)
        codes = "<"
        for field in self.fields:
            codes += f"{field.offset - struct.calcsize(codes)}x{_KINDS[field.kind][0]}"
        self._struct = struct.Struct(codes)
        places = [field for field in self.fields if field.kind in (Pointer, TensorMap)]
        self._numbers = _getter([field for field in self.fields if field not in places])
        self._places, self._place_offsets = _getter(places), [field.offset for field in places]

    def pack_numbers(self, params: Any, buffer: bytearray, offset: int) -> None:
        self._struct.pack_into(buffer, offset, *self._numbers(params))

    def places(self, params: Any) -> Iterator[tuple[int, Any]]:
        """The offset of each pointer and tensor map that is not null, and its value."""
        values = self._places(params)
        return itertools.compress(zip(self._place_offsets, values, strict=True), values)

    def assertions(self) -> str:
        """C++ that holds the source's `Params` to this layout."""
        lines = [_TYPE_TEST, f'static_assert(sizeof(Params) == {self.size}, "Python declares another size");']
        for path, offset, kind in self.fields:
            member, cpp_type = f"static_cast<Params*>(nullptr)->{path}", _KINDS[kind][2]
            lines.append(
                f"static_assert(__INTADDR__(&{member}) == {offset} && kIsDeclaredAs<decltype({member}), {cpp_type}>, "
                f'"Python declares {path} as {cpp_type} at byte {offset}");'
            )
        return "\n".join(lines)


layout_of: Callable[[Any], Layout] = functools.cache(Layout)

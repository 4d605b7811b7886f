"""The kernels' argument structs, under the names that they have in csrc/. Each kernel checks its total size."""

import functools
import re
from struct import Struct, calcsize


class Record(Struct):
    """Fields in `struct`'s notation, where Q is an address, and other records, which are given as packed bytes."""

    def __init__(self, *parts: "str | Record") -> None:
        super().__init__("".join(part if isinstance(part, str) else f"{part.size}s" for part in parts))
        self.codes: str = "".join(_spelt_out(part) if isinstance(part, str) else part.codes for part in parts)

    @functools.cached_property
    def address_words(self) -> list[int]:
        """Which 8-byte words hold addresses."""
        return [calcsize(self.codes[: at + 1]) // 8 - 1 for at, code in enumerate(self.codes) if code == "Q"]


def _spelt_out(fields: str) -> str:
    return re.sub(r"(\d+)(\D)", lambda found: int(found[1]) * found[2], fields)


MAP = Record("128s")


def _with_maps(maps: int, *parts: str | Record) -> Record:
    """A tensor map aligns its struct to 64."""
    return Record(*[MAP] * maps, *parts, f"{-Record(*parts).size % 64}x")


VIEW = Record("Q3q")
INTERVALS = Record("6Q8i")
BLOCKS = Record("4Q12i")
SCORING = Record(VIEW, VIEW, "2Q2f")
DROPOUT = Record("QIf")
DIVISOR = Record("3I")
SCHEDULE = Record("Q6i", *[DIVISOR] * 6)
OUTPUTS = Record(VIEW, VIEW, "5Qi4x")
WORKSPACE = Record("2Q3i4x")

_COMMON = Record(INTERVALS, BLOCKS), SCORING, DROPOUT, SCHEDULE
FORWARD_CALL = Record(*_COMMON, OUTPUTS)
BACKWARD_CALL = Record(*_COMMON, WORKSPACE, VIEW, VIEW, VIEW, "2if4x")

HOPPER_FORWARD = _with_maps(3, FORWARD_CALL)
HOPPER_BACKWARD = _with_maps(4, BACKWARD_CALL)
PORTABLE_FORWARD = Record(VIEW, VIEW, VIEW, FORWARD_CALL, "i4x")
PORTABLE_BACKWARD = Record(VIEW, VIEW, VIEW, VIEW, BACKWARD_CALL)
MERGE_SPLITS = Record(OUTPUTS, "f7i")
PREPARE_BACKWARD = Record(WORKSPACE, VIEW, VIEW, VIEW, "2Qf3i")
FINISH_BACKWARD = Record(WORKSPACE, VIEW, "f4i4x")

INT8_TOKENS = Record("Qq3Q3i4x")
INT8_LAYER = Record("4Q2i")
INT8_QUANTISE = Record(INT8_TOKENS, "Qf4x")
INT8_GATHER = Record(INT8_TOKENS, "3Q2i")
INT8_STREAMING = Record(INT8_TOKENS, INT8_LAYER)
INT8_TILED = _with_maps(3, INT8_TOKENS, INT8_LAYER, "3Q")


@functools.lru_cache(maxsize=1024)
def divisor(value: int) -> bytes:
    shift = (value - 1).bit_length()
    return DIVISOR.pack(value, -(-(2 ** (31 + shift)) // value), shift)

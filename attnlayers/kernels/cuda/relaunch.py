"""Repeats a pass on other tensors of the same layout. Planning one takes longer than a small kernel runs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._torch_private import SCALARS
from . import driver, params
from .compiler import Program

Mapper = Callable[[int], bytes]


def situation(given: Sequence[Any], aligned: Sequence[Tensor]) -> tuple[Any, ...]:
    """All that a pass may depend on. The `aligned` tensors are those whose rows the kernels read in whole pieces."""
    layouts = [value if type(value) in SCALARS else (value.shape, value.stride(), value.dtype) for value in given]
    return aligned[0].get_device(), *[tensor.data_ptr() % 16 for tensor in aligned], *layouts


def is_in_place(given: Sequence[Any], used: Sequence[Any]) -> bool:
    """Whether the kernels got these very tensors, and no copy that a repeat would lack."""
    return all(old is new or old.data_ptr() == new.data_ptr() for old, new in zip(given, used, strict=True))


class _Launch(NamedTuple):
    run: Callable[[bytes], None]
    maps: list[tuple[int, Mapper]]  # which value each tensor map describes
    fields: bytes  # what follows the maps
    addresses: list[tuple[int, int, int]]  # which word of the fields points into which value, and how far

    def __call__(self, values: Sequence[Any]) -> None:
        run, maps, packed, addresses = self
        words = memoryview(fields := bytearray(packed)).cast("Q")
        for word, source, offset in addresses:
            words[word] = values[source].data_ptr() + offset
        parts: list[Any] = [describe(values[source].data_ptr()) for source, describe in maps]
        parts.append(fields)
        run(b"".join(parts))


class Pass(NamedTuple):
    """What a call allocates and launches. It keeps no tensor alive."""

    buffers: list[tuple[torch.Size, tuple[int, ...], torch.dtype, bool]]  # shape, strides, dtype, whether zeroed
    launches: list[_Launch]

    def repeat(self, given: Sequence[Any]) -> list[Tensor]:
        """Returns the buffers."""
        new, buffers = given[0].new_empty_strided, []
        for shape, strides, dtype, is_zeroed in self.buffers:
            buffer = new(shape, strides, dtype=dtype)
            buffers.append(buffer.zero_() if is_zeroed else buffer)
        values = (*given, *buffers)
        for launch in self.launches:
            launch(values)
        return buffers


class Recorder:
    """Runs a pass for the first time. `done` repeats it on values in the order of those `given` here."""

    def __init__(self, names: Sequence[str], given: Sequence[Any]) -> None:
        self.places, self.values = dict(zip(names, range(len(given)), strict=True)), list(given)
        self.device, self.done = given[0].get_device(), Pass([], [])

    def own(self, name: str, buffer: Tensor | None, *, zeroed: bool = False) -> None:
        """Names a tensor that each repeat allocates anew."""
        if buffer is not None:
            self.places[name] = len(self.values)
            self.values.append(buffer)
            self.done.buffers.append((buffer.shape, buffer.stride(), buffer.dtype, zeroed))

    def launch(
        self, program: Program, blocks: int, record: params.Record, fields: Sequence[Any], sources: str, **maps: Mapper
    ) -> None:
        """`sources` names the tensor that each address in `record` points into. Its `maps` come before the `fields`."""
        packed = record.pack(*[b""] * len(maps), *fields)
        words, map_bytes = memoryview(packed).cast("Q"), len(maps) * params.MAP.size
        addresses = [
            (word - map_bytes // 8, self.places[name], words[word] - self.values[self.places[name]].data_ptr())
            for word, name in zip(record.address_words, sources.split(), strict=True)
            if words[word]
        ]
        described = [(self.places[name], mapper) for name, mapper in maps.items()]
        launch = _Launch(driver.launcher(program, self.device, blocks), described, packed[map_bytes:], addresses)
        self.done.launches.append(launch)
        launch(self.values)

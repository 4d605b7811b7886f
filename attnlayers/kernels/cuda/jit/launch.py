"""Launches that are packed once, and then run on any tensors of the same layout."""

import ctypes
import functools
import threading
from collections.abc import Sequence
from ctypes import c_uint64, c_void_p
from struct import Struct
from typing import Any

from ...._torch_private import current_raw_stream
from .compiler import Program
from .structs import TensorMap, layout_of

# From cuda.h.
_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_UINT16, _NO_INTERLEAVE, _L2_PROMOTION_128B, _FILL_ZEROS = 1, 0, 2, 0
_SWIZZLES = {16: 1, 32: 2, 64: 3}  # by the columns of a span
_MAP_ALIGNMENT = 64

# CUlaunchConfig: grid, block, shared bytes, stream, attributes and their count. Then the list of arguments, which
# points at the one struct, in the next aligned place.
_HEADER = Struct("<3I3II4xQQI4xQ")
_STREAM_WORD, _ARGUMENTS = 4, 56

_PDL_ATTRIBUTE = (c_uint64 * 9)(_PROGRAMMATIC_STREAM_SERIALIZATION, 1)
_pack_sizes, _pack_strides, _pack_box = (Struct(codes).pack for codes in ("<4Q", "<3Q", "<4I"))
_EVERY_ELEMENT = _pack_box(1, 1, 1, 1)


class _Launch:
    """One kernel's configuration and argument struct, in memory that the driver reads."""

    def __init__(self, program: Program, function: int, blocks: int, params: Any, slots: dict[str, int]) -> None:
        assert type(params) is program.params
        layout = layout_of(program.params)
        size = _HEADER.size + layout.size + -layout.size % 8
        memory = bytearray(size + _MAP_ALIGNMENT)
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        skipped = -start % _MAP_ALIGNMENT
        header, struct = start + skipped, start + skipped + _HEADER.size
        shape = blocks, 1, 1, program.threads, 1, 1, program.shared_bytes
        _HEADER.pack_into(memory, skipped, *shape, 0, ctypes.addressof(_PDL_ATTRIBUTE), program.uses_pdl, struct)
        layout.pack_numbers(params, memory, skipped + _HEADER.size)
        self.words = memoryview(memory)[skipped : skipped + size].cast("Q")
        self.arguments = c_void_p(header), c_void_p(function), c_void_p(header + _ARGUMENTS), None
        self.pointers: list[tuple[int, int, int]] = []  # the word, the tensor's slot, the offset into the tensor
        self.maps: list[list[Any]] = []  # the descriptor, the slot, the `TensorMap`, and the address that it now holds
        for offset, value in layout.places(params):
            if type(value) is TensorMap:
                self.maps.append([c_void_p(struct + offset), slots[value.address.tensor], value, None])
            else:
                self.pointers.append(((_HEADER.size + offset) // 8, slots[value.tensor], value.offset))


class _Device:
    """What the launches on one device share."""

    def __init__(self, index: int) -> None:
        from . import driver  # it needs the `cuda` extra

        self.index, self.context, self.load, self.check = index, driver.context(index), driver.load, driver.check
        self.launch, self.encode = map(driver.entry_point, ("cuLaunchKernelEx", "cuTensorMapEncodeTiled"))
        self.replace_address = driver.entry_point("cuTensorMapReplaceAddress")

    def point(self, descriptor: c_void_p, described: TensorMap, address: int, is_new: bool) -> None:
        if not is_new:
            return self.check(self.replace_address(descriptor, c_void_p(address)))
        _, sizes, strides, columns, rows = described
        shape = _pack_sizes(*sizes), _pack_strides(*strides), _pack_box(columns, rows, 1, 1), _EVERY_ELEMENT
        options = _NO_INTERLEAVE, _SWIZZLES[columns], _L2_PROMOTION_128B, _FILL_ZEROS
        return self.check(self.encode(descriptor, _UINT16, 4, c_void_p(address), *shape, *options))


_device = functools.cache(_Device)


@functools.cache
def _slots(names: tuple[str, ...]) -> dict[str, int]:
    return {name: slot for slot, name in enumerate(names)}


class Launches:
    """Kernels that run in order on one device. They keep no tensor, only the `names` of those that a call will give."""

    def __init__(self, device: int, names: tuple[str, ...]) -> None:
        self._device, self._slots = _device(device), _slots(names)
        self._launches: list[_Launch] = []
        self._lock = threading.Lock()  # a call writes its addresses into the structs, which a launch then copies

    def add(self, program: Program, blocks: int, params: Any) -> None:
        function = self._device.load(program, self._device.index)
        self._launches.append(_Launch(program, function, blocks, params, self._slots))

    def run(self, tensors: Sequence[Any]) -> None:
        """Launches them on torch's current stream."""
        device = self._device
        if not device.context.is_current():
            with device.context:
                return self.run(tensors)
        stream = current_raw_stream(device.index)
        with self._lock:
            for launch in self._launches:
                words = launch.words
                words[_STREAM_WORD] = stream
                for word, slot, offset in launch.pointers:
                    words[word] = tensors[slot].data_ptr() + offset
                for entry in launch.maps:
                    descriptor, slot, described, held = entry
                    if (address := tensors[slot].data_ptr()) != held:
                        device.point(descriptor, described, address + described.address.offset, held is None)
                        entry[3] = address
                if status := device.launch(*launch.arguments):
                    device.check(status)

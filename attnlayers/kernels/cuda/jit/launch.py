"""Launches that are packed once, and then run on any tensors of the same layout."""

import ctypes
import threading
from collections.abc import Sequence
from ctypes import c_uint32, c_uint64, c_void_p
from typing import Any

from ...._torch_private import current_raw_stream
from .compiler import Program
from .structs import TensorMap, layout_of

# From cuda.h.
_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_UINT16, _NO_INTERLEAVE, _L2_PROMOTION_128B, _FILL_ZEROS = 1, 0, 2, 0
_SWIZZLES = {16: 1, 32: 2, 64: 3}  # by the columns of a span
_MAP_ALIGNMENT = 64

_PDL_ATTRIBUTE = (c_uint64 * 9)(_PROGRAMMATIC_STREAM_SERIALIZATION, 1)
_Sizes, _Strides, _Box = c_uint64 * 4, c_uint64 * 3, c_uint32 * 4
_EVERY_ELEMENT = _Box(1, 1, 1, 1)


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        ("shared_bytes", c_uint32),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint32),
    )


class _Launch:
    """One kernel's configuration and argument struct, in memory that the driver reads."""

    def __init__(self, program: Program, function: int, blocks: int, params: Any, slots: dict[str, int]) -> None:
        assert type(params) is program.params
        layout = layout_of(program.params)
        self.memory = bytearray(layout.size + _MAP_ALIGNMENT + 8)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        skipped = -start % _MAP_ALIGNMENT
        struct = memoryview(self.memory)[skipped : skipped + layout.size + -layout.size % 8]
        layout.pack_numbers(params, struct)
        self.words = struct.cast("Q")
        self.pointers: list[tuple[int, int, int]] = []  # the word, the tensor's slot, the offset into the tensor
        self.maps: list[list[Any]] = []  # the descriptor, the slot, the offset, and the address that it now holds
        self.unencoded: list[TensorMap] = []
        for offset, value in layout.places(params):
            if type(value) is TensorMap:
                self.maps.append(
                    [c_void_p(start + skipped + offset), slots[value.address.tensor], value.address.offset, 0]
                )
                self.unencoded.append(value)
            elif value is not None:
                self.pointers.append((offset // 8, slots[value.tensor], value.offset))
        shape = (blocks, 1, 1), (program.threads, 1, 1), program.shared_bytes
        self.config = _LaunchConfig(*shape, None, ctypes.addressof(_PDL_ATTRIBUTE), program.uses_pdl)
        self.arguments = ctypes.byref(self.config), c_void_p(function), ctypes.byref(c_void_p(start + skipped)), None


class Launches:
    """Kernels that run in order on one device. They keep no tensor, only the `names` of those that a call will give."""

    def __init__(self, device: int, names: Sequence[str]) -> None:
        from . import driver  # it needs the `cuda` extra

        self._driver, self._device, self._context = driver, device, driver.context(device)
        self._slots = dict(zip(names, range(len(names)), strict=True))
        self._launch = driver.entry_point("cuLaunchKernelEx")
        self._replace_address = driver.entry_point("cuTensorMapReplaceAddress", c_void_p, c_void_p)
        self._launches: list[_Launch] = []
        self._lock = threading.Lock()  # a call writes its addresses into the structs, which a launch then copies

    def add(self, program: Program, blocks: int, params: Any) -> None:
        self._launches.append(_Launch(program, self._driver.load(program, self._device), blocks, params, self._slots))

    def run(self, tensors: Sequence[Any]) -> None:
        """Launches them on torch's current stream."""
        if not self._context.is_current():
            with self._context:
                return self.run(tensors)
        stream = current_raw_stream(self._device)
        with self._lock:
            for launch in self._launches:
                words = launch.words
                for word, slot, offset in launch.pointers:
                    words[word] = tensors[slot].data_ptr() + offset
                if launch.unencoded:
                    self._encode(launch, tensors)
                for entry in launch.maps:
                    if (address := tensors[entry[1]].data_ptr() + entry[2]) != entry[3]:
                        self._driver.check(self._replace_address(entry[0], address))
                        entry[3] = address
                launch.config.stream = stream
                if status := self._launch(*launch.arguments):
                    self._driver.check(status)

    def _encode(self, launch: _Launch, tensors: Sequence[Any]) -> None:
        encode = self._driver.entry_point("cuTensorMapEncodeTiled")
        for entry, described in zip(launch.maps, launch.unencoded, strict=True):
            descriptor, slot, offset, _ = entry
            entry[3] = tensors[slot].data_ptr() + offset
            address = c_void_p(entry[3])
            sizes, strides = _Sizes(*described.sizes), _Strides(*described.strides)
            box = _Box(described.box_columns, described.box_rows, 1, 1)
            options = _NO_INTERLEAVE, _SWIZZLES[described.box_columns], _L2_PROMOTION_128B, _FILL_ZEROS
            self._driver.check(encode(descriptor, _UINT16, 4, address, sizes, strides, box, _EVERY_ELEMENT, *options))
        launch.unencoded = []

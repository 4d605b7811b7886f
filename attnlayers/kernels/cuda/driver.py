"""Loads and launches kernels through the CUDA driver."""

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from cuda.bindings import driver

from ..._torch_private import current_raw_stream
from .compiler import Program, cached_cubin

_SWIZZLES = {
    16: driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_32B,
    32: driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_64B,
    64: driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
}
_loading = threading.Lock()
_functions: dict[tuple[Program, int], Any] = {}


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"the CUDA driver failed with {result[0].name}")
    return result[-1]


class Context:
    """Makes a device's primary context, which is torch's, current. A new thread may have none, or another device's."""

    def __init__(self, device: int) -> None:
        self._handle = _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(device))))
        self._address = int(self._handle)

    def is_current(self) -> bool:
        return int(driver.cuCtxGetCurrent()[1]) == self._address

    def __enter__(self) -> None:
        _checked(driver.cuCtxPushCurrent(self._handle))

    def __exit__(self, *exception: object) -> None:
        driver.cuCtxPopCurrent()


context = functools.cache(Context)


def load(program: Program, device: int) -> Any:
    """The kernel's function on `device`, compiled and loaded once however many threads ask."""
    if (function := _functions.get((program, device))) is not None:
        return function
    with _loading, context(device):
        if (program, device) not in _functions:
            module = _checked(driver.cuModuleLoadData(cached_cubin(program)))
            function = _checked(driver.cuModuleGetFunction(module, program.entry.encode()))
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _checked(driver.cuFuncSetAttribute(function, limit, program.shared_bytes))
            _functions[program, device] = function
        return _functions[program, device]


@functools.lru_cache(maxsize=1024)
def _configuration(blocks: int, threads: int, shared_bytes: int, starts_early: bool, stream: int) -> Any:
    overlap = driver.CUlaunchAttribute()
    overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = 1
    configuration = driver.CUlaunchConfig()
    configuration.gridDimX, configuration.gridDimY, configuration.gridDimZ = blocks, 1, 1
    configuration.blockDimX, configuration.blockDimY, configuration.blockDimZ = threads, 1, 1
    configuration.sharedMemBytes, configuration.hStream = shared_bytes, driver.CUstream(stream)
    configuration.attrs, configuration.numAttrs = [overlap], int(starts_early)
    return configuration


def launcher(program: Program, device: int, blocks: int) -> Callable[[bytes], None]:
    """What runs the kernel, whose one argument is the given struct, on torch's current stream for `device`."""
    function, own_context = load(program, device), context(device)
    shape = blocks, program.threads, program.shared_bytes, program.starts_early

    def run(params: bytes) -> None:
        if not own_context.is_current():
            with own_context:
                return run(params)
        arguments = ctypes.c_char_p(params)
        configuration = _configuration(*shape, current_raw_stream(device))
        _checked(driver.cuLaunchKernelEx(configuration, function, ctypes.addressof(arguments), 0))

    return run


def launch(program: Program, device: int, blocks: int, params: bytes) -> None:
    launcher(program, device, blocks)(params)


def mapper(like: torch.Tensor, rows: int, slab: int) -> Callable[[int], bytes]:
    """Describes 16-bit tensors of this 4-D layout to the tensor copy engine, in boxes of `rows` by `slab`."""
    return _mapper(like.get_device(), like.shape, like.stride(), rows, slab)


def matrix_map(device: int, address: int, matrices: int, rows: int, row_bytes: int, box_rows: int) -> bytes:
    """Describes a stack of dense matrices of any element type, in boxes of `box_rows` by 128 bytes."""
    width = row_bytes // 2
    return _mapper(device, (1, matrices, rows, width), (0, rows * width, width, 1), box_rows, 64)(address)


@functools.lru_cache(maxsize=256)
def _mapper(
    device: int, shape: tuple[int, ...], strides: tuple[int, ...], rows: int, slab: int
) -> Callable[[int], bytes]:
    # The stride of a dim of size 1 may be anything, but the driver checks it.
    byte_strides = [2 * strides[dim] if shape[dim] > 1 else 16 for dim in (2, 1, 0)]
    description = (
        [driver.cuuint64_t(size) for size in reversed(shape)],
        [driver.cuuint64_t(stride) for stride in byte_strides],
        [driver.cuuint32_t(size) for size in (slab, rows, 1, 1)],
        [driver.cuuint32_t(1)] * 4,
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        _SWIZZLES[slab],
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    element = driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16

    # A map holds no reference to the memory, so a cached one is right for any tensor with the same description.
    @functools.lru_cache(maxsize=512)
    def encode(address: int) -> bytes:
        with context(device):
            encoded = _checked(driver.cuTensorMapEncodeTiled(element, 4, address, *description))
        return ctypes.string_at(encoded.getPtr(), 128)

    return encode

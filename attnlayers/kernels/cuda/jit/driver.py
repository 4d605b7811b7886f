"""The CUDA driver: contexts, loaded kernels, and the few calls that every launch makes."""

import ctypes
import functools
import threading
from typing import Any

from cuda.bindings import driver

from .compiler import Program, cached_cubin

_loading = threading.Lock()
_functions: dict[tuple[Program, int], int] = {}


def check(status: int) -> None:
    if status:
        raise RuntimeError(f"the CUDA driver failed with {driver.CUresult(status).name}")


def _result(returned: tuple[Any, ...]) -> Any:
    check(returned[0])
    return returned[1]


@functools.cache
def entry_point(name: str) -> Any:
    """A driver function through ctypes. The bindings convert their arguments for longer than a launch takes."""
    return ctypes.CFUNCTYPE(ctypes.c_int)(int(_result(driver.cuGetProcAddress(name.encode(), 12000, 0))))


class Context:
    """Makes a device's primary context, which is torch's, current. A new thread may have none, or another device's."""

    def __init__(self, device: int) -> None:
        self._handle = _result(driver.cuDevicePrimaryCtxRetain(_result(driver.cuDeviceGet(device))))
        self._address = int(self._handle)

    def is_current(self) -> bool:
        return int(driver.cuCtxGetCurrent()[1]) == self._address

    def __enter__(self) -> None:
        check(driver.cuCtxPushCurrent(self._handle)[0])

    def __exit__(self, *exception: object) -> None:
        driver.cuCtxPopCurrent()


context = functools.cache(Context)


def load(program: Program, device: int) -> int:
    """The handle of the kernel on `device`, compiled and loaded once however many threads ask."""
    if (function := _functions.get((program, device))) is not None:
        return function
    with _loading, context(device):
        if (program, device) not in _functions:
            module = _result(driver.cuModuleLoadData(cached_cubin(program)))
            loaded = _result(driver.cuModuleGetFunction(module, program.entry.encode()))
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            check(driver.cuFuncSetAttribute(loaded, limit, program.shared_bytes)[0])
            _functions[program, device] = int(loaded)
        return _functions[program, device]

"""How many places a call's tokens get, and whether a graph would speed it up."""

import torch

from ..kernels.block_lists import ceil_div
from ..kernels.cuda.jit.toolchain import properties_of

_SMALLEST_STEP = 64
# An eager call rounds too, but finely, since cuDNN and cuBLAS plan anew for each size.
_STEPS_PER_OCTAVE = {True: 4, False: 32}
# Up to so many tokens, padding costs the GPU less than a wait for the count costs the host.
UNCOUNTED = 512

_HOST_SECONDS_PER_MODULE = 20e-6
_FLOPS_PER_SM = {2: 3e12, 4: 3e11, 8: 3e11}  # by the bytes of an operand


def bucket(count: int, for_graph: bool) -> int:
    step = max(_SMALLEST_STEP, 2 ** (count.bit_length() - 1) // _STEPS_PER_OCTAVE[for_graph])
    return ceil_div(count, step) * step


def length_bucket(length: int) -> int:
    """For a batch's longest sample. It bounds only the distances, so its steps can be wide."""
    return max(2 * _SMALLEST_STEP, 2 ** (length - 1).bit_length())


def most_host_limited(device: torch.device, itemsize: int, weights: int, modules: int) -> int:
    """The most tokens for which the GPU would wait for the host; 0 on other devices.

    It is an estimate, since timing would not give a checkpoint's two passes the same bucket and so the same dropout.
    """
    if device.type != "cuda":
        return 0
    rate = properties_of(device.index).multi_processor_count * _FLOPS_PER_SM[itemsize]
    return int(modules * _HOST_SECONDS_PER_MODULE * rate / (2 * max(weights, 1)))

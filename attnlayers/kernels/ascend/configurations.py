"""The kernels that can be compiled. Lengths, block shapes and masks are run-time arguments, and add none."""

from typing import Literal, NamedTuple

import torch

Stage = Literal["bias_levels", "forward", "query_gradient", "key_gradients"]

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
DIMS = (64, 128, 256)
MAX_LENGTH = 2**24  # the kernels hold positions in float32
MAX_ROWS = 2**35  # over all samples and heads: a job takes 32 rows or more, and its number is an int32


class Configuration(NamedTuple):
    stage: Stage
    dtype: torch.dtype
    dim: int
    extras: bool  # whether the kernel takes a bias, a dense mask and dropout

    @property
    def tile(self) -> tuple[int, int]:
        """Queries by keys. Chosen so that the compiler can keep its double buffers on chip, not by timing."""
        row_bytes = self.dim * self.dtype.itemsize
        if self.stage == "key_gradients":
            # The cube's L1 holds many copies of the query tile, and its 128 KiB L0C both accumulators.
            return min(64, 16384 // row_bytes), 32 if self.dim == 256 else 64
        if self.stage == "query_gradient":
            return 64, min(64, 32768 // row_bytes)
        if self.extras:
            return 64, 64
        return (64, 128) if self.dim == 256 else (128, 128)


def padded_dim(head_dim: int, value_dim: int) -> int:
    widest = max(head_dim, value_dim)
    return next(dim for dim in DIMS if dim >= widest)

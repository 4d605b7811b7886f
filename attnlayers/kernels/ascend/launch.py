"""Prepares the Triton kernels' arguments, and launches them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..bias_levels import row_levels
from ..block_lists import GRAIN
from .configurations import Configuration, Stage, padded_dim
from .operands import bias_plane, key_reach, mask_plane, padded_matrix, padded_vector, transposed_reach

# Triton-Ascend gives every program of a launch its own workspace, of some hundred KiB, and allows 65,535 programs.
# This many divide evenly among 20 or 24 cores.
JOBS_PER_LAUNCH = 960


class Lists(NamedTuple):
    """Which blocks of the other axis to visit, for each block of the axis that the programs divide."""

    counts: Tensor | None  # None is all
    indices: Tensor | None
    own_block: int
    other_block: int


class Problem:
    """The arguments that the kernels take."""

    def __init__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Tensor | None,
        mask: Tensor | None,
        row_start: Tensor,
        row_end: Tensor,
        seeds: Tensor,
        scale: float,
        dropout_p: float,
    ) -> None:
        self.dim = padded_dim(query.shape[3], value.shape[3])
        self.extras = bias is not None or mask is not None or dropout_p > 0
        self.query, self.key = padded_matrix(query, self.dim), padded_matrix(key, self.dim)
        row_start, row_end = padded_vector(row_start.float()), padded_vector(row_end.float())
        self.reach = key_reach(row_start, row_end)
        bias, mask = bias_plane(bias, query.device), mask_plane(mask, query.device)
        self.arguments: dict[str, Any] = {
            "Query": self.query,
            "Key": self.key,
            "Value": padded_matrix(value, self.dim),
            "RowStart": row_start,
            "RowEnd": row_end,
            "Bias": bias,
            "Mask": mask,
            "QuerySeeds": padded_vector(seeds[..., : query.shape[2]]),
            "KeySeeds": padded_vector(seeds[..., query.shape[2] :]),
            "heads": query.shape[1],
            "group": query.shape[1] // key.shape[1],
            "q_len": self.query.shape[2],
            "k_len": self.key.shape[2],
            **_sizes("bias", bias),
            **_sizes("mask", mask),
            "scale": float(scale),
            "drop_below": (dropout_p - 0.5) * 2**32,
            "kept_scale": 1 / (1 - dropout_p),
        }

    def find_levels(self, has_bias: bool, sinks: Tensor | None, lists: Lists) -> Tensor:
        """(B, H, padded Tq): what the kernels subtract from each row's bias and sink. Comes before any other launch."""
        level = self.query.new_zeros(self.query.shape[:3], dtype=torch.float32)
        if has_bias:
            self.launch("bias_levels", lists, Level=level)
            level = row_levels(level[..., None], None, None if sinks is None else sinks[:, None, None]).squeeze(3)
        self.arguments["Level"] = level
        return level

    def tile(self, stage: Stage) -> tuple[int, int]:
        return Configuration(stage, self.query.dtype, self.dim, self.extras).tile

    def launch(self, stage: Stage, lists: Lists, **own_arguments: Tensor | int) -> None:
        tile_q, tile_k = self.tile(stage)
        if stage == "key_gradients":
            reach = transposed_reach(self.reach, self.key.shape[2] // GRAIN)
            schedule = _schedule(reach, lists, tile_k, tile_q, self.query.shape[2])
        else:
            schedule = _schedule(self.reach, lists, tile_q, tile_k, self.key.shape[2])
        constants = {"DIM": self.dim, "TILE_Q": tile_q, "TILE_K": tile_k, "EXTRAS": self.extras}
        arguments = self.arguments | schedule | own_arguments | constants
        jobs = self.query.shape[0] * self.query.shape[1] * schedule["Reach"].shape[1]
        kernel = _kernel(stage)
        arguments = {name: value for name, value in arguments.items() if name in kernel.arg_names}
        with torch.accelerator.device_index(self.query.device.index):
            for first_job in range(0, jobs, JOBS_PER_LAUNCH):
                kernel[(min(JOBS_PER_LAUNCH, jobs - first_job),)](first_job=first_job, **arguments)


def _schedule(reach: Tensor, lists: Lists, own_tile: int, other_tile: int, other_length: int) -> dict[str, Any]:
    counts, indices, own_block, other_block = lists
    if counts is None or indices is None:
        counts, indices = reach.new_ones(1, 1, 1, dtype=torch.int32), reach.new_zeros(1, 1, 1, 1, dtype=torch.int32)
        own_block, other_block = GRAIN, other_length
    reach = (reach * (GRAIN // other_tile)).int()[:, :, None].expand(-1, -1, GRAIN // own_tile, -1)
    return {
        "Reach": reach.flatten(1, 2).contiguous(),
        "Counts": counts.contiguous(),
        "Indices": indices.contiguous(),
        **_sizes("list", indices),
        # A block may be far longer than the input, and than int32 holds.
        "tiles_per_list": min(own_block, reach.shape[1] * GRAIN) // own_tile,
        "tiles_per_block": min(other_block, other_length) // other_tile,
    }


def _sizes(name: str, tensor: Tensor) -> dict[str, int]:
    return {
        f"{name}_{dim}": size for dim, size in zip(("samples", "heads", "rows", "width"), tensor.shape, strict=True)
    }


def _kernel(stage: Stage) -> Any:
    from .backward import attention_key_gradients, attention_query_gradient  # they import Triton
    from .forward import attention_forward
    from .levels import bias_levels

    kernels = {
        "bias_levels": bias_levels,
        "forward": attention_forward,
        "query_gradient": attention_query_gradient,
        "key_gradients": attention_key_gradients,
    }
    return kernels[stage]

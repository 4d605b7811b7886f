"""The pass at one set of sizes."""

from collections.abc import Sequence
from typing import Any

import torch

from ......_torch_private import current_gpu
from ......_torch_private import empty_on_current_gpu as empty
from .....block_lists import ceil_div
from .....operands import TENSORS, Operands, Results
from ....common import workspace
from ....jit.launch import Launches
from ....jit.structs import Address, TensorMap
from ... import geometry
from ...tensors import Buffer, readable, view
from .programs import CHANNELS_PER_BLOCK, MOST_SPAN, ForwardParams, KeysParams, Quantised, Source, kernels_for
from .sequences import key_sequences

ARCHITECTURE = 90
_NAMES = ("out", "lse", "workspace", "sequences", "counter", *Operands._fields[:TENSORS])
_COUNTER = Buffer.flat(1, torch.int32)


def describe(operands: Operands) -> str:
    _, program, layout = kernels_for(geometry.variant_of(operands, ARCHITECTURE)).forward
    return f"{program.label}, in tiles of {layout.tiling.tile_q} × {layout.tiling.tile_k}"


class Forward:
    """It keeps no tensor, so it serves every call with the same layouts."""

    def __init__(self, given: Operands, return_lse: bool) -> None:
        used = readable(given)
        variant = geometry.variant_of(used, ARCHITECTURE)
        grid, kernels = geometry.Grid(used, variant), kernels_for(variant)
        (batch, heads, q_len, _), (_, key_heads, k_len, value_dim) = used.query.shape, used.value.shape
        dim, tile_k, units = kernels.dim, kernels.forward.layout.tiling.tile_k, batch * key_heads
        tiles, bounds = ceil_div(k_len, tile_k), [b for b in (used.row_start, used.row_end) if b is not None]
        keys = units * tiles * tile_k

        self.scalars, self.device, self.has_sequences = given[TENSORS:], used.query.get_device(), bool(bounds)
        self.out = self.written = Buffer.like(given.query, given.value.shape[3])
        if value_dim != self.out.shape[3]:
            self.written = Buffer.like(given.query, value_dim)
        self.lse = Buffer((batch, heads, q_len), (heads * q_len, q_len, 1), torch.float32) if return_lse else None
        # Only the device knows the sequences, and each key may start one.
        channel_bytes = 4 * units * dim * (k_len if bounds else 1)
        size, (channels, key_scales, levels, values) = workspace(channel_bytes, 4 * keys, keys * dim, keys * dim)
        self.workspace = Buffer.flat(size, torch.uint8)
        quantised = Quantised(
            real_keys=grid.intervals.columns,
            sequences=Address("sequences") if bounds else None,
            channels=channels,
            key_scales=key_scales,
            keys=levels,
            values=values,
            sequences_stride=k_len * any(bound.shape[-2] > 1 for bound in bounds),
            heads=key_heads,
            k_len=k_len,
            tiles=tiles,
        )
        query, key, value = (
            Source(view(name, t), t.shape[3]) for name, t in zip(used._fields[:3], used[:3], strict=True)
        )
        self.launches, preparing = Launches(self.device, _NAMES), KeysParams(key, value, quantised)
        self.launches.add(kernels.measure, units * (tiles if bounds else 1) * dim // CHANNELS_PER_BLOCK, preparing)
        self.launches.add(kernels.quantise, 2 * units * tiles, preparing)

        blocks, scheduler = grid.schedule(kernels.forward, range(batch * heads), Address("counter"))
        self.has_counter = scheduler.next_work is not None
        span, head_bytes = min(tile_k, MOST_SPAN), tiles * tile_k * dim
        attending = ForwardParams(
            key=TensorMap(levels, (dim // 2, tiles * tile_k, 1, units), (dim, 16, head_bytes), dim // 2, tile_k),
            value=TensorMap(
                values, (span // 2, dim, tiles * tile_k // span, units), (span, span * dim, head_bytes), span // 2, dim
            ),
            query=query,
            quantised=quantised,
            visibility=grid.visibility,
            scheduler=scheduler,
            out=self.written.view("out"),
            lse=Address("lse") if return_lse else None,
            scale=used.scoring.scale,
            value_dim=value_dim,
        )
        self.launches.add(kernels.forward.program, blocks, attending)

    def run(self, tensors: Sequence[Any]) -> Results:
        if current_gpu() != self.device:
            with torch.cuda.device(self.device):
                return self.run(tensors)
        used = readable(Operands.of(tensors, self.scalars))
        sequences = key_sequences(used.row_start, used.row_end, used.k_len) if self.has_sequences else None
        out, lse = empty(*self.written), None if self.lse is None else empty(*self.lse)
        counter = empty(*_COUNTER).zero_() if self.has_counter else None
        self.launches.run((out, lse, empty(*self.workspace), sequences, counter, *used[:TENSORS]))
        if self.written is not self.out:
            out = empty(*self.out).copy_(out[..., : self.out.shape[3]])
        return Results(out, lse)

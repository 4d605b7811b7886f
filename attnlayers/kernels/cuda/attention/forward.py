"""The forward pass at one set of sizes."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ...._torch_private import current_gpu
from ...._torch_private import empty_on_current_gpu as empty
from ...block_lists import ceil_div
from ...operands import TENSORS, Operands, Results
from ..jit.launch import Launches
from ..jit.structs import Address, Pointer
from ..jit.toolchain import properties_of
from . import decode, geometry, structs
from .family import Family
from .programs import forward_kernel, step_program
from .tensors import NO_VIEW, STATS_FLOATS, Buffer, pointer, readable, residual_view, saved_floats
from .tile_lists import TileLists
from .tiling import key_splits, size_class
from .variants import NARROW_DIM, SizeClass, Variant

_NAMES = ("out", "lse", "saved", "seed", "partials", "counter", "tile_lists", *Operands._fields[:TENSORS])
_SEED, _COUNTER = Buffer.flat(1, torch.int64), Buffer.flat(4, torch.int32)  # one for each launch


def forward_operands(operands: Operands) -> Operands:
    """Readable; and with few queries, the heads that share keys become rows of one head, which reads the keys once."""
    batch, heads, q_len, head_dim = operands.query.shape
    key_heads, planes = operands.key.shape[1], (operands.bias, operands.dense)
    if heads == key_heads or q_len > 32 or operands.dropout_p or operands.layout is not None or operands.term:
        return readable(operands)
    if q_len > 1 and any(plane is not None and plane.shape[1] * plane.shape[2] > 1 for plane in planes):
        return readable(operands)  # such rows are not evenly spaced
    bias, dense = (p if p is None or p.shape[1] == 1 else p[:, :, 0].unflatten(1, (key_heads, -1)) for p in planes)
    query = operands.query.reshape(batch, key_heads, -1, head_dim)
    return readable(operands._replace(query=query, bias=bias, dense=dense))


class ForwardChoice:
    """The kernel and the split of the keys that suit a call. `used` is its `forward_operands`.

    `parts` counts the rows of partial results, if there are any to merge.
    """

    def __init__(self, family: Family, architecture: int, given: Operands, used: Operands, saves: bool) -> None:
        batch, heads, rows, _ = used.query.shape
        sms = properties_of(used.query.get_device()).multi_processor_count
        self.variant = variant = geometry.variant_of(used, architecture)
        self.grid = grid = geometry.Grid(used, variant, packed_heads=given.query.shape[1] // heads)
        is_few = decode.can_decode(given)
        is_uneven = is_few and decode.may_be_uneven(used)
        self.decodes = (is_few and decode.must_decode(used)) or (is_uneven and not family.balances)
        self.balances = is_uneven or self.decodes
        if self.balances:
            if self.decodes:
                is_latent = decode.may_be_latent(used) and used.key.data_ptr() == used.value.data_ptr()
                tile_q, is_int8 = decode.tile_height(variant, rows), used.key_scale is not None
                self.kernel = decode.decode_kernel(family, variant, tile_q, is_int8, is_latent, saves)
            else:
                self.kernel = forward_kernel(family, variant._replace(balanced=True), SizeClass.SMALL, saves)
            tiling = self.kernel.layout.tiling
            self.blocks, self.splits = sms * tiling.resident_blocks, 1
            self.parts = (self.blocks + batch * heads * grid.row_tiles(tiling.tile_q)) * min(tiling.tile_q, rows)
            return
        large = forward_kernel(family, variant, SizeClass.LARGE, saves).layout.tiling
        size = size_class(batch * heads, rows, grid.reach(), grid.is_positional, sms, large.tile_q)
        self.kernel = forward_kernel(family, variant, size, saves)
        tile_q, tile_k = self.kernel.layout.tiling[:2]
        key_tiles = ceil_div(grid.reach(min(tile_q, grid.intervals.period)), tile_k)
        slots = 0 if variant.value_dim > NARROW_DIM else sms * family.blocks_per_sm
        self.splits = key_splits(batch * heads * grid.row_tiles(tile_q), key_tiles, slots)
        self.parts = batch * heads * rows * self.splits if self.splits > 1 else 0

    def __str__(self) -> str:
        tiling, packed_heads = self.kernel.layout.tiling, self.grid.intervals.packed_heads
        packed = f", {packed_heads} heads to a tile" * (packed_heads > 1)
        split = f", keys split {self.splits} ways" * (self.splits > 1) + ", keys shared out by length" * self.balances
        return f"{self.kernel.program.label}, in tiles of {tiling.tile_q} × {tiling.tile_k}{packed}{split}"


class Forward:
    """What the pass allocates and launches. It keeps no tensor, so it serves every call with the same layouts."""

    def __init__(
        self, family: Family, architecture: int, given: Operands, used: Operands, return_lse: bool, saves: bool
    ) -> None:
        choice = ForwardChoice(family, architecture, given, used, saves)
        grid, (_, program, layout), splits, parts = choice.grid, choice.kernel, choice.splits, choice.parts
        (batch, heads, rows, _), value_dim, dtype = used.query.shape, used.value.shape[3], used.query.dtype
        flat_rows, packed_heads = batch * heads * rows, grid.intervals.packed_heads

        self.out = self.written = Buffer.like(given.query, given.value.shape[3])
        if value_dim != self.out.shape[3] or 1 < grid.intervals.period < rows:
            # Rows are padded, or packed heads cannot be written with tokens first.
            heads_first = Buffer.contiguous(batch, heads * packed_heads, grid.intervals.period, value_dim, dtype)
            self.written = self.out if self.out == heads_first else heads_first
        by_row = Buffer.contiguous(batch, heads, rows, value_dim, dtype) if packed_heads > 1 else self.written
        _, query_heads, q_len, _ = self.out.shape
        self.lse = Buffer(self.out.shape[:3], (query_heads * q_len, q_len, 1), torch.float32) if return_lse else None
        self.saved = Buffer.flat(saved_floats(used.query, value_dim)) if saves else None
        part_floats = parts * (value_dim + STATS_FLOATS)
        self.partials = Buffer.flat(part_floats + 2 * flat_rows * choice.balances) if parts else None
        self.device, self.has_dropout = used.query.get_device(), used.dropout_p > 0
        outputs = structs.Outputs(
            out=by_row.view("out"),
            residual=residual_view(by_row.shape, dtype) if saves else NO_VIEW,
            sinks=pointer("sinks", used.sinks),
            lse=Address("lse") if return_lse else None,
            stats=Address("saved") if saves else None,
            partial_outputs=Address("partials") if parts else None,
            partial_stats=Address("partials", 4 * parts * value_dim) if parts else None,
            part_ranges=Address("partials", 4 * part_floats) if choice.balances else None,
            value_dim=value_dim,
        )
        counter = None if choice.balances else Address("counter")
        blocks, scheduler = grid.schedule(choice.kernel, range(batch * heads), counter, splits=splits)
        blocks = choice.blocks if choice.balances else blocks
        self.launches = Launches(self.device, _NAMES)
        self.tile_lists = TileLists(self.launches, architecture)
        self.has_counter = scheduler.next_work is not None
        call = structs.ForwardCall(
            visibility=self.tile_lists.visibility(grid, choice.kernel),
            scoring=geometry.scoring(used),
            dropout=geometry.dropout(used.dropout_p),
            scheduler=scheduler,
            outputs=outputs,
            pages=geometry.page_table(used),
        )
        if choice.decodes:
            self.launches.add(program, blocks, decode.arguments(used, call))
        else:
            for arguments in _by_value_columns(used, call, choice.variant):
                self.launches.add(program, blocks, family.forward_arguments(layout, *arguments))
        if parts:
            merge = step_program(structs.MergeSplits, family, architecture, dtype, choice.variant.has_bias)
            merging = structs.MergeSplits(
                outputs=outputs,
                scale=geometry.pending_scale(used, choice.variant),
                splits=splits,
                heads=heads,
                rows=rows,
                period=grid.intervals.period,
                packed_heads=packed_heads,
                flat_rows=flat_rows,
            )
            self.launches.add(merge, ceil_div(flat_rows * value_dim, 2 * merge.threads), merging)

    def run(self, tensors: Sequence[Any]) -> Results:
        if current_gpu() != self.device:
            with torch.cuda.device(self.device):
                return self.run(tensors)
        out = empty(*self.written)
        lse = None if self.lse is None else empty(*self.lse)
        saved = None if self.saved is None else empty(*self.saved)
        # Drawn on the device by torch's generator, so that checkpoints repeat it and graphs renew it.
        seed = empty(*_SEED).random_() if self.has_dropout else None
        partials = None if self.partials is None else empty(*self.partials)
        counter = empty(*_COUNTER).zero_() if self.has_counter else None
        lists = None if self.tile_lists.buffer is None else empty(*self.tile_lists.buffer)
        self.launches.run((out, lse, saved, seed, partials, counter, lists, *tensors))
        if self.written is not self.out:
            out = empty(*self.out).copy_(out[..., : self.out.shape[3]])
        return Results(out, lse, saved, seed)


def _by_value_columns(
    used: Operands, call: structs.ForwardCall, variant: Variant
) -> Iterator[tuple[Operands, structs.ForwardCall, int]]:
    """The operands and the call of each launch, and the byte at which its values start. Wide values take several."""
    if variant.value_dim <= NARROW_DIM:
        yield used, call, 0
        return
    width, outputs, scheduler = variant.for_forward().value_dim, call.outputs, call.scheduler
    for index, value in enumerate(used.value.split(width, 3)):
        offset = index * width * value.element_size()
        out, residual = (view._replace(data=_moved(view.data, offset)) for view in outputs[:2])
        own = call._replace(
            scheduler=scheduler._replace(next_work=_moved(scheduler.next_work, 4 * index)),
            outputs=outputs._replace(out=out, residual=residual, value_dim=value.shape[3]),
        )
        yield used._replace(value=value), own, offset


def _moved(address: Pointer, by: int) -> Pointer:
    return None if address is None else Address(address.tensor, address.offset + by)

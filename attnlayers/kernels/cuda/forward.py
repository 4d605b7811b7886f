"""Launches the forward pass."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..memo import Memo
from . import driver, params
from .arguments import Arguments, Schedule, Visibility, card
from .operands import address, deliver, empty_rows, residual_view, view, writable
from .programs import Kernel, forward_kernel, step_program
from .relaunch import Pass, Recorder, is_in_place, situation
from .tiling import key_splits, size_class
from .variants import Variant


class Plan(NamedTuple):
    call: Arguments  # readable, and with its heads packed
    visibility: Visibility
    variant: Variant
    kernel: Kernel
    splits: int

    def __str__(self) -> str:
        tiling = self.kernel.layout.tiling
        packed = f", {self.visibility.packed_heads} heads to a tile" * (self.visibility.packed_heads > 1)
        split = f", keys split {self.splits} ways" * (self.splits > 1)
        return f"{self.kernel.program.label}, in tiles of {tiling.tile_q} × {tiling.tile_k}{packed}{split}"


def _with_packed_heads(call: Arguments) -> tuple[Arguments, int]:
    """With few queries, the heads that share keys become rows of one head, so that the keys are read once."""
    batch, heads, q_len, head_dim = call.query.shape
    key_heads = call.key.shape[1]
    if heads == key_heads or q_len > 32 or call.dropout_p or call.layout is not None:
        return call, 1
    planes = call.bias, call.mask
    if q_len > 1 and any(plane is not None and plane.shape[1] * plane.shape[2] > 1 for plane in planes):
        return call, 1  # such rows are not evenly spaced
    bias, mask = (p if p is None or p.shape[1] == 1 else p[:, :, 0].unflatten(1, (key_heads, -1)) for p in planes)
    query = call.query.reshape(batch, key_heads, -1, head_dim)
    return call._replace(query=query, bias=bias, mask=mask), heads // key_heads


def plan_forward(call: Arguments, trains: bool = False) -> Plan:
    call, packed_heads = _with_packed_heads(call)
    call = call.readable()
    batch, heads, rows, _ = call.query.shape
    multiprocessors = card(call.query.get_device()).multi_processor_count
    visibility, variant = Visibility(call, packed_heads=packed_heads), call.variant()
    size = size_class(batch * heads, rows, visibility.reach(), visibility.is_positional(), multiprocessors)
    kernel = forward_kernel(variant, size, trains and variant.dtype != torch.float32)
    tiling = kernel.layout.tiling
    jobs = batch * heads * visibility.row_tiles(tiling.tile_q)
    key_tiles = -(-visibility.reach(min(tiling.tile_q, visibility.period)) // tiling.tile_k)
    splits = key_splits(jobs, key_tiles, multiprocessors * (1 if variant.target.hopper else 2))
    return Plan(call, visibility, variant, kernel, splits)


_NAMES = (*Arguments._fields, "lse", "normalisers", "seed")
_OUTPUTS = "out normalisers sinks lse normalisers partials partials"

known_passes: Memo[Pass] = Memo(1024)


def known_pass(call: Arguments) -> Pass | None:
    """Of an earlier call like this one that returned only its output."""
    return known_passes.get(situation((*call, None, None, None), call[:3]))


def run_forward(call: Arguments, lse: Tensor | None, normalisers: Tensor | None, seed: Tensor | None) -> Tensor:
    """Returns the output, and fills the other results that are given."""
    given = (*call, lse, normalisers, seed)
    if (known := known_passes.get(key := situation(given, call[:3]))) is not None:
        return known.repeat(given)[0]

    plan, result = plan_forward(call, normalisers is not None), empty_rows(call.query, call.value.shape[3])
    written = writable(result)
    if plan.visibility.packed_heads > 1 and not written.is_contiguous():
        written = written.new_empty(written.shape)
    done = _run_plan(plan, written, lse, normalisers, seed)
    deliver(result, written)
    if is_in_place((*call, result), (*plan.call, written)):
        known_passes.keep(key, done)
    return result


def _run_plan(plan: Plan, written: Tensor, lse: Tensor | None, normalisers: Tensor | None, seed: Tensor | None) -> Pass:
    call, visibility, variant, kernel, splits = plan
    (batch, heads, rows, head_dim), value_dim = call.query.shape, call.value.shape[3]
    (tiling, _, macros), hopper = kernel.layout, variant.target.hopper

    out = written.view(batch, heads, rows, value_dim) if visibility.packed_heads > 1 else written
    flat_rows = batch * heads * rows
    partials = out.new_empty(flat_rows * splits * (value_dim + 4), dtype=torch.float32) if splits > 1 else None
    partial_normalisers = 0 if partials is None else address(partials) + 4 * flat_rows * splits * value_dim
    outputs = params.OUTPUTS.pack(
        view(out),
        residual_view(normalisers, out),
        *map(address, (call.sinks, lse, normalisers, partials)),
        partial_normalisers,
        value_dim,
    )
    schedule = Schedule(visibility, tiling.tile_q, range(batch * heads), persistent=hopper, splits=splits)
    described = params.FORWARD_CALL.pack(
        visibility.pack(), call.scoring(), call.dropout(seed), schedule.packed, outputs
    )

    recorder, sources = Recorder(_NAMES, (*call, lse, normalisers, seed)), f"{visibility.sources()} {_OUTPUTS}"
    recorder.own("out", written)
    recorder.own("partials", partials)
    recorder.own("next_job", schedule.next_job, zeroed=True)
    fields: list[Any]
    if hopper:
        recorder.launch(
            *(kernel.program, schedule.blocks, params.HOPPER_FORWARD, [described], sources),
            query=driver.mapper(call.query, tiling.tile_q, macros["HEAD_SLAB"]),
            key=driver.mapper(call.key, tiling.tile_k, macros["HEAD_SLAB"]),
            value=driver.mapper(call.value, tiling.tile_k, macros["VALUE_SLAB"]),
        )
    else:
        fields = [view(call.query), view(call.key), view(call.value), described, head_dim]
        recorder.launch(kernel.program, schedule.blocks, params.PORTABLE_FORWARD, fields, f"query key value {sources}")
    if splits > 1:
        merge = step_program("merge_splits", variant.target, variant.dtype)
        sizes = splits, heads, rows, visibility.period, visibility.packed_heads, flat_rows, call.bias is not None
        blocks = -(-flat_rows * value_dim // (2 * merge.threads))
        recorder.launch(merge, blocks, params.MERGE_SPLITS, [outputs, call.pending_scale, *sizes], _OUTPUTS)
    return recorder.done

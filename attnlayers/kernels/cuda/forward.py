"""Launches the forward pass."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import driver, params
from .arguments import Arguments, Schedule, Visibility, card, new_job_counter
from .operands import address, deliver, empty_rows, view, writable
from .programs import Kernel, forward_kernel, step_program
from .relaunch import Launch, Memo, layouts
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


def plan_forward(call: Arguments) -> Plan:
    call, packed_heads = _with_packed_heads(call)
    call = call.readable()
    batch, heads, rows, _ = call.query.shape
    multiprocessors = card(call.query.get_device()).multi_processor_count
    visibility, variant = Visibility(call, packed_heads=packed_heads), call.variant()
    size = size_class(batch * heads, rows, visibility.reach(), visibility.is_positional(), multiprocessors)
    kernel = forward_kernel(variant, size)
    tiling = kernel.layout.tiling
    jobs = batch * heads * visibility.row_tiles(tiling.tile_q)
    key_tiles = -(-visibility.reach(min(tiling.tile_q, visibility.period)) // tiling.tile_k)
    splits = key_splits(jobs, key_tiles, multiprocessors * (1 if variant.target.hopper else 2))
    return Plan(call, visibility, variant, kernel, splits)


class Pass(NamedTuple):
    """What a call allocates and launches."""

    out_shape: torch.Size
    out_strides: tuple[int, ...]
    partial_floats: int
    counts_jobs: bool
    launches: list[Launch]

    def repeat(self, given: tuple[Any, ...]) -> Tensor:
        """`given` is the fields of `Arguments`, then the LSE, the normalisers and the seed."""
        query = given[0]
        out = query.new_empty_strided(self.out_shape, self.out_strides)
        partials = query.new_empty(self.partial_floats, dtype=torch.float32) if self.partial_floats else None
        values = (*given, out, partials, new_job_counter(query) if self.counts_jobs else None)
        for launch in self.launches:
            launch(values)
        return out


def _sources(names: str) -> list[int]:
    values = [*Arguments._fields, "lse", "normalisers", "seed", "out", "partials", "next_job"]
    return [values.index(name) for name in names.split()]


# What each address in the structs points into.
_INPUTS = _sources("query key value")
_OUTPUTS = _sources("out sinks lse normalisers partials partials")
_CALL = [
    *_sources(
        "key_start key_end query_start query_end row_start row_end query_counts query_indices query_order layout"
    ),
    *_sources("bias mask bias mask seed next_job"),
    *_OUTPUTS,
]

known_passes: Memo[Pass] = Memo(1024)


def situation_of(given: tuple[Any, ...]) -> tuple[Any, ...]:
    """All that a `Pass` depends on."""
    query, key, value = given[:3]
    return query.get_device(), (query.data_ptr() | key.data_ptr() | value.data_ptr()) % 16, layouts(given)


def run_forward(call: Arguments, lse: Tensor | None, normalisers: Tensor | None, seed: Tensor | None) -> Tensor:
    """Returns the output, and fills the other results that are given."""
    given = (*call, lse, normalisers, seed)
    if (known := known_passes.get(situation := situation_of(given))) is not None:
        return known.repeat(given)

    plan, result = plan_forward(call), empty_rows(call.query, call.value.shape[3])
    written = writable(result)
    if plan.visibility.packed_heads > 1 and not written.is_contiguous():
        written = written.new_empty(written.shape)
    done = _run_plan(plan, written, lse, normalisers, seed)
    deliver(result, written)
    pairs: Any = zip((*call, result), (*plan.call, written), strict=True)
    if all(old is new or old.data_ptr() == new.data_ptr() for old, new in pairs):  # so nothing was copied
        known_passes.keep(situation, done)
    return result


def _run_plan(plan: Plan, written: Tensor, lse: Tensor | None, normalisers: Tensor | None, seed: Tensor | None) -> Pass:
    call, visibility, variant, kernel, splits = plan
    (batch, heads, rows, head_dim), value_dim = call.query.shape, call.value.shape[3]
    tiling, hopper, device = kernel.layout.tiling, variant.target.hopper, written.get_device()

    out = written.view(batch, heads, rows, value_dim) if visibility.packed_heads > 1 else written
    parts = batch * heads * rows * splits
    partial_floats = parts * (value_dim + 2) if splits > 1 else 0
    partials = out.new_empty(partial_floats, dtype=torch.float32) if partial_floats else None
    outputs = params.OUTPUTS.pack(
        *(view(out), address(call.sinks), address(lse), address(normalisers)),
        *(address(partials), address(partials) + 4 * parts * value_dim if partial_floats else 0, value_dim),
    )
    schedule = Schedule(visibility, tiling.tile_q, range(batch * heads), persistent=hopper, splits=splits)
    described = params.FORWARD_CALL.pack(
        visibility.pack(), call.scoring(), call.dropout(seed), schedule.packed, outputs
    )

    fields: list[Any]
    values = (*call, lse, normalisers, seed, out, partials, schedule.next_job)
    if hopper:
        head_slab, value_slab = kernel.layout.macros["HEAD_SLAB"], kernel.layout.macros["VALUE_SLAB"]
        maps = [
            driver.mapper(call.query, tiling.tile_q, head_slab),
            driver.mapper(call.key, tiling.tile_k, head_slab),
            driver.mapper(call.value, tiling.tile_k, value_slab),
        ]
        record, fields, sources = params.HOPPER_FORWARD, [b"", b"", b"", described], _CALL
    else:
        maps, record, sources = [], params.PORTABLE_FORWARD, _INPUTS + _CALL
        fields = [view(call.query), view(call.key), view(call.value), described, head_dim]
    launches = [Launch(driver.launcher(kernel.program, device, schedule.blocks), record, fields, values, sources, maps)]
    if splits > 1:
        merge = step_program("merge_splits", variant.target, variant.dtype)
        sizes = splits, heads, rows, visibility.period, visibility.packed_heads, parts // splits
        fields, blocks = [outputs, call.pending_scale, *sizes], -(-parts // splits * value_dim // (2 * merge.threads))
        launches.append(Launch(driver.launcher(merge, device, blocks), params.MERGE_SPLITS, fields, values, _OUTPUTS))
    for launch in launches:
        launch(values)
    return Pass(written.shape, written.stride(), partial_floats, schedule.next_job is not None, launches)

"""The backward pass at one set of sizes."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...._torch_private import current_gpu
from ...._torch_private import empty_on_current_gpu as empty
from ...block_lists import ceil_div
from ...intervals import queries_of_keys
from ...operands import TENSORS, TERM, InputGradients, Operands, Results, Upstream
from ..common import round_up
from ..jit.launch import Launches
from ..jit.structs import Address
from ..jit.toolchain import properties_of
from . import bias_gradient, geometry, structs
from .family import Family
from .programs import Kernel, backward_kernel, backward_launches, step_program
from .tensors import NO_VIEW, STATS_FLOATS, Buffer, Gradient, pointer, residual_view, view
from .term_gradients import NO_TERM_GRADIENTS, TermGradients
from .tile_lists import TileLists
from .tiling import statistics_per_row
from .variants import BiasGradient, Gradients

_TALLEST_QUERY_TILE = 128
_FEWEST_WAVES = 6  # of work tiles, so that the last one's idle multiprocessors count for little
_DELTA = 1  # its place in `RowStatistics`


_NAMES = (
    *("grad_query", "grad_key", "grad_value", "grad_bias", "workspace", "column_start", "column_end"),
    *("tile_lists", "by_diagonal", "by_query", "grad_table_query"),
    *("out", "lse", "saved", "seed", "grad_out", "grad_lse", *Operands._fields[:TENSORS]),
)
_NO_TERM_SUMS: tuple[Any, Any, Any] = None, None, None
_ROW_START = Operands._fields.index("row_start")


class Backward:
    """What the pass allocates and launches. It keeps no tensor, so it serves every call with the same layouts."""

    def __init__(
        self,
        family: Family,
        architecture: int,
        given: Operands,
        used: Operands,
        out: Tensor,
        upstream: Upstream,
    ) -> None:
        grad_out, grad_lse, wants_bias, wants_sinks, wants_term = upstream
        deterministic, self.device = torch.are_deterministic_algorithms_enabled(), used.query.get_device()
        self.has_row_bounds = used.row_start is not None or used.row_end is not None
        (batch, heads, q_len, _), dtype = used.query.shape, used.query.dtype
        variant = geometry.variant_of(used, architecture)._replace(learns_term=wants_term)
        dim = variant.for_backward().head_dim
        self.sinks_dtype = given.sinks.dtype if wants_sinks and given.sinks is not None else None

        by_key = geometry.Grid(used, variant, transposed=True)
        kind, head_ranges = BiasGradient.NONE, [range(batch * heads)]
        self.bias, self.bias_buffer = None, None
        if wants_bias and given.bias is not None:
            self.bias, kind = (given.bias.shape, given.bias.dtype), bias_gradient.choose(given.bias.shape, used.query)
            self.bias_buffer = bias_gradient.buffer(kind, given.bias.shape, used.query)
            if deterministic and kind is BiasGradient.ADDED:
                head_ranges = bias_gradient.ordered_launches(given.bias.shape, batch, heads)
        self.zeroes_bias = kind is not BiasGradient.STORED or by_key.hides_tiles
        first, *others = backward_launches(variant, deterministic)
        bundle = _bundle(by_key, backward_kernel(family, variant, first, kind)) if len(head_ranges) == 1 else 1
        if bundle > 1:
            variant, head_ranges = variant._replace(bundled=True), [range(0, batch * heads, bundle)]
        self.query = Gradient(given.query, used.query, heads)
        self.key, self.value = (Gradient(*pair, heads // bundle) for pair in zip(given[1:3], used[1:3], strict=True))
        kernels = [backward_kernel(family, variant, gradients, kind) for gradients in (first, *others)]
        self.term = TermGradients(given, used, by_key, kernels[0], dim, deterministic) if wants_term else None
        rank_ranges = [None] if self.term is None else self.term.launches
        steps = [(kernels[0], by_key, list(itertools.product(head_ranges, rank_ranges)))]
        steps += [(kernel, geometry.Grid(used, variant), [(range(batch * heads), None)]) for kernel in kernels[1:]]
        launch_count = sum(len(shares) for _, _, shares in steps)
        # What the last kernel adds up in float32, and the factor that it lacks.
        summed = [(self.query.written.view("grad_query"), used.scoring.scale)] if first is Gradients.ALL else []
        if self.term is not None and self.term.query is not None:
            summed.append((self.term.query.written.view("grad_table_query"), used.term_scale))

        # One allocation holds the rows' statistics, those sums, and a counter for each launch.
        statistics_blocks, query_blocks = round_up(q_len, _TALLEST_QUERY_TILE) // 16, ceil_div(q_len, 16)
        query_columns = dim * len(summed)
        self.statistics_shape = batch, heads, statistics_blocks, statistics_per_row(variant), 16
        statistics_floats = math.prod(self.statistics_shape)
        sums_floats = batch * heads * query_blocks * 16 * query_columns
        counters = 4 * (statistics_floats + sums_floats)
        self.workspace = Buffer.flat(statistics_floats + sums_floats + launch_count)
        workspace = structs.Workspace(
            statistics=Address("workspace"),
            query_sums=Address("workspace", 4 * statistics_floats) if sums_floats else None,
            statistics_blocks=statistics_blocks,
            query_blocks=query_blocks,
            query_columns=query_columns,
        )

        self.launches = Launches(self.device, _NAMES)
        preparing = structs.PrepareBackward(
            workspace=workspace,
            out=view("out", out),
            residual=residual_view(out.shape, dtype),
            grad_out=view("grad_out", grad_out),
            stats=Address("saved"),
            grad_lse=pointer("grad_lse", grad_lse),
            counters=Address("workspace", counters),
            counter_count=launch_count,
            scale=geometry.pending_scale(used, variant),
            heads=heads,
            q_len=q_len,
            value_dim=out.shape[3],
        )
        prepare = step_program(structs.PrepareBackward, family, architecture, dtype, variant.has_bias)
        self.launches.add(prepare, batch * heads * statistics_blocks, preparing)

        self.tile_lists, counter_places = TileLists(self.launches, architecture), itertools.count(counters, 4)
        for kernel, grid, shares in steps:
            visibility = self.tile_lists.visibility(grid, kernel)
            for some_heads, ranks in shares:
                counter, together = Address("workspace", next(counter_places)), bundle if grid is by_key else 1
                blocks, scheduler = grid.schedule(kernel, some_heads, counter, ranks=ranks, bundle=together)
                call = self._call(grid, visibility, scheduler, workspace)
                self.launches.add(
                    kernel.program, blocks, kernel.family.backward_arguments(kernel.layout, used, grad_out, call)
                )

        for index, (gradient, scale) in enumerate(summed):
            finishing = structs.FinishBackward(
                workspace=workspace,
                grad_query=gradient,
                scale=scale,
                heads=heads,
                q_len=q_len,
                head_dim=used.query.shape[3],
                warps=batch * heads * query_blocks * dim // 32,
                first_column=index * dim,
                columns=dim,
            )
            finish = step_program(structs.FinishBackward, kernels[-1].family, architecture, dtype)
            self.launches.add(finish, ceil_div(finishing.warps, finish.threads // 32), finishing)

    def _call(
        self,
        grid: geometry.Grid,
        visibility: structs.Visibility,
        scheduler: structs.TileScheduler,
        workspace: structs.Workspace,
    ) -> structs.BackwardCall:
        used, owns_keys = grid.operands, grid.is_transposed
        return structs.BackwardCall(
            visibility=visibility,
            scoring=geometry.scoring(used),
            dropout=geometry.dropout(used.dropout_p),
            scheduler=scheduler,
            workspace=workspace,
            grad_owned=self.key.written.view("grad_key") if owns_keys else self.query.written.view("grad_query"),
            grad_value=self.value.written.view("grad_value") if owns_keys else NO_VIEW,
            grad_bias=self.bias_buffer.view("grad_bias") if owns_keys and self.bias_buffer else NO_VIEW,
            grad_term=NO_TERM_GRADIENTS if self.term is None else self.term.struct,
            head_dim=used.query.shape[3],
            value_dim=used.value.shape[3],
            scale=used.scoring.scale,
        )

    def run(self, tensors: Sequence[Any], results: Results, upstream: Upstream) -> InputGradients:
        if current_gpu() != self.device:
            with torch.cuda.device(self.device):
                return self.run(tensors, results, upstream)
        grad_query, grad_key, grad_value = (
            empty(*self.query.written),
            empty(*self.key.written),
            empty(*self.value.written),
        )
        workspace, grad_bias, grad_sinks, start, end = empty(*self.workspace), None, None, None, None
        if self.bias_buffer is not None:
            grad_bias = empty(*self.bias_buffer).zero_() if self.zeroes_bias else empty(*self.bias_buffer)
        if self.has_row_bounds:
            start, end = queries_of_keys(tensors[_ROW_START], tensors[_ROW_START + 1], tensors[1].shape[2])
        lists = None if self.tile_lists.buffer is None else empty(*self.tile_lists.buffer)
        of_term = _NO_TERM_SUMS if self.term is None else self.term.allocated(workspace)
        own = grad_query, grad_key, grad_value, grad_bias, workspace, start, end, lists
        self.launches.run((*own, *of_term, *results, upstream.grad_out, upstream.grad_lse, *tensors))

        if self.sinks_dtype is not None or (self.bias is not None and grad_bias is None):
            statistics = workspace[: math.prod(self.statistics_shape)].view(self.statistics_shape)
            grad_sink, grad_shift = _row_gradients(results, upstream.grad_lse, statistics)
            grad_sinks = None if self.sinks_dtype is None else grad_sink.sum((0, 2)).to(self.sinks_dtype)
            grad_bias = grad_shift[..., None] if grad_bias is None else grad_bias
        grad_bias = None if self.bias is None or grad_bias is None else bias_gradient.finish(grad_bias, *self.bias)
        grad_query, grad_key = self.query.finished(grad_query), self.key.finished(grad_key)
        grad_term = (None, None) if self.term is None else self.term.finished(tensors[TERM + 2], *of_term)
        return grad_query, grad_key, self.value.finished(grad_value), grad_bias, grad_sinks, *grad_term


def _bundle(grid: geometry.Grid, kernel: Kernel) -> int:
    """How many query heads of one key head a block takes in turn: all, unless that leaves too few work tiles.

    What is left for torch to sum is then small, whatever the call's size.
    """
    query, key = grid.operands[:2]
    group, tiling = query.shape[1] // key.shape[1], kernel.layout.tiling
    if group == 1:
        return 1
    work_tiles = query.shape[0] * query.shape[1] * grid.row_tiles(tiling.tile_k)
    slots = properties_of(query.get_device()).multi_processor_count * tiling.resident_blocks
    most = max(1, min(group, work_tiles // (_FEWEST_WAVES * slots)))
    return next(size for size in range(most, 0, -1) if group % size == 0)


def _row_gradients(results: Results, grad_lse: Tensor | None, statistics: Tensor) -> tuple[Tensor, Tensor]:
    """Per row, the gradient of its sink, and that of a shift of all its scores. The two add up to `grad_lse`."""
    assert results.saved is not None
    batch, heads, q_len, _ = results.out.shape
    row_max, _, _, sink_weight = (
        results.saved[: batch * heads * q_len * STATS_FLOATS].view(batch, heads, q_len, -1).unbind(3)
    )
    grad_lse = torch.zeros_like(row_max) if grad_lse is None else grad_lse
    sees_a_key = row_max != -torch.inf
    delta = statistics[:, :, :, _DELTA].flatten(2)[..., :q_len]
    grad_sink = torch.where(sink_weight == 0, 0, sink_weight * torch.where(sees_a_key, -delta, grad_lse))
    return grad_sink, torch.where(sees_a_key, grad_lse - grad_sink, 0)

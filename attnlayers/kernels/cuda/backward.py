"""Launches the backward pass."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..intervals import queries_of_keys
from ..memo import Memo
from . import bias_gradient, driver, params
from .arguments import Arguments, Schedule, Visibility
from .operands import address, empty_rows, residual_view, view, with_aligned_rows, writable
from .programs import Kernel, backward_kernel, backward_launches, step_program
from .relaunch import Pass, Recorder, is_in_place, situation
from .variants import BiasGradient, Gradients, round_up

_TALLEST_QUERY_TILE = 128
_WORKSPACE = "statistics query_sums"


class Extras(NamedTuple):
    """What the pass reads besides the call: the forward pass's results, their gradients, and `queries_of_keys`."""

    out: Tensor
    lse: Tensor
    normalisers: Tensor
    seed: Tensor
    grad_out: Tensor
    grad_lse: Tensor | None
    column_start: Tensor | None
    column_end: Tensor | None

    def readable(self) -> "Extras":
        grad_lse = None if self.grad_lse is None else self.grad_lse.contiguous()
        out, grad_out = with_aligned_rows(self.out), with_aligned_rows(self.grad_out)
        return self._replace(out=out, grad_out=grad_out, grad_lse=grad_lse)


class _Backward:
    """The launches for one call whose tensors are readable. They write dQ, dK and dV to `written`."""

    def __init__(self, call: Arguments, extras: Extras, written: list[Tensor], deterministic: bool) -> None:
        self.call, self.extras, self.deterministic, self.variant = call, extras, deterministic, call.variant()
        self.launches = backward_launches(call.query.dtype, deterministic)
        batch, heads, q_len, _ = call.query.shape
        statistics_blocks, query_blocks = round_up(q_len, _TALLEST_QUERY_TILE) // 16, -(-q_len // 16)
        columns, adds_query = self.variant.for_backward().head_dim, Gradients.ALL in self.launches
        self.buffers = dict(zip(("grad_query", "grad_key", "grad_value"), written, strict=True))
        self.buffers["statistics"] = statistics = extras.lse.new_empty(batch, heads, statistics_blocks, 4, 16)
        if adds_query:
            self.buffers["query_sums"] = extras.lse.new_empty(batch * heads * query_blocks * 16 * columns)
        self.workspace = params.WORKSPACE.pack(
            address(statistics), address(self.buffers.get("query_sums")), statistics_blocks, query_blocks, columns
        )
        self.recorder = Recorder((*call._fields, *extras._fields), (*call, *extras))
        for name, buffer in self.buffers.items():
            self.recorder.own(name, buffer)

    def run(self, bias: Tensor | None) -> Tensor | None:
        """Returns where the kernel wrote the gradient of `bias`, if it did."""
        call, extras, (batch, heads, q_len, _) = self.call, self.extras, self.call.query.shape
        fields: list[Any] = [
            self.workspace,
            view(extras.out),
            residual_view(extras.normalisers, extras.out),
            view(extras.grad_out),
            address(extras.normalisers),
        ]
        fields += [address(extras.grad_lse), call.pending_scale, heads, q_len, extras.out.shape[3]]
        blocks = self.buffers["statistics"].shape[:3].numel()
        self._step(
            "prepare_backward", blocks, params.PREPARE_BACKWARD, fields, "out normalisers grad_out normalisers grad_lse"
        )

        by_key = Visibility(call, queries_of_keys=(extras.column_start, extras.column_end))
        kind, head_ranges = BiasGradient.NONE, [range(batch * heads)]
        if bias is not None:
            kind = bias_gradient.choose(bias.shape, call.query)
            if (buffer := bias_gradient.buffer(kind, bias.shape, call.query, by_key.hides_tiles())) is not None:
                self.buffers["grad_bias"] = buffer
                self.recorder.own("grad_bias", buffer, zeroed=True)
            if self.deterministic and kind is BiasGradient.ADDED:
                head_ranges = bias_gradient.ordered_launches(bias.shape, batch, heads)
        kernel = backward_kernel(self.variant, self.launches[0], kind)
        for some_heads in head_ranges:
            self._launch(kernel, by_key, some_heads, "grad_key grad_value grad_bias")

        if Gradients.QUERIES in self.launches:
            kernel = backward_kernel(self.variant, Gradients.QUERIES, kind)
            self._launch(kernel, Visibility(call), range(batch * heads), "grad_query none none")
        else:
            grad_query, warps = self.buffers["grad_query"], self.buffers["query_sums"].numel() // (16 * 32)
            fields = [self.workspace, view(grad_query), call.scale, *grad_query.shape[1:], warps]
            self._step("finish_backward", -(-warps // 4), params.FINISH_BACKWARD, fields, "grad_query")
        return self.buffers.get("grad_bias")

    def _step(self, name: str, blocks: int, record: params.Record, fields: list[Any], sources: str) -> None:
        program = step_program(name, self.variant.target, self.variant.dtype)
        self.recorder.launch(program, blocks, record, fields, f"{_WORKSPACE} {sources}")

    def _launch(self, kernel: Kernel, visibility: Visibility, heads: range, gradients: str) -> None:
        """`gradients` names the owned rows', the value's and the bias's."""
        call, grad_out, (tiling, _, macros) = self.call, self.extras.grad_out, kernel.layout
        hopper = self.variant.target.hopper and visibility.transposed
        schedule = Schedule(
            visibility, tiling.tile_k if visibility.transposed else tiling.tile_q, heads, persistent=hopper
        )
        self.recorder.own("next_job", schedule.next_job, zeroed=True)
        described = params.BACKWARD_CALL.pack(
            *(visibility.pack(), call.scoring(), call.dropout(self.extras.seed), schedule.packed, self.workspace),
            *(view(self.buffers.get(name)) for name in gradients.split()),
            *(call.query.shape[3], call.value.shape[3], call.scale),
        )
        sources = f"{visibility.sources()} {_WORKSPACE} {gradients}"
        if hopper:
            owned, streamed = (tiling.tile_k, macros["OWNED_SLAB"]), (tiling.tile_q, macros["STREAMED_SLAB"])
            self.recorder.launch(
                *(kernel.program, schedule.blocks, params.HOPPER_BACKWARD, [described], sources),
                query=driver.mapper(call.query, *streamed),
                key=driver.mapper(call.key, *owned),
                value=driver.mapper(call.value, *owned),
                grad_out=driver.mapper(grad_out, *streamed),
            )
        else:
            fields = [*map(view, (call.query, call.key, call.value, grad_out)), described]
            sources = f"query key value grad_out {sources}"
            self.recorder.launch(kernel.program, schedule.blocks, params.PORTABLE_BACKWARD, fields, sources)

    def row_gradients(self) -> tuple[Tensor, Tensor]:
        """Per row, the gradient of its sink, and that of a shift of all its scores. The two add up to `grad_lse`."""
        lse, grad_lse, sinks, statistics = (
            self.extras.lse,
            self.extras.grad_lse,
            self.call.sinks,
            self.buffers["statistics"],
        )
        grad_lse = torch.zeros_like(lse) if grad_lse is None else grad_lse
        sees_a_key = self.extras.normalisers[: 4 * lse.numel() : 4].view(lse.shape) != -torch.inf
        grad_sink = torch.zeros_like(lse)
        if sinks is not None:
            delta = torch.where(sees_a_key, statistics[:, :, :, 1].flatten(2)[..., : lse.shape[2]], -grad_lse)
            grad_sink = torch.where(lse == -torch.inf, 0, -delta * (sinks[:, None] - lse).exp())
        return grad_sink, torch.where(sees_a_key, grad_lse - grad_sink, 0)


def _to_write(like: Tensor, heads: int) -> Tensor:
    """Where a kernel writes an input's gradient. It takes one query head at a time, so groups are summed after it."""
    batch, own_heads, length, dim = like.shape
    if heads == own_heads:
        return writable(empty_rows(like, dim))
    return like.new_empty(batch, heads, length, round_up(dim, 16 // like.element_size()))


def _gradient(like: Tensor, written: Tensor) -> Tensor:
    if written.shape == like.shape:
        return written
    result, groups = empty_rows(like, like.shape[3]), written[..., : like.shape[3]].unflatten(1, (like.shape[1], -1))
    return torch.sum(groups, 2, out=result)


known_passes: Memo[Pass] = Memo(1024)


def run_backward(
    call: Arguments, saved: tuple[Any, ...], wants_bias: bool, wants_sinks: bool
) -> tuple[Tensor | None, ...]:
    """The gradients of query, key, value, bias and sinks. `saved` is `Extras` up to `grad_lse`."""
    extras = Extras._make((*saved, *queries_of_keys(call.row_start, call.row_end, call.key.shape[2])))
    given, inputs, deterministic = (*call, *extras), call[:3], torch.are_deterministic_algorithms_enabled()
    key = deterministic, wants_bias, wants_sinks, situation(given, (*inputs, extras.out, extras.grad_out))
    if (known := known_passes.get(key)) is not None:
        return *map(_gradient, inputs, known.repeat(given)), None, None

    written, bias = [_to_write(tensor, call.query.shape[1]) for tensor in inputs], call.bias if wants_bias else None
    backward = _Backward(call.readable(), extras.readable(), written, deterministic)
    bias_buffer, grad_sinks = backward.run(bias), None
    if not (wants_bias or wants_sinks) and is_in_place(given, (*backward.call, *backward.extras)):
        known_passes.keep(key, backward.recorder.done)

    if wants_sinks or (bias is not None and bias_buffer is None):
        grad_sink, grad_shift = backward.row_gradients()
        bias_buffer = grad_shift[..., None] if bias_buffer is None else bias_buffer
        if wants_sinks and call.sinks is not None:
            grad_sinks = grad_sink.sum((0, 2)).to(call.sinks.dtype)
    grad_bias = None if bias is None or bias_buffer is None else bias_gradient.finish(bias_buffer, bias)
    return *map(_gradient, inputs, written), grad_bias, grad_sinks

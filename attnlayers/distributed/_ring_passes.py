"""The ring's two passes. Keys and values go round in both, so a rank never holds more than two shares of them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._replay import drawing_from
from ..functional import _without_autocast, attention
from ..masks._cropped import Lowered, cropped, cropped_plane
from ..masks._lowered import LoweredMask
from ._ring import Ring


class Plan(NamedTuple):
    ring: Ring
    masks: list[LoweredMask]  # each of this rank's two chunks of queries, over all keys
    diagonals: tuple[int, int]  # bounds on the visible j - i
    options: dict[str, Any]  # for `attention`
    seed: Tensor | None

    def blocks(self, step: int, q_len: int, k_len: int) -> Iterator["_Block"]:
        """The chunks that may see each other, among this rank's queries and the keys from `step` ranks back."""
        ring, (lowest, highest) = self.ring, self.diagonals
        key_chunks = ring.chunks(k_len, (ring.rank - step) % ring.size)
        for rows, whole_rows, mask in zip(_halves(q_len), ring.chunks(q_len, ring.rank), self.masks, strict=True):
            for keys, whole_keys in zip(_halves(k_len), key_chunks, strict=True):
                first, last = whole_keys.start - (whole_rows.stop - 1), whole_keys.stop - 1 - whole_rows.start
                if max(first, lowest) <= min(last, highest):
                    yield _Block(rows, keys, whole_rows, whole_keys, cropped(mask, slice(0, q_len // 2), whole_keys))

    def attend(self, block: "_Block", parts: Sequence[Any]) -> tuple[Tensor, Tensor]:
        query, key, value, bias = parts
        return attention(query, key, value, mask=block.mask, bias=bias, return_lse=True, **self.options)


class _Block(NamedTuple):
    rows: slice  # within a share
    keys: slice
    whole_rows: slice  # within the sequence
    whole_keys: slice
    mask: Lowered

    def parts(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> list[Any]:
        """Views of the operands, or of their gradients."""
        bias = None if bias is None else cropped_plane(bias, self.whole_rows, self.whole_keys)
        return [query[:, :, self.rows], key[:, :, self.keys], value[:, :, self.keys], bias]


def _halves(length: int) -> tuple[slice, slice]:
    return slice(0, length // 2), slice(length // 2, length)


class _Denominator(NamedTuple):
    """Each row's softmax denominator, as exp(row_max) · total. An LSE would lose the total beside a huge maximum."""

    row_max: Tensor  # finite
    total: Tensor  # 0 in a row that sees nothing, else at least 1

    def of(self, rows: slice) -> "_Denominator":
        return _Denominator(self.row_max[:, :, rows], self.total[:, :, rows])

    def weight(self, part_lse: Tensor) -> Tensor:
        return (part_lse - self.row_max).exp() / self.total.clamp(min=1)

    def add(self, part_lse: Tensor) -> Tensor:
        """Counts a part in, in place, and returns its weight among the parts so far."""
        row_max = torch.maximum(self.row_max, part_lse)
        term = (part_lse - row_max).exp()
        self.total.mul_((self.row_max - row_max).exp()).add_(term)
        self.row_max.copy_(row_max)
        return term / self.total.clamp(min=1)


def _sum_for(tensor: Tensor) -> Tensor:
    return tensor.new_zeros(tensor.shape, dtype=torch.promote_types(tensor.dtype, torch.float32))


class RingPasses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, sinks: Tensor | None, plan: Plan
    ) -> tuple[Tensor, Tensor]:
        batch, heads, q_len, _ = query.shape
        wide = torch.promote_types(query.dtype, torch.float32)
        # Tokens come first in memory, so that merging the heads copies nothing.
        out = query.new_zeros(batch, q_len, heads, value.shape[3], dtype=wide).transpose(1, 2)
        row_max = query.new_full((batch, heads, q_len), torch.finfo(wide).min, dtype=wide)
        denominator = _Denominator(row_max, torch.zeros_like(row_max))
        if sinks is not None:
            denominator.add(sinks.to(wide)[:, None])  # a part whose output is 0
        visiting = [key, value]
        with drawing_from(plan.seed, query.device):
            for step in range(plan.ring.size):
                arrival = plan.ring.pass_on(visiting if step + 1 < plan.ring.size else [])
                for block in plan.blocks(step, q_len, key.shape[2]):
                    part, part_lse = plan.attend(block, block.parts(query, visiting[0], visiting[1], bias))
                    # In place, unlike `merge_attention`, which would pass over the output several times.
                    out[:, :, block.rows].lerp_(part.to(wide), denominator.of(block.rows).add(part_lse)[..., None])
                visiting = arrival()
        # Not rounded, so that the parts' differences from it sum to 0 in backward.
        ctx.save_for_backward(query, key, value, bias, sinks, out, *denominator)
        ctx.plan = plan
        return out.to(query.dtype), denominator.row_max + denominator.total.log()

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("ring_attention has no second derivative, so its backward takes no create_graph=True")
        query, key, value, bias, sinks, out, row_max, total = ctx.saved_tensors
        plan, denominator = ctx.plan, _Denominator(row_max, total)
        d_out = d_out.to(out.dtype)
        baseline = d_lse - (d_out * out).sum(3)
        d_query, d_bias = _sum_for(query), _sum_for(bias) if ctx.needs_input_grad[3] else None
        visiting, d_finished = [key, value], list[Tensor]()
        with _without_autocast(query), drawing_from(plan.seed, query.device):
            for step in range(plan.ring.size):
                # Gradients follow their keys one step behind, so that both travel while this rank computes.
                arrival = plan.ring.pass_on([*d_finished, *(visiting if step + 1 < plan.ring.size else [])])
                d_finished = [_sum_for(key), _sum_for(value)]
                for block in plan.blocks(step, query.shape[2], key.shape[2]):
                    parts = block.parts(query, visiting[0], visiting[1], bias)
                    sums = block.parts(d_query, d_finished[0], d_finished[1], d_bias)
                    _add_gradients(plan, block, parts, sums, d_out, baseline, denominator)
                visiting = arrival()
                if step > 0:
                    for gradient in d_finished:
                        gradient += visiting.pop(0)
        d_key, d_value = plan.ring.pass_on(d_finished)()
        d_sinks = (
            None if sinks is None else (denominator.weight(sinks.to(row_max.dtype)[:, None]) * baseline).sum((0, 2))
        )
        return d_query, d_key, d_value, d_bias, d_sinks, None  # autograd casts them to their inputs' dtypes


def _add_gradients(
    plan: Plan,
    block: _Block,
    parts: list[Any],
    sums: list[Any],
    d_out: Tensor,
    baseline: Tensor,
    denominator: _Denominator,
) -> None:
    """Runs the block again and differentiates it, which any backend can do. Keeping its graph would keep its keys."""
    leaves = [
        part if total is None else part.detach().requires_grad_() for part, total in zip(parts, sums, strict=True)
    ]
    with torch.enable_grad():
        part, part_lse = plan.attend(block, leaves)
    weight, d_out = denominator.of(block.rows).weight(part_lse), d_out[:, :, block.rows]
    d_part = (weight[..., None] * d_out).to(part.dtype)
    d_part_lse = weight * ((d_out * part).sum(3) + baseline[:, :, block.rows])
    sums = [total for total in sums if total is not None]
    gradients = torch.autograd.grad((part, part_lse), leaves[: len(sums)], (d_part, d_part_lse))
    for total, gradient in zip(sums, gradients, strict=True):
        total += gradient

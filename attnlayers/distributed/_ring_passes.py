"""The ring's two passes. Keys and values go round in both, so a rank never holds more than two shares of them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._autocast import without_autocast
from .._recompute import add_gradients, as_leaves, sum_for
from .._replay import drawing_from
from ..biases._base import as_bias
from ..biases._lowered import LoweredBias
from ..functional import attention
from ..masks._cropped import Lowered, cropped
from ..masks._lowered import LoweredMask
from ._ring import Ring


class Plan(NamedTuple):
    ring: Ring
    masks: list[LoweredMask]  # each of this rank's two chunks of queries, over all keys
    bias: LoweredBias  # without its tensors, which autograd keeps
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

    def attend(self, block: "_Block", heads: Sequence[Any], bias: LoweredBias) -> tuple[Tensor, Tensor]:
        query, key, value = heads
        return attention(query, key, value, mask=block.mask, bias=as_bias(bias), return_lse=True, **self.options)


class _Block(NamedTuple):
    rows: slice  # within a share
    keys: slice
    whole_rows: slice  # within the sequence
    whole_keys: slice
    mask: Lowered

    def heads(self, query: Tensor, key: Tensor, value: Tensor) -> list[Any]:
        """Views of these, or of their gradients."""
        return [query[:, :, self.rows], key[:, :, self.keys], value[:, :, self.keys]]

    def of(self, bias: LoweredBias) -> LoweredBias:
        return bias.cropped(self.whole_rows, self.whole_keys)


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


class RingPasses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, plan: Plan, *bias_tensors: Any
    ) -> tuple[Tensor, Tensor]:
        batch, heads, q_len, _ = query.shape
        wide = torch.promote_types(query.dtype, torch.float32)
        # Tokens come first in memory, so that merging the heads copies nothing.
        out = query.new_zeros(batch, q_len, heads, value.shape[3], dtype=wide).transpose(1, 2)
        row_max = query.new_full((batch, heads, q_len), torch.finfo(wide).min, dtype=wide)
        denominator = _Denominator(row_max, torch.zeros_like(row_max))
        if sinks is not None:
            denominator.add(sinks.to(wide)[:, None])  # a part whose output is 0
        visiting, bias = [key, value], plan.bias.with_tensors(bias_tensors)
        with drawing_from(plan.seed, query.device):
            for step in range(plan.ring.size):
                arrival = plan.ring.pass_on(visiting if step + 1 < plan.ring.size else [])
                for block in plan.blocks(step, q_len, key.shape[2]):
                    part, part_lse = plan.attend(block, block.heads(query, *visiting), block.of(bias))
                    # In place, unlike `merge_attention`, which would pass over the output several times.
                    out[:, :, block.rows].lerp_(part.to(wide), denominator.of(block.rows).add(part_lse)[..., None])
                visiting = arrival()
        # Not rounded, so that the parts' differences from it sum to 0 in backward.
        ctx.save_for_backward(query, key, value, sinks, out, *denominator, *bias_tensors)
        ctx.plan = plan
        return out.to(query.dtype), denominator.row_max + denominator.total.log()

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("ring_attention has no second derivative, so its backward takes no create_graph=True")
        query, key, value, sinks, out, row_max, total, *bias_tensors = ctx.saved_tensors
        plan, denominator, bias = ctx.plan, _Denominator(row_max, total), ctx.plan.bias.with_tensors(bias_tensors)
        d_out = d_out.to(out.dtype)
        baseline = d_lse - (d_out * out).sum(3)
        d_query = sum_for(query)
        d_bias = [
            sum_for(t) if wants else None for t, wants in zip(bias_tensors, ctx.needs_input_grad[5:], strict=True)
        ]
        visiting, d_finished = [key, value], list[Tensor]()
        with without_autocast(query.device), drawing_from(plan.seed, query.device):
            for step in range(plan.ring.size):
                # Gradients follow their keys one step behind, so that both travel while this rank computes.
                arrival = plan.ring.pass_on([*d_finished, *(visiting if step + 1 < plan.ring.size else [])])
                d_finished = [sum_for(key), sum_for(value)]
                for block in plan.blocks(step, query.shape[2], key.shape[2]):
                    heads, sums = block.heads(query, *visiting), block.heads(d_query, *d_finished)
                    sums += bias.cropped_sums(d_bias, block.whole_rows, block.whole_keys)
                    _add_gradients(plan, block, heads, block.of(bias), sums, d_out, baseline, denominator)
                visiting = arrival()
                if step > 0:
                    for gradient in d_finished:
                        gradient += visiting.pop(0)
        d_key, d_value = plan.ring.pass_on(d_finished)()
        d_sinks = (
            None if sinks is None else (denominator.weight(sinks.to(row_max.dtype)[:, None]) * baseline).sum((0, 2))
        )
        return d_query, d_key, d_value, d_sinks, None, *d_bias  # autograd casts them to their inputs' dtypes


def _add_gradients(
    plan: Plan,
    block: _Block,
    heads: list[Any],
    bias: LoweredBias,
    sums: list[Any],
    d_out: Tensor,
    baseline: Tensor,
    denominator: _Denominator,
) -> None:
    """Runs the block again and differentiates it, which any backend can do. Keeping its graph would keep its keys."""
    parts = as_leaves(heads + bias.tensors(), sums)
    with torch.enable_grad():
        part, part_lse = plan.attend(block, parts[:3], bias.with_tensors(parts[3:]))
    weight, d_out = denominator.of(block.rows).weight(part_lse), d_out[:, :, block.rows]
    d_part = (weight[..., None] * d_out).to(part.dtype)
    d_part_lse = weight * ((d_out * part).sum(3) + baseline[:, :, block.rows])
    add_gradients((part, part_lse), (d_part, d_part_lse), parts, sums)

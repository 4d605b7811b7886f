"""The Triton kernels as one differentiable torch operator."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..block_lists import Blocks, listed_size
from .launch import Lists, Problem
from .operands import padded_matrix, padded_vector


class _Inputs(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    sinks: Tensor | None
    mask: Tensor | None
    row_start: Tensor
    row_end: Tensor
    counts_by_query: Tensor | None
    indices_by_query: Tensor | None
    counts_by_key: Tensor | None
    indices_by_key: Tensor | None
    block_rows: int
    block_columns: int
    scale: float
    dropout_p: float

    def problem(self, seeds: Tensor) -> tuple[Problem, Tensor]:
        """And the level of each row's bias, which its peak is counted from."""
        scores = (self.query, self.key, self.value, self.bias, self.mask, self.row_start, self.row_end)
        problem = Problem(*scores, seeds, self.scale, self.dropout_p)
        level = problem.find_levels(self.bias is not None, self.sinks, self.by_query())
        return problem, level[..., : self.query.shape[2]].contiguous()

    def by_query(self) -> Lists:
        return Lists(self.counts_by_query, self.indices_by_query, self.block_rows, self.block_columns)

    def by_key(self) -> Lists:
        return Lists(self.counts_by_key, self.indices_by_key, self.block_columns, self.block_rows)


_INPUTS_SCHEMA = (
    "Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor? sinks, Tensor? mask, Tensor row_start, "
    "Tensor row_end, Tensor? counts_by_query, Tensor? indices_by_query, Tensor? counts_by_key, Tensor? indices_by_key, "
    "SymInt block_rows, SymInt block_columns, float scale, float dropout_p"
)


def triton_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    sinks: Tensor | None,
    mask: Tensor | None,
    row_start: Tensor,
    row_end: Tensor,
    blocks: Blocks | None,
    scale: float,
    dropout_p: float,
) -> tuple[Tensor, Tensor]:
    """The output and the LSE. Query i sees keys row_start[b, i] to before row_end[b, i], both within 0..Tk.

    Only the lists of `blocks` are read: unless they are exact, `mask` must hide the rest.
    """
    lists: tuple = (None, None, None, None, 0, 0)
    if blocks is not None:
        lists = (*blocks.by_query[:2], *blocks.by_key[:2], listed_size(blocks.rows), listed_size(blocks.columns))
    sinks = None if sinks is None else sinks.float()
    out, lse, *_ = _forward(query, key, value, bias, sinks, mask, row_start, row_end, *lists, scale, dropout_p)
    return out, lse


def _seeds_shape(inputs: _Inputs) -> tuple[int, ...]:
    """One seed for each query and each key of a head."""
    return (*inputs.query.shape[:2], inputs.query.shape[2] + inputs.key.shape[2])


@torch.library.custom_op(
    "attnlayers::_ascend_forward",
    mutates_args=(),
    schema=f"({_INPUTS_SCHEMA}) -> (Tensor out, Tensor lse, Tensor peak, Tensor total, Tensor seeds)",
    tags=(torch.Tag.nondeterministic_seeded,),
)
def _forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    inputs = _Inputs(*arguments)
    query, sinks = inputs.query, inputs.sinks
    _, heads, q_len, _ = query.shape
    seeds = query.new_zeros(_seeds_shape(inputs), dtype=torch.int32)
    if inputs.dropout_p:
        seeds.random_(-(2**31), 2**31 - 1)
    problem, level = inputs.problem(seeds)
    sinks = query.new_full((heads,), -torch.inf, dtype=torch.float32) if sinks is None else sinks
    sinks = sinks[:, None].repeat(1, problem.tile("forward")[0])  # a scalar would be slow to spread on the chip
    out = query.new_empty(problem.query.shape)
    peak, total = (query.new_empty(out.shape[:3], dtype=torch.float32) for _ in range(2))
    problem.launch("forward", inputs.by_query(), Sinks=sinks, Out=out, Peak=peak, Total=total)
    peak, total = peak[..., :q_len].contiguous(), total[..., :q_len].contiguous()
    return _cropped(out, q_len, inputs.value.shape[3]), peak + total.log() + level, peak, total, seeds


@_forward.register_fake
def _forward_fake(*arguments: Any) -> tuple[Tensor, ...]:
    inputs = _Inputs(*arguments)
    query, rows = inputs.query, inputs.query.shape[:3]
    statistics = [query.new_empty(rows, dtype=torch.float32) for _ in range(3)]
    seeds = query.new_empty(_seeds_shape(inputs), dtype=torch.int32)
    return query.new_empty((*rows, inputs.value.shape[3])), *statistics, seeds


def _upstream(problem: Problem, out_grad: Tensor, peak: Tensor, share: Tensor, shift: Tensor) -> dict[str, Tensor]:
    vectors = {"Peak": padded_vector(peak), "Share": padded_vector(share), "Shift": padded_vector(shift)}
    return {"OutGrad": padded_matrix(out_grad, problem.dim), **vectors}


def _query_pass(
    problem: Problem, lists: Lists, upstream: dict[str, Tensor], wants_score_grad: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The padded gradients of the query and, if wanted, of the scores; and the sum of each row of the latter."""
    query_grad, row_sum = torch.empty_like(problem.query), torch.empty_like(upstream["Peak"])
    score_grad = row_sum.new_zeros((*row_sum.shape, problem.key.shape[2]) if wants_score_grad else (1,))
    outputs = {"QueryGrad": query_grad, "ScoreGrad": score_grad, "RowSum": row_sum}
    problem.launch("query_gradient", lists, **upstream, **outputs, wants_score_grad=int(wants_score_grad))
    return query_grad, score_grad, row_sum


@torch.library.custom_op(
    "attnlayers::_ascend_row_terms",
    mutates_args=(),
    schema=f"(Tensor out_grad, Tensor peak, Tensor share, Tensor seeds, {_INPUTS_SCHEMA}) -> (Tensor, Tensor)",
)
def _row_terms(out_grad: Tensor, peak: Tensor, share: Tensor, seeds: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    """Each row's sum of weight · its gradient, and the level of its bias.

    That sum equals out · out_grad. But with the rounded output, the rows of the scores' gradient would not add up to 0,
    and any offset in the keys would multiply what is left.
    """
    inputs = _Inputs(*arguments)
    problem, level = inputs.problem(seeds)
    upstream = _upstream(problem, out_grad, peak, share, torch.zeros_like(peak))
    row_sum = _query_pass(problem, inputs.by_query(), upstream, False)[2]
    return row_sum[..., : peak.shape[2]].contiguous(), level


@_row_terms.register_fake
def _row_terms_fake(out_grad: Tensor, peak: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return peak.new_empty(peak.shape), peak.new_empty(peak.shape)


@torch.library.custom_op(
    "attnlayers::_ascend_backward",
    mutates_args=(),
    schema="(Tensor out_grad, Tensor peak, Tensor share, Tensor shift, Tensor seeds, bool wants_bias_grad, "
    f"{_INPUTS_SCHEMA}) -> (Tensor query_grad, Tensor key_grad, Tensor value_grad, Tensor bias_grad)",
)
def _backward(
    out_grad: Tensor, peak: Tensor, share: Tensor, shift: Tensor, seeds: Tensor, wants_bias_grad: bool, *arguments: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    inputs = _Inputs(*arguments)
    query, key, value, bias = inputs[:4]
    problem, _ = inputs.problem(seeds)
    upstream = _upstream(problem, out_grad, peak, share, shift)
    query_grad, score_grad, _ = _query_pass(problem, inputs.by_query(), upstream, wants_bias_grad)
    key_grad, value_grad = (peak.new_empty(*query.shape[:2], *problem.key.shape[2:]) for _ in range(2))
    problem.launch("key_gradients", inputs.by_key(), **upstream, KeyGrad=key_grad, ValueGrad=value_grad)

    bias_grad = query.new_empty(0)
    if bias is not None and wants_bias_grad:
        bias_grad = score_grad[:, :, : query.shape[2], : key.shape[2]].sum_to_size(bias.shape).to(bias.dtype)
    query_grad = _cropped(query_grad, *query.shape[2:])
    return query_grad, _by_key_head(key_grad, key), _by_key_head(value_grad, value), bias_grad.contiguous()


@_backward.register_fake
def _backward_fake(
    out_grad: Tensor, peak: Tensor, share: Tensor, shift: Tensor, seeds: Tensor, wants_bias_grad: bool, *arguments: Any
) -> tuple[Tensor, ...]:
    query, key, value, bias = arguments[:4]
    bias_grad = bias.new_empty(bias.shape) if wants_bias_grad else query.new_empty(0)
    return query.new_empty(query.shape), key.new_empty(key.shape), value.new_empty(value.shape), bias_grad


def _cropped(tensor: Tensor, length: int, dim: int) -> Tensor:
    return tensor[:, :, :length, :dim].contiguous()


def _by_key_head(gradient: Tensor, like: Tensor) -> Tensor:
    return _cropped(gradient.unflatten(1, (like.shape[1], -1)).sum(2), *like.shape[2:]).to(like.dtype)


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, ...]) -> None:
    _, _, peak, total, seeds = output
    first_scalar = _Inputs._fields.index("block_rows")
    ctx.mark_non_differentiable(peak, total)
    ctx.save_for_backward(peak, total, seeds, *inputs[:first_scalar])
    ctx.scalars = inputs[first_scalar:]


def _gradients(ctx: Any, out_grad: Tensor, lse_grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    peak, total, seeds, *tensors = ctx.saved_tensors
    inputs = _Inputs(*tensors, *ctx.scalars)
    # What flows into an empty or padded row may be NaN.
    is_empty = total == 0
    is_blind = is_empty | (inputs.row_start >= inputs.row_end)[:, None]
    out_grad = out_grad.masked_fill(is_blind[..., None], 0)
    lse_grad = lse_grad.masked_fill(is_empty, 0)
    share = total.reciprocal().masked_fill(is_empty, 0)
    row_sum, level = _row_terms(out_grad, peak, share, seeds, *inputs)
    shift = row_sum.masked_fill(is_blind, 0) - lse_grad

    bias, sinks = inputs.bias, inputs.sinks
    wants_bias_grad = bias is not None and ctx.needs_input_grad[3]
    is_row_bias = bias is not None and bias.shape[3] == 1
    *gradients, bias_grad = _backward(out_grad, peak, share, shift, seeds, wants_bias_grad and not is_row_bias, *inputs)
    sink_grads = None if sinks is None else -(sinks[:, None] - level - peak).exp() * share * shift
    if bias is not None and wants_bias_grad and is_row_bias:
        # A row's logit gradients, its sink's included, add up to the LSE's. Summing them would leave rounding noise.
        row_grads = lse_grad if sink_grads is None else lse_grad - sink_grads
        bias_grad = row_grads[..., None].sum_to_size(bias.shape).to(bias.dtype)
    gradients += [bias_grad if wants_bias_grad else None, None if sink_grads is None else sink_grads.sum((0, 2))]
    return *gradients, *[None] * (len(inputs) - len(gradients))


_forward.register_autograd(_gradients, setup_context=_save)

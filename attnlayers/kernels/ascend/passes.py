"""The forward and the backward pass, on the Triton kernels.

Of a mask they take each row's interval, within 0..Tk, the dense tensor, and a layout's lists.
"""

import torch
from torch import Tensor

from ..block_lists import listed_size
from ..operands import InputGradients, Operands, Results, Upstream
from .launch import Lists, Problem
from .operands import padded_matrix, padded_vector


def _lists(operands: Operands) -> tuple[Lists, Lists]:
    """By query, and by key."""
    sizes, has_blocks = (operands.block_rows, operands.block_columns), operands.query_counts is not None
    rows, columns = (listed_size(size, operands.query.device) if has_blocks else 0 for size in sizes)
    by_query = Lists(operands.query_counts, operands.query_indices, rows, columns)
    return by_query, Lists(operands.key_counts, operands.key_indices, columns, rows)


def _seeds_shape(operands: Operands) -> tuple[int, ...]:
    """One seed for each query and each key of a head."""
    return (*operands.query.shape[:2], operands.query.shape[2] + operands.key.shape[2])


def _sinks(operands: Operands) -> Tensor | None:
    return None if operands.sinks is None else operands.sinks.float()


def _problem(operands: Operands, seeds: Tensor | None) -> tuple[Problem, Tensor]:
    """And the level of each row's bias, which its maximum is counted from."""
    query, key, value, bias = operands[:4]
    if seeds is None or not operands.dropout_p:
        seeds = query.new_zeros(_seeds_shape(operands), dtype=torch.int32)
    start, end = (bound.expand(query.shape[0], -1) for bound in operands.row_intervals())
    problem = Problem(
        query, key, value, bias, operands.dense, start, end, seeds, operands.scoring.scale, operands.dropout_p
    )
    level = problem.find_levels(bias is not None, _sinks(operands), _lists(operands)[0])
    return problem, level[..., : query.shape[2]]


def forward(operands: Operands, return_lse: bool) -> Results:
    """`saved` is each row's maximum and sum."""
    query, sinks, seeds = operands.query, _sinks(operands), None
    _, heads, q_len, _ = query.shape
    if operands.dropout_p:
        seeds = query.new_empty(_seeds_shape(operands), dtype=torch.int32).random_(-(2**31), 2**31 - 1)
    problem, level = _problem(operands, seeds)
    sinks = query.new_full((heads,), -torch.inf, dtype=torch.float32) if sinks is None else sinks
    sinks = sinks[:, None].repeat(1, problem.tile("forward")[0])  # a scalar would be slow to spread on the chip
    out = query.new_empty(problem.query.shape)
    row_max, row_sum = (query.new_empty(out.shape[:3], dtype=torch.float32) for _ in range(2))
    problem.launch("forward", _lists(operands)[0], Sinks=sinks, Out=out, RowMax=row_max, Total=row_sum)
    saved = torch.stack([row_max[..., :q_len], row_sum[..., :q_len]])
    lse = saved[0] + saved[1].log() + level if return_lse else None
    return Results(_cropped(out, q_len, operands.value.shape[3]), lse, saved, seeds)


def empty_results(operands: Operands) -> Results:
    """Tensors like those of a forward pass, for a compiler."""
    query, rows = operands.query, operands.query.shape[:3]
    lse, saved = (query.new_empty(shape, dtype=torch.float32) for shape in (rows, (2, *rows)))
    seeds = query.new_empty(_seeds_shape(operands), dtype=torch.int32)
    return Results(query.new_empty((*rows, operands.value.shape[3])), lse, saved, seeds)


def backward(operands: Operands, results: Results, upstream: Upstream) -> InputGradients:
    assert results.saved is not None
    (query, key, value, bias), sinks, (row_max, total) = operands[:4], _sinks(operands), results.saved
    (problem, level), (by_query, by_key), q_len = _problem(operands, results.seed), _lists(operands), query.shape[2]
    # What flows into an empty or padded row may be NaN.
    (start, end), is_empty = operands.row_intervals(), total == 0
    is_blind = is_empty | (start >= end)[:, None]
    lse_grad = torch.zeros_like(total) if upstream.grad_lse is None else upstream.grad_lse.masked_fill(is_empty, 0)
    share = total.reciprocal().masked_fill(is_empty, 0)
    rows = {
        "OutGrad": padded_matrix(upstream.grad_out.masked_fill(is_blind[..., None], 0), problem.dim),
        "RowMax": padded_vector(row_max),
        "Share": padded_vector(share),
        "Shift": padded_vector(torch.zeros_like(total)),
    }
    # Each row's sum of weight · its gradient equals out · out_grad. But with the rounded output, the rows of the
    # scores' gradient would not add up to 0, and any offset in the keys would multiply what is left.
    shift = _query_pass(problem, by_query, rows, False)[2][..., :q_len].masked_fill(is_blind, 0) - lse_grad
    rows["Shift"] = padded_vector(shift)

    is_row_bias = bias is not None and bias.shape[3] == 1
    query_grad, score_grad, _ = _query_pass(problem, by_query, rows, upstream.wants_bias and not is_row_bias)
    key_grad, value_grad = (total.new_empty(*query.shape[:2], *problem.key.shape[2:]) for _ in range(2))
    problem.launch("key_gradients", by_key, **rows, KeyGrad=key_grad, ValueGrad=value_grad)

    bias_grad = sinks_grad = None
    sink_grads = None if sinks is None else -(sinks[:, None] - level - row_max).exp() * share * shift
    if bias is not None and upstream.wants_bias:
        if is_row_bias:
            # A row's logit gradients, its sink's included, add up to the LSE's. Their sum would hold rounding noise.
            score_grad = (lse_grad if sink_grads is None else lse_grad - sink_grads)[..., None]
        bias_grad = score_grad[:, :, :q_len, : key.shape[2]].sum_to_size(bias.shape).to(bias.dtype).contiguous()
    if sink_grads is not None and operands.sinks is not None and upstream.wants_sinks:
        sinks_grad = sink_grads.sum((0, 2)).to(operands.sinks.dtype)
    query_grad = _cropped(query_grad, *query.shape[2:])
    return query_grad, _by_key_head(key_grad, key), _by_key_head(value_grad, value), bias_grad, sinks_grad, None, None


def _query_pass(
    problem: Problem, lists: Lists, rows: dict[str, Tensor], wants_score_grad: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The padded gradients of the query and, if wanted, of the scores; and the sum of each row of the latter."""
    query_grad, row_sum = torch.empty_like(problem.query), torch.empty_like(rows["RowMax"])
    score_grad = row_sum.new_zeros((*row_sum.shape, problem.key.shape[2]) if wants_score_grad else (1,))
    outputs = {"QueryGrad": query_grad, "ScoreGrad": score_grad, "RowSum": row_sum}
    problem.launch("query_gradient", lists, **rows, **outputs, wants_score_grad=int(wants_score_grad))
    return query_grad, score_grad, row_sum


def _cropped(tensor: Tensor, length: int, dim: int) -> Tensor:
    # Detached, since autograd forbids writes to a function's result that is a view.
    return tensor[:, :, :length, :dim].contiguous().detach()


def _by_key_head(gradient: Tensor, like: Tensor) -> Tensor:
    return _cropped(gradient.unflatten(1, (like.shape[1], -1)).sum(2), *like.shape[2:]).to(like.dtype)

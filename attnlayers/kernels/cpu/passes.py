"""The forward and the backward pass."""

import torch
from torch import Tensor

from ..operands import InputGradients, Operands, Upstream
from .long_rows import product_over_keys
from .plan import Step
from .tiles import as_tiles, from_tiles
from .weights import TiledCall


def forward(operands: Operands, seed: Tensor | None, return_lse: bool) -> tuple[Tensor, Tensor | None]:
    """The output and the LSE. Of a mask it takes each row's interval, within 0..Tk, the dense tensor and the layout."""
    call = TiledCall(operands, seed)
    batch, heads, q_len, _ = operands.query.shape
    out = call.query.new_zeros(*call.query.shape[:2], call.value.shape[2])
    lse = call.query.new_full((*call.query.shape[:2], 1), -torch.inf)
    if operands.sinks is not None:
        lse.view(batch, heads, -1).copy_(operands.sinks[:, None])
    for step in call.steps():
        found = call.weights(step, with_lse=return_lse)
        if (factors := call.dropout_factors(found.weights)) is not None:
            found.weights.mul_(factors)
        # The keys are done with, and their buffer is warm.
        value = call.scratch.gather("key", call.value, step.key_index, step.jobs.shape[0])
        rows = product_over_keys(found.weights, value)
        if found.blind_rows is not None:
            rows.masked_fill_(found.blind_rows, 0)
        out.index_copy_(0, step.jobs, rows)
        if found.lse is not None:
            lse.index_copy_(0, step.jobs, found.lse)
    del call  # the inputs' tiles make room for the output's copy
    out = from_tiles(out, batch, heads, q_len, operands.query.dtype)
    return out, from_tiles(lse, batch, heads, q_len, lse.dtype).squeeze(3).detach() if return_lse else None


class _Backward:
    def __init__(self, operands: Operands, seed: Tensor | None, upstream: Upstream) -> None:
        d_out, d_lse, bias_gradient, _, term_gradient = upstream
        self.call = call = TiledCall(operands, seed)
        self.d_out = as_tiles(d_out, call.plan.tile_q, call.dtype)
        self.d_lse = None if d_lse is None else as_tiles(d_lse[..., None], call.plan.tile_q, call.dtype)
        self.d_query, self.d_key, self.d_value = map(torch.zeros_like, (call.query, call.key, call.value))
        self.d_bias = None
        if bias_gradient and operands.bias is not None:
            self.d_bias = torch.zeros(operands.bias.shape, dtype=call.dtype)
        self.term = term = call.term if term_gradient else None
        self.d_term = [] if term is None else [torch.zeros_like(term.table), torch.zeros_like(term.query)]
        # Row by row, summed at the end. Where no step comes, the LSE is the sink.
        self.d_sinks = call.query.new_zeros(*call.query.shape[:2], 1) if self.d_lse is None else self.d_lse.clone()

    def run(self, step: Step) -> None:
        call, scratch = self.call, self.call.scratch
        found = call.weights(step, with_slope=True)
        weights, key_index, jobs = found.weights, step.key_index, step.jobs.shape[0]
        d_out = scratch.gather("d_out", self.d_out, step.jobs, jobs)
        if found.blind_rows is not None:
            d_out.masked_fill_(found.blind_rows, 0)
        value = scratch.gather("value", call.value, key_index, jobs)
        d_scores = torch.bmm(d_out, value.mT, out=scratch.take("d_scores", *weights.shape))
        factors = call.dropout_factors(weights)
        kept = weights if factors is None else factors.mul_(weights)
        self._add_product(self.d_value, key_index, kept, d_out)

        d_scores *= kept
        d_total = d_scores.sum(2, keepdim=True).neg_()  # the gradient of the log of the softmax's denominator
        if self.d_lse is not None:
            d_total += self.d_lse[step.jobs]
        d_scores.addcmul_(weights, d_total)
        if found.blind_rows is not None:
            d_scores[found.blind_rows[:, :, 0]] = 0
        if found.sink_weight is not None:
            self.d_sinks.index_copy_(0, step.jobs, d_total.mul_(found.sink_weight))
        if self.d_bias is not None:
            self._add_bias_gradient(self.d_bias, step, d_scores, found.sink_weight is not None)
        if self.term is not None:
            self.term.add_gradients(step, d_scores, *self.d_term)
        if found.slope is not None:
            d_scores *= found.slope
        self.d_query.index_copy_(0, step.jobs, product_over_keys(d_scores, found.key))
        self._add_product(self.d_key, key_index, d_scores, found.query)

    def _add_product(self, tiles: Tensor, key_index: Tensor, by_score: Tensor, by_row: Tensor) -> None:
        product = self.call.scratch.take("value", by_score.shape[0], by_score.shape[2], by_row.shape[2])
        torch.bmm(by_score.mT, by_row, out=product)
        tiles.index_add_(0, key_index, product.view(-1, *tiles.shape[1:]))

    def _add_bias_gradient(self, d_bias: Tensor, step: Step, d_scores: Tensor, has_sinks: bool) -> None:
        if d_bias.shape[3] == 1 and not has_sinks and self.d_lse is None:
            return  # softmax ignores a shift of the row: only rounding errors would add up
        index = self.call.bias_index(d_bias, step)
        summed = d_scores.sum_to_size(d_scores.shape[0], index[2].shape[1], index[3].shape[2])
        d_bias.index_put_(index, summed, accumulate=True)


def backward(operands: Operands, seed: Tensor | None, upstream: Upstream) -> InputGradients:
    sums = _Backward(operands, seed, upstream)
    for step in sums.call.steps():
        sums.run(step)
    del sums.call, sums.d_out  # the inputs' tiles make room for the gradients' copies
    query, key, value, bias, sinks = operands[:5]
    d_bias = d_sinks = None
    if bias is not None and sums.d_bias is not None:
        d_bias = sums.d_bias.to(bias.dtype)
    if sinks is not None and upstream.wants_sinks:
        by_head = sums.d_sinks.view(*query.shape[:2], -1).sum((0, 2), dtype=torch.float64)
        d_sinks = by_head.masked_fill_(sinks == -torch.inf, 0).to(sinks.dtype)

    def shaped(tiles: Tensor, like: Tensor) -> Tensor:
        return from_tiles(tiles, like.shape[0], like.shape[1], like.shape[2], like.dtype)

    d_query = sums.d_query.mul_(operands.scoring.scale)
    d_term = (None, None) if sums.term is None else sums.term.finished(*sums.d_term)
    return shaped(d_query, query), shaped(sums.d_key, key), shaped(sums.d_value, value), d_bias, d_sinks, *d_term

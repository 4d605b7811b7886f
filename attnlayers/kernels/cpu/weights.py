"""The attention weights of one step, which forward and backward compute alike.

A job holds its rows whole, so backward needs neither the output nor the LSE, which a bias of -1e9 would round away.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..operands import VECTORS, Operands
from .long_rows import softmax_in_place
from .plan import Grid, Plan, Step, affordable_height, tile_shape
from .term import TiledTerm
from .tiles import Scratch, as_tiles, plane_index


class Weights(NamedTuple):
    query: Tensor  # (n, rows, D), scaled
    key: Tensor  # (n, columns, D)
    weights: Tensor  # (n, rows, columns), before dropout
    blind_rows: Tensor | None  # (n, rows, 1): those that see no key; None if there are none
    lse: Tensor | None  # (n, rows, 1)
    sink_weight: Tensor | None  # (n, rows, 1)
    slope: Tensor | None  # the derivative of the scores' transform


def working_dtype(query: Tensor) -> torch.dtype:
    return torch.promote_types(query.dtype, torch.float32)


class TiledCall:
    """A call's tensors cut into tiles, and the plan for visiting them."""

    def __init__(self, operands: Operands, seed: Tensor | None) -> None:
        self.operands, self.dtype = operands, working_dtype(operands.query)
        (batch, heads, q_len, _), k_len = operands.query.shape, operands.key.shape[2]
        start, end = (bound if bound.dim() == 3 else bound[None] for bound in operands.row_intervals())
        grids = [] if operands.dense is None else [Grid(operands.dense, 1, 1)]
        if operands.layout is not None:
            grids.append(Grid(operands.layout, operands.block_rows, operands.block_columns))
        tile_q, tile_k = tile_shape(q_len, k_len, operands.block_rows, operands.block_columns)
        tile_q = affordable_height(tile_q, k_len, start, end, operands.layout, operands.block_columns)
        self.plan = Plan((batch, heads, q_len, k_len), (tile_q, tile_k), start, end, grids)
        self.query = as_tiles(operands.query, tile_q, self.dtype)
        self.key, self.value = as_tiles(operands.key, tile_k, self.dtype), as_tiles(operands.value, tile_k, self.dtype)
        self.scratch = Scratch(self.dtype)
        self.term = TiledTerm(operands, self.plan, self.scratch, self.dtype) if operands.term else None
        self._generator = None if seed is None else torch.Generator().manual_seed(int(seed))

    def steps(self) -> Iterator[Step]:
        return self.plan.steps(key_heads=self.operands.key.shape[1])

    def weights(self, step: Step, *, with_lse: bool = False, with_slope: bool = False) -> Weights:
        operands, jobs = self.operands, step.jobs.shape[0]
        query = self.scratch.gather("query", self.query, step.jobs, jobs).mul_(operands.scoring.scale)
        key = self.scratch.gather("key", self.key, step.key_index, jobs)
        scores, slope = self._scores(query, key, with_slope)
        hidden = self._hidden(step) if step.masked_tiles else None
        sinks = None if operands.sinks is None else operands.sinks[step.places[1], None, None].double()
        term = None if self.term is None else self.term.values(step)
        if term is not None and operands.term == VECTORS:  # like q·k, it has no level to take off
            scores.view(term.shape).add_(term)
            term = None
        shift = None if operands.bias is None and term is None else self._add_bias(scores, term, step, hidden, sinks)
        if hidden is not None:
            scores[:, :, : hidden.shape[2]].masked_fill_(hidden, -torch.inf)

        # Every row sees the tiles that need no mask.
        may_be_blind = shift is not None or (hidden is not None and hidden.shape[2] == scores.shape[2])
        row_max = scores.amax(2, keepdim=True) if may_be_blind or with_lse or sinks is not None else None
        weights = softmax_in_place(scores)
        blind_rows = lse = sink_weight = None
        if row_max is not None and (is_blind := row_max == -torch.inf).any():
            blind_rows = is_blind
            weights[is_blind[:, :, 0]] = 0
        if row_max is not None and (with_lse or sinks is not None):
            # The maximum's weight is exp(row_max - lse).
            lse = (row_max.double() - weights.amax(2, keepdim=True).log_()).masked_fill_(is_blind, -torch.inf)
            if sinks is not None:
                sinks = sinks if shift is None else sinks - shift
                lead = (lse - sinks).masked_fill_(sinks == -torch.inf, torch.inf)
                weights *= lead.sigmoid().to(self.dtype)
                lse, sink_weight = torch.logaddexp(lse, sinks), (-lead).sigmoid()
            lse = (lse if shift is None else lse + shift).to(self.dtype)
        return Weights(query, key, weights, blind_rows, lse, sink_weight, slope)

    def dropout_factors(self, like: Tensor) -> Tensor | None:
        """0 or 1 / (1 - p) for each weight. Backward repeats the draw by asking for the same steps in order."""
        if self._generator is None:
            return None
        rate = self.operands.dropout_p
        return self.scratch.take("dropout", *like.shape).uniform_(generator=self._generator).ge_(rate).div_(1 - rate)

    def bias_index(self, bias: Tensor, step: Step) -> tuple[Tensor, ...]:
        return plane_index(bias, step.places[0], step.places[1], *self._positions(step))

    def _positions(self, step: Step, first_tiles: int | None = None) -> tuple[Tensor, Tensor]:
        tile_q, tile_k = self.plan.tile_q, self.plan.tile_k
        key_tiles = step.key_index.view(len(step.jobs), -1)[:, :first_tiles] % self.plan.key_tiles
        rows = step.places[2, :, None] * tile_q + torch.arange(tile_q)
        return rows, (key_tiles[:, :, None] * tile_k + torch.arange(tile_k)).flatten(1)

    def _scores(self, query: Tensor, key: Tensor, with_slope: bool) -> tuple[Tensor, Tensor | None]:
        scores = self.scratch.take("scores", *query.shape[:2], key.shape[1])
        torch.bmm(query, key.mT, out=scores)
        scoring = self.operands.scoring
        slope = self.scratch.take("slope", *scores.shape) if with_slope and scoring.transforms() else None
        scoring.transform_(scores, slope)
        return scores, slope

    def _hidden(self, step: Step) -> Tensor:
        """What the masks hide in the step's first `masked_tiles` tiles."""
        (rows, columns), (sample, head, query_tile) = self._positions(step, step.masked_tiles), step.places
        bounds, column = self.plan.bounds[:, :, sample, query_tile, :, None], columns[:, None].int()
        # The sign bit tells what two comparisons would, and arithmetic is vectorised better.
        outside = ((column - bounds[i, 0]).bitwise_or_(bounds[i, 1] - (column + 1)) for i in range(len(bounds)))
        hidden = [functools.reduce(Tensor.bitwise_and_, outside).bitwise_right_shift_(31).bool()]
        for visible, block_rows, block_columns in self.plan.splitting_grids:
            index = plane_index(visible, sample, head, rows // block_rows, columns // block_columns)
            hidden.append(~visible[index])
        return functools.reduce(Tensor.bitwise_or_, hidden)

    def _add_bias(
        self, scores: Tensor, term: Tensor | None, step: Step, hidden: Tensor | None, sinks: Tensor | None
    ) -> Tensor:
        """Adds the tensor and a scalar term less the row's maximum, so that a large one rounds no score away.

        Returns that shift.
        """
        addends = [] if term is None else [torch.threshold(term, torch.finfo(term.dtype).min, -torch.inf).flatten(2)]
        if (plane := self.operands.bias) is not None:
            gathered = plane[self.bias_index(plane, step)].to(torch.promote_types(plane.dtype, self.dtype))
            addends.insert(0, torch.threshold_(gathered, torch.finfo(plane.dtype).min, -torch.inf))
        bias = functools.reduce(torch.add, addends)
        if hidden is not None:
            bias = bias.expand(scores.shape).contiguous()
            bias[:, :, : hidden.shape[2]].masked_fill_(hidden, -torch.inf)
        shift = bias.amax(2, keepdim=True)
        if sinks is not None:
            shift = torch.maximum(shift, sinks.to(shift.dtype))
        shift.nan_to_num_(0, 0, 0)
        # The tensor's level must not round the term away either.
        scores += bias.sub_(shift) if len(addends) == 1 else (addends[0] - shift).add_(addends[1])
        return shift

"""A position term in a step's tiles: each job's rows times the entries of the diagonals that it meets, read skewed."""

import torch
from torch import Tensor

from ..operands import SLOPE, Operands
from .plan import Plan, Step
from .tiles import Scratch, as_tiles, from_tiles


class TiledTerm:
    def __init__(self, operands: Operands, plan: Plan, scratch: Scratch, dtype: torch.dtype) -> None:
        assert operands.table is not None
        self.operands, self.plan, self.scratch, self.shape = operands, plan, scratch, operands.table.shape
        self.table = (operands.table.to(dtype) * operands.term_scale).reshape(-1, self.shape[3])
        rows = operands.table.new_ones(()) if operands.table_query is None else operands.table_query
        self.query = as_tiles(rows.expand(*operands.query.shape[:3], self.shape[3]), plan.tile_q, dtype)

    def values(self, step: Step) -> Tensor:
        """(n, rows, key tiles, columns of a tile). It lasts until the next step."""
        query, by_diagonal, _, _ = self._factors(step)
        products = self.scratch.take("term", *query.shape[:2], by_diagonal.shape[1])
        return self._skewed(torch.bmm(query, by_diagonal.mT, out=products))

    def add_gradients(self, step: Step, d_scores: Tensor, d_table: Tensor, d_query: Tensor) -> None:
        """To tensors like `table` and `query`."""
        query, by_diagonal, index, factors = self._factors(step)
        d_products = self.scratch.take("term", *query.shape[:2], by_diagonal.shape[1]).zero_()
        self._skewed(d_products).copy_(d_scores.unflatten(2, (-1, self.plan.tile_k)))
        d_by_diagonal = torch.bmm(d_products.mT, query)
        d_table.index_add_(0, index, (d_by_diagonal if factors is None else d_by_diagonal * factors).flatten(0, 1))
        if self.operands.table_query is not None:
            d_query.index_copy_(0, step.jobs, torch.bmm(d_products, by_diagonal))

    def finished(self, d_table: Tensor, d_query: Tensor) -> tuple[Tensor | None, Tensor | None]:
        table, query, (batch, heads, q_len, _) = (
            self.operands.table,
            self.operands.table_query,
            self.operands.query.shape,
        )
        assert table is not None
        d_table = (d_table.view(self.shape) * self.operands.term_scale).to(table.dtype)
        if query is None:
            return d_table, None
        return d_table, from_tiles(d_query, batch, heads, q_len, d_query.dtype).sum_to_size(query.shape).to(query.dtype)

    def _factors(self, step: Step) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """The jobs' rows; their diagonals' entries, tile after tile; where those come from; what multiplied them."""
        plan, (sample, head, query_tile), jobs = self.plan, step.places, len(step.jobs)
        (batch, heads, count, _), offset = self.shape, self.operands.term_offset
        last_query = (query_tile + 1) * plan.tile_q - 1 + (0 if offset is None else offset[sample % len(offset)])
        first = step.key_index.view(jobs, -1) % plan.key_tiles * plan.tile_k + (
            self.operands.center - last_query[:, None]
        )
        entries = (first[:, :, None] + torch.arange(plan.tile_q + plan.tile_k)).flatten(1)
        index = (entries.clamp(0, count - 1) + ((sample % batch * heads + head % heads) * count)[:, None]).flatten()
        by_diagonal = self.scratch.gather("by_diagonal", self.table[:, None], index, jobs)
        factors = -entries.abs()[:, :, None] if self.operands.term == SLOPE else None
        query = self.scratch.gather("term_query", self.query, step.jobs, jobs)
        return query, by_diagonal if factors is None else by_diagonal.mul_(factors), index, factors

    def _skewed(self, products: Tensor) -> Tensor:
        (jobs, rows, width), per_tile = products.shape, self.plan.tile_q + self.plan.tile_k
        shape, strides = (jobs, rows, width // per_tile, self.plan.tile_k), (rows * width, width - 1, per_tile, 1)
        return products.as_strided(shape, strides, rows - 1)

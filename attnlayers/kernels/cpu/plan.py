"""Which key tiles each query tile visits, grouped into steps that one batched product can serve."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..block_lists import ceil_div
from ..broadcasts import unexpanded

_TILE = 128
_SMALLEST_TILE = 16  # below this, gathering costs more than skipping saves
_TALLEST_TILE = 256  # a taller tile shares each gathered key among more queries, but its scores leave the cache
_SCORES_PER_THREAD = 2**18  # 1 MiB in float32; more save Python some time, but leave the L2 cache
_MOST_SCORES = 2**24  # in one step, however many threads there are
_MOST_SCORES_OF_A_JOB = 2**22
_PAIRS_AT_ONCE = 2**20  # of a query tile and a key tile within its reach
_FEW_PAIRS = 2**14  # looking at all of them costs less than grouping the jobs


class Grid(NamedTuple):
    """Query i sees key j when visible[b, h, i // rows, j // columns]. Any dim of size 1 broadcasts."""

    visible: Tensor
    rows: int
    columns: int


class Step(NamedTuple):
    """n jobs that visit equally many key tiles. A job is one query tile of one head of one sample."""

    jobs: Tensor  # (n,): flat over (B, H, query tiles)
    key_index: Tensor  # (n · count,): each job's key tiles, flat over (B, key heads, key tiles)
    places: Tensor  # (3, n): each job's sample, head and query tile
    masked_tiles: int  # only this many of each job's tiles, the first ones, can hold a hidden score


def tile_shape(q_len: int, k_len: int, block_rows: int, block_columns: int) -> tuple[int, int]:
    """Tiles follow the blocks where they can, so that no tile is visible only in part."""

    def side(block: int, largest: int) -> int:
        if _SMALLEST_TILE <= block <= largest:
            return block
        return next((size for size in range(largest, _TILE // 2 - 1, -1) if block % size == 0), _TILE)

    return min(q_len, side(block_rows, _TALLEST_TILE)), min(k_len, side(block_columns, _TILE))


def affordable_height(
    tile_q: int, k_len: int, start: Tensor, end: Tensor, layout: Tensor | None, block_columns: int
) -> int:
    """A job holds its rows whole, so it takes fewer of them where they see very many keys."""
    if tile_q * k_len <= _MOST_SCORES_OF_A_JOB:
        return tile_q
    keys = int((end - start).clamp_(min=0).sum(0).max())
    if layout is not None and tile_q * keys > _MOST_SCORES_OF_A_JOB:
        keys = min(keys, int(layout.count_nonzero(3).max()) * block_columns)
    while tile_q > _SMALLEST_TILE and tile_q * keys > _MOST_SCORES_OF_A_JOB:
        tile_q = ceil_div(tile_q, 2)
    return tile_q


def _coarsened(visible: Tensor, dim: int, block: int, tile: int, length: int, *, wholly: bool) -> Tensor:
    """Along `dim`, whether each tile is visible in part, or wholly."""
    if visible.shape[dim] == 1:
        return visible
    if block % tile == 0:
        return visible.index_select(dim, torch.arange(ceil_div(length, tile)) // (block // tile))
    reduce = torch.amin if wholly else torch.amax
    ranges = ((start // block, ceil_div(min(start + tile, length), block)) for start in range(0, length, tile))
    bits = visible.view(torch.uint8)  # reductions over bool are not vectorised
    return torch.stack([reduce(bits.narrow(dim, first, last - first), dim) for first, last in ranges], dim).bool()


class Plan:
    """`start` and `end`, (parts, B or 1, Tq), are the key intervals whose union each row sees, within the keys."""

    def __init__(
        self, shape: tuple[int, int, int, int], tile: tuple[int, int], start: Tensor, end: Tensor, grids: list[Grid]
    ) -> None:
        self.batch, self.heads, self.q_len, self.k_len = shape
        self.tile_q, self.tile_k = tile
        self.query_tiles, self.key_tiles = ceil_div(self.q_len, self.tile_q), ceil_div(self.k_len, self.tile_k)
        # Rows beyond the last one repeat it, so that they neither add a tile nor make one need a mask.
        rows = torch.arange(self.query_tiles * self.tile_q).clamp_(max=self.q_len - 1).view(-1, self.tile_q)
        bounds = torch.stack(torch.broadcast_tensors(start, end))[..., rows].expand(-1, -1, self.batch, -1, -1)
        start, end = bounds
        self.bounds = bounds.int().transpose(0, 1)  # (parts, 2, B, query tiles, rows)
        # The run of key tiles that each query tile's intervals touch. Only those are looked at, so a window is linear.
        is_empty, overhang = start >= end, self.tile_k - 1
        lowest, highest = start.masked_fill(is_empty, self.k_len).amin(3), end.masked_fill(is_empty, 0).amax(3)
        # In tiles: where the runs start that some row sees and that all rows see, then where they end.
        self._runs = torch.stack([lowest, start.amax(3) + overhang, highest + overhang, end.amin(3)])
        self._runs //= self.tile_k
        self._first_tile = self._runs[0].amin(0)
        grids = [grid._replace(visible=unexpanded(grid.visible)) for grid in grids]
        self._grid_tiles = [(self._tiles_of(grid, wholly=False), self._tiles_of(grid, wholly=True)) for grid in grids]
        self.splitting_grids = [
            grid for grid, tiles in zip(grids, self._grid_tiles, strict=True) if not torch.equal(*tiles)
        ]

    def _tiles_of(self, grid: Grid, *, wholly: bool) -> Tensor:
        by_row = _coarsened(grid.visible, 2, grid.rows, self.tile_q, self.q_len, wholly=wholly)
        return _coarsened(by_row, 3, grid.columns, self.tile_k, self.k_len, wholly=wholly)

    def steps(self, key_heads: int) -> Iterator[Step]:
        """Every job that sees a key. Their order does not depend on the thread count, since dropout follows it.

        Indices are worked out for many steps at once: each product leaves the cache cold for the Python after it.
        """
        for jobs, reach in self._jobs_by_reach():
            sample, head = jobs // (self.heads * self.query_tiles), jobs // self.query_tiles % self.heads
            places = torch.stack([sample, head, jobs % self.query_tiles])
            first_tile = self._first_tile[sample, places[2]]
            seen, whole = self._classify(places, first_tile[:, None] + torch.arange(reach))
            masked = seen & ~whole
            key_index = (seen.to(torch.uint8) + masked).argsort(dim=1, descending=True, stable=True)
            key_head = sample * key_heads + head // (self.heads // key_heads)
            key_index += (key_head * self.key_tiles + first_tile)[:, None]
            counts, order = seen.sum(1).sort(stable=True)
            masked_counts = masked.sum(1)[order].tolist()
            jobs, key_index, places = jobs[order], key_index[order], places[:, order]
            end = 0
            for count, alike in Counter(counts.tolist()).items():
                first, end = end, end + alike
                if count:
                    size = self._jobs_per_step(count)
                    masked_tiles = (max(masked_counts[at : min(at + size, end)]) for at in range(first, end, size))
                    keys = key_index[first:end, :count].flatten().split(size * count)
                    own_jobs, own_places = jobs[first:end].split(size), places[:, first:end].split(size, 1)
                    yield from map(Step, own_jobs, keys, own_places, masked_tiles)

    def _jobs_by_reach(self) -> Iterator[tuple[Tensor, int]]:
        """Groups of jobs, and the most key tiles that one reaches. In a large call, jobs of like reach go together."""
        jobs = self.batch * self.heads * self.query_tiles
        if jobs * self.key_tiles <= _FEW_PAIRS:
            yield torch.arange(jobs), self.key_tiles
            return
        reach = (self._runs[2].amax(0) - self._first_tile)[:, None].expand(-1, self.heads, -1).flatten()
        most = int(reach.max())
        while most > 0:
            alike = ((reach <= most) & (reach > most // 2)).nonzero()[:, 0]
            if len(alike):
                yield from ((group, most) for group in alike.split(max(1, _PAIRS_AT_ONCE // most)))
            most //= 2

    def _classify(self, places: Tensor, key_tile: Tensor) -> tuple[Tensor, Tensor]:
        """Which of its row of `key_tile` each job sees in part, and which wholly."""
        sample, head, query_tile = places[:, :, None]
        starts, ends = self._runs[:, :, sample, query_tile].chunk(2)
        seen, whole = ((key_tile >= starts) & (key_tile < ends)).any(1)
        shape = (self.batch, self.heads, self.query_tiles, self.key_tiles)
        for in_part, wholly in self._grid_tiles:
            index = (sample, head, query_tile, key_tile.clamp(max=self.key_tiles - 1))
            seen &= in_part.expand(shape)[index]
            whole &= wholly.expand(shape)[index]
        return seen, whole

    def _jobs_per_step(self, key_tiles: int) -> int:
        """Every thread gets whole jobs that fit its cache."""
        scores = max(self.tile_q, _TILE // 2) * key_tiles * self.tile_k  # with few queries, the keys fill the cache
        size = torch.get_num_threads() * max(1, _SCORES_PER_THREAD // scores)
        return max(1, min(size, _MOST_SCORES // scores))

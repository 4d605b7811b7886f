"""One batch's way through some blocks: gathered once, run packed, and scattered once."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..masks._lowered import LoweredMask
from ..masks._modes import is_capturing
from ._adapter import Adapter, Batch, Sequences
from ._buckets import UNCOUNTED, bucket, length_bucket
from ._packing import Packing, Tokens, real_keys
from ._recording import Function
from ._survey import Survey

_FEW_SCORES = 2**20


class Form(NamedTuple):
    """All that the packed work depends on, besides its tensors."""

    reach: tuple[int, int]
    has_flags: bool  # some kept tokens are not keys
    has_holes: bool  # and intervals alone do not hide them
    isolates: bool
    counts_padding: bool
    own_bounds: int  # how many of a table's bounds are self-attention's
    has_memory: bool
    uses_our_kernels: bool


class PackedCall:
    def __init__(self, batch: Batch, survey: Survey, skips_padding: bool, may_replay: bool) -> None:
        (x, mask, _), memory, (behind, ahead, counts_padding) = batch.tokens, batch.memory, survey.convolutions
        samples, length, _ = x.shape
        kept = is_key = real_keys(mask, samples, length)
        is_query = None if mask.queries is mask.keys else mask.queries.contains(length)
        if is_key is not None and (is_query is not None or not skips_padding):
            kept = is_key | is_query if skips_padding and is_query is not None else None
        self.has_graph_sizes = survey.most_replayed > 0
        gaps = [behind + ahead if counts_padding else max(behind, ahead), 0]
        sides = [(batch.tokens, kept)]
        if memory is not None:
            sides.append((memory, real_keys(memory.mask, samples, memory.x.shape[1])))
        packings = [
            Packing(side.x, real, gap, bucket(samples * (side.x.shape[1] + gap), True))
            for (side, real), gap in zip(sides, gaps, strict=False)
        ]
        self.packing = own = packings[0]

        has_flags = kept is not is_key
        flags = is_key * (2 if is_query is None else is_query + 1) if has_flags and is_key is not None else None
        bounds = own.bounds(mask, length, _is_only_padding(mask) and not has_flags)
        own_bounds = len(bounds)
        if memory is not None:
            is_plain = _is_only_padding(memory.mask) and memory.mask.queries.is_open()
            bounds += packings[1].bounds(memory.mask, length, is_plain)
        tables = [own.table(flags, behind if counts_padding else None, bounds)]
        tables += [packing.table(None, None, []) for packing in packings[1:]]

        counts = self._counts(packings, [side for side, _ in sides], gaps)
        self.why_eager = survey.why_eager(counts[0]) if may_replay else "cuda_graphs is off"
        sizes = [bucket(count, self.why_eager is None) for count in counts] if self.has_graph_sizes else counts
        self.size = sizes[0]
        self.is_wasteful = not survey.skips_tiles and self.size**2 > max(_FEW_SCORES, samples * length**2)
        reach = _reach(mask, (length if self.why_eager else length_bucket(length)) - 1)
        self.form = Form(
            reach,
            has_flags,
            has_flags and mask.dense is not None,
            samples > 1 or has_flags,
            counts_padding,
            own_bounds,
            memory is not None,
            survey.skips_tiles,
        )
        self.inputs = [table[:, :size] for table, size in zip(tables, sizes, strict=True)]
        if memory is not None:
            self.inputs.append(packings[1].pack(memory.x, sizes[1]))
        if (positions := batch.positions) is not None:
            middle = positions.shape[1] // 2
            self.inputs.append(F.pad(positions, (0, 0, reach[0] - middle, reach[1] - middle)))

    def _counts(self, packings: list[Packing], sides: list[Sequences], gaps: list[int]) -> list[int]:
        """Bounds on the places that each needs, from at most one wait for the device."""
        known: list[int | None] = []
        for packing, side, gap in zip(packings, sides, gaps, strict=False):
            padded = packing.batch * packing.length
            if packing.kept is not None and side.most_real is not None:
                known.append(side.most_real + packing.batch * gap)
            elif packing.kept is None or (self.has_graph_sizes and padded <= UNCOUNTED) or is_capturing(side.x):
                known.append(padded + packing.batch * gap)
            else:
                known.append(None)
        if None in known:
            counts = [packing.count() for packing in packings]
            known = torch.stack(counts).tolist() if len(counts) > 1 else [int(counts[0])]
        return [max(count or 0, 1) for count in known]

    def function(self, adapter: Adapter, blocks: Sequence[nn.Module]) -> Function:
        """It takes the packed tokens, and then `inputs`."""
        return partial(_run, adapter, blocks, self.form)


def _is_only_padding(mask: LoweredMask) -> bool:
    return mask.min_diagonal is None and mask.max_diagonal is None and mask.rows.is_open()


def _reach(mask: LoweredMask, furthest: int) -> tuple[int, int]:
    """Leaving tokens out only brings the others closer."""
    left = furthest if mask.min_diagonal is None else min(furthest, max(-mask.min_diagonal, 0))
    return left, furthest if mask.max_diagonal is None else min(furthest, max(mask.max_diagonal, 0))


def _run(
    adapter: Adapter, blocks: Sequence[nn.Module], form: Form, x: Tensor, table: Tensor, *inputs: Tensor
) -> list[Tensor]:
    tokens = Tokens(table, form.has_flags)
    bounds, others = tokens.bounds[: form.own_bounds], list[object](inputs)
    x, mask = tokens.cleaned(x, form.isolates), tokens.as_keys(bounds, tokens, form.reach, form.has_holes)
    mask.uses_our_kernels, seen = form.uses_our_kernels, [(tokens, bounds)]
    if form.counts_padding:
        mask.counted = tokens.counted()
    if form.has_memory:
        memory, bounds = Tokens(inputs[0], False), tokens.bounds[form.own_bounds :]
        others = [memory.cleaned(inputs[1], form.isolates), memory.as_keys(bounds, tokens, form.reach, False)]
        seen.append((memory, bounds))
    for block in blocks:
        x = adapter.call(block, x, mask, *others)
    if not form.isolates:
        return [x]
    is_spoilt = ~tokens.is_finite
    for keys, bounds in seen:
        is_spoilt = is_spoilt | keys.spoils(bounds)
    return [x + torch.where(is_spoilt, torch.nan, 0.0).to(x.dtype)[:, None]]

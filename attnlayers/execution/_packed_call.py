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
from ._survey import GRAPHS_OFF, Survey

_FEW_SCORES = 2**20


class Form(NamedTuple):
    """All that the packed work depends on, besides its tensors."""

    reach: tuple[int, int]  # how far a query may see, behind and ahead
    has_flags: bool  # some kept tokens are not keys
    has_holes: bool  # and intervals alone do not hide them
    isolates: bool  # a NaN must not reach all the tokens
    counts_padding: bool
    own_bounds: int  # how many of a table's bounds are self-attention's
    has_memory: bool
    uses_our_kernels: bool


class PackedCall:
    """It queues all that it can before it waits for the count, since the GPU then idles until the blocks start."""

    def __init__(self, batch: Batch, survey: Survey, skips_padding: bool, may_replay: bool) -> None:
        (x, mask, _), memory, (behind, ahead, counts_padding) = batch.tokens, batch.memory, survey.convolutions
        samples, length, _ = x.shape
        kept, flags = _kept_and_flags(mask, samples, length, skips_padding)
        self.packing = Packing(x, kept, behind + ahead if counts_padding else max(behind, ahead))
        sides, tables = [(batch.tokens, self.packing)], []
        bounds = self.packing.bounds(mask, length, _is_only_padding(mask) and flags is None)
        own_bounds = len(bounds)
        if memory is not None:
            of_memory = Packing(memory.x, real_keys(memory.mask, samples, memory.x.shape[1]), 0)
            is_plain = _is_only_padding(memory.mask) and memory.mask.queries.is_open()
            bounds += of_memory.bounds(memory.mask, length, is_plain)
            sides.append((memory, of_memory))
            tables.append(of_memory.table(None, None, []))
        tables.insert(0, self.packing.table(flags, behind if counts_padding else None, bounds))

        has_buckets = survey.most_replayed > 0
        counts = _counts(sides, UNCOUNTED if has_buckets else 0)
        self.why_eager = survey.why_eager(counts[0]) if may_replay else GRAPHS_OFF
        sizes = [bucket(count, self.why_eager is None) for count in counts] if has_buckets else counts
        self.size = sizes[0]
        self.is_wasteful = not survey.skips_tiles and self.size**2 > max(_FEW_SCORES, samples * length**2)
        self.form = Form(
            reach=_reach(mask, (length if self.why_eager else length_bucket(length)) - 1),
            has_flags=flags is not None,
            has_holes=flags is not None and mask.dense is not None,
            isolates=samples > 1 or flags is not None,
            counts_padding=counts_padding,
            own_bounds=own_bounds,
            has_memory=memory is not None,
            uses_our_kernels=survey.skips_tiles,
        )
        self.inputs = [table[:, :size] for table, size in zip(tables, sizes, strict=True)]
        if memory is not None:
            self.inputs.append(of_memory.pack(memory.x, sizes[1]))
        if (positions := batch.positions) is not None:
            (left, right), middle = self.form.reach, positions.shape[1] // 2
            self.inputs.append(F.pad(positions, (0, 0, left - middle, right - middle)))

    def function(self, adapter: Adapter, blocks: Sequence[nn.Module]) -> Function:
        """It takes the packed tokens, and then `inputs`."""
        return partial(_run, adapter, blocks, self.form)


def _kept_and_flags(mask: LoweredMask, samples: int, length: int, skips: bool) -> tuple[Tensor | None, Tensor | None]:
    """Which tokens get a place, or None for all; and as for `Packing.table`, unless just the real ones do."""
    is_key = real_keys(mask, samples, length)
    is_query = None if mask.queries is mask.keys else mask.queries.contains(length)
    if is_key is None or (skips and is_query is None):
        return is_key, None
    if is_query is None:
        return None, 2 * is_key
    return is_key | is_query if skips else None, is_key * (is_query + 1)


def _counts(sides: list[tuple[Sequences, Packing]], most_uncounted: int) -> list[int]:
    """Bounds on the places that each side needs, from at most one wait for the device."""
    counts = []
    for (x, _, most_real), packing in sides:
        padded, gaps = x.shape[0] * x.shape[1], x.shape[0] * packing.gap
        if packing.kept is not None and most_real is not None:
            counts.append(most_real + gaps)
        elif packing.kept is None or padded <= most_uncounted or is_capturing(x):
            counts.append(padded + gaps)
    if len(counts) < len(sides):
        exact = [packing.count() for _, packing in sides]
        counts = torch.stack(exact).tolist() if len(exact) > 1 else [int(exact[0])]
    return [max(count, 1) for count in counts]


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

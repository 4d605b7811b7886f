"""The position terms. Query i stands at p = i + offset, as for masks."""

import numbers
from typing import Any

import torch
from torch import Tensor

from .._autocast import as_autocast_input
from .._checks import FLOATS, check_strided, describe, integer, real
from .._tracing import default_scale, is_traced_size
from ..kernels.operands import SCALARS, SLOPE, VECTORS
from ..masks._offsets import term_offset
from ..masks._positions import Offset, checked_offset
from ._base import Bias, Site
from ._lowered import Term

_FAR = 2**48  # beyond any real table or length


class ALiBi(Bias):
    """Adds `-slopes[h] · |j - p|` to the score of the query at p = i + offset and key j.

    Args:
        slopes: (H,) or (B, H); or H as an int, for the slopes of the ALiBi paper.
        offset: as for masks. None follows the cache, `Packed(restart=True)` or the mask's own offset.
    """

    _HEAD_DIMS = (("slopes", -1),)

    def __init__(self, slopes: int | Tensor, *, offset: Offset = None) -> None:
        slopes = int(slopes) if is_traced_size(slopes) else slopes
        if isinstance(slopes, Tensor):
            _check_float("slopes", slopes, "(H,) or (B, H)", 1, 2)
        elif isinstance(slopes, bool) or not isinstance(slopes, (int, torch.SymInt, numbers.Integral)):
            raise TypeError(f"slopes must be a float tensor, or the number of heads, got {describe(slopes)}")
        self.slopes = slopes if isinstance(slopes, Tensor) else integer("slopes", slopes, 1)
        self.offset = checked_offset(offset)

    def _lower(self, site: Site) -> Term:
        slopes, (batch, heads, *_) = self.slopes, site.extent
        if not isinstance(slopes, Tensor):
            if heads is not None and slopes != heads:
                raise ValueError(f"slopes must be the number of query heads, {heads}, got {slopes}")
            slopes = paper_slopes(slopes, _working_dtype(site), site.extent.device)
        _check_fits("slopes", slopes, site, *([[heads]] if slopes.dim() == 1 else [[batch, 1], [heads]]))
        table = slopes.to(_working_dtype(site, slopes)).reshape(-1, 1, slopes.shape[-1], 1)
        return _term(SLOPE, table, None, 0, self.offset, site)


class DistanceBias(Bias):
    """Adds table[h, n] · gate[b, h, i], where n = clamp(j - p + center, 0, N - 1) and p = i + offset.

    Args:
        table: (H or 1, N).
        center: the entry for j = p; by default N // 2.
        gate: (B or 1, H or 1, Tq); by default 1.
        offset: as for `ALiBi`.
    """

    _HEAD_DIMS = (("table", 0), ("gate", 1))

    def __init__(
        self, table: Tensor, *, center: int | None = None, gate: Tensor | None = None, offset: Offset = None
    ) -> None:
        self.table = _check_table("table", table, "(H or 1, N)", 2)
        self.center = None if center is None else integer("center", center)
        self.gate = None if gate is None else _check_float("gate", gate, "(B, H, Tq)", 3)
        self.offset = checked_offset(offset)

    def _lower(self, site: Site) -> Term:
        table, gate, (batch, heads, q_len, *_) = self.table, self.gate, site.extent
        _check_fits("table", table, site, [heads, 1], [None])
        if gate is not None:
            _check_fits("gate", gate, site, [batch, 1], [heads, 1], [q_len])
            _check_heads_match("table", table, "gate", gate)
        dtype = _working_dtype(site, table, gate)
        center = table.shape[1] // 2 if self.center is None else self.center
        rows = None if gate is None else gate.to(dtype)[..., None]
        return _term(SCALARS, table.to(dtype).t()[None, :, :, None], rows, center, self.offset, site)


class RelativeKeys(Bias):
    """Adds scale · query[b, h, i] · keys[h, n], where n = clamp(j - p + center, 0, N - 1) and p = i + offset.

    Args:
        query: (B, H, Tq, D), like the call's own.
        keys: (H or 1, N, D), in the same dtype.
        center: the entry for j = p; by default N // 2.
        scale: by default the call's; in `to_dense`, 1 / sqrt(D).
        offset: as for `ALiBi`.
    """

    _HEAD_DIMS = (("query", 1), ("keys", 0))

    def __init__(
        self,
        query: Tensor,
        keys: Tensor,
        *,
        center: int | None = None,
        scale: float | None = None,
        offset: Offset = None,
    ) -> None:
        self.query = _check_float("query", query, "(B, H, Tq, D)", 4)
        self.keys = _check_table("keys", keys, "(H or 1, N, D)", 3)
        if keys.shape[2] != query.shape[3] or keys.shape[2] == 0:
            raise ValueError(f"keys must have the query's head dim, at least 1, {query.shape[3]}; got {describe(keys)}")
        _check_heads_match("keys", keys, "query", query)
        self.center = None if center is None else integer("center", center)
        self.scale = None if scale is None else real("scale", scale)
        self.offset = checked_offset(offset)

    def _lower(self, site: Site) -> Term:
        query, keys, (batch, heads, q_len, *_) = self.query, self.keys, site.extent
        head_dim = None if site.query is None else site.query.shape[3]
        _check_fits("RelativeKeys' query", query, site, [batch], [heads], [q_len], [head_dim])
        _check_fits("keys", keys, site, [heads, 1], [None], [head_dim])
        if site.query is not None:
            query, keys = as_autocast_input(query), as_autocast_input(keys)
            for name, tensor in (("RelativeKeys' query", query), ("keys", keys)):
                if tensor.dtype != site.query.dtype:
                    raise TypeError(f"{name} must have the call's dtype, {site.query.dtype}, got {tensor.dtype}")
        scale = site.scale if self.scale is None else self.scale
        scale = default_scale(query.shape[3]) if scale is None else scale
        center = keys.shape[1] // 2 if self.center is None else self.center
        return _term(VECTORS, keys.transpose(0, 1)[None], query, center, self.offset, site, scale)


def paper_slopes(heads: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """2^(-8n / P) for n = 1..P, where P is the largest power of 2 in `heads`; then those that lie halfway between."""
    power = 1
    while 2 * power <= heads:
        power *= 2
    head = torch.arange(heads, device=device).to(dtype)
    return 2 ** (torch.where(head < power, head + 1, head - power + 0.5) * (-8 / power))


def _term(
    kind: str,
    table: Tensor,
    query: Tensor | None,
    center: int,
    offset: int | Tensor | None,
    site: Site,
    scale: float = 1.0,
) -> Term:
    shift, center = term_offset(site.mask, site.extent, offset), max(-_FAR, min(center, _FAR))
    if isinstance(shift, Tensor):
        return Term(kind, table, query, shift, center, scale)
    return Term(kind, table, query, None, center - shift, scale)


def _working_dtype(site: Site, *tensors: Tensor | None) -> torch.dtype:
    is_wide = any(tensor is not None and tensor.dtype == torch.float64 for tensor in (site.query, *tensors))
    return torch.float64 if is_wide else torch.float32


def _check_float(name: str, tensor: Any, shape: str, *dims: int) -> Tensor:
    if not isinstance(tensor, Tensor) or tensor.dtype not in FLOATS:
        raise TypeError(f"{name} must be a float16, bfloat16, float32 or float64 tensor, got {describe(tensor)}")
    check_strided(name, tensor)
    if tensor.dim() not in dims:
        raise ValueError(f"{name} must be {shape}, got shape {tuple(tensor.shape)}")
    return tensor


def _check_table(name: str, table: Any, shape: str, dims: int) -> Tensor:
    if _check_float(name, table, shape, dims).shape[1] == 0:
        raise ValueError(f"{name} must be {shape} with at least one entry, got shape {tuple(table.shape)}")
    return table


def _check_heads_match(name: str, table: Tensor, rows_name: str, rows: Tensor) -> None:
    if table.shape[0] != 1 and rows.shape[1] != 1 and table.shape[0] != rows.shape[1]:
        raise ValueError(f"{name} must have 1 head or the {rows_name}'s {rows.shape[1]}, got {describe(table)}")


def _check_fits(name: str, tensor: Tensor, site: Site, *allowed: list[int | None]) -> None:
    """`allowed` lists the sizes that each dim may have. None allows any."""
    for size, sizes in zip(tensor.shape, allowed, strict=True):
        if not any(option is None or option == size for option in sizes):
            needed = ", ".join("any" if s[0] is None else " or ".join(map(str, dict.fromkeys(s))) for s in allowed)
            raise ValueError(f"{name} must have shape ({needed}) in this call, got {tuple(tensor.shape)}")
    if tensor.device != site.extent.device:
        raise ValueError(f"{name} must be on the device of the scores, {site.extent.device}, got {tensor.device}")

"""Rotary position embedding."""

import torch
from torch import Tensor, nn

from .._checks import describe, integer, is_overridden, real
from ._arguments import flag

_WITHOUT_FLOAT64 = ("mps", "npu")


class RotaryEmbedding(nn.Module):
    """Turns pair i of a head's first `dim` features by the angle position · base^(-2i / dim).

    It stores no tensor, so no cast can round its angles and no length can outgrow them.

    Args:
        dim: how many features to turn: the head dim, or an even number below it.
        interleaved: pair neighbouring features, as GPT-J does, instead of i with i + dim / 2, as GPT-NeoX does.
    """

    def __init__(self, dim: int, *, base: float = 10000.0, interleaved: bool = False) -> None:
        super().__init__()
        self.dim = integer("dim", dim, 2)
        if self.dim % 2:
            raise ValueError(f"dim must be even, since features turn in pairs; got {dim}")
        self.base = real("base", base)
        if self.base <= 0:
            raise ValueError(f"base must be positive, got {base}")
        self.interleaved = flag("interleaved", interleaved)

    def frequencies(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """The (dim / 2,) angles per position. Override it to rescale them for a longer context."""
        return self.base ** (torch.arange(0, self.dim, 2, device=device, dtype=dtype) / -self.dim)

    def forward(self, x: Tensor, positions: Tensor | None = None) -> Tensor:
        """Turns (B, heads, T, head_dim). `positions` is (T,) or (B or 1, T); by default 0 to T - 1."""
        if not isinstance(x, Tensor) or not x.is_floating_point():
            raise TypeError(f"x must be a float tensor, got {describe(x)}")
        if x.dim() != 4 or x.shape[3] < self.dim:
            raise ValueError(f"x must be (batch, heads, length, at least {self.dim}), got shape {tuple(x.shape)}")
        if positions is None:
            positions = torch.arange(x.shape[2], device=x.device)
        return self._turned(x, self._table(_checked_positions(positions, x), x.dtype))

    def _table(self, positions: Tensor, dtype: torch.dtype) -> Tensor:
        """(2, B or 1, 1, T, dim): each feature's cosine, and the signed sine that its partner is multiplied by."""
        # In float32, an angle at position 100,000 would be off by up to 0.004.
        wide = torch.float32 if positions.device.type in _WITHOUT_FLOAT64 else torch.float64
        angles = positions[:, None, :, None] * self.frequencies(positions.device, wide)
        angles = torch.stack([-angles, angles], self._pair_dim).flatten(-2)
        table = torch.stack([angles.cos().to(dtype), angles.sin().to(dtype)])
        # This view makes inductor store the table. It would otherwise redo the float64 cosines for every head.
        return table.as_strided(table.shape, table.stride())

    def _turned(self, x: Tensor, table: Tensor) -> Tensor:
        if x.shape[3] > self.dim:
            return torch.cat([self._turned(x[..., : self.dim], table), x[..., self.dim :]], 3)
        partners = x.unflatten(3, (-1, 2) if self.interleaved else (2, -1)).flip(self._pair_dim).flatten(3)
        return (x * table[0]).addcmul_(partners, table[1])

    @property
    def _pair_dim(self) -> int:
        return -1 if self.interleaved else -2

    def extra_repr(self) -> str:
        return f"{self.dim}, base={self.base}, interleaved={self.interleaved}"


def _checked_positions(positions: Tensor, x: Tensor) -> Tensor:
    if not isinstance(positions, Tensor) or positions.dtype in (torch.bool, torch.float16, torch.bfloat16):
        raise TypeError(f"positions must be an integer, float32 or float64 tensor, got {describe(positions)}")
    rows = positions[None] if positions.dim() == 1 else positions
    batch, _, length, _ = x.shape
    if rows.dim() != 2 or (rows.shape[0] != 1 and rows.shape[0] != batch) or rows.shape[1] != length:
        raise ValueError(f"positions must be ({length},) or ({batch}, {length}), got shape {tuple(positions.shape)}")
    if positions.device != x.device:
        raise ValueError(f"positions must be on x's device, {x.device}, got {positions.device}")
    return rows


def _is_customised(rotary: RotaryEmbedding) -> bool:
    """Whether a call would run more than our `forward`, which a shared table goes round."""
    hooks = rotary._forward_pre_hooks or rotary._forward_hooks or rotary._backward_pre_hooks or rotary._backward_hooks
    return bool(hooks) or is_overridden(rotary, RotaryEmbedding, "forward")


class Positions:
    """Some tokens' (B or 1, T) positions. The heads and layers that share them compute one table between them."""

    def __init__(self, positions: Tensor) -> None:
        self.positions = positions
        self.tables: dict[tuple[RotaryEmbedding, torch.dtype], Tensor] = {}

    def turn(self, rotary: RotaryEmbedding, heads: Tensor) -> Tensor:
        if _is_customised(rotary):
            return rotary(heads, self.positions)
        if (rotary, heads.dtype) not in self.tables:
            self.tables[rotary, heads.dtype] = rotary._table(self.positions, heads.dtype)
        return rotary._turned(heads, self.tables[rotary, heads.dtype])

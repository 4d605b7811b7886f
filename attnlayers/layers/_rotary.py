"""Rotary position embedding."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._checks import describe, flag, integer, is_overridden, real
from .._torch_private import has_call_hooks
from .._tracing import portable_angles
from ..masks._modes import is_capturing, outside_inference_mode
from ._overrides import note_reached, reaching
from ._rope_scaling import RopeScaling, read_scaling

_WITHOUT_FLOAT64 = ("mps", "npu")
_USUAL_BASE = float("10000")  # an object of its own, which tells the default from a base that was given

# Each (B or 1, 1, T, dim): a feature's cosine, and the signed sine that its partner is multiplied by.
_Table = tuple[Tensor, Tensor]


class RotaryEmbedding(nn.Module):
    """Turns pair i of a head's first `dim` features by the angle position · base^(-2i / dim).

    It stores no tensor, so no cast can round its angles and no length can outgrow them.

    Args:
        dim: how many features to turn: the head dim, or an even number below it.
        interleaved: pair neighbouring features, as GPT-J does, instead of i with i + dim / 2, as GPT-NeoX does.
        scaling: a transformers config's `rope_parameters`, of the type "default", "linear", "llama3" or "yarn".
    """

    _scaling: RopeScaling | None = None  # private, and with a default here, since a subclass or a pickle may be older

    def __init__(
        self,
        dim: int,
        *,
        base: float = _USUAL_BASE,
        interleaved: bool = False,
        scaling: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.dim = integer("dim", dim, 2)
        if self.dim % 2:
            raise ValueError(f"dim must be even, since features turn in pairs; got {dim}")
        self.base = real("base", base)
        if self.base <= 0:
            raise ValueError(f"base must be positive, got {base}")
        self.interleaved = flag("interleaved", interleaved)
        if scaling is not None:
            self.base, self._scaling = read_scaling(scaling, self.dim, self.base, base is not _USUAL_BASE)

    def frequencies(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """The (dim / 2,) angles per position. Override it to rescale them for a longer context."""
        features = torch.arange(0, self.dim, 2, device=device, dtype=dtype)
        frequencies = self.base ** (features / -self.dim)
        if self._scaling is None:
            return frequencies
        if is_overridden(self, RotaryEmbedding, "frequencies"):
            note_reached("frequencies")
        return self._scaling.applied(frequencies, features / 2)

    def forward(self, x: Tensor, positions: Tensor | None = None) -> Tensor:
        """Turns (B, heads, T, head_dim). `positions` is (T,) or (B or 1, T); by default 0 to T - 1."""
        if not isinstance(x, Tensor) or not x.is_floating_point():
            raise TypeError(f"x must be a float tensor, got {describe(x)}")
        if x.dim() != 4 or x.shape[3] < self.dim:
            raise ValueError(f"x must be (batch, heads, length, at least {self.dim}), got shape {tuple(x.shape)}")
        if self._scaling is not None and is_overridden(self, RotaryEmbedding, "forward"):
            note_reached("forward")
        if positions is None:
            positions = torch.arange(x.shape[2], device=x.device)
        return self._turned(x, self._table(checked_positions(positions, x), x.dtype))

    def _table(self, positions: Tensor, dtype: torch.dtype) -> _Table:
        # In float32, an angle at position 100,000 would be off by up to 0.004.
        wide = torch.float32 if positions.device.type in _WITHOUT_FLOAT64 else torch.float64
        angles = positions[:, None, :, None] * self._signed_frequencies(positions, wide)
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            angles = portable_angles(angles, dtype)
        cos, sin = angles.cos(), angles.sin()
        if self._scaling is not None and (gain := self._scaling.attention_factor) != 1:
            cos, sin = cos * gain, sin * gain
        cos, sin = cos.to(dtype), sin.to(dtype)
        if not torch.compiler.is_compiling():
            return cos, sin
        # This view makes inductor store the table. It would otherwise redo the float64 cosines for every head.
        table = torch.stack([cos, sin])
        table = table.as_strided(table.shape, table.stride())
        return table[0], table[1]

    def _signed_frequencies(self, positions: Tensor, dtype: torch.dtype) -> Tensor:
        """(dim,): each feature's angle per position, negative for the first of a pair."""
        if not torch.compiler.is_compiling() and type(positions) is Tensor and type(self.base) is float:
            is_standard = getattr(self.frequencies, "__func__", None) is _STANDARD_FREQUENCIES
            if is_standard and (kept := _constant(self, positions, dtype)) is not None:
                return kept
        frequencies = self._with_scaling("frequencies", positions.device, dtype)
        return torch.stack([-frequencies, frequencies], -1 if self.interleaved else -2).flatten(-2)

    def _with_scaling(self, method: str, *arguments: Any) -> Tensor:
        run = partial(self if method == "forward" else self.frequencies, *arguments)
        is_at_risk = self._scaling is not None and is_overridden(self, RotaryEmbedding, method)
        return reaching(self, method, "scaling", run) if is_at_risk else run()

    def _turned(self, x: Tensor, table: _Table) -> Tensor:
        if x.shape[3] > self.dim:
            return torch.cat([self._turned(x[..., : self.dim], table), x[..., self.dim :]], 3)
        (batch, heads, length, _), half = x.shape, self.dim // 2
        if self.interleaved:
            pairs = x.view(batch, heads, length, half, 2).flip(4)
        else:
            pairs = x.view(batch, heads, length, 2, half).flip(3)
        return (x * table[0]).addcmul_(pairs.flatten(3), table[1])

    def extra_repr(self) -> str:
        return f"{self.dim}, base={self.base}, interleaved={self.interleaved}" + (
            "" if self._scaling is None else f", scaling={self._scaling.kind!r}"
        )


_STANDARD_FREQUENCIES = RotaryEmbedding.frequencies
_constants: dict[tuple, Tensor] = {}
_MOST_CONSTANTS = 64  # none is ever dropped, since a CUDA graph may read it


def _constant(rotary: RotaryEmbedding, like: Tensor, dtype: torch.dtype) -> Tensor | None:
    """The standard signed frequencies, which depend on its settings alone; None where they cannot be kept."""
    dim, base, interleaved, scaling = rotary.dim, rotary.base, rotary.interleaved, rotary._scaling
    key = dim, base, interleaved, scaling, like.device, dtype
    if (kept := _constants.get(key)) is not None:
        return kept
    if len(_constants) >= _MOST_CONSTANTS or is_capturing(like) or torch.jit.is_tracing():
        return None
    rates = [base ** (feature / -dim) for feature in range(0, dim, 2)]
    rates = rates if scaling is None else [scaling.applied(rate, pair) for pair, rate in enumerate(rates)]
    signed = [sign * r for r in rates for sign in (-1, 1)] if interleaved else [-r for r in rates] + rates
    with outside_inference_mode():
        made = torch.tensor(signed, dtype=dtype, device=like.device)  # a blocking copy, so ready for every stream
    if type(made) is not Tensor or torch.func.debug_unwrap(made) is not made:  # it belongs to a tracer or a transform
        return None
    return _constants.setdefault(key, made)


def checked_positions(positions: Tensor, x: Tensor) -> Tensor:
    if not isinstance(positions, Tensor) or positions.dtype in (torch.bool, torch.float16, torch.bfloat16):
        raise TypeError(f"positions must be an integer, float32 or float64 tensor, got {describe(positions)}")
    rows = positions[None] if positions.dim() == 1 else positions
    batch, _, length, _ = x.shape
    if rows.dim() != 2 or (rows.shape[0] != 1 and rows.shape[0] != batch) or rows.shape[1] != length:
        raise ValueError(f"positions must be ({length},) or ({batch}, {length}), got shape {tuple(positions.shape)}")
    if positions.device != x.device:
        raise ValueError(f"positions must be on x's device, {x.device}, got {positions.device}")
    return rows


def turned(rotary: RotaryEmbedding, heads: list[Tensor], positions: Tensor, tables: dict[Any, Any]) -> list[Tensor]:
    """`rotary(x, positions)` for each of `heads`. Calls with the same (B or 1, T) positions can share `tables`."""
    if not is_plain(rotary):
        return [rotary._with_scaling("forward", x, positions.clone()) for x in heads]  # which may write to them
    return [rotary._turned(x, table_of(rotary, positions, x.dtype, tables)) for x in heads]


def is_plain(rotary: RotaryEmbedding) -> bool:
    """Whether its table says all that it does."""
    return not has_call_hooks(rotary) and not is_overridden(rotary, RotaryEmbedding, "forward")


def table_of(rotary: RotaryEmbedding, positions: Tensor, dtype: torch.dtype, tables: dict[Any, Any]) -> _Table:
    key = rotary, dtype, torch.is_grad_enabled()  # the frequencies may be learned
    if key not in tables:
        tables[key] = rotary._table(positions, dtype)
    return tables[key]

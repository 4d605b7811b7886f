"""Checks of the arguments that several layers take."""

from typing import Any

from torch import Tensor

from .._checks import describe, real


def epsilon(name: str, value: Any) -> float:
    if (eps := real(name, value)) < 0:
        raise ValueError(f"{name} must be at least 0, got {eps}")
    return eps


def check_sequences(name: str, value: Any, width: int) -> None:
    if not isinstance(value, Tensor) or not value.is_floating_point():
        raise TypeError(f"{name} must be a float tensor, got {describe(value)}")
    if value.is_nested:
        raise TypeError(f"{name} must be a plain tensor; for ragged batches use Padding or Packed")
    if value.dim() != 3 or value.shape[2] != width:
        advice = f"; for a single sample write {name}[None]" if value.dim() == 2 else ""
        raise ValueError(f"{name} must be (batch, length, {width}), got shape {tuple(value.shape)}{advice}")


def given(**options: Any) -> dict[str, Any]:
    """Children get these only if they are not None, so that those which know nothing of them still fit."""
    return {name: value for name, value in options.items() if value is not None}

"""What is added to the scores."""

from ._terms import ALiBi, DistanceBias, RelativeKeys

__all__ = ["ALiBi", "DistanceBias", "RelativeKeys"]

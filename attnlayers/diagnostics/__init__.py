"""Comparing backends, the self-check, and the `attnlayers` command."""

from ._compare import Comparison, ComparisonRow, compare_backends

__all__ = ["Comparison", "ComparisonRow", "compare_backends"]

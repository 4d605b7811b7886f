"""For a feature that a backend does not take, the same call without it."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ._base import AttentionCall


class Rewrite(NamedTuple):
    apply: Callable[[AttentionCall], AttentionCall]
    summary: str  # for `explain`
    dtype: torch.dtype | None = None  # of the new call, if it differs


def _with_positive_scale(call: AttentionCall) -> AttentionCall:
    """Fused kernels scale after they have masked and taken the row maximum."""
    query, scale = (call.query * 0, 1.0) if call.scale == 0 else (-call.query, -call.scale)
    return call._with(query=query, scale=scale)


def _in_float32(call: AttentionCall) -> AttentionCall:
    """Over few keys, a fused backward pass's rounding errors do not average out of a bias's gradient."""
    term = None if call._term is None else call._term.widened()
    return call._with(query=call.query.float(), key=call.key.float(), value=call.value.float(), _term=term)


REWRITES = {
    "signed_scale": Rewrite(_with_positive_scale, "the scale's sign moved into the query"),
    "few_keys": Rewrite(_in_float32, "float32 inputs", torch.float32),
}

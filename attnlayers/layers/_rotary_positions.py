"""The positions by which a call without a cache turns its queries and keys."""

from typing import Any

from torch import Tensor

from ..masks import Mask, Packed
from ._rotary import RotaryEmbedding, checked_positions, turned


def at_their_positions(
    layer: Any,
    rotary: RotaryEmbedding,
    query: Tensor,
    key: Tensor,
    is_self_attention: bool,
    mask: Mask | Tensor | None,
    given: Tensor | None,
) -> list[Tensor]:
    """Scores depend on distances only, so positions need not restart after left padding, or in a plain pack."""
    if given is not None:
        return turned(rotary, [query, key], checked_positions(given, query), {})
    packs = [part for part in mask._parts() if isinstance(part, Packed)] if isinstance(mask, Mask) else []
    frames, restarts = (
        [pack for pack in packs if pack.restart],
        [p.restart for p in packs if p.key_cu_seqlens is not None],
    )
    of_keys = layer.query_positions(key, key, None)
    if frames:
        of_keys = of_keys - frames[0]._first_keys(of_keys, are_keys=True)
    if is_self_attention and not any(restarts):
        return turned(rotary, [query, key], of_keys, {})
    if not all(restarts):
        raise ValueError("rotary cannot line up queries with keys that are packed apart, without restart=True")
    of_queries = layer.query_positions(query, key, mask)
    if frames:
        of_queries = of_queries - frames[0]._first_keys(layer.query_positions(query, query, None), are_keys=False)
    return turned(rotary, [query], of_queries, {}) + turned(rotary, [key], of_keys, {})

"""Transformer-XL's position scores, for modules that line them up with a `rel_shift` of their own."""

from typing import Any

from torch import Tensor

from .._tracing import unflattened
from ..biases._base import Bias
from ..layers._relative import content_and_distance


def content_and_positions(
    module: Any, query: Tensor, k_len: int, embeddings: Tensor, scale: float, *, is_by_distance: bool
) -> tuple[Tensor, Bias | Tensor]:
    """A term, where the shift picks row Tq - 1 - i + j of the embeddings; else the module's own dense scores."""
    (_, heads, q_len, head_dim), rows = query.shape, embeddings.shape[-2]
    table = unflattened(module.linear_pos(embeddings[(None,) * (3 - embeddings.dim())]), 2, (heads, head_dim))
    u, v = module.pos_bias_u.view(heads, head_dim), module.pos_bias_v.view(heads, head_dim)
    content, lowered = content_and_distance(query, u, v, table, 1 - q_len, scale=scale)
    if is_by_distance and rows // 2 + 1 == k_len and rows >= q_len + k_len - 1:
        return content, lowered
    term: Any = lowered.term
    return content, module.rel_shift(term.query @ term.table.permute(0, 2, 3, 1)) * scale

"""Attention with Transformer-XL's relative-position scores, on heads and a projected table."""

from torch import Tensor

from .._autocast import as_autocast_input
from ..biases._base import AnyBias, Lowered, Sum, parts_of
from ..biases._lowered import Term
from ..functional import _attention_weights, attention
from ..masks import Mask


def relative_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    content_bias: Tensor,
    distance_bias: Tensor,
    table: Tensor,
    first_diagonal: int,
    *,
    offset: Tensor | None = None,
    mask: Mask | Tensor | None,
    bias: AnyBias = None,
    dropout_p: float,
    backend: str,
    need_weights: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The output and, if needed, the weights, of the scores ((qᵢ + u) · kⱼ + (qᵢ + v) · table[n]) / √D + bias.

    u is `content_bias` and v `distance_bias`, both (H, D). `table` is (B or 1, N, H, D), and n is
    j - i - offset - first_diagonal. Unlike `RelativeKeys`, the term stays in the query's dtype, as NeMo's does.
    """
    query = as_autocast_input(query)
    table = (table * query.shape[3] ** -0.5).to(query.dtype)
    term = Lowered(Term(table, query + distance_bias.to(query.dtype)[:, None], offset, -first_diagonal))
    query, total = query + content_bias.to(query.dtype)[:, None], Sum(term, *parts_of(bias))
    out = attention(query, key, value, mask=mask, bias=total, dropout_p=dropout_p, backend=backend)
    return out, _attention_weights(query, key, mask, total) if need_weights else None

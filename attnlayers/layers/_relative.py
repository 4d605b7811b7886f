"""The Conformer's attention layer."""

from typing import NoReturn

import torch
from torch import Tensor, nn

from .._autocast import as_autocast_input
from .._tracing import default_scale, unflattened
from ..biases._base import Bias, Lowered
from ..biases._lowered import Term
from ..kernels.operands import VECTORS
from ..masks import Mask
from ..masks._lowered import Extent
from ..masks._offsets import query_offset, visible_diagonals, visible_distances
from ._attention import MultiHeadAttention
from ._options import own_heads
from ._sinusoids import falling_sinusoids


def content_and_distance(
    query: Tensor,
    u: Tensor,
    v: Tensor,
    table: Tensor,
    first_diagonal: int,
    offset: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Lowered]:
    """The query and the term that give the scores ((qᵢ + u) · kⱼ + (qᵢ + v) · table[n]) · scale, by default 1 / √D.

    u and v are (H, D), `table` is (B or 1, N, H, D), and n is j - i - offset - first_diagonal. The term is what
    `RelativeKeys` lowers to, but its table may differ between samples, as NeMo's may.
    """
    query = as_autocast_input(query)
    rows = query + v.to(query.dtype)[:, None]
    term = Term(
        VECTORS,
        table.to(query.dtype),
        rows,
        offset,
        -first_diagonal,
        default_scale(query.shape[3]) if scale is None else scale,
    )
    return query + u.to(query.dtype)[:, None], Lowered(term)


class RelPositionMultiHeadAttention(MultiHeadAttention):
    """`MultiHeadAttention` with the relative-position scores of Transformer-XL and the Conformer.

    The query at p = i + Tk - Tq scores key j by ((qᵢ + u) · kⱼ + (qᵢ + v) · pos_proj(sinusoids(p - j))) / √head_dim,
    where u is `pos_bias_u` and v is `pos_bias_v`. Memory is linear in the length, and so is time under a `Window` or a
    `Chunked` mask. The arguments are `MultiHeadAttention`'s.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        *,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        kv_dim: int | None = None,
        dropout: float = 0.0,
        bias: bool = True,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: bool = False,
        value_head_dim: int | None = None,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            embed_dim,
            num_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            kv_dim=kv_dim,
            dropout=dropout,
            bias=bias,
            scale=scale,
            softcap=softcap,
            sinks=sinks,
            value_head_dim=value_head_dim,
            backend=backend,
            device=device,
            dtype=dtype,
        )
        self.pos_proj = nn.Linear(self.embed_dim, self.num_heads * self.head_dim, False, device, dtype)
        self.pos_bias_u = nn.Parameter(torch.zeros(self.num_heads, self.head_dim, device=device, dtype=dtype))
        self.pos_bias_v = nn.Parameter(torch.zeros(self.num_heads, self.head_dim, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        """Zeroes u, v and the sinks. As in torch.nn, the children reset their own."""
        super().reset_parameters()
        nn.init.zeros_(self.pos_bias_u)
        nn.init.zeros_(self.pos_bias_v)

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        mask: Mask | Tensor | None = None,
        attn_bias: Tensor | Bias | None = None,
        need_weights: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        table, first_diagonal, offset = self._table(mask, query.shape[2], key.shape[2], query.device)
        table = unflattened(table, 2, (-1, self.head_dim))
        query, term = content_and_distance(
            query,
            own_heads(self.pos_bias_u),
            own_heads(self.pos_bias_v),
            table,
            first_diagonal,
            offset,
            self._given_options.get("scale"),
        )
        bias = term if attn_bias is None else term + attn_bias
        return MultiHeadAttention.attend(self, query, key, value, mask=mask, attn_bias=bias, need_weights=need_weights)

    _own_methods = (MultiHeadAttention.project, attend)

    def _table(
        self, mask: Mask | Tensor | None, q_len: int, k_len: int, device: torch.device
    ) -> tuple[Tensor, int, Tensor | None]:
        """The projected sinusoids of each j - i - offset that may be visible, the first of those, and the offset."""
        offset = query_offset(mask, Extent(None, None, q_len, k_len, device))
        if isinstance(offset, Tensor):  # samples or sequences are each at their own place
            behind, ahead = visible_distances(mask, k_len + q_len, q_len)
            return self._projected(behind, behind + ahead + 1, device), -behind, offset
        lowest, highest = visible_diagonals(mask, q_len, k_len)
        lowest = min(lowest, k_len)
        return self._projected(offset - lowest, max(highest - lowest + 1, 1), device), lowest, None

    def _projected(self, first: int, count: int, device: torch.device) -> Tensor:
        return self.pos_proj(falling_sinusoids(first, count, self.embed_dim, self.pos_bias_v.dtype, device)[None])

    def _heads_with_memory(self, *_: object) -> NoReturn:
        raise ValueError("with cache=, relative positions serve self-attention only; leave key out")

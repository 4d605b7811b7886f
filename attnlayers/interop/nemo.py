"""NeMo's Transformer attention, with its `state_dict` keys and its call, on our backends. NeMo is not needed."""

from torch import Tensor, nn

from .._checks import dropout_rate, flag, integer
from ..masks import Mask
from ._nemo_transformer import NemoAttention

__all__ = ["MultiHeadAttention"]


class MultiHeadAttention(NemoAttention):
    """Stands in for `MultiHeadAttention` of NeMo's `transformer_modules`.

    Args:
        attn_score_dropout: in training mode, on the attention weights.
        attn_layer_dropout: in training mode, on the output.
        use_pytorch_sdpa: short for `backend="sdpa"`.
        backend: by default "auto".
    """

    def __init__(
        self,
        hidden_size: int,
        num_attention_heads: int,
        attn_score_dropout: float = 0.0,
        attn_layer_dropout: float = 0.0,
        use_pytorch_sdpa: bool = False,
        backend: str | None = None,
    ) -> None:
        super().__init__()
        self.hidden_size = integer("hidden_size", hidden_size, 1)
        self.num_attention_heads = integer("num_attention_heads", num_attention_heads, 1)
        if self.hidden_size % self.num_attention_heads:
            raise ValueError(f"num_attention_heads must divide hidden_size, {hidden_size}, got {num_attention_heads}")
        if flag("use_pytorch_sdpa", use_pytorch_sdpa) and backend not in (None, "sdpa"):
            raise ValueError(f"use_pytorch_sdpa=True contradicts backend={backend!r}; give only one of them")
        self.backend = backend if backend is not None else "sdpa" if use_pytorch_sdpa else "auto"
        self.attn_head_size = self.hidden_size // self.num_attention_heads
        self.attn_scale = self.attn_head_size**0.25
        self.query_net = nn.Linear(hidden_size, hidden_size)
        self.key_net = nn.Linear(hidden_size, hidden_size)
        self.value_net = nn.Linear(hidden_size, hidden_size)
        self.out_projection = nn.Linear(hidden_size, hidden_size)
        self.attn_dropout = nn.Dropout(dropout_rate("attn_score_dropout", attn_score_dropout))
        self.layer_dropout = nn.Dropout(dropout_rate("attn_layer_dropout", attn_layer_dropout))

    def forward(
        self, queries: Tensor, keys: Tensor, values: Tensor, attention_mask: Tensor | Mask | None = None
    ) -> Tensor:
        """(B, Tq, hidden_size). `attention_mask` is added to the scores, as NeMo's 0 and -10000 are, or is a `Mask`."""
        return self._output_and_weights(queries, keys, values, attention_mask, need_weights=False)[0]

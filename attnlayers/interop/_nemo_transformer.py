"""The attention of NeMo's Transformer family (Canary's decoder, Sortformer) on our backends."""

from typing import Any

import torch
from torch import Tensor, nn

from .._checks import describe, library_class
from .._tracing import unflattened
from ..functional import _attention_weights
from ..layers._arguments import check_sequences
from ..layers._switch import Switchable
from ..masks import Mask
from ._family import Converted, Family, adopt, overrides


class NemoTransformer(Family):
    def recognises(self, module: nn.Module) -> bool:
        cls = library_class(module, "nemo", "MultiHeadAttention")
        return cls is not None and not cls.__module__.endswith(".multi_head_attention")  # which is the Conformer's

    def refusals(self, module: nn.Module) -> list[str]:
        cls = library_class(module, "nemo", "MultiHeadAttention")
        assert cls is not None
        if not cls.__module__.endswith(".transformer_modules"):
            return [f"it comes from {cls.__module__}, which is neither NeMo's Transformer nor its Conformer family"]
        reasons = overrides(module, cls, "forward", "transpose_for_scores")
        if not isinstance(module.attn_dropout, nn.Dropout) or module.attn_dropout.p >= 1:
            reasons.append(f"its attn_dropout must be a Dropout with p below 1, got {module.attn_dropout}")
        return reasons

    def apply(self, modules: list[nn.Module]) -> None:
        for module in modules:
            adopt(module, ConvertedNemoAttention)


class NemoAttention(Switchable):
    """The computation, over NeMo's attribute names."""

    attn_head_size: int
    attn_scale: float  # divides both the query and the key
    hidden_size: int
    query_net: nn.Module
    key_net: nn.Module
    value_net: nn.Module
    out_projection: nn.Module
    attn_dropout: nn.Dropout
    layer_dropout: nn.Module

    def _output_and_weights(
        self, queries: Tensor, keys: Tensor, values: Tensor, attention_mask: Tensor | Mask | None, need_weights: bool
    ) -> tuple[Tensor, Tensor | None]:
        for name, sequences in (("queries", queries), ("keys", keys), ("values", values)):
            check_sequences(name, sequences, self.hidden_size)
        query = self._heads(self.query_net(queries))
        key, value = self._heads(self.key_net(keys)), self._heads(self.value_net(values))
        if key.shape[0] == 1:  # NeMo's products broadcast
            key, value = key.expand(query.shape[0], -1, -1, -1), value.expand(query.shape[0], -1, -1, -1)
        mask, bias = (attention_mask, None) if isinstance(attention_mask, Mask) else (None, _bias(attention_mask))
        scale, dropout_p = self.attn_scale**-2, self.attn_dropout.p if self.attn_dropout.training else 0.0
        out = self._attention(
            query, key, value, mask=mask, bias=bias, scale=scale, dropout_p=dropout_p, backend=self.backend
        )
        out = self.layer_dropout(self.out_projection(out.transpose(1, 2).flatten(2)))
        return out, _attention_weights(query, key, mask, bias, scale) if need_weights else None

    def _heads(self, projected: Tensor) -> Tensor:
        return unflattened(projected, 2, (-1, self.attn_head_size)).transpose(1, 2)


def _bias(attention_mask: Any) -> Tensor | None:
    """NeMo's -10000 stays a bias, since a row that holds nothing else attends as if it had no mask."""
    if attention_mask is None:
        return None
    if not isinstance(attention_mask, Tensor) or attention_mask.dtype == torch.bool:
        raise TypeError(
            "attention_mask must be a tensor to add to the scores, as from NeMo's form_attention_mask, or a Mask; "
            f"got {describe(attention_mask)}"
        )
    bias = attention_mask if attention_mask.is_floating_point() else attention_mask.float()
    return bias[(None,) * (4 - bias.dim())]


class ConvertedNemoAttention(Converted, NemoAttention):
    def forward(
        self, queries: Tensor, keys: Tensor, values: Tensor, attention_mask: Tensor | Mask | None
    ) -> Tensor | tuple[Tensor, dict[str, Tensor]]:
        # Versions that have this attribute return a pair.
        need_weights = getattr(self, "return_xatt_scores", None)
        out, weights = self._output_and_weights(queries, keys, values, attention_mask, bool(need_weights))
        if need_weights is None:
            return out
        return out, {} if weights is None else {"xatt_scores": weights}

"""SpeechBrain's relative attention on our backends. Its plain one holds torch.nn's, and its rotary one calls SDPA."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._checks import is_overridden, library_class
from .._tracing import unflattened
from ..functional import _attention_weights
from ..layers._switch import Switchable
from ..masks._lowered import Extent
from ._deferred import deferred
from ._family import Converted, Family, adopt, overrides, unskipped
from ._shifted_positions import content_and_positions
from ._torch_nn import DEFERS_WEIGHTS, TorchAttention, translate_masks


class SpeechBrainAttention(Converted, Switchable):
    """`RelPosMHAXL`, over its attribute names."""

    num_heads: int
    scale: float
    vbias: bool | None
    in_proj_weight: Tensor
    value_bias_weight: Tensor
    dropout_att: nn.Dropout
    out_proj: nn.Module

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        pos_embs: Tensor,
        key_padding_mask: Tensor | None = None,
        attn_mask: Tensor | None = None,
        return_attn_weights: bool = True,
    ) -> Tensor | tuple[Tensor, Tensor]:
        query, key, value = self._heads(query, key, value)
        if self.vbias is not None:
            value = value + self.value_bias_weight.to(value.dtype).view(self.num_heads, 1, -1)
        (batch, heads, q_len, _), k_len = query.shape, key.shape[2]
        is_own_shift = not is_overridden(self, _stock_class(self), "rel_shift")
        query, bias = content_and_positions(self, query, k_len, pos_embs, self.scale, is_by_distance=is_own_shift)
        mask, added = translate_masks(
            None if key_padding_mask is None else key_padding_mask.reshape(batch, k_len),
            attn_mask if attn_mask is None or attn_mask.dim() == 2 else attn_mask.reshape(-1, q_len, k_len),
            False,
            Extent(batch, heads, q_len, k_len, query.device),
        )
        bias = bias if added is None else bias + added
        dropout_p = self.dropout_att.p if self.dropout_att.training else 0.0
        options: dict[str, Any] = {"scale": self.scale, "dropout_p": dropout_p, "backend": self.backend}
        out = self._attention(query, key, value, mask=mask, bias=bias, **options)
        out = self.out_proj(out.transpose(1, 2).flatten(2))
        if not return_attn_weights:
            return out
        return out, deferred(lambda: _attention_weights(query, key, mask, bias, options["scale"]).float())

    def _heads(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """SpeechBrain reads its weight's rows in another order where the three inputs are equal."""
        by_head = self.num_heads, -1
        if (query is key or torch.equal(query, key)) and (key is value or torch.equal(key, value)):
            heads = unflattened(F.linear(query, self.in_proj_weight), 2, by_head).chunk(3, 3)
        else:
            pairs = zip((query, key, value), self.in_proj_weight.chunk(3), strict=True)
            heads = tuple(unflattened(F.linear(x, weight), 2, by_head) for x, weight in pairs)
        return [each.transpose(1, 2) for each in heads]


def _stock_class(module: nn.Module) -> Any:
    return library_class(module, "speechbrain", "RelPosMHAXL")


class SpeechBrain(Family):
    is_strict = False

    def recognises(self, module: nn.Module) -> bool:
        return _stock_class(module) is not None

    def refusals(self, module: Any) -> list[str]:
        reasons = overrides(module, _stock_class(module), "forward")
        if module.vdim != module.embed_dim:
            reasons.append("SpeechBrain itself cannot run a vdim other than embed_dim")
        if not isinstance(module.dropout_att, nn.Dropout) or module.dropout_att.p >= 1:
            reasons.append(f"its dropout_att must be a Dropout with p below 1, got {module.dropout_att}")
        return reasons

    def apply(self, modules: list[nn.Module]) -> None:
        for module in modules:
            adopt(module, SpeechBrainAttention)

    def add_hooks(self, model: nn.Module) -> None:
        for module in unskipped(model):
            if library_class(module, "speechbrain", "MultiheadAttention") and isinstance(module.att, TorchAttention):
                vars(module.att)[DEFERS_WEIGHTS] = True

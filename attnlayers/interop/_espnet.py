"""ESPnet's Transformer and Conformer attention on our backends."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .._checks import describe, is_overridden, library_class
from .._tracing import default_scale
from ..biases._base import Bias
from ..functional import _attention_weights
from ..layers._switch import Switchable
from ..masks._cropped import Lowered
from ._deferred import deferred
from ._family import Converted, Family, adopt, overrides
from ._key_padding import lower_padded_plane
from ._shifted_positions import content_and_positions


class EspnetAttention(Converted, Switchable):
    """Over ESPnet's attribute names. Its own projections stay in use."""

    dropout: Any
    dropout_rate: float
    linear_out: nn.Module
    forward_qkv: Callable[..., tuple[Tensor, Tensor, Tensor]]

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, expand_kv: bool = False
    ) -> Tensor:
        heads = self.forward_qkv(query, key, value, *([expand_kv] if expand_kv else []))
        if getattr(self, "use_sdpa", False) and mask is not None and mask.is_floating_point():
            return self._attend(*heads, None, mask[:, None])  # which torch's SDPA adds
        return self._attend(*heads, mask, None)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, shown: Any, bias: Bias | Tensor | None) -> Tensor:
        if shown is not None and (not isinstance(shown, Tensor) or shown.dim() != 3):
            raise ValueError(f"mask must be (B, 1 or Tq, Tk), and 0 where hidden; got {describe(shown)}")
        scores = query.shape[0], query.shape[1], query.shape[2], key.shape[2]
        mask = None if shown is None else Lowered(lower_padded_plane((shown != 0)[:, None], scores))
        if isinstance(self.dropout, nn.Dropout) and not getattr(self, "use_sdpa", False):
            dropout_p = self.dropout.p if self.dropout.training else 0.0
        else:
            is_fused = getattr(self, "use_sdpa", False) or getattr(self, "use_flash_attn", False)
            dropout_p = self.dropout_rate if is_fused and self.training else 0.0
        out = self._attention(query, key, value, mask=mask, bias=bias, dropout_p=dropout_p, backend=self.backend)
        self.attn = deferred(lambda: _attention_weights(query, key, mask, bias))
        return self.linear_out(out.transpose(1, 2).flatten(2))


class EspnetRelPositionAttention(EspnetAttention):
    zero_triu: bool

    def forward(self, query: Tensor, key: Tensor, value: Tensor, pos_emb: Tensor, mask: Tensor | None) -> Tensor:  # type: ignore[override]
        query, key, value = self.forward_qkv(query, key, value)
        scale, is_by_distance = default_scale(query.shape[3]), self._shifts_by_distance()
        query, bias = content_and_positions(self, query, key.shape[2], pos_emb, scale, is_by_distance=is_by_distance)
        return self._attend(query, key, value, mask, bias)

    def _shifts_by_distance(self) -> bool:
        """The legacy class wraps its rows around."""
        cls = _espnet_class(self)
        return not (cls.__name__.startswith("Legacy") or is_overridden(self, cls, "rel_shift") or self.zero_triu)


_MIXINS = {
    "MultiHeadedAttention": EspnetAttention,
    "RelPositionMultiHeadedAttention": EspnetRelPositionAttention,
    "LegacyRelPositionMultiHeadedAttention": EspnetRelPositionAttention,
}


def _espnet_class(module: nn.Module) -> Any:
    cls = library_class(module, "espnet", *_MIXINS) or library_class(module, "espnet2", *_MIXINS)
    return cls if cls is not None and cls.__module__.endswith(".transformer.attention") else None


class Espnet(Family):
    is_strict = False

    def recognises(self, module: nn.Module) -> bool:
        return _espnet_class(module) is not None

    def refusals(self, module: nn.Module) -> list[str]:
        reasons = overrides(module, _espnet_class(module), "forward", "forward_attention")
        dropout = module.dropout
        if not isinstance(dropout, (nn.Dropout, nn.Identity)) or getattr(dropout, "p", 0) >= 1:
            reasons.append(f"its dropout must be a Dropout with p below 1, got {dropout}")
        return reasons

    def apply(self, modules: list[nn.Module]) -> None:
        for module in modules:
            adopt(module, _MIXINS[_espnet_class(module).__name__])

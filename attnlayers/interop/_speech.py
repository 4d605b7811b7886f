"""Which of transformers' speech modules build a dense position bias that one of our position terms can replace."""

import operator
import warnings
from typing import Any, NamedTuple

from torch import nn

from .._checks import library_class
from ._family import Converted, adopt, overrides, unskipped
from ._transformers import Transformers


class _Adapter(NamedTuple):
    mixin: str  # by name, since its module imports transformers
    replaced: tuple[str, ...]  # the methods that it takes the place of
    dropout: str  # where the module keeps its rate
    is_routed: bool  # whether the module goes through the attention interface, which the configs must then name


_ADAPTERS = {
    "ParakeetEncoderAttention": _Adapter("ParakeetAttention", ("forward", "_rel_shift"), "attention_dropout", True),
    "Wav2Vec2BertSelfAttention": _Adapter("W2vBertAttention", ("forward",), "dropout.p", True),
    "WavLMAttention": _Adapter(
        "WavLMAttention", ("forward", "compute_bias", "torch_multi_head_self_attention"), "dropout", False
    ),
}


class TransformersSpeech(Transformers):
    def recognises(self, module: nn.Module) -> bool:
        if not _has_bias(module):
            return False
        adapter = _adapter(module)
        if not adapter.is_routed or library_class(module, "attnlayers", adapter.mixin):
            return True
        # With an override, routing still converts the module faithfully, on its own dense bias.
        return not overrides(module, _stock_class(module), *adapter.replaced)

    def refusals(self, module: nn.Module) -> list[str]:
        adapter = _adapter(module)
        reasons = overrides(module, _stock_class(module), *adapter.replaced)
        try:
            rate = operator.attrgetter(adapter.dropout)(module)
        except AttributeError:
            rate = None
        if rate is None or rate >= 1:
            reasons.append(f"its {adapter.dropout} must be below 1, got {rate}")
        return reasons + (super().refusals(module) if adapter.is_routed else [])

    def apply(self, modules: list[nn.Module]) -> None:
        from . import _speech_attention

        for module in modules:
            adopt(module, getattr(_speech_attention, _adapter(module).mixin))

    def adjust_surroundings(self, model: nn.Module) -> None:
        if any(self.recognises(module) and _adapter(module).is_routed for module in unskipped(model)):
            super().adjust_surroundings(model)

    def add_hooks(self, model: nn.Module) -> None:
        for module in unskipped(model):
            # Release 0.1 only routed these, which left them the stock `forward` and its dense bias.
            if isinstance(module, Converted) and self.recognises(module) and not self.refusals(module):
                self.apply([module])
            elif isinstance(module, Converted) and _has_bias(module) and not self.recognises(module):
                name = type(module).__name__
                warnings.warn(
                    f"this {name} overrides its own attention, so it keeps its dense position bias", stacklevel=1
                )
            is_wavlm = library_class(module, "transformers", "WavLMEncoder", "WavLMEncoderStableLayerNorm")
            if is_wavlm and all(isinstance(part, Converted) for part in module.modules() if _has_bias(part)):
                from ._speech_attention import join_wavlm_layers

                join_wavlm_layers(module)


def _has_bias(module: nn.Module) -> bool:
    """w2v-BERT with rotary positions or none builds no bias, so routing its own `forward` is enough."""
    kind = getattr(module, "position_embeddings_type", "relative")
    return _stock_class(module) is not None and kind in ("relative", "relative_key")


def _stock_class(module: nn.Module) -> Any:
    return library_class(module, "transformers", *_ADAPTERS)


def _adapter(module: nn.Module) -> _Adapter:
    return _ADAPTERS[_stock_class(module).__name__]

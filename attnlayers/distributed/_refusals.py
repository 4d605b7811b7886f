"""Finds every reason why a model cannot be parallelised, before anything in it changes."""

from collections.abc import Callable, Collection

from torch import nn

from ..backends import UnsupportedError
from ..layers import MultiHeadAttention
from ..layers._switch import Switchable, attention_layers


def check_layers(model: nn.Module, kind: str, refusals: Callable[[nn.Module], list[str]]) -> None:
    attention_layers(model)  # raises if there are none
    found: dict[str, list[str]] = {}
    for name, module in model.named_modules():
        if isinstance(module, Switchable) and not isinstance(module, MultiHeadAttention):
            reasons = ["only attnlayers' own layers can be, not converted ones or attnlayers.interop's"]
        else:
            reasons = refusals(module)
        for reason in reasons:
            found.setdefault(f"({type(module).__name__}): {reason}", []).append(name or "the model")
    if found:
        listed = "".join(f"\n  - {', '.join(names)} {reason}" for reason, names in found.items())
        raise UnsupportedError(f"cannot make this {type(model).__name__} {kind}, and it is unchanged:{listed}")


def overridden(layer: MultiHeadAttention, known: Collection[type]) -> list[str]:
    """The layer's methods that none of the `known` classes wrote. They may need other ranks' tokens or heads."""
    names = ("forward", "project", "attend")
    return [name for name in names if all(getattr(type(layer), name) is not getattr(cls, name) for cls in known)]

"""Our backends in another library's model, in place."""

from typing import TypeVar

from torch import nn

from .._checks import describe
from ..backends import UnsupportedError
from ..backends._registry import check_backend_name
from ..layers._switch import Switchable, set_backend
from ._conformer import NemoConformer
from ._family import Converted, Family
from ._nemo_transformer import NemoTransformer
from ._speech import TransformersSpeech
from ._torch_nn import TorchNn
from ._transformers import Transformers

Model = TypeVar("Model", bound=nn.Module)

# The first that recognises a module gets it.
_FAMILIES: tuple[Family, ...] = (TorchNn(), NemoTransformer(), NemoConformer(), TransformersSpeech(), Transformers())


def convert(model: Model, backend: str = "auto") -> Model:
    """Makes the torch.nn, NeMo and transformers attention inside `model` run on `backend`, and returns `model`.

    Calls, masks, `state_dict` keys, hooks and the parameter objects stay as they are. Converting again switches the
    backend. If any module cannot be converted faithfully, `UnsupportedError` names it and nothing changes.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {describe(model)}")
    check_backend_name(backend)
    found = _convertible_modules(model)
    holds_ours = any(isinstance(module, Switchable) for module in model.modules())
    if not found and not holds_ours:
        raise UnsupportedError(f"this {type(model).__name__} holds no torch.nn, NeMo or transformers attention")
    if holds_ours:
        set_backend(model, backend)  # first, since a subclass of our layers may refuse
    for family, modules in found.items():
        family.apply(modules)
        family.adjust_surroundings(model)
    set_backend(model, backend)
    for family in _FAMILIES:
        family.add_hooks(model)
    return model


def _convertible_modules(model: nn.Module) -> dict[Family, list[nn.Module]]:
    found: dict[Family, list[nn.Module]] = {}
    refused: dict[tuple[str, str], list[str]] = {}
    for name, module in model.named_modules():
        if isinstance(module, (Converted, Switchable)):
            continue
        if family := next((family for family in _FAMILIES if family.recognises(module)), None):
            found.setdefault(family, []).append(module)
            for reason in family.refusals(module):
                refused.setdefault((type(module).__name__, reason), []).append(name or "the model")
    if refused:
        listed = "".join(f"\n  - {_some(names)} ({kind}): {reason}" for (kind, reason), names in refused.items())
        raise UnsupportedError(f"cannot convert this {type(model).__name__}, which is unchanged:{listed}")
    return found


def _some(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"

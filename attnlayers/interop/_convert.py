"""Our backends in another library's model, in place, and back."""

from typing import TypeVar

from torch import nn

from .._checks import describe
from .._torch_private import remove_call_hooks
from ..backends import UnsupportedError
from ..backends._registry import check_backend_name
from ..layers._switch import Switchable, set_backend
from ._conformer import NemoConformer
from ._family import Converted, Family, disown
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
    check_model(model)
    check_backend_name(backend)
    if refusals := conversion_refusals(model):
        listed = "".join(f"\n  - {refusal}" for refusal in refusals)
        raise UnsupportedError(f"cannot convert this {type(model).__name__}, which is unchanged:{listed}")
    if any(isinstance(module, Switchable) for module in model.modules()):
        set_backend(model, backend)  # first, since a subclass of our layers may refuse
    elif not any(map(family_of, model.modules())):
        raise UnsupportedError(f"this {type(model).__name__} holds no torch.nn, NeMo or transformers attention")
    convert_the_rest(model)
    set_backend(model, backend)
    return model


def restore(model: Model) -> Model:
    """Undoes `convert` and `optimize`, in place, and returns `model`. The weights stay as they are now."""
    check_model(model)
    for family in _FAMILIES:
        family.restore_surroundings(model)
    for module in model.modules():
        remove_call_hooks(module, _is_ours)
        disown(module)
    return model


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {describe(model)}")


def family_of(module: nn.Module) -> Family | None:
    """Of attention that is not converted yet."""
    if isinstance(module, (Converted, Switchable)):
        return None
    return next((family for family in _FAMILIES if family.recognises(module)), None)


def conversion_refusals(model: nn.Module) -> list[str]:
    refused: dict[tuple[str, str], list[str]] = {}
    for name, module in model.named_modules():
        if family := family_of(module):
            for reason in family.refusals(module):
                refused.setdefault((type(module).__name__, reason), []).append(name or "the model")
    return [f"{some_of(names)} ({kind}): {reason}" for (kind, reason), names in refused.items()]


def convert_the_rest(model: nn.Module) -> None:
    """For a model with no refusal. What was converted before keeps its backend."""
    found: dict[Family, list[nn.Module]] = {}
    for module in model.modules():
        if family := family_of(module):
            found.setdefault(family, []).append(module)
    for family, modules in found.items():
        family.apply(modules)
        family.adjust_surroundings(model)
    for family in _FAMILIES:
        family.add_hooks(model)


def some_of(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"


def _is_ours(hook: object) -> bool:
    return (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith(f"{__package__}.")

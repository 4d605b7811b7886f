"""Our backends in another library's model, in place, and back."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from torch import nn

from .._checks import checked_skip, describe, is_named_by
from .._torch_private import remove_call_hooks
from ..backends import UnsupportedError
from ..backends._registry import check_backend_name
from ..layers._switch import Switchable, set_backend
from . import _converters
from ._code import looks_like_attention
from ._conformer import NemoConformer
from ._espnet import Espnet
from ._family import SKIPPED, Converted, Family, disown, unskipped
from ._nemo_transformer import NemoTransformer
from ._sdpa_callers import SdpaCallers
from ._speech import TransformersSpeech
from ._speechbrain import SpeechBrain
from ._torch_nn import TorchNn
from ._transformers import Transformers

Model = TypeVar("Model", bound=nn.Module)

# The first that recognises a module gets it.
_FAMILIES: tuple[Family, ...] = (
    *(TorchNn(), NemoTransformer(), NemoConformer(), Espnet(), SpeechBrain()),
    *(TransformersSpeech(), SdpaCallers(), Transformers()),
)


def convert(model: Model, backend: str = "auto", *, skip: str | Iterable[str] = ()) -> Model:
    """Makes the attention inside `model` run on `backend`, and returns `model`.

    Calls, masks, `state_dict` keys, hooks and the parameter objects stay as they are. Converting again switches the
    backend. If a torch.nn, NeMo or transformers module cannot be converted faithfully, `UnsupportedError` names it and
    nothing changes. Any other module that looks like attention and cannot be is left as it is, with a warning.

    Args:
        backend: "auto", or the backend that must run every call.
        skip: modules to leave as they are, with all inside them: parts of their dotted names, with `*` for anything.
    """
    check_model(model)
    check_backend_name(backend)
    with contextlib.ExitStack() as undo:
        _mark_skipped(model, checked_skip(model, skip), undo)
        for module in unskipped(model):
            if cls := _converters.registered_class(module):
                undo.callback(_converters.replace(module, cls))
        if refusals := conversion_refusals(model):
            raise UnsupportedError(f"cannot convert this {type(model).__name__}, which is unchanged:{_list(refusals)}")
        left = grouped(model, lambda module: [] if SKIPPED in vars(module) else why_left(module))
        if any(isinstance(module, Switchable) for module in unskipped(model)):
            _switch(model, backend)  # first, since a subclass of our layers may refuse
        elif not any(_convertible(model)):
            others = f", other than these:{_list(left)}" if left else ", other than any that were skipped" * bool(skip)
            raise UnsupportedError(f"this {type(model).__name__} holds no attention that convert knows{others}")
        if left:  # before any lasting change, since a warning may be an error
            warnings.warn(
                f"convert leaves these modules as they are; name them in skip to silence this:{_list(left)}",
                stacklevel=2,
            )
        undo.pop_all()
    convert_the_rest(model)
    _switch(model, backend)
    return model


def restore(model: Model) -> Model:
    """Undoes `convert` and `optimize`, in place, and returns `model`. The weights stay as they are now."""
    check_model(model)
    reason = "a registered converter replaced it, and its weights are not those of the module that it was"
    if lost := grouped(model, lambda module: [] if _converters.can_put_back(module) else [reason]):
        raise UnsupportedError(f"cannot restore this {type(model).__name__}, which is unchanged:{_list(lost)}")
    for module in model.modules():
        _converters.put_back(module)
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


def why_left(module: nn.Module) -> list[str]:
    """For what looks like attention and cannot be converted, but does not stop `convert`."""
    if isinstance(module, (Converted, Switchable)) or _converters.is_settled(module):
        return []
    if family := family_of(module):
        return [] if family.is_strict else family.refusals(module)
    if "Attention" in getattr(module, "original_name", ""):
        return ["it is TorchScript; convert the model that it was made from"]
    if _converters.registered_class(module) or not looks_like_attention(module):
        return []
    return ["it computes attention itself; register_converter can replace it"]


def conversion_refusals(model: nn.Module) -> list[str]:
    def refusals(module: nn.Module) -> list[str]:
        family = None if SKIPPED in vars(module) else family_of(module)
        return family.refusals(module) if family is not None and family.is_strict else []

    return grouped(model, refusals)


def convert_the_rest(model: nn.Module) -> None:
    """For a model with no refusal. What was converted before keeps its backend."""
    found: dict[Family, list[nn.Module]] = {}
    for family, module in _convertible(model):
        found.setdefault(family, []).append(module)
    for family, modules in found.items():
        family.apply(modules)
        family.adjust_surroundings(model)
    for family in _FAMILIES:
        family.add_hooks(model)


def grouped(model: nn.Module, remarks_on: Callable[[nn.Module], list[str]]) -> list[str]:
    """A line for each class and remark, which names the modules."""
    groups: dict[tuple[str, str], list[str]] = {}
    for name, module in model.named_modules():
        for remark in remarks_on(module):
            groups.setdefault((type(module).__name__, remark), []).append(name or "the model")
    return [f"{_some_of(names)} ({kind}): {remark}" for (kind, remark), names in groups.items()]


def _convertible(model: nn.Module) -> Iterator[tuple[Family, nn.Module]]:
    for module in unskipped(model):
        if (family := family_of(module)) and (family.is_strict or not family.refusals(module)):
            yield family, module


def _mark_skipped(model: nn.Module, patterns: list[str], undo: contextlib.ExitStack) -> None:
    def mark(skipped: set[nn.Module]) -> None:
        for module in model.modules():
            vars(module).pop(SKIPPED, None)
        for module in skipped:
            vars(module)[SKIPPED] = True

    undo.callback(mark, {module for module in model.modules() if SKIPPED in vars(module)})
    places = model.named_modules(remove_duplicate=False) if patterns else ()
    mark({module for name, module in places if any(is_named_by(pattern, name) for pattern in patterns)})


def _switch(model: nn.Module, backend: str) -> None:
    set_backend(nn.ModuleList(module for module in unskipped(model) if isinstance(module, Switchable)), backend)


def _some_of(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"


def _list(lines: list[str]) -> str:
    return "".join(f"\n  - {line}" for line in lines)


def _is_ours(hook: object) -> bool:
    return (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith(f"{__package__}.")

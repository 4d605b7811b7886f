"""Users' own converters. A module takes on its replacement's class and contents, and so stays the same object."""

from collections.abc import Callable
from itertools import chain
from typing import Any, TypeVar

from torch import nn

from .._checks import describe, is_overridden
from .._torch_private import share_call_hooks
from ..layers._switch import Switchable
from ._family import OURS

Module = TypeVar("Module", bound=nn.Module)

_BEFORE = f"{OURS}before"  # on a replaced module, what it was; None if that has other weights
_IS_FORMER = f"{OURS}is_former"  # on what it was, which may now sit inside it
_CONVERTERS: dict[type, Callable[[Any], nn.Module]] = {}


def register_converter(cls: type[Module], function: Callable[[Module], nn.Module]) -> None:
    """Makes `convert` replace each module of class `cls` with `function(module)`, ahead of its own adapters.

    The result must be, or hold, one of our layers or a converted module, and takes the module's calls and hooks.
    If it holds the module's own parameters and buffers and no others, `restore` can undo the replacement.
    """
    if not isinstance(cls, type) or not issubclass(cls, nn.Module) or issubclass(cls, Switchable):
        raise TypeError(f"cls must be a subclass of torch.nn.Module that is not one of our layers, got {describe(cls)}")
    if not callable(function):
        raise TypeError(f"function must take a module and return its replacement, got {describe(function)}")
    _CONVERTERS[cls] = function


def is_settled(module: nn.Module) -> bool:
    """Whether a converter has made it, or was given it."""
    return _BEFORE in vars(module) or _IS_FORMER in vars(module)


def registered_class(module: nn.Module) -> type | None:
    """A subclass with a `forward` of its own needs a converter of its own."""
    cls = next((base for base in type(module).__mro__ if base in _CONVERTERS), None)
    if cls is None or is_settled(module) or isinstance(module, Switchable) or is_overridden(module, cls, "forward"):
        return None
    return cls


def replace(module: nn.Module, cls: type) -> Callable[[], None]:
    """Returns what undoes it."""
    kind, contents, former = type(module), vars(module), _shallow_copy(module)
    vars(former)[_IS_FORMER] = True
    given = _shallow_copy(former)
    share_call_hooks(nn.Module(), given)  # it may end up inside its replacement, which runs them
    made = _CONVERTERS[cls](given)
    if not isinstance(made, nn.Module) or not any(isinstance(part, Switchable) for part in made.modules()):
        raise TypeError(
            f"the converter of {cls.__name__} must return a module that is or holds one of our layers, "
            f"or a converted module; got {describe(made)}"
        )
    kept = set(module.modules())
    for part in made.modules():
        if part not in kept:
            part.training = module.training
    share_call_hooks(module, made)
    vars(made)[_BEFORE] = former if _tensors(made) == _tensors(module) else None
    _become(module, type(made), vars(made))
    return lambda: _become(module, kind, contents)


def can_put_back(module: nn.Module) -> bool:
    former = vars(module).get(_BEFORE, module)
    return former is module or (former is not None and _tensors(former) == _tensors(module))


def put_back(module: nn.Module) -> None:
    if (former := vars(module).get(_BEFORE)) is not None:
        former.training = module.training
        _become(module, type(former), vars(former))


def _shallow_copy(module: nn.Module) -> nn.Module:
    """With tables of its own, so that a converter that fails half-way has changed nothing."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module))
    vars(copy).update({name: vars(module)[name].copy() for name in ("_parameters", "_buffers", "_modules")})
    return copy


def _become(module: nn.Module, cls: type, contents: dict[str, Any]) -> None:
    object.__setattr__(module, "__class__", cls)
    object.__setattr__(module, "__dict__", contents)


def _tensors(module: nn.Module) -> set[int]:
    return set(map(id, chain(module.parameters(), module.buffers())))

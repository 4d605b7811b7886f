"""What `convert` needs to know about one library's modules, and the means to change them in place."""

import abc
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from .._checks import is_overridden

OURS = "_attnlayers_"
RUNNER = f"{OURS}runner"  # the attribute that an optimised stack has
SKIPPED = f"{OURS}skipped"  # and a module that the last `convert` was told to skip


class Family(abc.ABC):
    """`convert` shows a family every module, parents first, and applies nothing until no module is refused."""

    is_strict = True  # whether a refusal stops `convert`. Otherwise it leaves that module, and warns

    @abc.abstractmethod
    def recognises(self, module: nn.Module) -> bool:
        """Whether the module is this family's business, convertible or not. `convert` skips `Converted` ones."""

    @abc.abstractmethod
    def refusals(self, module: nn.Module) -> list[str]:
        """Every reason why a recognised module cannot be converted faithfully. `convert` adds the module's name."""

    @abc.abstractmethod
    def apply(self, modules: list[nn.Module]) -> None:
        """Converts all the recognised modules, and must not fail. `convert` sets their backends afterwards."""

    def adjust_surroundings(self, model: nn.Module) -> None:  # noqa: B027
        """After `apply`, changes what else in the model would lead around the converted modules."""

    def add_hooks(self, model: nn.Module) -> None:  # noqa: B027
        """Adds what is missing, at the end of every `convert`: the attention may have been converted before."""

    def restore_surroundings(self, model: nn.Module) -> None:  # noqa: B027
        """Undoes `adjust_surroundings`. `restore` itself removes our hooks, and attributes that begin with `OURS`."""


class Converted(nn.Module):
    """Base of the mixins that `adopt` puts in front of another library's class. Their `__init__` never runs."""

    _made_from: tuple[type, type]

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Pickle finds classes by name, and this one was made at run time.
        if "_made_from" not in vars(type(self)):
            return super().__reduce_ex__(protocol)
        return _blank, self._made_from, self.__getstate__()


def unskipped(model: nn.Module) -> Iterator[nn.Module]:
    return (module for module in model.modules() if SKIPPED not in vars(module))


def adopt(module: nn.Module, mixin: type) -> None:
    """Gives the module the mixin's methods. It stays the same object, with its class's name, parameters and hooks."""
    _change_class(module, lambda cls: _mixed(mixin, original_class(cls)))


def disown(module: nn.Module) -> None:
    """Gives the module its own class back, and drops what we kept on it."""
    names = [name for name in vars(module) if name.startswith(OURS)]
    if isinstance(module, Converted):
        names += [name for name in ("_backend", "_hands_on_table") if name in vars(module)]
        _change_class(module, original_class)
    for name in names:
        del vars(module)[name]


def _change_class(module: nn.Module, change: Callable[[type], type]) -> None:
    cls: type = type(module)
    if parametrize.is_parametrized(module):  # whose class torch expects to find on top
        module.__class__ = type(cls.__name__, (change(cls.__bases__[0]),), dict(vars(cls)))
    else:
        module.__class__ = change(cls)


def original_class(cls: type) -> type:
    """A new mixin takes the place of an earlier one."""
    return vars(cls).get("_made_from", (None, cls))[1]


@functools.cache
def _mixed(mixin: type, original: type) -> type:
    # transformers looks up what a model can record by its class's full name.
    home = original.__module__ if hasattr(original, "_can_record_outputs") else __name__
    return type(original.__name__, (mixin, original), {"_made_from": (mixin, original), "__module__": home})


def _blank(mixin: type, original: type) -> nn.Module:
    return object.__new__(_mixed(mixin, original))


def overrides(module: nn.Module, cls: type, *methods: str) -> list[str]:
    """A refusal for each of the class's methods that a subclass or the instance has replaced."""
    return [
        f"its {name} is not {cls.__name__}'s own, so converting would drop what it does"
        for name in methods
        if is_overridden(module, cls, name)
    ]

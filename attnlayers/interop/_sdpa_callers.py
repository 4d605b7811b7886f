"""Any module that calls torch's SDPA. While the methods that do so run, their thread's calls come to us."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..layers._switch import Switchable
from ._code import holds_caller_of_sdpa, methods_calling_sdpa, words_of
from ._family import Converted, Family, adopt
from ._transformers_arguments import INTERFACE
from .sdpa import _run_by

_OUR_NAMES = ("backend", "_backend", "_attention")


class _Routing(TorchFunctionMode):
    def __init__(self, module: "SdpaCaller") -> None:
        super().__init__()
        self.module = module

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not F.scaled_dot_product_attention:
            return func(*args, **kwargs)
        if self.module.backend == "auto" and any(map(_needs_torch, (*args, *kwargs.values()))):
            return func(*args, **kwargs)
        if not torch.compiler.is_compiling():
            vars(self.module)["_attnlayers_calls"] = self.module._attnlayers_calls + 1
        return _run_by(self.module._attention, *args, **kwargs, backend=self.module.backend)


def _needs_torch(argument: Any) -> bool:
    return type(argument).__name__ in ("DTensor", "ModelMask") or (isinstance(argument, Tensor) and argument.is_nested)


class SdpaCaller(Converted, Switchable):
    _attnlayers_calls = 0

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "_made_from" in vars(cls):
            for name in _entries(cls._made_from[1]):
                setattr(cls, name, _routed(getattr(cls, name)))
            cls.forward = _checked(cls.forward)


def _entries(cls: type) -> frozenset[str]:
    """The mode slows every torch function down a little, so it covers no more than it must."""
    names = methods_calling_sdpa(cls)
    know_their_module = all(inspect.isfunction(inspect.getattr_static(cls, name)) for name in names)
    return names if names and know_their_module else frozenset(["forward"])


def _routed(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def routed(self: SdpaCaller, *args: Any, **kwargs: Any) -> Any:
        with _Routing(self):
            return method(self, *args, **kwargs)

    return routed


def _checked(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Many such modules have a switch that leads around SDPA."""

    @functools.wraps(forward)
    def checked(self: SdpaCaller, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return forward(self, *args, **kwargs)
        before, result = self._attnlayers_calls, forward(self, *args, **kwargs)
        if self._attnlayers_calls == before:
            warnings.warn(
                f"this converted {type(self).__name__} made no call to torch's scaled_dot_product_attention "
                "with plain tensors, so its attention did not run on attnlayers",
                stacklevel=1,
            )
        return result

    return checked


def _calls_sdpa(module: nn.Module) -> bool:
    cls: type = type(module)
    return bool(methods_calling_sdpa(cls)) or holds_caller_of_sdpa(module)


class SdpaCallers(Family):
    is_strict = False

    def recognises(self, module: nn.Module) -> bool:
        # A transformers module that reads its implementation's name may choose another way by it.
        cls: type = type(module)
        return _calls_sdpa(module) and words_of(cls).isdisjoint((INTERFACE, "_attn_implementation"))

    def refusals(self, module: nn.Module) -> list[str]:
        cls: type = type(module)
        reasons = [f"its {name} was replaced on the instance" for name in _entries(cls) if name in vars(module)]
        reasons += [f"it has its own attribute {name!r}" for name in _OUR_NAMES if hasattr(module, name)]
        inner = (part for part in module.modules() if part is not module and _calls_sdpa(part))
        if (part := next(inner, None)) is not None:
            reasons.append(f"it calls torch's SDPA itself, and so does the {type(part).__name__} inside it")
        return reasons

    def apply(self, modules: list[nn.Module]) -> None:
        for module in modules:
            adopt(module, SdpaCaller)

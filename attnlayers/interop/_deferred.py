"""Attention weights that a library always hands out and its callers seldom read."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._torch_private import is_watched


class _Deferred(Tensor):
    """Every torch function and attribute gets the real tensor in its place."""

    _compute: Callable[[], Tensor] | None
    _value: Tensor

    def as_tensor(self) -> Tensor:
        if (compute := self._compute) is not None:
            self._value, self._compute = compute(), None
        return self._value

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return call_on_tensors(func, args, kwargs, _Deferred)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_tensor().__reduce_ex__(protocol)


def call_on_tensors(func: Callable, args: Any, kwargs: Any, stand_in: Any) -> Any:
    """With `as_tensor()` in place of each argument of that class."""
    return func(*_real(args, stand_in), **{name: _real(value, stand_in) for name, value in (kwargs or {}).items()})


def _real(value: Any, stand_in: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_real(part, stand_in) for part in value)
    return value.as_tensor() if isinstance(value, stand_in) else value


def deferred(compute: Callable[[], Tensor]) -> Tensor:
    """Its result, which is computed at the first use. A graph holds it at once, or drops it if it is unused."""
    if is_watched():
        return compute()
    result = torch.tensor(torch.nan).as_subclass(_Deferred)  # NaN for code that looks past `__torch_function__`
    has_grad = torch.is_grad_enabled()

    def in_its_mode() -> Tensor:
        with torch.set_grad_enabled(has_grad):
            return compute()

    result._compute = in_its_mode
    return result

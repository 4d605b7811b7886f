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

    def _computed(self) -> Tensor:
        if (compute := self._compute) is not None:
            self._value, self._compute = compute(), None
        return self._value

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*_real(args), **{name: _real(value) for name, value in (kwargs or {}).items()})

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._computed().__reduce_ex__(protocol)


def _real(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_real, value))
    return value._computed() if isinstance(value, _Deferred) else value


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

"""A subclass may predate an option. Its override must then reach our own method, or the option would do nothing."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from ..backends import UnsupportedError

Result = TypeVar("Result")


class _Reached(threading.local):
    def __init__(self) -> None:
        # In a dict, since torch.compile loses writes to a thread-local's attributes.
        self.methods = {"attend": False, "frequencies": False, "forward": False}


_reached = _Reached()


def note_reached(method: str, is_reached: bool = True) -> None:
    _reached.methods[method] = is_reached


def check_reached(module: Any, method: str, options: str) -> None:
    if not _reached.methods[method]:
        name = type(module).__name__
        raise UnsupportedError(f"{options} would be dropped, since this {name} never calls super().{method}")


def reaching(module: Any, method: str, options: str, run: Callable[[], Result]) -> Result:
    """`run()`, which must call our own `method`."""
    note_reached(method, False)
    result = run()
    check_reached(module, method, options)
    return result

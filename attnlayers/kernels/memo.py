"""A bounded cache for the per-call path."""

from typing import Any, TypeVar

T = TypeVar("T")


class Memo(dict[Any, T]):
    """It starts afresh when it is full, so that a hit is a plain lookup."""

    def __init__(self, room: int) -> None:
        self.room = room

    def keep(self, key: Any, value: T) -> None:
        if len(self) >= self.room:
            self.clear()
        self[key] = value

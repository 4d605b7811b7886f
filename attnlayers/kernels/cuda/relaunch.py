"""Repeats a launch on other tensors of the same layout. Planning one takes longer than a small kernel runs."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor

from . import params

T = TypeVar("T")


class Memo(dict[Any, T]):
    """A cache that starts afresh when it is full, so that a hit is a plain lookup."""

    def __init__(self, room: int) -> None:
        self.room = room

    def keep(self, key: Any, value: T) -> None:
        if len(self) >= self.room:
            self.clear()
        self[key] = value


def layouts(values: Sequence[Any]) -> tuple[Any, ...]:
    """All that a plan may depend on, apart from the device and the alignment."""
    return tuple([(v.shape, v.stride(), v.dtype) if isinstance(v, Tensor) else v for v in values])


class Launch:
    """A launch whose addresses are filled in from a row of values. It keeps no tensor alive.

    `sources` says, for each address in `record`, which of the `values` it points into.
    `maps` make the tensor maps at its start from the first values' addresses.
    """

    def __init__(
        self,
        launcher: Callable[[bytes], None],
        record: params.Record,
        fields: Sequence[Any],
        values: Sequence[Any],
        sources: Sequence[int],
        maps: Sequence[Callable[[int], bytes]] = (),
    ) -> None:
        packed, map_bytes = record.pack(*fields), len(maps) * params.MAP.size
        self.launcher, self.maps, self.fields = launcher, list(enumerate(maps)), packed[map_bytes:]
        words = memoryview(packed).cast("Q")
        self.addresses = [
            (word - map_bytes // 8, source, words[word] - values[source].data_ptr())
            for word, source in zip(record.address_words, sources, strict=True)
            if words[word]
        ]

    def __call__(self, values: Sequence[Any]) -> None:
        fields = bytearray(self.fields)
        words = memoryview(fields).cast("Q")
        for word, source, offset in self.addresses:
            words[word] = values[source].data_ptr() + offset
        parts: list[Any] = [describe(values[source].data_ptr()) for source, describe in self.maps]
        parts.append(fields)
        self.launcher(b"".join(parts))

"""Masks over a cache's slots. `mask & CacheSlots` lowers to intervals, like any other mask."""

import torch
from torch import Tensor

from ._base import Dense, Mask, Union, lower_all
from ._lengths import Padding
from ._lowered import Extent, LoweredMask, Span
from ._positions import Causal, Chunked, Global, Positional, Window, placed


class CacheSlots(Mask):
    """Hides the unfilled slots, and gives every mask that it is joined with the queries' positions.

    Args:
        offset: the slot that lines up with query 0.
        position: query 0's absolute position; it differs from `offset` only in a rolling cache.
        filled: the slots and the queries that hold tokens.
        paddings: the masks that `filled` stands for; None if `Padding` keeps its usual meaning.
        history: how many earlier tokens a rolling cache keeps.
        one_token: whether the step has one token, so that no filled slot lies ahead of query 0.
    """

    _is_frame = _is_binding = True
    one_token = False  # for pickles that lack it

    def __init__(
        self,
        offset: int | Tensor,
        position: int | Tensor,
        filled: LoweredMask,
        paddings: list[Padding] | None = None,
        history: int | None = None,
        *,
        one_token: bool = False,
    ) -> None:
        self.offset, self.position, self.filled = offset, position, filled
        self.paddings, self.history, self.one_token = paddings, history, one_token
        self._seen: dict[tuple, LoweredMask] = {}

    def _lower(self, extent: Extent) -> LoweredMask:
        return self._lower_joined([], extent)

    def _lower_joined(self, parts: list[Mask], extent: Extent) -> LoweredMask:
        if torch.compiler.is_compiling() or any(isinstance(part, (Dense, Union)) for part in parts):
            return self._intersection(parts, extent)
        # The layers of a stack share one lowering, and so its launches. An inference tensor cannot serve backward.
        key = (extent, torch.is_inference_mode_enabled(), *parts)
        if key not in self._seen:
            self._seen[key] = self._intersection(parts, extent)
        return self._seen[key]

    def _intersection(self, parts: list[Mask], extent: Extent) -> LoweredMask:
        self._check_parts(parts)
        return lower_all(parts, extent, self._lower_part, self.filled)

    def _check_parts(self, parts: list[Mask]) -> None:
        for leaf in [leaf for part in parts for leaf in part._leaves()]:
            if not isinstance(leaf, (Positional, Padding, Dense)):
                raise ValueError(
                    f"a {type(leaf).__name__} mask cannot be used with cache=, which takes Causal, Window, Chunked, "
                    "Global, Padding and bool tensors"
                )
            if self.history is not None and isinstance(leaf, Global):
                raise ValueError("a rolling cache forgets the first keys, which Global shows; use rolling=False")
        if self.history is not None:
            _check_history(parts, self.history)

    def _placed(self, offset: int | Tensor | None, extent: Extent) -> int | Tensor:
        """The slot that lines up with query 0, for a part with this offset."""
        if offset is None:
            return self.offset.unsqueeze(1) if isinstance(self.offset, Tensor) else self.offset
        if self.history is not None:
            raise ValueError(f"a rolling cache sets the offsets itself, so leave them None; got offset={offset!r}")
        return placed(offset, extent)

    def _lower_part(self, part: Mask, extent: Extent) -> LoweredMask | None:
        """None if the part hides no more than `filled` does."""
        if isinstance(part, Padding) and self.paddings is not None:
            if not any(part is padding for padding in self.paddings):
                raise ValueError("with cache=, give Padding to the outermost layer, which decides what is stored")
            return None
        if not isinstance(part, Positional):
            return part._lower(extent)
        if part.offset is not None:
            return part._lower_at(self._placed(part.offset, extent), extent)
        if self.one_token and extent.q_len == 1 and type(part) in (Causal, Window):
            behind, _ = part._reach()  # `filled` hides all that lies ahead
            if behind is None:
                return None
            assert isinstance(self.offset, Tensor)
            return LoweredMask(rows=Span((self.offset - min(behind, extent.k_len)).unsqueeze(1), None))
        if self.history is None or not isinstance(part, Chunked):
            return part._lower_at(self.offset, extent)
        # Chunks are fixed to absolute positions, which slide through the slots.
        shift = self.offset - self.position
        assert isinstance(shift, Tensor)
        rows = part._lower_at(self.position, extent).rows
        return LoweredMask(rows=Span(*(None if bound is None else bound + shift[:, None] for bound in rows)))

    def __repr__(self) -> str:
        return "<the filled slots of a KVCache>"


class PageSlots(CacheSlots):
    """The same for `attention`'s `key_lengths`: each sample's last query lines up with its last key."""

    paddings = history = None

    def __init__(self, lengths: Tensor, q_len: int) -> None:
        self.lengths, self.q_len, self.one_token = lengths, q_len, q_len == 1
        self.filled, self._seen = LoweredMask(keys=Span(None, lengths)), {}

    @property
    def offset(self) -> Tensor:  # type: ignore[override]
        """A launch, which most decoding steps do without."""
        return self.lengths - self.q_len

    def _check_parts(self, parts: list[Mask]) -> None:
        if any(part._is_frame for part in parts):
            raise ValueError("page_table cannot be used with the mask of a KVCache")

    def __repr__(self) -> str:
        return "<the keys within key_lengths>"


def _furthest_behind(parts: list[Mask]) -> int | None:
    """None is unlimited."""
    limits = []
    for part in parts:
        if isinstance(part, Positional) and (behind := part._reach()[0]) is not None:
            limits.append(behind)
        elif isinstance(part, Union):
            first, second = _furthest_behind(part.first._parts()), _furthest_behind(part.second._parts())
            limits += [] if first is None or second is None else [max(first, second)]
    return min(limits) if limits else None


def _check_history(parts: list[Mask], history: int) -> None:
    if (behind := _furthest_behind(parts)) is None:
        raise ValueError(
            "a rolling cache forgets old tokens, so the mask must hide them: "
            "add Window(left, 0) or Chunked(size, left_chunks)"
        )
    if behind > history:
        raise ValueError(f"the mask looks back {behind} tokens, but the rolling cache's capacity is {history}")

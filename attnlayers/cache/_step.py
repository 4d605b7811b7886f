"""One call's way through a cache, in order.

The outermost layer that gets the cache opens a step. The layers inside share its positions, slots and masks, and
nothing that they write counts until the step is committed, so a call that fails leaves the cache as it was.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..biases._base import AnyBias, parts_of, tensors_of
from ..masks import Mask
from ..masks._base import Dense, Intersection, as_mask
from ..masks._cached import CacheSlots
from ..masks._lowered import NO_MASK, LoweredMask, Span
from ..masks._modes import is_capturing
from ._kept import Pair
from ._memory import Recall
from ._room import reserve
from ._storage import Placement, Storage
from ._tokens import Positions, Tokens
from ._track import Track

OTHER_LAYERS = "with cache=, every call must run the same attention layers in the same way, or they would miss tokens"


class Step:
    def __init__(self, owner: nn.Module, track: Track, tokens: Tokens) -> None:
        """Checks that there is room, and works out where the tokens go."""
        self.owner, self.track, self.tokens, storage = owner, track, tokens, track.storage
        self.is_compiled = torch.compiler.is_compiling()
        self.is_captured = not self.is_compiled and is_capturing(track.lengths)
        if self.is_captured and track.is_new:
            raise ValueError("a cache's first call cannot be captured, since each replay would start it afresh")
        self.limit = None if storage is None else storage.limit
        # Only a graph gets past the check of the counts, and a compiled step cannot tell whether it is in one.
        self.may_overflow = self.limit is not None and (self.is_compiled or self.is_captured or track.may_replay)

        self.counts, before = reserve(track.counts, track.lengths, tokens.added_at_most(), tokens.count, self.limit)
        self.positions = Positions(tokens, before)
        self.placement = (
            None if storage is None else storage.place(tokens, self.positions, track.samples, self.may_overflow)
        )
        self.extended: dict[nn.Module, Pair] = {}
        self.recall: Recall | None = None
        self.memory_slots: CacheSlots | None = None
        self.shared: dict[Any, Any] = {}  # what the layers derive from the positions

    def check_tokens(self, key: Tensor) -> None:
        if key.shape[0] != self.tokens.batch or key.shape[2] != self.tokens.count:
            raise ValueError(
                f"with cache=, every layer must get the call's {self.tokens.batch} samples of {self.tokens.count} "
                f"tokens, got keys of shape {tuple(key.shape)}"
            )

    def extend(
        self, layer: nn.Module, query: Tensor, new: Pair, mask: Mask | Tensor | None, bias: AnyBias, whole: bool
    ) -> tuple[Tensor, Tensor, Mask]:
        """Adds a layer's new keys and values. Returns all of them, and the mask to attend to them with.

        `whole` asks for every slot, filled or not.
        """
        storage, placement = self._place_for(layer)
        mask = None if mask is None else as_mask(mask)
        whole = self._spans_the_slots(mask, bias) or whole
        trains = torch.is_grad_enabled() and _trains(layer, query, *new, *tensors_of(bias))
        key, value = self.extended[layer] = storage.extend(layer, new, placement, trains)
        slots = placement.slots
        if self.limit is not None:
            width = self.limit if whole or placement.used is None else placement.used
            key, value = key.narrow(2, 0, width), value.narrow(2, 0, width)
            if whole and slots.filled.keys.is_open():
                slots = CacheSlots(slots.offset, slots.position, LoweredMask(keys=Span(None, self.positions.after)), [])
        return key, value, slots if mask is None else Intersection(mask, slots)

    def after_earlier_frames(self, layer: nn.Module, frames: Tensor, count: int) -> Tensor:
        """Adds a convolution's (B, T, E) input. Returns it after the `count` frames before it, with 0 for no frame.

        They are stored as one head of keys, so they follow whatever is done to the cache.
        """
        storage, placement = self._place_for(layer)
        if self.limit is None and storage.capacity < count:
            raise ValueError(
                f"the convolution reads {count} earlier frames, but the rolling cache keeps {storage.capacity}"
            )
        keys = frames.unsqueeze(1)
        self.check_tokens(keys)
        trains = torch.is_grad_enabled() and _trains(layer, frames)
        self.extended[layer] = storage.extend(layer, (keys, keys[..., :0]), placement, trains)
        stored, name = self.extended[layer][0][:, 0], f"{count} earlier frames"
        if name not in self.shared:
            steps, offset = torch.arange(-count, self.tokens.count, device=frames.device), placement.slots.offset
            positions = self.positions.start.unsqueeze(1) + steps
            slots = (offset.unsqueeze(1) if isinstance(offset, Tensor) else offset) + steps
            exists = (positions >= 0) & (positions < self.positions.after.unsqueeze(1))
            self.shared[name] = slots.clamp(0, stored.shape[1] - 1), exists.unsqueeze(2)
        slots, exists = self.shared[name]
        return stored[self.track.samples, slots].where(exists, 0)

    def _place_for(self, layer: nn.Module) -> tuple[Storage, Placement]:
        storage, placement = self.track.storage, self.placement
        if storage is None or placement is None:
            raise ValueError("a cross-attention layer that is called on its own cannot store tokens in its cache")
        if layer in self.extended:
            raise ValueError("one attention layer ran twice in a call with cache=; each use needs a cache of its own")
        return storage, placement

    def _spans_the_slots(self, mask: Mask | None, bias: AnyBias) -> bool:
        planes = [] if mask is None else [("mask", part.visible) for part in mask._leaves() if isinstance(part, Dense)]
        spans = False
        for name, plane in planes + [("attn_bias", part) for part in parts_of(bias)]:
            if not isinstance(plane, Tensor) or plane.dim() < 2 or (plane.dim() == 4 and plane.shape[3] == 1):
                continue
            if self.limit is None or self.tokens.first is not None:
                cause = "a rolling cache" if self.limit is None else "cache= and left Padding"
                raise ValueError(f"a tensor {name} cannot be used with {cause}, since the keys move to other slots")
            if plane.shape[-1] != self.limit:
                raise ValueError(
                    f"with cache=, a tensor {name} needs a column for each of the cache's {self.limit} positions, "
                    f"got shape {tuple(plane.shape)}"
                )
            spans = True
        return spans

    def recalled(self, layer: nn.Module, query: Tensor, inputs: Pair, bias: AnyBias) -> Pair | None:
        """A cross-attention layer's keys and values; None if it has to project `inputs`, and `remember` them."""
        if self.recall is None:
            self.recall = Recall(self.owner, self.track.memories)
        return self.recall.heads(layer, inputs, torch.is_grad_enabled() and _trains(layer, query, *tensors_of(bias)))

    def remember(self, layer: nn.Module, inputs: Pair, heads: Pair) -> Pair:
        assert self.recall is not None
        return self.recall.remember(layer, inputs, heads, self.track.graph_reorders)

    def memory_mask(self, mask: Mask | Tensor | None) -> Mask:
        """The mask, with the queries' positions."""
        if self.memory_slots is None:
            self.memory_slots = CacheSlots(self.positions.start, self.positions.start, NO_MASK)
        return self.memory_slots if mask is None else Intersection(as_mask(mask), self.memory_slots)

    def flagged(self, out: Tensor) -> Tensor:
        """What cannot raise without waiting for the device comes out as NaN."""
        wrong = None if self.recall is None else self.recall.stale
        if self.may_overflow and self.limit is not None:
            full = self.positions.after > self.limit
            wrong = full if wrong is None else wrong | full
        return out if wrong is None else torch.where(wrong[:, None, None], torch.nan, out)

    def commit(self) -> None:
        track, layers = self.track, self.track.layers()
        if not track.is_new and (len(layers) != len(self.extended) or any(one not in self.extended for one in layers)):
            raise ValueError(OTHER_LAYERS)
        if self.recall is not None:
            self.recall.commit()
        if track.storage is not None and self.placement is not None:
            track.storage.keep(self.extended, self.placement)
        track.advance(self.positions.after, self.counts)
        if self.is_compiled or self.is_captured:
            track.may_replay, track.captured = True, None if self.is_compiled else track.addresses()


def _trains(layer: nn.Module, *inputs: Tensor | None) -> bool:
    """Whether backward may need the keys and values as they are now. A subclass can add weights to the scores."""
    return any(isinstance(t, Tensor) and t.requires_grad for t in inputs) or any(
        weight.requires_grad for weight in layer.parameters()
    )

"""The ways to store self-attention's keys and values: a class for each."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..masks._cached import CacheSlots
from ..masks._indices import is_readable
from ..masks._lowered import NO_MASK, LoweredMask, Span
from ..masks._modes import outside_inference_mode
from ._kept import Pair, Reordering, stored_pair
from ._tokens import Positions, Tokens, counting_from


class Placement(NamedTuple):
    """Where one step's tokens go. It is worked out once, and serves every layer."""

    slots: CacheSlots
    indices: tuple[Tensor | None, Tensor | None]  # the storage's own, from `place` to `extend` and `keep`
    used: int | None = None  # how many slots hold tokens, where the host can tell


class Storage:
    """The (B, heads, slots, head_dim) keys and values of the layers that share a step.

    A step calls `place`, `extend` for each layer, and `keep` if all went well. Until then, no stored token changes.
    """

    limit: int | None  # how many tokens a sample may reach; None if there is no end, and tokens move between slots

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.buffers: dict[nn.Module, Pair] = {}

    def place(self, tokens: Tokens, positions: Positions, samples: Tensor, may_overflow: bool) -> Placement:
        """`samples` is 0 to B - 1, as (B, 1)."""
        raise NotImplementedError

    def extend(self, layer: nn.Module, new: Pair, placement: Placement, trains: bool) -> Pair:
        """The layer's keys and values in every slot, with the new ones. If it `trains`, no later write reaches them."""
        raise NotImplementedError

    def keep(self, extended: dict[nn.Module, Pair], placement: Placement) -> None:
        """Stores what `extend` returned."""
        raise NotImplementedError

    def reorder(self, moved: Reordering) -> None:
        for layer, pair in self.buffers.items():
            self.buffers[layer] = moved.heads(pair)

    def _buffers_of(self, layer: nn.Module, new: Pair, slots: int) -> Pair:
        kept = self.buffers.get(layer)
        if kept is None:
            with outside_inference_mode():
                key, value = (t.new_zeros(t.shape[0], t.shape[1], slots, t.shape[3]) for t in new)
            return key, value
        if kept[0].dtype != new[0].dtype:
            raise TypeError(f"the cache holds {kept[0].dtype} keys, got {new[0].dtype}; make a new KVCache")
        return kept


class Fixed(Storage):
    """Position p is in slot p. A spare slot takes the padding, and whatever a replayed graph has no room for."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self.limit = capacity

    def place(self, tokens: Tokens, positions: Positions, samples: Tensor, may_overflow: bool) -> Placement:
        slot = positions.each
        if tokens.paddings:
            is_real = (slot >= positions.before.unsqueeze(1)) & (slot < positions.after.unsqueeze(1))
            slot = torch.where(is_real, slot, self.capacity)
        index = samples, slot.clamp(max=self.capacity) if may_overflow else slot
        used = None
        if is_readable(positions.after):
            lengths = positions.after.tolist()
            used = max(lengths, default=0)
            if not tokens.paddings and len(set(lengths)) == 1:
                offset = used - tokens.count
                return Placement(CacheSlots(offset, offset, NO_MASK, tokens.paddings), index, used)
        filled = LoweredMask(keys=Span(None, positions.after), queries=tokens.real.queries)
        slots = CacheSlots(positions.start, positions.start, filled, tokens.paddings, one_token=tokens.count == 1)
        return Placement(slots, index, used)

    def extend(self, layer: nn.Module, new: Pair, placement: Placement, trains: bool) -> Pair:
        key, value = self._buffers_of(layer, new, self.capacity + 1)
        if trains:
            key, value = key.clone(), value.clone()
        samples, slot = placement.indices
        key[samples, :, slot] = new[0].transpose(1, 2)
        value[samples, :, slot] = new[1].transpose(1, 2)
        return key, value

    def keep(self, extended: dict[nn.Module, Pair], placement: Placement) -> None:
        for layer, pair in extended.items():
            kept = self.buffers.get(layer)
            if kept is None and _is_lasting(pair):
                self.buffers[layer] = pair
            elif kept is None or kept[0] is not pair[0]:
                self.buffers[layer] = stored_pair(kept, pair)


class Rolling(Storage):
    """The latest tokens, with the newest in the last slot. A step's own follow them."""

    limit = None

    def place(self, tokens: Tokens, positions: Positions, samples: Tensor, may_overflow: bool) -> Placement:
        history, added, first = self.capacity, tokens.added, tokens.first
        keys = Span(history - positions.before, history + added if isinstance(added, Tensor) else None)
        filled = LoweredMask(keys=keys, queries=tokens.real.queries)
        offset = history if first is None else history - first
        # The real tokens must follow the history without a gap.
        real = None if first is None else counting_from(first, tokens.count).clamp(max=tokens.count - 1)
        latest = counting_from(added, history) if isinstance(added, Tensor) else None
        return Placement(CacheSlots(offset, positions.start, filled, tokens.paddings, history), (real, latest))

    def extend(self, layer: nn.Module, new: Pair, placement: Placement, trains: bool) -> Pair:
        key, value = self._buffers_of(layer, new, self.capacity)
        real, _ = placement.indices
        if real is not None:
            new = _at(new[0], real), _at(new[1], real)
        return torch.cat([key, new[0]], 2), torch.cat([value, new[1]], 2)

    def keep(self, extended: dict[nn.Module, Pair], placement: Placement) -> None:
        _, latest = placement.indices
        kept = {}
        for layer, pair in extended.items():  # all that may run out of memory comes before the first write
            key, value = (t[:, :, -self.capacity :] if latest is None else _at(t, latest) for t in pair)
            kept[layer] = key, value
        for layer, pair in kept.items():
            self.buffers[layer] = stored_pair(self.buffers.get(layer), pair)


def _is_lasting(pair: Pair) -> bool:
    """Whether a first call's buffers can be kept without a copy."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled():
        return False
    return not any(tensor.is_inference() or tensor.requires_grad for tensor in pair)


def _at(heads: Tensor, index: Tensor) -> Tensor:
    return heads.gather(2, index[:, None, :, None].expand(-1, heads.shape[1], -1, heads.shape[3]))

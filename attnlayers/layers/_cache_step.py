"""What a `KVCache` stores, and one call's way through it.

The outermost layer that gets the cache opens a step. The layers inside share its positions, slots and masks, and
nothing that they write counts until the step is committed, so a call that fails leaves the cache as it was.
"""

import torch
from torch import Tensor, nn

from ..masks import Mask, Padding
from ..masks._base import Dense, as_mask
from ..masks._cached import CacheSlots
from ..masks._indices import is_readable
from ..masks._lowered import Extent, LoweredMask, Span
from ..masks._modes import outside_inference_mode
from ._cache_room import reserve
from ._rotary import Positions

Pair = tuple[Tensor, Tensor]


def lasting_zeros(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
    """Zeros that can be written to both inside and outside inference mode."""
    with outside_inference_mode():
        return torch.zeros(shape, dtype=dtype or like.dtype, device=like.device)


def stored(kept: Tensor | None, new: Tensor) -> Tensor:
    """A copy of `new`, in `kept` if that fits, since a CUDA graph reads fixed addresses."""
    if kept is None or kept.shape != new.shape or kept.dtype != new.dtype:
        kept = lasting_zeros(new, new.shape)
    return kept.copy_(new.detach())


class Memory:
    """A cross-attention layer's keys and values, and the inputs that they were projected from."""

    def __init__(self, source: Pair, heads: Pair) -> None:
        self.source: Pair | None = source
        self.heads = heads
        self.reordered = False
        self.writes = _writes(source)

    def was_written_to(self, source: Pair) -> bool:
        """A deep copy of a tensor, which is another object, starts its count afresh."""
        pairs = zip(self.writes, _writes(source), strict=False)
        return any(then[0] == now[0] and then[1] != now[1] for then, now in pairs)


def _writes(source: Pair) -> list[tuple[int, int]]:
    """Each tensor's identity and count of writes, where torch keeps one and lets it be read."""
    return [] if torch.compiler.is_compiling() else [(id(t), 0 if t.is_inference() else t._version) for t in source]


class Track:
    """The state of one outermost layer: a stack, a block or an attention layer that the user calls."""

    def __init__(self, x: Tensor) -> None:
        self.lengths = lasting_zeros(x, (x.shape[0],), torch.int64)
        with outside_inference_mode():
            self.counts = torch.zeros(x.shape[0], dtype=torch.int64, device="cpu")  # never below the lengths
        self.buffers: dict[nn.Module, Pair] = {}
        self.memories: dict[nn.Module, Memory] = {}


def paddings_in(mask: Mask | Tensor | None) -> list[Padding]:
    return [] if mask is None else [part for part in as_mask(mask)._parts() if isinstance(part, Padding)]


def query_paddings(mask: Mask | Tensor | None) -> list[Padding]:
    """What a cross-attention mask says about the queries' padding."""
    return [Padding(part.query_lengths, side=part.side) for part in paddings_in(mask) if part.query_lengths is not None]


def real_tokens(paddings: list[Padding], x: Tensor) -> LoweredMask:
    lowered = LoweredMask()
    for padding in paddings:
        lowered = lowered.intersect(padding._lower(Extent(x.shape[0], None, x.shape[1], x.shape[1], x.device)))
    return lowered


class Step:
    def __init__(
        self, owner: nn.Module, track: Track, x: Tensor, paddings: list[Padding], capacity: int | None, rolling: bool
    ) -> None:
        """`capacity` is None if the owner stores no tokens, but only counts them."""
        self.owner, self.track, self.paddings = owner, track, paddings
        self.capacity, self.rolling = capacity, rolling
        self.batch, self.tokens = x.shape[0], x.shape[1]
        self.buffers: dict[nn.Module, Pair] = {}
        self.memories: dict[nn.Module, Memory] = {}
        self._positions: Positions | None = None
        self._index: Pair | None = None
        self._copied = False

        real = real_tokens(paddings, x)
        self.first = None if real.keys.start is None else real.keys.start.clamp(0, self.tokens)
        self.added: Tensor | int = self.tokens if real.keys.end is None else real.keys.end.clamp(0, self.tokens)
        if self.first is not None:
            self.added = (self.added - self.first).clamp(min=0)
        self.counts: Tensor | None = None
        if capacity is None or rolling:
            self.before = track.lengths.clone()
        else:
            given = paddings[0].key_lengths if paddings else None
            self.counts, self.before = reserve(track.counts, track.lengths, given, self.tokens, capacity)
        self.after = self.before + self.added
        self.position = self.before if self.first is None else self.before - self.first
        self.used: int | None = None  # how many slots to attend to, where the host can tell
        self.slots = self._rolling_slots(real.queries) if rolling else self._fixed_slots(real.queries)
        self.memory_slots = CacheSlots(self.position, self.position, LoweredMask())

    def _fixed_slots(self, queries: Span) -> CacheSlots:
        if is_readable(self.before):
            lengths = self.after.tolist()
            self.used = max(lengths, default=0)
            if not self.paddings and len(set(lengths)) == 1:
                offset = self.used - self.tokens
                return CacheSlots(offset, offset, LoweredMask(), self.paddings)
        filled = LoweredMask(keys=Span(None, self.after), queries=queries)
        return CacheSlots(self.position, self.position, filled, self.paddings)

    def _rolling_slots(self, queries: Span) -> CacheSlots:
        history = self.capacity or 0
        keys = Span(history - self.before, history + self.added if isinstance(self.added, Tensor) else None)
        offset = history if self.first is None else history - self.first
        return CacheSlots(offset, self.position, LoweredMask(keys=keys, queries=queries), self.paddings, history)

    def positions(self) -> Positions:
        if self._positions is None:
            self._positions = Positions(self._from(self.position, self.tokens))
        return self._positions

    def _from(self, start: Tensor, count: int) -> Tensor:
        return start[:, None] if count == 1 else start[:, None] + torch.arange(count, device=start.device)

    def check_tokens(self, key: Tensor) -> None:
        if key.shape[0] != self.batch or key.shape[2] != self.tokens:
            raise ValueError(
                f"with cache=, every layer must get the call's {self.batch} samples of {self.tokens} tokens, "
                f"got keys of shape {tuple(key.shape)}"
            )

    def extend(
        self, layer: nn.Module, query: Tensor, new: Pair, mask: Mask | Tensor | None, bias: Tensor | None, whole: bool
    ) -> tuple[Tensor, Tensor, Mask]:
        """Adds a layer's new keys and values. Returns all of them, and the mask to attend to them with.

        `whole` asks for every slot, filled or not.
        """
        assert self.capacity is not None
        whole = self._spans_the_slots(mask, bias) or whole
        kept = self._buffers_of(layer, new)
        slots = self.slots
        if self.rolling:
            key, value = self._joined(kept[0], new[0]), self._joined(kept[1], new[1])
            self.buffers[layer] = key, value
        else:
            if torch.is_grad_enabled() and any(isinstance(t, Tensor) and t.requires_grad for t in (query, *new, bias)):
                kept, self._copied = (kept[0].clone(), kept[1].clone()), True  # backward needs them as they are now
            if self._index is None:
                self._index = self._write_index()
            for buffer, heads in zip(kept, new, strict=True):
                buffer[self._index[0], :, self._index[1]] = heads.transpose(1, 2)
            self.buffers[layer] = kept
            width = self.capacity if whole or self.used is None else self.used
            key, value = kept[0][:, :, :width], kept[1][:, :, :width]
            if whole and slots.filled.keys.is_open():
                slots = CacheSlots(slots.offset, slots.position, LoweredMask(keys=Span(None, self.after)), [])
        return key, value, slots if mask is None else as_mask(mask) & slots

    def _spans_the_slots(self, mask: Mask | Tensor | None, bias: Tensor | None) -> bool:
        parts = [] if mask is None else as_mask(mask)._parts()
        planes = [("mask", part.visible) for part in parts if isinstance(part, Dense)]
        spans = False
        for name, plane in [*planes, ("attn_bias", bias)]:
            if not isinstance(plane, Tensor) or plane.dim() < 2 or (plane.dim() == 4 and plane.shape[3] == 1):
                continue
            if self.rolling or self.first is not None:
                cause = "a rolling cache" if self.rolling else "cache= and left Padding"
                raise ValueError(f"a tensor {name} cannot be used with {cause}, since the keys move to other slots")
            if plane.shape[-1] != self.capacity:
                raise ValueError(
                    f"with cache=, a tensor {name} needs a column for each of the cache's {self.capacity} positions, "
                    f"got shape {tuple(plane.shape)}"
                )
            spans = True
        return spans

    def _buffers_of(self, layer: nn.Module, new: Pair) -> Pair:
        assert self.capacity is not None
        if layer in self.buffers:
            raise ValueError("one attention layer ran twice in a call with cache=; each use needs a cache of its own")
        if layer not in self.track.buffers:
            # The spare slot of a fixed cache takes the padding, and whatever a replayed graph has no room for.
            slots = self.capacity if self.rolling else self.capacity + 1
            key, value = (lasting_zeros(t, (self.batch, t.shape[1], slots, t.shape[3])) for t in new)
            return key, value
        kept = self.track.buffers[layer]
        if kept[0].dtype != new[0].dtype:
            raise TypeError(f"the cache holds {kept[0].dtype} keys, got {new[0].dtype}; make a new KVCache")
        return kept

    def _write_index(self) -> Pair:
        assert self.capacity is not None
        slots = self.positions().positions
        if self.paddings:
            is_real = (slots >= self.before[:, None]) & (slots < self.after[:, None])
            slots = torch.where(is_real, slots, self.capacity)
        return torch.arange(self.batch, device=slots.device)[:, None], slots.clamp(max=self.capacity)

    def _joined(self, history: Tensor, new: Tensor) -> Tensor:
        if self.first is not None:  # the real tokens must follow the history without a gap
            new = _at(new, self._from(self.first, self.tokens).clamp(max=self.tokens - 1))
        return torch.cat([history, new], 2)

    def recall(self, layer: nn.Module, source: Pair) -> Pair | None:
        """The keys and values that a cross-attention layer projected from these very tensors, if it has."""
        memory = self.track.memories.get(layer)
        if memory is None or memory.source is None:
            return None
        if memory.source[0] is source[0] and memory.source[1] is source[1]:
            if memory.was_written_to(source):
                raise ValueError("the memory changed in place since the cache projected it; call cache.reset() first")
            if source[0].shape[0] == memory.heads[0].shape[0]:
                return memory.heads
        elif layer is self.owner and not memory.reordered:
            # Most likely self-attention, written with a separate slice for each argument.
            raise ValueError(
                "with cache=, a key other than the query is cross-attention memory, and must be the same tensor in "
                "every call until cache.reset(); for self-attention, leave key out"
            )
        return None

    def remember(self, layer: nn.Module, source: Pair, heads: Pair) -> None:
        self.memories[layer] = Memory(source, heads)

    def commit(self) -> None:
        track = self.track
        if track.buffers and (
            len(track.buffers) != len(self.buffers) or any(layer not in track.buffers for layer in self.buffers)
        ):
            raise ValueError("with cache=, every call must run the same attention layers, or they would miss tokens")
        latest = None
        if self.rolling and isinstance(self.added, Tensor):
            latest = self._from(self.added, self.capacity or 0)
        for layer, pair in self.buffers.items():
            kept = track.buffers.get(layer)
            if self.rolling:
                key, value = (t[:, :, self.tokens :] if latest is None else _at(t, latest) for t in pair)
                track.buffers[layer] = _stored_pair(kept, (key, value))
            elif kept is None or kept[0] is not pair[0]:
                track.buffers[layer] = pair if kept is None and not self._copied else _stored_pair(kept, pair)
        for layer, memory in self.memories.items():
            memory.heads = _stored_pair(track.memories[layer].heads if layer in track.memories else None, memory.heads)
            track.memories[layer] = memory
        track.lengths.copy_(self.after)
        if self.counts is not None:
            track.counts.copy_(self.counts)

    def flagged(self, out: Tensor) -> Tensor:
        """A replayed graph cannot raise, so the samples that it had no room for come out as NaN."""
        if self.counts is None or self.used is not None:
            return out
        assert self.capacity is not None
        return torch.where((self.after > self.capacity)[:, None, None], torch.nan, out)


def _at(heads: Tensor, index: Tensor) -> Tensor:
    return heads.gather(2, index[:, None, :, None].expand(-1, heads.shape[1], -1, heads.shape[3]))


def _stored_pair(kept: Pair | None, new: Pair) -> Pair:
    return stored(None if kept is None else kept[0], new[0]), stored(None if kept is None else kept[1], new[1])

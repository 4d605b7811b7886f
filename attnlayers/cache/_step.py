"""One call's way through a cache, in order.

The outermost layer that gets the cache opens a step. The layers inside share its positions, slots and masks, and
nothing that they write counts until the step is committed, so a call that fails leaves the cache as it was.
"""

from typing import Any

import torch
from torch import Tensor, nn

from .._pages import kernels_for
from ..biases._base import AnyBias, parts_of, tensors_of
from ..masks import Mask
from ..masks._base import Dense, Intersection, as_mask
from ..masks._cached import CacheSlots
from ..masks._lowered import NO_MASK
from ..masks._modes import is_capturing
from ._chosen import Chosen
from ._kept import Pair, Pools
from ._memory import Recall
from ._paged import Paged
from ._room import reserve
from ._storage import Placement, Storage
from ._tokens import Positions, Tokens
from ._track import Track
from ._writes import Turn, write, write_at_once

OTHER_LAYERS = "with cache=, every call must run the same attention layers in the same way, or they would miss tokens"


class Step:
    def __init__(self, owner: nn.Module, track: Track, tokens: Tokens, chosen: Chosen | None) -> None:
        """Checks that there is room, and works out where the tokens go. `chosen` is None for all samples."""
        self.owner, self.track, self.tokens, self.chosen, storage = owner, track, tokens, chosen, track.storage
        self.is_compiled = torch.compiler.is_compiling()
        self.is_captured = not self.is_compiled and is_capturing(track.lengths)
        if self.is_captured and track.is_new:
            raise ValueError("a cache's first call cannot be captured, since each replay would start it afresh")
        self.limit = None if storage is None else storage.limit
        is_eager = not (self.is_compiled or self.is_captured)

        # Pages are worth a wait for the real lengths.
        real = tokens.added_at_most(waits=is_eager and isinstance(storage, Paged))
        if chosen is not None:
            real = chosen.spread(tokens.count if real is None else real, torch.zeros_like(track.counts))
        self.counts, self.lengths = reserve(track.counts, track.lengths, real, tokens.count, self.limit)
        self.samples = track.samples if chosen is None else chosen.among(track.lengths)
        self.positions = Positions(tokens, self.lengths if chosen is None else self.lengths[self.samples[:, 0]])
        self.placement: Placement | None = None
        if storage is not None:
            storage.reserve(self.counts)
            # Only a graph gets past the check of the counts, and a compiled step cannot tell whether it is in one.
            may_overflow = self.limit is not None and (not is_eager or track.may_replay)
            bound = storage.bound(self.counts, track.may_replay) if is_eager else None
            self.placement = storage.placement(
                storage, tokens, self.positions, self.samples, chosen is not None, may_overflow, bound
            )
        self.pools: dict[nn.Module, Pools] = {}
        self.written: dict[nn.Module, Pools] = {}
        self.recall: Recall | None = None
        self.memory_slots: CacheSlots | None = None
        self.shared: dict[Any, Any] = {}  # what the layers derive from the positions

    def check_tokens(self, key: Tensor) -> None:
        if key.shape[0] != self.tokens.batch or key.shape[2] != self.tokens.count:
            raise ValueError(
                f"with cache=, every layer must get the call's {self.tokens.batch} samples of {self.tokens.count} "
                f"tokens, got keys of shape {tuple(key.shape)}"
            )

    def has_kernels(self, backend: str, query: Tensor) -> bool:
        """Whether that backend runs our CUDA kernels here."""
        if (name := f"{backend} in {query.dtype}") not in self.shared:
            kernels = None if query.dtype == torch.float64 else kernels_for(backend, query)
            self.shared[name] = kernels is not None and not kernels.unavailable(query.device)
        return self.shared[name]

    def append(self, layer: nn.Module, new: Pair, is_exact: bool = False) -> None:
        """Adds a layer's new keys and values. Those that are `is_exact` are never quantised."""
        pools, placement = self._pools_for(layer, new, is_exact)
        write(pools, new, placement.page, placement.row)

    def append_at_once(self, layer: nn.Module, query: Tensor, new: Pair, turn: Turn | None) -> Tensor:
        """The same in one launch, which turns the keys first. Returns the query, turned too."""
        pools, placement = self._pools_for(layer, new, False)
        if "targets" not in self.shared:
            self.shared["targets"] = placement.page[:, None, :, None], placement.row[:, None, :, None]
        return write_at_once(pools, query, new, self.shared["targets"], turn)

    def _pools_for(self, layer: nn.Module, new: Pair, is_exact: bool) -> tuple[Pools, Placement]:
        storage, placement = self._place_for(layer)
        self.pools[layer] = storage.pools_of(layer, new, storage.is_int8 and not is_exact)
        self.written[layer] = placement.written_to(self.pools[layer])
        return self.written[layer], placement

    def heads(
        self,
        layer: nn.Module,
        query: Tensor,
        new: Pair,
        mask: Mask | Tensor | None,
        bias: AnyBias,
        whole: bool,
        in_place: bool,
    ) -> tuple[Any, Any, Mask]:
        """All of a layer's keys and values, once the `new` ones are added, and the mask to attend to them with.

        `whole` asks for every slot, filled or not. If they may be read `in_place`, both may be one `Stored`.
        """
        assert self.placement is not None
        mask = None if mask is None else as_mask(mask)
        whole = self._spans_the_slots(mask, bias) or whole
        trains = torch.is_grad_enabled() and _trains(layer, query, *new, *tensors_of(bias))
        in_place = in_place and not (whole or trains) and self.placement.used is None
        stored, slots = self.placement.read(self.written[layer], in_place, whole)
        key, value = (stored, stored) if in_place and not stored.is_plain() else stored.gathered(new[0].dtype)
        if trains:
            key, value = (
                self._with_gradients(key, new[0], slots.offset),
                self._with_gradients(value, new[1], slots.offset),
            )
        return key, value, slots if mask is None else Intersection(mask, slots)

    def _with_gradients(self, heads: Any, new: Tensor, offset: int | Tensor) -> Tensor:
        """A copy that no later write reaches. The step's tokens, from `offset` on, pass their gradient to `new`."""
        assert self.placement is not None
        if heads.shape[2] == 0:
            return new[:, :, :0]
        columns = torch.arange(self.tokens.count, device=new.device)[None] + (
            offset.unsqueeze(1) if isinstance(offset, Tensor) else offset
        )
        zeros = new - new.detach()
        if self.placement.is_real is not None:
            zeros = zeros.where(self.placement.is_real[:, None, :, None], 0)
        return heads.scatter_add(2, columns.clamp(0, heads.shape[2] - 1)[:, None, :, None].expand(new.shape), zeros)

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
        self.append(layer, (keys, keys[..., :0]), is_exact=True)
        if (name := f"{count} earlier frames") not in self.shared:
            steps = torch.arange(-count, self.tokens.count, device=frames.device)
            positions = self.positions.start.unsqueeze(1) + steps
            exists = (positions >= 0) & (positions < self.positions.after.unsqueeze(1))
            self.shared[name] = *placement.locate(positions), exists.unsqueeze(2)
        page, row, exists = self.shared[name]
        joined = self.written[layer][0][page, 0, row]
        if torch.is_grad_enabled() and frames.requires_grad:
            joined = self._with_gradients(joined.unsqueeze(1), keys, count)[:, 0]
        return joined.where(exists, 0)

    def _place_for(self, layer: nn.Module) -> tuple[Storage, Placement]:
        storage, placement = self.track.storage, self.placement
        if storage is None or placement is None:
            raise ValueError("a cross-attention layer that is called on its own cannot store tokens in its cache")
        if layer in self.pools:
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
        if self.chosen is not None:  # the cache keeps a memory for all samples or none
            return None
        if self.recall is None:
            self.recall = Recall(self.owner, self.track.memories)
        return self.recall.heads(layer, inputs, torch.is_grad_enabled() and _trains(layer, query, *tensors_of(bias)))

    def remember(self, layer: nn.Module, inputs: Pair, heads: Pair) -> Pair:
        return heads if self.recall is None else self.recall.remember(layer, inputs, heads, self.track.graph_reorders)

    def memory_mask(self, mask: Mask | Tensor | None) -> Mask:
        """The mask, with the queries' positions."""
        if self.memory_slots is None:
            self.memory_slots = CacheSlots(self.positions.start, self.positions.start, NO_MASK)
        return self.memory_slots if mask is None else Intersection(as_mask(mask), self.memory_slots)

    def flagged(self, out: Tensor) -> Tensor:
        """What cannot raise without waiting for the device comes out as NaN."""
        wrong = None if self.recall is None else self.recall.stale
        if self.placement is not None and (full := self.placement.overflowed()) is not None:
            wrong = full if wrong is None else wrong | full
        return out if wrong is None else torch.where(wrong[:, None, None], torch.nan, out)

    def commit(self) -> None:
        track, layers = self.track, self.track.layers()
        if not track.is_new and (len(layers) != len(self.pools) or any(one not in self.pools for one in layers)):
            raise ValueError(OTHER_LAYERS)
        if self.recall is not None:
            self.recall.commit()
        lengths = self.positions.after
        if track.storage is not None and self.placement is not None:
            self.placement.finish(self.pools, self.written)
            track.storage.keep(self.pools)
            lengths = self.placement.lengths_after()
        if self.chosen is not None:
            lengths = self.lengths.index_copy(0, self.samples[:, 0], lengths)
        track.advance(lengths, self.counts)
        if self.is_compiled or self.is_captured:
            track.may_replay, track.captured = True, None if self.is_compiled else track.addresses(self.chosen)


def _trains(layer: nn.Module, *inputs: Tensor | None) -> bool:
    """Whether backward may need the keys and values as they are now. A subclass can add weights to the scores."""
    return any(isinstance(t, Tensor) and t.requires_grad for t in inputs) or any(
        weight.requires_grad for weight in layer.parameters()
    )

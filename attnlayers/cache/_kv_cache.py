"""The key and value cache for decoding and streaming."""

import copy
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._checks import describe, integer
from .._torch_private import is_exporting, is_in_backward
from ..kernels.operands import PAGE_PIECE
from ..masks import Mask
from ..masks._indices import index_vector, is_readable
from ..masks._modes import is_capturing, outside_inference_mode
from ._chosen import Chosen
from ._memory import check_replay
from ._paged import Paged
from ._rolling import Rolling
from ._room import counts_after
from ._step import OTHER_LAYERS, Step
from ._storage import Storage
from ._tokens import Positions, Tokens, paddings_in, query_paddings
from ._track import Addresses, Track

_USUAL_PAGE_SIZE = 64


class KVCache:
    """The keys and values of earlier calls, for every attention layer that it is passed to as `cache=`.

    A layer's first call allocates all of its memory, for that call's batch size, device and dtype.

    Args:
        capacity: how many tokens each sample may reach; with `rolling`, how many of the latest ones are kept.
        rolling: forget older tokens instead of overflowing. The mask must hide them, with `Window` or `Chunked`.
        num_pages: each layer then has one pool of so many pages, from which the samples take what they need.
        page_size: the tokens of a page, a power of two from 16.
        dtype: `torch.int8` stores keys and values in 8 bits, with a scale for each token and head.
    """

    # These have defaults here, since a subclass or a pickle may be older than they are.
    _num_pages: int | None = None
    _page_size = _USUAL_PAGE_SIZE
    _is_int8 = False
    _whole: "KVCache | None" = None  # of a selection, which shares its `_tracks`
    _chosen: Chosen | None = None
    _steady: dict[int, Chosen] | None = None

    def __init__(
        self,
        capacity: int,
        *,
        rolling: bool = False,
        num_pages: int | None = None,
        page_size: int = _USUAL_PAGE_SIZE,
        dtype: torch.dtype | None = None,
    ) -> None:
        self._capacity = integer("capacity", capacity, 1)
        if not isinstance(rolling, bool):
            raise TypeError(f"rolling must be a bool, got {describe(rolling)}")
        self._rolling, self._page_size = rolling, integer("page_size", page_size, PAGE_PIECE)
        if self._page_size & (self._page_size - 1):
            raise ValueError(f"page_size must be a power of two, got {page_size}")
        if num_pages is None and page_size != _USUAL_PAGE_SIZE:
            raise ValueError("page_size was given without num_pages, which turns pages on")
        if num_pages is not None and rolling:
            raise ValueError("a rolling cache holds the same for every sample, so it takes no num_pages")
        if dtype is not None and dtype != torch.int8:
            raise ValueError(f"dtype must be torch.int8, or None to store the keys as they come; got {dtype}")
        self._num_pages = None if num_pages is None else integer("num_pages", num_pages, 1)
        self._is_int8 = dtype is not None
        self._tracks: dict[nn.Module, Track] = {}
        self._step: Step | None = None

    @property
    def capacity(self) -> int:
        return self._capacity

    @property
    def rolling(self) -> bool:
        return self._rolling

    @property
    def free_pages(self) -> int | None:
        """How many of the pool's pages no sample holds; None without pages."""
        storages = [track.storage for track in self._tracks.values() if isinstance(track.storage, Paged)]
        return min((storage.count_free() for storage in storages), default=self._num_pages)

    @property
    def lengths(self) -> Tensor | None:
        """How many tokens each sample has been given, as a (B,) copy; None before the first call."""
        tracks = [track for track in self._tracks.values() if track.storage is not None] or [*self._tracks.values()]
        if not tracks:
            return None
        first = tracks[0]
        if (
            (self._whole or self)._step is None
            and not torch.compiler.is_compiling()
            and not is_capturing(first.lengths)
        ):
            for other in tracks[1:]:
                # Only counts that differ are worth a wait for the device.
                if not torch.equal(first.counts, other.counts) and first.lengths.tolist() != other.lengths.tolist():
                    raise ValueError(
                        f"the modules that share this cache hold different numbers of tokens, {first.lengths.tolist()} "
                        f"and {other.lengths.tolist()}; ask between steps, and give each stack a KVCache of its own"
                    )
        if self._chosen is None:
            return first.lengths.clone()
        return first.lengths[self._chosen.among(first.lengths)[:, 0]]

    def positions(self, x: Tensor, mask: Mask | Tensor | None = None) -> Tensor:
        """The (B, T) positions that the next call gives to the tokens `x`, (B, T, ...). Padding is at position 0."""
        if not isinstance(x, Tensor) or x.dim() < 2:
            raise TypeError(f"x must be a (batch, length, ...) tensor, got {describe(x)}")
        for track in self._tracks.values():
            self._check_batch(track, x)
        tokens, lengths = Tokens(x, paddings_in(mask)), self.lengths
        if lengths is None:
            lengths = torch.zeros(x.shape[0], dtype=torch.int64, device=x.device)
        positions, is_real = Positions(tokens, lengths).each, tokens.real.keys.contains(x.shape[1])
        return positions if is_real is None else positions * is_real

    def select(self, samples: Tensor | Sequence[int]) -> "KVCache":
        """A view of these samples, in this order, to pass as `cache=` with a batch of only them. The others wait."""
        if not self._tracks:
            raise ValueError(
                "a KVCache learns its batch size from its first call, so it has no sample to select yet; "
                "a call with no tokens will do, such as model(x[:, :0], cache=cache)"
            )
        chosen = self._samples("samples", index_vector("samples", samples).cpu()).tolist()
        if len(set(chosen)) < len(chosen):
            raise ValueError(f"samples must not repeat, got {chosen}")
        return self._view(Chosen(chosen, [track.lengths.device for track in self._tracks.values()]))

    def _view(self, chosen: Chosen) -> "KVCache":
        view, whole = object.__new__(type(self)), self._whole or self
        vars(view).update(vars(whole), _step=None, _whole=whole, _chosen=chosen)
        return view

    def _steadied(self) -> "KVCache":
        """Until the next such call, the same selection at the addresses that all of its size have had."""
        if self._whole is None or self._chosen is None:
            return self
        size, steady = len(self._chosen.on_host), self._whole._steady or {}
        if size not in steady:
            self._whole._steady = steady = steady | {size: Chosen([0] * size, list(self._chosen.on))}
        steady[size].become(self._chosen)
        return self._view(steady[size])

    def reorder(self, indices: Tensor | Sequence[int]) -> None:
        """Sample b continues from what sample `indices[b]` held. Samples may repeat or drop out."""
        if self._chosen is not None:
            raise ValueError("a selection cannot be reordered; reorder the whole cache")
        indices = index_vector("indices", indices)
        if self._num_pages is not None:
            if any(is_capturing(track.lengths) for track in self._tracks.values()):
                raise ValueError("the host hands out the pages, so a graph cannot hold the reorder of a paged cache")
            indices = indices.cpu()
        indices = self._samples("indices", indices)
        for carry_out in [track.reordering(indices) for track in self._idle_tracks()]:
            carry_out()

    def truncate(self, lengths: int | Tensor | Sequence[int]) -> None:
        """Keeps at most the first `lengths` tokens of each sample. It waits for the device, to count them exactly."""
        if self._rolling:
            raise ValueError("a rolling cache cannot be truncated, since it has dropped the tokens that would be next")
        if isinstance(lengths, (Tensor, Sequence)):
            limits = index_vector("lengths", lengths).to("cpu", torch.int64)
        else:
            limits = torch.tensor(integer("lengths", lengths), device="cpu")
        if (limits < 0).any():
            raise ValueError(f"lengths must be at least 0, got {lengths}")
        for track in self._tracks.values():
            if limits.dim() and len(limits) != (batch := self._batch_size(track)):
                raise ValueError(f"lengths must have one entry per sample, {batch}, got {len(limits)}")
        every = [(track, self._for_all(track, limits, sys.maxsize)) for track in self._idle_tracks()]
        for carry_out in [track.truncation(own) for track, own in every]:
            carry_out()

    def reset(self, samples: Tensor | Sequence[int] | None = None) -> None:
        """Empties these samples, or all, and forgets their cross-attention memory. Their pages become free."""
        if samples is None and self._chosen is not None:
            samples = list(range(len(self._chosen.on_host)))
        index = None if samples is None else self._samples("samples", index_vector("samples", samples).cpu())
        for track in self._idle_tracks():
            track.reset(index)

    def replay(self, graph: Any, tokens: int = 1) -> None:
        """Replays a CUDA graph that adds `tokens` to this cache, or raises as a call would if there is no room."""
        tokens, tracks = integer("tokens", tokens, 0), self._idle_tracks()
        self._check_graph(graph)
        limited = [track for track in tracks if track.storage is not None and track.storage.limit is not None]
        counts = [counts_after(track.counts, self._for_all(track, tokens, 0), self._capacity) for track in limited]
        try:
            for track, after in zip(limited, counts, strict=True):
                track.reserve(after)
            graph.replay()
        except BaseException:
            for track in limited:
                track.release()
            raise
        for track, after in zip(limited, counts, strict=True):
            track.counts.copy_(after)
            track.may_replay = True

    def _check_graph(self, graph: Any) -> None:
        tracks = list(self._tracks.values())
        now = self._addresses()
        # A capture does not say which graph it fills, so a graph is taken to be the latest when it first comes here.
        latest = [track.captured or addresses for track, addresses in zip(tracks, now, strict=True)]
        then = getattr(graph, "__dict__", {}).get("_attnlayers_addresses", latest)
        if not tracks or then != now[: len(then)]:
            raise ValueError(
                "this graph was captured on other tensors than the cache's: on another cache or selection, or before "
                "the batch size or the memory's shape changed; capture a new CUDAGraph"
            )
        for track in tracks:
            check_replay(track.memories if self._chosen is None else {})
        getattr(graph, "__dict__", {})["_attnlayers_addresses"] = then

    def _addresses(self) -> list[Addresses]:
        return [track.addresses(self._chosen) for track in self._tracks.values()]

    def _batch_size(self, track: Track) -> int:
        return (track.lengths if self._chosen is None else self._chosen.among(track.lengths)).shape[0]

    def _check_batch(self, track: Track, x: Tensor) -> None:
        if x.shape[0] != (batch := self._batch_size(track)) or x.device != track.lengths.device:
            raise ValueError(
                f"the cache holds {batch} samples on {track.lengths.device}, got {x.shape[0]} on {x.device}; "
                "choose samples with cache.select(samples) or cache.reorder(indices), or make a new KVCache"
            )

    def _for_all(self, track: Track, values: Any, others: int) -> Any:
        """From values for this view's samples to those for all the cache's."""
        if self._chosen is None:
            return values
        self._chosen.among(track.lengths)
        return self._chosen.spread(values, torch.full_like(track.counts, others))

    def _samples(self, name: str, indices: Tensor | Sequence[int]) -> Tensor:
        """As indices into the whole cache."""
        indices = index_vector(name, indices).long()
        for track in self._tracks.values():
            batch = self._batch_size(track)
            if is_readable(indices) and (wrong := [index for index in indices.tolist() if not 0 <= index < batch]):
                raise ValueError(f"{name} must lie between 0 and {batch - 1}, got {wrong[0]}")
        return indices if self._chosen is None else self._chosen.on_host[indices]

    def _idle_tracks(self) -> list[Track]:
        if (self._whole or self)._step is not None:
            raise ValueError("a KVCache cannot be changed during a call that uses it, from a hook or another thread")
        return list(self._tracks.values())

    def _open(self, owner: nn.Module, x: Tensor, mask: Mask | Tensor | None, stores_tokens: bool) -> Step:
        if not torch.compiler.is_compiling() and is_in_backward():
            raise ValueError("activation checkpointing cannot be used with cache=, which would get the tokens twice")
        if is_exporting():
            raise ValueError("torch.export would lose the writes to a KVCache; export the layers without cache=")
        track = self._tracks.get(owner)
        if track is None:
            if self._chosen is not None:
                raise ValueError(f"this {type(owner).__name__} has not used the whole cache yet, so it has no samples")
            track = Track(x, self._new_storage(x) if stores_tokens else None)
        elif stores_tokens == (track.storage is None):
            raise ValueError(OTHER_LAYERS)
        self._check_batch(track, x)
        return Step(owner, track, Tokens(x, paddings_in(mask) if stores_tokens else query_paddings(mask)), self._chosen)

    def _new_storage(self, x: Tensor) -> Storage:
        if self._num_pages is not None:
            return Paged(self._capacity, self._is_int8, self._num_pages, self._page_size, x)
        return (Rolling if self._rolling else Storage)(self._capacity, self._is_int8)

    def _check_newcomer(self, step: Step) -> None:
        name = type(step.owner).__name__
        for owner, other in self._tracks.items():
            if any(layer in step.pools for layer in other.layers()):
                raise ValueError(
                    f"this {name} used the cache as a part of another module before, or the reverse; "
                    "call the same module every time"
                )
            if other.is_borrowed and type(owner) is type(step.owner):
                raise ValueError(
                    f"this copy of a cache holds the tokens of another {name}, and this one would start from nothing; "
                    "copy both with copy.deepcopy((model, cache)), in that order"
                )

    def __deepcopy__(self, memo: dict[int, Any]) -> "KVCache":
        """The copy serves the same layers, or their copies if those have just been made."""
        if self._whole is not None and self._chosen is not None:
            return copy.deepcopy(self._whole, memo).select(self._chosen.on_host)
        layers = [layer for owner, track in self._tracks.items() for layer in (owner, *track.layers(), *track.memories)]
        for track in self._tracks.values():
            for memory in track.memories.values():
                copy.deepcopy(memory.source, memo)  # which leaves the memory's copy there
        twin = object.__new__(type(self))
        state = vars(self) | {"_step": None, "_steady": None}
        with outside_inference_mode():
            vars(twin).update(copy.deepcopy(state, {id(layer): layer for layer in layers} | memo))
        for owner, track in twin._tracks.items():
            track.is_borrowed = owner in self._tracks
            for layer, memory in track.memories.items():
                if not any(layer is original for original in layers):
                    memory.weights = None  # which are other tensors
        return twin

    def __getstate__(self) -> dict[str, Any]:
        if self._tracks:
            raise TypeError("a used KVCache is tied to its layers and cannot be pickled; copy.deepcopy copies it")
        return vars(self) | {"_tracks": {}, "_step": None}

    def __repr__(self) -> str:
        options = "" if self._num_pages is None else f", num_pages={self._num_pages}, page_size={self._page_size}"
        options += ", dtype=torch.int8" * self._is_int8
        selection = "" if self._chosen is None else f".select({self._chosen.on_host.tolist()})"
        return f"KVCache({self._capacity}, rolling={self._rolling}{options}){selection}"

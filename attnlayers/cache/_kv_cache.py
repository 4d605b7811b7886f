"""The key and value cache for decoding and streaming."""

import copy
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._checks import describe, integer
from .._torch_private import is_exporting, is_in_backward
from ..masks import Mask
from ..masks._indices import index_vector, is_readable
from ..masks._modes import is_capturing, outside_inference_mode
from ._memory import check_replay
from ._room import counts_after
from ._step import OTHER_LAYERS, Step
from ._storage import Fixed, Rolling
from ._tokens import Positions, Tokens, paddings_in, query_paddings
from ._track import Track

Result = TypeVar("Result")

_threads: dict[int, int] = {}  # by the id of each cache that is in an eager call


class KVCache:
    """The keys and values of earlier calls, for every attention layer that it is passed to as `cache=`.

    A layer's first call allocates all of its memory, for that call's batch size, device and dtype.

    Args:
        capacity: how many tokens each sample may reach; with `rolling`, how many of the latest ones are kept.
        rolling: forget older tokens instead of overflowing. The mask must hide them, with `Window` or `Chunked`.
    """

    def __init__(self, capacity: int, *, rolling: bool = False) -> None:
        self._capacity = integer("capacity", capacity, 1)
        if not isinstance(rolling, bool):
            raise TypeError(f"rolling must be a bool, got {describe(rolling)}")
        self._rolling = rolling
        self._tracks: dict[nn.Module, Track] = {}
        self._step: Step | None = None

    @property
    def capacity(self) -> int:
        return self._capacity

    @property
    def rolling(self) -> bool:
        return self._rolling

    @property
    def lengths(self) -> Tensor | None:
        """How many tokens each sample has been given, as a (B,) copy; None before the first call."""
        tracks = [track for track in self._tracks.values() if track.storage is not None] or [*self._tracks.values()]
        if not tracks:
            return None
        first = tracks[0]
        if self._step is None and not torch.compiler.is_compiling() and not is_capturing(first.lengths):
            for other in tracks[1:]:
                # Only counts that differ are worth a wait for the device.
                if not torch.equal(first.counts, other.counts) and first.lengths.tolist() != other.lengths.tolist():
                    raise ValueError(
                        f"the modules that share this cache hold different numbers of tokens, {first.lengths.tolist()} "
                        f"and {other.lengths.tolist()}; ask between steps, and give each stack a KVCache of its own"
                    )
        return first.lengths.clone()

    def positions(self, x: Tensor, mask: Mask | Tensor | None = None) -> Tensor:
        """The (B, T) positions that the next call gives to the tokens `x`, (B, T, ...). Padding is at position 0."""
        if not isinstance(x, Tensor) or x.dim() < 2:
            raise TypeError(f"x must be a (batch, length, ...) tensor, got {describe(x)}")
        for track in self._tracks.values():
            track.check_batch(x)
        tokens, lengths = Tokens(x, paddings_in(mask)), self.lengths
        if lengths is None:
            lengths = torch.zeros(x.shape[0], dtype=torch.int64, device=x.device)
        positions, is_real = Positions(tokens, lengths).each, tokens.real.keys.contains(x.shape[1])
        return positions if is_real is None else positions * is_real

    def reorder(self, indices: Tensor | Sequence[int]) -> None:
        """Sample b continues from what sample `indices[b]` held. Samples may repeat or drop out."""
        indices = self._samples("indices", indices)
        for track in self._idle_tracks():
            track.reorder(indices)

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
            if limits.dim() and limits.shape != track.counts.shape:
                raise ValueError(f"lengths must have one entry per sample, {len(track.counts)}, got {len(limits)}")
        for track in self._idle_tracks():
            track.truncate(limits)

    def reset(self, samples: Tensor | Sequence[int] | None = None) -> None:
        """Empties these samples, or all, and forgets their cross-attention memory. The allocations stay."""
        index = None if samples is None else self._samples("samples", index_vector("samples", samples).cpu())
        for track in self._idle_tracks():
            track.reset(index)

    def replay(self, graph: Any, tokens: int = 1) -> None:
        """Replays a CUDA graph that adds `tokens` to this cache, or raises as a call would if there is no room."""
        tokens, tracks = integer("tokens", tokens, 0), self._idle_tracks()
        self._check_graph(graph)
        limited = [track for track in tracks if track.storage is not None and track.storage.limit is not None]
        counts = [counts_after(track.counts, tokens, self._capacity) for track in limited]
        graph.replay()
        for track, after in zip(limited, counts, strict=True):
            track.counts.copy_(after)
            track.may_replay = True

    def _check_graph(self, graph: Any) -> None:
        tracks = list(self._tracks.values())
        now = [track.addresses() for track in tracks]
        # A capture does not say which graph it fills, so a graph is taken to be the latest when it first comes here.
        latest = [track.captured or addresses for track, addresses in zip(tracks, now, strict=True)]
        then = getattr(graph, "__dict__", {}).get("_attnlayers_addresses", latest)
        if not tracks or then != now[: len(then)]:
            raise ValueError(
                "this graph was captured on other tensors than the cache's: on another cache, or before the batch size "
                "or the memory's shape changed; capture a new CUDAGraph"
            )
        for track in tracks:
            check_replay(track.memories)
        getattr(graph, "__dict__", {})["_attnlayers_addresses"] = then

    def _samples(self, name: str, indices: Tensor | Sequence[int]) -> Tensor:
        indices = index_vector(name, indices).long()
        for track in self._tracks.values():
            batch = track.lengths.shape[0]
            if is_readable(indices) and (wrong := [index for index in indices.tolist() if not 0 <= index < batch]):
                raise ValueError(f"{name} must lie between 0 and {batch - 1}, got {wrong[0]}")
        return indices

    def _idle_tracks(self) -> list[Track]:
        if self._step is not None:
            raise ValueError("a KVCache cannot be changed during a call that uses it, from a hook or another thread")
        return list(self._tracks.values())

    def _open(self, owner: nn.Module, x: Tensor, mask: Mask | Tensor | None, stores_tokens: bool) -> Step:
        if not torch.compiler.is_compiling() and is_in_backward():
            raise ValueError("activation checkpointing cannot be used with cache=, which would get the tokens twice")
        if is_exporting():
            raise ValueError("torch.export would lose the writes to a KVCache; export the layers without cache=")
        track = self._tracks.get(owner)
        if track is None:
            track = Track(x, (Rolling if self._rolling else Fixed)(self._capacity) if stores_tokens else None)
        elif stores_tokens == (track.storage is None):
            raise ValueError(OTHER_LAYERS)
        track.check_batch(x)
        return Step(owner, track, Tokens(x, paddings_in(mask) if stores_tokens else query_paddings(mask)))

    def _check_newcomer(self, step: Step) -> None:
        name = type(step.owner).__name__
        for owner, other in self._tracks.items():
            if any(layer in step.extended for layer in other.layers()):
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
        layers = [layer for owner, track in self._tracks.items() for layer in (owner, *track.layers(), *track.memories)]
        for track in self._tracks.values():
            for memory in track.memories.values():
                copy.deepcopy(memory.source, memo)  # which leaves the memory's copy there
        twin = object.__new__(type(self))
        state = vars(self) | {"_step": None}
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
        return f"KVCache({self._capacity}, rolling={self._rolling})"


def as_one_step(
    cache: KVCache | None,
    owner: nn.Module,
    x: Tensor,
    mask: Mask | Tensor | None,
    run: Callable[[], Result],
    *,
    stores_tokens: bool = True,
) -> Result:
    """`run()`, during which `cache._step` is the step that adds the tokens `x`, opened here or further out."""
    if cache is None:
        return run()
    if not isinstance(cache, KVCache):
        raise TypeError(f"cache must be a KVCache, got {describe(cache)}")
    is_eager = not torch.compiler.is_compiling()
    thread, step = threading.get_ident() if is_eager else 0, cache._step
    if step is not None and (not is_eager or (_threads.get(id(cache), thread) == thread and cache._step is step)):
        return run()
    if is_eager and _threads.setdefault(id(cache), thread) != thread:  # which no other thread can interrupt
        raise ValueError("another thread is in a call with this KVCache; give each thread a cache of its own")
    try:
        cache._step = step = cache._open(owner, x, mask, stores_tokens)
        result: Any = run()
        result = (step.flagged(result[0]), *result[1:]) if isinstance(result, tuple) else step.flagged(result)
        if step.track.is_new:
            cache._check_newcomer(step)
        step.commit()
        cache._tracks[owner] = step.track
    finally:
        cache._step = None
        if is_eager:
            del _threads[id(cache)]
    return result

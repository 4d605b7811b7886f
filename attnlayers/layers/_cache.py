"""The key and value cache for decoding and streaming."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._checks import describe, integer, is_exporting
from ..masks import Mask
from ..masks._indices import index_vector, is_readable
from ..masks._modes import is_capturing
from ._arguments import flag
from ._cache_room import counts_after
from ._cache_step import Step, Track, paddings_in, query_paddings, real_tokens, stored

Result = TypeVar("Result")


class KVCache:
    """The keys and values of earlier calls, for every attention layer that it is passed to as `cache=`.

    A layer's first call allocates all of its memory, for that call's batch size, device and dtype.

    Args:
        capacity: how many tokens each sample may reach; with `rolling`, how many of the latest ones are kept.
        rolling: forget older tokens instead of overflowing. The mask must hide them, with `Window` or `Chunked`.
    """

    def __init__(self, capacity: int, *, rolling: bool = False) -> None:
        self._capacity = integer("capacity", capacity, 1)
        self._rolling = flag("rolling", rolling)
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
        for track in self._tracks.values():
            return track.lengths.clone()
        return None

    def positions(self, x: Tensor, mask: Mask | Tensor | None = None) -> Tensor:
        """The (B, T) positions that the next call gives to the tokens `x`, (B, T, ...). Padding is at position 0."""
        if not isinstance(x, Tensor) or x.dim() < 2:
            raise TypeError(f"x must be a (batch, length, ...) tensor, got {describe(x)}")
        for track in self._tracks.values():
            _check_batch(track, x)
        real = real_tokens(paddings_in(mask), x).keys
        positions = torch.arange(x.shape[1], device=x.device).repeat(x.shape[0], 1)
        if (lengths := self.lengths) is not None:
            positions = positions + lengths[:, None]
        if real.start is not None:
            positions = positions - real.start.clamp(min=0)[:, None]
        is_real = real.contains(x.shape[1])
        return positions if is_real is None else positions * is_real

    def reorder(self, indices: Tensor | Sequence[int]) -> None:
        """Sample b continues from what sample `indices[b]` held. Samples may repeat or drop out."""
        indices = self._samples("indices", indices)
        for track in self._tracks.values():
            index = indices.to(track.lengths.device).clamp(0, track.lengths.shape[0] - 1)

            def moved(tensor: Tensor, index: Tensor = index) -> Tensor:
                return stored(tensor, tensor.index_select(0, index))

            for layer, (key, value) in track.buffers.items():
                track.buffers[layer] = moved(key), moved(value)
            for memory in track.memories.values():
                memory.heads, memory.reordered = (moved(memory.heads[0]), moved(memory.heads[1])), True
            track.lengths = moved(track.lengths)
            counts = track.counts[indices] if is_readable(indices) else track.counts.max().expand(indices.shape[0])
            track.counts = stored(track.counts, counts)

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
        for track in self._tracks.values():
            track.counts.copy_(torch.minimum(track.lengths.cpu(), limits))
            track.lengths.copy_(track.counts)

    def reset(self, samples: Tensor | Sequence[int] | None = None) -> None:
        """Empties these samples, or all, and forgets the cross-attention memory. The allocations stay."""
        index = slice(None) if samples is None else self._samples("samples", index_vector("samples", samples).cpu())
        for track in self._tracks.values():
            track.lengths[index] = 0
            track.counts[index] = 0
            for memory in track.memories.values():
                memory.source = None

    def replay(self, graph: Any, tokens: int = 1) -> None:
        """Replays a CUDA graph that adds `tokens` to this cache, or raises as a call would if there is no room."""
        tokens = integer("tokens", tokens, 0)
        tracks = [track for track in self._tracks.values() if track.buffers and not self._rolling]
        counts = [counts_after(track.counts, tokens, self._capacity) for track in tracks]
        graph.replay()
        for track, after in zip(tracks, counts, strict=True):
            track.counts.copy_(after)

    def _samples(self, name: str, indices: Tensor | Sequence[int]) -> Tensor:
        indices = index_vector(name, indices).long()
        for track in self._tracks.values():
            batch = track.lengths.shape[0]
            if is_readable(indices) and (wrong := [index for index in indices.tolist() if not 0 <= index < batch]):
                raise ValueError(f"{name} must lie between 0 and {batch - 1}, got {wrong[0]}")
        return indices

    def _open(self, owner: nn.Module, x: Tensor, mask: Mask | Tensor | None, stores_tokens: bool) -> Step:
        if is_exporting():
            raise ValueError("torch.export would lose the writes to a KVCache; export the layers without cache=")
        if not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1:
            raise ValueError("activation checkpointing cannot be used with cache=, which would get the tokens twice")
        track = self._tracks.get(owner)
        if track is None:
            if not torch.compiler.is_compiling() and is_capturing(x):
                raise ValueError("a cache's first call cannot be captured, since each replay would start it afresh")
            track = Track(x)
        _check_batch(track, x)
        if stores_tokens:
            return Step(owner, track, x, paddings_in(mask), self._capacity, self._rolling)
        return Step(owner, track, x, query_paddings(mask), None, False)

    def _commit(self, step: Step) -> None:
        if step.owner not in self._tracks:
            for other in self._tracks.values():
                if any(layer in other.buffers for layer in step.buffers):
                    raise ValueError(
                        f"this {type(step.owner).__name__} used the cache as a part of another module before, or the "
                        "reverse; call the same module every time"
                    )
        step.commit()
        self._tracks[step.owner] = step.track

    def __deepcopy__(self, memo: dict[int, Any]) -> "KVCache":
        """The copy serves the same layers and memory, or their copies if those have just been made."""
        shared: list[object] = []
        for owner, track in self._tracks.items():
            shared += [owner, *track.buffers, *track.memories]
            shared += [tensor for memory in track.memories.values() for tensor in memory.source or ()]
        twin = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), {id(value): value for value in shared} | memo))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        if self._tracks:
            raise TypeError("a used KVCache is tied to its layers and cannot be pickled; copy.deepcopy copies it")
        return vars(self) | {"_tracks": {}}

    def __repr__(self) -> str:
        return f"KVCache({self._capacity}, rolling={self._rolling})"


def _check_batch(track: Track, x: Tensor) -> None:
    if x.shape[0] != track.lengths.shape[0] or x.device != track.lengths.device:
        raise ValueError(
            f"the cache holds {track.lengths.shape[0]} samples on {track.lengths.device}, got {x.shape[0]} on "
            f"{x.device}; choose samples with cache.reorder(indices), or make a new KVCache"
        )


def cache_argument(cache: KVCache | None) -> dict[str, KVCache]:
    """Children get `cache=` only if there is one, so that those which know nothing of caches still fit."""
    return {} if cache is None else {"cache": cache}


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
    if cache is not None and not isinstance(cache, KVCache):
        raise TypeError(f"cache must be a KVCache, got {describe(cache)}")
    if cache is None or cache._step is not None:
        return run()
    cache._step = step = cache._open(owner, x, mask, stores_tokens)
    try:
        result: Any = run()
    finally:
        cache._step = None
    cache._commit(step)
    flagged: Any = (step.flagged(result[0]), *result[1:]) if isinstance(result, tuple) else step.flagged(result)
    return flagged

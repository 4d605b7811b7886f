"""How a layer opens a step, or joins the one that is open."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._checks import describe
from ..masks import Mask
from ._kv_cache import KVCache

Result = TypeVar("Result")

_threads: dict[int, int] = {}  # by the id of each cache that is in an eager call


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
    is_eager, whole = not torch.compiler.is_compiling(), cache._whole or cache
    thread, step = threading.get_ident() if is_eager else 0, cache._step
    if step is not None and (not is_eager or (_threads.get(id(whole), thread) == thread and cache._step is step)):
        return run()
    if is_eager and _threads.setdefault(id(whole), thread) != thread:  # which no other thread can interrupt
        raise ValueError("another thread is in a call with this KVCache; give each thread a cache of its own")
    if whole._step is not None:
        raise ValueError("a KVCache and its selections serve one call at a time; pass the inner layers the same one")
    try:
        cache._step = whole._step = step = cache._open(owner, x, mask, stores_tokens)
        result: Any = run()
        result = (step.flagged(result[0]), *result[1:]) if isinstance(result, tuple) else step.flagged(result)
        if step.track.is_new:
            cache._check_newcomer(step)
        step.commit()
        cache._tracks[owner] = step.track
    except BaseException:
        if is_eager and owner in cache._tracks:
            cache._tracks[owner].release()
        raise
    finally:
        cache._step = whole._step = None
        if is_eager:
            del _threads[id(whole)]
    return result

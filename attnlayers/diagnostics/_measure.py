"""The error, time and peak memory of a call."""

import dataclasses
import gc
import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch_private import is_profiling
from ._copies import widened

_TIMING_SECONDS = 0.2
_MIN_REPEATS = 3


def float_tensors(value: Any) -> Iterator[Tensor]:
    """The float tensors in any nest of tuples, lists, mappings and dataclasses."""
    if isinstance(value, Tensor):
        if value.is_floating_point():
            yield value
    elif isinstance(value, Mapping):
        yield from float_tensors(list(value.values()))
    elif dataclasses.is_dataclass(value):
        yield from float_tensors([getattr(value, field.name) for field in dataclasses.fields(value)])
    elif isinstance(value, (tuple, list)):
        for part in value:
            yield from float_tensors(part)


def relative_error(got: Tensor, exact: Tensor) -> float:
    """max|got - exact| / max(1, max|exact|). A NaN or an infinity is exact where both have it, else infinitely off."""
    if got.shape != exact.shape:
        return torch.inf
    if got.numel() == 0:
        return 0.0
    got, exact = widened(got.to(exact.device)), widened(exact)
    agree = (got == exact) | (got.isnan() & exact.isnan())
    gap = (got - exact).abs().nan_to_num(torch.inf, torch.inf).masked_fill(agree, 0)
    size = torch.where(exact.abs() < torch.finfo(torch.float64).max, exact.abs(), 0)
    return (gap.max() / size.max().clamp(min=1)).item()


def l2_error(got: Tensor, exact: Tensor) -> float:
    """|got - exact| / |exact| over all elements, for results that were rounded to 8 bits on the way."""
    error = ((widened(got.detach().to(exact.device)) - exact).norm() / exact.norm()).item()
    return error if error < torch.inf else torch.inf


def median_seconds(
    run: Callable[[], Any], accelerators: Sequence[torch.device], prepare: Callable[[], None] = lambda: None
) -> float:
    def wait() -> None:
        for device in accelerators:
            torch.get_device_module(device).synchronize(device)

    def seconds() -> float:
        prepare()
        wait()
        start = time.perf_counter()
        run()
        wait()
        return time.perf_counter() - start

    seconds()  # warms up
    times: list[float] = []
    deadline = time.perf_counter() + _TIMING_SECONDS
    while len(times) < _MIN_REPEATS or time.perf_counter() < deadline:
        times.append(seconds())
    return statistics.median(times)


def peak_bytes(run: Callable[[], Any], accelerators: Sequence[torch.device]) -> int | None:
    """The most tensor memory that the call holds at once, beyond what was held before; None if it cannot be told."""
    if not accelerators:
        return _peak_bytes_on_cpu(run)
    allocator = torch.get_device_module(accelerators[0])
    if not hasattr(allocator, "reset_peak_memory_stats"):
        return None
    gc.collect()  # or garbage that is freed during the call would hide as much of its peak
    for device in accelerators:
        allocator.reset_peak_memory_stats(device)
    before = sum(map(allocator.memory_allocated, accelerators))
    run()
    return sum(map(allocator.max_memory_allocated, accelerators)) - before


def _peak_bytes_on_cpu(run: Callable[[], Any]) -> int | None:
    # The CPU allocator keeps no statistics; it only reports to the profiler, of which there can be just one.
    if is_profiling():
        return None
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # else it writes every start and stop to stderr
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        run()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))

"""Times two rivals fairly, and measures their memory."""

import math
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from attnlayers.diagnostics import _measure

Timer = Callable[[], float]  # each call gives one sample of seconds per run

_SAMPLE_SECONDS = 0.01
_WALL_SECONDS = 0.02  # long enough to hide the launch of a sample's first call
_FLUSH_BYTES = 2**29  # ten times L2, and slow enough to write that the host stays ahead


def host_timer(run: Callable[[], object]) -> Timer:
    """Wall time of eager calls, without waiting for the device."""

    def sample(repeats: int) -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        return (time.perf_counter() - start) / repeats

    sample(1)
    repeats = max(1, round(_SAMPLE_SECONDS / sample(3)))
    return lambda: sample(repeats)


def wall_timer(run: Callable[[], object], device: torch.device | str = "cuda") -> Timer:
    """For calls that are warm, and take milliseconds at least. Unlike graph replay, it works on every device."""
    synchronize = torch.get_device_module(device).synchronize

    def sample(repeats: int) -> float:
        synchronize(device)
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        synchronize(device)
        return (time.perf_counter() - start) / repeats

    return partial(sample, math.ceil(_WALL_SECONDS / sample(1)))


def _graph_timer(run: Callable[[], object], runs_per_graph: int, replays: int) -> Timer:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        run()
    # This also empties the allocator's cache, which a capture that runs out of memory cannot do.
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(runs_per_graph):
            run()
    torch.cuda.synchronize()

    def sample() -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()  # so that the host is ahead, and the rival's clocks and cache contents are gone
        start.record()
        for _ in range(replays):
            graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / (runs_per_graph * replays)

    sample.run = run  # the graph has only the addresses of the tensors that this holds
    return sample


def device_timer(run: Callable[[], object]) -> Timer:
    """Device time by CUDA-graph replay, which leaves the host out."""
    runs = max(1, round(_SAMPLE_SECONDS / _graph_timer(run, 2, 1)()))
    runs_per_graph = min(runs, 20)
    return _graph_timer(run, runs_per_graph, runs // runs_per_graph)


def cold_timer(run: Callable[[], object], *, graph: bool = True) -> Timer:
    """Device time of single calls, each after the L2 cache is flushed, so that weights come from memory."""
    run()
    if graph:
        with torch.cuda.graph(recording := torch.cuda.CUDAGraph()):
            run()
        run = recording.replay
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device="cuda")

    def sample() -> float:
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(5)]
        for start, end in events:
            flush.zero_()
            start.record()
            run()
            end.record()
        torch.cuda.synchronize()
        return statistics.median(start.elapsed_time(end) for start, end in events) / 1e3

    return sample


def duel(first: Timer, second: Timer, rounds: int = 6) -> tuple[float, float]:
    """Median seconds of each, sampled in ABBA order: in a fixed rotation, whoever follows a slow kernel gains."""
    samples: dict[int, list[float]] = {0: [], 1: []}
    for side in (0, 1, 1, 0) * rounds:
        samples[side].append((first, second)[side]())
    return statistics.median(samples[0]), statistics.median(samples[1])


def peak_bytes(run: Callable[[], object], device: str) -> int:
    """Of one call, its results included."""
    return _measure.peak_bytes(run, [] if device == "cpu" else [torch.device(device)])


def machine_name(device: torch.device | str) -> str:
    device = torch.device(device)
    if device.type == "cpu":
        return f"the CPU with {torch.get_num_threads()} threads, torch {torch.__version__}"
    cudnn = f", cuDNN {torch.backends.cudnn.version()}" if device.type == "cuda" else ""
    return f"{torch.get_device_module(device).get_device_name(device)}{cudnn}, torch {torch.__version__}"

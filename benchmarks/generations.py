"""What each generation of attention kernel buys, from a float64 formula on the CPU to our fused kernels."""

import functools
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from attnlayers.kernels.cuda.jit.compiler import Program, Target
from attnlayers.kernels.cuda.jit.launch import Launches
from attnlayers.kernels.cuda.jit.structs import Address, Pointer
from attnlayers.kernels.cuda.jit.toolchain import architecture_of

from .markdown import table
from .problem import Problem, Results, textbook_attention
from .timing import device_timer, duel, peak_bytes, wall_timer
from .workloads import Case

CASES = [
    Case(4, 1024, 8, 64, dtype=torch.float16),
    Case(4, 1024, 8, 64, dtype=torch.float16, causal=True),
    Case(4, 1024, 8, 128, dtype=torch.float16),
]

_SOURCE = Path(__file__).resolve().with_name("first_generation.cu")
_TENSORS = "query", "key", "value", "out"
_THREADS, _TILE_Q, _TILE_K, _PADDING = 128, 64, 32, 4
_HEAD_DIMS = range(8, 129, 8)


class _Params(NamedTuple):
    query: Pointer
    key: Pointer
    value: Pointer
    out: Pointer
    q_len: int
    k_len: int
    causal: int
    scale: float


@functools.cache
def first_generation_program(architecture: int, head_dim: int) -> Program:
    shared_bytes = 4 * ((_TILE_Q + 2 * _TILE_K) * (head_dim + _PADDING) + _TILE_Q * (_TILE_K + _PADDING))
    macros: dict[str, int | str] = {
        "HEAD_DIM": head_dim,
        "THREADS": _THREADS,
        "TILE_Q": _TILE_Q,
        "TILE_K": _TILE_K,
        "PADDING": _PADDING,
        "SHARED_BYTES": shared_bytes,
    }
    return Program(
        source=_SOURCE,
        entry="first_generation",
        params=_Params,
        target=Target(architecture),
        macros=tuple(macros.items()),
        threads=_THREADS,
        shared_bytes=shared_bytes,
        uses_pdl=False,
        label=f"the sm{architecture} first-generation kernel for head dim {head_dim}",
    )


def first_generation(query: Tensor, key: Tensor, value: Tensor, *, causal: bool = False) -> Tensor:
    """Attention on (B, H, T, D) tensors. If `causal`, query i sees keys 0 to i."""
    batch, heads, q_len, head_dim = query.shape
    k_len, inputs = key.shape[2], (query, key, value)
    if not key.shape == value.shape == (batch, heads, k_len, head_dim) or not all(map(Tensor.numel, inputs)):
        raise ValueError(f"the shapes must match and not be empty, got {[tuple(tensor.shape) for tensor in inputs]}")
    if head_dim not in _HEAD_DIMS:
        raise ValueError(f"the head dim must be a multiple of {_HEAD_DIMS.step} up to {_HEAD_DIMS[-1]}, got {head_dim}")
    if not all(tensor.is_contiguous() and tensor.data_ptr() % 4 == 0 for tensor in inputs):
        raise ValueError("the inputs must be contiguous, and aligned to 4 bytes")
    if not query.is_cuda or any((tensor.dtype, tensor.device) != (torch.float16, query.device) for tensor in inputs):
        raise ValueError("the inputs must be float16, on one CUDA GPU")

    out, device = torch.empty_like(query), query.get_device()
    program, blocks = (
        first_generation_program(architecture_of(device), head_dim),
        batch * heads * math.ceil(q_len / _TILE_Q),
    )
    launches = Launches(device, _TENSORS)
    launches.add(program, blocks, _Params(*map(Address, _TENSORS), q_len, k_len, causal, head_dim**-0.5))
    launches.run((*inputs, out))
    return out


def measure_reference(problem: Problem) -> dict[str, Any]:
    """The formula that checks every result, here on all heads. One head at a time keeps the scores in the cache."""
    heads = list(zip(*(tensor.cpu().double().flatten(0, 1) for tensor in problem.inputs), strict=True))

    def run(**_: bool) -> Results:
        outputs = [textbook_attention(*head, causal=problem.case.causal) for head in heads]
        return (torch.stack(outputs).view(problem.query.shape),)

    return {"error": problem.checked_error(run), "seconds": wall_timer(run, "cpu")(), "peak_bytes": None}


def measure_case(case: Case) -> dict[str, Any]:
    problem = Problem(case, "cuda")
    runs = {
        "naive": partial(problem.ours, "naive"),
        "first generation": lambda **_: (first_generation(*problem.inputs, causal=case.causal),),
        "cutlass_mma": partial(problem.ours, "cutlass_mma"),
        "cutlass": partial(problem.ours, "cutlass"),
    }
    generations, timers = {"CPU reference": measure_reference(problem)}, {}
    for name, run in runs.items():
        generations[name] = {"error": problem.checked_error(run), "peak_bytes": peak_bytes(run, "cuda")}
        timers[name] = device_timer(run)
        # Each takes turns with the same rival, so that their times compare.
        _, generations[name]["seconds"] = duel(timers["naive"], timers[name], rounds=2)
    return {
        "case": str(case),
        "flops": case.work().flops,
        "cpu_threads": torch.get_num_threads(),
        "generations": generations,
    }


def measure() -> list[dict[str, Any]]:
    return [measure_case(case) for case in tqdm(CASES, leave=False, disable=None)]


def _figure(number: float) -> str:
    """At least three digits, and no exponent."""
    return f"{number:,.0f}" if number >= 100 else f"{number:.{2 - math.floor(math.log10(number))}f}"


def _lines(row: dict[str, Any]) -> Iterator[list[str]]:
    naive, previous = row["generations"]["naive"]["seconds"], None
    for name, generation in row["generations"].items():
        seconds, peak = generation["seconds"], generation["peak_bytes"]
        yield [
            row["case"] if previous is None else "",
            name,
            _figure(seconds * 1e6),
            _figure(row["flops"] / seconds / 1e12),
            "" if previous is None else _figure(previous / seconds),
            _figure(naive / seconds),
            "" if peak is None else f"{peak / 2**20:.1f}",
            f"{generation['error']:.0e}",
        ]
        previous = seconds


def text(rows: list[dict[str, Any]]) -> str:
    heading = "### generations: what each generation of kernel buys, on fp16 forward"
    columns = ["case", "kernel", "µs", "TFLOP/s", "gain over the row above", "gain over naive", "peak MiB", "error"]
    legend = (
        f"The CPU reference is float64 on {rows[0]['cpu_threads']} threads, by wall time. "
        "`naive` multiplies on tensor cores, but stores every score. "
        "The first generation is a tiled online softmax without tensor cores. "
        "`cutlass_mma` adds `mma.sync` and asynchronous copies; on Hopper, `cutlass` uses `wgmma` and the tensor copy "
        "engine."
    )
    return f"{heading}\n\n{table(columns, (line for row in rows for line in _lines(row)))}\n\n{legend}\n"

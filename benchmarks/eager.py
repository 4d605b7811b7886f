"""Eager calls as a user makes them, host included, beside torch's SDPA with its own choice of kernel."""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attnlayers import attention

from .markdown import table, verdict
from .problem import Problem
from .timing import duel, host_timer, wall_timer
from .workloads import EAGER_TRAINING, NEW_LENGTH_FACTOR, Case

_BASE = Case(8, 500, 8, 64)
_NEW_LENGTHS = range(997, 300, -3)


def _training(case: Case, device: str) -> dict[str, Any]:
    problem = Problem(case, device)
    problem.checked_error(partial(problem.ours, "auto"))
    # The leaves are made once: whatever both sides did alike in each step would bring their ratio closer to 1.
    leaves = [tensor.detach().requires_grad_() for tensor in problem.inputs]
    heads, bias = leaves[:3], leaves[3] if case.bias else None
    their_mask = problem.key_mask if bias is None else bias

    def ours() -> None:
        out = attention(*heads, mask=problem.mask, bias=bias, dropout_p=case.dropout)
        torch.autograd.grad(out, leaves, problem.grad_out)

    def theirs() -> None:
        torch.autograd.grad(F.scaled_dot_product_attention(*heads, their_mask, case.dropout), leaves, problem.grad_out)

    for run in 20 * (ours, theirs):
        run()
    seconds = duel(wall_timer(ours, device), wall_timer(theirs, device), rounds=10)
    return {"case": str(case), "ours": seconds[0], "theirs": seconds[1]}


def _host_seconds(run: Callable[..., Tensor], calls: list[list[Tensor]]) -> float:
    """The median over single calls, each with the device idle."""
    samples = []
    for inputs in calls:
        torch.get_device_module(inputs[0].device).synchronize()
        start = time.perf_counter()
        run(*inputs)
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def _new_length(device: str) -> dict[str, float]:
    longest = Problem(replace(_BASE, q_len=_NEW_LENGTHS[0] + 1), device).inputs

    def at(length: int) -> list[Tensor]:
        return [tensor[:, :, :length].contiguous() for tensor in longest]

    for length in _NEW_LENGTHS[::8]:  # compiles each size class, at lengths of its own
        attention(*at(length + 1))
    unseen, known = [at(length) for length in _NEW_LENGTHS], [at(_BASE.q_len)] * len(_NEW_LENGTHS)
    return {"ours": _host_seconds(attention, unseen), "theirs": _host_seconds(F.scaled_dot_product_attention, known)}


def measure(device: str = "cuda") -> dict[str, Any]:
    tiny = Problem(Case(1, 16, 2, 64), device).inputs
    timer = host_timer(partial(F.scaled_dot_product_attention, *tiny))
    return {
        "tiny_sdpa": statistics.median(timer() for _ in range(9)),
        "training": [_training(case, device) | {"target": target} for case, target in EAGER_TRAINING],
        "new_length": _new_length(device),
    }


def text(result: dict[str, Any]) -> str:
    def cells(row: dict[str, Any]) -> list[str]:
        speedup = row["theirs"] / row["ours"]
        return [
            row["case"],
            f"{row['ours'] * 1e6:.0f}",
            f"{row['theirs'] * 1e6:.0f}",
            f"{speedup:.2f}",
            verdict(speedup, row["target"]),
        ]

    ours, theirs = result["new_length"]["ours"], result["new_length"]["theirs"]
    parts = [
        "### eager: wall time of eager calls",
        f"On this host, a tiny call of SDPA takes {result['tiny_sdpa'] * 1e6:.1f} µs.",
        table(["case", "auto, µs", "SDPA, µs", "speed-up", "target"], map(cells, result["training"])),
        f"At a length not seen before, a call takes {ours * 1e6:.0f} µs of host time: {ours / theirs:.1f} times SDPA's "
        f"{theirs * 1e6:.0f} µs at a length that it knows. Target at most {NEW_LENGTH_FACTOR}: "
        f"{'met' if ours <= NEW_LENGTH_FACTOR * theirs else 'not met'}.",
    ]
    return "\n\n".join(parts) + "\n"

"""What the first call costs with an empty kernel cache, and what a new length costs after it."""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from attnlayers import explain

from .problem import Problem, Results
from .workloads import FIRST_CALL_SECONDS, Case


def _seconds(case: Case, run: Callable[[Problem], Results]) -> float:
    problem = Problem(case, "cuda")
    torch.cuda.synchronize()
    start = time.perf_counter()
    results = run(problem)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    problem.checked_error(lambda **_: results)
    return seconds


def _ours(problem: Problem) -> Results:
    return problem.ours("cutlass")


def _size_class(case: Case) -> str:
    kernel = explain(*Problem(case, "cuda").inputs, backend="cutlass").kernel
    return re.findall(r"(\w+) sizes", kernel)[0]


def measure() -> dict[str, Any]:
    """Measured in a process of its own, which has compiled and loaded nothing."""
    done = subprocess.run([sys.executable, "-m", "benchmarks.first_call"], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def text(result: dict[str, Any]) -> str:
    first, new = result["first_calls"], result["new_length"]
    met = max(first.values()) <= FIRST_CALL_SECONDS and new["compiles"] <= new["size_classes"]
    return "\n".join(
        [
            "### first-call: with an empty kernel cache\n",
            *(f"- {case}: {seconds:.1f} s" for case, seconds in first.items()),
            f"- a new length: {new['ours'] * 1e3:.2f} ms",
            f"- compiles over all new lengths: {new['compiles']}; new size classes among them: {new['size_classes']}",
            f"- a new length on cuDNN: {new['cudnn'] * 1e3:.0f} ms",
            f"\nTarget {FIRST_CALL_SECONDS} s and no compile within a size class: {'met' if met else 'not met'}.\n",
        ]
    )


def main() -> None:
    base = Case(8, 500, 8, 64)
    # The last variant is of the slowest kind to compile.
    variants = [base, replace(base, head_dim=128), replace(base, head_dim=240, bias="full")]
    new_lengths = [replace(base, q_len=length) for length in range(301, 1000, 97)]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["ATTNLAYERS_CACHE_DIR"] = folder
        os.environ["CUDA_CACHE_DISABLE"] = "1"  # NVRTC has a cache of its own
        first_calls = {str(case): _seconds(case, _ours) for case in variants}
        ours = [_seconds(case, _ours) for case in new_lengths]
        compiles = len(list(Path(folder).iterdir())) - len(variants)
    cudnn = [_seconds(case, lambda problem: problem.peer("cudnn")) for case in [base, *new_lengths]][1:]
    new_length = {"ours": statistics.median(ours), "cudnn": statistics.median(cudnn), "compiles": compiles}
    new_length["size_classes"] = len(set(map(_size_class, new_lengths)) - {_size_class(base)})
    print(json.dumps({"first_calls": first_calls, "new_length": new_length}))


if __name__ == "__main__":
    main()

"""The report's table of generations, and the first-generation kernel that it times."""

import json
import re

import pytest
import torch
from contract import TUNED_FOR, needs_cuda
from reference import Definitions, error, exact_attention

from attnlayers.kernels.cuda.jit.compiler import Target, _digest, cache_key, compile_program
from benchmarks import generations
from benchmarks.generations import first_generation, first_generation_program
from benchmarks.problem import Problem
from benchmarks.workloads import Case


def half(*shape):
    return torch.randn(shape, dtype=torch.float16)


@pytest.mark.parametrize(("architecture", "head_dim"), [(90, 64), (90, 128), (80, 24), (89, 128)])
def test_the_kernel_compiles_cleanly(cuda_toolchain, architecture, head_dim):
    program = first_generation_program(architecture, head_dim)
    cubin, log = compile_program(program)
    assert program.entry.encode() in cubin
    assert program.shared_bytes <= Target(architecture).shared_limit
    assert "warning" not in log, log
    if cuda_toolchain.nvrtc_version in TUNED_FOR:
        assert re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", log) == ["0", "0", "0"]


def test_an_edit_of_the_source_misses_the_disk_cache(cuda_toolchain, monkeypatch, tmp_path):
    monkeypatch.setattr(generations, "_SOURCE", source := tmp_path / "kernel.cu")

    def key_of(code):
        source.write_text(code)
        _digest.cache_clear()  # as in a new process
        return cache_key(first_generation_program.__wrapped__(90, 64))

    assert key_of("// one") == key_of("// one") != key_of("// another")


@pytest.mark.parametrize(
    ("query", "key", "message"),
    [
        (half(1, 2, 5, 16), half(1, 1, 5, 16), "shapes must match"),
        (half(1, 2, 5, 16), half(1, 2, 0, 16), "not be empty"),
        (half(1, 2, 5, 20), half(1, 2, 5, 20), "multiple of 8 up to 128, got 20"),
        (half(1, 2, 5, 136), half(1, 2, 5, 136), "multiple of 8 up to 128, got 136"),
        (half(1, 5, 2, 16).transpose(1, 2), half(1, 2, 5, 16), "contiguous"),
        (half(161)[1:].view(1, 2, 5, 16), half(1, 2, 5, 16), "aligned"),
        (half(1, 2, 5, 16), half(1, 2, 5, 16), "CUDA GPU"),
    ],
)
def test_inputs_that_the_kernel_would_misread_are_refused(query, key, message):
    with pytest.raises(ValueError, match=message):
        first_generation(query, key, key)


@pytest.mark.parametrize("causal", [False, True])
def test_the_reference_is_timed_on_every_head(monkeypatch, causal):
    problem = Problem(Case(2, 33, 3, 16, dtype=torch.float16, causal=causal), "cpu")
    timed = []
    monkeypatch.setattr(generations, "wall_timer", lambda run, device: lambda: timed.extend(run()))
    assert generations.measure_reference(problem)["error"] < 1e-12
    visible = Definitions(2, 3, 33, 33).Causal(0) if causal else None
    exact, _ = exact_attention(*(tensor.double() for tensor in problem.inputs), visible=visible)
    assert error(timed[0], exact) < 1e-12


def test_the_table_gives_gains_within_each_case():
    measured = {
        "CPU reference": {"seconds": 0.5, "error": 0.0, "peak_bytes": None},
        "naive": {"seconds": 4e-4, "error": 5e-4, "peak_bytes": 2**28},
        "first generation": {"seconds": 5e-4, "error": 2e-4, "peak_bytes": 2**22},
        "cutlass": {"seconds": 2e-5, "error": 3e-4, "peak_bytes": 2**22},
    }
    rows = [{"case": case, "flops": 8e9, "cpu_threads": 16, "generations": measured} for case in ("one", "two")]
    heading, table, legend = generations.text(rows).split("\n\n")
    assert heading.startswith("### generations:")
    assert table.splitlines()[2:7] == [
        "| one | CPU reference | 500,000 | 0.0160 |  | 0.000800 |  | 0e+00 |",
        "|  | naive | 400 | 20.0 | 1,250 | 1.00 | 256.0 | 5e-04 |",
        "|  | first generation | 500 | 16.0 | 0.800 | 0.800 | 4.0 | 2e-04 |",
        "|  | cutlass | 20.0 | 400 | 25.0 | 20.0 | 4.0 | 3e-04 |",
        "| two | CPU reference | 500,000 | 0.0160 |  | 0.000800 |  | 0e+00 |",
    ]
    assert "on 16 threads" in legend


@needs_cuda
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("head_dim", [24, 64, 128])
@pytest.mark.parametrize(("q_len", "k_len"), [(1, 1), (65, 65), (31, 203), (203, 31), (333, 333)])
@pytest.mark.parametrize("query_scale", [1, 50])  # at 50, an exponential without the running peak would overflow
def test_the_kernel_matches_float64(query_scale, q_len, k_len, head_dim, causal):
    inputs = query_scale * half(2, 3, q_len, head_dim), half(2, 3, k_len, head_dim), half(2, 3, k_len, head_dim)
    visible = Definitions(2, 3, q_len, k_len).Causal(0) if causal else None
    exact, _ = exact_attention(*(tensor.double() for tensor in inputs), visible=visible)
    out = first_generation(*(tensor.cuda() for tensor in inputs), causal=causal)
    assert error(out.cpu(), exact) < torch.finfo(torch.float16).eps


@needs_cuda
def test_every_generation_is_measured():
    row = generations.measure_case(Case(2, 200, 2, 64, dtype=torch.float16, causal=True))
    assert list(row["generations"]) == ["CPU reference", "naive", "first generation", "cutlass_mma", "cutlass"]
    assert "| first generation |" in generations.text([json.loads(json.dumps(row))])

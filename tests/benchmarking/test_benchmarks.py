"""The benchmarks count work rightly, refuse wrong results, give honest verdicts and write their report."""

import json
import re
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from attnlayers.interop.flash_attn import flash_attn_func
from benchmarks import __main__ as report
from benchmarks import layer_grid, rivals, rivals_report, scaling, sparse, timing
from benchmarks.floor import RATES, floor
from benchmarks.problem import Problem
from benchmarks.workloads import WORKLOADS, Case, Workload

TINY = Case(2, 48, 4, 16, dtype=torch.float32)
ON_THE_CPU = Workload("tiny", [TINY], mean=1.2, least=0.9, peers=("cudnn", "flash"), clock="host", device="cpu")


@pytest.fixture(autouse=True)
def short_samples(monkeypatch):
    monkeypatch.setattr(timing, "_SAMPLE_SECONDS", 1e-4)
    monkeypatch.setattr(timing, "_WALL_SECONDS", 1e-4)


@pytest.mark.parametrize("extra", [{}, {"k_len": 70}, {"key_heads": 2}, {"bias": "full"}, {"bias": "key"}], ids=str)
def test_forward_work_is_what_torch_counts_and_the_tensors_hold(extra):
    problem = Problem(replace(TINY, **extra), "cpu")
    with FlopCounterMode(display=False) as counter:
        (out,) = problem.ours("naive")
    work = problem.case.work()
    assert work.flops == counter.get_total_flops()
    assert work.bytes == sum(tensor.nbytes for tensor in (*problem.inputs, out))


def test_padding_is_no_work():
    problem = Problem(replace(TINY, batch=5, shortest=7), "cpu")
    assert problem.case.work().exponentials == TINY.heads * problem.mask.to_dense(48, 48).sum()


@pytest.mark.parametrize(
    ("case", "microseconds", "limit"),
    [
        (Case(64, 512, 16, 16), 2**28 / 3.86e6, "exponentials"),
        (Case(2, 8192, 16, 128), 2**40 / 989e6, "tensor cores"),
        (Case(2, 8192, 16, 128, causal=True, backward=True), 1.75 * 2**40 / 989e6, "tensor cores"),
        (Case(4, 1024, 8, 64, dtype=torch.float32), 3 * 2**33 / 494.5e6, "tensor cores"),
        (Case(32, 1, 32, 128, k_len=8192, key_heads=8), (2**30 + 2**19) / 4.8e6, "memory"),
    ],
    ids=str,
)
def test_the_floor_is_set_by_the_busiest_unit(case, microseconds, limit):
    assert floor(case.work(), case.dtype, RATES["NVIDIA H200"]) == (pytest.approx(microseconds / 1e6), limit)


@pytest.mark.parametrize("fault", [1.001, torch.nan])
@pytest.mark.parametrize("position", range(5), ids=["out", "query", "key", "value", "bias"])
def test_a_wrong_output_or_gradient_is_refused(position, fault):
    problem = Problem(replace(TINY, bias="full", backward=True), "cpu")
    results = list(problem.ours("naive"))
    assert problem.checked_error(lambda **_: results) < 1e-6
    results[position] = results[position] * fault
    with pytest.raises(AssertionError, match="is off by"):
        problem.checked_error(lambda **_: results)


def test_a_rival_that_skips_dropout_is_refused():
    problem = Problem(replace(TINY, dropout=0.1), "cpu")
    assert problem.checked_error(partial(problem.ours, "naive")) < 1e-6
    with pytest.raises(AssertionError, match=r"dropout changed a result by 0\.000"):
        problem.checked_error(lambda **_: problem.ours("naive", dropout=False))


@pytest.mark.parametrize("fault", [2e-5, torch.nan])
def test_a_layer_that_differs_from_naive_is_refused(fault):
    with pytest.raises(AssertionError, match="sdpa differs from naive"):
        layer_grid.checked_gap([torch.zeros(2), torch.tensor([0, fault])], [torch.zeros(2)] * 2, "sdpa")


def test_rivals_that_cannot_run_are_named_with_the_reason(monkeypatch):
    def ours(problem, backend, real=Problem.ours, **options):
        if backend == "naive":
            raise torch.OutOfMemoryError
        return real(problem, backend, **options)

    monkeypatch.setattr(Problem, "ours", ours)
    row = rivals.measure(ON_THE_CPU, TINY, "sdpa", every_rival=True)
    assert row["peer"] == "flash"
    assert "| refuses |" in (text := rivals_report.text("tiny", ON_THE_CPU, [row]))
    assert "| out of memory |" in text


@pytest.mark.parametrize("causal", [False, True])
def test_flashattention_4_gets_its_layout_and_is_checked_like_any_peer(monkeypatch, causal):
    theirs = SimpleNamespace(flash_attn_func=lambda *heads, **options: (flash_attn_func(*heads, **options), None))
    monkeypatch.setitem(sys.modules, "flash_attn.cute", theirs)
    row = rivals.measure(
        replace(ON_THE_CPU, peers=("flash4",)), replace(TINY, causal=causal), "sdpa", every_rival=False
    )
    assert row["peer"] == "flash4" and row["rivals"]["flash4"]["error"] < 1e-6


@pytest.mark.parametrize(("speedups", "verdict"), [((1, 1.5), "met"), ((1, 1.4), "not met"), ((0.8, 4), "not met")])
def test_a_target_needs_both_the_mean_and_the_least(speedups, verdict):
    row = rivals.measure(ON_THE_CPU, TINY, "sdpa", every_rival=False)
    ours, peer = row["rivals"]["sdpa"], row["rivals"]["flash"]
    rows = [{**row, "rivals": {"sdpa": ours, "flash": {**peer, "speedup": speedup}}} for speedup in speedups]
    assert rivals_report.text("tiny", ON_THE_CPU, rows).endswith(f"none under 0.9×: {verdict}.\n")


def test_auto_is_held_to_the_best_backend_and_not_to_a_peer():
    row = rivals.measure(ON_THE_CPU, TINY, "sdpa", every_rival=True)
    for name, speedup in {"flash": 0.1, "naive": 3, "block_sparse": 0.5, "auto": 0.6}.items():
        row["rivals"][name]["speedup"] = speedup
    row["floor"] = {"seconds": row["rivals"]["sdpa"]["seconds"] / 4, "limit": "memory"}
    text = rivals_report.text("tiny", ON_THE_CPU, [row])
    assert "at most 1.20 of the best named backend's time. Target 1.05: met in 0 of 1." in text
    assert "| 25% (memory) |" in text


def test_one_command_writes_markdown_json_and_plots(monkeypatch, tmp_path):
    names = ["cpu", "layer", "scaling", "sparse"]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)  # an earlier test may have used the GPU
    monkeypatch.setattr(sys, "argv", ["benchmarks", *names, "--out", str(tmp_path)])
    monkeypatch.setitem(WORKLOADS, "cpu", replace(WORKLOADS["cpu"], cases=[TINY]))
    monkeypatch.setitem(layer_grid._SIZES, "cpu", ((2,), (16,)))
    monkeypatch.setitem(scaling._USUAL, "cpu", TINY)
    monkeypatch.setitem(sparse._ON_THE_CPU, "length", 1300)
    report.main()

    results = json.loads((tmp_path / "report.json").read_text())
    markdown = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert re.findall(r"^### (\w+):", markdown, re.MULTILINE) == names
    assert set(re.findall(r"\]\((.+)\)", markdown)) == {"cpu.png", "layer.png", "sparse.png"}
    assert {path.name for path in tmp_path.glob("*.png")} == {"cpu.png", "layer.png", "sparse.png"}
    assert list(results["cpu"][0]["rivals"]) == ["default", "naive", "sdpa", "block_sparse", "auto"]
    assert results["cpu"][0]["rivals"]["naive"]["peak_bytes"] >= 2 * 4 * 48 * 48 * 4  # it holds every score
    assert [row["flops"][1] / row["flops"][0] for row in results["scaling"]] == [100, 10, 100, 10]


def test_json_goes_where_it_is_asked_to(monkeypatch, tmp_path):
    path = tmp_path / "mine.json"
    monkeypatch.setattr(sys, "argv", ["benchmarks", "cpu", "--brief", "--out", str(tmp_path), "--json", str(path)])
    monkeypatch.setitem(WORKLOADS, "cpu", replace(WORKLOADS["cpu"], cases=[TINY]))
    report.main()
    assert json.loads(path.read_text())["cpu"][0].keys() >= {"case", "ours", "peer", "theirs", "flops", "error"}

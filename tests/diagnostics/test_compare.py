import copy
import gc
import time
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from attnlayers import (
    Backend,
    BlockSparse,
    Causal,
    Chunked,
    MultiHeadAttention,
    Packed,
    Padding,
    TransformerEncoder,
    Window,
    available_backends,
    compare_backends,
)
from attnlayers.backends._registered import Registered
from attnlayers.backends._registry import BACKENDS
from attnlayers.diagnostics import _measure, _reference


class Altered(Backend):
    """naive, with a function applied to its output."""

    def __init__(self, alter=None, refusals=(), unavailable=()):
        self.alter, self.refused, self.missing = alter, list(refusals), list(unavailable)

    def unavailable(self, device):
        return self.missing

    def refusals(self, call):
        return self.refused

    def run(self, call):
        out, lse = BACKENDS["naive"].run(call)
        return self.alter(out), lse


class Around(nn.Module):
    def __init__(self, function, device="cpu"):
        super().__init__()
        self.layer, self.function = MultiHeadAttention(8, 2, device=device), function

    def forward(self, *args, **kwargs):
        return self.function(self.layer, *args, **kwargs)


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr(_measure, "_TIMING_SECONDS", 0)


def test_error_is_measured_against_float64(device):
    encoder = TransformerEncoder(2, 128, 2, 64, dropout=0.5, device=device, dtype=torch.float16)
    x = torch.randn(2, 40, 128, device=device, dtype=torch.float16)
    comparison = compare_backends(encoder, x, mask=Causal())
    assert [row.backend for row in comparison.rows] == [*BACKENDS, "auto"]
    exact = copy.deepcopy(encoder).double().eval()(x.double(), mask=Causal())
    for encoder.backend in [*available_backends(device), "auto"]:
        with torch.no_grad():
            expected = ((encoder.eval()(x, mask=Causal()) - exact).abs().max() / exact.abs().max()).item()
        row = comparison[encoder.backend]
        assert row.error == pytest.approx(expected) and 0 < row.error < 1e-2
        assert row.reason is None and row.seconds > 0 and row.peak_bytes >= x.nbytes
        assert f"{row.error:.1e}" in str(comparison)
    with pytest.raises(KeyError, match="flash"):
        comparison["flash"]


def test_a_backend_that_does_not_run_gets_its_reason(device, monkeypatch):
    monkeypatch.setitem(BACKENDS, "absent", Registered(Altered(unavailable=["needs a TPU"])))
    monkeypatch.setitem(BACKENDS, "picky", Registered(Altered(refusals=["too short", "too wide"])))
    monkeypatch.setitem(BACKENDS, "greedy", Registered(Altered(lambda out: out.new_empty(2**55))))
    comparison = compare_backends(MultiHeadAttention(8, 2, device=device), torch.randn(1, 3, 8, device=device))
    reasons = {"absent": "unavailable: needs a TPU", "picky": "refused: too short; too wide", "greedy": "out of memory"}
    for name, reason in reasons.items():
        row = comparison[name]
        assert (row.reason, row.error, row.seconds, row.peak_bytes) == (reason, None, None, None)
        assert reason in str(comparison)


def test_time_is_a_median(monkeypatch):
    delays = iter([0.0, 0.0, 0.7])  # the run that gives the error, the warm-up, then an outlier
    monkeypatch.setitem(BACKENDS, "slow", Registered(Altered(lambda out: time.sleep(next(delays, 0.02)) or out)))
    assert 0.02 <= compare_backends(MultiHeadAttention(8, 2), torch.randn(1, 3, 8))["slow"].seconds < 0.2


def test_memory_is_the_peak_not_the_sum(device, monkeypatch):
    def with_scratch(out):
        for _ in range(3):
            out.new_empty(2**22)
        return out

    monkeypatch.setitem(BACKENDS, "scratch", Registered(Altered(with_scratch)))
    comparison = compare_backends(MultiHeadAttention(8, 2, device=device), torch.randn(1, 3, 8, device=device))
    assert 2**24 <= comparison["scratch"].peak_bytes < 2**25
    assert comparison["naive"].peak_bytes < 2**23


def test_garbage_that_is_freed_during_the_call_hides_none_of_its_peak(device):
    cycle = [torch.empty(2**22, device=device)]
    cycle.append(cycle)
    gc.collect()  # now it is too old for the collector's quick rounds
    accelerators = [] if device == "cpu" else [cycle[0].device]
    del cycle
    assert _measure.peak_bytes(lambda: (gc.collect(), torch.empty(2**22, device=device)), accelerators) >= 2**24


def test_a_running_profiler_is_left_alone():
    with torch.autograd.profiler.profile() as profile:
        row = compare_backends(MultiHeadAttention(8, 2), torch.randn(1, 3, 8))["naive"]
        torch.ones(1).erfinv()
    assert row.peak_bytes is None and row.error < 1e-5
    assert "aten::erfinv" in {event.name for event in profile.function_events}


@dataclass
class Box:
    content: object


@pytest.mark.parametrize("hold", [lambda bias: bias, nn.Parameter, lambda bias: bias.requires_grad_() * 1])
def test_finfo_min_hides_keys_in_the_reference_too(device, hold):
    bias = torch.zeros(4, 4, device=device)
    bias[1] = torch.finfo(bias.dtype).min
    model = Around(lambda layer, x, module: layer(x, attn_bias=module.content), device)
    assert compare_backends(model, torch.randn(1, 4, 8, device=device), module=Box(hold(bias)))["sdpa"].error < 1e-5


def test_every_float_tensor_of_a_nested_output_counts(monkeypatch):
    def nested(layer, x):
        extremes = x.new_tensor([-torch.inf, torch.nan, torch.finfo(x.dtype).min])
        return x * 1e6, None, {"ids": torch.arange(3), "parts": [x[:0], Box(torch.cat([layer(x).flatten(), extremes]))]}

    monkeypatch.setitem(BACKENDS, "off", Registered(Altered(lambda out: out + 1)))
    monkeypatch.setitem(BACKENDS, "nan", Registered(Altered(lambda out: out * torch.nan)))
    comparison = compare_backends(Around(nested), torch.randn(1, 4, 8))
    assert comparison["sdpa"].error < 1e-5 and comparison["off"].error > 0.1 and comparison["nan"].error == torch.inf


@pytest.mark.parametrize(
    ("function", "note"),
    [(lambda layer, x: layer(x.float()), "reference failed"), (lambda layer, x: layer(x).argmax(), "no float tensor")],
)
def test_without_a_reference_time_and_memory_remain(function, note):
    comparison = compare_backends(Around(function), torch.randn(1, 4, 8))
    assert note in comparison.note and comparison.note in str(comparison)
    assert comparison["sdpa"].error is None and comparison["sdpa"].seconds > 0


@pytest.mark.parametrize(
    "make_mask",
    [
        lambda device: Window(3, 1) & Padding([9], [8], side="left"),
        lambda device: Chunked(4, 1) & Padding([10], [7]),
        lambda device: Packed([0, 4, 9]) & Causal(offset=[1]),
        lambda device: BlockSparse(torch.rand(1, 2, 3, 6) < 0.6, (4, 2)),
        lambda device: torch.rand(11, 11, device=device) < 0.6,
        lambda device: torch.rand(1, 1, 1, 11, device=device) < 0.6,
    ],
)
def test_the_reference_is_right_when_split_into_rows(device, make_mask, monkeypatch):
    monkeypatch.setattr(_reference, "_SCORES_AT_ONCE", 3 * 2 * 11)
    layer = MultiHeadAttention(8, 2, num_kv_heads=1, device=device, dtype=torch.float64)
    x, bias = torch.randn(1, 11, 8, device=device).double(), torch.randn(11, 11, device=device)
    assert compare_backends(layer, x, mask=make_mask(device), attn_bias=bias)["naive"].error < 1e-12


def test_the_reference_never_holds_all_the_scores(monkeypatch):
    monkeypatch.setattr(_reference, "_SCORES_AT_ONCE", 2**14)
    peaks = {}

    def measured(layer, x, bias):
        if x.dtype == torch.float64:
            peaks["reference"] = _measure.peak_bytes(lambda: layer(x, mask=Causal(), attn_bias=bias), [])
            peaks["bias"] = bias.untyped_storage().nbytes()
        return layer(x, mask=Causal(), attn_bias=bias)

    comparison = compare_backends(Around(measured), torch.randn(1, 512, 8), torch.randn(512).expand(512, 512))
    assert peaks["reference"] < 2 * 512 * 512 * 8 / 4 and peaks["bias"] == 512 * 8
    assert comparison["sdpa"].error < 1e-5


@pytest.mark.parametrize("fails", [False, True])
def test_the_module_its_input_and_the_rng_stay_as_they_were(device, fails):
    class Restless(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = TransformerEncoder(2, 8, 2, 8, backend="naive")
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            self.last = self.encoder(x.mul_(2) + torch.randint(3, x.shape, device=x.device) * self.calls)
            if fails and self.encoder.backend == "sdpa":
                raise RuntimeError("broken model")
            return self.last

    model, x = Restless().to(device), torch.randn(1, 3, 8, device=device)
    last = model(x.clone())  # the model now holds a tensor with a graph, which plain deepcopy refuses
    model.encoder.layers[1].eval().backend = "auto"

    def state():
        tensors = [x, torch.get_rng_state(), *model.state_dict().values()]
        tensors += [torch.cuda.get_rng_state()] if device == "cuda" else []
        return [t.tolist() for t in tensors], [module.training for module in model.modules()], repr(model)

    before = state()
    if fails:
        with pytest.raises(RuntimeError, match="broken model"):
            compare_backends(model, x)
    else:
        assert compare_backends(model, x)["sdpa"].error < 1e-5
    assert state() == before and model.last is last


def test_autocast_applies_to_the_backends_but_not_to_the_reference(device):
    with torch.autocast(device, torch.bfloat16):
        comparison = compare_backends(MultiHeadAttention(128, 2, device=device), torch.randn(1, 9, 128, device=device))
    assert all(1e-5 < comparison[name].error < 0.03 for name in available_backends(device))


def test_bad_calls():
    with pytest.raises(ValueError, match="no attnlayers layer"):
        compare_backends(nn.Linear(8, 8), torch.zeros(8))
    with pytest.raises(ValueError, match="meta device"):
        compare_backends(MultiHeadAttention(8, 2, device="meta"), torch.zeros(1, 3, 8, device="meta"))
    with pytest.raises(TypeError, match=r"mask must be bool, got torch\.float32"):
        compare_backends(MultiHeadAttention(8, 2), torch.zeros(1, 3, 8), mask=torch.zeros(3, 3))

"""Choosing, refusing, explaining and registering backends."""

import pytest
import torch
from contract import able_backends, check_backends, expected_refusals, random_inputs, with_gradients

from attnlayers import (
    Backend,
    Causal,
    Padding,
    UnsupportedError,
    attention,
    available_backends,
    explain,
    register_backend,
)
from attnlayers._validation import checked_call
from attnlayers.backends import _auto, _cutlass, _registry

ARGUMENTS = {
    "mask": lambda device: Padding([3, 11]),
    "bias": lambda device: torch.randn(9, 11).to(device, torch.float16),
    "scale": lambda device: 1.0,
    "dropout_p": lambda device: 0.5,
    "softcap": lambda device: 0.5,
    "sinks": lambda device: torch.full((2,), 3.0, device=device),
}


class MeanOfValues(Backend):
    """Attention at a scale of 0, on the CPU."""

    def unavailable(self, device):
        return [] if device.type == "cpu" else ["it needs a CPU"]

    def refusals(self, call):
        return [] if call.scale == 0 else ["scale: it must be 0"]

    def run(self, call):
        visible = call.visible().to(call.value.dtype)
        out = visible / visible.sum(-1, keepdim=True) @ call.zero_padded()[2]
        return out.expand(*call.query.shape[:3], -1), None


@pytest.fixture
def registered():
    register_backend("mean", MeanOfValues())
    yield
    del _registry.BACKENDS["mean"]


@pytest.mark.parametrize("name", ARGUMENTS)
def test_no_backend_ignores_an_argument(device, name):
    plain = random_inputs(device, torch.float16)
    arguments = plain | {name: ARGUMENTS[name](device)}
    for backend in able_backends(arguments):
        change = attention(**arguments, backend=backend) - attention(**plain, backend=backend)
        assert change.abs().max() > 0.1, backend


@pytest.mark.parametrize("name", ["query", "key", "value", "bias", "sinks"])
def test_no_backend_drops_the_only_gradient(device, name):
    arguments = random_inputs(device, torch.float16)
    arguments |= {name: ARGUMENTS[name](device)} if name in ARGUMENTS else {}
    assert all(got[name].any() for got in check_backends(with_gradients(arguments, [name])).values())


def test_a_refusal_gives_every_reason_and_the_way_out():
    with pytest.raises(UnsupportedError, match=r"(?s)'sdpa'.*return_lse.*softcap.*sinks.*backend='auto'.*'naive'"):
        attention(
            **random_inputs("cpu", torch.float32), softcap=1, sinks=torch.ones(2), return_lse=True, backend="sdpa"
        )


def test_a_backend_is_listed_exactly_where_it_runs():
    arguments = random_inputs("cpu", torch.float16)
    assert available_backends() == available_backends("cpu") == ["naive", "sdpa", "block_sparse"]
    for backend in _registry.BACKENDS.keys() - available_backends("cpu"):
        with pytest.raises(UnsupportedError, match=backend):
            attention(**arguments, backend=backend)


@pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0), reason="needs Hopper"
)
def test_cutlass_is_available_on_hopper():
    pytest.importorskip("cuda.bindings")
    assert "cutlass" in available_backends("cuda"), explain(**random_inputs("cuda", torch.float16))


@pytest.mark.parametrize("architecture", [80, 90, 100, 120])
def test_auto_leaves_to_cudnn_what_it_has_native_kernels_for(architecture, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(_cutlass.Cutlass, "unavailable", lambda self, device: [])
    monkeypatch.setattr(_auto, "card_architecture", lambda index: architecture)

    def chosen(mask=None, dtype=torch.bfloat16, q_len=256, softcap=None, trains=False):
        heads = random_inputs("cpu", dtype, q_len=q_len, k_len=256).values()
        call = checked_call(*(t.requires_grad_(trains) for t in heads), mask, None, None, 0.0, softcap, None, False)
        name, plan = _registry.choose("auto", call)
        return name if name == "cutlass" else plan.kernel(call)

    assert chosen() == chosen(Causal()) == ("scaled_dot_product_attention" if architecture > 90 else "cutlass")
    others = {"mask": Padding([1, 2]), "dtype": torch.float32, "q_len": 1, "softcap": 3.0, "trains": True}
    assert {chosen(**{name: value}) for name, value in others.items()} == {"cutlass"}


@pytest.mark.parametrize("options", [{}, {"return_lse": True}, {"dropout_p": 0.1}], ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_explain_agrees_with_attention(device, dtype, options):
    arguments = random_inputs(device, dtype) | options
    for backend in available_backends(device):
        explanation = explain(**arguments, backend=backend)
        if expected_refusals(backend, arguments):
            assert (explanation.backend, explanation.kernel) == (None, None)
            with pytest.raises(UnsupportedError) as refusal:
                attention(**arguments, backend=backend)
            assert all(reason in str(refusal.value) for reason in explanation.reasons[backend])
        else:
            assert explanation.backend == backend and explanation.kernel
    explanation = explain(**arguments)
    assert explanation.backend in able_backends(arguments)
    assert explanation.reasons.keys() == _registry.BACKENDS.keys() - {explanation.backend}
    assert all(explanation.reasons.values())


def test_explain_prints_the_choice_and_the_reasons():
    arguments = random_inputs("cpu", torch.float32)
    assert str(explain(**arguments)).startswith("runs on sdpa: scaled_dot_product_attention\nnot naive: auto prefers")
    assert "not sdpa: softcap" in str(explain(**arguments, softcap=1.0))
    assert str(explain(**arguments, softcap=1.0, backend="sdpa")).startswith("raises UnsupportedError")


def test_sdpa_leaves_torchs_kernel_switches_as_they_were(device):
    attention(**with_gradients(random_inputs(device, torch.float16)), backend="sdpa")
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.usefixtures("registered")
def test_a_registered_backend_runs_refuses_and_is_explained():
    arguments = random_inputs("cpu", torch.float32) | {"mask": Padding([3, 11])}
    arguments["value"][0, :, 3:] = torch.nan
    torch.testing.assert_close(attention(**arguments, scale=0, backend="mean"), attention(**arguments, scale=0))
    with pytest.raises(UnsupportedError, match="scale: it must be 0"):
        attention(**arguments, backend="mean")
    assert explain(**arguments, scale=0, backend="mean").kernel == "MeanOfValues"
    assert explain(**arguments, scale=0).backend != "mean"
    assert "mean" in available_backends("cpu") and "mean" not in available_backends("meta")


@pytest.mark.parametrize(
    ("name", "backend", "kind", "message"),
    [
        ("auto", MeanOfValues(), ValueError, "'auto' is taken"),
        ("naive", MeanOfValues(), ValueError, "'naive' is taken"),
        ("", MeanOfValues(), TypeError, "name must be a non-empty str"),
        ("mean", MeanOfValues, TypeError, "backend must be an instance"),
    ],
)
def test_malformed_registrations(name, backend, kind, message):
    with pytest.raises(kind, match=message):
        register_backend(name, backend)

"""Specs, plans and their cache, and what a backend is never handed."""

import inspect
import warnings

import pytest
import torch
from contract import random_inputs

from attnlayers import Backend, Padding, UnsupportedError, attention, explain
from attnlayers._validation import checked_call
from attnlayers.backends import _auto, _cutlass, _plans, _registry
from attnlayers.backends._plans import CACHE
from attnlayers.backends._registered import Registered
from attnlayers.backends._rewrites import REWRITES, Rewrite
from attnlayers.backends._spec import Spec, spec_of
from attnlayers.kernels.cuda.jit.toolchain import ToolchainError

OPTIONS = {"bias": torch.zeros(9, 11), "dropout_p": 0.1, "softcap": 2.0, "sinks": torch.zeros(2), "return_lse": True}
FOR_EVERY_BACKEND = {"query", "key", "value", "mask", "scale", "backend"}


@pytest.mark.parametrize("backend", ["auto", "block_sparse"])
def test_one_plan_serves_every_length_in_both_passes(device, backend):
    def step(batch, length):
        tensors = random_inputs(device, torch.bfloat16, batch=batch, q_len=length, k_len=length + 70, head_dim=64)
        bias = torch.randn(length, length + 70, device=device).bfloat16().requires_grad_()
        arguments = tensors | {"bias": bias, "mask": Padding([length] * batch), "dropout_p": 0.1, "backend": backend}
        attention(**arguments).sum().backward()
        return explain(**arguments).backend

    def plans():
        return {key: plan for key, plan in CACHE.items() if isinstance(key[1], Spec)}

    first, before = step(2, 9), plans()
    assert {step(batch, length) for batch in (1, 3) for length in (5, 17, 130)} == {first}
    assert plans() == before != {}


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(_plans, "MOST_ENTRIES", 7)
    for size in range(1, 20):
        attention(**random_inputs("cpu", torch.float32, q_len=size, head_dim=size // 2 + 1), backend="block_sparse")
    assert len(CACHE) == 7


def test_every_argument_that_a_backend_may_lack_is_a_feature():
    parameters = inspect.signature(attention).parameters
    gathered = {"page_table", "key_lengths"}  # for a backend that lacks "stored_keys"
    assert parameters.keys() == FOR_EVERY_BACKEND | OPTIONS.keys() | gathered
    plain = {name: each.default for name, each in parameters.items() if name not in {"backend", *gathered}}
    for name, value in OPTIONS.items():
        call = checked_call(**plain | random_inputs("cpu", torch.float32) | {name: value})
        assert spec_of(call).features == (name,)


class Values(Backend):
    """Written before any later feature existed, so it refuses nothing."""

    def refusals(self, call):
        return []

    def run(self, call):
        return call.value, None


def test_a_later_feature_is_rewritten_or_refused_for_a_backend_that_does_not_know_it(monkeypatch):
    monkeypatch.setitem(_registry.BACKENDS, "values", Registered(Values()))
    monkeypatch.setattr(_registry, "spec_of", lambda call: spec_of(call)._replace(features=("doubled",)))
    tensors = random_inputs("cpu", torch.float32, k_len=9)
    with pytest.raises(UnsupportedError, match="doubled: it does not take"):
        attention(**tensors, backend="values")
    monkeypatch.setitem(REWRITES, "doubled", Rewrite(lambda call: call._with(value=2 * call.value), "twice the values"))
    CACHE.clear()
    assert torch.equal(attention(**tensors, backend="values"), 2 * tensors["value"])
    assert explain(**tensors, backend="values").kernel == "Values, after a rewrite with twice the values"


def test_explain_names_a_rewrite():
    tensors = random_inputs("cpu", torch.float32) | {"scale": -1.0}
    assert "rewrite" in explain(**tensors, backend="sdpa").kernel
    assert "rewrite" not in explain(**tensors, backend="naive").kernel


def test_auto_says_once_which_extra_a_gpu_lacks(monkeypatch):
    def lacks_toolchain(index):
        raise ToolchainError("install attnlayers' `cuda` extra")

    class OnGpu(torch.Tensor):
        is_cuda = True

    monkeypatch.setattr(_cutlass, "_card_problem", lambda index: None)
    monkeypatch.setattr(_cutlass, "check_compiles_for", lacks_toolchain)
    monkeypatch.setattr(_cutlass, "_toolchain_problem", _cutlass._toolchain_problem.__wrapped__)
    _cutlass._warn_once.cache_clear()
    tensors = {name: tensor.as_subclass(OnGpu) for name, tensor in random_inputs("cpu", torch.float16).items()}
    call = checked_call(*tensors.values(), None, None, None, 0.0, None, None, False)
    spec = spec_of(call)._replace(device=torch.device("cuda", 0))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [_auto.choose_automatically(spec, call)[0] for _ in range(3)] == ["sdpa"] * 3
    _cutlass._warn_once.cache_clear()
    assert len(caught) == 1 and "`cuda` extra" in str(caught[0].message)

"""A backend turns a spec into a plan, or into reasons. Both are kept, in the one cache that every call goes through."""

import threading
from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ._base import AttentionCall
from ._rewrites import REWRITES, Rewrite
from ._spec import Spec

T = TypeVar("T")
Outputs = tuple[Tensor, Tensor | None]  # the second is the LSE, if the call asks for it

_REFUSALS = {
    "return_lse": "return_lse: it does not return the LSE",
    "torch.func": "torch.func: its transforms cannot pass through the kernels",
    "forward-mode": "gradients: it has no forward-mode derivative",
}


# Plans by their spec, and those plans at the sizes that they have met. It holds no tensor.
CACHE: dict[Hashable, Any] = {}
MOST_ENTRIES = 2048
_keeping = threading.Lock()


def keep(key: Hashable, value: T) -> T:
    """The oldest entry makes room, so that a hit is a plain lookup."""
    with _keeping:
        CACHE[key] = value
        if len(CACHE) > MOST_ENTRIES:
            del CACHE[next(iter(CACHE))]
    return value


class Plan:
    """Runs the calls of one spec, whatever their lengths. It keeps no tensor."""

    def refusals(self, call: AttentionCall) -> list[str]:
        """Reasons that the spec cannot tell, such as a limit on lengths."""
        return []

    def run(self, call: AttentionCall) -> Outputs:
        """No dim of the call is empty."""
        raise NotImplementedError

    def kernel(self, call: AttentionCall) -> str:
        """What `run` would execute, for `explain`."""
        raise NotImplementedError

    def sized_for(self, call: AttentionCall, tensors: Sequence[Tensor | None]) -> Any:
        """What can `run` this call, and any of its signature, on these `tensors` as they are; or None."""
        return None


class Planner:
    """A backend, as the package sees it."""

    native: tuple[str, ...] = ()  # any other feature is rewritten or refused, and never reaches `plan`

    def takes(self, feature: str) -> bool:
        return feature in self.native

    def unavailable(self, device: torch.device) -> list[str]:
        """Every reason why no call can run on this device."""
        return []

    def plan(self, spec: Spec) -> Plan | list[str]:
        raise NotImplementedError


class Rewritten(Plan):
    """Runs each call through `rewrites`, so no call goes straight to the kernels."""

    def __init__(self, plan: Plan, rewrites: list[Rewrite]) -> None:
        self.plan, self.rewrites = plan, rewrites

    def refusals(self, call: AttentionCall) -> list[str]:
        return self.plan.refusals(call)

    def run(self, call: AttentionCall) -> Outputs:
        out, lse = self.plan.run(self._rewritten(call))
        return out.to(call.query.dtype), lse

    def kernel(self, call: AttentionCall) -> str:
        notes = (f", after a rewrite with {rewrite.summary}" for rewrite in self.rewrites)
        return self.plan.kernel(self._rewritten(call)) + "".join(notes)

    def _rewritten(self, call: AttentionCall) -> AttentionCall:
        for rewrite in self.rewrites:
            call = rewrite.apply(call)
        return call


def _make_plan(planner: Planner, spec: Spec) -> Plan | list[str]:
    native, rewrites, reasons, dtype = [], [], [], spec.dtype
    for feature in spec.features:
        if planner.takes(feature):
            native.append(feature)
        elif feature in REWRITES:
            rewrites.append(REWRITES[feature])
            dtype = dtype if rewrites[-1].dtype is None else rewrites[-1].dtype
        else:
            reasons.append(_REFUSALS.get(feature, f"{feature}: it does not take this argument"))
    plan = planner.plan(Spec(spec.device, dtype, spec.head_dim, spec.value_dim, tuple(native)))
    if isinstance(plan, list):
        return plan + reasons
    if reasons:
        return reasons
    return Rewritten(plan, rewrites) if rewrites else plan


def plan_of(planner: Planner, spec: Spec) -> Plan | list[str]:
    if torch.compiler.is_compiling() or type(spec.head_dim) is not int or type(spec.value_dim) is not int:
        return _make_plan(planner, spec)  # a tracer's sizes cannot be looked up, and its graph keeps the outcome
    return CACHE.get((planner, spec)) or keep((planner, spec), _make_plan(planner, spec))


def plan_for(planner: Planner, spec: Spec, call: AttentionCall) -> Plan | list[str]:
    """The plan of the call's spec, or every reason why the backend cannot run this very call."""
    plan = plan_of(planner, spec)
    if isinstance(plan, list):
        return plan
    reasons = plan.refusals(call)
    return reasons if reasons else plan

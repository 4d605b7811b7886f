"""Backends by name."""

import torch

from .._checks import describe, flag
from .._tracing import wants_standard_operators
from ._auto import choose_automatically
from ._base import AttentionCall, Backend, UnsupportedError
from ._block_sparse import BLOCK_SPARSE
from ._cutlass import CUTLASS, CUTLASS_MMA
from ._cutlass_8bit import CUTLASS_8BIT
from ._naive import NAIVE
from ._plans import Plan, Planner, plan_for
from ._registered import Registered
from ._sdpa import Sdpa, StandardSdpa
from ._spec import spec_of

BACKENDS: dict[str, Planner] = {
    "naive": NAIVE,
    "sdpa": Sdpa(allow_cudnn=True),
    "cutlass": CUTLASS,
    "cutlass_mma": CUTLASS_MMA,
    "block_sparse": BLOCK_SPARSE,
}
# These keep an error bound of their own, and are listed only on request. A user's backend of the same name comes first.
LOSSY: dict[str, Planner] = {"cutlass_8bit": CUTLASS_8BIT}
_STANDARD = StandardSdpa(allow_cudnn=True)


def register_backend(name: str, backend: Backend) -> None:
    """Makes `backend=name` work everywhere. `auto` chooses among the built-in backends only."""
    if not isinstance(name, str) or not name:
        raise TypeError(f"name must be a non-empty str, got {describe(name)}")
    if not isinstance(backend, Backend):
        raise TypeError(f"backend must be an instance of a Backend subclass, got {describe(backend)}")
    if name == "auto" or name in BACKENDS:
        raise ValueError(f"the backend name {name!r} is taken")
    BACKENDS[name] = Registered(backend)


def planner_named(name: str) -> Planner:
    return BACKENDS[name] if name in BACKENDS else LOSSY[name]


def listed(lossy: bool) -> dict[str, Planner]:
    return {name: planner_named(name) for name in (*BACKENDS, *(LOSSY if flag("lossy", lossy) else ()))}


def available_backends(device: torch.device | str | None = None, *, lossy: bool = False) -> list[str]:
    """The backends that run on `device` (default: torch's default device). Each may still refuse a given call.

    `lossy` adds those that give up accuracy for speed.
    """
    device = torch.get_default_device() if device is None else torch.device(device)
    return [name for name, backend in listed(lossy).items() if not backend.unavailable(device)]


def check_backend_name(name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"backend must be a str, got {describe(name)}")
    if name != "auto" and name not in BACKENDS and name not in LOSSY:
        raise ValueError(f"backend must be one of {['auto', *listed(True)]}, got {name!r}")
    return name


def reasons_against(call: AttentionCall, lossy: bool = False) -> dict[str, list[str]]:
    """For each backend, every reason why it cannot run the call."""
    plans = {name: plan_for(planner, spec_of(call), call) for name, planner in listed(lossy).items()}
    return {name: list(plan) if isinstance(plan, list) else [] for name, plan in plans.items()}


def choose(name: str, call: AttentionCall) -> tuple[str, Plan]:
    """The name of the backend that runs the call, and its plan."""
    if wants_standard_operators() and not isinstance(BACKENDS.get(check_backend_name(name)), Registered):
        plan = plan_for(_STANDARD, spec_of(call), call)
        return ("naive", NAIVE) if name == "naive" or isinstance(plan, list) else ("sdpa", plan)
    if check_backend_name(name) == "auto":
        return choose_automatically(spec_of(call), call)
    if isinstance(plan := plan_for(planner_named(name), spec_of(call), call), list):
        able = [other for other, reasons in reasons_against(call).items() if not reasons]
        lines = "".join(f"\n  - {reason}" for reason in plan)
        raise UnsupportedError(f"backend {name!r} cannot run this call:{lines}\nUse backend='auto', or one of {able}.")
    return name, plan

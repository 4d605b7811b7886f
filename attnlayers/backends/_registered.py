"""A user's `Backend` among ours."""

import torch

from ._base import AttentionCall, Backend
from ._plans import Outputs, Plan, Planner
from ._spec import Spec


class Registered(Planner, Plan):
    """It is asked about each call, since it may go by anything in it."""

    # What `Backend.refusals` has always been shown. This never grows: a backend cannot refuse what it does not know of.
    native = (
        *("return_lse", "softcap", "signed_scale", "sinks", "dropout_p", "bias", "few_keys"),
        *("torch.func", "forward-mode"),
    )

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def unavailable(self, device: torch.device) -> list[str]:
        return self.backend.unavailable(device)

    def plan(self, spec: Spec) -> Plan:
        return self

    def refusals(self, call: AttentionCall) -> list[str]:
        return [*self.backend.unavailable(call.query.device), *self.backend.refusals(call)]

    def run(self, call: AttentionCall) -> Outputs:
        return self.backend.run(call)

    def kernel(self, call: AttentionCall) -> str:
        return self.backend.kernel(call)

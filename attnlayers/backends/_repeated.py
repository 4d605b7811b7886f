"""A call whose signature is known goes straight to its plan, if that has no launches to go to."""

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._autocast import is_autocast_on
from ..masks._lowered import LoweredMask
from ._base import AttentionCall
from ._plans import Plan


class Repeated:
    """What the checks and the choice made of a call, less its tensors."""

    def __init__(self, plan: Plan, call: AttentionCall) -> None:
        self.plan, self.band, self.return_lse = plan, LoweredMask(*call._mask[:2]), call.return_lse
        self.scalars = call.scale, call.dropout_p, call.softcap

    def run(self, tensors: tuple[Any, ...]) -> Any:
        query, key, value, bias, sinks = tensors[:5]
        mask = self.band.with_tensors(tensors[5:])
        outputs = self.plan.run(AttentionCall(query, key, value, bias, *self.scalars, sinks, self.return_lse, mask))
        return outputs if self.return_lse else outputs[0]


def repeated(plan: Plan, call: AttentionCall, tensors: Sequence[Tensor | None]) -> Repeated | None:
    """None unless `tensors` are all of the call's, as they were given."""
    kind = call.query.device.type
    if kind not in ("cpu", "cuda") or is_autocast_on(kind) or call._mask.blocks is not None:  # as in a signature
        return None
    own = call.query, call.key, call.value, call.bias, call.sinks, *call._mask.tensors()
    is_as_given = call._term is None and len(own) == len(tensors) and all(map(operator.is_, own, tensors))
    return Repeated(plan, call) if is_as_given else None

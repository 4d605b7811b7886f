"""Position terms as a dense bias, which every backend takes."""

from torch import Tensor, float64

from ..biases._lowered import LoweredBias
from ..biases._tensors import widened_bias
from ..kernels.bias_levels import row_levels
from . import _redraw, _registry
from ._base import AttentionCall
from ._naive import NAIVE
from ._plans import Outputs


def with_dense_bias(call: AttentionCall, bias: LoweredBias) -> tuple[AttentionCall, Tensor | None]:
    """The call, and the (..., 1) level that was taken off each row of the bias's tensor.

    A level such as -1e9 would round the terms away.
    """
    q_len, k_len, device = call.query.shape[2], call.key.shape[2], call.query.device
    terms = LoweredBias(None, bias.terms).to_dense(q_len, k_len, call._mask.queries)
    if bias.plane is None:
        return call._with(bias=terms), None
    if call.sinks is not None or k_len == 0:  # a head's sink cannot follow each row's level
        dtype = float64 if device.type in ("cpu", "cuda") else terms.dtype
        return call._with(bias=terms + widened_bias(bias.plane, dtype)), None
    plane = widened_bias(bias.plane, terms.dtype)
    level = row_levels(plane, call._mask.to_dense(q_len, k_len, device))
    return call._with(bias=terms + (plane - level)), level


def attend_whole(backend: str, call: AttentionCall, bias: LoweredBias) -> Outputs:
    call, level = with_dense_bias(call, bias)
    _, plan = _registry.choose(backend, call)
    out, lse = _redraw.run(NAIVE if call._is_empty else plan, call)
    if not call.return_lse or lse is None:
        return out, None
    return out, lse if level is None else (lse + level.squeeze(3)).to(lse.dtype)

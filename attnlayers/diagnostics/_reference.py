"""The `naive` backend a few query rows at a time, so that memory stays linear in the length."""

from typing import Any

from torch import Tensor

from .._validation import checked_call
from ..backends import AttentionCall
from ..backends._registry import choose
from ..biases._base import Bias
from ..functional import attention
from ..masks import Mask
from ..masks._cropped import cropped, cropped_plane

_SCORES_AT_ONCE = 2**23  # 64 MiB in float64, of which naive holds about four


def attention_by_rows(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    mask: Mask | Tensor | None = None,
    bias: Tensor | Bias | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    backend: str,
) -> Tensor:
    if isinstance(bias, Bias):  # it goes by blocks of rows itself
        options: dict[str, Any] = {"scale": scale, "dropout_p": dropout_p, "softcap": softcap, "sinks": sinks}
        return attention(query, key, value, mask=mask, bias=bias, backend=backend, **options)
    call = checked_call(query, key, value, mask, bias, scale, dropout_p, softcap, sinks, False)
    batch, heads, q_len, _ = query.shape
    step = max(1, _SCORES_AT_ONCE // max(1, batch * heads * key.shape[2]))
    out = call.query.new_empty(batch, heads, q_len, value.shape[3])
    for start in range(0, q_len, step):
        rows = slice(start, min(start + step, q_len))
        part = _restricted(call, rows)
        out[:, :, rows] = choose(backend, part)[1].run(part)[0]
    return out


def _restricted(call: AttentionCall, rows: slice) -> AttentionCall:
    keys = slice(0, call.key.shape[2])
    bias = None if call.bias is None else cropped_plane(call.bias, rows, keys)
    mask = cropped(call._mask, rows, keys).lowered
    return call._with(query=call.query[:, :, rows], bias=bias, _mask=mask)

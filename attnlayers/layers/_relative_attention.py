"""Attention with Transformer-XL's relative-position scores, on heads and a projected table."""

import torch
from torch import Tensor

from .._torch_private import are_transforms_active, is_in_dual_level
from .._validation import checked_call
from ..backends import AttentionCall
from ..backends._redraw import may_redraw
from ..biases._relative import position_bias
from ..functional import _attention_weights, _without_autocast, attention
from ..masks import Mask
from ..masks._cropped import Lowered
from ._relative_blocks import attend_in_blocks

# Self-attention up to these lengths keeps its position scores for backward, and so computes nothing twice.
_CPU_LENGTH = 512
_DEVICE_LENGTH = 1024


def relative_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    content_bias: Tensor,
    distance_bias: Tensor,
    table: Tensor,
    first_diagonal: int,
    *,
    mask: Mask | Tensor | None,
    bias: Tensor | None = None,
    dropout_p: float,
    backend: str,
    need_weights: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The output and, if needed, the weights, of the scores ((qᵢ + u) · kⱼ + (qᵢ + v) · table[r]) / √D + bias.

    u is `content_bias` and v `distance_bias`, both (H, D). `table` is (B or 1, n, H, D); r is j - i - first_diagonal.
    The mask must hide every score whose r is outside the table: long calls do not visit them.
    """
    call = checked_call(query, key, value, mask, bias, None, dropout_p, None, None, False)
    dtype = call.query.dtype
    with _without_autocast(call.query):
        position_query = call.query + distance_bias.to(dtype)[:, None]
        call.query = call.query + content_bias.to(dtype)[:, None]
        table = (table * call.scale).to(dtype)
        if not need_weights and _takes_blocks(call):
            return attend_in_blocks(call, position_query, table, first_diagonal, backend), None
        bias = position_bias(position_query, table, first_diagonal, key.shape[2], call.bias, call._mask)
        mask = Lowered(call._mask)
        out = attention(call.query, call.key, call.value, mask=mask, bias=bias, dropout_p=dropout_p, backend=backend)
        return out, _attention_weights(call.query, call.key, mask, bias) if need_weights else None


def _takes_blocks(call: AttentionCall) -> bool:
    q_len, k_len = call.query.shape[2], call.key.shape[2]
    is_short = q_len * (q_len + k_len) <= 2 * (_CPU_LENGTH if call.query.is_cpu else _DEVICE_LENGTH) ** 2
    if torch.compiler.is_compiling():
        from torch.fx.experimental.symbolic_shapes import statically_known_true  # it loads sympy

        # Asking a dynamic length would tie the graph to the answer. A recomputed operator would draw a new seed.
        return not (statically_known_true(is_short) or may_redraw(call))
    # Neither torch.func nor a forward-mode derivative passes through an operator.
    return not (is_short or are_transforms_active() or is_in_dual_level())

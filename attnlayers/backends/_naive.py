"""The textbook formula: products in the input dtype, softmax in at least float32."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.bias_levels import row_levels
from ._base import AttentionCall
from ._plans import Outputs, Plan, Planner
from ._redraw import may_redraw, repeatable_dropout
from ._spec import Spec


class Softmax(NamedTuple):
    weights: Tensor  # (B, H, Tq, Tk), in the input dtype
    lse: Tensor | None
    sees_a_key: Tensor | None  # broadcasts to (B, H, Tq, 1); None if every row does


def _by_key_head(tensor: Tensor, key_heads: int) -> Tensor:
    """(B, H, T, X) to (B · Hkv, H / Hkv · T, X), so that keys and values need no repeating."""
    batch, heads, length, width = tensor.shape
    return tensor.reshape(batch * key_heads, heads // key_heads * length, width)


def _scores(call: AttentionCall, query: Tensor, key: Tensor) -> Tensor:
    # alpha scales inside the accumulator, so fp16 does not overflow on the unscaled product.
    # baddbmm skips the product at alpha 0, NaNs and all.
    alpha, query = (1.0, query * 0) if call.scale == 0 else (call.scale, query)
    grouped = _by_key_head(query, key.shape[1])
    scores = torch.baddbmm(query.new_zeros(()), grouped, key.flatten(0, 1).transpose(1, 2), beta=0, alpha=alpha)
    scores = scores.view(*query.shape[:3], key.shape[2]).to(torch.promote_types(query.dtype, torch.float32))
    return call._scoring.transformed(scores)


def softmax(call: AttentionCall, query: Tensor, key: Tensor) -> Softmax:
    """The attention weights before dropout, from a query and key whose padding is zero."""
    logits, k_len = _scores(call, query, key), key.shape[2]
    visible, sees_a_key = call.visible(), None
    sinks = None if call.sinks is None else call.sinks[None, :, None, None]
    level = None
    if call.bias is not None:
        bias = call.bias.to(torch.promote_types(call.bias.dtype, logits.dtype))
        if k_len > 0:
            level = row_levels(bias, visible, sinks)
            bias, sinks = bias - level, None if sinks is None else sinks - level
        logits = logits + bias
    if visible is not None:
        logits = torch.where(visible, logits, -torch.inf)
        sees_a_key = visible.any(-1, keepdim=True)
    has_logit = sees_a_key
    if sinks is not None or k_len == 0:
        # With no keys, a sink of -inf gives the reductions a column to run over.
        sinks = logits.new_full((1, 1, 1, 1), -torch.inf) if sinks is None else sinks.to(logits.dtype)
        logits = torch.cat([logits, sinks.expand(*logits.shape[:3], 1)], -1)
        if k_len == 0:
            has_logit = sinks != -torch.inf
        elif sees_a_key is not None:
            has_logit = sees_a_key | (sinks != -torch.inf)
    if has_logit is not None:
        logits = torch.where(has_logit, logits, 0)

    weights = logits.softmax(-1)[..., :k_len].to(query.dtype)
    if sees_a_key is not None:
        weights = torch.where(sees_a_key, weights, 0)
    if not call.return_lse:
        return Softmax(weights, None, sees_a_key)
    # logsumexp's own gradient loses log(sum) beside a large maximum.
    row_max = logits.detach().amax(-1, keepdim=True)
    lse = row_max + (logits - row_max).logsumexp(-1, keepdim=True)
    if level is not None:
        lse = lse + level
    if has_logit is not None:
        lse = torch.where(has_logit, lse, -torch.inf)
    return Softmax(weights, lse.squeeze(-1).to(torch.promote_types(query.dtype, torch.float32)), sees_a_key)


class Naive(Planner, Plan):
    native = (
        *("return_lse", "softcap", "signed_scale", "sinks", "dropout_p", "bias", "few_keys"),
        *("torch.func", "forward-mode"),
    )

    def plan(self, spec: Spec) -> Plan:
        return self

    def run(self, call: AttentionCall) -> Outputs:
        query, key, value = call.zero_padded()
        weights, lse, sees_a_key = softmax(call, query, key)
        if call.dropout_p:
            weights = (repeatable_dropout if may_redraw(call) else F.dropout)(weights, call.dropout_p)
        out = torch.bmm(_by_key_head(weights, key.shape[1]), value.flatten(0, 1)).view(*query.shape[:3], value.shape[3])
        return out if sees_a_key is None else torch.where(sees_a_key, out, 0), lse

    def kernel(self, call: AttentionCall) -> str:
        return "matmul, softmax, matmul"


NAIVE = Naive()

"""Multi-head attention as a module."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._checks import describe, dropout_rate, flag, integer
from ..backends._stored import Stored
from ..biases._base import Bias
from ..cache._kv_cache import KVCache
from ..cache._one_step import as_one_step
from ..cache._step import Step
from ..functional import _attention_weights, _dense_bias, attention
from ..masks import Mask
from ..masks._lowered import Extent
from ..masks._offsets import query_offset
from ._arguments import check_sequences, epsilon
from ._options import check_attended, checked_options, expect_attend, score_options
from ._overrides import note_reached, reaching
from ._rotary import RotaryEmbedding
from ._rotary_positions import appended, at_their_positions
from ._switch import Switchable

_Inputs = tuple[Tensor, Tensor, Tensor]


class MultiHeadAttention(Switchable):
    """Self- or cross-attention over (B, T, E) inputs, with the projections `q_proj`, `k_proj`, `v_proj`, `out_proj`.

    Args:
        embed_dim: the width of the query and of the output.
        num_heads: the number of query heads.
        num_kv_heads: the number of key and value heads, a divisor of `num_heads`; by default `num_heads`.
        head_dim: by default `embed_dim / num_heads`.
        kv_dim: the width of the key and the value; by default `embed_dim`.
        dropout: the share of attention weights to drop in training mode.
        bias: whether the projections add a bias.
        rotary: turns the query and key heads by their positions, after `project`.
        qk_norm: whether each query and key head passes through an RMSNorm, `q_norm` or `k_norm`, with `qk_norm_eps`.
        scale: of the scores; by default 1 / sqrt(head_dim).
        softcap: the bound on the scores before the bias.
        sinks: whether each head learns one more logit for the softmax's denominator, in the parameter `sinks`.
        value_head_dim: by default `head_dim`.
        backend: "auto", or the backend that must run every call.
    """

    _given_options: Mapping[str, Any] = {}

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        *,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        kv_dim: int | None = None,
        dropout: float = 0.0,
        bias: bool = True,
        rotary: RotaryEmbedding | None = None,
        qk_norm: bool = False,
        qk_norm_eps: float = 1e-6,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: bool = False,
        value_head_dim: int | None = None,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.embed_dim = integer("embed_dim", embed_dim, 1)
        self.num_heads = integer("num_heads", num_heads, 1)
        self.num_kv_heads = self.num_heads if num_kv_heads is None else integer("num_kv_heads", num_kv_heads, 1)
        if self.num_heads % self.num_kv_heads:
            raise ValueError(f"num_kv_heads must divide num_heads, {num_heads}, got {num_kv_heads}")
        if head_dim is None and self.embed_dim % self.num_heads:
            raise ValueError(f"num_heads must divide embed_dim, {embed_dim}, unless head_dim is given; got {num_heads}")
        self.head_dim = self.embed_dim // self.num_heads if head_dim is None else integer("head_dim", head_dim, 1)
        self.kv_dim = self.embed_dim if kv_dim is None else integer("kv_dim", kv_dim, 1)
        self.dropout = dropout_rate("dropout", dropout)
        self.backend = backend
        self._given_options = checked_options(scale, softcap, sinks, value_head_dim)
        value_dim = self._given_options.get("value_head_dim", self.head_dim)
        if sinks:
            self.sinks = nn.Parameter(torch.zeros(self.num_heads, device=device, dtype=dtype))
        if score_options(self) and type(self).forward is not MultiHeadAttention.forward:
            self.register_forward_pre_hook(expect_attend)
            self.register_forward_hook(check_attended)

        linear = partial(nn.Linear, bias=flag("bias", bias), device=device, dtype=dtype)
        self.q_proj = linear(self.embed_dim, self.num_heads * self.head_dim)
        self.k_proj = linear(self.kv_dim, self.num_kv_heads * self.head_dim)
        self.v_proj = linear(self.kv_dim, self.num_kv_heads * value_dim)
        self.out_proj = linear(self.num_heads * value_dim, self.embed_dim)
        self.qk_norm, eps = flag("qk_norm", qk_norm), epsilon("qk_norm_eps", qk_norm_eps)
        if self.qk_norm:
            self.q_norm = nn.RMSNorm(self.head_dim, eps, device=device, dtype=dtype)
            self.k_norm = nn.RMSNorm(self.head_dim, eps, device=device, dtype=dtype)
        if rotary is not None and not isinstance(rotary, RotaryEmbedding):
            raise TypeError(f"rotary must be a RotaryEmbedding or None, got {describe(rotary)}")
        if rotary is not None and rotary.dim > self.head_dim:
            raise ValueError(f"rotary's dim must be at most the head dim, {self.head_dim}, got {rotary.dim}")
        self.rotary = rotary

    def reset_parameters(self) -> None:
        """Zeroes the sinks. As in torch.nn, the children reset their own."""
        if "sinks" in self._given_options:
            nn.init.zeros_(self.sinks)

    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        *,
        mask: Mask | Tensor | None = None,
        attn_bias: Tensor | Bias | None = None,
        cache: KVCache | None = None,
        need_weights: bool = False,
        positions: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor | None]:
        """The (B, Tq, embed_dim) output, or `(out, weights)` with `need_weights=True`.

        Args:
            query: (B, Tq, embed_dim).
            key: (B, Tk, kv_dim); by default `query`.
            value: (B, Tk, kv_dim); by default `key`.
            mask: a `Mask`, or a bool tensor that is True where visible: (Tq, Tk) or broadcastable 4-D.
            attn_bias: added to the scores: (Tq, Tk), broadcastable 4-D, or a position term.
            cache: gains the new keys and values. If `key` is not `query`, it keeps their projections instead.
            need_weights: also compute the (B, H, Tq, Tk) weights before dropout.
            positions: (B or 1, Tq) or (Tq,), for `rotary` in self-attention. Masks and position terms ignore them.
        """
        if need_weights is not False:
            flag("need_weights", need_weights)
        if key is None and value is not None:
            raise ValueError("value was given without key; pass key as well")
        key = query if key is None else key
        inputs = query, key, key if value is None else value
        if positions is not None and (self.rotary is None or key is not query):
            raise ValueError("positions serve rotary self-attention only; give the layer rotary=, and leave key out")

        def run() -> "Tensor | tuple[Tensor, Tensor | None]":  # torch 2.8 cannot trace making a union
            if cache is None or cache._step is None:
                heads, visible = self._heads(inputs, mask, positions), mask
            elif key is query:
                heads, visible = self._heads_with_history(inputs, cache._step, mask, attn_bias, need_weights, positions)
            else:
                heads, visible = self._heads_with_memory(inputs, cache._step, mask, attn_bias)
            bias = attn_bias
            if isinstance(bias, Bias) and not _is_ours(self, "attend"):  # an override may take it for a tensor
                bias = _dense_bias(heads[0], heads[1], visible, bias, self._given_options.get("scale"))
            attend = partial(self._attend_with_options, heads) if self._given_options else partial(self.attend, *heads)
            out, weights = attend(mask=visible, attn_bias=bias, need_weights=need_weights)
            out = self.out_proj(out.transpose(1, 2).flatten(2))
            return (out, weights) if need_weights else out

        if cache is None:
            return run()
        self._check_inputs(*inputs)
        return as_one_step(cache, self, query, mask, run, stores_tokens=key is query)

    def project(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Turns the (B, T, width) inputs into (B, heads, T, head_dim). Override it to transform the heads."""
        self._check_inputs(query, key, value)
        query, key, value = self._query_heads(query), self._split(self.k_proj(key)), self.v_proj(value)
        value_dim = self._given_options.get("value_head_dim", self.head_dim)
        batch, length, width = value.shape
        value = value.view(batch, length, width // value_dim, value_dim).transpose(1, 2)
        return query, _normalised(self.k_norm, key) if self.qk_norm else key, value

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        mask: Mask | Tensor | None = None,
        attn_bias: Tensor | Bias | None = None,
        need_weights: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Turns heads into the (B, H, Tq, head_dim) output and the weights, or None. Override it to change scores."""
        dropout_p, options = self.dropout if self.training else 0.0, score_options(self) if self._given_options else {}
        if options and not (_is_ours(self, "attend") and type(self).forward is MultiHeadAttention.forward):
            note_reached("attend")
        out = self._attention(
            query, key, value, mask=mask, bias=attn_bias, dropout_p=dropout_p, backend=self.backend, **options
        )
        return out, _attention_weights(query, key, mask, attn_bias, **options) if need_weights else None

    _own_methods: tuple[object, ...] = (project, attend)  # to tell them from a user's

    @staticmethod
    def query_positions(query: Tensor, key: Tensor, mask: Mask | Tensor | None) -> Tensor:
        """For `attend`'s arguments, the (B or 1, Tq) index of the key that each query lines up with, cached or not."""
        offset = query_offset(mask, Extent(None, None, query.shape[2], key.shape[2], query.device))
        rows = torch.arange(query.shape[2], device=query.device).unsqueeze(0)
        if not torch.compiler.is_compiling() and type(offset) is int and offset == 0:
            return rows
        return rows + offset

    def _attend_with_options(self, heads: _Inputs, **arguments: Any) -> tuple[Tensor, Tensor | None]:
        got = (heads[2].value if type(heads[2]) is Stored else heads[2]).shape[3]
        if (width := self._given_options.get("value_head_dim", got)) != got:
            raise ValueError(f"project must give values of value_head_dim, {width}, got {got}")
        if (options := score_options(self)) and not _is_ours(self, "attend"):
            return reaching(self, "attend", " and ".join(options), lambda: self.attend(*heads, **arguments))
        return self.attend(*heads, **arguments)

    def _heads(self, inputs: _Inputs, mask: Mask | Tensor | None, positions: Tensor | None) -> _Inputs:
        query, key, value = self.project(*inputs)
        if self.rotary is not None:
            query, key = at_their_positions(self, self.rotary, query, key, inputs[1] is inputs[0], mask, positions)
        return query, key, value

    def _heads_with_history(
        self,
        inputs: _Inputs,
        step: Step,
        mask: Mask | Tensor | None,
        bias: Tensor | Bias | None,
        need_weights: bool,
        positions: Tensor | None,
    ) -> tuple[_Inputs, Mask]:
        query, key, value = self.project(*inputs)
        step.check_tokens(key)
        has_kernels = step.has_kernels(self.backend, query)
        query, key = appended(step, self, self.rotary, query, key, value, positions, has_kernels)
        in_place = has_kernels and _is_ours(self, "attend") and self._attention is attention
        key, value, mask = step.heads(self, query, (key, value), mask, bias, need_weights, in_place)
        return (query, key, value), mask

    def _heads_with_memory(
        self, inputs: _Inputs, step: Step, mask: Mask | Tensor | None, bias: Tensor | Bias | None
    ) -> tuple[_Inputs, Mask]:
        if self.rotary is not None:
            raise ValueError("with cache=, rotary serves self-attention only; leave key out, or drop rotary")
        query, key, value = inputs
        if (kept := step.recalled(self, query, (key, value), bias)) is None:
            heads = self.project(query, key, value)
            heads = heads[0], *step.remember(self, (key, value), (heads[1], heads[2]))
        elif _is_ours(self, "project"):
            heads = self._query_heads(query), *kept
        else:  # an override may change the query too
            heads = self.project(query, key[:, :0], value[:, :0])[0], *kept
        return heads, step.memory_mask(mask)

    def _query_heads(self, query: Tensor) -> Tensor:
        heads = self._split(self.q_proj(query))
        return _normalised(self.q_norm, heads) if self.qk_norm else heads

    def _split(self, projected: Tensor) -> Tensor:
        # The head count is inferred, because a tensor-parallel projection gives only this rank's heads.
        batch, length, width = projected.shape
        return projected.view(batch, length, width // self.head_dim, self.head_dim).transpose(1, 2)

    def _check_inputs(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        check_sequences("query", query, self.embed_dim)
        if key is query and self.kv_dim != self.embed_dim:
            raise ValueError(f"key must be given, as (batch, length, {self.kv_dim}), since kv_dim is not embed_dim")
        if key is not query:
            check_sequences("key", key, self.kv_dim)
            if key.shape[0] != query.shape[0]:
                raise ValueError(
                    f"key must have the query's batch size, {query.shape[0]}, got shape {tuple(key.shape)}; "
                    "inputs are (batch, length, width)"
                )
        if value is not key:
            check_sequences("value", value, self.kv_dim)
            if value.shape != key.shape:
                raise ValueError(f"value must have the key's shape, {tuple(key.shape)}, got {tuple(value.shape)}")

    def extra_repr(self) -> str:
        options = "".join(f"{name}={value}, " for name, value in self._given_options.items())
        return (
            f"num_heads={self.num_heads}, num_kv_heads={self.num_kv_heads}, head_dim={self.head_dim}, "
            f"dropout={self.dropout}, {options}backend={self.backend!r}"
        )


def _is_ours(layer: MultiHeadAttention, method: str) -> bool:
    if not any(getattr(type(layer), method) is own for own in layer._own_methods):
        return False
    # Tensor and context parallelism wrap methods on the instance, and keep their meaning.
    own = layer.__dict__.get(method)
    return own is None or (isinstance(own, partial) and own.func.__module__.startswith("attnlayers.distributed"))


def _normalised(norm: nn.RMSNorm, heads: Tensor) -> Tensor:
    # Under autocast the heads are narrower than the weight. Tokens come first in memory, which spares the norm a copy.
    return norm(heads.transpose(1, 2).to(norm.weight.dtype)).to(heads.dtype).transpose(1, 2)

"""The attention of NeMo's Conformer family (Parakeet, Canary's encoder) on our backends."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._autocast import as_autocast_input
from .._checks import describe, is_overridden, library_class
from .._torch_private import is_watched
from .._tracing import unflattened
from ..backends import UnsupportedError
from ..biases._base import Bias
from ..functional import attention, merge_attention
from ..layers._fused import side_by_side
from ..layers._relative import content_and_distance
from ..layers._switch import Switchable
from ..masks import Mask, Window
from ..masks._cropped import Lowered
from ..masks._lowered import LoweredMask
from ..masks._packed_batch import PackedBatch, diagonals_of
from ._family import Converted, Family, adopt, overrides, unskipped
from ._key_padding import lower_key_padding
from ._nemo_encoder import ConvertedConformerEncoder

Result = Tensor | tuple[Tensor, Tensor]

_HOST_LIMITED = 2**20  # features of a step's keys


class _Attention(Converted, Switchable):
    """What the three modules share, over NeMo's attribute names. Its own projections and cache stay in use."""

    h: int
    d_k: int
    dropout: nn.Dropout
    dropout_rate: float
    use_pytorch_sdpa: bool
    linear_q: nn.Module
    linear_k: nn.Module
    linear_v: nn.Module
    linear_out: nn.Module
    linear_pos: nn.Module
    pos_bias_u: Tensor
    pos_bias_v: Tensor
    forward_qkv: Callable[..., tuple[Tensor, Tensor, Tensor]]
    update_cache: Callable[..., tuple[Tensor, Tensor, Tensor, Tensor | None]]

    def _around(
        self, attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, cache: Tensor | None
    ) -> Result:
        is_self_attention = query is key and key is value
        key, value, query, cache = self.update_cache(key=key, value=value, query=query, cache=cache)
        # NeMo keeps these modules out of float16 autocast, in which its models overflow.
        is_half = query.is_cuda and torch.is_autocast_enabled() and torch.get_autocast_dtype("cuda") == torch.float16
        with torch.autocast("cuda", torch.bfloat16) if is_half else contextlib.nullcontext():
            if value is key:  # one cast serves all the projections
                is_self, key = query is key, as_autocast_input(key)
                query, value = key if is_self else query, key
            out = self.linear_out(attend(*self._heads(query, key, value, is_self_attention)).transpose(1, 2).flatten(2))
        return out if cache is None else (out, cache)

    def _heads(self, query: Tensor, key: Tensor, value: Tensor, is_self_attention: bool) -> Sequence[Tensor]:
        """With a cache, the queries are the keys' last frames. While the host limits a step, more cost nothing."""
        cached = key.shape[1] - query.shape[1]
        if is_self_attention and self._has_nemos_projections() and (cached == 0 or key.numel() <= _HOST_LIMITED):
            together = side_by_side((self.linear_q, self.linear_k, self.linear_v), key)
            if together is not None:
                heads = together.unflatten(2, (3, self.h, self.d_k)).permute(2, 0, 3, 1, 4).unbind()
                return (heads[0][:, :, cached:], *heads[1:]) if cached else heads
        return self.forward_qkv(query, key, value)

    def _has_nemos_projections(self) -> bool:
        if is_watched():
            return False
        cls = _nemo_class(self)
        return not is_overridden(self, cls, "forward_qkv") and not is_overridden(self, cls, "update_cache")

    def _dropout_p(self) -> float:
        if self.use_pytorch_sdpa:
            return self.dropout_rate if self.training else 0.0
        return self.dropout.p if self.dropout.training else 0.0

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Mask | None, bias: Bias | None = None) -> Tensor:
        dropout_p = self._dropout_p()
        return self._attention(query, key, value, mask=mask, bias=bias, dropout_p=dropout_p, backend=self.backend)

    def _by_distance(self, query: Tensor, pos_emb: Tensor, diagonals: tuple[int, int]) -> tuple[Tensor, Bias]:
        """`pos_emb` starts with a row for each j - i from the first of `diagonals` to the second."""
        if not isinstance(pos_emb, Tensor):
            raise TypeError(f"pos_emb must be a tensor, got {describe(pos_emb)}")
        batch, rows = query.shape[0], diagonals[1] - diagonals[0] + 1
        if pos_emb.dim() != 3 or (pos_emb.shape[0] != 1 and pos_emb.shape[0] != batch) or pos_emb.shape[1] < rows:
            raise ValueError(f"pos_emb must be (1 or {batch}, at least {rows}, width), got {tuple(pos_emb.shape)}")
        table = unflattened(self.linear_pos(pos_emb), 2, (-1, self.d_k))
        return content_and_distance(query, self.pos_bias_u, self.pos_bias_v, table, diagonals[0])


def _visible(blocked: Any, query: Tensor, key: Tensor) -> Mask | None:
    """NeMo's mask, and the padding that can be read from it, which the kernels then skip."""
    if blocked is None or isinstance(blocked, Mask):
        return blocked
    if not isinstance(blocked, Tensor) or blocked.dtype != torch.bool:
        raise TypeError(f"mask must be a bool tensor that is True where blocked, or a Mask; got {describe(blocked)}")
    shape = query.shape[0], query.shape[2], key.shape[2]
    if blocked.dim() != 3 or any(got != 1 and got != needed for got, needed in zip(blocked.shape, shape, strict=True)):
        raise ValueError(f"mask must broadcast to (B, Tq, Tk) = {shape}, got {tuple(blocked.shape)}")
    visible = ~blocked
    keys = lower_key_padding(visible.any(1).expand(shape[0], shape[2])).keys
    queries = lower_key_padding(visible.any(2).expand(shape[0], shape[1])).keys
    return Lowered(LoweredMask(keys=keys, queries=queries)) & visible[:, None]


class ConvertedConformerAttention(_Attention):
    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | Mask | None,
        pos_emb: Tensor | None = None,
        cache: Tensor | None = None,
    ) -> Result:
        def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            return self._attend(query, key, value, _visible(mask, query, key))

        return self._around(attend, query, key, value, cache)


class ConvertedRelPositionAttention(_Attention):
    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | Mask | None,
        pos_emb: Tensor,
        cache: Tensor | None = None,
    ) -> Result:
        def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            query, term = self._by_distance(query, pos_emb, diagonals_of(mask, query.shape[2], key.shape[2]))
            return self._attend(query, key, value, _visible(mask, query, key), term)

        return self._around(attend, query, key, value, cache)


class ConvertedLocalAttention(_Attention):
    att_context_size: Sequence[int]
    global_tokens: int
    global_tokens_spacing: int
    global_attn_separate: bool
    global_q: nn.Module
    global_k: nn.Module
    global_v: nn.Module

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, pad_mask: Any, pos_emb: Tensor, cache: Tensor | None = None
    ) -> Result:
        if isinstance(pad_mask, PackedBatch):  # which holds the window

            def attend_packed(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
                content, term = self._by_distance(query, pos_emb, (-pad_mask.left, pad_mask.right))
                return self._attend(content, key, value, pad_mask, term)

            return self._around(attend_packed, query, key, value, None)
        reasons = local_refusals(self)  # again, since these settings are plain attributes
        if cache is not None or key.shape[1] != query.shape[1]:
            reasons.append("NeMo lines its window up only with as many keys as queries, so it takes no cache")
        if reasons:
            raise UnsupportedError(f"this {type(self).__name__} cannot run the call: {'; '.join(reasons)}")
        if not isinstance(pad_mask, Tensor) or pad_mask.dtype != torch.bool or pad_mask.shape != query.shape[:2]:
            raise ValueError(
                f"pad_mask must be bool {tuple(query.shape[:2])} and True on padding, got {describe(pad_mask)}"
            )
        reach, inputs = self.att_context_size[0], (query, key, value)
        real_keys, padded_rows = Lowered(lower_key_padding(~pad_mask)), pad_mask[:, None, :, None]
        window = Window(reach, reach) & real_keys

        def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            content, term = self._by_distance(query, pos_emb, (-reach, reach))
            if self.global_tokens <= 0:
                return self._attend(content, key, value, window, term).masked_fill(padded_rows, 0)
            chosen = slice(0, self.global_tokens * self.global_tokens_spacing, self.global_tokens_spacing)
            queries, keys, values = self._global_heads(*inputs) if self.global_attn_separate else (query, key, value)
            # A global key has no u and no position term, and counts twice inside the window.
            options: dict[str, Any] = {"dropout_p": self._dropout_p(), "backend": self.backend}
            near = attention(content, key, value, mask=window, bias=term, return_lse=True, **options)
            far = attention(queries, keys[:, :, chosen], value[:, :, chosen], return_lse=True, **options)
            out = merge_attention([near[0], far[0]], [near[1], far[1]])[0].masked_fill(padded_rows, 0)
            # NeMo reads the global queries as (token, sample, head), which reorders them if there are several.
            rows = queries[:, :, chosen]
            out[:, :, chosen] = self._attend(rows.permute(2, 0, 1, 3).reshape(rows.shape), keys, values, real_keys)
            return out

        return self._around(attend, query, key, value, None)

    def _global_heads(self, *inputs: Tensor) -> list[Tensor]:
        pairs = zip((self.global_q, self.global_k, self.global_v), inputs, strict=True)
        return [unflattened(linear(x), 2, (-1, self.d_k)).transpose(1, 2) for linear, x in pairs]


def local_refusals(module: Any) -> list[str]:
    reasons = []
    left, right = module.att_context_size[0], module.att_context_size[1]
    if left != right or left < 1:
        reasons.append(
            f"its att_context_size must be equal and positive on both sides, got [{left}, {right}]: "
            "NeMo misplaces the position term of an uneven window"
        )
    return reasons


_GLOBAL_METHODS = (
    *("_get_global_attn_indices", "_compute_global_key_attn"),
    *("_compute_attn_output_with_global_indices", "_compute_out_global_to_all"),
)
# For each of NeMo's classes, our mixin and the methods besides `forward` that it takes the place of.
_CLASSES: dict[str, tuple[type[Converted], tuple[str, ...]]] = {
    "MultiHeadAttention": (ConvertedConformerAttention, ("forward_attention",)),
    "RelPositionMultiHeadAttention": (ConvertedRelPositionAttention, ("forward_attention", "rel_shift")),
    "RelPositionMultiHeadAttentionLongformer": (
        ConvertedLocalAttention,
        ("sliding_chunks_matmul_qk", "sliding_chunks_matmul_pv", "mask_invalid_locations"),
    ),
}


def _nemo_class(module: nn.Module) -> Any:
    cls = library_class(module, "nemo", *_CLASSES)
    return cls if cls is not None and cls.__module__.endswith(".multi_head_attention") else None


class NemoConformer(Family):
    def recognises(self, module: nn.Module) -> bool:
        return _nemo_class(module) is not None

    def refusals(self, module: nn.Module) -> list[str]:
        cls = _nemo_class(module)
        mixin, replaced = _CLASSES[cls.__name__]
        has_global_tokens = mixin is ConvertedLocalAttention and getattr(module, "global_tokens", 0) > 0
        reasons = overrides(module, cls, "forward", *replaced, *(_GLOBAL_METHODS if has_global_tokens else ()))
        if not isinstance(module.dropout, nn.Dropout) or module.dropout.p >= 1:
            reasons.append(f"its dropout must be a Dropout with p below 1, got {module.dropout}")
        return reasons + (local_refusals(module) if mixin is ConvertedLocalAttention else [])

    def apply(self, modules: list[nn.Module]) -> None:
        for module in modules:
            adopt(module, _CLASSES[_nemo_class(module).__name__][0])

    def add_hooks(self, model: nn.Module) -> None:
        for module in unskipped(model):
            cls = None if isinstance(module, Converted) else library_class(module, "nemo", "ConformerEncoder")
            if cls is not None and not overrides(module, cls, "forward_internal", "_create_masks"):
                adopt(module, ConvertedConformerEncoder)

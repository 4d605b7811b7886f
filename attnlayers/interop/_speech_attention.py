"""The attention of transformers' Parakeet, w2v-BERT and WavLM, each as one call with a position term."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .._checks import describe
from .._torch_private import is_watched, never_compiled_alone, write_count
from .._tracing import unflattened
from ..biases import DistanceBias, RelativeKeys
from ..biases._base import Bias
from ..functional import _attention_weights
from ..layers._relative import content_and_distance
from ..layers._switch import Switchable
from ..masks import Mask
from ..masks._cropped import Lowered
from ..masks._lowered import LoweredMask
from ..masks._modes import is_capturing
from ..masks._packed_batch import diagonals_of
from ._family import Converted
from ._key_padding import lower_key_padding, lower_padded_plane
from ._transformers_attention import Routed, attend, is_routed, wants_weights

Result = tuple[Tensor, Tensor | None]

_LOWERED = WeakIdKeyDictionary()


class ParakeetAttention(Routed):
    head_dim: int
    scaling: float
    attention_dropout: float
    q_proj: nn.Module
    k_proj: nn.Module
    v_proj: nn.Module
    o_proj: nn.Module
    relative_k_proj: nn.Module
    bias_u: Tensor
    bias_v: Tensor

    def forward(
        self, hidden_states: Tensor, position_embeddings: Tensor, attention_mask: Tensor | None = None, **kwargs: Any
    ) -> Result:
        if not is_routed(self.config):  # `set_attn_implementation` has led elsewhere
            return super().forward(hidden_states, position_embeddings, attention_mask, **kwargs)
        query, key, value = (_heads(p(hidden_states), self.head_dim) for p in (self.q_proj, self.k_proj, self.v_proj))
        batch, heads, length, _ = query.shape
        mask = _lowered_once(attention_mask, self, (batch, heads, length, length))
        query, term = _transformer_xl(
            query, self.bias_u, self.bias_v, self.relative_k_proj, position_embeddings, self.scaling, mask
        )
        out, weights = attend(
            self, query, key, value, mask, self.attention_dropout, self.scaling, position_bias=term, **kwargs
        )
        return self.o_proj(out.flatten(2)), weights


def _lowered_once(mask: Any, layer: nn.Module, scores: tuple[int, int, int, int]) -> Mask:
    """The later layers share what the first made of the encoder's plane. When it comes again, a new pass has begun."""
    if mask is None or isinstance(mask, Mask):
        return Lowered(LoweredMask()) if mask is None else mask
    if is_watched():
        return Lowered(lower_padded_plane(mask.bool(), scores))
    now = write_count(mask), scores, is_capturing(mask), torch.is_inference_mode_enabled()
    first, then, lowered = _LOWERED.get(mask, (id(layer), None, None))
    if first == id(layer) or then != now:
        lowered = Lowered(lower_padded_plane(mask.detach().bool(), scores))  # which must not keep `mask` alive
        _LOWERED[mask] = id(layer), now, lowered
    return lowered


class W2vBertAttention(Routed):
    head_size: int
    scaling: float
    dropout: nn.Dropout
    position_embeddings_type: str | None
    left_max_position_embeddings: int
    right_max_position_embeddings: int
    linear_q: nn.Module
    linear_k: nn.Module
    linear_v: nn.Module
    linear_out: nn.Module
    linear_pos: nn.Module
    distance_embedding: nn.Module
    pos_bias_u: Tensor
    pos_bias_v: Tensor

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        relative_position_embeddings: Tensor | None = None,
        **kwargs: Any,
    ) -> Result:
        if not is_routed(self.config) or self.position_embeddings_type not in ("relative", "relative_key"):
            return super().forward(hidden_states, attention_mask, relative_position_embeddings, **kwargs)
        projections = self.linear_q, self.linear_k, self.linear_v
        query, key, value = (_heads(p(hidden_states), self.head_size) for p in projections)
        if self.position_embeddings_type == "relative":
            query, term = _transformer_xl(
                query, self.pos_bias_u, self.pos_bias_v, self.linear_pos, relative_position_embeddings, self.scaling
            )
        else:
            left, right = self.left_max_position_embeddings, self.right_max_position_embeddings
            keys = self.distance_embedding(torch.arange(left + right + 1, device=query.device))
            term = RelativeKeys(query, keys[None].to(query.dtype), center=left)
        out, weights = attend(
            self, query, key, value, attention_mask, self.dropout.p, self.scaling, position_bias=term, **kwargs
        )
        return self.linear_out(out.flatten(2)), weights


class WavLMAttention(Converted, Switchable):
    """Its `position_bias` is the stock (B · H, T, T) tensor, or an (H, 2T - 1) table with an entry for each j - i."""

    head_dim: int
    dropout: float
    q_proj: nn.Module
    k_proj: nn.Module
    v_proj: nn.Module
    out_proj: nn.Module
    rel_attn_embed: nn.Embedding
    gru_rel_pos_linear: nn.Module
    gru_rel_pos_const: Tensor
    compute_bias: Callable[[int, int], Tensor]
    _relative_positions_bucket: Callable[[Tensor], Tensor]

    _hands_on_table = False  # only once the later layers are known to take one

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        position_bias: Tensor | None = None,
        index: int = 0,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        batch, length, _ = hidden_states.shape
        if attention_mask is not None and attention_mask.shape != (batch, length):
            raise ValueError(f"attention_mask must be (B, T) = {(batch, length)}, got {tuple(attention_mask.shape)}")
        mask = None if attention_mask is None else Lowered(lower_key_padding(attention_mask == 1))
        given = self._table(length) if position_bias is None else position_bias
        gate = self._gate(hidden_states)
        bias: DistanceBias | Tensor
        if given.shape == (gate.shape[1], 2 * length - 1):
            bias = DistanceBias(given, gate=gate)
        else:  # from the caller, or from a layer that was not converted with this one
            bias = unflattened(gate.flatten(0, 1)[..., None] * given, 0, gate.shape[:2])

        projections = self.q_proj, self.k_proj, self.v_proj
        query, key, value = (_heads(_by_weights(p, hidden_states), self.head_dim) for p in projections)
        dropout_p = self.dropout if self.training else 0.0
        out = self._attention(query, key, value, mask=mask, bias=bias, dropout_p=dropout_p, backend=self.backend)
        weights = None
        if wants_weights(kwargs.get("output_attentions")):
            weights = _attention_weights(query, key, mask, bias)
            weights = weights.mean(1, keepdim=True).expand_as(weights)  # WavLM reports the mean for every head
        if position_bias is None and not self._hands_on_table:
            given = self.compute_bias(length, length).repeat(batch, 1, 1)
        return _by_weights(self.out_proj, out.transpose(1, 2).flatten(2)), weights, given

    def _table(self, length: int) -> Tensor:
        distances = torch.arange(1 - length, length, device=self.rel_attn_embed.weight.device)
        return self.rel_attn_embed(self._relative_positions_bucket(distances)).T

    def _gate(self, hidden_states: Tensor) -> Tensor:
        """(B, H, T)."""
        logits = self.gru_rel_pos_linear(_heads(hidden_states, self.head_dim))
        outer, inner = unflattened(logits, 3, (2, -1)).sum(4).sigmoid().unbind(3)
        return 2 + outer * (inner * self.gru_rel_pos_const[..., 0] - 1)


def join_wavlm_layers(encoder: nn.Module) -> None:
    """For an encoder whose layers are all converted."""
    layers = [module for module in encoder.modules() if isinstance(module, WavLMAttention)]
    if not any(layer._hands_on_table for layer in layers):
        encoder.register_forward_pre_hook(_ask_for_weights, with_kwargs=True)
    for layer in layers:
        layer._hands_on_table = True


@never_compiled_alone
def _ask_for_weights(encoder: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
    """Checkpointing runs a layer again after the model has stopped recording, so the wish must be an argument."""
    return (args, {**kwargs, "output_attentions": True}) if wants_weights(False) else None


def _heads(x: Tensor, head_dim: int) -> Tensor:
    return unflattened(x, 2, (-1, head_dim)).transpose(1, 2)


def _by_weights(linear: Any, x: Tensor) -> Tensor:
    """WavLM reads its projections' weights and never calls them, so their hooks and LoRA adapters do not count."""
    return F.linear(x, linear.weight, linear.bias)


def _transformer_xl(
    query: Tensor, u: Tensor, v: Tensor, project: nn.Module, embeddings: Tensor | None, scale: float, mask: Any = None
) -> tuple[Tensor, Bias]:
    """`embeddings` have a row for each j - i. Dropout makes them differ by sample, which `RelativeKeys` cannot hold."""
    batch, _, length, head_dim = query.shape
    lowest, highest = diagonals_of(mask, length, length)
    rows = highest - lowest + 1
    if (
        embeddings is None
        or embeddings.dim() != 3
        or (embeddings.shape[0] != 1 and embeddings.shape[0] != batch)
        or embeddings.shape[1] < rows
    ):
        raise ValueError(
            f"the position embeddings must be (1 or {batch}, at least {rows}, width), got {describe(embeddings)}"
        )
    table = unflattened(project(embeddings), 2, (-1, head_dim))
    return content_and_distance(query, u, v, table, lowest, scale=scale)

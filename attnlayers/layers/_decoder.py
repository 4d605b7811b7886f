"""The decoder block, and a stack of them."""

from functools import partial

import torch
from torch import Tensor, nn

from .._checks import dropout_rate, flag, integer
from ..biases._base import Bias
from ..cache._kv_cache import KVCache
from ..cache._one_step import as_one_step
from ..masks import Causal, Mask
from ._arguments import check_sequences, epsilon, given
from ._attention import MultiHeadAttention
from ._feed_forward import Activation, FeedForward
from ._residual import make_norm, residual
from ._rotary import RotaryEmbedding
from ._stack import Masks, through_blocks
from ._switch import HoldsAttention

_CAUSAL = Causal()  # one object, so that a cache lowers it once for all blocks


class TransformerDecoderLayer(HoldsAttention):
    """`self_attn`, `cross_attn` and `ffn`, each with a residual connection and a norm, such as `cross_attn_norm`.

    Args:
        cross_attention: False leaves out `cross_attn` and its norm, as in a language model.
        memory_dim: the width of the memory; by default `embed_dim`.
        causal: whether `self_attn` adds `Causal()` to the mask.
        rotary: serves `self_attn` only.

    The other arguments are `TransformerEncoderLayer`'s.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        ffn_dim: int,
        *,
        cross_attention: bool = True,
        memory_dim: int | None = None,
        causal: bool = True,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        dropout: float = 0.0,
        attn_dropout: float | None = None,
        activation: Activation = "relu",
        gated: bool = False,
        norm: str = "layer",
        norm_first: bool = False,
        layer_norm_eps: float = 1e-5,
        bias: bool = True,
        rotary: RotaryEmbedding | None = None,
        qk_norm: bool = False,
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
        if not flag("cross_attention", cross_attention) and memory_dim is not None:
            raise ValueError(f"memory_dim must be None with cross_attention=False, got {memory_dim}")
        self.memory_dim = self.embed_dim if memory_dim is None else integer("memory_dim", memory_dim, 1)
        self.causal = flag("causal", causal)
        self.norm_first = flag("norm_first", norm_first)
        dropout = dropout_rate("dropout", dropout)
        new_norm = partial(make_norm, norm, self.embed_dim, layer_norm_eps, bias, device, dtype)
        new_attention = partial(
            MultiHeadAttention,
            embed_dim,
            num_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            dropout=dropout if attn_dropout is None else dropout_rate("attn_dropout", attn_dropout),
            bias=bias,
            qk_norm=qk_norm,
            qk_norm_eps=epsilon("layer_norm_eps", layer_norm_eps),
            scale=scale,
            softcap=softcap,
            sinks=sinks,
            value_head_dim=value_head_dim,
            backend=backend,
            device=device,
            dtype=dtype,
        )
        self.self_attn = new_attention(rotary=rotary)
        self.self_attn_norm = new_norm()
        self.cross_attn = new_attention(kv_dim=self.memory_dim) if cross_attention else None
        self.cross_attn_norm = new_norm() if cross_attention else None
        self.ffn = FeedForward(
            self.embed_dim,
            ffn_dim,
            dropout=dropout,
            activation=activation,
            gated=gated,
            bias=bias,
            device=device,
            dtype=dtype,
        )
        self.ffn_norm = new_norm()
        self.dropout = nn.Dropout(dropout)

    def forward(
        self,
        x: Tensor,
        memory: Tensor | None = None,
        *,
        mask: Mask | Tensor | None = None,
        attn_bias: Tensor | Bias | None = None,
        memory_mask: Mask | Tensor | None = None,
        memory_bias: Tensor | Bias | None = None,
        cache: KVCache | None = None,
        positions: Tensor | None = None,
    ) -> Tensor:
        """(B, T, embed_dim) to the same shape.

        `mask` and `attn_bias` go to `self_attn`. `memory`, (B, S, memory_dim), goes to `cross_attn` with `memory_mask`
        and `memory_bias`.
        """
        check_sequences("x", x, self.embed_dim)
        self._check_memory(x, memory, memory_mask, memory_bias)
        visible = mask
        if self.causal:
            visible = _CAUSAL if mask is None else _CAUSAL & mask

        def attend(hidden: Tensor) -> Tensor:
            return self.self_attn(hidden, mask=visible, attn_bias=attn_bias, **given(cache=cache, positions=positions))

        def attend_to_memory(hidden: Tensor) -> Tensor:
            assert self.cross_attn is not None
            return self.cross_attn(hidden, memory, mask=memory_mask, attn_bias=memory_bias, **given(cache=cache))

        def run() -> Tensor:
            hidden = residual(self, x, attend, self.self_attn_norm, mask)
            if self.cross_attn_norm is not None:
                hidden = residual(self, hidden, attend_to_memory, self.cross_attn_norm, mask)
            return residual(self, hidden, self.ffn, self.ffn_norm, mask)

        return as_one_step(cache, self, x, mask, run)

    def _check_memory(
        self, x: Tensor, memory: Tensor | None, mask: Mask | Tensor | None, bias: Tensor | Bias | None
    ) -> None:
        if self.cross_attn is None:
            if memory is not None or mask is not None or bias is not None:
                raise ValueError("with cross_attention=False, memory, memory_mask and memory_bias must be None")
            return
        if memory is None:
            raise ValueError("memory must be given; a decoder that needs none is built with cross_attention=False")
        check_sequences("memory", memory, self.memory_dim)
        if memory.shape[0] != x.shape[0]:
            raise ValueError(f"memory must have x's batch size, {x.shape[0]}, got shape {tuple(memory.shape)}")

    def extra_repr(self) -> str:
        return f"causal={self.causal}, norm_first={self.norm_first}"


class TransformerDecoder(HoldsAttention):
    """`num_layers` independently initialised blocks, in `layers`.

    `final_norm` says whether a norm of that name follows the last block; by default it does when `norm_first`.
    The other arguments are `TransformerDecoderLayer`'s.
    """

    def __init__(
        self,
        num_layers: int,
        embed_dim: int,
        num_heads: int,
        ffn_dim: int,
        *,
        cross_attention: bool = True,
        memory_dim: int | None = None,
        causal: bool = True,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        dropout: float = 0.0,
        attn_dropout: float | None = None,
        activation: Activation = "relu",
        gated: bool = False,
        norm: str = "layer",
        norm_first: bool = False,
        final_norm: bool | None = None,
        layer_norm_eps: float = 1e-5,
        bias: bool = True,
        rotary: RotaryEmbedding | None = None,
        qk_norm: bool = False,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: bool = False,
        value_head_dim: int | None = None,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        has_final_norm = norm_first if final_norm is None else flag("final_norm", final_norm)
        self.layers = nn.ModuleList(
            TransformerDecoderLayer(
                embed_dim,
                num_heads,
                ffn_dim,
                cross_attention=cross_attention,
                memory_dim=memory_dim,
                causal=causal,
                num_kv_heads=num_kv_heads,
                head_dim=head_dim,
                dropout=dropout,
                attn_dropout=attn_dropout,
                activation=activation,
                gated=gated,
                norm=norm,
                norm_first=norm_first,
                layer_norm_eps=layer_norm_eps,
                bias=bias,
                rotary=rotary,
                qk_norm=qk_norm,
                scale=scale,
                softcap=softcap,
                sinks=sinks,
                value_head_dim=value_head_dim,
                backend=backend,
                device=device,
                dtype=dtype,
            )
            for _ in range(integer("num_layers", num_layers, 1))
        )
        self.embed_dim = embed_dim
        self.final_norm = make_norm(norm, embed_dim, layer_norm_eps, bias, device, dtype) if has_final_norm else None

    def forward(
        self,
        x: Tensor,
        memory: Tensor | None = None,
        *,
        mask: Masks = None,
        attn_bias: Tensor | Bias | None = None,
        memory_mask: Mask | Tensor | None = None,
        memory_bias: Tensor | Bias | None = None,
        cache: KVCache | None = None,
        positions: Tensor | None = None,
    ) -> Tensor:
        """(B, T, embed_dim) to the same shape. `mask` may be a list with one for each block; all get the rest alike."""
        return through_blocks(
            self,
            x,
            memory,
            mask=mask,
            attn_bias=attn_bias,
            memory_mask=memory_mask,
            memory_bias=memory_bias,
            cache=cache,
            positions=positions,
        )

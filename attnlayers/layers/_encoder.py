"""The encoder block, and a stack of them."""

from functools import partial

import torch
from torch import Tensor, nn

from .._checks import dropout_rate, flag, integer
from ..biases._base import Bias
from ..cache._kv_cache import KVCache
from ..cache._one_step import as_one_step
from ..masks import Mask
from ._arguments import check_sequences, epsilon, given
from ._attention import MultiHeadAttention
from ._feed_forward import Activation, FeedForward
from ._residual import make_norm, residual
from ._rotary import RotaryEmbedding
from ._stack import Masks, through_blocks
from ._switch import HoldsAttention


class TransformerEncoderLayer(HoldsAttention):
    """`self_attn`, then `ffn`, each with a residual connection and a norm (`self_attn_norm`, `ffn_norm`).

    Args:
        ffn_dim: the feed-forward network's hidden width.
        dropout: in training mode, on the attention weights, the hidden activations and each branch's output.
        attn_dropout: a rate of its own for the attention weights.
        activation: "relu", "gelu", "gelu_tanh", "silu", or a callable. A module is copied.
        gated: multiply the activated `ffn.gate_proj` by `ffn.up_proj`; with "silu" that is SwiGLU.
        norm: "layer" or "rms". `layer_norm_eps` serves either, and `qk_norm` too.
        norm_first: normalise each branch's input, instead of the sum after it.
        bias: whether the projections and LayerNorms add a bias.

    The other arguments are `MultiHeadAttention`'s.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        ffn_dim: int,
        *,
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
        self.norm_first = flag("norm_first", norm_first)
        dropout = dropout_rate("dropout", dropout)
        new_norm = partial(make_norm, norm, self.embed_dim, layer_norm_eps, bias, device, dtype)
        self.self_attn = MultiHeadAttention(
            embed_dim,
            num_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            dropout=dropout if attn_dropout is None else dropout_rate("attn_dropout", attn_dropout),
            bias=bias,
            rotary=rotary,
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
        self.self_attn_norm = new_norm()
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
        *,
        mask: Mask | Tensor | None = None,
        attn_bias: Tensor | Bias | None = None,
        cache: KVCache | None = None,
        positions: Tensor | None = None,
    ) -> Tensor:
        """(B, T, embed_dim) to the same shape. The other arguments go to `self_attn`."""
        check_sequences("x", x, self.embed_dim)

        def attend(x: Tensor) -> Tensor:
            return self.self_attn(x, mask=mask, attn_bias=attn_bias, **given(cache=cache, positions=positions))

        def run() -> Tensor:
            return residual(self, residual(self, x, attend, self.self_attn_norm, mask), self.ffn, self.ffn_norm, mask)

        return as_one_step(cache, self, x, mask, run)

    def extra_repr(self) -> str:
        return f"norm_first={self.norm_first}"


class TransformerEncoder(HoldsAttention):
    """`num_layers` independently initialised blocks, in `layers`.

    `final_norm` says whether a norm of that name follows the last block; by default it does when `norm_first`.
    The other arguments are `TransformerEncoderLayer`'s.
    """

    def __init__(
        self,
        num_layers: int,
        embed_dim: int,
        num_heads: int,
        ffn_dim: int,
        *,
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
            TransformerEncoderLayer(
                embed_dim,
                num_heads,
                ffn_dim,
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
        *,
        mask: Masks = None,
        attn_bias: Tensor | Bias | None = None,
        cache: KVCache | None = None,
        positions: Tensor | None = None,
    ) -> Tensor:
        """(B, T, embed_dim) to the same shape. `mask` may be a list with one for each block; all get the rest alike."""
        return through_blocks(self, x, mask=mask, attn_bias=attn_bias, cache=cache, positions=positions)

"""The Conformer block, and a stack of them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._checks import dropout_rate, integer
from ..biases._base import Bias
from ..cache._kv_cache import KVCache
from ..cache._one_step import as_one_step
from ..masks import Mask
from ._arguments import check_sequences, epsilon, given
from ._attention import MultiHeadAttention
from ._convolution import Convolution
from ._feed_forward import FeedForward
from ._relative import RelPositionMultiHeadAttention
from ._rotary import RotaryEmbedding
from ._stack import Masks, through_blocks
from ._switch import HoldsAttention


class ConformerEncoderLayer(HoldsAttention):
    """Half of `first_ffn`, `self_attn`, `conv`, half of `last_ffn`, and `final_norm`.

    Each of the four branches has a residual connection, and a LayerNorm before it, such as `conv_norm`.

    Args:
        ffn_dim: the hidden width of both feed-forward networks.
        kernel_size: the frames that the depthwise convolution spans.
        causal_conv: whether it reads only earlier frames, as `cache=` needs.
        conv_norm: "batch" or "layer", after it. A batch norm counts only the frames that the mask leaves real.
        rotary: takes the place of relative positions.
        dropout: in training mode, on the attention weights, the hidden activations and each branch's output.
        attn_dropout: a rate of its own for the attention weights.
        layer_norm_eps: of every norm.
        bias: whether the projections and the convolution add a bias. The norms always do.

    The other arguments are `MultiHeadAttention`'s.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        ffn_dim: int,
        *,
        kernel_size: int = 31,
        causal_conv: bool = False,
        conv_norm: str = "batch",
        rotary: RotaryEmbedding | None = None,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        dropout: float = 0.0,
        attn_dropout: float | None = None,
        layer_norm_eps: float = 1e-5,
        bias: bool = True,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: bool = False,
        value_head_dim: int | None = None,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.embed_dim = width = integer("embed_dim", embed_dim, 1)
        dropout, eps = dropout_rate("dropout", dropout), epsilon("layer_norm_eps", layer_norm_eps)
        shared: dict[str, Any] = {"bias": bias, "device": device, "dtype": dtype}
        new_attention = RelPositionMultiHeadAttention if rotary is None else partial(MultiHeadAttention, rotary=rotary)
        new_ffn = partial(FeedForward, width, ffn_dim, dropout=dropout, activation="silu", **shared)
        new_norm = partial(nn.LayerNorm, width, eps, device=device, dtype=dtype)
        self.first_ffn_norm, self.first_ffn = new_norm(), new_ffn()
        self.self_attn_norm = new_norm()
        self.self_attn = new_attention(
            width,
            num_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            dropout=dropout if attn_dropout is None else dropout_rate("attn_dropout", attn_dropout),
            scale=scale,
            softcap=softcap,
            sinks=sinks,
            value_head_dim=value_head_dim,
            backend=backend,
            **shared,
        )
        self.conv_norm = new_norm()
        self.conv = Convolution(width, kernel_size, causal=causal_conv, norm=conv_norm, eps=eps, **shared)
        self.last_ffn_norm, self.last_ffn = new_norm(), new_ffn()
        self.final_norm = new_norm()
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
        """(B, T, embed_dim) to the same shape. The convolution takes the lengths from `Padding` or `Packed`."""
        check_sequences("x", x, self.embed_dim)

        def run() -> Tensor:
            drop, cached = self.dropout, given(cache=cache)
            hidden = x.add(drop(self.first_ffn(self.first_ffn_norm(x))), alpha=0.5)
            hidden = hidden + drop(
                self.self_attn(
                    self.self_attn_norm(hidden), mask=mask, attn_bias=attn_bias, **cached, **given(positions=positions)
                )
            )
            hidden = hidden + drop(self.conv(self.conv_norm(hidden), mask=mask, **cached))
            return self.final_norm(hidden.add(drop(self.last_ffn(self.last_ffn_norm(hidden))), alpha=0.5))

        return as_one_step(cache, self, x, mask, run)


class ConformerEncoder(HoldsAttention):
    """`num_layers` independently initialised blocks, in `layers`. It neither subsamples nor scales its input.

    The other arguments are `ConformerEncoderLayer`'s.
    """

    def __init__(
        self,
        num_layers: int,
        embed_dim: int,
        num_heads: int,
        ffn_dim: int,
        *,
        kernel_size: int = 31,
        causal_conv: bool = False,
        conv_norm: str = "batch",
        rotary: RotaryEmbedding | None = None,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        dropout: float = 0.0,
        attn_dropout: float | None = None,
        layer_norm_eps: float = 1e-5,
        bias: bool = True,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: bool = False,
        value_head_dim: int | None = None,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            ConformerEncoderLayer(
                embed_dim,
                num_heads,
                ffn_dim,
                kernel_size=kernel_size,
                causal_conv=causal_conv,
                conv_norm=conv_norm,
                rotary=rotary,
                num_kv_heads=num_kv_heads,
                head_dim=head_dim,
                dropout=dropout,
                attn_dropout=attn_dropout,
                layer_norm_eps=layer_norm_eps,
                bias=bias,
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

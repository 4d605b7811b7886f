"""The Conformer's convolution module. Its activations stay (batch, frames, features) throughout."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._checks import flag, integer
from ..cache._kv_cache import KVCache
from ..cache._one_step import as_one_step
from ..masks import Mask, Packed, Padding
from ..masks._base import as_mask
from ..masks._lowered import Extent, Span
from ..masks._packed_batch import PackedBatch


class Frames(NamedTuple):
    """What a mask's `Padding` and `Packed` say about the frames."""

    is_real: Tensor | None  # (B, T, 1); None if all are
    boundaries_before: Tensor | None  # (T,); None unless they are packed
    boundaries: int

    @staticmethod
    def of(x: Tensor, mask: Mask | Tensor | None) -> "Frames":
        batch, length, _ = x.shape
        extent, real, before, boundaries = Extent(batch, None, length, length, x.device), Span(), None, 0
        for part in [] if mask is None else as_mask(mask)._parts():
            if isinstance(part, PackedBatch):  # whose gaps keep the samples apart
                return Frames(part.is_real, None, 0)
            if isinstance(part, Padding):
                lowered = part._lower(extent)
                real = real.intersect(lowered.keys).intersect(lowered.queries)
            elif isinstance(part, Packed):
                bounds, _, sequence, _ = part._sequences(extent)
                real, boundaries = real.intersect(Span(None, bounds[-1:])), boundaries + bounds.shape[0]
                before = sequence[0] if before is None else before + sequence[0]
        is_real = real.contains(length)
        return Frames(None if is_real is None else is_real[:, :, None], before, boundaries)


def depthwise(x: Tensor, weight: Tensor, bias: Tensor | None, behind: int = 0, ahead: int = 0) -> Tensor:
    """Over (B, T, features), with so many frames of zeros around them."""
    x, padding = (x, behind) if behind == ahead else (F.pad(x, (0, 0, behind, ahead)), 0)
    channels_last = x.unsqueeze(1).permute(0, 3, 1, 2)
    out = F.conv2d(channels_last, weight.unsqueeze(2), bias, padding=(0, padding), groups=x.shape[2])
    return out.permute(0, 2, 3, 1).squeeze(1)


class DepthwiseConv(nn.Conv1d):
    """Over (B, T, features), with no padding of its own."""

    def forward(self, input: Tensor) -> Tensor:
        return depthwise(input, self.weight, self.bias)


class FrameBatchNorm(nn.BatchNorm1d):
    """Over (frames, features). Its statistics count only the real frames."""

    def forward(self, input: Tensor, is_real: Tensor | None = None) -> Tensor:
        if is_real is None or (not self.training and self.running_mean is not None):
            return super().forward(input)
        return batch_norm_over(self, input, is_real)


def batch_norm_over(
    norm: nn.BatchNorm1d, x: Tensor, is_counted: Tensor, total: Tensor | None = None, others: Tensor | None = None
) -> Tensor:
    """With the statistics of some of the (frames, features), and without a wait for the device.

    If they are of `total` frames, each of those that `x` lacks holds `others`, or 0.
    """
    count, frames = is_counted.sum(), x.where(is_counted, 0).to(torch.promote_types(x.dtype, torch.float32))
    sums, lacking = frames.sum(0), None if total is None else total - count
    count = count if total is None else total
    mean = (sums if lacking is None or others is None else sums + lacking * others) / count.clamp(min=1)
    centred = (frames - mean).where(is_counted, 0)
    squares = centred.square().sum(0)
    if lacking is not None:
        squares = squares + lacking * (mean if others is None else mean - others).square()
    if norm.training and norm.track_running_stats:
        _track(norm, mean.detach(), squares.detach() / (count - 1).clamp(min=1), count > 1)
    scale = (squares / count.clamp(min=1) + norm.eps).rsqrt()
    if not norm.affine:
        return (centred * scale).to(x.dtype)
    return torch.addcmul(norm.bias.to(scale.dtype), centred, scale * norm.weight).to(x.dtype)


def _track(norm: nn.BatchNorm1d, mean: Tensor, variance: Tensor, counts: Tensor) -> None:
    assert norm.running_mean is not None and norm.running_var is not None and norm.num_batches_tracked is not None
    norm.num_batches_tracked.add_(counts)
    share = counts.to(mean.dtype)
    share = share / norm.num_batches_tracked.clamp(min=1) if norm.momentum is None else share * norm.momentum
    for running, latest in ((norm.running_mean, mean), (norm.running_var, variance)):
        running.copy_(running.to(latest.dtype).lerp(latest, share))


class Convolution(nn.Module):
    """`in_proj`, a GLU, `depthwise`, `norm`, SiLU and `out_proj`. No frame reads padding, or another sequence."""

    def __init__(
        self,
        embed_dim: int,
        kernel_size: int,
        *,
        causal: bool,
        norm: str,
        eps: float,
        bias: bool,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        kernel_size = integer("kernel_size", kernel_size, 1)
        if not flag("causal_conv", causal) and kernel_size % 2 == 0:
            raise ValueError(f"kernel_size must be odd, so that it has a centre, unless causal_conv; got {kernel_size}")
        if norm not in ("batch", "layer"):
            raise ValueError(f"conv_norm must be 'batch' or 'layer', got {norm!r}")
        self.behind, self.ahead = (kernel_size - 1, 0) if causal else (kernel_size // 2, kernel_size // 2)
        self.in_proj = nn.Linear(embed_dim, 2 * embed_dim, bias, device, dtype)
        self.depthwise = DepthwiseConv(
            embed_dim, embed_dim, kernel_size, groups=embed_dim, bias=bias, device=device, dtype=dtype
        )
        self.norm: nn.Module = (FrameBatchNorm if norm == "batch" else nn.LayerNorm)(
            embed_dim, eps, device=device, dtype=dtype
        )
        self.out_proj = nn.Linear(embed_dim, embed_dim, bias, device, dtype)

    def forward(self, x: Tensor, *, mask: Mask | Tensor | None = None, cache: KVCache | None = None) -> Tensor:
        if cache is not None and self.ahead:
            raise ValueError("with cache=, a centred convolution would need frames still to come; use causal_conv=True")

        def run() -> Tensor:
            frames, gated = Frames.of(x, mask), F.glu(self.in_proj(x))
            if x.shape[1] == 0 and cache is None:
                return self.out_proj(gated)
            if cache is not None and cache._step is not None:
                joined = cache._step.after_earlier_frames(self, gated, self.behind)
                mixed = self.depthwise(joined) if x.shape[1] else gated
            else:
                mixed = self._convolved(gated, frames)
            return self.out_proj(F.silu(self._normalised(mixed, frames.is_real)))

        return as_one_step(cache, self, x, mask, run)

    def _convolved(self, x: Tensor, frames: Frames) -> Tensor:
        x = x if frames.is_real is None else x.where(frames.is_real, 0)
        if frames.boundaries_before is None:
            return self.depthwise(F.pad(x, (0, 0, self.behind, self.ahead)))
        # Zeros between the sequences keep them apart.
        places = torch.arange(x.shape[1], device=x.device) + frames.boundaries_before * self.behind
        apart = x.new_zeros(1, x.shape[1] + (frames.boundaries + 1) * self.behind, x.shape[2])
        return self.depthwise(apart.index_copy(1, places + self.behind, x)).index_select(1, places)

    def _normalised(self, x: Tensor, is_real: Tensor | None) -> Tensor:
        frames = x.flatten(0, 1)
        if is_real is None or isinstance(self.norm, nn.LayerNorm):
            return self.norm(frames).view(x.shape)
        is_real = is_real.expand(x.shape[0], -1, -1).flatten(0, 1)
        if isinstance(self.norm, FrameBatchNorm):
            return self.norm(frames, is_real).view(x.shape)
        if not self.norm.training:
            return self.norm(frames).view(x.shape)
        # What took its place, such as a SyncBatchNorm, is shown only the real frames.
        return frames.masked_scatter(is_real, self.norm(frames[is_real[:, 0]]).to(x.dtype)).view(x.shape)

    def extra_repr(self) -> str:
        return f"causal={not self.ahead}"

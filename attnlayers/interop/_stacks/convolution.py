"""The convolution module of NeMo's Conformer and of transformers' Parakeet, on packed (1, N, E) frames."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ...execution._adapter import Convolutions
from ...layers._convolution import batch_norm_over, depthwise
from ...masks._packed_batch import PackedBatch
from .._family import Converted

PARTS = r"torch\.nn\.modules\.\w+\.(Conv1d|BatchNorm1d|SyncBatchNorm)"


class PackedConvolution(Converted):
    """Both libraries give the three convolutions and the activation these names."""

    pointwise_conv1: Any
    depthwise_conv: Any
    pointwise_conv2: Any
    activation: nn.Module

    def _norm_and_reach(self) -> tuple[nn.Module, int, int]:
        raise NotImplementedError

    def _on_packed(self, x: Tensor, frames: PackedBatch) -> Tensor:
        (norm, behind, ahead), conv = self._norm_and_reach(), self.depthwise_conv
        gated = F.glu(_pointwise(self.pointwise_conv1, x)).where(frames.is_real, 0)
        mixed = depthwise(gated, conv.weight, conv.bias, behind, ahead)[0]
        if frames.counted is not None and _takes_statistics(norm):
            # Beyond the reach of the real frames, a padded frame holds the convolution's bias.
            normalised = batch_norm_over(norm, mixed, *frames.counted, conv.bias)  # type: ignore[arg-type]
        else:
            normalised = norm(mixed)
        return _pointwise(self.pointwise_conv2, self.activation(normalised[None]))

    def _refusal(self) -> str | None:
        (_, behind, ahead), conv = self._norm_and_reach(), self.depthwise_conv
        convs = self.pointwise_conv1, conv, self.pointwise_conv2
        found = [(c.kernel_size[0], c.groups, c.stride[0], c.dilation[0], c.padding_mode) for c in convs]
        pointwise = 1, 1, 1, 1, "zeros"
        if found != [pointwise, (behind + 1 + ahead, conv.in_channels, 1, 1, "zeros"), pointwise]:
            return "its convolutions are not the library's usual ones"
        return None


def convolutions_in(modules: Sequence[nn.Module]) -> Convolutions:
    norms, behind, ahead = zip(*(m._norm_and_reach() for m in modules if isinstance(m, PackedConvolution)), strict=True)
    return Convolutions(max(behind), max(ahead), any(map(_takes_statistics, norms)))


def with_finite_padding(features: Tensor, is_real: Tensor) -> Tensor:
    """Both libraries' subsampling reads the padding, so a NaN there would reach the last real frames."""
    return features.where(is_real, features.nan_to_num(0, 0, 0))


def _takes_statistics(norm: nn.Module) -> bool:
    return isinstance(norm, (nn.BatchNorm1d, nn.SyncBatchNorm)) and (norm.training or norm.running_mean is None)


def _pointwise(conv: nn.Conv1d, x: Tensor) -> Tensor:
    return F.linear(x, conv.weight.squeeze(2), conv.bias)

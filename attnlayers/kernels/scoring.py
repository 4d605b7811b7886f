"""What happens to q·k before the bias is added."""

from typing import NamedTuple

import torch
from torch import Tensor


class Scoring(NamedTuple):
    """softcap · tanh(scale · q·k / softcap), or scale · q·k without a cap."""

    scale: float
    softcap: float | None = None

    def transforms(self) -> tuple[str, ...]:
        """The arguments of `attention` that ask for more than a scale."""
        return () if self.softcap is None else ("softcap",)

    def transformed(self, scaled: Tensor) -> Tensor:
        """The logits, from scale · q·k."""
        return scaled if self.softcap is None else self.softcap * torch.tanh(scaled / self.softcap)

    def transform_(self, scaled: Tensor, slope: Tensor | None) -> None:
        """The same in place. If there are `transforms`, it writes their derivative to a given `slope`."""
        if self.softcap is not None:
            scaled.div_(self.softcap).tanh_()
            if slope is not None:
                torch.addcmul(scaled.new_ones(()), scaled, scaled, value=-1, out=slope)
            scaled.mul_(self.softcap)

    @property
    def functor(self) -> str:
        """Its name in the CUDA kernels' score_transforms.cuh, which explains `factor` and `parameter` too."""
        return "ScaleOnly" if self.softcap is None else "Softcap"

    @property
    def factor(self) -> float:
        return self.softcap or self.scale

    @property
    def parameter(self) -> float:
        return min(self.scale / self.softcap, 1e38) if self.softcap else 0.0

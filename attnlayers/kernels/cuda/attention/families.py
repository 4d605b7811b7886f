"""The families, fastest first."""

from collections.abc import Sequence

import torch

from .family import Family
from .hopper import Hopper
from .mma import Mma

HOPPER, MMA = Hopper(), Mma()
FAMILIES = (HOPPER, MMA)


def family_for(architecture: int, dtype: torch.dtype, among: Sequence[Family] = FAMILIES) -> Family:
    return next(family for family in among if family.runs(architecture, dtype))

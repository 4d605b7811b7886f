"""What a family of kernels is. Each has a folder with its main loops, its tile sizes and its argument structs."""

import abc
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...operands import Operands
from ..jit.compiler import Target
from .structs import BackwardCall, ForwardCall
from .tiling import Layout
from .variants import Gradients, SizeClass, Variant


class Family(abc.ABC):
    folder: Path  # holds forward.cu and backward.cu, whose kernels are attnlayers_<the folder's name>_<the file's>
    forward_params: type
    backward_params: type
    is_persistent: bool  # whether a block takes one work tile after another
    balances: bool  # whether its forward kernel takes stream-K; if not, the decoding kernel serves uneven samples
    producer_threads: int  # of a block, besides the warps that compute
    blocks_per_sm: int  # that split-KV aims for

    @abc.abstractmethod
    def runs(self, architecture: int, dtype: torch.dtype) -> bool: ...

    def has_backward(self, variant: Variant, gradients: Gradients) -> bool:
        """If not, a later family's kernel takes that launch."""
        return True

    @abc.abstractmethod
    def target(self, architecture: int) -> Target: ...

    @abc.abstractmethod
    def label(self, architecture: int) -> str: ...

    @abc.abstractmethod
    def forward_layout(self, variant: Variant, size: SizeClass) -> Layout: ...

    @abc.abstractmethod
    def backward_layout(self, variant: Variant, gradients: Gradients) -> Layout: ...

    @abc.abstractmethod
    def forward_arguments(self, layout: Layout, operands: Operands, call: ForwardCall, value_offset: int) -> Any:
        """An instance of `forward_params`. The launch's values start so many bytes into those of the call."""

    @abc.abstractmethod
    def backward_arguments(self, layout: Layout, operands: Operands, grad_out: Tensor, call: BackwardCall) -> Any:
        """An instance of `backward_params`."""

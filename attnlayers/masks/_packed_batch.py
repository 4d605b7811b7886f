"""The mask that the blocks of an optimised stack get."""

from torch import Tensor

from ._lowered import Extent, LoweredMask
from ._positions import Window


class PackedBatch(Window):
    """A batch's own mask, over its tokens laid end to end in one sample. No query sees beyond the window."""

    left: int
    right: int
    is_real: Tensor  # (1, N, 1): False on padding, on the gaps that keep convolutions apart, and on a bucket's filler
    # For a batch norm that counts padded frames: the (N, 1) frames that it counts here, and how many it counts in all.
    counted: tuple[Tensor, Tensor] | None = None
    uses_our_kernels = False  # whether the stack's attention does, so that other steps may

    def __init__(self, lowered: LoweredMask, left: int, right: int, is_real: Tensor) -> None:
        super().__init__(left, right)
        self.lowered, self.is_real = lowered, is_real

    def _lower(self, extent: Extent) -> LoweredMask:
        return self.lowered

    def __repr__(self) -> str:
        return "<the packed tokens of a batch>"


def diagonals_of(mask: object, q_len: int, k_len: int) -> tuple[int, int]:
    """The first and the last j - i for which another library's position embeddings have a row."""
    return (-mask.left, mask.right) if isinstance(mask, PackedBatch) else (1 - q_len, k_len - 1)

"""What one library's stack must say about itself to be optimised."""

import abc
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..masks._lowered import LoweredMask
from ..masks._packed_batch import PackedBatch
from ._recording import Launch

Call = dict[str, Any]  # the arguments that a stack was given, by name


class Sequences(NamedTuple):
    x: Tensor  # (B, T, E)
    mask: LoweredMask  # over them as keys
    most_real: int | None = None  # a bound on their real tokens, if the host has one


class Batch(NamedTuple):
    tokens: Sequences
    memory: Sequences | None = None  # for cross-attention
    positions: Tensor | None = None  # (1, n, E): a row for each j - i, around 0 in the middle


class Step(NamedTuple):
    """A call that is replayed whole, at its exact shapes, as in streaming."""

    key: Hashable  # all that it depends on besides its tensors and the stack's children
    tensors: Sequence[str]  # the arguments that change from step to step
    tokens: int
    launch: Launch | None = None  # replays a graph, if the step has effects that the host must count


class Convolutions(NamedTuple):
    """How far the blocks read along the tokens, other than by attention."""

    behind: int = 0
    ahead: int = 0
    counts_padding: bool = False  # whether a batch norm's statistics now include padded frames


class Adapter(abc.ABC):
    """The stack's own code runs, and only its loop over `blocks` is taken over. A str says why it runs as before."""

    blocks = "layers"  # the attribute that holds them

    @abc.abstractmethod
    def part_refusal(self, module: nn.Module) -> str | None:
        """For each module in the blocks, and for a `Step` in the whole stack."""

    def convolutions(self, modules: Sequence[nn.Module]) -> Convolutions:
        return Convolutions()

    def begin(self, stack: Any, call: Call) -> Step | str | None:
        """Before any of the stack's code runs. It may replace arguments in `call`."""
        return None

    def works_between_blocks(self, stack: Any) -> bool:
        """Whether its loop now does more than pass one block's output to the next, as layer drop does."""
        return False

    @abc.abstractmethod
    def batch(self, stack: Any, call: Call, x: Tensor, arguments: tuple[Any, ...], options: Call) -> Batch | str:
        """The last two are what the loop gives a block besides `x`."""

    @abc.abstractmethod
    def call(self, block: nn.Module, x: Tensor, mask: PackedBatch, *others: Any) -> Tensor:
        """On the packed (1, N, E) tokens. `others` are the memory and its mask, or the positions, if there are any."""

    def time_dims(self, stack: Any) -> tuple[int, int]:
        """Which dim counts the tokens between blocks, and which in the stack's output."""
        return 1, 1

"""What is fixed when a kernel is compiled. No length is."""

import enum
from typing import NamedTuple

import torch

MAX_HEAD_DIM = 256
ELEMENTS = {torch.float16: "F16", torch.bfloat16: "BF16", torch.float32: "F32"}


class Target(NamedTuple):
    """A kernel family on a kind of card."""

    architecture: int  # 90 is compute capability 9.0
    hopper: bool  # wgmma and the tensor copy engine; else mma.sync, which every card from sm80 on has

    @classmethod
    def for_call(cls, architecture: int, dtype: torch.dtype, portable: bool) -> "Target":
        return cls(architecture, architecture == 90 and dtype != torch.float32 and not portable)

    @property
    def shared_limit(self) -> int:
        """Bytes of shared memory that a block may have."""
        return 1024 * {80: 163, 87: 163, 90: 227, 100: 227, 103: 227}.get(self.architecture, 99)

    def __str__(self) -> str:
        return "Hopper" if self.hopper else f"sm{self.architecture} mma.sync"


class Varies(enum.Enum):
    """What a bias or dense mask varies over within one head. The values are the kernel's names."""

    ABSENT = "kAbsent"
    BY_QUERY = "kByQuery"
    BY_KEY = "kByKey"
    BY_BOTH = "kByBoth"


class SizeClass(enum.Enum):
    SMALL = "small"
    MEDIUM = "medium"
    EVEN = "even"  # tiles of 256 queries fill the card evenly
    LARGE = "large"


class Gradients(enum.Enum):
    """What one launch of a backward kernel computes."""

    ALL = "dQ, dK and dV"  # dQ by atomic additions
    KEYS = "dK and dV"
    QUERIES = "dQ"


class BiasGradient(enum.Enum):
    """How a backward kernel writes the bias's gradient. The values are the kernel's names."""

    NONE = "kNone"
    STORED = "kStored"
    ADDED = "kAdded"
    PER_KEY = "kPerKey"


class Variant(NamedTuple):
    target: Target
    dtype: torch.dtype
    head_dim: int  # both dims are rounded up by `padded_dim`
    value_dim: int
    bias: Varies = Varies.ABSENT
    bias_dtype: torch.dtype = torch.float32
    mask: Varies = Varies.ABSENT
    softcap: bool = False
    dropout: bool = False
    sparse: bool = False

    @property
    def has_planes(self) -> bool:
        return self.bias is not Varies.ABSENT or self.mask is not Varies.ABSENT

    @property
    def is_plain(self) -> bool:
        """Whether no feature needs registers of its own."""
        return not (self.has_planes or self.softcap or self.dropout or self.sparse)

    @property
    def is_light(self) -> bool:
        """Whether the softmax is nearly all the work on a score."""
        return {self.bias, self.mask} <= {Varies.ABSENT, Varies.BY_KEY} and not (self.softcap or self.dropout)

    def for_backward(self) -> "Variant":
        """The backward kernels have one width for both dims, and fewer widths, since they cut tiles in halves."""
        dim = max(self.head_dim, self.value_dim)
        if self.dtype != torch.float32 or dim > 64:
            dim = round_up(dim, 32 if dim <= 128 else 64)
        return self._replace(head_dim=dim, value_dim=dim)

    def __str__(self) -> str:
        def words(value: object) -> str:
            return str(value).rpartition(".")[2].lower().replace("_", " ")

        parts = [words(self.dtype), f"head dims {self.head_dim}/{self.value_dim}"]
        if self.bias is not Varies.ABSENT:
            parts.append(f"{words(self.bias_dtype)} bias {words(self.bias)}")
        if self.mask is not Varies.ABSENT:
            parts.append(f"dense mask {words(self.mask)}")
        return ", ".join(
            parts + ["softcap"] * self.softcap + ["dropout"] * self.dropout + ["block lists"] * self.sparse
        )


def round_up(number: int, multiple: int) -> int:
    return (number + multiple - 1) // multiple * multiple


def padded_dim(head_dim: int, dtype: torch.dtype) -> int:
    """The tensor cores work through 32 bytes of a row at a time."""
    return round_up(head_dim, 32 // dtype.itemsize)

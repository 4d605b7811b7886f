"""What is fixed when a kernel is compiled. No length is."""

import enum
from typing import NamedTuple

import torch

from ...scoring import Scoring
from ..common import round_up
from ..jit.compiler import Target

MAX_HEAD_DIM = 576
NARROW_DIM = 256  # the widest in float32, and the most values that a forward launch takes
MAX_VECTOR_TERM_DIM = 128
_SCALE_ONLY = Scoring(1.0).functor


class Varies(enum.Enum):
    """What a bias or dense mask varies over within one head. The values are the kernel's names."""

    ABSENT = "kAbsent"
    BY_QUERY = "kByQuery"
    BY_KEY = "kByKey"
    BY_BOTH = "kByBoth"


class Term(enum.Enum):
    """The position term. The values are the kernel's names."""

    NONE = "kNone"
    SLOPE = "kSlope"
    SCALARS = "kScalars"
    GATED_SCALARS = "kGatedScalars"
    VECTORS = "kVectors"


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
    architecture: int
    dtype: torch.dtype
    head_dim: int  # both dims are rounded up by `padded_dim`
    value_dim: int
    bias: Varies = Varies.ABSENT
    bias_dtype: torch.dtype = torch.float32
    mask: Varies = Varies.ABSENT
    transform: str = _SCALE_ONLY  # of the scores
    dropout: bool = False
    sparse: bool = False
    fine: bool = False  # whether the listed blocks are multiples of only 64
    union: bool = False
    term: Term = Term.NONE
    paged: bool = False  # these two only in the forward pass
    balanced: bool = False  # whether the blocks share out the keys by stream-K
    learns_term: bool = False  # these two only in the backward pass
    bundled: bool = False  # whether a block sums dK and dV over several query heads

    @property
    def shared_limit(self) -> int:
        return Target(self.architecture).shared_limit

    @property
    def is_wide(self) -> bool:
        return max(self.head_dim, self.value_dim) > NARROW_DIM

    @property
    def transforms_scores(self) -> bool:
        return self.transform != _SCALE_ONLY

    @property
    def has_bias(self) -> bool:
        """A tensor, or a scalar term."""
        return self.bias is not Varies.ABSENT or self.term not in (Term.NONE, Term.VECTORS)

    @property
    def lists_mask(self) -> bool:
        """Whether the dense mask may say which tiles to visit."""
        return self.mask in (Varies.BY_KEY, Varies.BY_BOTH) and not (self.sparse or self.union)

    @property
    def has_planes(self) -> bool:
        return self.has_bias or self.mask is not Varies.ABSENT or self.term is Term.VECTORS

    @property
    def is_plain(self) -> bool:
        """Whether no feature needs registers of its own."""
        return not (self.has_planes or self.transforms_scores or self.dropout or self.sparse or self.union)

    @property
    def is_light(self) -> bool:
        """Whether the softmax is nearly all the work on a score."""
        if self.union or self.term in (Term.GATED_SCALARS, Term.VECTORS):
            return False
        return {self.bias, self.mask} <= {Varies.ABSENT, Varies.BY_KEY} and not (self.transforms_scores or self.dropout)

    def for_forward(self) -> "Variant":
        """Wide values take several launches, each of which computes the scores again."""
        if self.value_dim <= NARROW_DIM:
            return self
        return self._replace(value_dim=round_up(self.value_dim // -(-self.value_dim // NARROW_DIM), 64))

    def for_backward(self) -> "Variant":
        """The backward kernels have fewer widths, since they cut tiles in parts; up to 128, one for both dims."""
        dim = max(self.head_dim, self.value_dim)
        if dim > 128:
            return self._replace(head_dim=round_up(self.head_dim, 64), value_dim=round_up(self.value_dim, 64))
        if self.dtype != torch.float32 or dim > 64 or self.term is Term.VECTORS:
            dim = round_up(dim, 32)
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
            parts
            + [self.transform.lower()] * self.transforms_scores
            + ["dropout"] * self.dropout
            + ["fine block lists" if self.fine else "block lists"] * self.sparse
            + ["a union"] * self.union
            + ["pages"] * self.paged
            + ["stream-K"] * self.balanced
            + ["grouped heads"] * self.bundled
            + [f"a{' learned' * self.learns_term} position term of {words(self.term)}"] * (self.term is not Term.NONE)
        )


def padded_dim(head_dim: int, dtype: torch.dtype) -> int:
    """The tensor cores work through 32 bytes of a row at a time."""
    return round_up(head_dim, 64 if head_dim > NARROW_DIM else 32 // dtype.itemsize)

"""The interface of position terms, and `+`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._autocast import without_autocast
from .._checks import describe, integer
from ..masks import Mask
from ..masks._lowered import Extent, Span
from ._lowered import LoweredBias, Term
from ._tensors import check_is_float, checked_bias, summed_biases, widened_bias


class Site(NamedTuple):
    """The call that a bias is lowered for. `to_dense` has none, and knows only the extent."""

    extent: Extent
    query: Tensor | None = None  # for its dtype and head dim
    scale: float | None = None
    mask: Mask | Tensor | None = None


class Bias:
    """Base of the position terms. They add to each other and to float tensors with `+`."""

    _HEAD_DIMS: tuple[tuple[str, int], ...] = ()  # each argument that may differ by head, and along which dim

    def to_dense(self, q_len: int, k_len: int, *, device: torch.device | str | None = None) -> Tensor:
        """What it adds to the scores: a 4-D tensor, at least float32, that broadcasts to (B, H, q_len, k_len).

        `device` defaults to that of its own float tensors, else to torch's default.
        """
        q_len, k_len, tensors = integer("q_len", q_len, 0), integer("k_len", k_len, 0), tensors_of(self)
        home = torch.empty(0, device=tensors[0].device if tensors else device).device
        lowered = lower_bias(self, Site(Extent(None, None, q_len, k_len, home)))
        with without_autocast(home):
            return lowered.to_dense(q_len, k_len, Span()).to(home if device is None else device)

    def __add__(self, other: "Bias | Tensor") -> "Bias":
        return Sum(self, other)

    def __radd__(self, other: "Bias | Tensor") -> "Bias":
        return Sum(other, self)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # torch.compile gives every operator with a tensor operand to torch, and never tries the methods above.
        if func in (Tensor.__add__, Tensor.__radd__, Tensor.add) and len(args) == 2 and not kwargs:
            return Sum(args[0], args[1])
        return NotImplemented

    def _lower(self, site: Site) -> Term:
        raise NotImplementedError

    def _tensors(self) -> list[Tensor]:
        """Those that may have a gradient."""
        return [value for value in vars(self).values() if isinstance(value, Tensor) and value.is_floating_point()]

    def __repr__(self) -> str:
        fields = (f"{name}={describe(v) if isinstance(v, Tensor) else repr(v)}" for name, v in vars(self).items())
        return f"{type(self).__name__}({', '.join(fields)})"


AnyBias = Bias | Tensor | None


class Sum(Bias):
    def __init__(self, *addends: Any) -> None:
        for addend in addends:
            if not isinstance(addend, Bias):
                check_is_float(addend)
        self.parts: list[Bias | Tensor] = [part for addend in addends for part in parts_of(addend)]

    def __repr__(self) -> str:
        return " + ".join(f"<{describe(part)}>" if isinstance(part, Tensor) else repr(part) for part in self.parts)


class Lowered(Bias):
    """Hands `attention` a term that is lowered already. Its maker vouches that it fits the call."""

    def __init__(self, term: Term) -> None:
        self.term = term

    def _lower(self, site: Site) -> Term:
        return self.term


def parts_of(bias: AnyBias) -> list[Bias | Tensor]:
    return bias.parts if isinstance(bias, Sum) else [] if bias is None else [bias]


def tensors_of(bias: AnyBias) -> list[Tensor]:
    return [tensor for part in parts_of(bias) for tensor in (part._tensors() if isinstance(part, Bias) else [part])]


def as_bias(lowered: LoweredBias) -> AnyBias:
    """For `attention`."""
    if not lowered.terms:
        return lowered.plane
    return Sum(*map(Lowered, lowered.terms), *([] if lowered.plane is None else [lowered.plane]))


def lower_bias(bias: AnyBias, site: Site) -> LoweredBias:
    extent, plane, terms = site.extent, None, []
    for part in parts_of(bias):
        if isinstance(part, Bias):
            if type(part).to_dense is not Bias.to_dense:
                raise TypeError(f"{type(part).__name__} overrides to_dense, which no backend calls; pass its result")
            terms.append(part._lower(site))
        else:
            more = checked_bias(part, extent)
            plane = more if plane is None else summed_biases(widened_bias(plane, torch.float32), more)
    return LoweredBias(plane, tuple(terms))

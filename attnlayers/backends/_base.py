"""What a backend is given, and what it answers."""

import abc
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import Tensor

from ..biases._lowered import Term
from ..kernels.broadcasts import unexpanded
from ..kernels.operands import NO_TERM, Operands
from ..kernels.scoring import Scoring
from ..masks._lowered import LoweredMask, Span
from ._stored import Stored


class UnsupportedError(RuntimeError):
    """The call is well formed, but the named backend cannot run it."""


@dataclass(slots=True)
class AttentionCall:
    """The checked arguments of one `attention` call, as a backend receives them.

    Autocast has been applied and is off, `scale` is filled in, and `bias` is 4-D.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    scale: float
    dropout_p: float
    softcap: float | None
    sinks: Tensor | None
    return_lse: bool
    _mask: LoweredMask = field(repr=False)
    _term: Term | None = field(default=None, repr=False)  # only for a backend that takes it natively
    _stored: Stored | None = field(default=None, repr=False)  # likewise; `key` and `value` then have only its shapes

    @property
    def requires_grad(self) -> bool:
        """Whether a backward pass may follow."""
        if torch.is_grad_enabled():
            for tensor in self._inputs():
                if tensor is not None and tensor.requires_grad:
                    return True
        return False

    def visible(self) -> Tensor | None:
        """What the mask and the bias leave visible, as a bool tensor that broadcasts to (B, H, Tq, Tk); None is all."""
        visible = self._mask.to_dense(self.query.shape[2], self.key.shape[2], self.query.device)
        if self.bias is None:
            # Backward may keep this tensor: it must not be the caller's, which may change or come from inference mode.
            return visible.clone() if visible is not None and visible is self._mask.dense else visible
        shown = ~(self.bias <= torch.finfo(self.bias.dtype).min)  # not `>`, which would hide a NaN
        return shown if visible is None else visible & shown

    def zero_padded(self) -> tuple[Tensor, Tensor, Tensor]:
        """Query, key and value with zeros in their padding, since a weight of 0 does not stop a NaN."""
        query, key, value = self.query, self.key, self.value
        if (real := self._mask.queries.contains(query.shape[2])) is not None:
            query = torch.where(real[:, None, :, None], query, 0)
        if (real := self._mask.keys.contains(key.shape[2])) is not None:
            key, value = torch.where(real[:, None, :, None], key, 0), torch.where(real[:, None, :, None], value, 0)
        return query, key, value

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        for name, value in ({"_term": None, "_stored": None} | state[1]).items():  # for pickles that lack it
            setattr(self, name, value)

    def _inputs(self) -> tuple[Tensor | None, ...]:
        """The tensors that may have a gradient."""
        inputs = self.query, self.key, self.value, self.bias, self.sinks
        return inputs if self._term is None else (*inputs, self._term.table, self._term.query)

    @property
    def _is_empty(self) -> bool:
        return self.query.numel() == 0 or self.key.numel() == 0

    @property
    def _scoring(self) -> Scoring:
        return Scoring(self.scale, self.softcap)

    def _with(self, **changes: Any) -> "AttentionCall":
        """`dataclasses.replace`, which torch.compile cannot trace."""
        return AttentionCall(*[changes[name] if name in changes else getattr(self, name) for name in _FIELDS])

    def _dense_to_keep(self, *other_inputs: Tensor | None) -> Tensor | None:
        """The caller's mask may change before backward. A copy's broadcast dims stay small."""
        if (dense := self._mask.dense) is None:
            return None
        others_learn = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in other_inputs)
        return unexpanded(dense).clone() if self.requires_grad or others_learn else dense

    def _operands(self) -> Operands:
        mask, blocks = self._mask, self._mask.blocks
        lowest = -self.query.shape[2] if mask.min_diagonal is None else mask.min_diagonal
        highest = self.key.shape[2] if mask.max_diagonal is None else mask.max_diagonal
        rows, columns = (1, 1) if blocks is None else (blocks.rows, blocks.columns)
        tensors = (self.query, self.key, self.value, self.bias, self.sinks, *mask.tensors())
        term_scalars = NO_TERM
        if (term := self._term) is not None:
            tensors, term_scalars = term.after(tensors), (term.kind, term.center, term.scale)
        if self._stored is not None:
            tensors = self._stored.among(tensors)
        return Operands.of(tensors, (rows, columns, lowest, highest, self.dropout_p, *term_scalars, self._scoring))

    def _operands_by_row(self) -> Operands:
        """For kernels that know no padding and no diagonals: those are zeroed, and folded into each row's interval."""
        query, key, value = self.zero_padded()
        rows = Span(*self._mask.key_intervals(query.shape[2], key.shape[2], query.device))
        mask = LoweredMask(rows=rows, blocks=self._mask.blocks, dense=self._dense_to_keep())
        term = None if self._term is None else self._term.without_padding(self._mask.queries)
        return self._with(query=query, key=key, value=value, _mask=mask, _term=term)._operands()


_FIELDS = tuple(member.name for member in fields(AttentionCall))


class Backend(abc.ABC):
    """One way to compute attention. Subclass it and pass an instance to `register_backend`."""

    def unavailable(self, device: torch.device) -> list[str]:
        """Every reason why no call can run on this device."""
        return []

    @abc.abstractmethod
    def refusals(self, call: AttentionCall) -> list[str]:
        """Every reason why this call cannot run. An argument that `run` does not honour must be refused here."""

    @abc.abstractmethod
    def run(self, call: AttentionCall) -> tuple[Tensor, Tensor | None]:
        """The output, and the LSE if `call.return_lse`. No dim of the call is empty."""

    def kernel(self, call: AttentionCall) -> str:
        """What `run` would execute, for `explain`."""
        return type(self).__name__

"""Attention as a function: check the call, look up its plan, run it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, overload

import torch
from torch import Tensor

from ._autocast import without_autocast
from ._checks import describe
from ._pages import Arguments, attend_in_place, checked_pages, plan_in_place
from ._validation import checked_call, lowered_bias, lowered_mask
from .backends import _naive, _redraw, _registry
from .backends._dense_terms import with_dense_bias
from .backends._plans import CACHE, keep
from .backends._position_terms import attend_after_rewrite, first_plain_call, natively
from .backends._spec import signature_of
from .backends._stored import Stored
from .biases._base import Bias, Lowered
from .masks import Mask

__all__ = ["Explanation", "attention", "explain", "merge_attention"]


@overload
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    mask: Mask | Tensor | None = None,
    bias: Tensor | Bias | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: Literal[False] = False,
    backend: str = "auto",
    page_table: Tensor | None = None,
    key_lengths: Tensor | Sequence[int] | None = None,
) -> Tensor: ...


@overload
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    mask: Mask | Tensor | None = None,
    bias: Tensor | Bias | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: Literal[True],
    backend: str = "auto",
    page_table: Tensor | None = None,
    key_lengths: Tensor | Sequence[int] | None = None,
) -> tuple[Tensor, Tensor]: ...


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    mask: Mask | Tensor | None = None,
    bias: Tensor | Bias | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    backend: str = "auto",
    page_table: Tensor | None = None,
    key_lengths: Tensor | Sequence[int] | None = None,
) -> Tensor | tuple[Tensor, Tensor | None]:
    """softmax(softcap · tanh(scale · q·k / softcap) + bias) · v, over the keys that `mask` leaves visible.

    Args:
        query: (B, H, Tq, D).
        key: (B, Hkv, Tk, D). Query head h uses key head h // (H / Hkv).
        value: (B, Hkv, Tk, Dv).
        mask: a `Mask`, or a bool tensor that is True where visible: (Tq, Tk) or broadcastable 4-D.
        bias: (Tq, Tk) or broadcastable 4-D, of any float dtype. -inf and its dtype's `finfo.min` hide a key.
            Or a position term, such as `ALiBi`, or a sum of terms and tensors.
        scale: 1 / sqrt(D) by default.
        dropout_p: the share of weights to drop, whatever the training mode.
        softcap: the bound on scores before the bias; None for no bound.
        sinks: (H,), one more logit per head in the softmax's denominator.
        return_lse: also return the (B, H, Tq) log-sum-exp of the scores and the sink.
        backend: "auto", or a backend that must run the call or raise `UnsupportedError`.
        page_table: (B, n), each sample's pages in order. `key` and `value` are then pools, (pages, Hkv, page size, D),
            and Tk is n × page size. Under `Packed(restart=True)` it has a row for each sequence.
        key_lengths: (B,), how many keys each row of `page_table` holds. `offset=None` is then that less Tq.

    Returns:
        The (B, H, Tq, Dv) output, 0 in rows that see no key; or `(out, lse)`.
    """
    if page_table is not None or key_lengths is not None or type(key) is Stored:
        stored, mask = checked_pages(query, key, value, mask, bias, page_table, key_lengths)
        arguments = Arguments(query, stored, mask, bias, sinks, backend, scale, dropout_p, softcap, return_lse)
        if (result := attend_in_place(arguments)) is not None:
            return result
        key, value = stored.gathered(query.dtype)
    lowered = lowered_mask(mask, query, key, value)
    tensors: tuple[Any, ...] = (query, key, value, bias, sinks, *lowered.tensors())
    options: tuple[Any, ...] = (backend, scale, dropout_p, softcap, return_lse)
    if type(bias) is Lowered and ((term := bias.term).offset is None or term.offset.shape[1] == 1):
        # A layer's own term needs no check, so it can take the short cut too.
        tensors = term.after((query, key, value, None, *tensors[4:]))
        options += term.kind, term.center, term.scale
    signature = signature_of(tensors, lowered, options)
    if signature is not None and (sized := CACHE.get(signature)) is not None:
        return sized.run(tensors)  # the checks and the choice would come out as they did before
    if isinstance(bias, Bias):
        call = checked_call(query, key, value, lowered, None, scale, dropout_p, softcap, sinks, return_lse)
        terms = lowered_bias(bias, call, mask)
        if (native := natively(backend, call, terms)) is None:
            out, lse = attend_after_rewrite(backend, call, terms, mask)
            return (out, lse) if return_lse else out
        _, plan, call = native
    else:
        call = checked_call(query, key, value, lowered, bias, scale, dropout_p, softcap, sinks, return_lse)
        _, plan = _registry.choose(backend, call)
    if call._is_empty:
        plan = _naive.NAIVE  # there is nothing to compute, only an autograd graph to keep whole
    if signature is not None and (sized := plan.sized_for(call, tensors)) is not None:
        return keep(signature, sized).run(tensors)
    with without_autocast(call.query.device):
        out, lse = _redraw.run(plan, call)
    return (out, lse) if return_lse else out


def _dense_bias(query: Tensor, key: Tensor, mask: Mask | Tensor | None, bias: Bias, scale: float | None) -> Tensor:
    """What `attention` would add to the scores."""
    call = checked_call(query, key, key, mask, None, scale, 0.0, None, None, False)
    lowered = lowered_bias(bias, call, mask)
    with without_autocast(query.device):
        return lowered.to_dense(query.shape[2], key.shape[2], call._mask.queries)


def _attention_weights(
    query: Tensor,
    key: Tensor,
    mask: Mask | Tensor | None,
    bias: Tensor | Bias | None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """The (B, H, Tq, Tk) weights that `attention` applies to the values, before dropout."""
    call = checked_call(query, key, key, mask, None, scale, 0.0, softcap, sinks, False)
    lowered = lowered_bias(bias, call, mask)
    with without_autocast(call.query.device):
        call = with_dense_bias(call, lowered)[0] if lowered.terms else call._with(bias=lowered.plane)
        query, key, _ = call.zero_padded()
        return _naive.softmax(call, query, key).weights


def merge_attention(outputs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Joins the results of attention over disjoint sets of keys into `(out, lse)` over all of them.

    Give sinks to exactly one of the parts.
    """
    _check_parts(outputs, lses)
    stacked = torch.stack(list(lses))
    stacked = stacked.to(torch.promote_types(stacked.dtype, torch.float32))
    part_is_empty = stacked == -torch.inf
    is_empty = part_is_empty.all(0)
    stacked = stacked.masked_fill(is_empty, 0)
    row_max = stacked.detach().amax(0)
    lse = (row_max + (stacked - row_max).logsumexp(0)).masked_fill(is_empty, -torch.inf)
    shares = stacked.softmax(0)[..., None]
    out = shares.new_zeros(())
    for index, part in enumerate(outputs):
        out = out + shares[index] * part.masked_fill(part_is_empty[index, ..., None], 0)
    return out.to(outputs[0].dtype), lse


def _check_parts(outputs: Sequence[Tensor], lses: Sequence[Tensor]) -> None:
    for name, parts in (("outputs", outputs), ("lses", lses)):
        if not isinstance(parts, Sequence):
            raise TypeError(f"{name} must be a list or tuple of tensors, got {describe(parts)}")
        for index, part in enumerate(parts):
            if not isinstance(part, Tensor) or not part.is_floating_point():
                raise TypeError(f"{name}[{index}] must be a float tensor, got {describe(part)}")
    if not outputs or len(outputs) != len(lses):
        raise ValueError(f"outputs and lses must be equally long and not empty, got {len(outputs)} and {len(lses)}")
    first = outputs[0]
    for index, (out, lse) in enumerate(zip(outputs, lses, strict=True)):
        if out.shape != first.shape or out.dtype != first.dtype:
            raise ValueError(f"outputs[{index}] must be like outputs[0], {describe(first)}, got {describe(out)}")
        if lse.shape != first.shape[:-1]:
            raise ValueError(f"lses[{index}] must have shape {tuple(first.shape[:-1])}, got {tuple(lse.shape)}")
        if out.device != first.device or lse.device != first.device:
            raise ValueError(
                f"outputs[{index}] and lses[{index}] must be on {first.device}, got {out.device}, {lse.device}"
            )


@dataclass(frozen=True)
class Explanation:
    """What `attention` would do with a call. Print it for a summary."""

    backend: str | None
    """The backend that would run; None if the named one refuses."""
    kernel: str | None
    reasons: dict[str, list[str]]
    """For each backend that would not run, why not."""

    def __str__(self) -> str:
        lines = [f"runs on {self.backend}: {self.kernel}" if self.backend else "raises UnsupportedError"]
        lines += [f"not {name}: {'; '.join(reasons)}" for name, reasons in self.reasons.items()]
        return "\n".join(lines)


def explain(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    mask: Mask | Tensor | None = None,
    bias: Tensor | Bias | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    backend: str = "auto",
    page_table: Tensor | None = None,
    key_lengths: Tensor | Sequence[int] | None = None,
) -> Explanation:
    """Tells which backend and kernel `attention` would run on these arguments, and why not the others."""
    in_place, gathering = None, ""
    if page_table is not None or key_lengths is not None:
        stored, mask = checked_pages(query, key, value, mask, bias, page_table, key_lengths)
        arguments = Arguments(query, stored, mask, bias, sinks, backend, scale, dropout_p, softcap, return_lse)
        in_place, (key, value) = plan_in_place(arguments), stored.gathered(query.dtype)
        gathering = "" if in_place else ", after a rewrite with the pages gathered"
    call = checked_call(query, key, value, mask, None, scale, dropout_p, softcap, sinks, return_lse)
    lowered = lowered_bias(bias, call, mask)
    native = in_place or natively(backend, call, lowered)
    call, rewrite = first_plain_call(call, lowered, mask)
    reasons, name, plan = (
        _registry.reasons_against(call, _registry.check_backend_name(backend) in _registry.LOSSY),
        None,
        None,
    )
    if native is not None:
        (name, plan, call), rewrite = native, ""
    elif backend == "auto" or not reasons[backend]:
        name, plan = _registry.choose(backend, call)
    passed_over = f"it could run the call, but backend={backend!r} was named"
    if backend == "auto":
        passed_over = f"auto prefers {name} for this call"
    reasons = {other: why or [passed_over] for other, why in reasons.items() if other != name}
    if plan is None:
        return Explanation(None, None, reasons)
    kernel = "none, the call is empty" if call._is_empty else plan.kernel(call) + rewrite + gathering
    return Explanation(name, kernel, reasons)

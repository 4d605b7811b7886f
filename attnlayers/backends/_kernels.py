"""Backends whose two passes are our own kernels: how a call and its gradients reach them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._torch_private import bare_apply, is_profiling, is_watched
from ..kernels.operands import TENSORS, TERM, BackwardPass, ForwardPass, InputGradients, Operands, Results, Upstream
from ._base import AttentionCall
from ._plans import CACHE, Outputs, Plan, Planner, keep
from ._spec import layouts_of, placements_of

BY_NAME: dict[str, "Kernels"] = {}


class Kernels(Planner):
    """`name` stands for them in a compiled or exported graph."""

    keeps_output = False  # whether the backward pass reads it; if not, the caller may write to it

    def __init__(self, name: str) -> None:
        self.name = name
        BY_NAME[name] = self

    def empty_results(self, operands: Operands) -> Results:
        """For a compiler, tensors like all four results of a forward pass."""
        raise NotImplementedError

    def empty_gradient(self, of: Tensor) -> Tensor:
        """Likewise, of the query, the key, the value or a position term's query."""
        return of.new_empty(of.shape)


class KernelPlan(Plan):
    """A subclass gives `forward` and `backward`; or, if it has work to do once for each set of sizes, the passes."""

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels

    def operands(self, call: AttentionCall) -> Operands:
        return call._operands()

    def forward(self, operands: Operands, return_lse: bool) -> Results:
        raise NotImplementedError

    def backward(self, operands: Operands, results: Results, upstream: Upstream) -> InputGradients:
        raise NotImplementedError

    def forward_pass(self, like: Operands, return_lse: bool, saves: bool) -> ForwardPass:
        """For any tensors that are laid out as those of `like`. `saves` says that a backward pass may follow."""
        with_tensors = partial(Operands.of, scalars=like[TENSORS:])
        return lambda tensors: self.forward(with_tensors(tensors), return_lse)

    def backward_pass(self, like: Operands, results: Results, upstream: Upstream) -> BackwardPass:
        with_tensors = partial(Operands.of, scalars=like[TENSORS:])
        return lambda tensors, results, upstream: self.backward(with_tensors(tensors), results, upstream)

    def sized(self, operands: Operands, return_lse: bool, saves: bool) -> "SizedPlan":
        if (layouts := layouts_of(operands[:TENSORS])) is None:
            return SizedPlan(self, operands, return_lse, saves)
        key = (self, layouts, operands[TENSORS:], return_lse, saves)
        return CACHE.get(key) or keep(key, SizedPlan(self, operands, return_lse, saves))

    def sized_backward(self, operands: Operands, results: Results, upstream: Upstream) -> BackwardPass:
        """For the operator, which cannot tell which sized plan ran forward."""
        layouts = layouts_of((*operands[:TENSORS], results.out, *upstream[:2]))
        if layouts is None:
            return self.backward_pass(operands, results, upstream)
        key = (self, layouts, operands[TENSORS:], upstream[2:], torch.are_deterministic_algorithms_enabled())
        return CACHE.get(key) or keep(key, self.backward_pass(operands, results, upstream))

    def run(self, call: AttentionCall) -> Outputs:
        operands, return_lse = self.operands(call), call.return_lse
        if is_watched() or layouts_of(operands[:TENSORS]) is None:
            name, flattened, operators = self.kernels.name, operands.flattened(), torch.ops.attnlayers
            if call._stored is None:
                out, lse = operators._attention_v2.default(name, return_lse, *flattened)
            else:
                out, lse = operators._attention_stored.default(name, return_lse, *call._stored.extras(), *flattened)
            return out, lse if return_lse else None
        outputs = self.sized(operands, return_lse, call.requires_grad).run(operands[:TENSORS])
        return outputs if return_lse else (outputs, None)


class SizedPlan:
    """A plan at one set of layouts and scalars. It takes the operands' tensors, less any absent ones at the end."""

    def __init__(self, plan: KernelPlan, operands: Operands, return_lse: bool, saves: bool) -> None:
        self.plan, self.scalars, self.return_lse, self.saves = plan, operands[TENSORS:], return_lse, saves
        self.forward = plan.forward_pass(operands, return_lse, saves)

    def run(self, tensors: tuple[Any, ...]) -> Any:
        """The output, or with `return_lse` the output and the LSE."""
        if self.saves:
            return _apply(self, tensors, *tensors[:5], *tensors[TERM : TERM + 2])
        if is_profiling():  # it shows a range for autograd's functions, but would show none here
            with torch.profiler.record_function("attnlayers::attention"):
                results = self.forward(tensors)
        else:
            results = self.forward(tensors)
        return results[:2] if self.return_lse else results.out

    def backward(self, tensors: list[Any], results: Results, upstream: Upstream) -> InputGradients | None:
        """On the tensors that `forward` took and gave. None if one is now more than its memory."""
        given, kept = layouts_of(upstream[:2]), placements_of((*tensors, results.out))
        if given is None or kept is None:
            return None
        key = (self, given, kept, upstream[2:], torch.are_deterministic_algorithms_enabled())
        if (run := CACHE.get(key)) is None:
            run = keep(key, self.plan.backward_pass(Operands.of(tensors, self.scalars), results, upstream))
        return run(tensors, results, upstream)


def save_for_backward(ctx: Any, kernels: Kernels, tensors: Sequence[Any], results: Results) -> None:
    tensors = [t if t is None or not t.is_inference() else t.clone() for t in tensors]
    ctx.save_for_backward(*tensors, results.out if kernels.keeps_output else None, results.saved, results.seed)
    ctx.set_materialize_grads(False)


def restored(ctx: Any, wanted: Sequence[bool], grad_out: Any, grad_lse: Any) -> tuple[list[Any], Results, Upstream]:
    """The arguments of a backward pass. `wanted` says which of the `DIFFERENTIABLE` need a gradient."""
    *tensors, out, saved, seed = ctx.saved_tensors
    if grad_out is None:
        grad_out = tensors[0].new_zeros(*tensors[0].shape[:3], tensors[2].shape[3])
    return (
        tensors,
        Results(out, None, saved, seed),
        Upstream(grad_out, grad_lse, wanted[3], wanted[4], True in wanted[5:]),
    )


def gradients_by_operator(
    name: str, operands: Operands, results: Results, upstream: Upstream, wanted: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    """One for each of `wanted`."""
    out, _, saved, seed = results
    found = torch.ops.attnlayers._attention_backward_v2.default(
        name, out, saved, seed, *upstream, *operands.flattened()
    )
    return tuple(found[at] if is_wanted else None for at, is_wanted in enumerate(wanted))


class _Attention(torch.autograd.Function):
    """It takes the sized plan, all of the tensors, and again those that may have a gradient."""

    @staticmethod
    def forward(ctx: Any, sized: SizedPlan, tensors: tuple[Any, ...], *_: Any) -> Any:
        ctx.sized, results = sized, sized.forward(tensors)
        save_for_backward(ctx, sized.plan.kernels, tensors, results)
        return results[:2] if sized.return_lse else results.out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None = None) -> tuple[Tensor | None, ...]:
        sized, wanted = ctx.sized, ctx.needs_input_grad[2:]
        tensors, results, upstream = restored(ctx, wanted, grad_out, grad_lse)
        if not torch.is_grad_enabled() and not is_watched() and (found := sized.backward(tensors, results, upstream)):
            return None, None, *found
        operands = Operands.of(tensors, sized.scalars)
        return None, None, *gradients_by_operator(sized.plan.kernels.name, operands, results, upstream, wanted)


_apply = bare_apply(_Attention)

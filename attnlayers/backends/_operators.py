"""Our kernels as torch operators, which a compiler, a tracer or a torch mode must see.

Their bodies take the plan that an eager call takes, from the same cache.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels.operands import DIFFERENTIABLE, SCHEMA, STORED, TENSORS, Operands, Results, Upstream
from ._base import UnsupportedError
from ._kernels import BY_NAME, KernelPlan, gradients_by_operator, restored, save_for_backward
from ._plans import plan_of
from ._spec import Spec


def attend(name: str, return_lse: bool, *flattened: Any) -> tuple[Tensor, Tensor]:
    """The output, and the LSE or an empty tensor. An exported program keeps this choice for when it runs."""
    operands = Operands.unflattened(flattened)
    saves = torch.is_grad_enabled() and any(
        flattened[at] is not None and flattened[at].requires_grad for at in DIFFERENTIABLE
    )
    if not saves and operands.dropout_p == 0:
        return _inference_operator(name, return_lse, *flattened)  # a registered gradient would run Python in each call
    # The compiler merges two calls on the same tensors, whatever their tags, but never two results of `empty`.
    unique = torch.empty(0, device=operands.query.device) if operands.dropout_p > 0 else None
    return _training_operator(name, return_lse, unique, *flattened)[:2]


def _plan(name: str, operands: Operands) -> KernelPlan:
    query = operands.query
    plan = plan_of(BY_NAME[name], Spec(query.device, query.dtype, query.shape[3], operands.value.shape[3]))
    if not isinstance(plan, KernelPlan):
        raise UnsupportedError(f"this program holds attnlayers' {name} kernels, which cannot run it here: {plan}")
    return plan


def _filled(beside: Tensor, tensors: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    return tuple(beside.new_empty(0) if tensor is None else tensor for tensor in tensors)


def _define_forward(operator: str, saves: bool, *tags: torch.Tag, stored: Sequence[str] = ()) -> Any:
    def operands_of(others: Sequence[Any]) -> Operands:
        return Operands.unflattened(others[len(extras) :], others[: len(stored)])

    def real(name: str, return_lse: bool, *others: Any) -> tuple[Tensor, ...]:
        operands = operands_of(others)
        return _filled(
            operands.query, _plan(name, operands).sized(operands, return_lse, saves).forward(operands[:TENSORS])[:count]
        )

    def fake(name: str, return_lse: bool, *others: Any) -> tuple[Tensor, ...]:
        operands = operands_of(others)
        out, lse, saved, seed = BY_NAME[name].empty_results(operands)
        return _filled(out, (out, lse if return_lse else None, saved, seed if operands.dropout_p else None)[:count])

    count, extras = 4 if saves else 2, ["unique"] if saves else stored
    return _define(operator, ", Tensor? ".join(["bool return_lse", *extras]), count, real, fake, *tags)


def _real_backward(name: str, out: Tensor, saved: Tensor, seed: Tensor, *others: Any) -> tuple[Tensor, ...]:
    upstream, operands = Upstream._make(others[:5]), Operands.unflattened(others[5:])
    results = Results(out, None, saved, seed)
    backward = _plan(name, operands).sized_backward(operands, results, upstream)
    return _filled(saved, backward(operands[:TENSORS], results, upstream))


def _fake_backward(name: str, out: Tensor, saved: Tensor, seed: Tensor, *others: Any) -> tuple[Tensor, ...]:
    upstream, operands = Upstream._make(others[:5]), Operands.unflattened(others[5:])
    empty_gradient, rows = BY_NAME[name].empty_gradient, operands.table_query
    optional = zip((operands.bias, operands.sinks, operands.table), upstream[2:], strict=True)
    gradients: list[Any] = [empty_gradient(tensor) for tensor in (operands.query, operands.key, operands.value)]
    gradients += [
        tensor.new_empty(tensor.shape) if tensor is not None and wants else None for tensor, wants in optional
    ]
    return _filled(saved, [*gradients, empty_gradient(rows) if rows is not None and upstream.wants_term else None])


def _save_for_operator(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.kernels_name, ctx.return_lse, _, *flattened = inputs
    operands = Operands.unflattened(flattened)
    ctx.scalars = operands[TENSORS:]
    save_for_backward(ctx, BY_NAME[ctx.kernels_name], operands[:TENSORS], Results._make(output))
    ctx.mark_non_differentiable(*output[2:])


def _differentiate_operator(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, *_: None) -> tuple[Any, ...]:
    places = [3 + at for at in DIFFERENTIABLE]
    wanted = [ctx.needs_input_grad[at] for at in places]
    tensors, results, upstream = restored(ctx, wanted, grad_out, grad_lse if ctx.return_lse else None)
    operands = Operands.of(tensors, ctx.scalars)
    found = dict(zip(places, gradients_by_operator(ctx.kernels_name, operands, results, upstream, wanted), strict=True))
    return tuple(map(found.get, range(len(ctx.needs_input_grad))))


def _refuse_double_backward(ctx: Any, *gradients: Tensor) -> None:
    raise RuntimeError("these kernels have no double backward; for a second derivative use backend='naive'")


# Library.define costs a sixth of custom_op's host time per call.
_library = torch.library.Library("attnlayers", "FRAGMENT")


def _define(operator: str, extras: str, results: int, real: Any, fake: Any, *tags: torch.Tag) -> Any:
    schema = f"{operator}(str kernels, {extras}, {SCHEMA}) -> ({', '.join(['Tensor'] * results)})"
    _library.define(schema, tags=(torch.Tag.needs_exact_strides, *tags))
    _library.impl(operator, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"attnlayers::{operator}", fake, lib=_library)
    return getattr(torch.ops.attnlayers, operator).default


_inference_operator = _define_forward("_attention_infer_v2", False)
_define_forward("_attention_stored", False, stored=Operands._fields[STORED:TENSORS])
_training_operator = _define_forward("_attention_train_v2", True, torch.Tag.nondeterministic_seeded)
_backward_operator = _define(
    "_attention_backward_v2",
    "Tensor? out, Tensor saved, Tensor? seed, Tensor grad_out, Tensor? grad_lse, "
    "bool wants_bias, bool wants_sinks, bool wants_term",
    len(DIFFERENTIABLE),
    _real_backward,
    _fake_backward,
)
torch.library.register_autograd(
    _training_operator, _differentiate_operator, setup_context=_save_for_operator, lib=_library
)
torch.library.register_autograd(_backward_operator, _refuse_double_backward, lib=_library)
_library.define(f"_attention_v2(str kernels, bool return_lse, {SCHEMA}) -> (Tensor, Tensor)")
_library.impl("_attention_v2", attend, "CompositeImplicitAutograd")

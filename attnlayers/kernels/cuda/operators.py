"""The kernels as torch operators, so that autograd, torch.compile and torch.export can use them."""

import functools
import importlib
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..._torch_private import SCALARS, may_skip_dispatcher
from .arguments import Arguments
from .operands import empty_rows, new_saved

_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    float: "float",
    float | None: "float?",
    bool: "bool",
    int: "SymInt",
}
_ARGUMENTS = ", ".join(f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in Arguments.__annotations__.items())
_COUNT = len(Arguments._fields)

# Library.define costs a sixth of custom_op's host time per call.
_library = torch.library.Library("attnlayers", "FRAGMENT")


def _define(name: str, extras: str, results: int, real: Any, fake: Any, *tags: torch.Tag) -> Any:
    def unpacking(function: Any) -> Any:
        return lambda *values: function(Arguments(*values[:_COUNT]), *values[_COUNT:])

    _library.define(
        f"{name}({_ARGUMENTS}{extras}) -> ({', '.join(['Tensor'] * results)})",
        tags=(torch.Tag.needs_exact_strides, *tags),
    )
    _library.impl(name, unpacking(real), "CUDA")
    torch.library.register_fake(f"attnlayers::{name}", unpacking(fake), lib=_library)
    return getattr(torch.ops.attnlayers, name).default


@functools.cache
def _launcher(name: str) -> ModuleType:
    """Imported late, because it needs the `cuda` extra, and once, because an `import` statement costs host time."""
    return importlib.import_module(f".{name}", __package__)


def _per_row(query: Tensor, *trailing: int) -> Tensor:
    return query.new_empty((*query.shape[:3], *trailing), dtype=torch.float32)


def _infer(call: Arguments, return_lse: bool) -> tuple[Tensor, Tensor]:
    lse = _per_row(call.query) if return_lse else call.query.new_empty(0)
    return _launcher("forward").run_forward(call, lse if return_lse else None, None, None), lse


def _fake_infer(call: Arguments, return_lse: bool) -> tuple[Tensor, Tensor]:
    return empty_rows(call.query, call.value.shape[3]), _per_row(call.query) if return_lse else call.query.new_empty(0)


def _new_seed(call: Arguments) -> Tensor:
    return call.query.new_empty(1 if call.dropout_p else 0, dtype=torch.int64)


def _train(call: Arguments) -> tuple[Tensor, ...]:
    lse, normalisers, seed = _per_row(call.query), new_saved(call.query, call.value.shape[3]), _new_seed(call)
    if call.dropout_p:  # drawn on the device by torch's generator, so that checkpoints repeat it and graphs renew it
        seed.random_()
    return _launcher("forward").run_forward(call, lse, normalisers, seed), lse, normalisers, seed


def _fake_train(call: Arguments) -> tuple[Tensor, ...]:
    return *_fake_infer(call, True), new_saved(call.query, call.value.shape[3]), _new_seed(call)


def _gradients(call: Arguments, *values: Any) -> tuple[Tensor | None, ...]:
    return _launcher("backward").run_backward(call, values[:-2], *values[-2:])


def _differentiate(call: Arguments, *values: Any) -> tuple[Tensor, ...]:
    return tuple(call.query.new_empty(0) if gradient is None else gradient for gradient in _gradients(call, *values))


def _fake_differentiate(call: Arguments, *values: Any) -> tuple[Tensor, ...]:
    optional = zip((call.bias, call.sinks), values[-2:], strict=True)
    return (
        *(empty_rows(tensor, tensor.shape[3]) for tensor in call[:3]),
        *(t.new_empty(t.shape) if wanted and t is not None else call.query.new_empty(0) for t, wanted in optional),
    )


infer = _define("_cuda_infer", ", bool return_lse", 2, _infer, _fake_infer)
train = _define("_cuda_train", "", 4, _train, _fake_train, torch.Tag.nondeterministic_seeded)
differentiate = _define(
    "_cuda_differentiate",
    ", Tensor out, Tensor lse, Tensor normalisers, Tensor seed, Tensor grad_out, Tensor? grad_lse, "
    "bool wants_bias, bool wants_sinks",
    5,
    _differentiate,
    _fake_differentiate,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.scalars = values = [*inputs, *output]
    ctx.places = [at for at, value in enumerate(values) if type(value) not in SCALARS and isinstance(value, Tensor)]
    ctx.save_for_backward(*[values[at].clone() if values[at].is_inference() else values[at] for at in ctx.places])
    for at in ctx.places:
        values[at] = None
    ctx.set_materialize_grads(False)


def _save_for_operator(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _save(ctx, inputs, output)
    ctx.mark_non_differentiable(*output[2:])


def _backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None = None, *_: None) -> tuple[Tensor | None, ...]:
    values, wanted = ctx.scalars.copy(), ctx.needs_input_grad
    for at, tensor in zip(ctx.places, ctx.saved_tensors, strict=True):
        values[at] = tensor
    values += torch.zeros_like(values[_COUNT]) if grad_out is None else grad_out, grad_lse, *wanted[3:5]
    if not torch.is_grad_enabled() and may_skip_dispatcher(values):
        gradients = _gradients(Arguments._make(values[:_COUNT]), *values[_COUNT:])
    else:
        gradients = differentiate(*values)
    return tuple([gradients[at] if is_wanted else None for at, is_wanted in enumerate(wanted)])


def _refuse_double_backward(ctx: Any, *gradients: Tensor) -> None:
    raise RuntimeError(
        "the fused attention kernels have no double backward; for second derivatives use backend='naive'"
    )


torch.library.register_autograd("attnlayers::_cuda_train", _backward, setup_context=_save_for_operator, lib=_library)
torch.library.register_autograd("attnlayers::_cuda_differentiate", _refuse_double_backward, lib=_library)


class _Train(torch.autograd.Function):
    """`train` without the dispatcher. It takes the call's five differentiable tensors, the call and `return_lse`."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        _save(ctx, inputs[5], output := _train(inputs[5]))
        return output[: 1 + inputs[6]]  # autograd spends host time on each result

    backward = staticmethod(_backward)  # type: ignore[assignment]


def attend(call: Arguments, *, trains: bool, return_lse: bool) -> tuple[Tensor, Tensor | None]:
    """The output and the LSE. `trains` says that there is dropout, or that a backward pass may follow."""
    if not may_skip_dispatcher(call):
        results = train(*call) if trains else infer(*call, return_lse)
    elif trains:
        results = _Train.apply(*call[:5], call, return_lse) if torch.is_grad_enabled() else _train(call)
    else:
        results = _infer(call, return_lse)
    return results[0], results[1] if return_lse else None

"""Every private torch name that the package uses, each with the reason why no public one serves."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., Any])

SCALARS = {type(None), bool, int, float}  # looking a type up here is much faster than `isinstance(value, Tensor)`
_PLAIN_TENSORS = {Tensor, nn.Parameter}


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, which would import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_when_compiled
def is_exporting() -> bool:
    """Traced instead of run, the `is_exporting` of older versions also says True under torch.compile."""
    return torch.compiler.is_exporting()


def trace_and_operator(cls: type) -> None:
    """Lets the compiler of torch 2.8 trace `&` on instances of `cls`. It has no way to register an operator."""
    if torch.__version__ < "2.9":
        watcher = _AndOperator(cls)
        watcher.find_spec()
        sys.meta_path.insert(0, watcher)


class _AndOperator:
    """A finder that finds nothing. It waits for the compiler to be imported, which takes too long to do here."""

    def __init__(self, cls: type) -> None:
        self.cls, self.is_done = cls, False

    def find_spec(self, *_: Any) -> None:
        builtin: Any = getattr(sys.modules.get("torch._dynamo.variables.builtin"), "BuiltinVariable", None)
        if self.is_done or builtin is None:
            return
        original, self.is_done = builtin.call_and_, True

        def call_and(variable: Any, tracer: Any, left: Any, right: Any) -> Any:
            if issubclass(getattr(left, "value_type", object), self.cls):
                return left.call_method(tracer, "__and__", [right], {})
            return original(variable, tracer, left, right)

        builtin.call_and_ = builtin.call_iand = call_and


def activation_memory_budget() -> float:
    """The setting has no public name."""
    return torch._functorch.config.activation_memory_budget


def are_transforms_active() -> bool:
    """torch.func has no public way to tell that one of its transforms is running."""
    return torch._C._are_functorch_transforms_active()


def is_in_dual_level() -> bool:
    """Whether a tensor may have a tangent. The public `unpack_dual` asks one tensor at a time, and is slower."""
    return forward_ad._current_level >= 0


def is_in_backward() -> bool:
    """The public `ModuleTracker.is_bw` is this, in a module that is slow to import."""
    return torch._C._current_graph_task_id() != -1


def is_profiling() -> bool:
    """A second profiler would end the first, and nothing public says whether there is one."""
    return torch.autograd._profiler_enabled()


def may_skip_dispatcher(values: Iterable[Any]) -> bool:
    """Whether nothing expects to see our operator, and each tensor is just what lies in its memory.

    Only the dispatcher is meant to ask, so torch has no public tests for its modes and wrappers.
    """
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch._C._autograd._profiler_enabled()
        or forward_ad._current_level >= 0
    ):
        return False
    for value in values:
        kind = type(value)
        if kind not in SCALARS and (
            kind not in _PLAIN_TENSORS or value.is_neg() or value._is_zerotensor() or not torch._C._has_storage(value)
        ):
            return False
    return True


def current_raw_stream(device: int) -> int:
    """`torch.cuda.current_stream` makes an object, which takes as long as a launch."""
    return torch._C._cuda_getCurrentRawStream(device)


def without_function_modes() -> contextlib.AbstractContextManager:
    """Nothing public leaves the caller's modes, such as a default device."""
    return torch._C.DisableTorchFunction()


@contextlib.contextmanager
def autograd_inside_operator() -> Iterator[None]:
    """An operator's body runs below autograd, and `enable_grad` alone does not lead back."""
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False), torch.enable_grad():
        yield


def write_count(tensor: Tensor) -> int:
    """How often the tensor was written to in place; torch can raise this count in public, but not read it."""
    return 0 if tensor.is_inference() else tensor._version


def assert_on_device(condition: Tensor, message: str) -> None:
    """A public assertion would wait for the device."""
    torch._assert_async(condition, message)


def int8_product(left: Tensor, right: Tensor) -> Tensor:
    """In int32. The public `matmul` sums int8 in int8."""
    return torch._int_mm(left, right)


def has_vnni() -> bool:
    """torch 2.8 has no `torch.cpu.get_capabilities`."""
    return torch.cpu._is_vnni_supported()


def has_call_hooks(module: nn.Module) -> bool:
    """Hooks can be added and removed in public, but not listed."""
    hooks = module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    return bool(hooks)

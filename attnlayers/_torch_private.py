"""Every private torch name that the package uses, each with the reason why no public one serves."""

import contextlib
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., Any])

_ASSIGN = "assign_to_params_buffers"


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, which would import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_compiled_alone(function: Function) -> Function:
    """The compiler traces it only as part of a caller. `torch.compiler.disable` would break that caller's graph."""
    frames: Any = torch._C._dynamo.eval_frame  # type: ignore[attr-defined]
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


@constant_when_compiled
def is_exporting() -> bool:
    """Traced instead of run, the `is_exporting` of older versions also says True under torch.compile."""
    return torch.compiler.is_exporting()


def trace_set_operators(cls: type) -> None:
    """Lets the compiler of torch 2.8 trace `&` and `|` on instances of `cls`. It has no way to register an operator."""
    if torch.__version__ < "2.9":
        watcher = _SetOperators(cls)
        watcher.find_spec()
        sys.meta_path.insert(0, watcher)


class _SetOperators:
    """A finder that finds nothing. It waits for the compiler to be imported, which takes too long to do here."""

    def __init__(self, cls: type) -> None:
        self.cls, self.is_done = cls, False

    def find_spec(self, *_: Any) -> None:
        builtin: Any = getattr(sys.modules.get("torch._dynamo.variables.builtin"), "BuiltinVariable", None)
        if self.is_done or builtin is None:
            return
        self.is_done = True
        builtin.call_and_ = builtin.call_iand = self._handler("__and__", builtin.call_and_)
        builtin.call_or_ = builtin.call_ior = self._handler("__or__", builtin.call_or_)

    def _handler(self, method: str, original: Any) -> Any:
        def call(variable: Any, tracer: Any, left: Any, right: Any) -> Any:
            if issubclass(getattr(left, "value_type", object), self.cls):
                return left.call_method(tracer, method, [right], {})
            return original(variable, tracer, left, right)

        return call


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
    """Nothing public says whether a profiler is running."""
    return torch.autograd._profiler_enabled()


def is_watched() -> bool:
    """Whether a compiler, a tracer, a transform or a mode expects to see our operators.

    Only the dispatcher is meant to ask, so torch has no public test for most of them.
    """
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    )


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Its `apply`, less the Python in front that serves only torch.func and takes as long as a launch."""
    return vars(torch._C._FunctionBase)["apply"].__get__(None, function)


def current_raw_stream(device: int) -> int:
    """`torch.cuda.current_stream` makes an object, which takes as long as a launch."""
    return torch._C._cuda_getCurrentRawStream(device)


def current_gpu() -> int:
    """`torch.cuda.current_device`, which first checks in Python that CUDA has started."""
    return torch._C._cuda_getDevice()


# (shape, strides, dtype) to a new tensor on the current GPU, as inductor's code makes one. The public factories parse
# their arguments and go through the dispatcher, which for a training call's six tensors takes as long as its launches.
empty_on_current_gpu: Callable[..., Tensor] = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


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


def int8_product(left: Tensor, right: Tensor, out: Tensor) -> Tensor:
    """In int32. The public `matmul` sums int8 in int8."""
    return torch._int_mm(left, right, out=out)


def relu_of_product(bias: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """relu(bias + left @ right) in the product's own launch, which no public function asks cuBLAS for."""
    return torch._addmm_activation(bias, left, right)


def has_vnni() -> bool:
    """torch 2.8 has no `torch.cpu.get_capabilities`."""
    return torch.cpu._is_vnni_supported()


def has_call_hooks(module: nn.Module) -> bool:
    """Hooks can be added and removed in public, but not listed."""
    hooks = module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    return bool(hooks)


def checkpoint_metadata(state: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Each module's version and the like, by its path. A `state_dict` has no public accessor for them."""
    metadata = getattr(state, "_metadata", None) or {}
    # A load with assign=True leaves its flag in the checkpoint, and the next load would obey it.
    return {path: {name: entry[name] for name in entry if name != _ASSIGN} for path, entry in metadata.items()}


def with_metadata(state: Mapping[str, Any], metadata: Mapping[str, Any]) -> Mapping[str, Any]:
    """`load_state_dict` takes the versions from this attribute alone."""
    carrier: Any = OrderedDict(state)
    carrier._metadata = metadata
    return carrier


def is_assigning(local_metadata: Mapping[str, Any]) -> bool:
    """Whether the load has `assign=True`. A hook is told in no other way."""
    return bool(local_metadata.get(_ASSIGN))


def is_extra_state(key: str) -> bool:
    """Whether the entry came from `get_extra_state`. Only its key shows that."""
    return key.rpartition(".")[2] == "_extra_state"


def load_pre_hooks(module: nn.Module) -> list[Any]:
    """Hooks can be registered in public, but not listed."""
    return [getattr(hook, "hook", hook) for hook in module._load_state_dict_pre_hooks.values()]


def has_checkpoint_hooks(module: nn.Module) -> bool:
    """Hooks can be registered in public, but not listed."""
    return bool(module._state_dict_hooks or module._state_dict_pre_hooks or module._load_state_dict_pre_hooks)


def loads_like(module: nn.Module, cls: type[nn.Module]) -> bool:
    """Whether it takes its entries as `cls` does. The method that torch has subclasses override for that is private."""
    return type(module)._load_from_state_dict is cls._load_from_state_dict


def share_call_hooks(source: nn.Module, target: nn.Module) -> None:
    """Forward and backward hooks cannot be listed in public. In the same dicts, their handles still remove them."""
    for name, value in vars(source).items():
        if name.startswith(("_forward_", "_backward_")) or name == "_is_full_backward_hook":
            vars(target)[name] = value


def weight_scale_and_bias(layer: Any) -> tuple[Any, Any, Any]:
    """An `Int8Linear`'s tensors. The public way, `Module.__getattr__`, would be a sixth of a call's host time."""
    try:
        return layer._parameters["weight"], layer._buffers["weight_scale"], layer._parameters["bias"]
    except KeyError:  # DataParallel's replicas and parametrisations keep them elsewhere
        return layer.weight, layer.weight_scale, layer.bias


def call_hooks(module: nn.Module) -> list[dict[int, Any]]:
    """The tables of its forward and backward hooks, which can be listed in no public way."""
    return [module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks]


def remove_call_hooks(module: nn.Module, is_unwanted: Callable[[Any], bool]) -> None:
    """The public way needs a handle, which a copy or a pickle of the module lacks."""
    unwanted = [key for table in call_hooks(module) for key, hook in table.items() if is_unwanted(hook)]
    for name, table in vars(module).items():
        if name.startswith(("_forward_", "_backward_")) and isinstance(table, dict):
            for key in unwanted:
                table.pop(key, None)


def has_global_hooks() -> bool:
    """Those that every module's call runs. They too can be added in public, but not listed."""
    return bool(torch.nn.modules.module._has_any_global_hook())


def has_saved_tensor_hooks() -> bool:
    """Nothing public tells that a checkpoint, or an offload, is collecting the tensors that backward needs."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def tensor_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its own parameters and buffers. Every call reads them, so it spares the public generators."""
    return module._parameters, module._buffers


def containers_of(module: nn.Module) -> list[Any]:
    """The lists and dicts that its call may read, torch's own among them."""
    others = (value for name, value in vars(module).items() if isinstance(value, (list, dict)) and "hook" not in name)
    return [*others, *call_hooks(module)]


def global_modes() -> Any:
    """Its `check()` says whether grad mode, autocast, determinism and matmul precision are still the same.

    The public getters of the last raise if a program has mixed their old and new setters.
    """
    return torch._C._dynamo.guards.GlobalStateGuard()  # type: ignore[attr-defined]


def is_replica(module: nn.Module) -> bool:
    """Whether DataParallel made it for one call. Nothing public shows that."""
    return "_is_replica" in vars(module)


def is_managed_by_fsdp(module: nn.Module) -> bool:
    """The public class marks only the module that was given to FSDP, and not those inside it."""
    return "_is_fsdp_managed_module" in vars(module)


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """In one call and few launches. A public loop would take longer than the replay that it serves."""
    if len(targets) > 1:
        torch._foreach_copy_(list(targets), list(sources))
    elif targets:
        targets[0].copy_(sources[0])


def copies_of(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Likewise. An integer factor leaves every value and dtype as it is."""
    return torch._foreach_mul(list(tensors), 1) if len(tensors) > 1 else [tensor.clone() for tensor in tensors]


def stop_allocating_to_pool(device: int, pool: Any) -> None:
    """A capture that the driver has ended leaves the allocator waiting for it, and nothing public tells it."""
    with contextlib.suppress(RuntimeError):  # it was not waiting
        torch._C._cuda_endAllocateToPool(device, pool)
        torch._C._cuda_releasePool(device, pool)

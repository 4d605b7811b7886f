"""What the adapters share: the mixin of an optimised stack, and which modules treat each token by itself."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ..._torch_private import call_hooks
from ...execution._adapter import Adapter, Call
from ...execution._runner import Runner
from .._family import Converted, original_class

_TOKENWISE = re.compile(
    r"torch\.nn\.modules\.\w+\.(Linear|Identity|LayerNorm|RMSNorm|Dropout|Sequential|Module(List|Dict)|ParameterDict"
    r"|ReLU|LeakyReLU|GELU|SiLU|Mish|ELU|SELU|CELU|Tanh|Sigmoid|Softplus|Hardswish|Hardtanh)"
    r"|attnlayers\.Int8Linear|peft\.tuners\.lora\.layer\.Linear"
    r"|torch\..*\.(OptimizedModule|CheckpointWrapper)"  # which only pass a call on
)
_ACTIVATIONS = (F.relu, F.gelu, F.silu, F.mish, F.elu, F.leaky_relu, F.softplus, torch.relu, torch.tanh, torch.sigmoid)
# Hooks that do nothing in a call that may be packed.
_IDLE_HOOKS = ("keep_off_fast_path", "output_capturing_hook")
_NO_BEHAVIOUR = {"__init__", "__annotate__", "__annotate_func__", "extra_repr", "reset_parameters"}


class Optimized(Converted):
    """A stack whose `_ENTRY` method goes through its runner."""

    _ENTRY = "forward"
    _attnlayers_runner: Runner | None = None  # the class may outlast it, as under FSDP's after `restore`

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "_made_from" in vars(cls):
            setattr(cls, cls._ENTRY, _through_runner(getattr(cls._made_from[1], cls._ENTRY)))

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        result = super()._apply(*args, **kwargs)
        if self._attnlayers_runner is not None:
            self._attnlayers_runner.forget_what_moved()
        return result


def _through_runner(method: Callable[..., Any]) -> Callable[..., Any]:
    names = inspect.getfullargspec(inspect.unwrap(method)).args[1:]

    def stock(stack: nn.Module, call: Call) -> Any:
        return method(stack, **call)

    @functools.wraps(method)
    def entry(self: Optimized, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self._attnlayers_runner is None:
            return method(self, *args, **kwargs)
        if len(args) > len(names) or kwargs.keys() & names[: len(args)]:
            return method(self, *args, **kwargs)  # which says what is wrong with them
        return self._attnlayers_runner.run(self, stock, dict(zip(names, args, strict=False), **kwargs))

    return entry


@functools.cache
def behaviour(cls: type) -> str:
    """The full name of the nearest class that says what such a module does."""
    for base in cls.__mro__:
        if original_class(base) is not base:
            return behaviour(original_class(base))
        methods = (name for name, member in vars(base).items() if inspect.isroutine(member) or type(member) is property)
        if not _NO_BEHAVIOUR.issuperset(methods) and not _is_fsdps(base):
            break
    return f"{base.__module__}.{base.__name__}"


class Stack(Adapter):
    """Packing is faithful only for modules that we know, so any other one keeps its stack as it was."""

    mixin: type[Optimized] = Optimized
    stacks: str  # a pattern for the full names of its stacks' classes
    parts: str  # and for the modules in them, besides torch's simple ones
    changed = r"(?!)"  # those parts that need a mixin of ours

    def recognises(self, module: nn.Module) -> bool:
        return any(re.fullmatch(self.stacks, f"{cls.__module__}.{cls.__name__}") for cls in type(module).__mro__)

    def refusal(self, stack: nn.Module) -> str | None:
        """Why the stack could never be optimised as it is built."""
        names = [
            name for name in (self.mixin._ENTRY, *self.replaced(stack)) if _is_overridden(stack, name, self.stacks)
        ]
        if names:
            return f"its {names[0]} is not its library's own"
        blocks = getattr(stack, self.blocks)
        return next(filter(None, map(self.unknown, blocks.modules())), None) if len(blocks) else "it has no blocks"

    def replaced(self, stack: nn.Module) -> tuple[str, ...]:
        """Other methods of the stack that we rely on."""
        return ()

    def prepare(self, stack: nn.Module) -> None:
        """Gives the parts the mixins that `convert` does not."""

    def setting_refusal(self, module: Any) -> str | None:
        """For a module that we know."""
        return None

    def unknown(self, module: nn.Module) -> str | None:
        cls: type = type(module)
        name = behaviour(cls)
        if not _TOKENWISE.fullmatch(name) and not re.fullmatch(self.parts, name):
            return f"it holds a {cls.__name__}, which may mix tokens or keep a state"
        for attribute, value in vars(module).items():
            if (
                attribute == "activation"
                and (value.func if type(value) is functools.partial else value) not in _ACTIVATIONS
            ):
                return "its activation is not one of torch's elementwise functions"
            if inspect.isroutine(getattr(cls, attribute, None)) and not name.endswith("OptimizedModule"):
                return f"the {attribute} of a {cls.__name__} in it was replaced"
        return None

    def part_refusal(self, module: nn.Module) -> str | None:
        cls: type = type(module)
        name = cls.__name__
        if reason := self.unknown(module):
            return reason
        if re.fullmatch(self.changed, behaviour(cls)) and not isinstance(module, Converted):
            return f"a {name} in it is newer than the last optimize(model)"
        hooks = [hook for table in call_hooks(module) for hook in table.values()]
        if behaviour(cls).endswith(("Layer", "Block")):  # which is always called, whatever the shape
            hooks = [hook for hook in hooks if not _is_fsdps(type(getattr(hook, "__self__", None)))]
        if any(getattr(hook, "__name__", None) not in _IDLE_HOOKS for hook in hooks):
            return f"a {name} in it has a hook, which must see the padded batch"
        if isinstance(module, nn.SyncBatchNorm) and module.training:
            return "a SyncBatchNorm in it is training"
        return self.setting_refusal(module)


def _is_fsdps(cls: type) -> bool:
    """FSDP2's state, and the classes that it puts in front of a module's own."""
    return cls.__module__.startswith("torch.distributed.fsdp") and cls.__name__.startswith("FSDP")


def _is_overridden(stack: nn.Module, method: str, library: str) -> bool:
    owner = next(cls for cls in type(stack).__mro__ if method in vars(cls) and not issubclass(cls, Converted))
    return method in vars(stack) or not re.fullmatch(library, f"{owner.__module__}.{owner.__name__}")

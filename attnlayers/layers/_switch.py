"""One backend for all the attention layers inside a module."""

from typing import NoReturn

from torch import nn

from .._checks import describe
from ..backends import UnsupportedError
from ..backends._registry import check_backend_name
from ..functional import attention


class Switchable(nn.Module):
    """Base of every attention layer. It needs no `__init__`, since that of a converted module never runs again."""

    _backend = "auto"
    # `compare_backends` replaces this on its float64 copy, to bound the reference's memory.
    _attention = staticmethod(attention)

    @property
    def backend(self) -> str:
        """The backend's name. Assign to it to switch."""
        return self._backend

    @backend.setter
    def backend(self, name: str) -> None:
        self._backend = check_backend_name(name)

    def __prepare_scriptable__(self) -> NoReturn:
        raise UnsupportedError(
            f"torch.jit.script cannot compile this {type(self).__name__}, which runs on attnlayers. Use "
            "torch.jit.trace, torch.export or torch.onnx.export; or, for a converted model, call restore(model) first"
        )

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [super().extra_repr(), f"backend={self.backend!r}"]))


def attention_layers(model: nn.Module) -> list[Switchable]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {describe(model)}")
    layers = [module for module in model.modules() if isinstance(module, Switchable)]
    if not layers:
        raise ValueError(
            f"this {type(model).__name__} holds no attnlayers layer, so it has no backend to switch; "
            "another library's model needs convert(model) first"
        )
    return layers


def set_backend(model: nn.Module, name: str) -> None:
    """Switches every attnlayers layer inside `model`, or raises and switches none."""
    layers = attention_layers(model)
    check_backend_name(name)
    before = [layer.backend for layer in layers]
    try:
        for layer in layers:
            layer.backend = name
    except BaseException:  # a subclass may refuse a backend
        for layer, previous in zip(layers, before, strict=True):
            layer.backend = previous
        raise


class HoldsAttention(nn.Module):
    """Base of blocks and stacks, which keep no backend of their own that could go stale."""

    @property
    def backend(self) -> str | None:
        """The backend of the attention layers inside; None if they differ. Assign to it to switch them all."""
        names = {layer.backend for layer in attention_layers(self)}
        return names.pop() if len(names) == 1 else None

    @backend.setter
    def backend(self, name: str) -> None:
        set_backend(self, name)

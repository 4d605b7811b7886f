"""peft's adapter layers, which treat the weight of the layer that they wrap as float. Found without importing peft."""

import functools
from typing import Any, NoReturn

from torch import nn

from ._weights import is_int8


def is_adapter(module: nn.Module) -> bool:
    return hasattr(type(module), "adapter_layer_names")


def only_calls_its_base(adapter: Any) -> bool:
    """True for plain LoRA. DoRA and other methods compute with the base layer's weight."""
    return type(adapter).__name__ == "Linear" and hasattr(adapter, "lora_A") and not adapter.lora_variant


def trained_modules(adapter: Any) -> list[nn.Module]:
    return [inner for name, child in adapter.named_children() if name != "base_layer" for inner in child.modules()]


@functools.cache
def watch_for_adapters() -> None:
    """peft may wrap an int8 layer at any time, and tells it nothing."""
    nn.modules.module.register_module_module_registration_hook(_guard_adapter)


def _guard_adapter(parent: Any, name: str, child: Any) -> None:
    """A merge would round the update to whole int8 levels, and DoRA would take those for the weight."""
    if name == "base_layer" and is_adapter(parent) and is_int8(child):
        if not isinstance(child, nn.Linear):
            raise RuntimeError(
                "an adapter on experts computes with their weights, so it cannot train over int8 ones; "
                "add the adapter first, or name the experts in skip"
            )
        parent.merge = parent.unmerge = _refuse_merge
        parent.register_forward_pre_hook(_refuse_other_methods)  # peft has not told it its method yet


def _refuse_other_methods(adapter: Any, args: Any) -> None:
    if not only_calls_its_base(adapter) and is_int8(adapter.base_layer):
        raise RuntimeError(
            "only plain LoRA trains over an Int8Linear, since DoRA and other methods compute with the weight; "
            "add the adapter first, and quantize_int8 leaves its layers in float"
        )


def _refuse_merge(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError("an adapter cannot be merged into int8 weights; merge it into the float model, then quantise")

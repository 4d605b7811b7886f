"""peft's adapter layers, which treat the weight of the layer that they wrap as float. Found without importing peft."""

from typing import Any, NoReturn

from torch import nn


def is_adapter(module: nn.Module) -> bool:
    return hasattr(type(module), "adapter_layer_names")


def only_calls_its_base(adapter: Any) -> bool:
    """True for plain LoRA. DoRA and other methods compute with the base layer's weight."""
    return type(adapter).__name__ == "Linear" and hasattr(adapter, "lora_A") and not adapter.lora_variant


def trained_modules(adapter: Any) -> list[nn.Module]:
    return [inner for name, child in adapter.named_children() if name != "base_layer" for inner in child.modules()]


def forbid_merging(adapter: Any) -> None:
    """A merge would round the update to whole int8 levels, without a word."""
    adapter.merge = adapter.unmerge = _refuse_merge


def _refuse_merge(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError("an adapter cannot be merged into int8 weights; merge it into the float model, then quantise")

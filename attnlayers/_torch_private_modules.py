"""The private parts of `nn.Module` that we use, each with the reason why no public one serves."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import nn

_ASSIGN = "assign_to_params_buffers"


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

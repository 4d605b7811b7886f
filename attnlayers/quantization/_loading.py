"""`load_state_dict` into int8 layers: each layer's step, and the check of a whole model that comes before it."""

import threading
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

from torch import Tensor, nn

from .._lossless import overflow, place, same_values, tie_conflicts
from .._torch_private import is_assigning
from ._weights import checked_entries, own_format


class _Load(threading.local):
    """The load that this thread is in. Each load hands all its layers one list for errors, which tells it apart."""

    errors: list[str] | None = None
    written: dict[Hashable, str]


_load = _Load()


def translate_checkpoint(layer: Any, state: dict[str, Any], prefix: str, metadata: Any, *lists: Any) -> None:
    """Rewrites a layer's entries in its own format, or raises ValueError if any of them could not be loaded."""
    assigns = is_assigning(metadata)
    entries = own_format(checked_entries(layer, state, prefix, assigns))
    if _load.errors is not lists[-1]:
        _load.errors, _load.written = lists[-1], {}
    # The last line of defence for ties: hooks hide entries from `check_state`, and not every model has that check.
    for name, value in entries.items():
        target = getattr(layer, name)
        first = _load.written.setdefault((id(layer), name) if assigns else place(target), prefix + name)
        if first != prefix + name and not same_values(target, value.to(target.dtype)):
            raise ValueError(f"{name} is tied to {first}, which got different values")
    if "weight" in entries:
        state.pop(prefix + "SCB", None)
        state.pop(prefix + "weight_format", None)
    state.update({prefix + name: value for name, value in entries.items()})


def check_state(
    int8_layers: dict[str, Any],
    experts: dict[str, Any],
    others: dict[str, nn.Module],
    state: dict[str, Any],
    assigns: bool,
) -> None:
    """Raises ValueError if `state` would not arrive whole in these modules, which are given by their keys' prefix."""
    found: dict[str, dict[str, Tensor]] = {}
    for prefix, layer in (int8_layers | experts).items():
        try:
            if prefix in experts:
                layer.checked_entries(state, prefix)
            else:
                found[prefix] = checked_entries(layer, state, prefix, assigns)
        except ValueError as error:
            raise ValueError(f"{prefix[:-1]} cannot load: {error}") from None

    targets, owners = {}, {}
    for prefix, module in (int8_layers | others).items():
        for name, target in _tensors(module):
            key, value = prefix + name, state.get(prefix + name)
            if prefix in found:
                is_loaded = ("bias" if name == "bias" else "weight") in found[prefix]
            else:  # torch reports what has no place or a wrong shape
                is_loaded = isinstance(value, Tensor) and value.shape == target.shape
                if is_loaded and not assigns and (reason := overflow(state[key], target.dtype)):
                    raise ValueError(f"{key} cannot load: {reason}")
            if is_loaded:
                targets[key], owners[key] = target, (prefix, name, module)

    def value_of(key: str) -> Tensor:
        prefix, name, _ = owners[key]
        return own_format(found[prefix])[name] if prefix in found else state[key]

    if assigns:  # which parts tied tensors, but not a module from itself
        slots = defaultdict(list)
        for key, (_, name, module) in owners.items():
            slots[id(module), name].append(key)
        pairs = [(keys[0], key) for keys in slots.values() for key in keys[1:]]
        conflicts = [" and ".join(pair) for pair in pairs if not same_values(*map(value_of, pair))]
    else:
        conflicts = tie_conflicts(targets, value_of)
        _check_scales_follow(int8_layers, found)
    if conflicts:
        raise ValueError(f"{conflicts[0]} are tied, and the checkpoint has different values for them")


def _tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for named in (module.named_parameters, module.named_buffers):
        for name, tensor in named(recurse=False, remove_duplicate=False):
            if not nn.parameter.is_lazy(tensor):
                yield name, tensor


def _check_scales_follow(layers: dict[str, Any], found: dict[str, dict[str, Tensor]]) -> None:
    """A move to another device keeps weights tied, but gives each layer its own scales."""
    loaded = {prefix: layer for prefix, layer in layers.items() if "weight" in found[prefix]}
    weights = {place(layer.weight): prefix for prefix, layer in loaded.items()}
    scales = {place(layer.weight_scale) for layer in loaded.values()}
    for prefix, layer in layers.items():
        if (twin := weights.get(place(layer.weight))) is not None and place(layer.weight_scale) not in scales:
            raise ValueError(f"{prefix}weight is tied to {twin}weight, and would keep its old scales; give both")

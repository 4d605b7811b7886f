"""Which linear layers of a model can be quantised, and putting int8 layers in their place."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .._checks import is_named_by
from .._lossless import place, unaliased
from .._torch_private import is_assigning, load_pre_hooks, loads_like, share_call_hooks
from ._experts import SCALES, Int8Experts, is_experts, projections, why_not_plain_experts
from ._linear import Int8Linear
from ._loading import check_state
from ._module import Int8Module
from ._peft import is_adapter, trained_modules
from ._readers import weight_readers
from ._weights import float_weight, is_conv1d, is_linear, why_not_plain

_Names = list[str]  # of one layer, which may sit in several places


def replace(model: nn.Module, chosen: list[_Names], options: dict[str, Any]) -> None:
    for names, layer, device in _staged(model, chosen, options):
        for name in names:
            parent, _, child = name.rpartition(".")
            model.get_submodule(parent).register_module(child, layer)
        layer.to(device)
    _close_float_paths(model)
    if _check_before_loading not in load_pre_hooks(model):
        model.register_load_state_dict_pre_hook(_check_before_loading)


def warn_of_float_weights(model: nn.Module, skip: list[str], chosen: Iterable[_Names] = ()) -> None:
    """If most of the weights that the caller may expect in int8 are in modules of other kinds, such as convolutions."""
    sizes: Counter[str] = Counter()
    int8 = sum(each.numel() for names in chosen for each in _weights(model.get_submodule(names[0])))
    for name, module in model.named_modules():
        if isinstance(module, Int8Module):
            int8 += sum(each.numel() for each in _weights(module))
        elif not (_is_candidate(module) or isinstance(module, nn.Embedding) or any(is_named_by(p, name) for p in skip)):
            own = (each for each in module.parameters(recurse=False) if not nn.parameter.is_lazy(each))
            sizes[type(module).__name__] += sum(each.numel() for each in own if each.dim() > 1)
    if sizes.total() > int8:
        warnings.warn(
            f"Most weights stay in float, since they are in no linear layer: {sizes.total():,} beside {int8:,} in "
            f"int8, above all in {sizes.most_common(1)[0][0]}. Name those modules in skip to silence this.",
            stacklevel=3,
        )


def _is_candidate(module: nn.Module) -> bool:
    return is_linear(module) or is_experts(module)


def weight_names(module: nn.Module) -> tuple[str, ...]:
    """Of a linear layer or of experts, in float or in int8."""
    return projections(module) if isinstance(module, Int8Experts) or is_experts(module) else ("weight",)


def scale_name(weight_name: str) -> str:
    return SCALES.get(weight_name, "weight_scale")


def _weights(module: nn.Module) -> list[Tensor]:
    return [getattr(module, name) for name in weight_names(module)]


def candidate_places(model: nn.Module) -> dict[int, _Names]:
    """By the id of each float linear layer, and of each float module of experts."""
    places: dict[int, _Names] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if _is_candidate(module):
            places[id(module)].append(name)
    return places


def warn_of_obstacles(listed: str) -> None:
    if listed:
        warnings.warn(f"These layers stay in float; name them in skip to silence this:{listed}", stacklevel=3)


def choose(
    model: nn.Module, skip: list[str], skip_tied: bool, staying: Container[str] = ()
) -> tuple[list[_Names], str]:
    """The layers to quantise, and a list in words of any that cannot be."""
    trained = {id(inner) for module in model.modules() if is_adapter(module) for inner in trained_modules(module)}
    places = {key: names for key, names in candidate_places(model).items() if key not in trained}
    readers, obstacles = weight_readers(model), defaultdict(list)
    for key, names in list(places.items()):
        module = model.get_submodule(names[0])
        reason = why_not_plain_experts(module) if is_experts(module) else why_not_plain(module)
        if names[0] in staying or any(is_named_by(pattern, name) for name in names for pattern in skip):
            del places[key]
        elif reason or key in readers:
            obstacles[reason or f"{readers[key]} reads its weight"].append(places.pop(key)[0])

    in_use = {
        _memory(tensor)
        for module in model.modules()
        if skip_tied and id(module) not in places
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False))
    }
    chosen = [
        names for names in places.values() if in_use.isdisjoint(map(_memory, _weights(model.get_submodule(names[0]))))
    ]
    return chosen, _listed(obstacles)


def _memory(tensor: Tensor) -> Hashable:
    """The same for tied weights, which `load_state_dict(assign=True)` leaves as two parameters over one storage."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return (tensor.device, tensor.data_ptr()) if is_plain and tensor.data_ptr() else id(tensor)


def _listed(obstacles: dict[str, _Names]) -> str:
    return "".join(
        f"\n- {names[0]}{f' (and {len(names) - 1} more)' if names[1:] else ''}: {reason}"
        for reason, names in obstacles.items()
    )


def _staged(
    model: nn.Module, chosen: list[_Names], options: dict[str, Any]
) -> list[tuple[_Names, Int8Module, torch.device]]:
    """Every replacement, waiting on the host: an accelerator that the float model fills has no room for both."""
    staged: list[tuple[_Names, Int8Module, torch.device]] = []
    by_weight: dict[Hashable, tuple[Tensor, Tensor]] = {}
    for names in chosen:
        module: Any = model.get_submodule(names[0])
        try:
            layer = Int8Experts(module, **options) if is_experts(module) else Int8Linear.from_float(module, **options)
        except ValueError as error:
            raise ValueError(f"{names[0]} cannot be quantised: {error}") from None
        for name, source in zip(weight_names(module), _weights(module), strict=True):
            own, home = (name, scale_name(name)), source.device if source.is_meta else "cpu"
            key = _memory(source), source.shape, source.stride(), is_conv1d(module)
            if key not in by_weight:
                values, scale = (getattr(layer, each).to(home) for each in own)
                by_weight[key] = nn.Parameter(values, requires_grad=False), scale
            for each, tensor in zip(own, by_weight[key], strict=True):
                setattr(layer, each, tensor)
        if isinstance(layer, Int8Linear):
            layer.bias = module.bias  # an optimiser or another module may hold it
        _adopt_hooks_and_attributes(layer, module)
        staged.append((names, layer, source.device))
    return staged


def _adopt_hooks_and_attributes(layer: Int8Module, linear: nn.Module) -> None:
    share_call_hooks(linear, layer)
    for name, value in vars(linear).items():
        if not (name.startswith("_") or hasattr(layer, name)):
            vars(layer)[name] = value


def _close_float_paths(model: nn.Module) -> None:
    """In eval mode torch's encoder would hand int8 weights to a fused float kernel."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder) and holds_int8(module):
            module.use_nested_tensor = False
        elif isinstance(module, nn.TransformerEncoderLayer) and holds_int8(module):
            module.activation_relu_or_gelu = 0


def _check_before_loading(model: nn.Module, state: dict[str, Any], prefix: str, metadata: Any, *_: Any) -> None:
    """torch loads layer by layer, so a bad entry that it met on the way would leave a mixture of two models."""
    int8_layers: dict[str, Int8Linear] = {}
    experts: dict[str, Int8Experts] = {}
    others: dict[str, nn.Module] = {}
    rewriting: tuple[str, ...] = ()  # the modules that may yet change their entries, and those of all inside them
    for name, module in model.named_modules(remove_duplicate=False):
        path = f"{prefix}{name}." if name else prefix
        if path.startswith(rewriting):
            continue
        has_hooks = any(hook is not _check_before_loading for hook in load_pre_hooks(module))
        if has_hooks or not (loads_like(module, nn.Module) or loads_like(module, Int8Module)):
            rewriting += (path,)
        elif isinstance(module, Int8Linear):
            int8_layers[path] = module
        elif isinstance(module, Int8Experts):
            experts[path] = module
        else:
            others[path] = module
    _widen_for_readers(model, others, state)
    try:
        check_state(int8_layers, experts, others, state, is_assigning(metadata))
    except ValueError as error:
        raise RuntimeError(f"the model was left as it was, since {error}") from None
    if not is_assigning(metadata):
        # An entry that is its own target can stay, so that loading a model's own state_dict takes no memory.
        members = (model.named_parameters, model.named_buffers)
        own = {prefix + name: place(tensor) for named in members for name, tensor in named(remove_duplicate=False)}
        tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
        moving = {
            key: value for key, value in tensors.items() if key.startswith(rewriting) or place(value) != own.get(key)
        }
        state.update(unaliased(moving, model))


def _widen_for_readers(model: nn.Module, modules: dict[str, nn.Module], state: dict[str, Any]) -> None:
    """Release 0.1 found fewer readers, so its checkpoints may hold in int8 a layer that now stays in float."""
    scaled = {path: module for path, module in modules.items() if is_linear(module) and f"{path}weight_scale" in state}
    readers = weight_readers(model) if scaled else {}
    for path, linear in scaled.items():
        if id(linear) in readers:
            weight = state[f"{path}weight"] * state.pop(f"{path}weight_scale")[:, None]
            state[f"{path}weight"] = (weight.T if is_conv1d(linear) else weight).to(float_weight(linear).dtype)


def holds_int8(model: nn.Module) -> bool:
    return any(isinstance(module, Int8Module) for module in model.modules())

"""`quantize_int8` as a method of transformers' `from_pretrained`. Importing this module registers it."""

import re
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import ConversionOps, WeightConverter, WeightRenaming, rename_source_key
from transformers.modeling_utils import load_state_dict
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._checks import checked_skip, describe, flag
from ._experts import Int8Experts
from ._model import (
    candidate_places,
    choose,
    replace,
    scale_name,
    warn_of_float_weights,
    warn_of_obstacles,
    weight_names,
)
from ._module import Int8Module, Outliers, checked_outliers, checked_threshold
from ._weights import checked_entries, own_format

# Our name in a transformers config. It is the module to import, since transformers quotes it if it does not know it.
METHOD = "attnlayers.interop.transformers"


@register_quantization_config(METHOD)
class Int8Config(QuantizationConfigMixin):
    """Makes `from_pretrained` quantise each weight as it loads. The arguments are `quantize_int8`'s."""

    def __init__(
        self,
        *,
        skip: str | Iterable[str] = (),
        skip_tied: bool = True,
        threshold: float | None = 6.0,
        outliers: Outliers = "token",
        quant_method: str = METHOD,
    ) -> None:
        if quant_method != METHOD:
            raise ValueError(f"quant_method must be {METHOD!r}, got {describe(quant_method)}")
        self.quant_method: Any = METHOD
        self.skip = [skip] if isinstance(skip, str) else list(skip)
        self.skip_tied = flag("skip_tied", skip_tied)
        self.threshold, self.outliers = checked_threshold(threshold), checked_outliers(outliers)


Int8Config.__module__ = METHOD  # its public home


@register_quantizer(METHOD)
class Int8Quantizer(HfQuantizer):
    """A checkpoint that holds scales says by them which layers are int8, whatever its config says."""

    quantization_config: Any

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **_: Any) -> None:
        if not checkpoint_files:
            raise ValueError("an int8 model loads from files; for a state_dict, use quantize_int8 and load_state_dict")
        settings, keys = self.quantization_config, _keys_in(checkpoint_files)
        scaled = _layers_of(
            model,
            [
                re.sub(r"\.weight_scale$", ".weight", key)
                for key in keys
                if key.endswith((".weight_scale", ".down_scale"))
            ],
        )
        self.pre_quantized = self.pre_quantized or bool(scaled)
        loaded = _layers_of(model, keys)
        if self.pre_quantized:
            scaled |= _left_out_twins(model, scaled, loaded)
            chosen = [names for names in candidate_places(model).values() if not scaled.isdisjoint(names)]
        else:
            chosen = _chosen(model, settings, loaded)
            if not chosen:
                raise ValueError(f"this {type(model).__name__} loads no linear layer to quantise")
        paths = [f"{names[0]}.{name}" for names in chosen for name in weight_names(model.get_submodule(names[0]))]
        floats = {path: model.get_parameter(path) for path in paths}
        replace(model, chosen, {"threshold": settings.threshold, "outliers": settings.outliers})
        for path, weight in floats.items():
            if not self.pre_quantized:  # transformers converts what it reads to the dtype and shape that it finds here
                _set_weight(model, path, weight)
            model.get_parameter(path)._is_hf_initialized = True  # else it would draw values for one that it offloads
        if self.pre_quantized:
            ties = model.all_tied_weights_keys
            ties |= {
                f"{a}_scale": f"{b}_scale" for a, b in ties.items() if _is_weight(model, a) and _is_weight(model, b)
            }
            # transformers splits a fused projection's scales by the shapes that this gives, and they are buffers.
            model.get_parameter = lambda key: attrgetter(key)(model)
        else:
            warn_of_float_weights(model, settings.skip)

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        if not self.pre_quantized and isinstance(device_map, dict) and "disk" in device_map.values():
            raise ValueError(
                "device_map puts a part on disk, which transformers would read from the float checkpoint; "
                "load it with that part on 'cpu', call save_pretrained, and offload from the int8 checkpoint"
            )

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return not self.pre_quantized and _is_weight(model, param_name)

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return 1 if self.param_needs_quantization(model, param_name) else param.element_size()

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize()

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        vars(model).pop("get_parameter", None)
        for path, weight in list(model.named_parameters()):
            # transformers 5.17 casts even integers in the modules that it keeps in float32.
            if self.pre_quantized and weight.is_floating_point() and _is_weight(model, path):
                _set_weight(model, path, weight.to(torch.int8))
        return model

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


class _Quantize(ConversionOps):
    def convert(self, input_dict: dict[str, Any], *_: Any, model: Any = None, **__: Any) -> dict[str, Any]:  # type: ignore[override]
        entries = {}
        for key, value in input_dict.items():
            weight, (path, _dot, name) = value[0] if isinstance(value, list) else value, key.rpartition(".")
            if not _is_weight(model, key):
                entries[key] = weight
                continue
            try:
                if isinstance(layer := model.get_submodule(path), Int8Experts):
                    values, scale = layer.own_format(name, layer.checked_entries({name: weight}, "")[name])
                else:
                    values, scale = own_format(checked_entries(layer, {name: weight}, "", assigns=True)).values()
            except ValueError as error:
                raise ValueError(f"{path} cannot be quantised: {error}") from None
            entries |= {key: values, f"{path}.{scale_name(name)}": scale}
        return entries


def _is_weight(model: Any, key: str) -> bool:
    """Whether this key is that of an int8 weight."""
    path, _, name = key.rpartition(".")
    return isinstance(layer := model.get_submodule(path), Int8Module) and name in weight_names(layer)


def _set_weight(model: Any, key: str, weight: Tensor) -> None:
    path, _, name = key.rpartition(".")
    setattr(model.get_submodule(path), name, nn.Parameter(weight.detach(), requires_grad=False))


def _keys_in(files: list[str]) -> list[str]:
    return [key for file in files for key in load_state_dict(file, map_location="meta")]


def _layers_of(model: Any, keys: list[str]) -> set[str]:
    """The modules whose weights these keys of a checkpoint become."""
    steps, own, found = get_model_conversion_mapping(model), model.state_dict(), set()
    renamings = [step for step in steps if isinstance(step, WeightRenaming)]
    converters = [step for step in steps if isinstance(step, WeightConverter)]
    for key in keys:
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, own)
        targets = next((each.target_patterns for each in converters if pattern in each.source_patterns), [name])
        found |= (
            {name.replace(targets[0], target) for target in targets}
            if name in own or name.replace(".down_scale", ".down_proj") in own
            else {key}
        )
    return {name.rpartition(".")[0] for name in found if name.endswith((".weight", ".down_proj", ".down_scale"))}


def _left_out_twins(model: Any, scaled: set[str], loaded: set[str]) -> set[str]:
    """The layers that a checkpoint lacks because they are tied to one of its int8 layers."""
    pairs = [{key.removesuffix(".weight") for key in pair} for pair in model.all_tied_weights_keys.items()]
    for _ in range(2):  # to the source, and from it to its other targets
        scaled = scaled.union(*(pair - loaded for pair in pairs if pair & scaled))
    return scaled


def _chosen(model: Any, settings: Any, loaded: set[str]) -> list[list[str]]:
    """A new head must learn, and transformers ties weights only after it has loaded them."""
    if not settings.skip_tied and model.all_tied_weights_keys:
        raise ValueError("skip_tied=False needs the float model, since tied weights load once; use quantize_int8")
    tied = {key.removesuffix(".weight") for pair in model.all_tied_weights_keys.items() for key in pair}
    staying = [
        names[0] for names in candidate_places(model).values() if loaded.isdisjoint(names) or not tied.isdisjoint(names)
    ]
    delicate = *(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())
    skip = [*checked_skip(model, settings.skip), *delicate]
    chosen, obstacles = choose(model, skip, skip_tied=True, staying=staying)
    warn_of_obstacles(obstacles)
    return chosen

"""`quantize_int8` as a method of transformers' `from_pretrained`. Importing this module registers it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import ConversionOps, WeightConverter, WeightRenaming, rename_source_key
from transformers.modeling_utils import load_state_dict
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._checks import checked_skip, describe, flag
from ._linear import Int8Linear, Outliers, checked_outliers, checked_threshold
from ._model import choose, linear_places, replace, warn_of_float_weights, warn_of_obstacles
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
        scaled = _layers_of(model, [key.removesuffix("_scale") for key in keys if key.endswith(".weight_scale")])
        self.pre_quantized = self.pre_quantized or bool(scaled)
        if self.pre_quantized:
            chosen = [names for names in linear_places(model).values() if not scaled.isdisjoint(names)]
        else:
            chosen = _chosen(model, settings, _layers_of(model, keys))
            if not chosen:
                raise ValueError(f"this {type(model).__name__} loads no linear layer to quantise")
        dtypes = [model.get_submodule(names[0]).weight.dtype for names in chosen]
        replace(model, chosen, {"threshold": settings.threshold, "outliers": settings.outliers})
        for names, dtype in zip(chosen, dtypes, strict=True):
            layer = model.get_submodule(names[0])
            if not self.pre_quantized:  # transformers 5.17 casts what it reads to the dtype that it finds here
                layer.weight = nn.Parameter(layer.weight.to(dtype), requires_grad=False)
            layer.weight._is_hf_initialized = True  # else it would draw values for a weight that it offloads
        if not self.pre_quantized:
            warn_of_float_weights(model, settings.skip)

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        if not self.pre_quantized and isinstance(device_map, dict) and "disk" in device_map.values():
            raise ValueError(
                "device_map puts a part on disk, which transformers would read from the float checkpoint; "
                "load it with that part on 'cpu', call save_pretrained, and offload from the int8 checkpoint"
            )

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        path, _dot, name = param_name.rpartition(".")
        return not self.pre_quantized and name == "weight" and isinstance(model.get_submodule(path), Int8Linear)

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return 1 if self.param_needs_quantization(model, param_name) else param.element_size()

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize()

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        for layer in model.modules():
            # transformers 5.17 casts even integers in the modules that it keeps in float32.
            if self.pre_quantized and isinstance(layer, Int8Linear) and layer.weight.is_floating_point():
                layer.weight = nn.Parameter(layer.weight.detach().to(torch.int8), requires_grad=False)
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
            weight, prefix = value[0] if isinstance(value, list) else value, key.removesuffix("weight")
            if not isinstance(layer := model.get_submodule(key.rpartition(".")[0]), Int8Linear) or prefix == key:
                entries[key] = weight
                continue
            try:
                found = own_format(checked_entries(layer, {key: weight}, prefix, assigns=True))
            except ValueError as error:
                raise ValueError(f"{prefix[:-1]} cannot be quantised: {error}") from None
            entries |= {prefix + name: tensor for name, tensor in found.items()}
        return entries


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
        found |= {name.replace(targets[0], target) for target in targets} if name in own else {key}
    return {name.removesuffix(".weight") for name in found if name.endswith(".weight")}


def _chosen(model: Any, settings: Any, loaded: set[str]) -> list[list[str]]:
    """A new head must learn, and transformers ties weights only after it has loaded them."""
    if not settings.skip_tied and model.all_tied_weights_keys:
        raise ValueError("skip_tied=False needs the float model, since tied weights load once; use quantize_int8")
    tied = {key.removesuffix(".weight") for pair in model.all_tied_weights_keys.items() for key in pair}
    staying = [
        names[0] for names in linear_places(model).values() if loaded.isdisjoint(names) or not tied.isdisjoint(names)
    ]
    delicate = *(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())
    skip = [*checked_skip(model, settings.skip), *delicate]
    chosen, obstacles = choose(model, skip, skip_tied=True, staying=staying)
    warn_of_obstacles(obstacles)
    return chosen

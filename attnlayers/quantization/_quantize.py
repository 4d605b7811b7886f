"""Quantising the linear layers of a whole model."""

from collections.abc import Iterable
from typing import Any, TypeVar

from torch import nn

from .._checks import checked_skip, describe, flag
from ._experts import is_experts
from ._model import choose, holds_int8, replace, warn_of_float_weights, warn_of_obstacles
from ._module import Outliers, checked_outliers, checked_threshold
from ._weights import is_linear

Model = TypeVar("Model", bound=nn.Module)


def quantize_int8(
    model: Model,
    *,
    skip: str | Iterable[str] = (),
    skip_tied: bool = True,
    threshold: float | None = 6.0,
    outliers: Outliers = "token",
) -> Model:
    """Replaces the linear layers inside `model` with `Int8Linear`, and returns it. If it raises, nothing has changed.

    The experts of transformers' mixtures become int8 too.
    A layer stays in float, with a warning, if it is more than a weight and a bias or another module reads its weight.

    Args:
        skip: modules to leave in float, with all that is inside them. Each is a dotted name or the end of one, and
            may hold `*`: "lm_head", "layers.0", "mlp.*_proj".
        skip_tied: leave in float a layer whose weight stays in use elsewhere, as an output head's in the embedding.

    The other arguments are `Int8Linear`'s.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {describe(model)}")
    if is_linear(model):
        raise TypeError("a single layer cannot be replaced in place; write layer = Int8Linear.from_float(layer)")
    if is_experts(model):
        raise TypeError("experts cannot be replaced in place; pass the module that holds them")
    options = {"threshold": checked_threshold(threshold), "outliers": checked_outliers(outliers)}
    skip = checked_skip(model, skip)
    chosen, obstacles = choose(model, skip, flag("skip_tied", skip_tied))
    if not chosen and not holds_int8(model):
        raise ValueError(
            f"this {type(model).__name__} holds no linear layer to quantise, other than skipped or tied ones"
            + (f" and these:{obstacles}" if obstacles else "")
        )
    warn_of_obstacles(obstacles)
    warn_of_float_weights(model, skip, chosen)
    replace(model, chosen, options)
    _mark_configs(model, options)
    return model


def _mark_configs(model: nn.Module, options: dict[str, Any]) -> None:
    """So that `from_pretrained` does not take what `save_pretrained` writes for float weights."""
    held = (vars(module).get("config") for module in model.modules())
    configs = [each for each in held if any(cls.__name__ == "PreTrainedConfig" for cls in type(each).__mro__)]
    inner = {id(part) for config in configs for part in vars(config).values()}
    for config in configs:
        if id(config) not in inner and getattr(config, "quantization_config", None) is None:
            from ._hf_quantizer import METHOD  # which registers it

            vars(config)["quantization_config"] = {"quant_method": METHOD, **options}

"""Which transformers modules go through its attention interface. Nothing here imports transformers until it must."""

import copy
import functools
import inspect
import re

from torch import nn

from .._checks import library_class
from ._code import words_of
from ._family import OURS, Family, adopt, unskipped
from ._transformers_arguments import FOREIGN_ARGUMENTS, INTERFACE
from ._transformers_positions import forget_positions, note_positions

_HOOKED, _BEFORE = f"{OURS}hooked", f"{OURS}implementation_of_"
_ATTENDS = {"softmax", "Softmax", "scaled_dot_product_attention", "multi_head_attention_forward"}


class Transformers(Family):
    def recognises(self, module: nn.Module) -> bool:
        cls: type = type(module)
        return INTERFACE in words_of(cls) or _attends_by_itself(cls)

    def refusals(self, module: nn.Module) -> list[str]:
        cls: type = type(module)
        words, config = words_of(cls), getattr(module, "config", None)
        if INTERFACE not in words or not _is_config(config):
            return ["it computes attention itself, not through transformers' attention interface"]
        reasons = [f"it passes {name}, {meaning}" for name, meaning in FOREIGN_ARGUMENTS.items() if repr(name) in words]
        if getattr(config, "output_attentions", False):
            reasons.append("transformers allows config.output_attentions for eager attention only; pass it per call")
        return reasons

    def apply(self, modules: list[nn.Module]) -> None:
        from ._transformers_attention import Routed

        for module in modules:
            adopt(module, Routed)

    def adjust_surroundings(self, model: nn.Module) -> None:
        from ._transformers_attention import route

        # The configs name the attention implementation. They are copied, since other models may share them.
        copies: dict[int, object] = {}
        held = [(vars(module), name) for module in unskipped(model) for name in vars(module)]
        held = [(attributes, name) for attributes, name in held if _is_config(attributes[name])]
        for attributes, name in held:
            attributes[name] = copy.deepcopy(attributes[name], copies)
        for attributes, name in held:
            attributes.setdefault(f"{_BEFORE}{name}", attributes[name]._attn_implementation)
        for attributes, name in held:
            route(attributes[name])

    def restore_surroundings(self, model: nn.Module) -> None:
        held = [(vars(module), name) for module in model.modules() for name in vars(module)]
        # Inner modules first, since a config also leads back those of its parts that no module holds.
        for attributes, name in reversed(held):
            if _is_config(attributes[name]):
                from ._transformers_attention import lead_back

                lead_back(attributes[name], attributes.get(f"{_BEFORE}{name}"))

    def add_hooks(self, model: nn.Module) -> None:
        for module in unskipped(model):
            if _is_config(vars(module).get("config")) and _HOOKED not in vars(module):
                _add_hooks(module)


def _add_hooks(module: nn.Module) -> None:
    cls: type = type(module)
    is_whisper = library_class(module, "transformers", "WhisperEncoder", "WhisperDecoder")
    builds_masks = any(re.fullmatch(r"create_\w+_mask", word) for word in words_of(cls))
    if not is_whisper and not builds_masks:
        return
    from ._transformers_attention import is_routed, stay_routed

    if not is_routed(module.config):
        return
    vars(module)[_HOOKED] = True
    if is_whisper:
        module.register_forward_pre_hook(stay_routed, with_kwargs=True)
    names = tuple(inspect.signature(type(module).forward).parameters)[1:]
    if "position_ids" in names:
        module.register_forward_pre_hook(functools.partial(note_positions, names), with_kwargs=True)
        module.register_forward_hook(forget_positions, always_call=True)


def _is_config(value: object) -> bool:
    return library_class(value, "transformers", "PreTrainedConfig") is not None


def _attends_by_itself(cls: type) -> bool:
    # Code from the Hub is imported under transformers_modules.
    bases = [base for base in cls.__mro__ if base.__module__.split(".")[0] in ("transformers", "transformers_modules")]
    return any(re.search("Attention|Attn", base.__name__) for base in bases) and not _ATTENDS.isdisjoint(words_of(cls))

"""Whole encoders on their real tokens only, and from CUDA graphs."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from .._checks import flag
from ..backends import UnsupportedError
from ..execution._runner import Runner
from ._convert import Model, check_model, conversion_refusals, convert_the_rest
from ._family import RUNNER, adopt, library_class
from ._stacks.base import Stack
from ._stacks.nemo import NemoConformerStack, NemoTransformerStack
from ._stacks.own import OwnStack
from ._stacks.torch_nn import TorchEncoder
from ._stacks.transformers import BertStyleStack, ParakeetStack, WhisperStack

_ADAPTERS: tuple[Stack, ...] = (
    *(OwnStack(), TorchEncoder(), NemoConformerStack(), NemoTransformerStack()),
    *(BertStyleStack(), ParakeetStack(), WhisperStack()),
)


class Found(NamedTuple):
    name: str
    stack: nn.Module
    adapter: Stack
    whole: nn.Module  # what must be converted with it
    refusal: str | None


def optimize(model: Model, *, skip_padding: bool = True, cuda_graphs: bool = True) -> Model:
    """Speeds up the encoders inside `model`, and our own decoders, in place. It converts them, and returns `model`.

    Calls, the parameter objects and `state_dict` stay as they are. A stack or a call that cannot be optimised
    faithfully runs as before, and `describe` says why. If no stack can be, `UnsupportedError` is raised.

    Args:
        skip_padding: run the blocks on the real tokens only. Padded positions of the output become 0.
        cuda_graphs: replay calls that the host limits from CUDA graphs, forward and backward.
    """
    check_model(model)
    options = flag("skip_padding", skip_padding), flag("cuda_graphs", cuda_graphs)
    found = list(stacks_in(model))
    if all(each.refusal for each in found):
        listed = "".join(f"\n  - {each.name} ({type(each.stack).__name__}): {each.refusal}" for each in found)
        raise UnsupportedError(
            f"cannot optimize this {type(model).__name__}, which is unchanged:"
            + (listed or " it holds no attnlayers, torch.nn, NeMo, BERT-style, Parakeet or Whisper encoder")
        )
    for _, stack, adapter, whole, refusal in found:
        if refusal is None:
            convert_the_rest(whole)
            adapter.prepare(stack)
            vars(stack)[RUNNER] = Runner(adapter, *options)
            adopt(stack, adapter.mixin)
    return model


def stacks_in(model: nn.Module) -> Iterator[Found]:
    for name, module in model.named_modules():
        if adapter := next((adapter for adapter in _ADAPTERS if adapter.recognises(module)), None):
            wholes = [module]
            if any(cls.__module__.startswith("transformers.") for cls in type(module).__mro__):
                # A transformers model builds the mask for its encoder, and shares its config with it.
                parts = name.split(".") if name else []
                around = [model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts) + 1)]
                wholes = [each for each in around if library_class(each, "transformers", "PreTrainedModel")]
            whole = next((each for each in wholes if not conversion_refusals(each)), None)
            refusal = adapter.refusal(module)
            if whole is None and refusal is None:
                refusal = "; ".join(conversion_refusals(wholes[-1])) if wholes else "optimize the model that holds it"
            yield Found(name or "the model", module, adapter, module if whole is None else whole, refusal)

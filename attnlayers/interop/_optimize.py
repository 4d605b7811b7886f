"""Whole encoders on their real tokens only, and from CUDA graphs."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from .._checks import flag, library_class
from ..backends import UnsupportedError
from ..execution._runner import Runner
from ..layers._switch import attention_layers
from ._convert import Model, check_model, conversion_refusals, convert_the_rest
from ._family import RUNNER, SKIPPED, adopt
from ._stacks.base import Stack
from ._stacks.nemo import NemoConformerStack, NemoTransformerStack
from ._stacks.own import OwnStack
from ._stacks.torch_nn import TorchEncoder
from ._stacks.transformers import BertStyleStack, ParakeetStack, WhisperStack

_ADAPTERS: tuple[Stack, ...] = (
    *(OwnStack(), TorchEncoder(), NemoConformerStack(), NemoTransformerStack()),
    *(BertStyleStack(), ParakeetStack(), WhisperStack()),
)
_KNOWN = (
    "ours, torch.nn's TransformerEncoder, NeMo's encoders, and transformers' Parakeet, Whisper and those built as "
    "BERT's is, such as RoBERTa, ELECTRA and DistilBERT"
)


class Found(NamedTuple):
    name: str
    stack: nn.Module
    adapter: Stack
    whole: nn.Module  # what must be converted with it
    refusal: str | None
    reads_padding: bool  # a head that chooses among all the positions would choose differently beside zeros


def optimize(model: Model, *, skip_padding: bool = True, cuda_graphs: bool = True) -> Model:
    """Speeds up the encoders inside `model`, and our own decoders, in place. It converts them, and returns `model`.

    Calls, the parameter objects and `state_dict` stay as they are. A stack or a call that cannot be optimised
    faithfully runs as before, and `describe` says why. If no stack can be, `UnsupportedError` is raised.

    Args:
        skip_padding: run the blocks on the real tokens only. Padded positions of the output become 0, so
            turn it off if anything reads those. Under transformers' question-answering heads it stays off.
        cuda_graphs: replay calls that the host limits from CUDA graphs, forward and backward.
    """
    check_model(model)
    skip_padding, cuda_graphs = flag("skip_padding", skip_padding), flag("cuda_graphs", cuda_graphs)
    found = list(stacks_in(model))
    if all(each.refusal for each in found):
        listed = "".join(f"\n  - {each.name} ({type(each.stack).__name__}): {each.refusal}" for each in found)
        raise UnsupportedError(
            f"cannot optimize this {type(model).__name__}, which is unchanged:"
            + (listed or f" it holds none of the stacks that optimize knows, which are {_KNOWN}")
        )
    for _, stack, adapter, whole, refusal, reads_padding in found:
        if refusal is None:
            convert_the_rest(whole)
            for layer in attention_layers(stack):
                layer.backend = layer.backend  # which leads back to us after transformers' `set_attn_implementation`
            adapter.prepare(stack)
            vars(stack)[RUNNER] = Runner(adapter, skip_padding and not reads_padding, cuda_graphs)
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
            if any(SKIPPED in vars(part) for part in module.modules()):
                refusal = "convert was told to skip a part of it"
            elif whole is None and refusal is None:
                refusal = "; ".join(conversion_refusals(wholes[-1])) if wholes else "optimize the model that holds it"
            reads_padding = any("ForQuestionAnswering" in cls.__name__ for each in wholes for cls in type(each).__mro__)
            yield Found(
                name or "the model", module, adapter, module if whole is None else whole, refusal, reads_padding
            )

"""transformers' BERT-style, Parakeet and Whisper encoders. Nothing here imports transformers until it must."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._checks import library_class
from ...execution._adapter import Batch, Call, Convolutions, Sequences
from ...masks._lowered import LoweredMask
from ...masks._packed_batch import PackedBatch
from .._family import adopt
from .._nemo_encoder import lengths_mask
from .._transformers_arguments import FOREIGN_ARGUMENTS
from .base import Stack
from .convolution import PARTS, PackedConvolution, convolutions_in, with_finite_padding

_ACTIVATIONS = r"transformers\.activations\.\w+"
_BERT_STYLE = (
    r"transformers\.models\.\w+\.modeling_(bert|bert_generation|camembert|data2vec_text|distilbert|electra|ernie|roberta"
    r"|roberta_prelayernorm|roc_bert|xlm_roberta|xlm_roberta_xl)\."
)
_PARAKEET = r"transformers\.models\.parakeet\.modeling_parakeet\.ParakeetEncoder"
_WHISPER = r"transformers\.models\.whisper\.modeling_whisper\.Whisper"
# Besides our attention function's own arguments, these change what a block computes. It ignores any other.
_READ_BY_BLOCKS = "encoder_hidden_states", "cache", "past_key_values", *FOREIGN_ARGUMENTS


class _Encoder(Stack):
    changed = r"transformers\..*(Self|Whisper|Encoder)Attention|.*ConvolutionModule"

    def setting_refusal(self, module: Any) -> str | None:
        if getattr(module, "chunk_size_feed_forward", 0):
            return "its feed-forward networks run in chunks"
        return module._refusal() if isinstance(module, PackedConvolution) else None

    def works_between_blocks(self, stack: Any) -> bool:
        return stack.training and getattr(stack, "layerdrop", 0) > 0

    def batch(self, stack: Any, call: Call, x: Tensor, arguments: tuple[Any, ...], options: Call) -> Batch | str:
        from .._transformers_attention import OWN_ARGUMENTS, is_recording, is_routed

        if is_recording():
            return "it returns hidden states or attention weights"
        if hasattr(stack, "config") and not is_routed(stack.config):
            return "its attention implementation is no longer ours"
        given = [name for name, value in options.items() if value is not None and value is not False]
        if others := [name for name in given if name in _READ_BY_BLOCKS or name in OWN_ARGUMENTS]:
            return f"it was given {others[0]}"
        if any(argument is not None for argument in arguments[1:]):
            return "it attends to another sequence too"
        return self._batch(stack, x, arguments[0] if arguments else options.get("attention_mask"), options)

    def _batch(self, stack: Any, x: Tensor, mask: Any, options: Call) -> Batch | str:
        return Batch(Sequences(x, LoweredMask()))

    def call(self, block: nn.Module, x: Tensor, mask: PackedBatch, *others: Any) -> Tensor:
        return block(x, mask, *others)


class BertStyleStack(_Encoder):
    blocks = "layer"
    stacks = rf"{_BERT_STYLE}(\w+Encoder|Transformer)"
    parts = rf"{_BERT_STYLE}\w+|{_ACTIVATIONS}"

    def recognises(self, module: nn.Module) -> bool:
        return super().recognises(module) and hasattr(module, "layer")

    def _batch(self, stack: Any, x: Tensor, mask: Any, options: Call) -> Batch | str:
        from .._transformers_masks import ModelMask

        batch, length, _ = x.shape
        if not isinstance(mask, ModelMask) or mask.tensor is not None or mask.shape != (batch, 1, length, length):
            return "its mask was not built by its model from the padding"
        if mask.unsplit is not None and options.get("position_ids") is not None:
            return "its position_ids may pack several sequences"
        return Batch(Sequences(x, mask.structure.lowered))


class WhisperStack(_Encoder):
    stacks = rf"{_WHISPER}Encoder"
    parts = rf"{_WHISPER}(EncoderLayer|Attention)|{_ACTIVATIONS}"


class ParakeetConvolution(PackedConvolution):
    norm: nn.Module

    def forward(self, hidden_states: Tensor, attention_mask: Any = None) -> Tensor:
        if isinstance(attention_mask, PackedBatch):
            return self._on_packed(hidden_states, attention_mask)
        return super().forward(hidden_states, attention_mask)

    def _norm_and_reach(self) -> tuple[nn.Module, int, int]:
        return self.norm, self.depthwise_conv.padding[0], self.depthwise_conv.padding[0]


class ParakeetStack(_Encoder):
    stacks = _PARAKEET
    parts = rf"{_PARAKEET}(Block|FeedForward|Attention|ConvolutionModule)|{_ACTIVATIONS}|{PARTS}"

    def prepare(self, stack: nn.Module) -> None:
        for module in stack.modules():
            if library_class(module, "transformers", "ParakeetEncoderConvolutionModule"):
                adopt(module, ParakeetConvolution)

    def convolutions(self, modules: Sequence[nn.Module]) -> Convolutions:
        return convolutions_in(modules)

    def begin(self, stack: Any, call: Call) -> None:
        x, is_real = call.get("input_features"), call.get("attention_mask")
        if isinstance(x, Tensor) and isinstance(is_real, Tensor) and x.dim() == 3 and is_real.shape == x.shape[:2]:
            call["input_features"] = with_finite_padding(x, is_real.bool()[:, :, None])

    def _batch(self, stack: Any, x: Tensor, mask: Any, options: Call) -> Batch | str:
        positions = options["position_embeddings"]
        if stack.training and stack.dropout_positions > 0:
            return "dropout gives each sample positions of its own"
        if mask is None:
            return Batch(Sequences(x, LoweredMask()), None, positions[:1])
        if not isinstance(mask, Tensor) or mask.dtype != torch.bool or mask.shape[1:] != (1, x.shape[1], x.shape[1]):
            return "its mask is not the plane of its lengths"
        return Batch(Sequences(x, lengths_mask(mask[:, 0, 0].sum(1))), None, positions[:1])

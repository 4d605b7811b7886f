"""NeMo's Conformer and Transformer encoders."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._checks import library_class
from ...execution._adapter import Batch, Call, Convolutions, Sequences, Step
from ...masks._lowered import LoweredMask
from ...masks._packed_batch import PackedBatch
from .._conformer import ConvertedLocalAttention, local_refusals
from .._family import adopt
from .._nemo_encoder import ConvertedConformerEncoder, EncoderMask, lengths_mask
from .base import Optimized, Stack
from .convolution import PARTS, PackedConvolution, convolutions_in, with_finite_padding

_ASR = r"nemo\.collections\.asr\."
_CACHES = "cache_last_channel", "cache_last_time", "cache_last_channel_len"


class OptimizedConformerEncoder(Optimized, ConvertedConformerEncoder):
    _ENTRY = "forward_internal"  # `forward` first agrees on a length with the other ranks


class NemoConvolution(PackedConvolution):
    batch_norm: nn.Module

    def forward(self, x: Tensor, pad_mask: Any = None, cache: Tensor | None = None) -> Any:
        if isinstance(pad_mask, PackedBatch):
            return self._on_packed(x, pad_mask)
        return super().forward(x, pad_mask, cache)

    def _norm_and_reach(self) -> tuple[nn.Module, int, int]:
        return self.batch_norm, self.depthwise_conv._left_padding, self.depthwise_conv._right_padding


class NemoConformerStack(Stack):
    mixin = OptimizedConformerEncoder
    stacks = rf"{_ASR}modules\.conformer_encoder\.ConformerEncoder"
    parts = (
        rf"{_ASR}parts\.submodules\.(conformer_modules|multi_head_attention|causal_convs|batchnorm|subsampling)\.\w+"
        rf"|torch\.nn\.modules\.\w+\.(Conv2d|MaxPool2d)|{PARTS}"
    )
    changed = rf"{_ASR}.*(MultiHeadAttention\w*|ConformerConvolution)"

    def replaced(self, stack: nn.Module) -> tuple[str, ...]:
        return ("_create_masks",)

    def refusal(self, stack: nn.Module) -> str | None:
        if stack.reduction_position is not None:
            return "its reduction lets padded frames into real ones"
        return super().refusal(stack)

    def prepare(self, stack: nn.Module) -> None:
        for module in stack.modules():
            if library_class(module, "nemo", "ConformerConvolution"):
                adopt(module, NemoConvolution)

    def setting_refusal(self, module: Any) -> str | None:
        if isinstance(module, NemoConvolution):
            return module._refusal() if module.pointwise_activation == "glu_" else "its convolution has no GLU"
        if isinstance(module, ConvertedLocalAttention):
            return "it has global tokens" if module.global_tokens > 0 else next(iter(local_refusals(module)), None)
        return None

    def convolutions(self, modules: Sequence[nn.Module]) -> Convolutions:
        return convolutions_in(modules)

    def begin(self, stack: Any, call: Call) -> Step | str | None:
        if self.works_between_blocks(stack) and getattr(stack, "access_cfg", {}).get("save_encoder_tensors"):
            return "its blocks save their outputs"
        if call.get(_CACHES[0]) is None:
            x, lengths = call.get("audio_signal"), call.get("length")
            is_audio = isinstance(x, Tensor) and x.dim() == 3 and not call.get("bypass_pre_encode")
            if is_audio and isinstance(x, Tensor) and isinstance(lengths, Tensor) and lengths.shape == x.shape[:1]:
                is_real = torch.arange(x.shape[2], device=x.device) < lengths.to(x.device)[:, None, None]
                call["audio_signal"] = with_finite_padding(x, is_real)
            return None
        tensors = "audio_signal", "length", *_CACHES
        if stack.training or self.works_between_blocks(stack):
            return "a streaming step is replayed only in eval mode, and without InterCTC"
        if not all(isinstance(call.get(name), Tensor) for name in tensors):
            return "a streaming step needs its lengths and all three caches"
        settings = stack.att_context_size, stack.att_context_style, stack.self_attention_model
        key = repr((settings, vars(stack.streaming_cfg), call.get("bypass_pre_encode")))
        frames = call["audio_signal"].numel() // (stack._feat_in * stack.subsampling_factor)
        return Step(key, tensors, frames)

    def works_between_blocks(self, stack: Any) -> bool:
        has_stochastic_depth = stack.training and any(stack.layer_drop_probs)
        return has_stochastic_depth or stack.is_access_enabled(getattr(stack, "model_guid", None))

    def time_dims(self, stack: Any) -> tuple[int, int]:
        return 1, 2

    def batch(self, stack: Any, call: Call, x: Tensor, arguments: tuple[Any, ...], options: Call) -> Batch | str:
        mask, positions = options["att_mask"], options["pos_emb"]
        if stack.self_attention_model == "rel_pos_local_attn":
            reach = stack.layers[0].self_attn.att_context_size[0]
            if any(layer.self_attn.att_context_size[0] * 2 + 1 != positions.shape[1] for layer in stack.layers):
                return "its layers' context is not that of its positions"
            window = lengths_mask((~options["pad_mask"]).sum(1), None, LoweredMask(-reach, reach))
            return Batch(Sequences(x, window), None, positions)
        if not isinstance(mask, EncoderMask):
            return "its attention context is of a style that we do not know"
        return Batch(Sequences(x, mask.lowered), None, positions if stack.self_attention_model == "rel_pos" else None)

    def call(self, block: nn.Module, x: Tensor, mask: PackedBatch, *others: Any) -> Tensor:
        return block(x, mask, others[0] if others else None, mask)


class NemoTransformerStack(Stack):
    stacks = rf"{_ASR}modules\.transformer\.transformer_encoders\.TransformerEncoder"
    parts = rf"{_ASR}modules\.transformer\.\w+\.(TransformerEncoderBlock|MultiHeadAttention|PositionWiseFF)"
    changed = rf"{_ASR}.*\.MultiHeadAttention"

    def replaced(self, stack: nn.Module) -> tuple[str, ...]:
        return ("_get_memory_states",)

    def begin(self, stack: Any, call: Call) -> Step | str | None:
        uses_memory = call.get("encoder_mems_list") is not None or call.get("return_mems")
        return "it takes or returns each block's states" if uses_memory else None

    def batch(self, stack: Any, call: Call, x: Tensor, arguments: tuple[Any, ...], options: Call) -> Batch | str:
        if (real := call["encoder_mask"]) is None:
            return Batch(Sequences(x, LoweredMask()))
        if real.shape != x.shape[:2] or real.device != x.device or stack.diag not in (None, 0):
            return "its encoder_mask is not a row for each sample"
        return Batch(Sequences(x, LoweredMask(max_diagonal=stack.diag, dense=real.bool()[:, None, None])))

    def call(self, block: nn.Module, x: Tensor, mask: PackedBatch, *others: Any) -> Tensor:
        return block(x, mask, x)

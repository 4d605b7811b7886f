"""torch.nn.TransformerEncoder."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ...execution._adapter import Batch, Call, Sequences
from ...layers._fused import activated, norm_of_sum
from ...masks._lowered import LoweredMask
from ...masks._modes import is_capturing
from ...masks._packed_batch import PackedBatch
from .._family import Converted, adopt
from .base import Stack

if TYPE_CHECKING:
    _Original = nn.TransformerEncoderLayer
else:
    _Original = nn.Module


class TorchEncoder(Stack):
    stacks = r"torch\.nn\.modules\.transformer\.TransformerEncoder"
    parts = changed = r"torch\.nn\.modules\.\w+\.(TransformerEncoderLayer|MultiheadAttention)"

    def prepare(self, stack: nn.Module) -> None:
        for module in stack.modules():
            if isinstance(module, nn.TransformerEncoderLayer):
                adopt(module, PackedEncoderLayer)

    def setting_refusal(self, module: Any) -> str | None:
        has_more_keys = isinstance(module, nn.MultiheadAttention) and (
            module.bias_k is not None or module.add_zero_attn
        )
        return "its attention adds keys of its own" if has_more_keys else None

    def time_dims(self, stack: Any) -> tuple[int, int]:
        return (1, 1) if stack.layers[0].self_attn.batch_first else (0, 0)

    def batch(self, stack: Any, call: Call, x: Tensor, arguments: tuple[Any, ...], options: Call) -> Batch | str:
        hidden, plane, is_causal = call.get("src_key_padding_mask"), options["src_mask"], options["is_causal"]
        if plane is not None and not (is_causal and plane.shape == (x.shape[1], x.shape[1])):
            return "its mask has a value for each score"
        mask = LoweredMask(max_diagonal=0 if is_causal else None)
        if hidden is None:
            return Batch(Sequences(x, mask))
        if hidden.shape != x.shape[:2] or hidden.device != x.device or hidden.requires_grad:
            return "its src_key_padding_mask is not a constant beside src"
        if hidden.is_floating_point():
            added, hidden = hidden, hidden <= torch.finfo(hidden.dtype).min
            if is_capturing(x) or not (hidden | (added == 0)).all():
                return "its src_key_padding_mask adds to the scores"
        return Batch(Sequences(x, mask._replace(dense=~hidden[:, None, None])))

    def call(self, block: nn.Module, x: Tensor, mask: PackedBatch, *others: Any) -> Tensor:
        return block(x, mask)


class PackedEncoderLayer(Converted, _Original):
    """torch's `forward` takes only tensors as masks."""

    def forward(self, src: Tensor, src_mask: Any = None, *args: Any, **kwargs: Any) -> Tensor:
        if not isinstance(src_mask, PackedBatch):
            return super().forward(src, src_mask, *args, **kwargs)
        attention: Any = self.self_attn

        def attend(x: Tensor) -> Tensor:
            return self.dropout1(attention.on_packed(x, src_mask))

        def feed_forward(x: Tensor) -> Tensor:
            return self.dropout2(self.linear2(self.dropout(activated(self.linear1, self.activation, x))))

        x = src
        for branch, norm in ((attend, self.norm1), (feed_forward, self.norm2)):
            x = x + branch(norm(x)) if self.norm_first else norm_of_sum(norm, x, branch(x), src_mask)
        return x

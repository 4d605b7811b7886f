"""`block_sparse` on the CPU."""

import torch
from torch import Tensor

from .._replay import draw_seed
from ..kernels.cpu.operators import tiled_attention
from ..kernels.cpu.plan import tile_shape
from ..masks._lowered import LoweredMask
from ._base import AttentionCall, Backend
from ._operator_calls import dense_mask_to_keep, transform_refusals
from ._redraw import may_redraw, repeatable_dropout


class CpuTiles(Backend):
    def refusals(self, call: AttentionCall) -> list[str]:
        return transform_refusals(call)

    def run(self, call: AttentionCall) -> tuple[Tensor, Tensor | None]:
        mask = call._mask
        out, lse = tiled_attention(
            call.return_lse,
            *call.zero_padded(),
            call.bias,
            call.sinks,
            *mask.key_intervals(call.query.shape[2], call.key.shape[2], call.query.device),
            dense_mask_to_keep(call),
            None if mask.blocks is None else mask.blocks.layout,
            _seed(call) if call.dropout_p else None,
            *_block_shape(mask),
            call.scale,
            call.softcap,
            call.dropout_p,
        )
        return out, lse if call.return_lse else None

    def kernel(self, call: AttentionCall) -> str:
        rows, columns = tile_shape(call.query.shape[2], call.key.shape[2], *_block_shape(call._mask))
        return f"batched products over the visible tiles of up to {rows} × {columns}"


def _seed(call: AttentionCall) -> Tensor:
    if not may_redraw(call):
        return draw_seed()
    bits = repeatable_dropout(torch.ones(62, device="cpu"), 0.5) != 0
    return (bits.long() << torch.arange(62, device="cpu")).sum()


def _block_shape(mask: LoweredMask) -> tuple[int, int]:
    return (1, 1) if mask.blocks is None else (mask.blocks.rows, mask.blocks.columns)

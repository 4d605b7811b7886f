"""torch_npu's block-sparse attention, with every default overridden and with empty rows kept away from it."""

from typing import Any

import torch
from torch import Tensor

DTYPES = (torch.float16, torch.bfloat16)
FORWARD_DIMS = (64, 128)
BACKWARD_DIM = 128
KEY_BLOCK_MULTIPLE = 128
BACKWARD_QUERY_BLOCK_MULTIPLE = 16
GROUPS = (1, 2, 4, 8, 16, 32, 64)  # query heads per key head: a limit that the vendor states only in its tests


def vendor_attention(
    query: Tensor, key: Tensor, value: Tensor, layout: Tensor, rows: int, columns: int, scale: float
) -> tuple[Tensor, Tensor]:
    """The output, and an LSE without a gradient."""
    # The vendor documents neither a row that sees no block, nor the gradients of a key that no row sees.
    is_empty = ~layout.any(3, keepdim=True)
    is_first = torch.arange(layout.shape[3], device=layout.device) == 0
    blocks = (layout | (is_empty & is_first)).to(torch.int8).expand(*query.shape[:2], -1, -1).contiguous()
    empty_rows = _per_token(is_empty, rows, query.shape[2])
    unseen_keys = _per_token(~layout.any(2)[..., None], columns, key.shape[2])

    query, key, value = query.masked_fill(empty_rows, 0).contiguous(), key.contiguous(), value.contiguous()
    out, lse = _Attention.apply(query, key, value, blocks, unseen_keys, rows, columns, scale)
    return out.masked_fill(empty_rows, 0), lse.masked_fill(empty_rows, -torch.inf).squeeze(3)


def _per_token(per_block: Tensor, block_size: int, length: int) -> Tensor:
    return per_block.index_select(2, torch.arange(length, device=per_block.device) // block_size)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        blocks: Tensor,
        unseen_keys: Tensor,
        rows: int,
        columns: int,
        scale: float,
    ) -> tuple[Tensor, Tensor]:
        out, lse = torch.ops.npu.npu_block_sparse_attention(
            query,
            key,
            value,
            blocks,
            [rows, columns],
            **_options(key, scale),
            inner_precise=0,  # the softmax in float32
            softmax_lse_flag=1,
        )
        ctx.mark_non_differentiable(lse)
        ctx.save_for_backward(query, key, value, out, lse, blocks, unseen_keys)
        ctx.block_shape, ctx.scale = [rows, columns], scale
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, out_grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, out, lse, blocks, unseen_keys = ctx.saved_tensors
        blocks = blocks.to(torch.uint8)  # the forward operator is documented for int8, and this one is not
        query_grad, key_grad, value_grad = torch.ops.npu.npu_block_sparse_attention_backward(
            out_grad.contiguous(), query, key, value, out, lse, blocks, ctx.block_shape, **_options(key, ctx.scale)
        )
        return query_grad, key_grad.masked_fill(unseen_keys, 0), value_grad.masked_fill(unseen_keys, 0), *[None] * 5


def _options(key: Tensor, scale: float) -> dict[str, Any]:
    return {
        "q_input_layout": "BNSD",
        "kv_input_layout": "BNSD",
        "num_key_value_heads": key.shape[1],
        "scale_value": scale,
        "actual_seq_lengths": None,
        "actual_seq_lengths_kv": None,
    }

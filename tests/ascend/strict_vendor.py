"""A stand-in for torch_npu's block-sparse attention, on the CPU.

It raises beyond each limit that the vendor states, and gives NaN wherever the vendor promises nothing.
"""

import contextlib
import math

import torch

SCHEMAS = [
    "npu_block_sparse_attention(Tensor query, Tensor key, Tensor value, Tensor block_sparse_mask, int[] block_shape, "
    "*, str q_input_layout='TND', str kv_input_layout='TND', int num_key_value_heads=1, float scale_value=0.0, "
    "int inner_precise=1, int[]? actual_seq_lengths=None, int[]? actual_seq_lengths_kv=None, "
    "int? softmax_lse_flag=0) -> (Tensor, Tensor)",
    "npu_block_sparse_attention_backward(Tensor d_out, Tensor query, Tensor key, Tensor value, Tensor attention_out, "
    "Tensor softmax_lse, Tensor block_sparse_mask, int[]? block_shape, int[]? actual_seq_lengths, "
    "int[]? actual_seq_lengths_kv, str q_input_layout, str kv_input_layout, int num_key_value_heads, "
    "float scale_value) -> (Tensor, Tensor, Tensor)",
]


def _scores(query, key, value, blocks, block_shape, layouts, key_heads, scale, lengths):
    """Checks what both directions share. The scores are float32, and -inf where hidden."""
    batch, heads, q_len, head_dim = query.shape
    k_len, (rows, columns) = key.shape[2], block_shape
    assert layouts == ("BNSD", "BNSD"), "4-D inputs need the BNSD layout"
    assert lengths == (None, None), "the stand-in takes no lengths"
    assert query.dtype in (torch.float16, torch.bfloat16) and key.dtype == value.dtype == query.dtype, "dtype"
    assert key.shape == value.shape == (batch, key_heads, k_len, head_dim), "key and value shapes"
    assert heads % key_heads == 0 and heads // key_heads < 128 and 128 % (heads // key_heads) == 0, "head counts"
    assert rows > 0 and columns > 0 and columns % 128 == 0, "block shape"
    assert blocks.shape == (batch, heads, math.ceil(q_len / rows), math.ceil(k_len / columns)), "mask shape"
    assert ((blocks == 0) | (blocks == 1)).all(), "mask values"
    assert all(tensor.is_contiguous() for tensor in (query, key, value, blocks)), "strides"
    visible = blocks.repeat_interleave(rows, 2).repeat_interleave(columns, 3)[:, :, :q_len, :k_len].bool()
    scores = query.float() @ _per_query_head(key, heads).mT * (scale if scale > 0 else math.nan)
    return scores.masked_fill(~visible, -math.inf)


def _per_query_head(tensor, heads):
    return tensor.float().repeat_interleave(heads // tensor.shape[1], 1)


def forward(
    query, key, value, block_sparse_mask, block_shape, *, q_input_layout="TND", kv_input_layout="TND",
    num_key_value_heads=1, scale_value=0.0, inner_precise=1, actual_seq_lengths=None, actual_seq_lengths_kv=None,
    softmax_lse_flag=0,
):  # fmt: skip
    assert query.shape[3] in (64, 128), "head dim"
    assert block_sparse_mask.dtype == torch.int8, "mask dtype"
    assert inner_precise == 0 or (inner_precise == 1 and query.dtype == torch.float16), "inner_precise"
    layouts, lengths = (q_input_layout, kv_input_layout), (actual_seq_lengths, actual_seq_lengths_kv)
    scores = _scores(
        query, key, value, block_sparse_mask, block_shape, layouts, num_key_value_heads, scale_value, lengths
    )
    scores = scores.half() if inner_precise else scores
    out = scores.softmax(3).to(query.dtype).float() @ _per_query_head(value, query.shape[1])
    lse = scores.float().logsumexp(3, keepdim=True)
    if not block_sparse_mask.any(3).all():  # nothing is promised of a call with an empty row
        out, lse = out * math.nan, lse * math.nan
    return out.to(query.dtype), lse if softmax_lse_flag == 1 else lse * math.nan


def backward(
    d_out, query, key, value, attention_out, softmax_lse, block_sparse_mask, block_shape, actual_seq_lengths,
    actual_seq_lengths_kv, q_input_layout, kv_input_layout, num_key_value_heads, scale_value,
):  # fmt: skip
    assert query.shape[3] == 128, "head dim"
    assert block_sparse_mask.dtype in (torch.uint8, torch.bool), "mask dtype"
    assert num_key_value_heads == query.shape[1], "head counts"
    assert block_shape[0] % 16 == 0, "block shape"
    assert all(t.shape == query.shape and t.dtype == query.dtype for t in (d_out, attention_out)), "output"
    assert softmax_lse.shape == (*query.shape[:3], 1) and softmax_lse.dtype == torch.float32, "LSE"
    assert all(tensor.is_contiguous() for tensor in (d_out, attention_out, softmax_lse)), "strides"
    layouts, lengths = (q_input_layout, kv_input_layout), (actual_seq_lengths, actual_seq_lengths_kv)
    scores = _scores(
        query, key, value, block_sparse_mask, block_shape, layouts, num_key_value_heads, scale_value, lengths
    )
    d_out, weights = d_out.float(), (scores - softmax_lse).exp()
    d_scores = weights * (d_out @ value.float().mT - (d_out * attention_out).sum(3, keepdim=True))
    d_scores = d_scores * scale_value if block_sparse_mask.any(3).all() else d_scores * math.nan
    is_unwritten = (scores == -math.inf).all(2)[..., None]
    d_query = d_scores @ key.float()
    d_key = (d_scores.mT @ query.float()).masked_fill(is_unwritten, math.nan)
    d_value = (weights.mT @ d_out).masked_fill(is_unwritten, math.nan)
    return d_query.to(query.dtype), d_key.to(query.dtype), d_value.to(query.dtype)


def _forward_shapes(query, *_, **__):
    return query.new_empty(query.shape), query.new_empty((*query.shape[:3], 1), dtype=torch.float32)


def _backward_shapes(d_out, query, key, value, *_):
    return tuple(tensor.new_empty(tensor.shape) for tensor in (query, key, value))


@contextlib.contextmanager
def installed():
    """Defines both operators under torch.ops.npu. Yields the names of those that get called."""
    calls = []

    def recorded(function):
        def run(*arguments, **options):
            calls.append(function.__name__)
            return function(*arguments, **options)

        return run

    with torch.library._scoped_library("npu", "FRAGMENT") as library:
        for schema, function, shapes in zip(
            SCHEMAS, (forward, backward), (_forward_shapes, _backward_shapes), strict=True
        ):
            name = library.define(schema)
            library.impl(name, recorded(function), "CPU")
            library.impl(name, shapes, "Meta")
        yield calls

"""Our own encoders and decoders."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...cache import KVCache
from ...execution._adapter import Batch, Call, Convolutions, Sequences, Step
from ...layers._convolution import Convolution
from ...masks import Mask, Packed, Padding
from ...masks._base import as_mask
from ...masks._lowered import NO_MASK, Extent
from ...masks._packed_batch import PackedBatch
from ...masks._positions import Positional
from .base import Stack


class OwnStack(Stack):
    stacks = r"attnlayers\.(TransformerEncoder|TransformerDecoder|ConformerEncoder)"
    parts = (
        r"attnlayers\.(\w+coderLayer|(RelPosition)?MultiHeadAttention|RotaryEmbedding|layers\._\w+\.\w+)"
        r"|torch\.nn\.modules\.batchnorm\.SyncBatchNorm"
    )

    def convolutions(self, modules: Sequence[nn.Module]) -> Convolutions:
        reach = max((max(m.behind, m.ahead) for m in modules if isinstance(m, Convolution)), default=0)
        return Convolutions(reach, reach)

    def begin(self, stack: Any, call: Call) -> Step | str | None:
        if call.get("attn_bias") is not None or call.get("memory_bias") is not None:
            return "it has a bias"
        cache, x, mask = call.get("cache"), call.get("x"), call.get("mask")
        has_positions = call.get("positions") is not None
        if cache is None:
            return (
                "it has positions, or a mask for each block"
                if has_positions or isinstance(mask, (list, tuple))
                else None
            )
        if (
            not isinstance(cache, KVCache)
            or not isinstance(x, Tensor)
            or x.dim() != 3
            or (has_positions and not isinstance(call["positions"], Tensor))
        ):
            return "its arguments are not a cached step's"
        if call.get("memory") is not None or call.get("memory_mask") is not None or not _is_constant(mask):
            return "a cached step is replayed only without a memory, and under a mask that holds no tensor"
        if list(cache._tracks) != [stack] or (cache._whole or cache)._step is not None:
            return "its cache is new, or serves another module too"
        cache = call["cache"] = cache._steadied()
        key = repr(cache._whole or cache), repr(mask), *cache._addresses()[0]
        return Step(
            key,
            ["x", *["positions"] * has_positions],
            x.shape[0] * x.shape[1],
            functools.partial(cache.replay, tokens=x.shape[1]),
        )

    def batch(self, stack: Any, call: Call, x: Tensor, arguments: tuple[Any, ...], options: Call) -> Batch | str:
        mask, memory, memory_mask = call.get("mask"), call.get("memory"), call.get("memory_mask")
        packs = [part for each in (mask, memory_mask) for part in _parts(each) if isinstance(part, Packed)]
        if any(part.key_cu_seqlens is not None for part in packs) or (packs and hasattr(stack.layers[0], "conv")):
            return "its tokens are packed already"
        tokens = _sequences(x, mask, x.shape[1])
        if tokens.mask.dense is not None:  # which hides keys, but leaves their tokens their places and their outputs
            return "its mask is a bool tensor, and only Padding says what is padding"
        if memory is None:
            is_wrong = memory_mask is not None or getattr(stack.layers[0], "cross_attn", None) is not None
            return "it has no memory" if is_wrong else Batch(tokens)
        if type(memory) is not Tensor or memory.dim() != 3 or len(memory) != len(x) or memory.device != x.device:
            return "its memory is not a plain batch beside x"
        return Batch(tokens, _sequences(memory, memory_mask, x.shape[1]))

    def call(self, block: nn.Module, x: Tensor, mask: PackedBatch, *others: Any) -> Tensor:
        return block(x, others[0], mask=mask, memory_mask=others[1]) if others else block(x, mask=mask)


def _parts(mask: Any) -> list[Mask]:
    return [] if mask is None else as_mask(mask)._parts()


def _is_constant(mask: Any) -> bool:
    if isinstance(mask, (list, tuple)):
        return all(map(_is_constant, mask))
    leaves = [leaf for part in _parts(mask) for leaf in part._leaves()]
    return all(isinstance(leaf, Positional) and not leaf._tensors() for leaf in leaves)


def _sequences(keys: Tensor, mask: Any, q_len: int) -> Sequences:
    if mask is None:
        return Sequences(keys, NO_MASK)
    lowered = as_mask(mask)._lower(Extent(len(keys), None, q_len, keys.shape[1], keys.device))
    paddings = [part for part in _parts(mask) if isinstance(part, Padding)]
    if len(paddings) != 1 or lowered.dense is not None:
        return Sequences(keys, lowered)
    lengths, of_queries = paddings[0].key_lengths, paddings[0].query_lengths
    is_on_host = lengths.is_cpu and (of_queries is None or of_queries.is_cpu)
    is_alike = of_queries is lengths or (is_on_host and of_queries is not None and torch.equal(lengths, of_queries))
    if is_alike and q_len == keys.shape[1]:
        lowered = lowered._replace(queries=lowered.keys)
    if not is_on_host or keys.is_cpu:
        return Sequences(keys, lowered)
    return Sequences(keys, lowered, int((lengths if of_queries is None else lengths.maximum(of_queries)).sum()))

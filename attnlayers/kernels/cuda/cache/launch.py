"""Launches append.cu."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...block_lists import ceil_div
from ..attention.structs import View
from ..attention.tensors import NO_VIEW, Buffer, view
from ..common import make_program, target_of
from ..jit.compiler import Program, Target
from ..jit.launch import Launches
from ..jit.toolchain import architecture_of

_THREADS = 128


class Appended(NamedTuple):
    """Each is 4-D, and contiguous in its last dim."""

    query: Tensor
    key: Tensor
    value: Tensor
    page: Tensor  # int64, (B, 1, T or 1, 1): where each token goes
    row: Tensor
    key_pool: Tensor
    value_pool: Tensor
    key_scale: Tensor | None
    value_scale: Tensor | None
    cos: Tensor | None  # (B or 1, 1, T, the features that turn)
    sin: Tensor | None


class Heads(NamedTuple):
    source: View
    to: View
    scale: View
    number: int
    dim: int
    turned: int


class AppendParams(NamedTuple):
    query: Heads
    key: Heads
    value: Heads
    cos: View
    sin: View
    page: View
    row: View
    tokens: int
    warps: int
    interleaved: int


@functools.cache
def append_program(target: Target, dtype: torch.dtype) -> Program:
    source, label = Path(__file__).with_name("append.cu"), f"the {target} cache kernel for {dtype}"
    return make_program(source, "append", AppendParams, target, dtype, label, {"THREADS": _THREADS}, _THREADS)


class Append:
    """The launch at one set of layouts. It keeps no tensor."""

    def __init__(self, like: Appended, interleaved: bool) -> None:
        (batch, heads, tokens, head_dim), key_heads = like.query.shape, like.key.shape[1]
        views = {name: view(name, tensor) for name, tensor in like._asdict().items()}
        turned = 0 if like.cos is None else like.cos.shape[3]
        self.turned = Buffer.like(like.query, head_dim) if turned else None
        to = NO_VIEW if self.turned is None else self.turned.view("turned")
        query = Heads(views["query"], to, NO_VIEW, heads if turned else 0, head_dim, turned)
        key = Heads(views["key"], views["key_pool"], views["key_scale"], key_heads, like.key.shape[3], turned)
        value = Heads(views["value"], views["value_pool"], views["value_scale"], key_heads, like.value.shape[3], 0)
        warps = batch * tokens * (query.number + 2 * key_heads)
        params = AppendParams(
            query, key, value, views["cos"], views["sin"], views["page"], views["row"], tokens, warps, interleaved
        )
        device = like.query.get_device()
        self.launches = Launches(device, ("turned", *Appended._fields))
        program = append_program(target_of(architecture_of(device)), like.query.dtype)
        self.launches.add(program, ceil_div(warps, _THREADS // 32), params)

    def run(self, tensors: Sequence[Any]) -> Tensor:
        """Returns the query, turned."""
        query = tensors[0] if self.turned is None else tensors[0].new_empty_strided(*self.turned[:2])
        self.launches.run((query, *tensors))
        return query

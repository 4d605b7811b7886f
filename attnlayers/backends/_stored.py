"""Keys and values as a cache stores them: in pages, in 8 bits, or both."""

from typing import Any

import torch
from torch import Tensor

from ..kernels.operands import STORED


class Stored:
    """Our layers hand it to `attention` as both `key` and `value`.

    With a (B, n) `page_table`, the other tensors are pools of pages, and without one they hold a sample in each row.
    Int8 heads have float32 scales with D = 1. `length` is a bound on the keys that are in use.
    """

    def __init__(
        self,
        key: Tensor,
        value: Tensor,
        key_scale: Tensor | None = None,
        value_scale: Tensor | None = None,
        *,
        page_table: Tensor | None = None,
        length: int | None = None,
    ) -> None:
        self.key, self.value, self.key_scale, self.value_scale = key, value, key_scale, value_scale
        self.page_table, self.length = page_table, length
        batch, heads, slots, head_dim = key.shape
        if page_table is not None:
            batch, slots = page_table.shape[0], slots * page_table.shape[1]
        self.shape = batch, heads, slots, head_dim  # of the keys that it stands for

    def is_plain(self) -> bool:
        return self.page_table is None and self.key_scale is None

    def extras(self) -> tuple[Tensor | None, ...]:
        return self.page_table, self.key_scale, self.value_scale

    def among(self, tensors: tuple[Any, ...]) -> tuple[Any, ...]:
        """A call's tensors in the order of `Operands`, with these as its keys and values."""
        return tensors[0], self.key, self.value, *tensors[3:], *[None] * (STORED - len(tensors)), *self.extras()

    def gathered(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """(B, Hkv, `length` or all slots, D). Int8 heads come as `dtype`."""
        table = self.page_table
        if table is not None:
            if self.length is not None:
                table = table[:, : -(-self.length // self.key.shape[2])]
            table = table.long().clamp(0, self.key.shape[0] - 1)

        def in_order(pool: Tensor) -> Tensor:
            if table is None or table.shape[1] == 1:
                pool = pool if self.length is None else pool[:, :, : self.length]
                return pool if table is None else pool[table[:, 0]]
            heads = pool.transpose(0, 1)[:, table].flatten(2, 3).transpose(0, 1)
            return heads if self.length is None else heads[:, :, : self.length]

        key, value = in_order(self.key), in_order(self.value)
        if self.key_scale is None or self.value_scale is None:
            return key, value
        return (key * in_order(self.key_scale)).to(dtype), (value * in_order(self.value_scale)).to(dtype)

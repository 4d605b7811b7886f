"""Position terms in linear memory: a block of queries at a time, with nothing of the scores kept for backward.

The passes are torch operators, since a compiler would unroll their loops and so fix the length.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._autocast import without_autocast
from .._replay import draw_seed, drawing_from
from .._torch_private import autograd_inside_operator
from ..biases._lowered import LoweredBias, Term
from ..kernels.block_lists import Blocks
from ..kernels.broadcasts import unexpanded
from ..masks._cropped import cropped
from ..masks._lowered import LoweredMask, Span
from ._base import AttentionCall
from ._dense_terms import attend_whole
from ._plans import Outputs

# The most rows in a block, and the most scores. The CPU wastes less of a window on short blocks; other devices need
# tall ones to hide the launches.
_CPU_BLOCK = 128, 2**25
_DEVICE_BLOCK = 1024, 2**29
_FEWEST_ROWS = 16
_OWN_INPUTS = 4  # the query, key, value and sinks come before the bias's tensors


class RowBlocks:
    """A call that is cut into blocks. `diagonals` bound the j - i that its mask shows."""

    def __init__(self, call: AttentionCall, bias: LoweredBias, diagonals: Sequence[int]) -> None:
        self.call, self.bias, (self.lowest, self.highest) = call, bias, diagonals

    def height(self) -> int:
        (batch, heads, _, _), k_len = self.call.query.shape, self.call.key.shape[2]
        height, scores = _CPU_BLOCK if self.call.query.is_cpu else _DEVICE_BLOCK
        entries = max(0 if term.offset is None else term.table.shape[1] for term in self.bias.terms)
        band = self.highest - self.lowest + 1
        while height > _FEWEST_ROWS:
            if batch * heads * height * max(entries, height + min(k_len, height + band)) <= scores:
                break
            height //= 2
        return height

    def __iter__(self) -> Iterator[tuple[slice, slice]]:
        """Rows and keys. Rows that see nothing get a hidden key, so that their results follow the usual rules."""
        q_len, k_len, height = self.call.query.shape[2], self.call.key.shape[2], self.height()
        for start in range(0, q_len, height):
            stop = min(start + height, q_len)
            first = max(0, min(start + self.lowest, k_len - 1))
            yield slice(start, stop), slice(first, max(first + 1, min(stop + self.highest, k_len)))

    def block(self, rows: slice, keys: slice) -> tuple[AttentionCall, LoweredBias]:
        call = self.call
        query, key, value, _ = _own_parts([call.query, call.key, call.value, None], rows, keys)
        mask = cropped(call._mask, rows, keys).lowered
        return call._with(query=query, key=key, value=value, _mask=mask), self.bias.cropped(rows, keys)

    def inputs(self) -> list[Tensor | None]:
        """The tensors that may have a gradient."""
        return [self.call.query, self.call.key, self.call.value, self.call.sinks, *self.bias.tensors()]

    def attend(self, backend: str) -> Outputs:
        call, terms, mask, blocks = self.call, self.bias.terms, self.call._mask, self.call._mask.blocks
        is_saved = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in self.inputs())
        dense = unexpanded(mask.dense).clone() if is_saved and mask.dense is not None else mask.dense
        # The compiler merges two calls on the same tensors, whatever their tags, but never two results of `empty`.
        unique = torch.empty(0, device=call.query.device) if call.dropout_p else None
        tensors = [*self.inputs(), *(term.offset for term in terms), *mask.keys, *mask.queries, *mask.rows]
        tensors += [dense, None if blocks is None else blocks.layout, unique]
        sizes = [
            -call.query.shape[2] if mask.min_diagonal is None else mask.min_diagonal,
            call.key.shape[2] if mask.max_diagonal is None else mask.max_diagonal,
            *((0, 0) if blocks is None else (blocks.rows, blocks.columns)),
            *(self.lowest, self.highest),
            *(term.center for term in terms),
        ]
        out, lse, _ = torch.ops.attnlayers._row_blocks(
            [tensor for tensor in tensors if tensor is not None],  # autograd passes over a list that holds None
            [tensor is not None for tensor in tensors],
            *(sizes, call.scale, call.softcap, call.dropout_p, call.return_lse, backend),
        )
        return out, lse if call.return_lse else None

    @staticmethod
    def of(present: list[Tensor], is_present: list[bool], sizes: list[int], *scalars: Any) -> "RowBlocks":
        """From the operator's arguments."""
        query, key, value, sinks, plane, *others, dense, layout, _ = _spread(present, is_present, None)
        of_terms, bounds = others[:-6], others[-6:]
        lowest, highest, rows, columns, *diagonals = sizes[:6]
        unlisted: Any = None  # cropping makes its own lists
        blocks = None if layout is None else Blocks(layout, rows, columns, unlisted, unlisted)
        mask = LoweredMask(lowest, highest, Span(*bounds[:2]), Span(*bounds[2:4]), Span(*bounds[4:]), blocks, dense)
        scale, softcap, dropout_p, return_lse, _ = scalars
        call = AttentionCall(query, key, value, None, scale, dropout_p, softcap, sinks, return_lse, mask)
        centers = sizes[6:]
        terms = map(Term, of_terms[::2], of_terms[1::2], of_terms[-len(centers) :], centers)
        return RowBlocks(call, LoweredBias(plane, tuple(terms)), diagonals)


def _spread(values: Sequence[Any], has_one: Sequence[bool], other: Any) -> list[Any]:
    remaining = iter(values)
    return [next(remaining) if has else other for has in has_one]


def _own_parts(tensors: Sequence[Any], rows: slice, keys: slice) -> list[Any]:
    """Views of the query, key, value and sinks, or of their gradients."""
    heads = (t if t is None else t[:, :, part] for t, part in zip(tensors, (rows, keys, keys), strict=False))
    return [*heads, tensors[3]]


def _results(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The output, laid out so that merging the heads copies nothing; the LSE; and the dropout's seed."""
    call = RowBlocks.of(*arguments).call
    query, (batch, heads, q_len, _) = call.query, call.query.shape
    out = query.new_empty(batch, q_len, heads, call.value.shape[3]).transpose(1, 2)
    lse = query.new_empty((batch, heads, q_len) if call.return_lse else 0, dtype=_wide(query))
    return out, lse, draw_seed() if call.dropout_p else query.new_empty(0)


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    blocks, backend, (out, lse, seed) = RowBlocks.of(*arguments), arguments[-1], _results(*arguments)
    with torch.no_grad(), without_autocast(out.device), drawing_from(seed if seed.numel() else None, out.device):
        for rows, keys in blocks:
            out[:, :, rows], part_lse = attend_whole(backend, *blocks.block(rows, keys))
            if part_lse is not None:
                lse[:, :, rows] = part_lse
    return out, lse, seed


def _backward(d_out: Tensor, d_lse: Tensor, seed: Tensor, wanted: list[bool], *arguments: Any) -> list[Tensor]:
    blocks, backend, device = RowBlocks.of(*arguments), arguments[-1], d_out.device
    inputs: list[Any] = blocks.inputs()
    wanted = _spread(wanted, arguments[1][: len(inputs)], False)
    sums = [t.new_zeros(t.shape, dtype=_wide(t)) if wants else None for t, wants in zip(inputs, wanted, strict=True)]
    with without_autocast(device), drawing_from(seed if seed.numel() else None, device):
        for rows, keys in blocks:
            call, bias = blocks.block(rows, keys)
            parts: list[Any] = [call.query, call.key, call.value, call.sinks, *bias.tensors()]
            parts = [t if t is None else t.detach().requires_grad_(w) for t, w in zip(parts, wanted, strict=True)]
            call = call._with(query=parts[0], key=parts[1], value=parts[2], sinks=parts[3])
            leaves = [part for part in parts if part is not None and part.requires_grad]
            with autograd_inside_operator():
                out, lse = attend_whole(backend, call, bias.with_tensors(parts[_OWN_INPUTS:]))
                if lse is None or not lse.requires_grad:
                    gradients = torch.autograd.grad(out, leaves, d_out[:, :, rows])
                else:
                    gradients = torch.autograd.grad((out, lse), leaves, (d_out[:, :, rows], d_lse[:, :, rows]))
            views = _own_parts(sums, rows, keys) + blocks.bias.cropped_sums(sums[_OWN_INPUTS:], rows, keys)
            for total, gradient in zip((view for view in views if view is not None), gradients, strict=True):
                total += gradient
    return [total.to(tensor.dtype) for total, tensor in zip(sums, inputs, strict=True) if total is not None]


def _fake_backward(d_out: Tensor, d_lse: Tensor, seed: Tensor, wanted: list[bool], *arguments: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor, wants in zip(arguments[0], wanted, strict=True) if wants]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[2], *(tensor.clone() if tensor.is_inference() else tensor for tensor in inputs[0]))
    ctx.others = inputs[1:]
    ctx.mark_non_differentiable(output[2])


def _differentiate(ctx: Any, d_out: Tensor, d_lse: Tensor, _: Tensor) -> tuple[Any, ...]:
    (seed, *tensors), wanted = ctx.saved_tensors, ctx.needs_input_grad[0]
    gradients = torch.ops.attnlayers._row_blocks_backward(d_out, d_lse, seed, wanted, tensors, *ctx.others)
    return _spread(gradients, wanted, None), *[None] * len(ctx.others)


def _refuse_second_derivative(ctx: Any, *gradients: Any) -> None:
    raise RuntimeError(
        "a position term has no second derivative at lengths that it takes in blocks; use shorter inputs"
    )


_ARGUMENTS = (
    "Tensor[] present, bool[] is_present, SymInt[] sizes, float scale, float? softcap, float dropout_p, "
    "bool return_lse, str backend"
)
_library = torch.library.Library("attnlayers", "FRAGMENT")
_library.define(f"_row_blocks({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)", tags=(torch.Tag.nondeterministic_seeded,))
_library.define(
    f"_row_blocks_backward(Tensor d_out, Tensor d_lse, Tensor seed, bool[] wanted, {_ARGUMENTS}) -> Tensor[]"
)
_library.impl("_row_blocks", _forward, "CompositeExplicitAutograd")
_library.impl("_row_blocks_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("attnlayers::_row_blocks", _results, lib=_library)
torch.library.register_fake("attnlayers::_row_blocks_backward", _fake_backward, lib=_library)
torch.library.register_autograd("attnlayers::_row_blocks", _differentiate, setup_context=_save, lib=_library)
torch.library.register_autograd("attnlayers::_row_blocks_backward", _refuse_second_derivative, lib=_library)

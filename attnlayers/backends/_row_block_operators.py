"""The passes over blocks of queries as torch operators: a compiler would unroll their loops, and fix the length."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._autocast import without_autocast
from .._recompute import sum_for
from .._replay import draw_seed, drawing_from
from ..biases._lowered import LoweredBias, Term
from ..kernels.block_lists import Blocks
from ..kernels.operands import SLOPE, VECTORS
from ..masks._lowered import LoweredMask, Span
from ._base import AttentionCall
from ._plans import Outputs
from ._row_blocks import RowBlocks


class Arguments(NamedTuple):
    """The operators' schemas follow from it."""

    inputs: list[Tensor]  # those of `RowBlocks.inputs` that are present: autograd passes over a list that holds None
    has_input: list[bool]
    offsets: list[Tensor | None]  # these two have an entry for each term
    centers: list[int]
    key_start: Tensor | None  # from here to `max_diagonal`, a flattened `LoweredMask`
    key_end: Tensor | None
    query_start: Tensor | None
    query_end: Tensor | None
    row_start: Tensor | None
    row_end: Tensor | None
    dense: Tensor | None
    layout: Tensor | None
    block_rows: int
    block_columns: int
    min_diagonal: int
    max_diagonal: int
    visible_diagonals: list[int]
    unique: Tensor | None  # the compiler merges two calls on the same tensors, but never two results of `empty`
    scale: float
    softcap: float | None
    dropout_p: float
    return_lse: bool
    backend: str

    def blocks(self) -> RowBlocks:
        query, key, value, sinks, plane, *of_terms = _spread(self.inputs, self.has_input)
        unlisted: Any = None  # cropping makes its own lists
        mask = LoweredMask(
            self.min_diagonal,
            self.max_diagonal,
            Span(self.key_start, self.key_end),
            Span(self.query_start, self.query_end),
            Span(self.row_start, self.row_end),
            None
            if self.layout is None
            else Blocks(self.layout, self.block_rows, self.block_columns, unlisted, unlisted),
            self.dense,
        )
        call = AttentionCall(
            query, key, value, None, self.scale, self.dropout_p, self.softcap, sinks, self.return_lse, mask
        )
        kinds = [SLOPE if rows is None else VECTORS for rows in of_terms[1::2]]
        terms = tuple(map(Term, kinds, of_terms[::2], of_terms[1::2], self.offsets, self.centers))
        return RowBlocks(call, LoweredBias(plane, terms), self.visible_diagonals)


def attend_in_blocks(backend: str, blocks: RowBlocks) -> Outputs:
    """Its terms must be `as_product`."""
    call, terms, mask = blocks.call, blocks.bias.terms, blocks.call._mask
    out, lse, _ = torch.ops.attnlayers._row_blocks(
        inputs=[tensor for tensor in blocks.inputs() if tensor is not None],
        has_input=[tensor is not None for tensor in blocks.inputs()],
        offsets=[term.offset for term in terms],
        centers=[term.center for term in terms],
        key_start=mask.keys.start,
        key_end=mask.keys.end,
        query_start=mask.queries.start,
        query_end=mask.queries.end,
        row_start=mask.rows.start,
        row_end=mask.rows.end,
        dense=call._dense_to_keep(*blocks.bias.tensors()),
        layout=None if mask.blocks is None else mask.blocks.layout,
        block_rows=0 if mask.blocks is None else mask.blocks.rows,
        block_columns=0 if mask.blocks is None else mask.blocks.columns,
        min_diagonal=-call.query.shape[2] if mask.min_diagonal is None else mask.min_diagonal,
        max_diagonal=call.key.shape[2] if mask.max_diagonal is None else mask.max_diagonal,
        visible_diagonals=[blocks.lowest, blocks.highest],
        unique=torch.empty(0, device=call.query.device) if call.dropout_p else None,
        scale=call.scale,
        softcap=call.softcap,
        dropout_p=call.dropout_p,
        return_lse=call.return_lse,
        backend=backend,
    )
    return out, lse if call.return_lse else None


def _spread(values: Sequence[Any], has_one: Sequence[bool]) -> list[Any]:
    remaining = iter(values)
    return [next(remaining) if has else None for has in has_one]


def _results(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The output, laid out so that merging the heads copies nothing; the LSE; and the dropout's seed."""
    call = Arguments(*arguments).blocks().call
    query, (batch, heads, q_len, _) = call.query, call.query.shape
    out = query.new_empty(batch, q_len, heads, call.value.shape[3]).transpose(1, 2)
    lse = query.new_empty(
        (batch, heads, q_len) if call.return_lse else 0, dtype=torch.promote_types(query.dtype, torch.float32)
    )
    return out, lse, draw_seed() if call.dropout_p else query.new_empty(0)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    given, (out, lse, seed) = Arguments(*arguments), _results(*arguments)
    with torch.no_grad(), without_autocast(out.device), drawing_from(seed if given.dropout_p else None, out.device):
        given.blocks().forward(given.backend, out, lse)
    return out, lse, seed


def _backward(d_out: Tensor, d_lse: Tensor, seed: Tensor, wanted: list[bool], *arguments: Any) -> list[Tensor]:
    given, device = Arguments(*arguments), d_out.device
    inputs = [tensor for tensor, wants in zip(given.inputs, wanted, strict=True) if wants]
    sums = [sum_for(tensor) for tensor in inputs]
    with without_autocast(device), drawing_from(seed if given.dropout_p else None, device):
        by_input = _spread(_spread(sums, wanted), given.has_input)
        given.blocks().backward(given.backend, d_out, d_lse, by_input)
    return [total.to(tensor.dtype) for total, tensor in zip(sums, inputs, strict=True)]


def _fake_backward(d_out: Tensor, d_lse: Tensor, seed: Tensor, wanted: list[bool], *arguments: Any) -> list[Tensor]:
    return [t.new_empty(t.shape) for t, wants in zip(Arguments(*arguments).inputs, wanted, strict=True) if wants]


_OPTIONAL = [name for name, kind in Arguments.__annotations__.items() if kind == Tensor | None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    given = Arguments(*inputs)
    tensors = [*given.inputs, *given.offsets, *(getattr(given, name) for name in _OPTIONAL)]
    ctx.save_for_backward(output[2], *(t.clone() if t is not None and t.is_inference() else t for t in tensors))
    ctx.others = {
        name: value for name, value in given._asdict().items() if name not in (*_OPTIONAL, "inputs", "offsets")
    }
    ctx.mark_non_differentiable(output[2])


def _differentiate(ctx: Any, d_out: Tensor, d_lse: Tensor, _: Tensor) -> tuple[Any, ...]:
    (seed, *tensors), wanted = ctx.saved_tensors, ctx.needs_input_grad[0]
    inputs, offsets = tensors[: len(wanted)], tensors[len(wanted) : -len(_OPTIONAL)]
    optional = dict(zip(_OPTIONAL, tensors[-len(_OPTIONAL) :], strict=True))
    given = Arguments(inputs=inputs, offsets=offsets, **optional, **ctx.others)
    gradients = torch.ops.attnlayers._row_blocks_backward(d_out, d_lse, seed, wanted, *given)
    # Autograd wants a list for each list of tensors.
    nothing = ([None] * len(flags) if isinstance(flags, list) else None for flags in ctx.needs_input_grad[1:])
    return _spread(gradients, wanted), *nothing


def _refuse_second_derivative(ctx: Any, *gradients: Any) -> None:
    raise RuntimeError(
        "a position term has no second derivative at lengths that it takes in blocks; use shorter inputs"
    )


_TYPES: dict[Any, str] = {
    **{Tensor | None: "Tensor?", list[Tensor]: "Tensor[]", list[Tensor | None]: "Tensor?[]"},
    **{int: "SymInt", list[int]: "SymInt[]", bool: "bool", list[bool]: "bool[]"},
    **{float: "float", float | None: "float?", str: "str"},
}
_SCHEMA = ", ".join(f"{_TYPES[kind]} {name}" for name, kind in Arguments.__annotations__.items())
_library = torch.library.Library("attnlayers", "FRAGMENT")
_library.define(f"_row_blocks({_SCHEMA}) -> (Tensor, Tensor, Tensor)", tags=(torch.Tag.nondeterministic_seeded,))
_library.define(f"_row_blocks_backward(Tensor d_out, Tensor d_lse, Tensor seed, bool[] wanted, {_SCHEMA}) -> Tensor[]")
_library.impl("_row_blocks", _forward, "CompositeExplicitAutograd")
_library.impl("_row_blocks_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("attnlayers::_row_blocks", _results, lib=_library)
torch.library.register_fake("attnlayers::_row_blocks_backward", _fake_backward, lib=_library)
torch.library.register_autograd("attnlayers::_row_blocks", _differentiate, setup_context=_save, lib=_library)
torch.library.register_autograd("attnlayers::_row_blocks_backward", _refuse_second_derivative, lib=_library)

"""Both passes of a family, for tensors of any strides."""

from collections.abc import Sequence
from functools import partial
from itertools import compress, count
from operator import is_not
from typing import Any

import torch
from torch import Tensor

from ...operands import TENSORS, BackwardPass, ForwardPass, InputGradients, Operands, Results, Upstream
from ..jit.toolchain import architecture_of
from .backward import Backward
from .decode import may_be_latent
from .family import Family
from .forward import Forward, ForwardChoice, forward_operands
from .tensors import Buffer, readable, saved_floats, with_aligned_rows


def _has_copies(given: Sequence[Any], used: Sequence[Any]) -> bool:
    return any(given[at].data_ptr() != used[at].data_ptr() for at in compress(count(), map(is_not, given, used)))


def forward_pass(family: Family, like: Operands, return_lse: bool, saves: bool) -> ForwardPass:
    if not may_be_latent(like):
        return _forward_pass(family, like, return_lse, saves)
    scalars, by_sharing = like[TENSORS:], {}

    def run(tensors: Sequence[Any]) -> Results:
        """No layout says whether two tensors are the same memory."""
        if (shares := tensors[1].data_ptr() == tensors[2].data_ptr()) not in by_sharing:
            by_sharing[shares] = _forward_pass(family, Operands.of(tensors, scalars), return_lse, saves)
        return by_sharing[shares](tensors)

    return run


def _forward_pass(family: Family, like: Operands, return_lse: bool, saves: bool) -> ForwardPass:
    used = forward_operands(like)
    run = Forward(family, architecture_of(like.query.get_device()), like, used, return_lse, saves).run
    if used is like or not _has_copies(like[:TENSORS], used[:TENSORS]):
        return run
    with_tensors = partial(Operands.of, scalars=like[TENSORS:])
    return lambda tensors: run(forward_operands(with_tensors(tensors)))


def _readable(results: Results, upstream: Upstream) -> tuple[Results, Upstream]:
    grad_out, grad_lse, *wanted = upstream
    upstream = Upstream(with_aligned_rows(grad_out), None if grad_lse is None else grad_lse.contiguous(), *wanted)
    return results._replace(out=with_aligned_rows(results.out)), upstream


def backward_pass(family: Family, like: Operands, results: Results, upstream: Upstream) -> BackwardPass:
    used, (used_results, used_upstream) = readable(like), _readable(results, upstream)
    with_tensors = partial(Operands.of, scalars=like[TENSORS:])
    run = Backward(family, architecture_of(like.query.get_device()), like, used, used_results.out, used_upstream).run
    given = (*like[:TENSORS], results.out, *upstream[:2])
    if not _has_copies(given, (*used[:TENSORS], used_results.out, *used_upstream[:2])):
        return run

    def run_on_copies(tensors: Sequence[Any], results: Results, upstream: Upstream) -> InputGradients:
        return run(readable(with_tensors(tensors)), *_readable(results, upstream))

    return run_on_copies


def describe(family: Family, operands: Operands, saves: bool) -> str:
    architecture = architecture_of(operands.query.get_device())
    return str(ForwardChoice(family, architecture, operands, forward_operands(operands), saves))


def empty_results(operands: Operands) -> Results:
    """Tensors like those of a forward pass, for a compiler."""
    query, value_dim = operands.query, operands.value.shape[3]
    lse = query.new_empty(query.shape[:3], dtype=torch.float32)
    saved = query.new_empty(saved_floats(query, value_dim), dtype=torch.float32)
    return Results(empty_like(query, value_dim), lse, saved, query.new_empty(1, dtype=torch.int64))


def empty_like(tensor: Tensor, dim: int) -> Tensor:
    """Laid out as the output or a gradient is."""
    shape, strides, _ = Buffer.like(tensor, dim)
    return tensor.new_empty_strided(shape, strides)

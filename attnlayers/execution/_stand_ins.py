"""What some modules hold in place of their parameters while a graph of them is captured."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from .._autocast import is_autocast_on
from .._torch_private import copy_each, tensor_tables

# Autocast narrows every parameter of these.
_NARROWED = nn.Linear, nn.Conv1d, nn.Conv2d, nn.MultiheadAttention


@contextlib.contextmanager
def with_stand_ins(modules: Sequence[nn.Module], learned: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Gives those of `learned`. New leaves keep the real ones' hooks, and DDP's hold on a stream, out of the graph.

    Autocast would spend a launch on each weight, and another on its gradient, so they are cast here all at once.
    """
    held = [
        (module, name, weight)
        for module in modules
        for name, weight in tensor_tables(module)[0].items()
        if weight is not None
    ]
    wide = {id(weight) for module, _, weight in held if not isinstance(module, _NARROWED) or not _is_narrowed(weight)}
    cast = {id(weight): weight.detach() for _, _, weight in held if id(weight) not in wide}
    narrow = {key: torch.empty_like(weight, dtype=torch.bfloat16) for key, weight in cast.items()}
    copy_each(list(narrow.values()), list(cast.values()))
    stand_ins = {key: nn.Parameter(tensor, False) for key, tensor in narrow.items()}
    stand_ins |= {id(weight): nn.Parameter(narrow.get(id(weight), weight.detach())) for weight in learned}
    held = [entry for entry in held if id(entry[2]) in stand_ins]
    try:
        for module, name, weight in held:
            tensor_tables(module)[0][name] = stand_ins[id(weight)]
        yield [stand_ins[id(weight)] for weight in learned]
    finally:
        for module, name, weight in held:
            tensor_tables(module)[0][name] = weight  # under `functional_call` it is a plain tensor


def _is_narrowed(weight: Tensor) -> bool:
    """Not under float16 autocast, which NeMo's attention leaves for bfloat16."""
    kind = weight.device.type
    return weight.dtype == torch.float32 and is_autocast_on(kind) and torch.get_autocast_dtype(kind) == torch.bfloat16


def copy_by_dtype(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Tensors share launches only with others of the same dtypes."""
    groups = defaultdict(list)
    for target, source in zip(targets, sources, strict=True):
        groups[target.dtype, source.dtype].append((target, source))
    for pairs in groups.values():
        copy_each(*zip(*pairs, strict=True))

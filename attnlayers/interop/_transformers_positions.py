"""Sequences that `position_ids` pack into a batch of 1: a return to the smallest position starts a new one.

transformers gives its mask builders no positions, so hooks on the module that calls a builder bring them there.
"""

import inspect
import threading
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._torch_private import never_compiled_alone
from ._family import RUNNER


class _Pass(threading.local):
    """What this thread's hooked module was called with. Its config tells its masks from those of models inside it."""

    def __init__(self) -> None:
        # In a dict, since torch.compile loses writes to a thread-local's attributes.
        self.noted: dict[str, Any] = {"config": None, "arguments": {}, "packs": False}


_current = _Pass()


@never_compiled_alone  # a second compiled frame ends a strict export
def note_positions(names: tuple[str, ...], module: Any, args: tuple, kwargs: dict[str, Any]) -> None:
    """`names` are those of the module's positional arguments."""
    positional = {names[index]: value for index, value in enumerate(args[: len(names)])}
    packs = not torch.compiler.is_compiling() and any(RUNNER in vars(child) for child in module.children())
    _current.noted.update(config=module.config, arguments={**positional, **kwargs}, packs=packs)


@never_compiled_alone
def forget_positions(module: Any, args: Any, output: Any) -> None:
    _current.noted.update(config=None, arguments={})


def is_packed_later(config: Any) -> bool:
    """Whether the mask now being built goes to an optimised stack, which has the pass's one look at the padding."""
    return _current.noted["packs"] and _current.noted["config"] is config


def positions_for(config: Any, q_len: int, is_causal: bool) -> tuple[Tensor | None, bool]:
    """The positions that may split the mask now being built, and whether that is known at all."""
    is_noted = config is not None and _current.noted["config"] is config
    arguments = _current.noted["arguments"] if is_noted else _arguments_of_caller(config)
    positions = arguments.get("position_ids")
    if not is_one_row(positions, q_len):
        # Beside three axes of rope there may be a row of text positions, which only the model can pick out.
        has_more_rows = isinstance(positions, Tensor) and positions.dim() == 3 and positions.shape[0] > 3
        return None, is_noted and not has_more_rows
    has_context = any(arguments[name] is not None for name in arguments if name.startswith(("encoder_", "cross_")))
    return positions if is_causal or not has_context else None, True


def _arguments_of_caller(config: Any) -> Mapping[str, Any]:
    """No hook has run if `forward` was called directly, or the model was pickled by release 0.1."""
    frame = None if torch.compiler.is_compiling() else inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "forward":
        frame = frame.f_back
    if frame is None or "position_ids" not in (names := frame.f_code.co_varnames[: frame.f_code.co_argcount]):
        return {}
    values = frame.f_locals
    return {name: values.get(name) for name in names} if getattr(values.get("self"), "config", 0) is config else {}


def may_attend_across(module: Any) -> bool:
    """Whether the module's keys may come from a second sequence, if it is not causal."""
    flags = ("is_decoder", "is_encoder_decoder", "add_cross_attention", "cross_attention_frequency")
    return "Cross" in type(module).__name__ or any(
        getattr(getattr(module, "config", None), flag, False) for flag in flags
    )


def is_one_row(position_ids: Any, q_len: int) -> bool:
    if not isinstance(position_ids, Tensor) or position_ids.dim() not in (1, 2):
        return False
    return position_ids.shape[-1] == q_len and (position_ids.dim() == 1 or position_ids.shape[0] == 1)


def restarts(position_ids: Tensor, past: int | Tensor) -> Tensor:
    """(Tq,): True where a sequence starts, other than the first, which goes on from the `past` cached tokens."""
    positions = position_ids.flatten()
    smallest = positions.min()
    if isinstance(past, Tensor) or past > 0:
        smallest = torch.minimum(smallest, (positions[0] - past).clamp(min=0))
    return (positions == smallest) & (torch.arange(positions.shape[0], device=positions.device) > 0)


def sequence_bounds(starts: Tensor) -> tuple[Tensor, Tensor]:
    """(1, Tq) each: where each query's sequence starts and ends. The host need not know how many there are."""
    sequence = starts.cumsum(0)
    lengths = torch.zeros_like(sequence).scatter_add(0, sequence, torch.ones_like(sequence))
    ends = lengths.cumsum(0)
    return (ends - lengths).gather(0, sequence)[None], ends.gather(0, sequence)[None]

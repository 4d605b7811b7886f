"""Undoing a load that failed half-way: torch loads key by key, and would leave a mixture of two models."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._torch_private import checkpoint_metadata, with_metadata


@contextlib.contextmanager
def restored_on_error(model: nn.Module) -> Iterator[None]:
    held = [
        (module, name, tensor, tensor.detach())
        for module in model.modules()
        for named in (module.named_parameters, module.named_buffers)
        for name, tensor in named(recurse=False, remove_duplicate=False)
    ]
    saved = {key: copied(tensor) for key, tensor in {id(tensor): tensor for _, _, tensor, _ in held}.items()}
    state = model.state_dict(keep_vars=True)
    entries = {key: saved[id(value)] if id(value) in saved else copied(value) for key, value in state.items()}
    try:
        yield
    except BaseException:
        # Only a load restores extra state. If it fails, it does so where the first did, with all before that restored.
        with contextlib.suppress(Exception):
            entries = {key: copied(value) for key, value in entries.items()}
            model.load_state_dict(with_metadata(entries, checkpoint_metadata(state)))
        # Loads may also rewrite values, and resize or replace tensors.
        for module, name, tensor, memory in held:
            if getattr(module, name, None) is not tensor:
                setattr(module, name, tensor)
            if tensor.shape != memory.shape or tensor.dtype != memory.dtype:
                tensor.data = memory
            with torch.no_grad(), contextlib.suppress(RuntimeError):  # what cannot be written to has not changed
                tensor.copy_(saved[id(tensor)])
        raise


def copied(value: Any) -> Any:
    """An entry of a `state_dict` that no later write reaches. Extra state may be any object."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    if type(value) is dict:
        return {key: copied(part) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(copied, value))
    try:
        return copy.deepcopy(value)
    except (TypeError, RuntimeError):  # a handle, such as a lock or a process group
        return value

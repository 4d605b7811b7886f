"""What the cache's tests share: a GPU's route on the CPU, and a count of launches."""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from attnlayers.cache import _kv_cache, _memory, _room, _source, _step, _storage, _track


@contextlib.contextmanager
def _answering(name, answer, modules):
    with contextlib.ExitStack() as stack:
        for module in modules:
            stack.enter_context(mock.patch.object(module, name, lambda tensor: answer))
        yield


def as_on_a_device(pretend=True):
    """The cache does not look at its lengths, as it cannot on an accelerator."""
    return _answering("is_readable", False, (_kv_cache, _memory, _storage, _track) if pretend else ())


def as_if_capturing():
    """The host behaves as in a capture, though the work runs."""
    return _answering("is_capturing", True, (_kv_cache, _memory, _room, _source, _step, _track))


class Launches(TorchDispatchMode):
    """Lists the operators that are no views."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view and func is not torch.ops.aten._unsafe_view.default:
            self.names.append(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))

"""What follows from a stack's modules as they are now. It is worked out again only when they change."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .._autocast import is_autocast_on
from .._torch_private import is_managed_by_fsdp
from ..backends._cutlass import CUTLASS
from ..layers._switch import Switchable
from . import _buckets
from ._adapter import Adapter
from ._watch import Watch

GRAPHS_OFF = "cuda_graphs is off"
_SKIPPING = ("cutlass", "cutlass_mma", "block_sparse")


class Survey:
    most_replayed = 0  # tokens in a call

    def __init__(self, adapter: Adapter, roots: Sequence[nn.Module]) -> None:
        self.watch = Watch(roots)
        modules, tensors = self.watch.modules, self.watch.tensors
        self.refusal = next(filter(None, map(adapter.part_refusal, modules)), None)
        is_sharded = any(map(is_managed_by_fsdp, modules))  # a block then gathers its own when it is called
        if not is_sharded and any(type(tensor) not in (Tensor, nn.Parameter) for tensor in tensors):
            self.refusal = self.refusal or "its weights are of a tensor subclass"
        if len({tensor.device for tensor in tensors}) != 1 or tensors[0].is_meta:
            self.refusal = self.refusal or "its weights are not on one real device"
        if self.refusal is not None:
            return
        self.convolutions, self.device = adapter.convolutions(modules), tensors[0].device
        dtype = next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), torch.float32)
        if dtype != torch.float64 and is_autocast_on(self.device.type):
            dtype = torch.get_autocast_dtype(self.device.type)
        backends = {module.backend for module in modules if isinstance(module, Switchable)}
        has_kernels = self.device.type == "cpu" or (dtype != torch.float64 and not CUTLASS.unavailable(self.device))
        self.skips_tiles = backends <= {*_SKIPPING, *["auto"] * has_kernels}
        self.graph_refusal = _graph_refusal(modules, backends)
        weights = sum(tensor.numel() for tensor in tensors)
        self.most_replayed = _buckets.most_host_limited(self.device, dtype.itemsize, weights, len(modules))

    def why_eager(self, tokens: int) -> str | None:
        if not self.most_replayed:
            return "graphs need CUDA"
        return self.graph_refusal or (
            "the host does not limit so large a batch" if tokens > self.most_replayed else None
        )


def _graph_refusal(modules: Sequence[nn.Module], backends: set[str]) -> str | None:
    if not backends <= {*_SKIPPING, "auto", "naive", "sdpa"}:
        return "a registered backend may do more than launch kernels"
    if "naive" in backends and torch.is_grad_enabled():
        return "its backend may be asked for second derivatives"
    for module in modules:
        is_checkpointed = module.training and getattr(module, "gradient_checkpointing", False)
        if torch.is_grad_enabled() and (is_checkpointed or type(module).__name__ == "CheckpointWrapper"):
            return "its blocks use activation checkpointing"
        if is_managed_by_fsdp(module):
            return "FSDP moves its weights"
    return None

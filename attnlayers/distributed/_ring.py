"""The ranks that share a sequence: which tokens each holds, and how they pass tensors on."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from .._checks import describe
from .._torch_private import assert_on_device
from ..masks._indices import is_readable

Group = dist.ProcessGroup | DeviceMesh


class Ring:
    """Of a sequence's 2N chunks, rank r of N holds r and 2N - 1 - r, so a causal mask gives all ranks equal work."""

    def __init__(self, group: Group) -> None:
        if isinstance(group, DeviceMesh):
            if group.ndim != 1:
                raise ValueError(f"group must be a 1-D mesh, such as mesh['cp'], got {group.ndim} dims")
            group = group.get_group()
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                "group must be a 1-D DeviceMesh or a ProcessGroup that holds this rank, such as "
                f"torch.distributed.group.WORLD after init_process_group; got {describe(group)}"
            )
        self.group: dist.ProcessGroup = group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Ring":
        return self  # a model's copy runs on the same ranks

    def chunks(self, length: int, rank: int) -> tuple[slice, slice]:
        """Where a rank's share of `length` tokens lies in the whole sequence."""
        half = length // 2
        first, second = rank * half, (2 * self.size - 1 - rank) * half
        return slice(first, first + half), slice(second, second + half)

    def check_shares(self, lengths: Sequence[int], traits: dict[str, Any], device: torch.device) -> None:
        """Every rank calls this before any tensor travels: a message of the wrong size would hang or leave garbage."""
        fingerprint = torch.full((1,), zlib.crc32(repr(traits).encode()), device=device)
        fingerprints = fingerprint.new_empty(self.size, 1)
        dist.all_gather(list(fingerprints), fingerprint, self.group)
        agree = (fingerprints == fingerprint).all()
        problem = f"every rank must pass the same {', '.join(traits)}"
        if not is_readable(agree):
            assert_on_device(agree, problem)
        elif not agree:
            raise ValueError(f"{problem}; rank {self.rank} has {traits}")
        if odd := [length for length in lengths if length % 2]:
            raise ValueError(f"a rank's share is two equal chunks, as shard_sequence cuts it, got length {odd[0]}")

    def pass_on(self, tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        """Starts sending to the next rank. The result waits for the previous rank's tensors, and returns them."""
        if self.size == 1 or not tensors:
            return lambda: list(tensors)
        following, previous = (dist.get_global_rank(self.group, (self.rank + step) % self.size) for step in (1, -1))
        received = [tensor.new_empty(tensor.shape) for tensor in tensors]
        # NCCL matches messages by their order and gloo by their tags. In one batch, no send waits for a later receive.
        operations = []
        for tag, (tensor, buffer) in enumerate(zip(tensors, received, strict=True)):
            operations.append(dist.P2POp(dist.isend, tensor.contiguous(), following, self.group, tag))
            operations.append(dist.P2POp(dist.irecv, buffer, previous, self.group, tag))
        requests = dist.batch_isend_irecv(operations)

        def wait() -> list[Tensor]:
            while requests:
                requests.pop().wait()
            operations.clear()  # they kept the sent tensors alive
            return received

        return wait

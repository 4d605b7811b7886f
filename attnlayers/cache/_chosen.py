"""The samples of a selection."""

import torch
from torch import Tensor

from ._kept import stored


class Chosen:
    """Their indices on the host, and as (B, 1) on each device, at addresses that a graph may hold."""

    def __init__(self, samples: list[int], devices: list[torch.device]) -> None:
        self.on_host = stored(None, torch.tensor(samples, dtype=torch.int64, device="cpu"))
        self.on = {device: stored(None, self.on_host.to(device).unsqueeze(1)) for device in dict.fromkeys(devices)}
        self.most = max(samples, default=-1)

    def become(self, other: "Chosen") -> None:
        self.on_host.copy_(other.on_host)
        self.most = other.most
        for device, samples in self.on.items():
            samples.copy_(other.on[device])

    def among(self, lengths: Tensor) -> Tensor:
        """Their (B, 1) indices into a track's `lengths`."""
        if self.most >= lengths.shape[0] or lengths.device not in self.on:
            raise ValueError(f"this selection is out of date, since the cache now holds {lengths.shape[0]} samples")
        return self.on[lengths.device]

    def spread(self, values: Tensor | int, others: Tensor) -> Tensor:
        """On the host, `others` with `values` for these samples."""
        values = values if isinstance(values, Tensor) else torch.full_like(self.on_host, values)
        return others.index_put((self.on_host,), values.to(others.dtype))

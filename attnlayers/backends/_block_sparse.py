"""Computes only the blocks that the mask leaves visible, with each device's own kernels."""

import torch

from ._ascend import Ascend
from ._cpu_tiles import CpuTiles
from ._cutlass import CUTLASS
from ._plans import Plan, Planner, plan_of
from ._spec import Spec

_BY_DEVICE: dict[str, Planner] = {"cpu": CpuTiles("cpu"), "cuda": CUTLASS, "npu": Ascend("ascend")}


class BlockSparseBackend(Planner):
    def takes(self, feature: str) -> bool:
        return True  # the device's own backend decides

    def unavailable(self, device: torch.device) -> list[str]:
        if device.type not in _BY_DEVICE:
            return [f"device: it runs on {', '.join(_BY_DEVICE)}, got {device.type}"]
        return _BY_DEVICE[device.type].unavailable(device)

    def plan(self, spec: Spec) -> Plan | list[str]:
        kind = spec.device.type
        return plan_of(_BY_DEVICE[kind], spec) if kind in _BY_DEVICE else self.unavailable(spec.device)


BLOCK_SPARSE = BlockSparseBackend()

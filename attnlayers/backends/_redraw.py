"""Keeps dropout's draw the same in forward and backward under torch.compile's activation memory budget.

With a budget below 1, the compiler recomputes random ops for backward. It restores the generator first only for ops
inside a checkpoint, and only if inductor has not replaced them with its own, as it does `dropout` and `rand`.
"""

import math

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .._torch_private import activation_memory_budget
from ._base import AttentionCall
from ._plans import Outputs, Plan


def may_redraw(call: AttentionCall) -> bool:
    if not (call.dropout_p > 0 and torch.compiler.is_compiling() and call.requires_grad):
        return False
    return activation_memory_budget() < 1


def run(plan: Plan, call: AttentionCall) -> Outputs:
    if not may_redraw(call):
        return plan.run(call)

    def tensors_of_run() -> list[Tensor]:
        return [tensor for tensor in plan.run(call) if tensor is not None]

    tensors = checkpoint(tensors_of_run, use_reentrant=False)
    return tensors[0], tensors[1] if call.return_lse else None


def repeatable_dropout(weights: Tensor, rate: float) -> Tensor:
    # Inductor leaves Poisson draws to torch's generator, and one with mean -log(rate) is 0 with probability `rate`.
    mean = torch.full_like(weights, -math.log(rate), dtype=torch.float32)
    return torch.where(torch.poisson(mean) > 0, weights / (1 - rate), 0)

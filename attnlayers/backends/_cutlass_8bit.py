"""Our Hopper forward kernel with both products in 8 bits."""

import torch

from ..kernels.cuda.attention import passes
from ..kernels.cuda.attention.hopper.quantised import forward
from ..kernels.cuda.attention.hopper.quantised.programs import MAX_DIM
from ..kernels.operands import ForwardPass, Operands, Results
from ._base import AttentionCall, UnsupportedError
from ._cutlass import CUTLASS, card_architecture, size_refusals
from ._kernels import KernelPlan, Kernels
from ._plans import Plan
from ._spec import Spec

_NO_GRADIENTS = "gradients: it has no backward pass, so call it under torch.no_grad()"


class Cutlass8Bit(Kernels):
    native = ("return_lse",)

    def unavailable(self, device: torch.device) -> list[str]:
        reasons = CUTLASS.unavailable(device)
        if not reasons and (found := card_architecture(device.index)) != forward.ARCHITECTURE:
            return [f"device: it needs a Hopper GPU, of compute capability 9.0, got {found / 10}"]
        return reasons

    def plan(self, spec: Spec) -> Plan | list[str]:
        reasons = self.unavailable(spec.device)
        if spec.dtype not in (torch.float16, torch.bfloat16):
            reasons.append(f"dtype: it takes float16 and bfloat16, got {spec.dtype}")
        if spec.head_dim > MAX_DIM or spec.value_dim > MAX_DIM:
            reasons.append(f"head dim: it takes up to {MAX_DIM}, got {spec.head_dim} and {spec.value_dim}")
        return reasons if reasons else _Plan8Bit(self)

    def empty_results(self, operands: Operands) -> Results:
        return passes.empty_results(operands)


class _Plan8Bit(KernelPlan):
    def refusals(self, call: AttentionCall) -> list[str]:
        reasons = size_refusals(call) + [_NO_GRADIENTS] * call.requires_grad
        if call._mask.dense is not None:
            reasons.append(
                "mask: it takes no bool tensor, and no union that needs one, which would not show the padding"
            )
        return reasons

    def forward_pass(self, like: Operands, return_lse: bool, saves: bool) -> ForwardPass:
        if saves:  # an exported program decides that when it runs
            raise UnsupportedError(f"backend 'cutlass_8bit' cannot run this call:\n  - {_NO_GRADIENTS}")
        return forward.Forward(like, return_lse).run

    def kernel(self, call: AttentionCall) -> str:
        return forward.describe(self.operands(call))


CUTLASS_8BIT = Cutlass8Bit("cutlass_8bit")

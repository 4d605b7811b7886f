"""Our fused CUDA kernels."""

import functools
import operator
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from .._torch_private import constant_when_compiled
from ..kernels.cuda.attention import decode, passes
from ..kernels.cuda.attention.families import FAMILIES, MMA, family_for
from ..kernels.cuda.attention.family import Family
from ..kernels.cuda.attention.geometry import MAX_LENGTH
from ..kernels.cuda.attention.variants import MAX_HEAD_DIM, MAX_VECTOR_TERM_DIM, NARROW_DIM
from ..kernels.cuda.jit.toolchain import ToolchainError, architecture_of, check_compiles_for
from ..kernels.operands import PAGE_PIECE, TERM, VECTORS, BackwardPass, ForwardPass, Operands, Results, Upstream
from ._base import AttentionCall
from ._kernels import KernelPlan, Kernels, SizedPlan
from ._plans import Plan
from ._spec import Spec
from ._stored import Stored


def _card_problem(index: int | None) -> str | None:
    if not torch.cuda.is_available():
        return "device: torch sees no CUDA GPU"
    if torch.version.hip or torch.cuda.get_device_capability(index)[0] < 8:
        name = torch.cuda.get_device_name(index)
        return f"device: the kernels need an NVIDIA GPU of compute capability 8.0 or later, got {name}"
    return None


@functools.cache
def _toolchain_problem(index: int) -> str | None:
    try:
        check_compiles_for(index)
    except ToolchainError as error:
        return str(error)
    return None


@constant_when_compiled
def _problem(index: int | None) -> str | None:
    return _card_problem(index) or _toolchain_problem(torch.cuda.current_device() if index is None else index)


@functools.cache
def _warn_once(index: int) -> None:
    if _card_problem(index) is None and (problem := _toolchain_problem(index)) is not None:
        warnings.warn(f"attnlayers uses torch's SDPA in place of its own kernels, since {problem}", stacklevel=1)


@constant_when_compiled
def warn_if_not_installed(index: int) -> None:
    """For `auto`, which would else pass the kernels over without a word."""
    _warn_once(index)


@constant_when_compiled
def card_architecture(index: int | None) -> int:
    return architecture_of(torch.cuda.current_device() if index is None else index)


class Cutlass(Kernels):
    native = ("return_lse", "softcap", "sinks", "dropout_p", "bias", "scalar_term", "vector_term", "stored_keys")
    keeps_output = True

    def __init__(self, name: str, families: Sequence[Family]) -> None:
        super().__init__(name)
        self.families = families

    def unavailable(self, device: torch.device) -> list[str]:
        if device.type != "cuda":
            return [f"device: the kernels need an NVIDIA GPU, got {device.type}"]
        problem = _problem(device.index)
        return [] if problem is None else [problem]

    def plan(self, spec: Spec) -> Plan | list[str]:
        reasons = self.unavailable(spec.device)
        if spec.dtype == torch.float64:
            reasons.append("dtype: it takes float16, bfloat16 and float32, got torch.float64")
        widest = NARROW_DIM if spec.dtype == torch.float32 else MAX_HEAD_DIM
        if spec.head_dim > widest or spec.value_dim > widest:
            reasons.append(
                f"head dim: it takes up to {MAX_HEAD_DIM}, and {NARROW_DIM} in float32; "
                f"got {spec.head_dim} and {spec.value_dim}"
            )
        if "vector_term" in spec.features and max(spec.head_dim, spec.value_dim) > MAX_VECTOR_TERM_DIM:
            reasons.append(f"head dim: it computes RelativeKeys up to {MAX_VECTOR_TERM_DIM}")
        return reasons if reasons else _CutlassPlan(self, spec)

    def empty_results(self, operands: Operands) -> Results:
        return passes.empty_results(operands)

    def empty_gradient(self, of: Tensor) -> Tensor:
        return passes.empty_like(of, of.shape[3])


class _CutlassPlan(KernelPlan):
    def __init__(self, kernels: Cutlass, spec: Spec) -> None:
        self.kernels, self.families, self.spec = kernels, kernels.families, spec

    @functools.cached_property
    def _family(self) -> Family:
        """Not asked for before a call runs, since a compiler may trace for a card that is elsewhere."""
        return family_for(architecture_of(self.spec.device.index), self.spec.dtype, self.families)

    def sized_for(self, call: AttentionCall, tensors: Sequence[Tensor | None]) -> SizedPlan | None:
        operands = self.operands(call)
        is_cast = any(map(operator.is_not, operands, tensors[:TERM]))
        return None if is_cast else SizedPlan(self, operands, call.return_lse, call.requires_grad)

    def refusals(self, call: AttentionCall) -> list[str]:
        if reasons := size_refusals(call):
            return reasons
        if (term := call._term) is not None:
            if term.table.shape[1] > MAX_LENGTH or (term.table.dtype == torch.float64):
                return ["bias: a position term's table must have under 2^30 entries of at most 32 bits"]
            if term.kind == VECTORS and abs(term.scale) > 2**30 * (abs(call._scoring.factor) or 1):
                return ["scale: a position term's is taken in units of the call's, and would overflow"]
        return [] if call._stored is None else _reasons_to_gather(call, call._stored)

    def forward_pass(self, like: Operands, return_lse: bool, saves: bool) -> ForwardPass:
        return passes.forward_pass(self._family, like, return_lse, saves)

    def backward_pass(self, like: Operands, results: Results, upstream: Upstream) -> BackwardPass:
        return passes.backward_pass(self._family, like, results, upstream)

    def kernel(self, call: AttentionCall) -> str:
        return passes.describe(self._family, self.operands(call), call.requires_grad)


def size_refusals(call: AttentionCall) -> list[str]:
    batch, heads, q_len, _ = call.query.shape
    lengths = q_len + call.key.shape[2]
    if lengths > MAX_LENGTH or batch * heads * (lengths + 1024) > 16 * MAX_LENGTH:
        return ["size: Tq + Tk must stay below 2^30, and batch × heads × (Tq + Tk + 1024) below 2^34"]
    return []


def _reasons_to_gather(call: AttentionCall, stored: Stored) -> list[str]:
    pools, table = (stored.key, stored.value), stored.page_table
    if call.dropout_p or call.requires_grad or (torch.is_grad_enabled() and any(t.requires_grad for t in pools)):
        return ["stored keys: it reads them only without gradients and dropout"]
    if any(pool.shape[3] * pool.element_size() % 16 for pool in pools):
        return ["stored keys: their rows must be whole pieces of 16 bytes"]
    if table is not None and table.shape[1] > 1 and stored.key.shape[2] % PAGE_PIECE:
        return [f"stored keys: the page size must be a multiple of {PAGE_PIECE}"]
    if stored.key_scale is not None and not decode.can_decode(call._operands()):
        return ["stored keys: it reads int8 only in decoding"]
    return []


CUTLASS, CUTLASS_MMA = Cutlass("cutlass", FAMILIES), Cutlass("cutlass_mma", [MMA])

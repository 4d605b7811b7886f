"""torch's scaled_dot_product_attention, given only calls that it gets right."""

import threading
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .._checks import surely
from ..kernels.bias_levels import row_levels
from ._base import AttentionCall
from ._plans import Plan, Planner
from ._redraw import may_redraw
from ._repeated import repeated
from ._spec import Spec, is_flash_enabled

_MAX_GRID = 65535  # the CUDA kernels put batch and heads on grid axes of this size
_ALIGNMENT = 8  # elements; their loads are 16 bytes wide
_KERNEL_FLAGS = threading.Lock()  # torch's kernel switches are shared by all threads
_CPU_FLASH_TAKES_GQA = torch.__version__ >= "2.9"


class _Options(NamedTuple):
    dropout_p: float
    is_causal: bool
    scale: float
    cudnn: bool
    fused_only: bool


class Sdpa(Planner, Plan):
    native = ("dropout_p", "bias", "torch.func", "forward-mode")

    def __init__(self, *, allow_cudnn: bool) -> None:
        self.allow_cudnn = allow_cudnn

    def plan(self, spec: Spec) -> Plan:
        return self

    sized_for = repeated

    def refusals(self, call: AttentionCall) -> list[str]:
        if may_redraw(call) and (not call.query.is_cuda or call.query.dtype == torch.float64):
            return [
                "dropout_p: with activation_memory_budget below 1, torch.compile would draw it again for backward, "
                "since torch's SDPA has no fused dropout on this device or in this dtype"
            ]
        return []

    def run(self, call: AttentionCall) -> tuple[Tensor, None]:
        query, key, value = call.zero_padded()
        is_causal, attn_mask, sees_a_key = _translate_mask(call, query.dtype)
        options = _Options(call.dropout_p, is_causal, call.scale, self._uses_cudnn(call), may_redraw(call))
        run = _run_on_cuda if query.is_cuda else _run_on_cpu if query.is_cpu else _sdpa
        out = run(query, key, value, attn_mask, options)
        if out.shape[3] != value.shape[3]:
            out = out[..., : value.shape[3]].contiguous()
        return out if sees_a_key is None else torch.where(sees_a_key, out, 0), None

    def kernel(self, call: AttentionCall) -> str:
        without = call.query.is_cuda and not self._uses_cudnn(call)
        return "scaled_dot_product_attention" + (", without cuDNN" if without else "")

    def _uses_cudnn(self, call: AttentionCall) -> bool:
        # cuDNN's backward gives NaN on rows whose scores are all far below zero.
        # Its dropout is out too: a checkpoint may run forward without gradients, then with, and needs one draw.
        return self.allow_cudnn and not call.requires_grad and not call.dropout_p


class StandardSdpa(Sdpa):
    """For a program that runs without us, so without the ways around torch's kernels."""

    def run(self, call: AttentionCall) -> tuple[Tensor, None]:
        query, key, value = call.zero_padded()
        is_causal, attn_mask, sees_a_key = _translate_mask(call, query.dtype)
        if query.shape[1] != key.shape[1]:
            key, value = _repeated(key, value, query.shape[1])
        if attn_mask is not None:  # ONNX's own operator broadcasts no other dims than the batch and the heads
            attn_mask = attn_mask.expand(-1, -1, query.shape[2], key.shape[2])
        out = F.scaled_dot_product_attention(query, key, value, attn_mask, call.dropout_p, is_causal, scale=call.scale)
        return out if sees_a_key is None else torch.where(sees_a_key, out, 0), None


def needs_mask_tensor(call: AttentionCall) -> bool:
    """Whether `is_causal` alone cannot say what is visible."""
    mask = call._mask
    if call.bias is not None or not mask.is_band() or mask.min_diagonal is not None:
        return True
    return _hides_later_keys(call) and not surely(mask.max_diagonal == 0)


def mask_tensor_size(call: AttentionCall) -> int:
    """How many elements the `attn_mask` has that SDPA is given."""
    if not needs_mask_tensor(call):
        return 0
    mask, (batch, heads, q_len, _), k_len = call._mask, call.query.shape, call.key.shape[2]
    shapes: list[tuple[int, ...]] = [tuple(plane.shape) for plane in (call.bias, mask.dense) if plane is not None]
    shapes += [(bound.shape[-2], 1, q_len, k_len) for bound in mask.rows if bound is not None]
    if mask.min_diagonal is not None or mask.max_diagonal is not None:
        shapes.append((1, 1, q_len, k_len))
    if mask.blocks is not None:
        shapes.append((*mask.blocks.layout.shape[:2], q_len, k_len))
    if not mask.keys.is_open():
        shapes.append((batch, 1, 1, k_len))
    if not mask.queries.is_open():
        shapes.append((batch, 1, q_len, 1))
    count = 1
    for dim, size in enumerate((batch, heads, q_len, k_len)):
        if not all(surely(shape[dim] == 1) for shape in shapes):
            count *= size
    return count


def holds_scores_on_cpu(call: AttentionCall) -> bool:
    """Whether torch takes its math kernel, for a reason that `_run_on_cpu` cannot remove."""
    learns_bias = call.requires_grad and call.bias is not None and call.bias.requires_grad
    return call.dropout_p > 0 or learns_bias or not is_flash_enabled()


def _hides_later_keys(call: AttentionCall) -> bool:
    last = call._mask.max_diagonal
    return last is not None and not surely(last >= call.key.shape[2] - 1)


def _translate_mask(call: AttentionCall, dtype: torch.dtype) -> tuple[bool, Tensor | None, Tensor | None]:
    """SDPA's `is_causal` and `attn_mask`, and which rows of its output to keep."""
    if not needs_mask_tensor(call):
        return _hides_later_keys(call), None, None
    visible = call.visible()
    assert visible is not None
    # A row that sees nothing is computed as if it saw everything, then zeroed.
    sees_a_key = visible.any(-1, keepdim=True)
    hidden_score = torch.where(sees_a_key, -torch.inf, 0.0).to(dtype)
    if call.bias is None:
        return False, torch.where(visible, 0, hidden_score), sees_a_key
    if call.bias.shape[3] == 1:
        # Constant along the row, so its gradient is exactly 0; the kernels would sum their rounding errors instead.
        return False, torch.where(visible, (call.bias - call.bias).to(dtype), hidden_score), sees_a_key
    # Softmax ignores a shift of the row. With its maximum at 0, the bias survives the cast to the query's dtype,
    # and the LSE that the kernels keep for backward does not round away.
    bias = torch.where(visible, call.bias, -torch.inf)
    bias = bias - row_levels(bias, None).to(torch.promote_types(bias.dtype, dtype))
    return False, torch.where(visible, bias.to(dtype), hidden_score), sees_a_key


def _sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: _Options) -> Tensor:
    arguments = (query, key, value, mask, options.dropout_p, options.is_causal)
    if query.shape[1] == key.shape[1]:  # a branch, since enable_gqa takes no symbolic bool
        return F.scaled_dot_product_attention(*arguments, scale=options.scale)
    return F.scaled_dot_product_attention(*arguments, scale=options.scale, enable_gqa=True)


def _repeated(key: Tensor, value: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    group = int(heads // key.shape[1])
    return key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)


def _run_on_cpu(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: _Options) -> Tensor:
    """The fused kernel needs one head dim, with a stride of 1. Without that, torch would take the quadratic one."""
    if not _CPU_FLASH_TAKES_GQA and query.shape[1] != key.shape[1]:
        key, value = _repeated(key, value, query.shape[1])
    width = max(query.shape[3], value.shape[3])
    return _sdpa(_dense_rows(query, width), _dense_rows(key, width), _dense_rows(value, width), mask, options)


def _dense_rows(tensor: Tensor, width: int) -> Tensor:
    if tensor.shape[3] != width:
        tensor = F.pad(tensor, (0, width - tensor.shape[3]))
    # `contiguous` would leave the stride of a dim of size 1 as it is.
    return tensor if tensor.stride(3) == 1 else tensor.clone(memory_format=torch.contiguous_format)


def _aligned(tensor: Tensor) -> Tensor:
    """The tensor with its last dim padded to whole 16-byte loads, each of them aligned."""
    if padding := -tensor.shape[3] % _ALIGNMENT:
        tensor = F.pad(tensor, (0, padding))
    strides = tensor.stride()
    if strides[3] == 1 and all(s != 0 and s % _ALIGNMENT == 0 for s in strides[:3]):
        if torch.compiler.is_compiling():
            return tensor.clone()  # a graph cannot see the offset; inductor drops the copies that change nothing
        if tensor.storage_offset() % _ALIGNMENT == 0:
            return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _run_on_cuda(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: _Options) -> Tensor:
    heads, k_len, value_dim = query.shape[1], key.shape[2], value.shape[3]
    flash_fits = mask is None and query.element_size() == 2 and value_dim == query.shape[3]
    flash_fits = flash_fits and (not options.is_causal or query.shape[2] == k_len)
    if heads != key.shape[1] and (not flash_fits or heads > _MAX_GRID):
        # The memory-efficient kernel has no GQA, and torch would take the quadratic one.
        key, value = _repeated(key, value, heads)
    query, key, value = _aligned(query), _aligned(key), _aligned(value)
    if mask is not None:
        if mask.requires_grad and not query.requires_grad:
            query = query + mask.flatten()[:0].sum()  # else the kernel does not keep the LSE that its backward needs
        mask = _aligned(mask.expand(-1, -1, -1, k_len))[..., :k_len]
    return _run_within_grid(query, key, value, mask, options)


def _run_within_grid(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: _Options) -> Tensor:
    for dim in (0, 1):
        if query.shape[dim] > _MAX_GRID:
            queries, keys, values = (tensor.split(_MAX_GRID, dim) for tensor in (query, key, value))
            masks = [mask] * len(queries) if mask is None or mask.shape[dim] == 1 else mask.split(_MAX_GRID, dim)
            parts = zip(queries, keys, values, masks, strict=True)
            return torch.cat([_run_within_grid(*part, options) for part in parts], dim)
    if options.cudnn:
        return _sdpa(query, key, value, mask, options)
    if torch.compiler.is_compiling():
        fused = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
        with sdpa_kernel(fused if options.fused_only else [*fused, SDPBackend.MATH]):
            return _sdpa(query, key, value, mask, options)
    with _KERNEL_FLAGS:
        was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
        torch.backends.cuda.enable_cudnn_sdp(False)
        try:
            return _sdpa(query, key, value, mask, options)
        finally:
            torch.backends.cuda.enable_cudnn_sdp(was_enabled)

"""The experts of transformers' mixtures, whose weights are stacked in 3-D parameters."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._checks import describe
from .._torch_private import has_checkpoint_hooks
from ..kernels.int8.operators import int8_grouped
from ..kernels.int8.portable import check_in_features
from ._module import Int8Module, Outliers, checked_input
from ._peft import watch_for_adapters
from ._weights import FLOAT_DTYPES, check_finite, quantized

# A scale's key must not contain its weight's, or transformers would split and rename it as it does the weight.
SCALES = {"gate_up_proj": "up_scale", "up_proj": "up_scale", "down_proj": "down_scale"}


def is_experts(module: Any) -> bool:
    """Float ones that follow transformers' experts interface, which says all that their forward does."""
    marks = "has_gate", "is_transposed", "_apply_gate"
    return not isinstance(module, Int8Experts) and all(hasattr(module, mark) for mark in marks)


def projections(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def why_not_plain_experts(experts: Any) -> str | None:
    code = getattr(type(experts).forward, "__code__", None)
    if "forward" in vars(experts) or code is None or not code.co_filename.endswith("moe.py"):
        return "it has a forward of its own"
    if getattr(experts, "_is_expert_parallel", False):
        return "it is split among devices"
    weights = [getattr(experts, name, None) for name in projections(experts)]
    if any(type(each) is not nn.Parameter or each.dtype not in FLOAT_DTYPES or each.dim() != 3 for each in weights):
        return "its weights are not plain float parameters"
    return "it has state_dict hooks" if has_checkpoint_hooks(experts) else None


class Int8Experts(Int8Module):
    """It keeps the float module's biases, activation and attributes. The weights are (experts, out, in)."""

    _FROZEN = (*SCALES, *SCALES.values())
    has_gate: bool
    has_bias: bool
    is_transposed: bool  # whether the float weights were (experts, in, out)
    act_fn: Callable[[Tensor], Tensor]
    down_proj: nn.Parameter

    def __init__(self, experts: Any, *, threshold: float | None, outliers: Outliers) -> None:
        super().__init__()
        watch_for_adapters()
        vars(self).update({name: value for name, value in vars(experts).items() if name not in vars(self)})
        self._kind = type(experts)
        self._threshold, self._outliers = threshold, outliers
        for name, member in (*experts.named_children(), *experts.named_parameters(recurse=False)):
            if name not in projections(experts):
                setattr(self, name, member)
        self._float_shapes = {name: getattr(experts, name).shape for name in projections(experts)}
        kept = experts.state_dict()
        for name, buffer in experts.named_buffers(recurse=False):
            self.register_buffer(name, buffer, persistent=name in kept)
        for name in projections(experts):
            values, scale = self.own_format(name, getattr(experts, name))
            check_in_features(values.shape[2])
            setattr(self, name, nn.Parameter(values, requires_grad=False))
            self.register_buffer(SCALES[name], scale)
        self.train(experts.training)

    def own_format(self, name: str, weight: Tensor) -> tuple[Tensor, Tensor]:
        """From a float weight as the replaced module has it."""
        weight = weight.detach().mT if self.is_transposed else weight.detach()
        values, scale = quantized(weight.flatten(0, 1), name)
        return values.view(weight.shape), scale.view(weight.shape[:2])

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """(tokens, width), and each token's (tokens, k) experts and their weights. An unknown expert adds nothing."""
        kind: Any = self._kind
        (up, down), count = projections(self), self.down_proj.shape[0]
        experts, order = top_k_index.flatten().sort(stable=True)
        ends = torch.searchsorted(experts, torch.arange(count, device=experts.device), right=True, out_int32=True)
        known = experts.clamp(0, count - 1)
        x = self._project(up, hidden_states[order // top_k_index.shape[-1]], ends, known)
        x = self._project(down, kind._apply_gate(self, x) if self.has_gate else self.act_fn(x), ends, known)
        if getattr(self, "has_post_expert_norm", False):
            x = kind._apply_post_expert_norm(self, x, known)
        x = torch.empty_like(x).index_copy(0, order, x.where((known == experts)[:, None], 0))
        return (x.unflatten(0, top_k_index.shape) * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)

    def _project(self, name: str, x: Tensor, ends: Tensor, experts: Tensor) -> Tensor:
        weight, scale = getattr(self, name), getattr(self, SCALES[name])
        cast, scale = checked_input(x, weight, scale, None)
        out = int8_grouped(cast, weight, scale, ends, self._threshold, self._outliers == "column")
        out = out.double() if x.dtype is torch.float64 else out
        return out + getattr(self, f"{name}_bias")[experts].to(out.dtype) if self.has_bias else out

    def extra_repr(self) -> str:
        shapes = ", ".join(f"{name}={tuple(getattr(self, name).shape)}" for name in projections(self))
        return f"{shapes}, threshold={self._threshold}, outliers={self._outliers!r}"

    def checked_entries(self, state: dict[str, Any], prefix: str) -> dict[str, Tensor]:
        """The float weights in `state`. Raises ValueError if any weight or scale there could not be loaded."""
        floats = {}
        for name in projections(self):
            weight, scale, own = state.get(prefix + name), state.get(prefix + SCALES[name]), getattr(self, name)
            if weight is None and scale is None:
                continue
            is_float = isinstance(weight, Tensor) and weight.dtype in FLOAT_DTYPES
            shape = self._float_shapes[name] if is_float else own.shape
            if not isinstance(weight, Tensor) or weight.shape != shape or not (is_float or weight.dtype == torch.int8):
                raise ValueError(
                    f"{name} must be a float or int8 tensor of shape {tuple(shape)}, got {describe(weight)}"
                )
            if is_float and scale is None:
                check_finite(name, weight.amax((1, 2)).maximum(-weight.amin((1, 2))).float())
                floats[name] = weight
            elif is_float or not isinstance(scale, Tensor) or scale.shape != own.shape[:2]:
                raise ValueError(
                    f"an int8 {name}, and no float one, needs {SCALES[name]} of shape {tuple(own.shape[:2])}"
                )
            else:
                check_finite(SCALES[name], scale.flatten().float())
        return floats

    def _translate_checkpoint(self, state: dict[str, Any], prefix: str, *_: Any) -> None:
        for name, weight in self.checked_entries(state, prefix).items():
            state[prefix + name], state[prefix + SCALES[name]] = self.own_format(name, weight)

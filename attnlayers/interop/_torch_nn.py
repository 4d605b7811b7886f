"""torch.nn.MultiheadAttention on our backends, and with it the Transformer layers and stacks that hold one."""

from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._checks import describe
from .._tracing import unflattened
from ..biases._tensors import summed_biases
from ..functional import _attention_weights
from ..layers._switch import Switchable
from ..masks import Causal, Mask
from ..masks._cropped import Lowered
from ..masks._lowered import Extent, LoweredMask
from ..quantization import Int8Linear
from ._deferred import deferred
from ._family import OURS, Converted, Family, adopt, overrides, unskipped
from ._key_padding import can_read, lower_key_padding

if TYPE_CHECKING:
    _Original = nn.MultiheadAttention
else:
    _Original = nn.Module

_NESTED = f"{OURS}use_nested_tensor"
DEFERS_WEIGHTS = f"{OURS}defers_weights"  # inside a module that asks for weights which few callers read


class TorchNn(Family):
    def recognises(self, module: nn.Module) -> bool:
        if isinstance(module, torch.jit.ScriptModule):
            return getattr(module, "original_name", None) == "MultiheadAttention"
        return isinstance(module, nn.MultiheadAttention)

    def refusals(self, module: nn.Module) -> list[str]:
        if not isinstance(module, nn.MultiheadAttention):
            return ["it is TorchScript; convert the model that it was made from"]
        reasons = overrides(module, nn.MultiheadAttention, "forward")
        return reasons if 0 <= module.dropout < 1 else [*reasons, f"its dropout must be below 1, got {module.dropout}"]

    def apply(self, modules: list[nn.Module]) -> None:
        for module in modules:
            adopt(module, TorchAttention)
            module.register_forward_pre_hook(keep_off_fast_path)

    def adjust_surroundings(self, model: nn.Module) -> None:
        for module in unskipped(model):
            if isinstance(module, nn.TransformerEncoder) and any(isinstance(m, Converted) for m in module.modules()):
                vars(module).setdefault(_NESTED, getattr(module, "use_nested_tensor", False))
                module.use_nested_tensor = False  # which waits for the device, and leads around the backend

    def restore_surroundings(self, model: nn.Module) -> None:
        for module in model.modules():
            if _NESTED in vars(module) and not any(isinstance(part, Int8Linear) for part in module.modules()):
                module.use_nested_tensor = vars(module)[_NESTED]


def has_lost_nested_path(module: nn.Module) -> bool:
    return bool(vars(module).get(_NESTED))


def keep_off_fast_path(module: nn.Module, args: Any) -> None:
    """An encoder layer's fast path would read the weights and never call us. Any hook inside the layer turns it off."""


class TorchAttention(Converted, Switchable, _Original):
    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """As `torch.nn.MultiheadAttention.forward`, except that the weights precede dropout."""
        if query.is_nested:
            is_plain = key is query and value is query and key_padding_mask is None and attn_mask is None
            if not is_plain or is_causal or not self.batch_first:
                raise TypeError("a nested query needs batch_first=True, itself as key and value, and no mask")
            return self._forward_nested(query, need_weights, average_attn_weights)
        if not query.dim() == key.dim() == value.dim() or query.dim() not in (2, 3):
            shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (query, key, value))
            raise ValueError(f"query, key and value must be all 3-D, or all 2-D for one sample, got {shapes}")
        is_batched = query.dim() == 3
        query, key, value = map(self._heads, self._project(query, key, value))
        batch, heads, q_len, _ = query.shape
        k_len = key.shape[2]
        _check_mask("key_padding_mask", key_padding_mask, [(batch, k_len) if is_batched else (k_len,)])
        _check_mask("attn_mask", attn_mask, [(q_len, k_len), (batch * heads, q_len, k_len)])
        key, value = self._with_extra_keys(key, self.bias_k), self._with_extra_keys(value, self.bias_v)

        if is_causal and key_padding_mask is None and not need_weights:
            attn_mask = None  # only here does torch take the hint in place of the mask
        elif attn_mask is not None and q_len != key.shape[2]:
            is_causal = False
        extent = Extent(batch, heads, q_len, key.shape[2], query.device)
        mask, bias = translate_masks(key_padding_mask, attn_mask, is_causal, extent)
        dropout_p = self.dropout if self.training else 0.0
        out = self._attention(query, key, value, mask=mask, bias=bias, dropout_p=dropout_p, backend=self.backend)
        out = out.transpose(1, 2) if self.batch_first or not is_batched else out.permute(2, 0, 1, 3)
        out = self.out_proj(out.flatten(2) if is_batched else out[0].flatten(1))
        if not need_weights:
            return out, None

        def weights() -> Tensor:
            each = _attention_weights(query, key, mask, bias)
            each = each.mean(1) if average_attn_weights else each
            return each if is_batched else each[0]

        return out, deferred(weights) if hasattr(self, DEFERS_WEIGHTS) else weights()

    def on_packed(self, x: Tensor, mask: Mask) -> Tensor:
        """Self-attention over (1, N, E), whatever `batch_first` says."""
        heads = F.linear(x, self.in_proj_weight, self.in_proj_bias).unflatten(2, (3, self.num_heads, self.head_dim))
        query, key, value = heads.unbind(2)  # so that backward stacks their gradients in this very layout
        query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        dropout_p = self.dropout if self.training else 0.0
        out = self._attention(query, key, value, mask=mask, dropout_p=dropout_p, backend=self.backend)
        return self.out_proj(out.transpose(1, 2).flatten(2))

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        is_packed = self.kdim == self.vdim == self.embed_dim
        if is_packed and query is key and key is value:
            return F.linear(query, self.in_proj_weight, self.in_proj_bias).chunk(3, -1)
        separate = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        weights = self.in_proj_weight.chunk(3) if is_packed else separate
        biases = (None,) * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        return tuple(F.linear(*operands) for operands in zip((query, key, value), weights, biases, strict=True))

    def _heads(self, projected: Tensor) -> Tensor:
        split = unflattened(projected, projected.dim() - 1, (self.num_heads, self.head_dim))
        if projected.dim() == 2:
            return split[None].transpose(1, 2)
        return split.transpose(1, 2) if self.batch_first else split.permute(1, 2, 0, 3)

    def _with_extra_keys(self, heads: Tensor, learned: Tensor | None) -> Tensor:
        if learned is not None:
            learned = learned.view(1, self.num_heads, 1, self.head_dim).expand(heads.shape[0], -1, -1, -1)
            heads = torch.cat([heads, learned.to(heads.dtype)], 2)
        return F.pad(heads, (0, 0, 0, 1)) if self.add_zero_attn else heads

    def _forward_nested(self, nested: Tensor, need_weights: bool, average: bool) -> tuple[Tensor, Tensor | None]:
        """An encoder that was not converted itself hands its layers nested tensors."""
        samples = nested.unbind()
        x = nn.utils.rnn.pad_sequence(list(samples), batch_first=True)
        lengths = torch.tensor([len(sample) for sample in samples], device=x.device)
        is_padding = torch.arange(x.shape[1], device=x.device) >= lengths[:, None]
        out, weights = self.forward(x, x, x, is_padding, need_weights, None, average)
        rows = [row[: len(sample)] for row, sample in zip(out, samples, strict=True)]
        if weights is not None:
            weights = weights.masked_fill(is_padding[:, :, None] if average else is_padding[:, None, :, None], 0)
        return torch.nested.as_nested_tensor(rows, layout=nested.layout), weights


def _check_mask(name: str, mask: Tensor | None, shapes: list[tuple[int, ...]]) -> None:
    if mask is None:
        return
    if not isinstance(mask, Tensor) or not (mask.dtype == torch.bool or mask.is_floating_point()):
        raise TypeError(f"{name} must be a bool tensor, True where hidden, or a float one to add; got {describe(mask)}")
    if not any(mask.shape == shape for shape in shapes):
        raise ValueError(f"{name} must have shape {' or '.join(map(str, shapes))}, got {tuple(mask.shape)}")


def translate_masks(
    key_padding_mask: Tensor | None, attn_mask: Tensor | None, is_causal: bool, extent: Extent
) -> tuple[Lowered, Tensor | None]:
    def over_all_keys(mask: Tensor) -> Tensor:
        extra = extent.k_len - mask.shape[-1]
        return F.pad(mask, (0, extra)) if extra else mask

    lowered, bias = Causal(0)._lower(extent) if is_causal else LoweredMask(), None
    if key_padding_mask is not None:
        padding, bias = _key_padding(over_all_keys(torch.atleast_2d(key_padding_mask)))
        lowered = lowered.intersect(padding)
    if attn_mask is not None:
        plane = over_all_keys(attn_mask)
        plane = plane[None, None] if plane.dim() == 2 else unflattened(plane, 0, (-1, extent.heads or 1))
        if plane.dtype == torch.bool:
            lowered = lowered.intersect(LoweredMask(dense=~plane))
        else:
            bias = summed_biases(bias, plane)
    return Lowered(lowered), bias


def _key_padding(mask: Tensor) -> tuple[LoweredMask, Tensor | None]:
    if mask.dtype == torch.bool:
        return lower_key_padding(~mask), None
    # torch's encoders turn a bool mask into 0 and -inf before we see it.
    hidden = mask <= torch.finfo(mask.dtype).min
    lowered = lower_key_padding(~hidden)
    if can_read(mask) and not mask.requires_grad and (hidden | (mask == 0)).all():
        return lowered, None
    return LoweredMask(keys=lowered.keys), mask[:, None, None]

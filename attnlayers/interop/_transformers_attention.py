"""Our entry in transformers' attention interface. Importing this module registers it, as unpickling needs."""

import inspect
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.utils import output_capturing

from ..backends import UnsupportedError
from ..backends._registry import check_backend_name
from ..biases._base import Bias
from ..biases._tensors import summed_biases
from ..functional import _attention_weights
from ..layers._switch import Switchable
from ..masks import Causal, Mask, Packed
from ..masks._cropped import Lowered
from ..masks._lowered import Extent, LoweredMask
from ..masks._packed_batch import PackedBatch
from ._family import Converted
from ._transformers_arguments import FOREIGN_ARGUMENTS
from ._transformers_lowering import Request, lower_late
from ._transformers_masks import ModelMask, build_bool_mask, build_mask
from ._transformers_positions import is_one_row, may_attend_across

# Some models compute with their mask, and get it right only in the form that their former implementation gave it.
_AFTER_EAGER, _AFTER_OTHERS = "attnlayers:additive_masks", "attnlayers"

# Many modules keep `output_attentions` to themselves. What the model is recording shows here.
_RECORDED = getattr(output_capturing, "_active_collector", ContextVar("nothing", default=None))
_UNCONVERTED = Switchable()  # answers for a model that was built from a converted one's config


class Routed(Converted, Switchable):
    """A transformers attention module with a backend. Its `forward` is its own, and ends up in `attend`."""

    config: Any

    @property
    def backend(self) -> str:
        """The backend's name. Assign to it to switch, also after `set_attn_implementation` has led elsewhere."""
        return self._backend

    @backend.setter
    def backend(self, name: str) -> None:
        self._backend = check_backend_name(name)
        route(self.config)


def is_routed(config: Any) -> bool:
    return config._attn_implementation in (_AFTER_EAGER, _AFTER_OTHERS)


def route(config: Any) -> None:
    was_eager = config._attn_implementation in ("eager", None, _AFTER_EAGER)
    config._attn_implementation_internal = _AFTER_EAGER if was_eager else _AFTER_OTHERS
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            route(part)


def lead_back(config: Any, before: str | None) -> None:
    """Undoes `route`. A model that release 0.1 converted does not know its former implementation."""
    if is_routed(config):
        usual = "eager" if config._attn_implementation == _AFTER_EAGER else "sdpa"
        config._attn_implementation_internal = usual if before in (None, _AFTER_EAGER, _AFTER_OTHERS) else before
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            lead_back(part, None)


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: ModelMask | Mask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | Bias | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    output_attentions: bool | None = False,
    position_ids: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """The (B, Tq, H, D) output, and the weights if they are wanted."""
    for name in others:
        if (meaning := FOREIGN_ARGUMENTS.get(name)) and others[name] is not None:
            raise UnsupportedError(f"{type(module).__name__} passes {name}, {meaning}, which attnlayers cannot honour")
    mask: Any = attention_mask.for_call(query, key) if isinstance(attention_mask, ModelMask) else attention_mask
    bias = position_bias
    if isinstance(mask, Tensor):
        mask, added = _mask_or_bias(mask)
        if added is not None:
            bias = bias + added if isinstance(bias, Bias) else summed_biases(bias, added)
    elif (
        mask is None
        and query.shape[2] > 1
        and (getattr(module, "is_causal", False) if is_causal is None else is_causal)
    ):
        mask = Causal(0)
    if cu_seq_lens_q is not None:
        packed = Packed(cu_seq_lens_q, cu_seq_lens_k)
        mask = packed if mask is None else packed & mask
    elif position_ids is not None and query.shape[2] > 1:
        mask = _with_sequences_apart(mask, attention_mask, position_ids, module, query, key)

    layer = module if isinstance(module, Routed) else _UNCONVERTED
    out = layer._attention(
        *(query, key, value),
        mask=mask,
        bias=bias,
        scale=scaling,
        dropout_p=dropout if module.training else 0.0,
        softcap=softcap,
        sinks=s_aux,
        backend=layer._backend,
    )
    weights = None
    if not isinstance(mask, PackedBatch) and wants_weights(output_attentions):  # a lone compiled block cannot ask
        weights = _attention_weights(query, key, mask, bias, scaling, softcap, s_aux)
    return out.transpose(1, 2).contiguous(), weights


OWN_ARGUMENTS = set(inspect.signature(attend).parameters) - {"attention_mask", "position_ids"}  # beside the mask


def is_recording() -> bool:
    """Whether the model's hooks now collect its blocks' hidden states or attention weights."""
    return bool(_RECORDED.get())


def wants_weights(output_attentions: bool | None) -> bool:
    return bool(output_attentions) or "attentions" in (_RECORDED.get() or ())


def _with_sequences_apart(mask: Any, given: Any, position_ids: Tensor, module: Any, query: Tensor, key: Tensor) -> Any:
    """For a mask that was built without the positions: ahead of the model, or by a module that does not have them.

    A tensor in its place is the caller's last word.
    """
    batch, _, q_len, _ = query.shape
    if isinstance(given, ModelMask):
        if given.unsplit is None or given.shape != (batch, 1, q_len, key.shape[2]):
            return mask
        is_causal = given.is_causal
    elif given is None and batch == 1 and (mask is not None or key.shape[2] == q_len):
        is_causal = mask is not None
    else:
        return mask
    if not is_one_row(position_ids, q_len) or (not is_causal and may_attend_across(module)):
        return mask
    if given is not None:
        apart = given.apart(position_ids, module)
        return apart & mask if isinstance(mask, Tensor) else apart
    function = masking_utils.causal_mask_function if is_causal else masking_utils.bidirectional_mask_function
    request = Request(Extent(1, None, q_len, key.shape[2], query.device), function)
    return Lowered(lower_late(request, LoweredMask(), position_ids))


def _mask_or_bias(mask: Tensor) -> tuple[Mask | Tensor | None, Tensor | None]:
    """A tensor that the caller or the model made: additive, or True where visible."""
    if mask.is_floating_point():
        return None, mask[(None,) * (4 - mask.dim())]
    if mask.dim() < 3:
        raise UnsupportedError(
            f"got a padding mask of shape {tuple(mask.shape)}, as made for flash attention; "
            "convert the model that builds the mask, not only its layers"
        )
    return mask[(None,) * (4 - mask.dim())], None


def stay_routed(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Whisper's token timestamps switch the model to eager attention for good, to get weights that we give too."""
    if kwargs.get("output_attentions") and module.config._attn_implementation == "eager":
        route(module.config)


for _name, _builder in ((_AFTER_EAGER, build_mask), (_AFTER_OTHERS, build_bool_mask)):
    AttentionInterface.register(_name, attend)
    AttentionMaskInterface.register(_name, _builder)

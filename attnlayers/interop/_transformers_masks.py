"""Our entry in transformers' mask interface: a mask that is lowered once per forward pass."""

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from .._torch_private import constant_when_compiled
from ..backends import UnsupportedError
from ..masks._cropped import Lowered
from ..masks._lowered import Extent, LoweredMask, Span
from ..masks._modes import Handover, outside_inference_mode
from ._deferred import call_on_tensors
from ._transformers_arguments import INTERFACE
from ._transformers_lowering import Request, lower, lower_late, read
from ._transformers_positions import is_packed_later, positions_for


class ModelMask:
    """What a model hands to its layers in place of a (B, 1, Tq, Tk) tensor.

    A few models compute with their mask. To them it is the tensor that they got before conversion: additive, or True
    where visible. It is built at the first such use and from then on is the mask, since they may have written to it.
    """

    ndim = 4
    is_causal = True
    unsplit: tuple[Request, LoweredMask] | None = None  # with its padding, if the positions were not known yet
    _split: tuple[Tensor, int, Lowered] | None = None  # what `apart` last found, for which positions and module
    _handover: Handover | None = None

    def __init__(self, lowered: LoweredMask, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        self.structure = Lowered(lowered)
        self.shape, self.dtype, self.device = shape, dtype, device
        self.tensor: Tensor | None = None

    def for_call(self, query: Tensor, key: Tensor) -> Lowered | Tensor:
        batch, _, q_len, k_len = self.shape
        query_shape = query.shape
        fits = query_shape[0] == batch and query_shape[2] == q_len and key.shape[2] == k_len
        return self.structure if fits and self.tensor is None else self.as_tensor()

    def apart(self, position_ids: Tensor, module: object) -> Lowered:
        """The structure, with the sequences that the positions pack kept apart."""
        if torch.compiler.is_compiling():
            return self._apart(position_ids)
        split = self._split  # which the later layers share; when the first comes again, another pass has begun
        if split is None or split[0] is not position_ids or split[1] == id(module):
            split = self._split = position_ids, id(module), self._apart(position_ids)
        return split[2]

    def _apart(self, position_ids: Tensor) -> Lowered:
        assert self.unsplit is not None
        return Lowered(_moved(lower_late(*self.unsplit, position_ids), self.device))

    def as_tensor(self) -> Tensor:
        if self.tensor is None:
            shown, hidden = (True, False) if self.dtype == torch.bool else (0.0, torch.finfo(self.dtype).min)
            with outside_inference_mode():
                tensor = torch.full(self.shape, shown, dtype=self.dtype, device=self.device)
                if (visible := self.structure.lowered.to_dense(self.shape[2], self.shape[3], self.device)) is not None:
                    tensor.masked_fill_(~visible, hidden)
            if not torch.compiler.is_compiling():
                self._handover = Handover([tensor])
            self.tensor = tensor  # only now may another thread see it
        elif not torch.compiler.is_compiling() and self._handover is not None:
            self._handover.to_current_stream()
        return self.tensor

    def to(self, *args: Any, **kwargs: Any) -> "ModelMask | Tensor":
        """A move, as by `device_map`'s hooks, keeps the structure."""
        like = torch.empty(0, dtype=self.dtype, device=self.device)
        target = like.to(*args, **kwargs)
        if self.tensor is not None or target.dtype != self.dtype or kwargs.get("copy"):
            return self.as_tensor().to(*args, **kwargs)
        if target.device == like.device:
            return self
        moved = ModelMask(_moved(self.structure.lowered, target.device), self.shape, self.dtype, target.device)
        moved.unsplit, moved.is_causal = self.unsplit, self.is_causal
        return moved

    def dim(self) -> int:
        return self.ndim

    def contiguous(self) -> "ModelMask":
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.as_tensor(), name)

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return call_on_tensors(func, args, kwargs, ModelMask)


def _moved(mask: LoweredMask, device: torch.device) -> LoweredMask:
    def there(tensor: Any) -> Any:
        return None if tensor is None else tensor.to(device)

    keys, queries, rows = [Span(there(span.start), there(span.end)) for span in (mask.keys, mask.queries, mask.rows)]
    return LoweredMask(mask.min_diagonal, mask.max_diagonal, keys, queries, rows, None, there(mask.dense))


def _on_the_tensor(name: str) -> Callable:
    return lambda self, *others: operator.methodcaller(name, *others)(self.as_tensor())


for _name in "getitem setitem len neg invert eq ne lt le gt ge add radd sub rsub mul rmul truediv and or".split():  # noqa: SIM905
    setattr(ModelMask, f"__{_name}__", _on_the_tensor(f"__{_name}__"))


def build_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable = masking_utils.causal_mask_function,
    attention_mask: Tensor | ModelMask | None = None,
    dtype: torch.dtype = torch.float32,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    allow_is_causal_skip: bool = False,
    allow_is_bidirectional_skip: bool | None = None,
    local_size: int | None = None,
    config: Any = None,
    **_: Any,
) -> ModelMask:
    """Query i is at position i + q_offset, and key j at j + kv_offset."""
    if isinstance(attention_mask, ModelMask):  # `generate` builds the mask of a static cache ahead of the model
        return attention_mask
    extent = Extent(batch_size, None, q_length, kv_length, torch.device(device))
    # Where it may skip its mask, transformers' own builder reads the padding too. One look spares every layer a row.
    may_skip = bool(allow_is_causal_skip or allow_is_bidirectional_skip)
    may_wait = (
        may_skip and attention_mask is not None and not is_tracing(attention_mask) and not is_packed_later(config)
    )
    chunk_size = local_size if local_size and local_size == getattr(config, "attention_chunk_size", None) else None
    is_causal = allow_is_bidirectional_skip is None
    may_be_packed = batch_size == 1 and q_length > 1 and kv_length >= q_length
    positions, is_known = positions_for(config, q_length, is_causal) if may_be_packed else (None, True)
    if not is_known and isinstance(q_offset, Tensor):
        q_offset = q_offset.clone()  # a static cache's moves on in place
    request = Request(
        extent, mask_function, q_offset, kv_offset, attention_mask, use_vmap, chunk_size, may_skip, may_wait
    )
    padding, starts = read(request, positions)
    mask = ModelMask(lower(request, padding, starts), (batch_size, 1, q_length, kv_length), dtype, extent.device)
    if not is_known:
        mask.unsplit, mask.is_causal = (request, padding), is_causal
    return mask


def build_bool_mask(*args: Any, dtype: torch.dtype | None = None, **kwargs: Any) -> ModelMask:
    """Loaded under our name, a model gets its mask in the form of its default implementation."""
    home = type(kwargs.get("config")).__module__.replace(".configuration_", ".modeling_")
    default = _default_implementation(home)
    if default is None:
        raise UnsupportedError(
            f"{home} computes attention itself, not through transformers' attention interface, "
            "so attn_implementation='attnlayers' cannot serve it"
        )
    return build_mask(*args, **{**kwargs, "dtype": torch.bool if default == "sdpa" else dtype or torch.float32})


@constant_when_compiled  # which keeps the compiler out of the cache
def _default_implementation(home: str) -> str | None:
    """Of the models in that module; None if they would not call ours."""
    return _read_default_implementation(home)


@functools.cache
def _read_default_implementation(home: str) -> str | None:
    members = vars(sys.modules[home]) if home in sys.modules else {}
    models = [member for member in members.values() if hasattr(member, "_supports_sdpa") and member.__module__ == home]
    if models and INTERFACE not in members:
        return None
    return "sdpa" if not models or any(model._supports_sdpa for model in models) else "eager"

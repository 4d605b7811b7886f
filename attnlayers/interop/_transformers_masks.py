"""transformers' mask functions, lowered once per forward pass to the intervals that the kernels take."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from ..masks import Window
from ..masks._cropped import Lowered
from ..masks._lowered import Extent, LoweredMask, Span
from ._key_padding import lower_key_padding


class ModelMask:
    """What a model hands to its layers in place of a (B, 1, Tq, Tk) tensor.

    A few models compute with their mask. To them it is the tensor that they got before conversion: additive, or True
    where visible. It is built at the first such use and from then on is the mask, since they may have written to it.
    """

    ndim = 4

    def __init__(self, lowered: LoweredMask, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        self.structure = Lowered(lowered)
        self.shape, self.dtype, self.device = shape, dtype, device
        self.tensor: Tensor | None = None

    def for_call(self, query: Tensor, key: Tensor) -> Lowered | Tensor:
        batch, _, q_len, k_len = self.shape
        query_shape = query.shape
        fits = query_shape[0] == batch and query_shape[2] == q_len and key.shape[2] == k_len
        return self.structure if fits and self.tensor is None else self.as_tensor()

    def as_tensor(self) -> Tensor:
        if self.tensor is None:
            shown, hidden = (True, False) if self.dtype == torch.bool else (0.0, torch.finfo(self.dtype).min)
            self.tensor = torch.full(self.shape, shown, dtype=self.dtype, device=self.device)
            if (visible := self.structure.lowered.to_dense(self.shape[2], self.shape[3], self.device)) is not None:
                self.tensor.masked_fill_(~visible, hidden)
        return self.tensor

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
        args, kwargs = tree_map_only(cls, cls.as_tensor, (args, kwargs or {}))
        return func(*args, **kwargs)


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
    allow_is_bidirectional_skip: bool = False,
    **_: Any,
) -> ModelMask:
    """Our entry in `AttentionMaskInterface`. Query i is at position i + q_offset, and key j at j + kv_offset."""
    if isinstance(attention_mask, ModelMask):  # `generate` builds the mask of a static cache ahead of the model
        return attention_mask
    extent = Extent(batch_size, None, q_length, kv_length, torch.device(device))
    parts = []
    for term in _terms(mask_function):
        part = _intervals(term, extent, q_offset, kv_offset)
        if part is None:
            sizes: tuple[int, int, int, Any, int] = batch_size, q_length, kv_length, q_offset, kv_offset
            dense = masking_utils.sdpa_mask(*sizes, term, allow_is_causal_skip=False, use_vmap=use_vmap, device=device)
            part = LoweredMask(dense=dense)
        parts.append(part)
    if attention_mask is not None:
        padding: Any = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        padding = padding[:batch_size, kv_offset : kv_offset + kv_length].expand(batch_size, kv_length)
        # Here transformers' own builder reads the mask too. One look spares every layer the dense row.
        may_wait = (allow_is_causal_skip or allow_is_bidirectional_skip) and not is_tracing(padding)
        parts.append(lower_key_padding(padding.bool().contiguous(), may_wait=may_wait))
    lowered = functools.reduce(LoweredMask.intersect, parts) if parts else LoweredMask()
    return ModelMask(lowered, (batch_size, 1, q_length, kv_length), dtype, extent.device)


def build_bool_mask(*args: Any, dtype: torch.dtype | None = None, **kwargs: Any) -> ModelMask:
    return build_mask(*args, **{**kwargs, "dtype": torch.bool})


def _origin(function: Callable) -> tuple[str | None, dict[str, Any]]:
    """Which of transformers' factories made the mask function, and from what."""
    if torch.compiler.is_compiling():  # which cannot look into a closure
        return None, {}
    if getattr(function, "__module__", None) != masking_utils.__name__ or not function.__closure__:
        return None, {}
    values = (cell.cell_contents for cell in function.__closure__)
    return function.__qualname__.partition(".")[0], dict(zip(function.__code__.co_freevars, values, strict=True))


def _terms(function: Callable) -> list[Callable]:
    """Mask functions whose intersection is this one."""
    factory, made_from = _origin(function)
    if factory != "and_masks":
        return [function]
    terms = [term for part in made_from["mask_functions"] for term in _terms(part)]
    if "packed_sequence_mask_function" not in [_origin(term)[0] for term in terms]:
        return terms
    return [plain for term in terms for plain in _within_one_sequence(term)]


def _within_one_sequence(function: Callable) -> list[Callable]:
    """Position ids rise by one inside a packed sequence, so a mask of distances need not be remapped to them."""
    factory, made_from = _origin(function)
    if factory == "remap_positions_for_packed_sequence":
        terms = _terms(made_from["mask_function"])
        if all(_reach(term) is not None for term in terms):
            return terms
    return [function]


def _reach(function: Callable) -> tuple[int | None, int | None] | None:
    """How far left and right a query sees, if that is all there is to the mask function."""
    if function is masking_utils.causal_mask_function:
        return None, 0
    if function is masking_utils.bidirectional_mask_function:
        return None, None
    factory, made_from = _origin(function)
    window = made_from.get("sliding_window")
    if not isinstance(window, int) or window < 1:
        return None
    reaches = {"sliding_window_overlay": (window - 1, None), "sliding_window_bidirectional_overlay": (window, window)}
    return reaches.get(factory or "")


def _intervals(function: Callable, extent: Extent, q_offset: int | Tensor, kv_offset: int) -> LoweredMask | None:
    def keys_at(distance: int) -> Tensor:
        """(1, Tq): the key at this distance from each query. A copy, since a static cache's offset moves on."""
        first = distance - kv_offset
        return torch.arange(first, first + extent.q_len, device=extent.device)[None] + q_offset

    if (reach := _reach(function)) is not None:
        left, right = reach
        if not isinstance(q_offset, Tensor):
            return Window(left, right, q_offset - kv_offset)._lower(extent)
        start, end = None if left is None else keys_at(-left), None if right is None else keys_at(right + 1)
        return LoweredMask(rows=Span(start, end))
    factory, made_from = _origin(function)
    if factory == "chunked_overlay":
        size, own_key = made_from["chunk_size"], keys_at(0)
        start = own_key - (own_key + kv_offset - made_from["left_padding"][:, None]) % size
        return LoweredMask(rows=Span(start, start + size))
    if factory == "packed_sequence_mask_function":  # which comes without a cache, so with no offsets
        sequence = made_from["packed_sequence_mask"].contiguous()
        if sequence.shape == (extent.batch, extent.q_len) and extent.q_len == extent.k_len:
            bounds = torch.searchsorted(sequence, sequence), torch.searchsorted(sequence, sequence, right=True)
            return LoweredMask(rows=Span(*bounds))
    return None

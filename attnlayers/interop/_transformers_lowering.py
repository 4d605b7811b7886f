"""transformers' mask functions, as the intervals that the kernels take."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import masking_utils

from .._torch_private import assert_on_device, is_exporting
from ..masks import Window
from ..masks._lowered import Extent, LoweredMask, Span
from ._key_padding import can_read, key_spans, lower_key_padding
from ._transformers_positions import restarts, sequence_bounds


class Request(NamedTuple):
    """A mask that transformers asks for. Query i is at position i + q_offset, and key j at j + kv_offset."""

    extent: Extent
    function: Callable
    q_offset: int | Tensor = 0
    kv_offset: int = 0
    padding: Tensor | None = None  # (B, all tokens so far), True on real ones
    use_vmap: bool = False
    chunk_size: int | None = None  # chunks count from the start of each packed sequence
    is_plain: bool = False  # the function has no overlay, and transformers has not packed it
    may_wait: bool = False  # for the device, to look at the padding


def read(request: Request, position_ids: Tensor | None) -> tuple[LoweredMask, Tensor | None]:
    """The padding; and where the positions start new sequences, or None if none can. One look serves both."""
    starts = None if position_ids is None else _starts(request, position_ids)
    visible = _visible_keys(request)
    if starts is None or not can_read(starts, may_wait=request.may_wait):
        return LoweredMask() if visible is None else lower_key_padding(visible, may_wait=request.may_wait), starts
    if visible is None:
        return LoweredMask(), starts if starts.any() else None
    is_packed, is_unpadded = torch.stack([starts.any(), visible.all()]).tolist()
    return LoweredMask() if is_unpadded else key_spans(visible, readable=True), starts if is_packed else None


def lower_late(request: Request, padding: LoweredMask, position_ids: Tensor) -> LoweredMask:
    """For positions that come after the padding has had its look."""
    starts = _starts(request, position_ids)
    return lower(request, padding, None if can_read(starts) and not starts.any() else starts)


def lower(request: Request, padding: LoweredMask, starts: Tensor | None) -> LoweredMask:
    extent, lowered, origin = request.extent, padding, None
    if starts is not None:
        first, end = sequence_bounds(starts)
        shift, is_later = request.q_offset - request.kv_offset, first > 0  # the first sequence has the cached keys too
        lowered = lowered.intersect(LoweredMask(rows=Span((first + shift) * is_later, end + shift)))
        origin = (first + request.q_offset) * is_later if request.chunk_size else None
    for term in _terms(request.function):
        part = _intervals(term, extent, request.q_offset, request.kv_offset, origin)
        lowered = lowered.intersect(_dense(term, request, origin) if part is None else part)
    return lowered


def _visible_keys(request: Request) -> Tensor | None:
    if request.padding is None:
        return None
    batch: Any = request.extent.batch
    k_len, first = request.extent.k_len, request.kv_offset
    padding: Any = masking_utils.prepare_padding_mask(request.padding, k_len, first)
    return padding[:batch, first : first + k_len].expand(batch, k_len).bool().contiguous()


def _starts(request: Request, position_ids: Tensor) -> Tensor:
    device = request.extent.device
    starts = restarts(position_ids.to(device), request.q_offset)
    if request.padding is None:
        return starts
    # Padding has arbitrary positions. A static cache's mask may go on over the unfilled slots, which are not padding.
    is_unfilled = torch.arange(request.padding.shape[1], device=device) >= request.q_offset + request.extent.q_len
    return starts & (request.padding[0].bool() | is_unfilled).all()


def _dense(function: Callable, request: Request, origin: Tensor | None) -> LoweredMask:
    def from_each_start(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        assert origin is not None
        start = origin[0][query - request.q_offset]
        return function(batch, head, query - start, key - start)

    batch, _, q_len, k_len, device, *_ = request.extent
    sizes: tuple[Any, int, int, Any, int] = batch, q_len, k_len, request.q_offset, request.kv_offset
    are_intervals = torch.compiler.is_compiling() and _shows_intervals(function, request)
    is_plain = request.is_plain
    if are_intervals and not is_plain and origin is not None and request.padding is None:
        # transformers has packed its chunks, and 5.17 counts them from the start of the pack.
        function, is_plain = masking_utils.chunked_causal_mask_function(request.chunk_size or 0, origin[:, 0] * 0), True
    shown = from_each_start if is_plain and origin is not None else function
    options: dict[str, Any] = {"allow_is_causal_skip": False, "use_vmap": request.use_vmap, "device": device}
    visible: Any = masking_utils.sdpa_mask(*sizes, shown, **options)
    if are_intervals and not is_exporting():
        return LoweredMask(rows=_row_intervals(visible[:, 0]))
    return LoweredMask(dense=visible)


class _Unions(TorchFunctionMode):
    """Notes whether `or_masks` runs, which alone starts from zeros."""

    are_found = False

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.new_zeros:
            self.are_found = True
        return func(*args, **(kwargs or {}))


def _shows_intervals(function: Callable, request: Request) -> bool:
    """Whether it only intersects transformers' own masks. A model's overlay always comes with `use_vmap`."""
    if request.use_vmap or not function.__name__.endswith("and_mask"):
        return False
    index, unions = torch.zeros(1, dtype=torch.int64, device=request.extent.device), _Unions()
    with unions:
        function(index, index, index, index)
    return not unions.are_found


def _row_intervals(visible: Tensor) -> Span:
    """Of a (B, Tq, Tk) mask, which inductor fuses into these reductions and never stores."""
    keys = torch.arange(visible.shape[2], device=visible.device)
    start, count = keys.where(visible, visible.shape[2]).amin(2), visible.sum(2)
    is_whole = (keys + 1).where(visible, 0).amax(2) <= start + count
    assert_on_device(is_whole.all(), "attnlayers took a transformers mask for one interval of keys in each row")
    return Span(start, start + count)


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


def _intervals(
    function: Callable, extent: Extent, q_offset: int | Tensor, kv_offset: int, origin: Tensor | None
) -> LoweredMask | None:
    """`origin` is the position at which each query's packed sequence starts."""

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
        position = own_key + kv_offset - made_from["left_padding"][:, None]
        start = own_key - (position if origin is None else position - origin) % size
        return LoweredMask(rows=Span(start, start + size))
    if factory == "packed_sequence_mask_function":  # which comes without a cache, so with no offsets
        sequence = made_from["packed_sequence_mask"].contiguous()
        if sequence.shape == (extent.batch, extent.q_len) and extent.q_len == extent.k_len:
            bounds = torch.searchsorted(sequence, sequence), torch.searchsorted(sequence, sequence, right=True)
            return LoweredMask(rows=Span(*bounds))
    return None

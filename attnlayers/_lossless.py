"""What copying a checkpoint into a model would lose without a word: to a cast, to a tie, or to its own writes."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

_PIECE = 2**22  # elements that are widened at a time


def overflow(value: Tensor, dtype: torch.dtype) -> str | None:
    """Names a value that lies outside the dtype's range, if there is one. Rounding is no loss."""
    if value.dtype == dtype or value.is_meta or value.is_quantized:
        return None
    flat = _whole(value).reshape(-1)
    if flat.is_complex():
        if not dtype.is_complex:
            return f"{dtype} cannot hold complex values"
        flat = torch.view_as_real(flat.resolve_conj()).reshape(-1)
    real = dtype.to_real()
    for piece in flat.split(_PIECE):
        if (lost := _outside(piece, real)).any():
            return f"it holds {piece[int(lost.nonzero()[0])].item()}, which is beyond the range of {dtype}"
    return None


def _outside(values: Tensor, dtype: torch.dtype) -> Tensor:
    wide = torch.float64 if values.dtype == torch.float64 else torch.float32  # float8 has no arithmetic
    cast = values.to(dtype)
    before, after = values.to(wide), cast.to(wide)
    if not dtype.is_floating_point:
        if values.is_floating_point():
            return ~((before - after).abs() < 1)
        return (cast.to(values.dtype) != values) | ((before < 0) != (after < 0))
    # Some float8 formats have no infinity: they give NaN, or stop at their largest value.
    limits = torch.finfo(dtype)
    is_kept = (after == before) | (after.isfinite() & ((after - before).abs() <= limits.max * limits.eps / 2))
    return ~is_kept & ~before.isnan()


def tie_conflicts(targets: Mapping[str, Tensor], value_of: Callable[[str], Tensor]) -> list[str]:
    """Names the targets that share memory, yet are to get different values there."""
    conflicts = []
    for keys in _sharing(targets):
        values = {key: _whole(value_of(key)).to(targets[key].device, targets[key].dtype) for key in keys}
        if len({place(targets[key]) for key in keys}) == 1:
            kept = dict.fromkeys(keys, values[keys[-1]])
        else:
            kept = _rehearsed(targets, values)
        if not all(same_values(values[key], kept[key]) for key in keys):
            conflicts.append(" and ".join(keys))
    return conflicts


def _rehearsed(targets: Mapping[str, Tensor], values: dict[str, Tensor]) -> dict[str, Tensor]:
    """What the targets would hold after all the copies, found on scratch memory that overlaps as theirs does."""
    starts, ends = zip(*(_addresses(targets[key]) for key in values), strict=True)
    first = min(starts) // 16 * 16  # aligned for every dtype
    scratch = next(iter(values.values())).new_empty((max(ends) - first + 15) // 16 * 16, dtype=torch.uint8)
    views = {}
    for (key, value), start in zip(values.items(), starts, strict=True):
        view = scratch.view(value.dtype).as_strided(
            value.shape, targets[key].stride(), (start - first) // value.itemsize
        )
        views[key] = view.copy_(value)
    return views


def same_values(first: Tensor, second: Tensor) -> bool:
    """NaN equals NaN here."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    if first.is_meta or second.is_meta:
        return True
    second = second.to(first.device)
    return bool(((first == second) | ((first != first) & (second != second))).all())


def unaliased(entries: Mapping[str, Any], model: nn.Module) -> dict[str, Tensor]:
    """Copies of the entries that lie in the model's own memory, which an earlier entry could overwrite."""
    tensors: dict[Any, Tensor] = {key: value for key, value in entries.items() if isinstance(value, Tensor)}
    tensors |= dict(enumerate([*model.parameters(), *model.buffers()]))
    shared = (keys for keys in _sharing(tensors) if any(isinstance(key, int) for key in keys))
    return {key: tensors[key].detach().clone() for keys in shared for key in keys if isinstance(key, str)}


def place(tensor: Tensor) -> Hashable:
    """The same for two tensors that are the same elements in the same order."""
    if not _has_address(tensor):
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _sharing(tensors: Mapping[Any, Any]) -> Iterator[list[Any]]:
    """Groups of keys whose tensors' address ranges overlap."""
    ranges = defaultdict(list)
    for key, tensor in tensors.items():
        local = tensor.to_local() if hasattr(type(tensor), "to_local") else tensor  # a DTensor's shard
        if _has_address(local):
            ranges[local.device].append((*_addresses(local), key))
        else:
            ranges[id(tensor)].append((0, 1, key))
    for spans in ranges.values():
        groups: list[list[Any]] = []
        reach = 0
        for start, end, key in sorted(spans, key=lambda span: span[0]):
            if start >= reach:
                groups.append([])
            groups[-1].append(key)
            reach = max(reach, end)
        yield from (group for group in groups if len(group) > 1)


def _has_address(tensor: Tensor) -> bool:
    is_plain = tensor.layout is torch.strided and not (tensor.is_nested or nn.parameter.is_lazy(tensor))
    try:
        return is_plain and tensor.numel() > 0 and tensor.untyped_storage().data_ptr() != 0
    except RuntimeError:  # a subclass that wraps other tensors
        return False


def _addresses(tensor: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


def _whole(tensor: Any) -> Tensor:
    """As one dense tensor. Every rank then comes to the same verdict on a DTensor."""
    tensor = tensor.detach()
    return tensor.full_tensor() if hasattr(type(tensor), "full_tensor") else tensor.to_dense()

"""The `Mask` interface, `&`, `|`, and bool tensors as masks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._checks import as_score_plane, check_fits_scores, describe, integer
from .._torch_private import trace_set_operators
from ._layout import Layout, lower_layouts
from ._lowered import NO_MASK, Extent, LoweredMask
from ._unions import union_of


class Mask:
    """Base of the mask classes. `a & b` shows what both show, and `a | b` what either does; one may be a bool tensor.

    Padding, other packed sequences and a cache's unfilled slots stay hidden under `|`, whichever side hid them.
    """

    _layout: Layout | None = None  # only BlockSparse has one
    _is_frame = False  # a cache's slots and restarting sequences decide how the masks beside them are lowered
    _is_binding = False  # whether what it hides stays hidden under `|`
    _needs_first_key = False  # of its extent

    def to_dense(self, q_len: int, k_len: int, *, device: torch.device | str | None = None) -> Tensor:
        """A 4-D bool tensor, True where the query sees the key, that broadcasts to (B, H, q_len, k_len).

        `device` defaults to that of the mask's own tensors, else to torch's default.
        """
        q_len, k_len = integer("q_len", q_len, 0), integer("k_len", k_len, 0)
        if device is None:
            devices = [tensor.device for tensor in self._tensors()]
            device = next((d for d in devices if d.type != "cpu"), devices[0] if devices else None)
        everything = torch.ones(1, 1, q_len, k_len, dtype=torch.bool, device=device)
        visible = self._lower(Extent(None, None, q_len, k_len, everything.device)).to_dense(
            q_len, k_len, everything.device
        )
        return everything if visible is None else everything & visible

    def __and__(self, other: "Mask | Tensor") -> "Mask":
        return Intersection(self, as_mask(other))

    def __rand__(self, other: "Mask | Tensor") -> "Mask":
        return Intersection(as_mask(other), self)

    def __or__(self, other: "Mask | Tensor") -> "Mask":
        return _either(self, as_mask(other))

    def __ror__(self, other: "Mask | Tensor") -> "Mask":
        return _either(as_mask(other), self)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # torch.compile gives every operator with a tensor operand to torch, and never tries the methods above.
        if func in (Tensor.__and__, Tensor.__rand__, Tensor.__iand__, Tensor.bitwise_and):
            return Intersection(as_mask(args[0]), as_mask(args[1]))
        if func in (Tensor.__or__, Tensor.__ror__, Tensor.__ior__, Tensor.bitwise_or):
            return _either(as_mask(args[0]), as_mask(args[1]))
        return NotImplemented

    def _lower(self, extent: Extent) -> LoweredMask:
        raise TypeError(
            f"{type(self).__name__} is not one of attnlayers' masks; give a custom pattern as a bool tensor"
        )

    def _lower_joined(self, parts: list["Mask"], extent: Extent) -> LoweredMask:
        raise NotImplementedError

    def _check_beside(self, parts: list["Mask"], extent: Extent) -> None:
        pass

    def _parts(self) -> list["Mask"]:
        """The masks that `&` joins."""
        return [self]

    def _leaves(self) -> list["Mask"]:
        """The masks that `&` and `|` join."""
        return [self]

    def _tensors(self) -> list[Tensor]:
        return [value for value in vars(self).values() if isinstance(value, Tensor)]

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({fields})"


trace_set_operators(Mask)


class _Pair(Mask):
    def __init__(self, first: Mask, second: Mask) -> None:
        self.first, self.second = first, second

    def _leaves(self) -> list[Mask]:
        return self.first._leaves() + self.second._leaves()

    def _tensors(self) -> list[Tensor]:
        return self.first._tensors() + self.second._tensors()


class Intersection(_Pair):
    def _lower(self, extent: Extent) -> LoweredMask:
        parts = self._parts()
        for frame in reversed(parts):
            if frame._is_frame:
                return frame._lower_joined([part for part in parts if part is not frame], extent)
        for part in parts:
            part._check_beside(parts, extent)
        return lower_all(parts, extent)

    def _parts(self) -> list[Mask]:
        return self.first._parts() + self.second._parts()

    def __repr__(self) -> str:
        return f"{self.first!r} & {self.second!r}"


class Union(_Pair):
    """Neither side has a binding part."""

    _needs_first_key = True

    def _lower(self, extent: Extent) -> LoweredMask:
        return lower_all([self], extent)

    def __repr__(self) -> str:
        return f"({self.first!r} | {self.second!r})"


def joined(parts: list[Mask]) -> Mask:
    mask = parts[0]
    for part in parts[1:]:
        mask = Intersection(mask, part)
    return mask


def _either(first: Mask, second: Mask) -> Mask:
    """The binding parts move out of the union, where a cache and the kernels find them as usual."""
    binding: list[Mask] = []
    for part in first._parts() + second._parts():
        if part._is_binding and not any(part is other for other in binding):
            binding.append(part)
    left, right = ([part for part in side._parts() if not part._is_binding] for side in (first, second))
    # A side with nothing left shows everything.
    return joined([Union(joined(left), joined(right)), *binding] if left and right else binding)


LowerPart = Callable[[Mask, Extent], LoweredMask | None]  # None hides nothing more


def lower_all(
    parts: list[Mask], extent: Extent, lower: LowerPart | None = None, lowered: LoweredMask = NO_MASK
) -> LoweredMask:
    """What `lowered` and all of the parts show. A frame gives its own way to `lower` a part."""
    if layouts := [part._layout for part in parts if part._layout is not None]:
        lowered = LoweredMask(blocks=lower_layouts(layouts, extent)).intersect(lowered)
    late = []
    for part in parts:
        if part._needs_first_key:
            late.append(part)
        elif part._layout is None and (more := _lower_part(part, extent, lower)) is not None:
            lowered = _both(lowered, more, extent)
    if late and lowered.keys.start is not None:
        first = lowered.keys.start.clamp(0, extent.k_len)[:, None]
        first = first if extent.origin is None else torch.maximum(first, extent.origin)
        extent = extent.counting_from(extent.origin, first)
    for part in late:
        if (more := _lower_part(part, extent, lower)) is not None:
            lowered = _both(lowered, more, extent)
    return lowered


def _both(first: LoweredMask, second: LoweredMask, extent: Extent) -> LoweredMask:
    return first.intersect(second.without_union(extent.k_len) if first.is_union() else second)


def _lower_part(part: Mask, extent: Extent, lower: LowerPart | None) -> LoweredMask | None:
    if not isinstance(part, Union):
        return part._lower(extent) if lower is None else lower(part, extent)
    first, second = lower_all(part.first._parts(), extent, lower), lower_all(part.second._parts(), extent, lower)
    return union_of(first, second, extent)


class Dense(Mask):
    def __init__(self, visible: Tensor) -> None:
        as_score_plane("mask", visible)
        self.visible = visible

    def _lower(self, extent: Extent) -> LoweredMask:
        plane = as_score_plane("mask", self.visible)
        if extent.batch is None or extent.heads is None:
            shape = (plane.shape[0], plane.shape[1], extent.q_len, extent.k_len)
            check_fits_scores("mask", self.visible, shape, self.visible.device)
            return LoweredMask(dense=plane.to(extent.device))
        check_fits_scores("mask", self.visible, (extent.batch, extent.heads, extent.q_len, extent.k_len), extent.device)
        return LoweredMask(dense=plane)

    def __repr__(self) -> str:
        return f"<bool tensor {tuple(self.visible.shape)}>"


def as_mask(mask: Any) -> Mask:
    if isinstance(mask, Mask):
        return mask
    if not isinstance(mask, Tensor):
        raise TypeError(f"mask must be a Mask, such as Causal(), or a bool tensor, got {describe(mask)}")
    if mask.dtype != torch.bool:
        advice = "pass values to add to the scores as bias= (attn_bias= on a layer), or " * mask.is_floating_point()
        raise TypeError(f"mask must be bool, got {mask.dtype}: {advice}write mask.bool() if nonzero means visible")
    return Dense(mask)

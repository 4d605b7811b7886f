"""The `Mask` interface, `&`, and bool tensors as masks."""

from typing import Any

import torch
from torch import Tensor

from .._checks import as_score_plane, check_fits_scores, describe, integer
from .._torch_private import trace_and_operator
from ._layout import Layout, lower_layouts
from ._lowered import Extent, LoweredMask


class Mask:
    """Base of the mask classes. `a & b` shows what both show; either may be a bool tensor."""

    _layout: Layout | None = None  # only BlockSparse has one
    _is_frame = False  # only a cache's slots are: they decide how the masks beside them are lowered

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

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # torch.compile gives every operator with a tensor operand to torch, and never tries the methods above.
        if func in (Tensor.__and__, Tensor.__rand__, Tensor.__iand__, Tensor.bitwise_and):
            return Intersection(as_mask(args[0]), as_mask(args[1]))
        return NotImplemented

    def _lower(self, extent: Extent) -> LoweredMask:
        raise TypeError(
            f"{type(self).__name__} is not one of attnlayers' masks; give a custom pattern as a bool tensor"
        )

    def _lower_joined(self, parts: list["Mask"], extent: Extent) -> LoweredMask:
        raise NotImplementedError

    def _parts(self) -> list["Mask"]:
        return [self]

    def _tensors(self) -> list[Tensor]:
        return [value for value in vars(self).values() if isinstance(value, Tensor)]

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({fields})"


trace_and_operator(Mask)


class Intersection(Mask):
    def __init__(self, first: Mask, second: Mask) -> None:
        self.first, self.second = first, second

    def _lower(self, extent: Extent) -> LoweredMask:
        parts = self._parts()
        for frame in parts:
            if frame._is_frame:
                return frame._lower_joined([part for part in parts if part is not frame], extent)
        layouts = [part._layout for part in parts if part._layout is not None]
        lowered = LoweredMask(blocks=lower_layouts(layouts, extent) if layouts else None)
        for part in parts:
            if part._layout is None:
                lowered = lowered.intersect(part._lower(extent))
        return lowered

    def _parts(self) -> list[Mask]:
        return self.first._parts() + self.second._parts()

    def _tensors(self) -> list[Tensor]:
        return self.first._tensors() + self.second._tensors()

    def __repr__(self) -> str:
        return f"{self.first!r} & {self.second!r}"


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

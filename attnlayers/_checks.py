"""Checks of single arguments, shared by masks, layers and `attention`."""

import difflib
import numbers
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from ._torch_private import is_exporting
from ._tracing import is_traced_size

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    if isinstance(value, type):
        return f"the class {value.__name__}"
    return repr(value) if value is None or isinstance(value, (str, numbers.Number)) else f"a {type(value).__name__}"


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be a bool, got {describe(value)}")
    return value


def integer(name: str, value: Any, minimum: int | None = None) -> int:
    if is_traced_size(value):
        return value
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt, numbers.Integral)):
        raise TypeError(f"{name} must be an int, got {describe(value)}")
    number: Any = value if isinstance(value, (int, torch.SymInt)) else int(value)
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    return number


def real(name: str, value: Any) -> float:
    """A number that float32, in which the kernels take it, can hold."""
    if isinstance(value, bool) or not isinstance(value, (float, int, torch.SymFloat, numbers.Real)):
        raise TypeError(f"{name} must be a Python number, got {describe(value)}")
    number: Any = value
    if not -1e38 < number < 1e38:
        raise ValueError(f"{name} must be finite in float32, got {value}")
    return number if isinstance(value, (float, torch.SymFloat)) else float(number)


def dropout_rate(name: str, value: Any) -> float:
    rate = real(name, value)
    if not 0 <= rate < 1:
        raise ValueError(f"{name} must be at least 0 and below 1, got {value}")
    return rate


def is_named_by(pattern: str, name: str) -> bool:
    """Whether an entry of `skip` names the module, or one that holds it."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def checked_skip(model: nn.Module, skip: Any) -> list[str]:
    patterns = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    names = [name for name, _ in model.named_modules(remove_duplicate=False) if name]
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"skip must hold names of modules, got {describe(pattern)}")
        if not any(is_named_by(pattern, name) for name in names):
            close = difflib.get_close_matches(pattern, {*names, *(name.rpartition(".")[2] for name in names)}, 1)
            advice = f"; did you mean {close[0]!r}?" if close else ""
            raise ValueError(f"skip holds {pattern!r}, which names no module of this {type(model).__name__}{advice}")
    return patterns


def library_class(value: object, package: str, *names: str) -> type | None:
    """The nearest of the value's classes that has one of the names and comes from the package, left unimported."""
    for cls in type(value).__mro__:
        if cls.__name__ in names and f"{cls.__module__}.".startswith(f"{package}."):
            return cls
    return None


def is_overridden(instance: object, cls: type, method: str) -> bool:
    """Whether a subclass, or the instance itself, has replaced that method of `cls`."""
    return method in instance.__dict__ or getattr(type(instance), method) is not getattr(cls, method)


def check_strided(name: str, tensor: Tensor) -> None:
    if tensor.is_nested or tensor.layout != torch.strided:
        raise TypeError(
            f"{name} must be a plain strided tensor, got a {'nested' if tensor.is_nested else 'sparse'} one"
        )


def as_score_plane(name: str, tensor: Tensor) -> Tensor:
    """A mask or bias as a 4-D view."""
    check_strided(name, tensor)
    if tensor.dim() == 4:
        return tensor
    if tensor.dim() == 2:
        return tensor[None, None]
    if tensor.dim() == 3:
        raise ValueError(
            f"a 3-D {name} of shape {tuple(tensor.shape)} is ambiguous: "
            f"write {name}[:, None] for one per sample, or {name}[None] for one per head"
        )
    raise ValueError(f"{name} must be (Tq, Tk) or 4-D, got shape {tuple(tensor.shape)}")


def check_fits_scores(name: str, tensor: Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    """Checks a mask or bias, 2-D or 4-D, against the (B, H, Tq, Tk) scores."""
    if tensor.dim() == 2:
        # No broadcasting here: a (B, Tk) padding mask must not pass as (Tq, Tk) more often than it has to.
        if tensor.shape[0] != shape[2] or tensor.shape[1] != shape[3]:
            raise ValueError(
                f"a 2-D {name} must be (Tq, Tk) = {shape[2:]}, got {tuple(tensor.shape)}; "
                f"for one row per sample, write {name}[:, None, None]"
            )
    elif any(got != 1 and got != needed for got, needed in zip(tensor.shape, shape, strict=True)):
        raise ValueError(f"{name} must broadcast to (B, H, Tq, Tk) = {shape}, got {tuple(tensor.shape)}")
    if tensor.device != device:
        raise ValueError(f"{name} must be on the query's device, {device}, got {tensor.device}")


def surely(condition: bool) -> bool:
    """A test of sizes that only picks a faster way. An exported program has one graph, so all its sizes must pass."""
    if not is_exporting():
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # it loads sympy

    return statically_known_true(condition)

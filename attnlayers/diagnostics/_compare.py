"""One module and one input under every backend."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..backends import UnsupportedError
from ..backends._registry import listed, planner_named
from ..cache import KVCache
from ..layers._switch import attention_layers, set_backend
from ._copies import copied
from ._measure import float_tensors, median_seconds, peak_bytes, relative_error
from ._reference import attention_by_rows

_Call = tuple[nn.Module, tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class ComparisonRow:
    """One backend's results. A figure that could not be measured is None."""

    backend: str
    error: float | None = None
    """max|got - exact| / max(1, max|exact|) against float64, for the worst float tensor in the output."""
    seconds: float | None = None
    """The median wall time of one forward call."""
    peak_bytes: int | None = None
    """The most tensor memory that one call holds beyond the module and its inputs."""
    reason: str | None = None
    """Why the backend did not run; None if it did."""


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """What `compare_backends` found. Print it for a table; `comparison["sdpa"]` is one of its `rows`."""

    rows: tuple[ComparisonRow, ...]
    note: str | None = None
    """Why the error is unknown, if it is."""

    def __getitem__(self, backend: str) -> ComparisonRow:
        for row in self.rows:
            if row.backend == backend:
                return row
        raise KeyError(f"{backend!r} is not among {[row.backend for row in self.rows]}; loop over .rows for all")

    def __repr__(self) -> str:
        width = max(len(name) for name in ("backend", *(row.backend for row in self.rows)))
        lines = [f"{'backend':<{width}}  {'error':>8}  {'time (ms)':>10}  {'peak memory (MiB)':>17}"]
        lines += [f"{row.backend:<{width}}  {_cells(row)}" for row in self.rows]
        return "\n".join(lines if self.note is None else [*lines, self.note])


def _cells(row: ComparisonRow) -> str:
    if row.reason is not None:
        return row.reason
    error = "-" if row.error is None else f"{row.error:.1e}"
    time = "-" if row.seconds is None else f"{row.seconds * 1e3:.3f}"
    memory = "-" if row.peak_bytes is None else f"{row.peak_bytes / 2**20:.2f}"
    return f"{error:>8}  {time:>10}  {memory:>17}"


def compare_backends(module: nn.Module, /, *args: Any, lossy: bool = False, **kwargs: Any) -> Comparison:
    """Measures the error, time and peak memory of `module(*args, **kwargs)` under every backend, then under "auto".

    The calls run in eval mode without gradients, on deep copies, so the module, its inputs and torch's random state
    stay as they were. An accelerator's peak memory statistics are reset. `lossy` adds the backends that give up
    accuracy for speed.
    """
    attention_layers(module)  # raises if there are none
    call, names = (module, args, kwargs), [*listed(lossy), "auto"]
    exact, note = _reference(call)
    return Comparison(rows=tuple(_row(call, name, exact) for name in names), note=note)


class _Trial:
    """A copy of the call under one backend."""

    def __init__(self, call: _Call, backend: str, *, widen: bool = False) -> None:
        (self.module, self.args, self.kwargs), devices = copied(call, widen=widen)
        if torch.device("meta") in devices:
            raise ValueError("compare_backends needs real values, but the module or an input is on the meta device")
        self.accelerators = [device for device in devices if device.type != "cpu"]
        self.module.eval()
        set_backend(self.module, backend)
        held = [value for module in self.module.modules() for value in vars(module).values()]
        values = [*self.args, *self.kwargs.values(), *held]
        self.caches = {value: copy.deepcopy(value) for value in values if isinstance(value, KVCache)}

    def rewind(self) -> None:
        """Takes back what a run added to the caches."""
        for cache, original in self.caches.items():
            vars(cache).update(vars(copy.deepcopy(original)))

    def run(self) -> Any:
        with torch.no_grad():
            return self.module(*self.args, **self.kwargs)

    def forked_rng(self) -> Any:
        device_type = self.accelerators[0].type if self.accelerators else "cpu"
        return torch.random.fork_rng(self.accelerators, device_type=device_type)


def _reference(call: _Call) -> tuple[list[Tensor], str | None]:
    try:
        trial = _Trial(call, "naive", widen=True)
        for layer in attention_layers(trial.module):
            vars(layer)["_attention"] = attention_by_rows
        with trial.forked_rng():
            exact = list(float_tensors(trial.run()))
    except (RuntimeError, TypeError) as error:  # if float64 is not to blame, the first backend raises it again
        return [], "The error is unknown, since the float64 reference failed: " + str(error).partition("\n")[0]
    return exact, None if exact else "The error is unknown, since the output holds no float tensor."


def _row(call: _Call, backend: str, exact: list[Tensor]) -> ComparisonRow:
    try:
        trial = _Trial(call, backend)
        for device in trial.accelerators or [torch.device("cpu")]:
            if backend != "auto" and (reasons := planner_named(backend).unavailable(device)):
                return ComparisonRow(backend=backend, reason=f"unavailable: {'; '.join(reasons)}")
        with trial.forked_rng():
            error = _worst_error(list(float_tensors(trial.run())), exact)
            seconds = median_seconds(trial.run, trial.accelerators, trial.rewind)
            trial.rewind()
            memory = peak_bytes(trial.run, trial.accelerators)
    except UnsupportedError as refusal:
        return ComparisonRow(backend=backend, reason=f"refused: {'; '.join(refusal_reasons(refusal))}")
    except RuntimeError as failure:
        # The CPU allocator has no exception class of its own.
        if not isinstance(failure, torch.OutOfMemoryError) and "DefaultCPUAllocator" not in str(failure):
            raise
        return ComparisonRow(backend=backend, reason="out of memory")
    return ComparisonRow(backend=backend, error=error, seconds=seconds, peak_bytes=memory)


def _worst_error(got: list[Tensor], exact: list[Tensor]) -> float | None:
    if not exact:
        return None
    return max(map(relative_error, got, exact)) if len(got) == len(exact) else torch.inf


def refusal_reasons(refusal: UnsupportedError) -> list[str]:
    """The listed reasons, without the advice around them."""
    lines = [line.strip() for line in str(refusal).splitlines()]
    return [line[2:] for line in lines if line.startswith("- ")] or lines

"""A call of an optimised stack: its own code, with a loop over its blocks that we run."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._torch_private import are_transforms_active, is_in_dual_level, is_replica, never_compiled_alone
from ._adapter import Adapter, Call, Step
from ._graphs import EAGER, Graphs, why_not_replayed
from ._packed_call import PackedCall
from ._packing import has_padding, is_packable
from ._survey import Survey

_MOST_SURVEYS = 6  # training and evaluation, with and without gradients and autocast


class Runner:
    """All that `optimize` keeps for one stack. A copy or a pickle has only its options."""

    def __init__(self, adapter: Adapter, skip_padding: bool, cuda_graphs: bool) -> None:
        self.adapter, self.skip_padding, self.cuda_graphs = adapter, skip_padding, cuda_graphs
        self.graphs = Graphs()
        self.outcomes: Counter[str] = Counter()
        self._surveys: list[Survey] = []  # the latest used is first

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, (self.adapter, self.skip_padding, self.cuda_graphs)

    def forget_what_moved(self) -> None:
        """Those surveys would keep the old tensors alive, and their graphs' memory."""
        with self.graphs.lock:
            self._keep([survey for survey in self._surveys if survey.watch.has_same_tensors()])

    def _keep(self, surveys: list[Survey]) -> None:
        for survey in self._surveys:
            if survey not in surveys:
                self.graphs.forget(survey)
        self._surveys = surveys

    def survey(self, roots: list[nn.Module]) -> Survey:
        with self.graphs.lock:
            found = next((survey for survey in self._surveys if survey.watch.holds(roots)), None)
            if found is None:
                self.forget_what_moved()
                found = Survey(self.adapter, roots)
            self._keep([found, *(survey for survey in self._surveys if survey is not found)][:_MOST_SURVEYS])
            return found

    @never_compiled_alone
    def run(self, stack: nn.Module, stock: Callable[..., Any], call: Call) -> Any:
        """`stock(stack, call)` is the library's own method."""
        if is_replica(stack) or torch.jit.is_tracing() or are_transforms_active() or is_in_dual_level():
            return self.as_before("it is traced, transformed or replicated", stack, stock, call)
        first = next((value for value in call.values() if isinstance(value, Tensor)), None)
        self.graphs.make_room("input", 0 if first is None else first.numel())
        begun = self.adapter.begin(stack, call)
        if isinstance(begun, Step):
            return self._step(begun, stack, stock, call)
        if begun is not None:
            return self.as_before(begun, stack, stock, call)
        blocks = getattr(stack, self.adapter.blocks)
        if (survey := self.survey([blocks])).refusal is not None:
            return self.as_before(survey.refusal, stack, stock, call)
        loop = _Loop(self, survey, stack, call, blocks)
        with self.undisturbed():
            return loop.finished(stock(_with_attribute(stack, self.adapter.blocks, loop), call))

    def as_before(self, reason: str, stack: nn.Module, stock: Callable[..., Any], call: Call) -> Any:
        self.outcomes[f"ran as before: {reason}"] += 1
        with self.undisturbed():
            return stock(stack, call)

    def undisturbed(self) -> contextlib.AbstractContextManager:
        """While another thread captures, the blocks hold stand-ins for their parameters."""
        may_capture = self.cuda_graphs and any(survey.most_replayed for survey in self._surveys)
        return self.graphs.lock if may_capture else contextlib.nullcontext()

    def _step(self, step: Step, stack: nn.Module, stock: Callable[..., Any], call: Call) -> Any:
        inputs, survey = [call[name] for name in step.tensors], self.survey(list(stack.children()))
        reason = survey.refusal if self.cuda_graphs else "cuda_graphs is off"
        if (
            reason is None
            and torch.is_grad_enabled()
            and any(t.requires_grad for t in (*inputs, *survey.watch.tensors))
        ):
            reason = "a step is replayed only without gradients"
        if reason is None and any(tensor.device != survey.device or tensor.numel() == 0 for tensor in inputs):
            reason = "an input is empty or on another device"
        if reason := reason or survey.why_eager(step.tokens) or why_not_replayed(survey.device):
            return self.as_before(reason, stack, stock, call)

        def function(*tensors: Tensor) -> Sequence[Tensor]:
            result = stock(stack, call | dict(zip(step.tensors, tensors, strict=True)))
            return result if isinstance(result, tuple) else (result,)

        outputs, outcome = self.graphs.run((survey, step.key), function, inputs, survey.watch.roots, launch=step.launch)
        self.outcomes[outcome] += 1
        return tuple(outputs) if len(outputs) > 1 else outputs[0]


class _Loop:
    """What the stack's code gets in place of its blocks. Iterated, it gives one callable that runs them all.

    If that code works between the blocks, it gives one for each. Either way the code sees (B, T, E).
    """

    def __init__(self, runner: Runner, survey: Survey, stack: nn.Module, call: Call, blocks: Any) -> None:
        self.runner, self.survey, self.stack, self.call, self.blocks = runner, survey, stack, call, blocks
        self.time_dim, self.output_time_dim = runner.adapter.time_dims(stack)
        self.packed: PackedCall | str | None = None
        self.outcomes: set[str] = set()
        self.latest: Tensor | None = None

    def __len__(self) -> int:
        return len(self.blocks)

    def children(self) -> Iterator[nn.Module]:
        return self.blocks.children()

    def __getitem__(self, index: Any) -> Any:
        return self.blocks[index]

    def __iter__(self) -> Iterator[Callable[..., Any]]:
        blocks, is_split = list(self.blocks), self.runner.adapter.works_between_blocks(self.stack)
        for index, block in enumerate(blocks):
            if isinstance(self.packed, str):
                yield block
            elif is_split or index == 0:
                yield functools.partial(self._run, index, [block] if is_split else blocks)

    def _run(self, index: int, blocks: list[nn.Module], /, *arguments: Any, **options: Any) -> Any:
        runner, x = self.runner, arguments[0] if arguments else options["x"]
        if self.packed is None:
            self.packed = self._packed(x, arguments[1:], options)
        if isinstance(packed := self.packed, str):
            self.outcomes.add(f"ran as before: {packed}")
            return blocks[0](*arguments, **options)
        function = packed.function(runner.adapter, blocks)
        inputs = [packed.packing.pack(x if self.time_dim else x.transpose(0, 1), packed.size), *packed.inputs]
        if reason := packed.why_eager or why_not_replayed(x.device):
            outputs, outcome = function(*inputs), f"{EAGER}: {reason}"
        else:
            key, share = (self.survey, index, len(blocks), packed.form), len(blocks) / len(self.blocks)
            outputs, outcome = runner.graphs.run(key, function, inputs, blocks, share)
        self.outcomes.add(outcome)
        x = packed.packing.unpack(outputs[0])
        self.latest = x if self.time_dim else x.transpose(0, 1).contiguous()
        return self.latest

    def _packed(self, x: Any, arguments: tuple[Any, ...], options: Call) -> PackedCall | str:
        runner, survey = self.runner, self.survey
        if type(x) not in (Tensor, nn.Parameter) or x.is_nested or x.dim() != 3 or x.device != survey.device:
            return "its input is not a plain batch on the weights' device"
        x = x if self.time_dim else x.transpose(0, 1)
        if isinstance(batch := runner.adapter.batch(self.stack, self.call, x, arguments, options), str):
            return batch
        sides = [side for side in (batch.tokens, batch.memory) if side is not None]
        if any(side.x.numel() == 0 for side in sides):
            return "its input is empty"
        if not all(is_packable(side.mask) for side in sides):
            return "its mask has a value for each score, or for each block of them"
        why_eager = survey.why_eager(x.shape[0] * x.shape[1]) if runner.cuda_graphs else "cuda_graphs is off"
        if why_eager and not (runner.skip_padding and any(has_padding(side.mask) for side in sides)):
            return f"there is no padding to skip, and {why_eager}"
        packed = PackedCall(batch, survey, runner.skip_padding, runner.cuda_graphs)
        if packed.is_wasteful:
            return "its backend would compute the scores between samples too"
        runner.graphs.make_room("tokens", packed.size)
        return packed

    def finished(self, result: Any) -> Any:
        """Zeroes the padding again, if a final norm or the loop itself has written to it."""
        self.runner.outcomes.update(self.outcomes)
        if not isinstance(self.packed, PackedCall) or (kept := self.packed.packing.kept) is None:
            return result
        out = result if isinstance(result, Tensor) else result[0]
        if self.latest is not None and out.untyped_storage() is self.latest.untyped_storage():
            return result
        kept = kept if self.output_time_dim else kept.T.contiguous()
        out = out.where(kept.unsqueeze(1 if self.output_time_dim == 2 else 2), 0)
        if isinstance(result, dict):
            result[next(iter(result))] = out
            return result
        return out if isinstance(result, Tensor) else (out, *result[1:])


def _with_attribute(stack: nn.Module, name: str, value: Any) -> nn.Module:
    """The stack with one other attribute, for this call alone. Both share all the rest, writes included."""
    view: nn.Module = object.__new__(_class_with_slot(type(stack), name))  # type: ignore[arg-type]
    object.__setattr__(view, "__dict__", vars(stack))
    object.__setattr__(view, name, value)
    return view


@functools.cache
def _class_with_slot(cls: type, name: str) -> type:
    return type(cls.__name__, (cls,), {"__slots__": (name,), "__module__": cls.__module__})

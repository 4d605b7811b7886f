"""How each call of an optimised stack runs: through our loop, as one replayed step, or as before."""

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._torch_private import are_transforms_active, is_in_dual_level, is_replica, never_compiled_alone
from ._adapter import Adapter, Call, Step
from ._graphs import AS_BEFORE, Graphs, why_not_replayed
from ._loop import Loop, Options
from ._survey import GRAPHS_OFF, Survey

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

    def _survey(self, roots: list[nn.Module]) -> Survey:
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
            return self._as_before("it is traced, transformed or replicated", stack, stock, call)
        first = next((value for value in call.values() if isinstance(value, Tensor)), None)
        self.graphs.make_room("input", 0 if first is None else first.numel())
        begun = self.adapter.begin(stack, call)
        if isinstance(begun, Step):
            return self._step(begun, stack, stock, call)
        if begun is not None:
            return self._as_before(begun, stack, stock, call)
        if (survey := self._survey([getattr(stack, self.adapter.blocks)])).refusal is not None:
            return self._as_before(survey.refusal, stack, stock, call)
        loop = Loop(Options(self.adapter, self.skip_padding, self.cuda_graphs), self.graphs, survey, stack, call)
        with self._undisturbed():
            result = loop.run(stock)
        self.outcomes.update(loop.outcomes)
        return result

    def _as_before(self, reason: str, stack: nn.Module, stock: Callable[..., Any], call: Call) -> Any:
        self.outcomes[f"{AS_BEFORE}: {reason}"] += 1
        with self._undisturbed():
            return stock(stack, call)

    def _undisturbed(self) -> contextlib.AbstractContextManager:
        """While another thread captures, the blocks hold stand-ins for their parameters."""
        may_capture = self.cuda_graphs and any(survey.most_replayed for survey in self._surveys)
        return self.graphs.lock if may_capture else contextlib.nullcontext()

    def _step(self, step: Step, stack: nn.Module, stock: Callable[..., Any], call: Call) -> Any:
        inputs, survey = [call[name] for name in step.tensors], self._survey(list(stack.children()))
        reason = survey.refusal if self.cuda_graphs else GRAPHS_OFF
        learns = torch.is_grad_enabled() and any(t.requires_grad for t in (*inputs, *survey.watch.tensors))
        if reason is None and learns:
            reason = "a step is replayed only without gradients"
        if reason is None and any(tensor.device != survey.device or tensor.numel() == 0 for tensor in inputs):
            reason = "an input is empty or on another device"
        if reason := reason or survey.why_eager(step.tokens) or why_not_replayed(survey.device):
            return self._as_before(reason, stack, stock, call)

        def function(*tensors: Tensor) -> Sequence[Tensor]:
            result = stock(stack, call | dict(zip(step.tensors, tensors, strict=True)))
            return result if isinstance(result, tuple) else (result,)

        outputs, outcome = self.graphs.run((survey, step.key), function, inputs, survey.watch.roots, launch=step.launch)
        self.outcomes[outcome] += 1
        return tuple(outputs) if len(outputs) > 1 else outputs[0]

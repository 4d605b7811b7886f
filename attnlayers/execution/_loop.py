"""One pass through a stack's own code, with a loop over its blocks that we run."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from ._adapter import Adapter, Call
from ._graphs import AS_BEFORE, EAGER, Graphs, why_not_replayed
from ._packed_call import PackedCall
from ._packing import has_padding, is_packable
from ._survey import GRAPHS_OFF, Survey


class Options(NamedTuple):
    adapter: Adapter
    skip_padding: bool
    cuda_graphs: bool


class Loop:
    """What the stack's code gets in place of its blocks. Iterated, it gives one callable that runs them all.

    If that code works between the blocks, it gives one for each. Either way the code sees (B, T, E).
    """

    def __init__(self, options: Options, graphs: Graphs, survey: Survey, stack: nn.Module, call: Call) -> None:
        self.adapter, self.skip_padding, self.cuda_graphs = options
        self.graphs, self.survey, self.stack, self.call = graphs, survey, stack, call
        self.blocks = getattr(stack, self.adapter.blocks)
        self.time_dim, self.output_time_dim = self.adapter.time_dims(stack)
        self.packed: PackedCall | str | None = None
        self.outcomes: set[str] = set()
        self.latest: Tensor | None = None

    def run(self, stock: Callable[..., Any]) -> Any:
        return self._zeroed(stock(_with_attribute(self.stack, self.adapter.blocks, self), self.call))

    def __len__(self) -> int:
        return len(self.blocks)

    def children(self) -> Iterator[nn.Module]:
        return self.blocks.children()

    def __getitem__(self, index: Any) -> Any:
        return self.blocks[index]

    def __iter__(self) -> Iterator[Callable[..., Any]]:
        blocks, is_split = list(self.blocks), self.adapter.works_between_blocks(self.stack)
        for index, block in enumerate(blocks):
            if isinstance(self.packed, str):
                yield block
            elif is_split or index == 0:
                yield functools.partial(self._run_blocks, index, [block] if is_split else blocks)

    def _run_blocks(self, index: int, blocks: list[nn.Module], /, *arguments: Any, **options: Any) -> Any:
        x = arguments[0] if arguments else options["x"]
        if self.packed is None:
            self.packed = self._packed(x, arguments[1:], options)
        if isinstance(packed := self.packed, str):
            self.outcomes.add(f"{AS_BEFORE}: {packed}")
            return blocks[0](*arguments, **options)
        function = packed.function(self.adapter, blocks)
        inputs = [packed.packing.pack(x if self.time_dim else x.transpose(0, 1), packed.size), *packed.inputs]
        if reason := packed.why_eager or why_not_replayed(x.device):
            outputs, outcome = function(*inputs), f"{EAGER}: {reason}"
        else:
            key, share = (self.survey, index, len(blocks), packed.form), len(blocks) / len(self.blocks)
            outputs, outcome = self.graphs.run(key, function, inputs, blocks, share)
        self.outcomes.add(outcome)
        x = packed.packing.unpack(outputs[0])
        self.latest = x if self.time_dim else x.transpose(0, 1).contiguous()
        return self.latest

    def _packed(self, x: Any, arguments: tuple[Any, ...], options: Call) -> PackedCall | str:
        survey = self.survey
        if type(x) not in (Tensor, nn.Parameter) or x.is_nested or x.dim() != 3 or x.device != survey.device:
            return "its input is not a plain batch on the weights' device"
        x = x if self.time_dim else x.transpose(0, 1)
        if isinstance(batch := self.adapter.batch(self.stack, self.call, x, arguments, options), str):
            return batch
        sides = [side for side in (batch.tokens, batch.memory) if side is not None]
        if any(side.x.numel() == 0 for side in sides):
            return "its input is empty"
        if not all(is_packable(side.mask) for side in sides):
            return "its mask has a value for each score, or for each block of them"
        why_eager = survey.why_eager(x.shape[0] * x.shape[1]) if self.cuda_graphs else GRAPHS_OFF
        if why_eager and not (self.skip_padding and any(has_padding(side.mask) for side in sides)):
            return f"there is no padding to skip, and {why_eager}"
        packed = PackedCall(batch, survey, self.skip_padding, self.cuda_graphs)
        if packed.is_wasteful:
            return "its backend would compute the scores between samples too"
        self.graphs.make_room("tokens", packed.size)
        return packed

    def _zeroed(self, result: Any) -> Any:
        """Zeroes the padding again, if a final norm or the loop itself has written to it."""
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

"""What in a model runs on us, what does not, and why."""

from collections.abc import Iterator

from torch import nn

from ..layers._switch import Switchable
from ._convert import check_model, family_of, some_of
from ._family import RUNNER, library_class
from ._optimize import Found, stacks_in


def describe(model: nn.Module) -> str:
    """For `print`: the attention layers and the stacks in `model`, and how an optimised stack's calls have run."""
    check_model(model)
    groups: dict[tuple[str, str], list[str]] = {}
    for name, module in model.named_modules():
        if state := _state_of_attention(module):
            groups.setdefault((type(module).__name__, state), []).append(name or "the model")
    attention = [f"  {some_of(names)} ({kind}): {state}" for (kind, state), names in groups.items()]
    stacks = [f"  {line}" for found in stacks_in(model) for line in _lines_of_stack(found)]
    none = ["  none that attnlayers knows"]
    return "\n".join([type(model).__name__, "attention:", *(attention or none), "stacks:", *(stacks or none)])


def _state_of_attention(module: nn.Module) -> str | None:
    if isinstance(module, Switchable):
        implementation = getattr(vars(module).get("config"), "_attn_implementation", "attnlayers")
        if library_class(module, "attnlayers", "Routed") and not implementation.startswith("attnlayers"):
            return f"converted, but set_attn_implementation has led it to {implementation!r}"
        return f"runs on backend={module.backend!r}"
    if (family := family_of(module)) is None:
        return None
    reasons = family.refusals(module)
    return f"cannot be converted: {'; '.join(reasons)}" if reasons else "not converted"


def _lines_of_stack(found: Found) -> Iterator[str]:
    stack, title = found.stack, f"{found.name} ({type(found.stack).__name__})"
    if (runner := vars(stack).get(RUNNER)) is None:
        yield f"{title}: cannot be optimised: {found.refusal}" if found.refusal else f"{title}: not optimised"
        return
    yield f"{title}: optimised, with skip_padding={runner.skip_padding} and cuda_graphs={runner.cuda_graphs}"
    if found.reads_padding:
        yield "  its padding is kept, since a question-answering head reads it"
    blocks = getattr(stack, found.adapter.blocks)
    if reason := next(filter(None, map(found.adapter.part_refusal, blocks.modules())), None):
        yield f"  now runs as before: {reason}"
    if not runner.outcomes:
        yield "  no call yet, other than under torch.compile of the whole stack, which runs it as before"
    for outcome, calls in runner.outcomes.most_common():
        yield f"  {calls} call{'s' * (calls != 1)} {outcome}"
    if (pool := runner.graphs.pool) is not None:
        count = len(runner.graphs.recordings)
        yield f"  {count} graph{'s' * (count != 1)} in {pool.held_bytes() / 2**20:.0f} MiB"

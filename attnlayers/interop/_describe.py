"""What in a model runs on us, what does not, and why."""

from collections.abc import Iterator

from torch import nn

from .._checks import library_class
from ..layers._switch import Switchable
from ._convert import check_model, family_of, grouped, why_left
from ._family import RUNNER, SKIPPED
from ._optimize import Found, stacks_in
from ._torch_nn import has_lost_nested_path


def describe(model: nn.Module) -> str:
    """For `print`: what looks like attention and the stacks in `model`, and how an optimised stack's calls have run."""
    check_model(model)
    attention = [f"  {line}" for line in grouped(model, _state_of_attention)]
    stacks = [f"  {line}" for found in stacks_in(model) for line in _lines_of_stack(found)]
    none = ["  none that attnlayers knows"]
    return "\n".join([type(model).__name__, "attention:", *(attention or none), "stacks:", *(stacks or none)])


def _state_of_attention(module: nn.Module) -> list[str]:
    implementation = getattr(vars(module).get("config"), "_attn_implementation", None)
    is_routed = str(implementation).startswith("attnlayers")
    if isinstance(module, Switchable):
        if library_class(module, "attnlayers", "Routed") and not is_routed:
            return [f"converted, but set_attn_implementation has led it to {implementation!r}"]
        return [f"runs on backend={module.backend!r}"]
    family, left = family_of(module), why_left(module)
    if family is None and not left:
        return []
    if SKIPPED in vars(module):
        return ["skipped"]
    if family is None or left:
        return [f"left as it is: {'; '.join(left)}"]
    if reasons := family.refusals(module):
        return [f"cannot be converted: {'; '.join(reasons)}"]
    return ["runs on backend='auto', by attn_implementation" if is_routed else "not converted"]


def _lines_of_stack(found: Found) -> Iterator[str]:
    stack, title = found.stack, f"{found.name} ({type(found.stack).__name__})"
    if (runner := vars(stack).get(RUNNER)) is None:
        yield f"{title}: cannot be optimised: {found.refusal}" if found.refusal else f"{title}: not optimised"
        if has_lost_nested_path(stack):
            advice = "" if found.refusal else "; optimize(model) leaves it out again"
            yield f"  without torch's nested fast path, its inference computes on the padding{advice}"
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

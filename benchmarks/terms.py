"""What a position term or a general mask costs, beside the same call without it and beside FlexAttention."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from tqdm import tqdm

from attnlayers import ALiBi, BlockSparse, Causal, DistanceBias, Global, RelativeKeys, Window, attention

from .markdown import table, verdict
from .timing import device_timer, duel, host_timer, peak_bytes

Shape = tuple[int, int, int, int]  # batch, length, heads, head dim
_CHECKED_ROWS = 16
_SHORT = 256  # the length on the CPU, where only the benchmark itself is tested


class Call(NamedTuple):
    """`run`, `sees` and `adds` take the query, the key, the value and the `tensors`. The last two define it anew."""

    run: Callable[..., Tensor]
    tensors: Sequence[Tensor] = ()
    sees: Callable[[Tensor, Tensor], Tensor] | None = None  # of (n, 1) queries and (Tk,) keys
    adds: Callable[..., Tensor] | None = None  # of those, and the `tensors`


class Contest(NamedTuple):
    name: str
    shape: Shape
    backward: bool
    ours: Call
    beside: Call
    target: float
    flex: Call | None = None


def _with_term(term: Callable[..., Any], tensors: Sequence[Tensor], adds: Callable[..., Tensor], plain: Call) -> Call:
    return Call(lambda *inputs: plain.run(*inputs[:3], bias=term(*inputs[3:])), tensors, plain.sees, adds)


def _masked(mask: Any = None, sees: Callable[[Tensor, Tensor], Tensor] | None = None) -> Call:
    return Call(partial(attention, mask=mask), sees=sees)


def _flex(like: Call, score_mod: Callable[..., Tensor], length: int, **options: int) -> Call:
    compiled, sees, device = torch.compile(flex_attention, dynamic=False), like.sees, like.tensors[0].device
    blocks = sees and create_block_mask(lambda b, h, i, j: sees(i, j), None, None, length, length, device)

    def run(query: Tensor, key: Tensor, value: Tensor, tensor: Tensor) -> Tensor:
        def with_term(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return score + score_mod(h, i, j, tensor)

        return compiled(query, key, value, with_term, blocks, kernel_options=options)

    return like._replace(run=run)


def _random_blocks(size: int, heads: int, length: int, device: str) -> Call:
    count = -(-length // size)
    layout = torch.rand(1, heads, count, count, device=device).argsort(3) < max(1, round(count / 10))
    return _masked(BlockSparse(layout, (size, size)), lambda i, j: layout[:, :, i // size, j // size])


def contests(device: str) -> Iterator[Contest]:
    def sized(batch: int, length: int, heads: int, head_dim: int) -> Shape:
        return (batch, length, heads, head_dim) if device == "cuda" else (1, _SHORT, 2, 16)

    def relative_term(i: Tensor, j: Tensor, rows: Tensor, keys: Tensor) -> Tensor:
        products = rows[:, :, i[:, 0]] @ keys.mT / rows.shape[3] ** 0.5
        return products.take_along_dim((j - i + keys.shape[1] // 2)[None, None], 3)

    def by_distance(h: Any, i: Tensor, j: Tensor, entries: Tensor) -> Tensor:
        return entries[h, (j - i + 128).clamp(0, 256)]

    torch.manual_seed(0)
    random, plain = partial(torch.randn, device=device, dtype=torch.bfloat16), _masked()
    batch, length, heads, head_dim = shape = sized(32, 750, 8, 64)
    tensors = random(batch, heads, length, head_dim), random(heads, 2 * length - 1, head_dim)
    for backward, target in ((False, 0.5), (True, 0.45)):
        yield Contest(
            "RelativeKeys", shape, backward, _with_term(RelativeKeys, tensors, relative_term, plain), plain, target
        )

    _, length, heads, _ = shape = sized(2, 8192, 16, 128)
    slopes, causal = (
        2 ** (-8 * torch.arange(1, heads + 1, device=device) / heads),
        _masked(Causal(), lambda i, j: j <= i),
    )
    alibi = _with_term(ALiBi, [slopes], lambda i, j, slopes: slopes[:, None, None] * (j - i), causal)
    flex = _flex(alibi, lambda h, i, j, slopes: slopes[h] * (j - i), length) if device == "cuda" else None
    yield Contest("causal ALiBi", shape, False, alibi, causal, 0.92, flex)

    _, length, heads, _ = shape = sized(8, 2048, 12, 64)
    learned = _with_term(DistanceBias, [random(heads, 257).float()], partial(by_distance, slice(None)), plain)
    # With its default stages, FlexAttention runs out of shared memory here.
    flex = _flex(learned, by_distance, length, num_stages=2) if device == "cuda" else None
    yield Contest("DistanceBias", shape, True, learned, plain, 0.7, flex)

    _, length, _, _ = shape = sized(4, 8192, 16, 128)
    window = _masked(Window(256, 256), lambda i, j: (i - j).abs() <= 256)
    as_tensor = _masked(Window(256, 256).to_dense(length, length, device=device), window.sees)
    yield Contest("a window as a bool tensor, beside Window", shape, False, as_tensor, window, 0.7)

    _, length, heads, _ = shape = sized(1, 118806, 3, 128)
    fine, coarse = (_random_blocks(size, heads, length, device) for size in (64, 128))
    yield Contest("64 × 64 blocks at sparsity 0.9, beside 128 × 128", shape, False, fine, coarse, 0.6)

    union = _masked(Window(256, 256) | Global(16, 16), lambda i, j: ((i - j).abs() <= 256) | (i < 16) | (j < 16))
    yield Contest("a window or Global(16, 16), beside the window", sized(4, 16384, 16, 128), False, union, window, 0.65)


def _results(run: Callable[..., Tensor], inputs: Sequence[Tensor], upstream: Tensor | None) -> Sequence[Tensor]:
    if upstream is None:
        return [run(*inputs)]
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    out = run(*leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, upstream)


def checked_error(call: Call, heads: Sequence[Tensor], upstream: Tensor | None) -> float:
    """Against float64 on sampled rows, which alone get a gradient. Raises if no rounding explains it."""
    length, inputs = heads[0].shape[2], [*heads, *call.tensors]
    rows = torch.linspace(0, length - 1, _CHECKED_ROWS, device=heads[0].device).long()
    i, j = rows[:, None], torch.arange(length, device=rows.device)

    def formula(query: Tensor, key: Tensor, value: Tensor, *tensors: Tensor) -> Tensor:
        scores = query[:, :, rows] @ key.mT / query.shape[3] ** 0.5 + (call.adds(i, j, *tensors) if call.adds else 0)
        return (scores.masked_fill(~call.sees(i, j), -torch.inf) if call.sees else scores).softmax(3) @ value

    sampled = None if upstream is None else upstream[:, :, rows]
    exact = _results(formula, [t.double() for t in inputs], None if sampled is None else sampled.double())
    out, *gradients = _results(
        call.run, inputs, None if sampled is None else (0 * upstream).index_copy(2, rows, sampled)
    )
    error = max(
        ((got - right).norm() / right.norm()).item()
        for got, right in zip([out[:, :, rows], *gradients], exact, strict=True)
    )
    if not error < 2 * torch.finfo(out.dtype).eps:
        raise AssertionError(f"the result is off by {error:.1e}")
    return error


def runners(contest: Contest, device: str) -> dict[str, Callable[[], object]]:
    """Each side's call, checked."""
    batch, length, head_count, head_dim = contest.shape
    *heads, upstream = torch.randn(4, batch, head_count, length, head_dim, device=device, dtype=torch.bfloat16)
    upstream = upstream if contest.backward else None
    calls = {side: call for side in ("ours", "beside", "flex") if (call := getattr(contest, side)) is not None}
    for call in calls.values():
        checked_error(call, heads, upstream)
    return {side: partial(_results, call.run, [*heads, *call.tensors], upstream) for side, call in calls.items()}


def _measure(contest: Contest, device: str) -> dict[str, Any]:
    runs = runners(contest, device)
    peaks = {side: peak_bytes(run, device) for side, run in runs.items()}
    timers = {side: (device_timer if device == "cuda" else host_timer)(run) for side, run in runs.items()}
    seconds = {side: duel(timers["ours"], timer) for side, timer in timers.items() if side != "ours"}
    case = f"{contest.name}, {contest.shape}" + ", with backward" * contest.backward
    return {"case": case, "seconds": seconds, "peak_bytes": peaks, "target": contest.target}


def measure(device: str = "cuda") -> list[dict[str, Any]]:
    return [_measure(contest, device) for contest in tqdm(contests(device), leave=False, disable=None)]


def text(rows: list[dict[str, Any]], heading: str = "terms: position terms and general masks, by graph replay") -> str:
    def cells(row: dict[str, Any]) -> list[str]:
        (ours, beside), flex, peaks = row["seconds"]["beside"], row["seconds"].get("flex"), row["peak_bytes"]
        times = [
            f"{ours * 1e6:.0f}",
            f"{beside * 1e6:.0f}",
            f"{beside / ours:.2f}",
            verdict(beside / ours, row["target"]),
        ]
        memory = [f"{peaks[side] / 2**20:.0f}" for side in ("ours", "beside")]
        return [row["case"], *times, "" if flex is None else f"{flex[1] / flex[0]:.2f}", *memory]

    columns = [
        "case",
        "ours, µs",
        "beside, µs",
        "speed-up",
        "target",
        "over FlexAttention",
        "peak MiB",
        "beside, peak MiB",
    ]
    return f"### {heading}\n\n{table(columns, map(cells, rows))}\n"

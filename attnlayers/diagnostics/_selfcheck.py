"""The trials of `attnlayers check`: each backend against a float64 formula that shares no code with any of them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ..backends import UnsupportedError
from ..backends._registry import BACKENDS
from ..biases import ALiBi, DistanceBias, RelativeKeys
from ..biases._base import Bias
from ..functional import attention
from ..masks import BlockSparse, Causal, Chunked, Global, Mask, Packed, Padding, Window
from ._compare import refusal_reasons
from ._measure import l2_error, relative_error

_HEADS = 4
_LENGTH = 203  # more than one tile, and a multiple of none
_ENTRIES = 301  # of a position term's table, so that the furthest keys lie beyond it
_FLOAT32_BOUND = 1e-5
_LOSSY_BOUND = 0.05  # of the output's `l2_error`, and of the LSE's usual one
_NAIVE_BOUND_IN_EPS = 16  # the others' 16-bit bounds come from naive's error, so that needs a bound too


class TermCase(NamedTuple):
    """`adds(j - i, *tensors)` defines anew what `make(*tensors)` adds to the scores."""

    make: Callable[..., Bias]
    shapes: tuple[tuple[int, ...], ...]
    adds: Callable[..., Tensor]


def _entries(distance: Tensor) -> Tensor:
    return (distance + _ENTRIES // 2).clamp(0, _ENTRIES - 1)


_ALIBI = TermCase(partial(ALiBi, _HEADS), (), lambda distance: -distance.abs() / 4 ** torch.arange(1, 5)[:, None, None])
_GATED = TermCase(
    lambda table, gate: DistanceBias(table, gate=gate),
    ((_HEADS, _ENTRIES), (2, _HEADS, _LENGTH)),
    lambda distance, table, gate: table[:, _entries(distance)] * gate[..., None],
)
_RELATIVE = TermCase(
    RelativeKeys,
    ((2, _HEADS, _LENGTH, 64), (_HEADS, _ENTRIES, 64)),
    lambda distance, query, keys: (query @ keys.mT / 8).take_along_dim(_entries(distance)[None, None], 3),
)


@dataclass(frozen=True)
class Case:
    """One call. `sees(b, i, j)` defines its mask anew, on index tensors; without `mask`, it is passed as a tensor."""

    name: str
    dtypes: tuple[torch.dtype, ...] = (torch.float16, torch.bfloat16, torch.float32)
    mask: Callable[[], Mask] | None = None
    sees: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
    batch: int = 2
    q_len: int = _LENGTH
    k_len: int = _LENGTH
    key_heads: int = _HEADS
    head_dim: int = 64
    value_dim: int = 64
    bias_shape: tuple[int, ...] | None = None
    term: TermCase | None = None
    softcap: float | None = None
    sinks: bool = False
    lse: bool = False
    nan_in_hidden_keys: bool = False
    paged_lengths: tuple[int, int] | None = None  # the keys then lie in pages of 16, last first


# A case that needs a CUDA kernel of its own takes one 16-bit dtype only, since each kernel takes seconds to compile.
_FP16 = (torch.float16, torch.float32)
_BF16 = (torch.bfloat16, torch.float32)

_CASES = (
    Case("no mask"),
    Case("causal", mask=Causal, sees=lambda b, i, j: j <= i),
    Case("causal cross, GQA", mask=Causal, sees=lambda b, i, j: j <= i + _LENGTH - 150, q_len=150, key_heads=2),
    Case("window", mask=lambda: Window(40, 7), sees=lambda b, i, j: (i - 40 <= j) & (j <= i + 7)),
    Case("chunked", mask=lambda: Chunked(48, 1), sees=lambda b, i, j: (j // 48 == i // 48) | (j // 48 == i // 48 - 1)),
    Case(
        "padding with NaN",
        mask=lambda: Padding([190, 60], [190, 60]),
        sees=lambda b, i, j: torch.maximum(i, j) < torch.where(b == 0, 190, 60),
        nan_in_hidden_keys=True,
    ),
    Case(
        "packed and causal",
        mask=lambda: Packed([0, 50, 190]) & Causal(),
        sees=lambda b, i, j: ((i < 50) == (j < 50)) & (j <= i) & (i < 190),
        batch=1,
    ),
    Case(
        "block-sparse",
        mask=lambda: BlockSparse(torch.tensor([[[[False, True], [True, True]]]])),
        sees=lambda b, i, j: (i >= 128) | (j >= 128),
    ),
    Case(
        "blocks of 64",
        _FP16,
        mask=lambda: BlockSparse(~torch.eye(4, dtype=torch.bool)[None, None], (64, 64)),
        sees=lambda b, i, j: i // 64 != j // 64,
    ),
    Case(
        "window or global",
        _BF16,
        mask=lambda: Window(20, 20) | Global(3, 2),
        sees=lambda b, i, j: ((i - j).abs() <= 20) | (j < 3) | (i < 2),
    ),
    Case(
        "packed, restarting",
        mask=lambda: Packed([0, 50, _LENGTH], restart=True) & Chunked(48, 0),
        sees=lambda b, i, j: ((i < 50) == (j < 50)) & ((i - 50 * (i >= 50)) // 48 == (j - 50 * (j >= 50)) // 48),
        batch=1,
    ),
    Case("LSE, empty rows", mask=lambda: Causal(-9), sees=lambda b, i, j: j <= i - 9, lse=True),
    Case("sinks", mask=Causal, sees=lambda b, i, j: j <= i, sinks=True, lse=True),
    Case("dense mask", _FP16, sees=lambda b, i, j: ((b + 3 * i + j * j) % 5 < 3) & (i != 7)),
    Case("dense, empty tiles", _FP16, sees=lambda b, i, j: (j <= i) & (j > i - 300), q_len=600, k_len=600),
    Case("key bias", _FP16, bias_shape=(2, 1, 1, _LENGTH)),
    Case("full bias", _BF16, bias_shape=(2, _HEADS, _LENGTH, _LENGTH)),
    Case("ALiBi", _BF16, mask=Causal, sees=lambda b, i, j: j <= i, term=_ALIBI),
    Case("DistanceBias", _FP16, term=_GATED),
    Case("RelativeKeys", _BF16, term=_RELATIVE),
    Case("softcap", _BF16, softcap=2.0),
    Case("head dims 40, 24", _FP16, head_dim=40, value_dim=24),
    Case("head dim 128", _BF16, head_dim=128, value_dim=128),
    Case("head dim 256", _FP16, head_dim=256, value_dim=256),
    Case("head dims 320, 264", (torch.bfloat16,), batch=1, q_len=70, k_len=90, head_dim=320, value_dim=264),
    Case("pages", _BF16, sees=lambda b, i, j: j < 200 - 170 * b, k_len=208, paged_lengths=(200, 30)),
    Case(
        "paged decoding",
        _BF16,
        sees=lambda b, i, j: j < 1100 - 999 * b,
        q_len=2,
        k_len=1104,
        key_heads=1,
        paged_lengths=(1100, 101),
    ),
)


class Outcome(NamedTuple):
    status: Literal["passed", "refused", "failed"]
    error: float = math.nan
    details: Sequence[str] = ()

    @staticmethod
    def of(errors: dict[str, float], bounds: dict[str, float]) -> "Outcome":
        excesses = [
            f"{name} has error {error:.1e}, above {bounds[name]:.1e}"
            for name, error in errors.items()
            if error > bounds[name]
        ]
        return Outcome("failed" if excesses else "passed", max(errors.values()), excesses)


def trials() -> Iterator[tuple[Case, torch.dtype, bool]]:
    """Each case and dtype, without and with a backward pass."""
    return ((case, dtype, backward) for case in _CASES for dtype in case.dtypes for backward in (False, True))


def run_trial(
    case: Case, dtype: torch.dtype, backward: bool, backends: Sequence[str], device: torch.device
) -> list[Outcome]:
    """One outcome per backend. `naive` must be among them."""
    inputs = _inputs(case, dtype)
    visible = _visible(case)
    exact_inputs = {name: tensor.double() for name, tensor in inputs.items()}
    exact = _results(partial(_formula, case, visible), exact_inputs, backward)
    if case.nan_in_hidden_keys:
        for name in ("key", "value"):
            inputs[name] = inputs[name].masked_fill(~visible.any(2)[..., None], torch.nan)

    errors: dict[str, dict[str, float]] = {}
    outcomes = {}
    for backend in backends:
        try:
            on_device = {name: tensor.to(device) for name, tensor in inputs.items()}
            got = _results(partial(_attend, case, visible, backend), on_device, backward)
            errors[backend] = {name: relative_error(got[name], exact[name]) for name in exact}
            if backend not in BACKENDS:
                lossy = errors.pop(backend) | {"out": l2_error(got["out"], exact["out"])}
                outcomes[backend] = Outcome.of(lossy, dict.fromkeys(lossy, _LOSSY_BOUND))
        except UnsupportedError as refusal:
            outcomes[backend] = Outcome("refused", details=refusal_reasons(refusal))
        except Exception as crash:  # the other backends still deserve their verdict
            outcomes[backend] = Outcome("failed", details=[f"{type(crash).__name__}: {crash}"])
    for backend, own in errors.items():
        outcomes[backend] = _judge(own, None if backend == "naive" else errors.get("naive"), dtype)
    return [outcomes[backend] for backend in backends]


def _judge(errors: dict[str, float], naive_errors: dict[str, float] | None, dtype: torch.dtype) -> Outcome:
    eps = torch.finfo(dtype).eps
    if dtype == torch.float32 or naive_errors is None:
        bound = _FLOAT32_BOUND if dtype == torch.float32 else _NAIVE_BOUND_IN_EPS * eps
        return Outcome.of(errors, dict.fromkeys(errors, bound))
    return Outcome.of(
        errors, {name: 2 * min(naive_errors[name], _NAIVE_BOUND_IN_EPS * eps) + 2 * eps for name in errors}
    )


def _inputs(case: Case, dtype: torch.dtype) -> dict[str, Tensor]:
    random = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    inputs = {  # transposed, as the layers pass them
        "query": random(case.batch, case.q_len, _HEADS, case.head_dim).transpose(1, 2),
        "key": random(case.batch, case.k_len, case.key_heads, case.head_dim).transpose(1, 2),
        "value": random(case.batch, case.k_len, case.key_heads, case.value_dim).transpose(1, 2),
    }
    if case.bias_shape is not None:
        inputs["bias"] = random(case.bias_shape).index_fill(3, torch.tensor([5, 140]), -torch.inf)
    if case.term is not None:
        inputs |= {f"term's tensor {n}": random(shape) / 2 for n, shape in enumerate(case.term.shapes)}
    if case.sinks:
        inputs["sinks"] = random(_HEADS)
    return {name: tensor.to(dtype) for name, tensor in inputs.items()}


def _visible(case: Case) -> Tensor:
    b, i, j = torch.meshgrid(
        torch.arange(case.batch), torch.arange(case.q_len), torch.arange(case.k_len), indexing="ij"
    )
    return (torch.ones_like(j, dtype=torch.bool) if case.sees is None else case.sees(b, i, j))[:, None]


def _of_term(inputs: dict[str, Tensor]) -> list[Tensor]:
    return [tensor for name, tensor in inputs.items() if name.startswith("term")]


def _formula(case: Case, visible: Tensor, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    key, value = (inputs[name].repeat_interleave(_HEADS // case.key_heads, 1) for name in ("key", "value"))
    scores = inputs["query"] @ key.mT / math.sqrt(case.head_dim)
    if case.softcap is not None:
        scores = case.softcap * torch.tanh(scores / case.softcap)
    if "bias" in inputs:
        scores = scores + inputs["bias"]
    if case.term is not None:
        distance = torch.arange(case.k_len) - torch.arange(case.q_len)[:, None]
        scores = scores + case.term.adds(distance, *_of_term(inputs))
    terms = scores.exp() * visible  # unit-scale scores cannot overflow in float64
    total = terms.sum(3) + (inputs["sinks"].exp()[:, None] if case.sinks else 0)
    divisor = total.masked_fill(total == 0, 1)
    out = terms @ value / divisor[..., None]
    return {"out": out, "lse": divisor.log().masked_fill(total == 0, -torch.inf)} if case.lse else {"out": out}


def _attend(case: Case, visible: Tensor, backend: str, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    mask: Mask | Tensor | None = None
    if case.paged_lengths is not None:
        key, value = (inputs[n].unflatten(2, (-1, 16)).transpose(1, 2).flatten(0, 1).flip(0) for n in ("key", "value"))
        table = torch.arange(len(key)).flip(0).view(case.batch, -1)
        pages: dict[str, Any] = {"page_table": table, "key_lengths": case.paged_lengths}
        return {"out": attention(inputs["query"], key, value, **pages, backend=backend)}
    if case.sees is not None:
        mask = visible.to(inputs["query"].device) if case.mask is None else case.mask()
    run: Callable = partial(attention, mask=mask, softcap=case.softcap, backend=backend)
    if case.term is not None:
        return {"out": run(inputs["query"], inputs["key"], inputs["value"], bias=case.term.make(*_of_term(inputs)))}
    if not case.lse:
        return {"out": run(**inputs)}
    out, lse = run(**inputs, return_lse=True)
    return {"out": out, "lse": lse}


def _results(
    run: Callable[[dict[str, Tensor]], dict[str, Tensor]], inputs: dict[str, Tensor], backward: bool
) -> dict[str, Tensor]:
    """The outputs by name and, if asked for, the gradients."""
    inputs = {name: tensor.detach().requires_grad_(backward) for name, tensor in inputs.items()}
    with torch.set_grad_enabled(backward):
        outputs = run(inputs)
    if not backward:
        return outputs
    generator = torch.Generator().manual_seed(1)
    # Multiples of 1/8 are the same numbers in every dtype.
    upstream = [(torch.randint(-8, 9, out.shape, generator=generator) / 8).to(out) for out in outputs.values()]
    gradients = torch.autograd.grad(list(outputs.values()), list(inputs.values()), upstream)
    return outputs | {f"{name} gradient": gradient for name, gradient in zip(inputs, gradients, strict=True)}

"""Int8Linear beside float16 nn.Linear, and beside bitsandbytes where that is installed."""

import importlib
import importlib.util
import statistics
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from attnlayers import Int8Linear
from attnlayers.backends._plans import CACHE
from attnlayers.kernels.cuda.int8 import launch
from attnlayers.kernels.cuda.jit.compiler import Target

from .markdown import table, verdict
from .timing import cold_timer, duel, host_timer

THRESHOLD = 6.0


class Case(NamedTuple):
    in_features: int
    out_features: int
    tokens: int
    outlier_columns: int = 8
    target: float | None = None  # for the speed-up over float16
    mma_sync: bool = False  # whether it runs the kernels that serve every card


_TOKENS = (1, 32, 512, 8192)
CASES = [
    *(Case(8192, 28672, tokens, target=target) for tokens, target in zip(_TOKENS, (1.5, 1.5, 1.2, 1.4), strict=True)),
    *(Case(4096, 4096, tokens, target=1) for tokens in _TOKENS),
    *(Case(8192, 28672, tokens, round(0.4 * 8192), target=0.8) for tokens in _TOKENS),
    *(Case(8192, 28672, tokens, mma_sync=True) for tokens in _TOKENS[1:]),
]


def activations(case: Case) -> Tensor:
    """Every token has an outlier in every one of the outlier columns."""
    x = torch.randn(case.tokens, case.in_features, device="cuda").clamp(-5, 5)
    columns = torch.randperm(case.in_features)[: case.outlier_columns]
    x[:, columns] = 4 * x[:, columns] + 2 * THRESHOLD * x[:, columns].sign()
    return x.half()


def checked_error(layer: nn.Module, linear: nn.Linear, x: Tensor) -> float:
    """The relative error against the float weights in float64, on some tokens and features. Raises above 2%."""
    tokens, features = slice(None, None, 61), slice(None, None, 17)
    exact = x[tokens].double() @ linear.weight[features].double().T + linear.bias[features]
    error = ((layer(x)[tokens, features] - exact).norm() / exact.norm()).item()
    if not error < 0.02:
        raise AssertionError(f"{layer} on {tuple(x.shape)}: the result is off by {error:.1e}")
    return error


def _bitsandbytes(linear: nn.Linear) -> nn.Module:
    bnb = importlib.import_module("bitsandbytes")
    layer = bnb.nn.Linear8bitLt(
        linear.in_features, linear.out_features, has_fp16_weights=False, threshold=THRESHOLD, device="meta"
    )
    values, absmax, _ = bnb.functional.int8_vectorwise_quant(linear.weight.detach())
    layer.weight = bnb.nn.Int8Params(values, requires_grad=False, CB=values, SCB=absmax)
    layer.bias = linear.bias
    return layer.eval()


@torch.no_grad()
def measure_case(case: Case) -> dict[str, Any]:
    torch.manual_seed(0)
    linear = nn.Linear(case.in_features, case.out_features, device="cuda", dtype=torch.float16)
    layer, x = Int8Linear.from_float(linear, threshold=THRESHOLD), activations(case)
    row = {**case._asdict(), "error": checked_error(layer, linear, x), "bitsandbytes": None}
    checked_error(linear, linear, x)
    row["ours"], row["float16"] = duel(cold_timer(partial(layer, x)), cold_timer(partial(linear, x)))
    if case.tokens == 1:
        row["host"] = duel(host_timer(partial(layer, x)), host_timer(partial(linear, x)), rounds=2)
    if importlib.util.find_spec("bitsandbytes"):
        theirs = _bitsandbytes(linear)
        checked_error(theirs, linear, x)
        timer = cold_timer(partial(theirs, x), graph=False)  # it reads the outlier count on the host
        row["bitsandbytes"] = statistics.median(timer() for _ in range(3))
    return row


def _as_on_other_cards(case: Case) -> dict[str, Any]:
    target = Target(launch.target_for(0).architecture)
    with mock.patch.object(launch, "target_for", lambda _: target), mock.patch.dict(CACHE, clear=True):
        return measure_case(case)


def measure() -> list[dict[str, Any]]:
    return [_as_on_other_cards(case) if case.mma_sync else measure_case(case) for case in CASES]


def text(rows: list[dict[str, Any]]) -> str:
    def cells(row: dict[str, Any]) -> list[object]:
        speedup = row["float16"] / row["ours"]
        return [
            f"{row['in_features']} → {row['out_features']}" + ", on mma.sync" * row["mma_sync"],
            row["outlier_columns"],
            row["tokens"],
            f"{row['ours'] * 1e6:.1f}",
            f"{row['float16'] * 1e6:.1f}",
            f"{speedup:.2f}",
            verdict(speedup, row["target"]),
            f"{row['bitsandbytes'] * 1e6:.0f}" if row["bitsandbytes"] else "not installed",
            f"{row['error']:.0e}",
        ]

    heading = "### int8: Int8Linear on float16 tokens, with the L2 cache flushed"
    columns = ["features", "outlier columns", "tokens", "ours, µs", "float16, µs", "speed-up", "target"]
    columns += ["bitsandbytes, µs", "error"]
    ours, theirs = (statistics.median(row["host"][side] for row in rows if "host" in row) for side in (0, 1))
    host = f"An eager call on one token takes {ours * 1e6:.0f} µs of host time, and float16's {theirs * 1e6:.0f} µs."
    return f"{heading}\n\n{table(columns, map(cells, rows))}\n\n{host}\n"

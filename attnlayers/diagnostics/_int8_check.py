"""The trials of `attnlayers check` for `Int8Linear`, against the float64 product with its own weights."""

from collections.abc import Iterator
from typing import Any

import torch

from ..quantization import Int8Linear
from ._measure import l2_error
from ._selfcheck import Outcome

_WIDTH, _FEATURES = 400, 136
_BOUND = 0.02  # rounding a token to int8 costs under 1%, and the result to bfloat16 less
# Between them they reach each product: the tokens, and the share of columns with outliers.
_SIZES = {"int8, 3 tokens": (3, 0.02), "int8, 70 tokens": (70, 0.02), "int8, many outliers": (70, 0.4)}


def trials(device: torch.device) -> Iterator[tuple[str, torch.dtype, Outcome]]:
    for name, (tokens, share) in _SIZES.items():
        for dtype in (torch.float16, torch.bfloat16, torch.float32):
            try:
                errors = _errors(tokens, share, dtype, device)
            except Exception as crash:  # the other trials still deserve their verdict
                yield name, dtype, Outcome("failed", details=[f"{type(crash).__name__}: {crash}"])
            else:
                yield name, dtype, Outcome.of(errors, dict.fromkeys(errors, _BOUND))


def _errors(tokens: int, share: float, dtype: torch.dtype, device: torch.device) -> dict[str, float]:
    seeded: dict[str, Any] = {"generator": torch.Generator().manual_seed(0)}
    state = {
        "weight": torch.randint(-127, 128, (_FEATURES, _WIDTH), dtype=torch.int8, **seeded),
        "weight_scale": torch.rand(_FEATURES, **seeded) / 1000,
        "bias": torch.randn(_FEATURES, **seeded).to(dtype),
    }
    layer = Int8Linear(_WIDTH, _FEATURES, device="meta")
    layer.load_state_dict(state, assign=True)
    x = (torch.randn(tokens, _WIDTH, **seeded) + 8 * (torch.rand(_WIDTH, **seeded) < share)).to(dtype)
    upstream = torch.randn(tokens, _FEATURES, **seeded).to(dtype)
    weight = state["weight"].double() * state["weight_scale"][:, None]
    exact = x.double() @ weight.T + state["bias"]
    out = layer.to(device)(leaf := x.to(device).requires_grad_())
    (gradient,) = torch.autograd.grad(out, leaf, upstream.to(device))
    return {"out": l2_error(out, exact), "input gradient": l2_error(gradient, upstream.double() @ weight)}

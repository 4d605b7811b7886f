"""transformers' rope dict. Every kind slows the pairs down by `factor`, and spares the fast ones a share of that."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from .._checks import describe, flag, real

_CONTEXT = "original_max_position_embeddings"
# For each kind, the keys that it needs and those that it may have.
_KEYS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "default": ((), ()),
    "linear": (("factor",), (_CONTEXT,)),
    "llama3": (("factor", _CONTEXT, "low_freq_factor", "high_freq_factor"), ()),
    "yarn": (
        ("factor", _CONTEXT),
        ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    ),
}


class RopeScaling(NamedTuple):
    kind: str
    factor: float
    # The share that a pair is spared rises from 0 to 1 between these: of its frequency, or in YaRN of its index.
    slowed: float = 0.0
    spared: float = 0.0
    attention_factor: float = 1.0

    def applied(self, frequency: Any, pair: Any) -> Any:
        """To a float and an int, or to tensors of them."""
        if self.kind == "linear":
            return frequency / self.factor
        share = ((pair if self.kind == "yarn" else frequency) - self.slowed) / (self.spared - self.slowed)
        share = share.clamp(0, 1) if isinstance(share, Tensor) else min(max(share, 0), 1)
        return frequency * (share + (1 - share) / self.factor)


def read_scaling(given: Any, dim: int, base: float, has_base: bool) -> tuple[float, RopeScaling | None]:
    """The base, and the scaling unless it is the default. A value of None counts as absent."""
    if not isinstance(given, Mapping):
        raise TypeError(f"scaling must be a dict, as a transformers config's rope_parameters; got {describe(given)}")
    values = {key: value for key, value in given.items() if value is not None}
    kinds = {values.pop(key) for key in ("rope_type", "type") if key in values} or {"default"}
    if len(kinds) > 1 or (kind := kinds.pop()) not in _KEYS:
        raise ValueError(
            f"scaling's rope_type must be one of {list(_KEYS)}, got {given.get('rope_type') or given['type']!r}"
        )
    theta = _positive("rope_theta", values.pop("rope_theta", base))
    if has_base and theta != base:
        raise ValueError(f"scaling's rope_theta, {theta}, contradicts base={base}; give only one of them")
    if values.pop("partial_rotary_factor", 1) != 1:
        raise ValueError("scaling cannot take a partial_rotary_factor; leave it out, and multiply dim by it")
    needed, optional = _KEYS[kind]
    if unknown := [key for key in values if key not in (*needed, *optional)]:
        raise ValueError(f"scaling of rope_type {kind!r} has no key {unknown[0]!r}")
    if missing := [key for key in needed if key not in values]:
        raise ValueError(f"scaling of rope_type {kind!r} needs {missing[0]!r}")
    truncates = flag("scaling's truncate", values.pop("truncate", True))
    mscales = [real(f"scaling's {key}", values.pop(key, 0)) for key in ("mscale", "mscale_all_dim")]
    values = {key: _positive(key, value) for key, value in values.items()}
    if kind == "yarn":
        return theta, _yarn(values, dim, theta, truncates, mscales)
    if kind == "llama3":
        if values["high_freq_factor"] <= values["low_freq_factor"]:
            raise ValueError("scaling's high_freq_factor must be above its low_freq_factor")
        turn = 2 * math.pi / values[_CONTEXT]
        return theta, RopeScaling(
            kind, values["factor"], values["low_freq_factor"] * turn, values["high_freq_factor"] * turn
        )
    return theta, RopeScaling(kind, values["factor"]) if kind == "linear" else None


def _yarn(values: dict[str, float], dim: int, base: float, truncates: bool, mscales: list[float]) -> RopeScaling:
    def pair_that_turns(times: float) -> float:
        """So often within the original context."""
        return dim / 2 * math.log(values[_CONTEXT] / (2 * math.pi * times), base)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(values["factor"], 1))

    fast, slow = pair_that_turns(values.get("beta_fast", 32)), pair_that_turns(values.get("beta_slow", 1))
    if truncates:
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, dim - 1)
    usual = gain(mscales[0]) / gain(mscales[1]) if all(mscales) else gain(1)
    return RopeScaling(
        "yarn", values["factor"], slow + 1e-3 * (slow == fast), fast, values.get("attention_factor", usual)
    )


def _positive(key: str, value: Any) -> float:
    if (number := real(f"scaling's {key}", value)) <= 0:
        raise ValueError(f"scaling's {key} must be positive, got {value}")
    return number

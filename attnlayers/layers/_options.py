"""`scale`, `softcap`, `sinks` and `value_head_dim`: how a layer keeps them, and sees to it that they take effect.

A layer keeps only those that are set, in one private dict, since a subclass or a pickle may be older than they are.
"""

from typing import Any

from torch import Tensor

from .._checks import flag, integer, real
from ._arguments import given
from ._overrides import check_reached, note_reached


def checked_options(scale: Any, softcap: Any, sinks: Any, value_head_dim: Any) -> dict[str, Any]:
    if softcap is not None and (softcap := real("softcap", softcap)) <= 0:
        raise ValueError(f"softcap must be positive, or None for no cap, got {softcap}")
    return given(
        scale=None if scale is None else real("scale", scale),
        softcap=softcap,
        sinks=flag("sinks", sinks) or None,
        value_head_dim=None if value_head_dim is None else integer("value_head_dim", value_head_dim, 1),
    )


def score_options(layer: Any) -> dict[str, Any]:
    """As `attention` takes them."""
    options = {name: value for name, value in layer._given_options.items() if name != "value_head_dim"}
    return {**options, "sinks": own_heads(layer.sinks)} if "sinks" in options else options


def own_heads(parameter: Tensor) -> Tensor:
    """Under tensor parallelism it is a DTensor, and the heads are this rank's."""
    return parameter.to_local() if hasattr(parameter, "to_local") else parameter


def expect_attend(layer: Any, *_: Any) -> None:
    """A hook before a subclass's own `forward`."""
    note_reached("attend", False)


def check_attended(layer: Any, *_: Any) -> None:
    """And the one after it."""
    check_reached(layer, "attend", " and ".join(score_options(layer)))

"""A layer's own work around `attention`, on a device where torch's operators do all of it."""

import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from cache_checks import Launches

import attnlayers
from attnlayers import Causal, KVCache, MultiHeadAttention, RotaryEmbedding, Window
from attnlayers.layers import _rotary
from attnlayers.masks._lowered import Extent

PACKAGE = str(Path(attnlayers.__file__).parent)


def lower_the_mask(query, key, value, *, mask, **_):
    mask._lower(Extent(*query.shape[:3], key.shape[2], query.device))
    return query


def python_calls(function):
    files, before = [], sys.getprofile()
    sys.setprofile(lambda frame, event, _: files.append(frame.f_code.co_filename) if event == "call" else None)
    try:
        function()
    finally:
        sys.setprofile(before)
    return sum(file.startswith(PACKAGE) for file in files)


# Four launches are the projections. With a cache, two more operators keep the count on the host.
@pytest.mark.parametrize(
    ("rotary", "storage", "mask", "most_operators", "most_calls"),
    [
        (True, "fixed", Causal(), 22, 115),
        (True, "fixed", Window(8, 0), 23, 130),
        (True, "rolling", Window(8, 0), 30, 140),
        (True, None, Causal(), 16, 38),
        (False, None, Causal(), 4, 25),
    ],
)
def test_a_call_stays_within_its_operators_and_python_calls(rotary, storage, mask, most_operators, most_calls):
    options = {"device": "meta", "dtype": torch.bfloat16}
    layer = MultiHeadAttention(256, 4, rotary=RotaryEmbedding(64) if rotary else None, **options)
    layer._attention = lower_the_mask
    cache = KVCache(64, rolling=storage == "rolling") if storage else None
    x = torch.empty(2, 1 if storage else 16, 256, **options)
    with torch.set_grad_enabled(cache is None), mock.patch.object(_rotary, "_constants", {}):
        layer(x, mask=mask, cache=cache)
        with Launches() as seen:
            layer(x, mask=mask, cache=cache)
        assert len(seen.names) <= most_operators, seen.names
        assert python_calls(lambda: layer(x, mask=mask, cache=cache)) <= most_calls

"""A converted NeMo Conformer encoder gets its lengths and its context as intervals, and no (B, T, T) mask."""

import copy

import pytest
import torch
from converting import calls  # noqa: F401
from stack_cases import CASES, assert_close, batch_of, fast_conformer, parakeet, step

from attnlayers import convert

NEMO = CASES["nemo"]


@pytest.mark.parametrize(
    ("style", "sizes"),
    [
        *(("regular", sizes) for sizes in ([-1, -1], [3, 1], [-1, 0], [2, -1])),
        *(("chunked_limited", sizes) for sizes in ([4, 1], [-1, 2], [0, 3], [[3, -1], [4, 1]])),
    ],
)
def test_each_context_equals_nemos_without_a_plane(style, sizes, calls):
    is_list = isinstance(sizes[0], list)
    stock = fast_conformer(att_context_style=style, att_context_size=[[4, 1], [2, 1]] if is_list else sizes)
    stock = stock.double().eval()
    stock.att_context_size = sizes[0] if is_list else sizes
    model, batch = convert(copy.deepcopy(stock), "spy"), batch_of(NEMO, [11, 2, 7])
    assert_close(step(NEMO, model, *batch), step(NEMO, stock, *batch))
    assert len(calls) == 2 and all(call._mask.dense is None for call in calls)


@pytest.mark.parametrize("change", ["a hook", "stock attention"])
def test_whatever_expects_nemos_mask_gets_it(change):
    stock = fast_conformer().double().eval()
    model, batch, masks = convert(copy.deepcopy(stock)), batch_of(NEMO, [11, 2, 7]), []
    if change == "a hook":
        model.layers[1].register_forward_pre_hook(lambda _, __, k: masks.append(k["att_mask"].shape), with_kwargs=True)
    else:
        model.layers[1].self_attn = copy.deepcopy(stock.layers[1].self_attn)
    assert_close(step(NEMO, model, *batch), step(NEMO, stock, *batch))
    assert masks == [(3, 11, 11)] * (change == "a hook")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_parakeets_plane_is_lowered_once_in_each_pass(mode, calls):
    model = convert(parakeet().eval(), "spy")
    with mode():
        x, plane = torch.randn(1, 6, 32), torch.ones(1, 1, 6, 6, dtype=torch.bool)
        for real in (5, 3):
            plane[..., real:] = False
            for layer in model.layers:
                layer(x, plane, model.encode_positions(x))
    assert calls[0]._mask is calls[1]._mask and [int(call._mask.keys.end) for call in calls] == [5, 5, 3, 3]

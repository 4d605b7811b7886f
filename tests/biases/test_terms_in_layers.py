"""Position terms with caches, and with subclasses and backends that know only tensors."""

import pickle

import pytest
import torch
from contract import random_inputs
from layer_checks import route  # noqa: F401
from reference import error

from attnlayers import (
    ALiBi,
    Backend,
    Causal,
    DistanceBias,
    Global,
    KVCache,
    MultiHeadAttention,
    Packed,
    Padding,
    RelativeKeys,
    RelPositionMultiHeadAttention,
    TransformerDecoder,
    UnsupportedError,
    Window,
    attention,
    compare_backends,
)
from attnlayers.backends import _registry
from attnlayers.backends._registered import Registered


class ByHand(MultiHeadAttention):
    """As it could be written for 0.1."""

    def attend(self, query, key, value, *, mask=None, attn_bias=None, need_weights=False):
        scores = query @ key.mT * self.head_dim**-0.5 + attn_bias.to(query.dtype)
        visible = mask.to_dense(*scores.shape[2:], device=query.device)
        return scores.masked_fill(~visible, -torch.inf).softmax(3).nan_to_num() @ value, None


def terms(table, keys, x):
    rows = x.unflatten(2, (2, -1)).transpose(1, 2)
    return ALiBi(2) + DistanceBias(table, gate=rows[..., 0]) + RelativeKeys(rows, keys)


@pytest.mark.parametrize("rolling", [False, True])
@pytest.mark.parametrize("kind", [MultiHeadAttention, ByHand, RelPositionMultiHeadAttention])
@pytest.mark.usefixtures("route")
@torch.no_grad()
def test_decoding_after_a_padded_prompt_equals_the_full_pass(device, kind, rolling):
    layer, x = kind(32, 2, device=device), torch.randn(2, 11, 32, device=device)
    tables, cache = [torch.randn(2, 7, *dim, device=device) for dim in ([], [16])], KVCache(12, rolling=rolling)

    def run(x, mask=None, cache=None):
        mask = Window(6, 0) if mask is None else Window(6, 0) & mask
        return layer(x, mask=mask, attn_bias=terms(*tables, x), cache=cache)

    steps = [run(x[:, :5], Padding([5, 3], side="left"), cache)]
    got = torch.cat(steps + [run(tokens, cache=cache) for tokens in x[:, 5:].split([1, 3, 2], 1)], 1)
    assert error(got[:1], run(x[:1])) < 1e-5
    assert error(got[1:, 2:], run(x[1:, 2:])) < 1e-5


def test_a_table_learns_through_cached_steps_of_a_frozen_layer():
    layer, x = MultiHeadAttention(8, 2).requires_grad_(False), torch.randn(1, 6, 8)
    table, cache = torch.randn(2, 5, requires_grad=True), KVCache(8)
    steps = [layer(part, mask=Causal(), attn_bias=DistanceBias(table), cache=cache) for part in x.split(2, 1)]
    whole = layer(x, mask=Causal(), attn_bias=DistanceBias(table))
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), table) for y in (torch.cat(steps, 1), whole)))


@torch.no_grad()
def test_a_compiled_decoder_steps_with_alibi(device):
    torch.compiler.reset()
    decoder = TransformerDecoder(2, 32, 2, 32, cross_attention=False, device=device).eval()
    x, cache, bias = torch.randn(2, 8, 32, device=device), KVCache(8), ALiBi(2)
    compiled = torch.compile(decoder, fullgraph=True, backend="eager")
    steps = [decoder(x[:, :4], attn_bias=bias, cache=cache), compiled(x[:, 4:5], attn_bias=bias, cache=cache)]
    with torch.compiler.set_stance("fail_on_recompile"):
        steps += [compiled(token, attn_bias=bias, cache=cache) for token in x[:, 5:].split(1, 1)]
    assert error(torch.cat(steps, 1), decoder(x, attn_bias=bias.to_dense(8, 8, device=device))) < 1e-5


def test_what_a_cache_cannot_do_is_refused():
    layer, x = MultiHeadAttention(8, 2), torch.randn(1, 4, 8)
    refused = [
        (Window(2, 0), ALiBi(2, offset=0), True, "sets the offsets itself"),
        (Causal(0), ALiBi(2), False, "conflict"),
        (Causal(), ALiBi(2) + torch.zeros(4, 4), False, "a column for each"),
    ]
    for mask, bias, rolling, message in refused:
        with pytest.raises(ValueError, match=message):
            layer(x, mask=mask, attn_bias=bias, cache=KVCache(8, rolling=rolling))


@pytest.mark.parametrize("mask", [Window(1, 1) | Global(1, 1), Packed([0, 4, 9], restart=True) & Causal(1)], ids=repr)
def test_a_subclass_for_0_1_gives_the_layers_result(mask):
    layer, by_hand, x = MultiHeadAttention(32, 2), ByHand(32, 2), torch.randn(1, 9, 32)
    by_hand.load_state_dict(layer.state_dict())
    bias = terms(torch.randn(2, 7), torch.randn(2, 7, 16), x)
    torch.testing.assert_close(by_hand(x, mask=mask, attn_bias=bias), layer(x, mask=mask, attn_bias=bias))


@pytest.mark.usefixtures("route")
def test_a_backend_that_refuses_a_bias_refuses_a_term(monkeypatch):
    class Unbiased(Backend):
        def refusals(self, call):
            return [] if call.bias is None else ["it takes no bias"]

        def run(self, call):
            return call.query, None

    monkeypatch.setitem(_registry.BACKENDS, "unbiased", Registered(Unbiased()))
    with pytest.raises(UnsupportedError, match="it takes no bias"):
        attention(**random_inputs("cpu", torch.float32), bias=ALiBi(2), backend="unbiased")


def test_weights_comparisons_and_pickles_take_terms():
    layer, x = MultiHeadAttention(32, 2), torch.randn(2, 9, 32)
    bias = terms(torch.randn(2, 7), torch.randn(2, 7, 16), x) + torch.randn(9, 9)
    expected = layer(x, attn_bias=bias.to_dense(9, 9), need_weights=True)
    torch.testing.assert_close(layer(x, attn_bias=pickle.loads(pickle.dumps(bias)), need_weights=True), expected)
    errors = [row.error for row in compare_backends(layer, x, attn_bias=bias).rows if row.error is not None]
    assert len(errors) >= 3 and max(errors) < 1e-5

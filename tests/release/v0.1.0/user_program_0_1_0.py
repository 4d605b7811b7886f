"""A user's program, written against the docs of 0.1. It must run unchanged under every later release.

It checks its layer against plain torch, and then the copy of it that it stored under 0.1, with `--store`.
"""

import math
import sys
from pathlib import Path

import torch
from torch import nn

import attnlayers
from attnlayers import Causal, KVCache, Padding, UnsupportedError

STORED = Path(__file__).with_suffix(".pickle")


class Stretched(attnlayers.RotaryEmbedding):
    def __init__(self, dim, factor):
        super().__init__(dim, base=100.0)
        self.scaling = factor

    def frequencies(self, device, dtype):
        return super().frequencies(device, dtype) / self.scaling


class Penalised(attnlayers.MultiHeadAttention):
    """Its own attributes have names that a later release may want for itself."""

    def __init__(self):
        super().__init__(16, 4, num_kv_heads=2, rotary=Stretched(4, 3.0))
        self.scale, self.softcap = 1.7, 0.9
        self.sinks = nn.Parameter(torch.rand(4))

    def project(self, query, key, value):
        query, key, value = super().project(query, key, value)
        return query * self.scale, key, value.clamp(max=self.softcap)

    def attend(self, query, key, value, *, mask=None, attn_bias=None, need_weights=False):
        assert key.shape[:2] == value.shape[:2] == (query.shape[0], self.num_kv_heads)
        distances = self.query_positions(query, key, mask)[:, None, :, None] - torch.arange(key.shape[2])
        penalty = -self.sinks[:, None, None] * distances.abs()
        attn_bias = penalty if attn_bias is None else attn_bias + penalty
        return super().attend(query, key, value, mask=mask, attn_bias=attn_bias, need_weights=need_weights)


class Float64(attnlayers.Backend):
    calls = 0

    def unavailable(self, device):
        return [] if device.type == "cpu" else ["device: it runs on the CPU"]

    def refusals(self, call):
        given = {
            "dropout_p": call.dropout_p > 0,
            "softcap": call.softcap is not None,
            "sinks": call.sinks is not None,
            "return_lse": call.return_lse,
        }
        return [f"{name}: it is not supported" for name, is_given in given.items() if is_given]

    def run(self, call):
        Float64.calls += 1
        query, key, value = (tensor.double() for tensor in call.zero_padded())
        bias = query.new_zeros(1, 1, 1, 1) if call.bias is None else call.bias.double()
        if (visible := call.visible()) is not None:
            bias = torch.where(visible, bias, -math.inf)
        out = nn.functional.scaled_dot_product_attention(query, key, value, bias, scale=call.scale, enable_gqa=True)
        return out.to(call.query.dtype), None

    def kernel(self, call):
        return "float64 with gradients" if call.requires_grad else "float64"


def in_plain_torch(layer, x, lengths):
    query, key, value = (p(x).unflatten(2, (-1, 4)).transpose(1, 2) for p in (layer.q_proj, layer.k_proj, layer.v_proj))
    index = torch.arange(x.shape[1])
    angles = index[:, None] * torch.tensor([1.0, 0.1]) / 3.0

    def turned(heads):
        first, second = heads.chunk(2, 3)
        return torch.cat(
            [first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()], 3
        )

    scores = turned(query * 1.7) @ turned(key).repeat_interleave(2, 1).mT / 2
    scores = scores - layer.sinks[:, None, None] * (index[:, None] - index).abs()
    visible = (index <= index[:, None]) & (index < torch.tensor(lengths)[:, None, None, None])
    weights = scores.masked_fill(~visible, -math.inf).softmax(3)
    return layer.out_proj((weights @ value.clamp(max=0.9).repeat_interleave(2, 1)).transpose(1, 2).flatten(2)), weights


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)


def check_layer(layer, x):
    for backend in ("auto", "naive", "sdpa", "block_sparse", "float64"):
        attnlayers.set_backend(layer, backend)
        got, expected = layer(x, mask=Causal() & Padding([7, 4]), need_weights=True), in_plain_torch(layer, x, [7, 4])
        assert_close(got, expected)
        parameters = list(layer.parameters())
        assert_close(*(torch.autograd.grad(out.square().sum(), parameters) for out, _ in (got, expected)))

        with torch.no_grad():  # prompts of 5 and 3 tokens, and then each sample's next two
            cache, (whole, _) = KVCache(12), in_plain_torch(layer, x, [7, 7])
            layer(x[:, :5], mask=Causal() & Padding([5, 3]), cache=cache)
            for at in ([5, 3], [6, 4]):
                assert_close(layer(x[[0, 1], at][:, None], mask=Causal(), cache=cache)[:, 0], whole[[0, 1], at])
            assert cache.lengths.tolist() == [7, 5]


@torch.no_grad()
def check_in_a_stack(layer, x):
    decoder, cache = attnlayers.TransformerDecoder(2, 16, 4, 24, cross_attention=False).eval(), KVCache(8)
    decoder.layers[1].self_attn = layer
    decoder.backend, calls = "float64", Float64.calls
    assert_close(torch.cat([decoder(part, cache=cache) for part in x.split([5, 1, 1], 1)], 1), decoder(x))
    assert Float64.calls == calls + 8


def check_backend():
    heads = torch.randn(3, 1, 2, 5, 4)
    assert "float64" in attnlayers.available_backends("cpu")
    assert attnlayers.explain(*heads, backend="float64").kernel == "float64"
    assert attnlayers.explain(*heads).backend != "float64"
    try:
        attnlayers.attention(*heads, softcap=30.0, backend="float64")
    except UnsupportedError as error:
        assert "softcap: it is not supported" in str(error)
    else:
        raise AssertionError("the backend's refusal was passed over")


def main():
    torch.manual_seed(0)
    attnlayers.register_backend("float64", Float64())
    check_backend()
    layer, x = Penalised(), torch.randn(2, 7, 16)
    check_layer(layer, x)
    check_in_a_stack(layer, x)
    if "--store" in sys.argv:
        torch.save((layer, x, layer(x).detach()), STORED)
    layer, x, out = torch.load(STORED, weights_only=False)
    assert layer.backend == "float64"
    assert_close(layer(x), out)
    check_layer(layer, x)
    print("all checks passed")


if __name__ == "__main__":
    main()

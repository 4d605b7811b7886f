"""A user's program, written against the docs of 0.2. It must run unchanged under every later release.

It checks a recogniser and a language model, and then the copies of them that it stored under 0.2, with `--store`.
"""

import copy
import sys
from pathlib import Path

import torch
from torch import nn

import attnlayers
from attnlayers import ALiBi, Chunked, Global, KVCache, Packed, Padding, Window
from attnlayers.interop.flash_attn import flash_attn_func, flash_attn_varlen_func
from attnlayers.interop.sdpa import scaled_dot_product_attention

STORED = Path(__file__).with_suffix(".pickle")
CHUNKS = Chunked(4, left_chunks=1)


class Recogniser(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = attnlayers.ConformerEncoder(1, 16, 2, 24, kernel_size=3, causal_conv=True, conv_norm="layer")
        self.head = nn.Linear(16, 5)

    def forward(self, frames, mask=CHUNKS, cache=None):
        return self.head(self.encoder(frames, mask=mask, cache=cache))


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        options = {"cross_attention": False, "num_kv_heads": 1, "sinks": True, "softcap": 5.0, "scale": 0.5}
        self.decoder = attnlayers.TransformerDecoder(2, 16, 2, 24, rotary=attnlayers.RotaryEmbedding(8), **options)
        self.masks, self.term = [Window(3, 0) | Global(1), None], ALiBi(2)

    def forward(self, x, cache=None):
        return self.decoder(x, mask=self.masks, attn_bias=self.term, cache=cache)


class Mine(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(16, 16) for _ in range(4))

    def forward(self, x):
        return self.out((self.query(x) @ self.key(x).mT / 4).softmax(-1) @ self.value(x))


def as_ours(mine):
    layer = attnlayers.MultiHeadAttention(16, 1)
    layer.q_proj, layer.k_proj, layer.v_proj, layer.out_proj = mine.query, mine.key, mine.value, mine.out
    return layer


def assert_close(got, expected, tolerance=1e-4):
    torch.testing.assert_close(got, expected, atol=tolerance, rtol=tolerance)


def check_recogniser(model, x):
    """It is optimised."""
    stock = attnlayers.restore(copy.deepcopy(model))
    assert attnlayers.describe(model) != attnlayers.describe(stock)
    batch = model(x, CHUNKS & Padding([12, 8]))
    assert_close(batch[0], stock(x[:1])[0])
    assert_close(batch[1, :8], stock(x[1:, :8])[0])
    packed = stock(torch.cat([x[:1, :5], x[1:]], 1), CHUNKS & Packed([0, 5, 17], restart=True))
    assert_close(packed[:, 5:], stock(x[1:]))
    cache = KVCache(8, rolling=True)
    assert_close(torch.cat([model(chunk, cache=cache) for chunk in x.split(4, 1)], 1), stock(x))


def check_language_model(model, x):
    whole = model(x)
    for dtype, tolerance in ((None, 1e-4), (torch.int8, 0.05)):
        cache = KVCache(32, num_pages=4, page_size=16, dtype=dtype)
        model(torch.empty(3, 0, 16), cache)
        model(x[:1, :9], cache.select([2]))
        model(x[1:, :4], cache.select([0]))
        at = [9, 4]
        assert_close(model(x[[0, 1], at][:, None], cache.select([2, 0]))[:, 0], whole[[0, 1], at], tolerance)
        cache.reset([2])
        assert cache.lengths.tolist() == [5, 0, 0] and cache.free_pages == 3


def check_functions():
    q, k, v = torch.randn(3, 2, 6, 2, 8)
    heads = [tensor.transpose(1, 2) for tensor in (q, k, v)]
    expected = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
    assert_close(scaled_dot_product_attention(*heads, is_causal=True, backend="naive"), expected)
    assert_close(flash_attn_func(q, k, v, causal=True), expected.transpose(1, 2))
    bounds = torch.tensor([0, 6, 12], dtype=torch.int32)
    flat = flash_attn_varlen_func(*(tensor.flatten(0, 1) for tensor in (q, k, v)), bounds, bounds, 6, 6, causal=True)
    assert_close(flat, expected.transpose(1, 2).flatten(0, 1))
    assert "cutlass_8bit" not in attnlayers.available_backends("cpu", lossy=True)


def check_converter(x):
    attnlayers.register_converter(Mine, as_ours)
    model = nn.Sequential(Mine(), Mine())
    before = model(x)
    assert_close(attnlayers.convert(model, "naive", skip="1")(x), before)
    assert "0.q_proj.weight" in model.state_dict() and "1.query.weight" in model.state_dict()
    assert_close(attnlayers.restore(model)(x), before)


@torch.no_grad()
def main():
    torch.manual_seed(0)
    x, models = torch.randn(2, 12, 16), (attnlayers.optimize(Recogniser().eval()), LanguageModel().eval())
    check_functions()
    check_converter(x)
    if "--store" in sys.argv:
        torch.save((models, x, [model(x) for model in models]), STORED)
    stored, x, outputs = torch.load(STORED, weights_only=False)
    assert_close([model(x) for model in stored], outputs)
    for recogniser, language_model in (models, stored):
        check_recogniser(recogniser, x)
        check_language_model(language_model, x)
    print("all checks passed")


if __name__ == "__main__":
    main()

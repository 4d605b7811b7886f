"""What the layers' tests share: float64 formulas, small models and masks, and the backends to run them on."""

import copy
import math

import pytest
import torch
from hypothesis import strategies as st
from reference import error

from attnlayers import Causal, Padding, RotaryEmbedding, TransformerDecoder, Window, available_backends
from attnlayers.backends import _position_terms, _row_blocks

common_backends = pytest.mark.parametrize("backend", ["naive", "sdpa", "auto"])
half_dtypes = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def every_backend(device):
    return [*available_backends(device), "auto"]


def affine(linear, x):
    return x.double() @ linear.weight.double().T + (0 if linear.bias is None else linear.bias.double())


def attention_formula(layer, query, key, value, visible=True, bias=None):
    """The output and the weights in float64, one head at a time."""
    query, key, value = affine(layer.q_proj, query), affine(layer.k_proj, key), affine(layer.v_proj, value)
    query, key, value = (tensor.split(layer.head_dim, 2) for tensor in (query, key, value))
    group = len(query) // len(key)
    scores = torch.stack([q @ key[h // group].mT for h, q in enumerate(query)], 1) / math.sqrt(layer.head_dim)
    terms = (scores if bias is None else scores + bias.double()).exp() * visible
    total = terms.sum(3, keepdim=True)
    weights = terms / total.masked_fill(total == 0, 1)
    return affine(layer.out_proj, torch.cat([weights[:, h] @ value[h // group] for h in range(len(query))], 2)), weights


def rotary_formula(x, positions, dim, base=10000.0, interleaved=False):
    """Each pair as a complex number, in float64. `positions` is (B or 1, T)."""
    features = list(x.double().unbind(3))
    for pair in range(dim // 2):
        real, imaginary = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + dim // 2)
        turn = torch.exp(1j * positions[:, None].double().cpu() * base ** (-2 * pair / dim)).to(x.device)
        a, b = features[real], features[imaginary]
        features[real], features[imaginary] = a * turn.real - b * turn.imag, a * turn.imag + b * turn.real
    return torch.stack(features, 3)


def assert_same_with_gradients(got, exact, leaves, exact_leaves, bound=1e-5):
    assert (measured := error(got, exact)) < bound, f"the output's error is {measured:.3g}, over {bound:.3g}"
    upstream = torch.randn_like(got) / math.sqrt(got.shape[0] * got.shape[1])
    gradients = torch.autograd.grad(got, leaves, upstream)
    exact_gradients = torch.autograd.grad(exact, exact_leaves, upstream.to(exact.dtype))
    for index, pair in enumerate(zip(gradients, exact_gradients, strict=True)):
        assert (measured := error(*pair)) < bound, f"the error in gradient {index} is {measured:.3g}, over {bound:.3g}"


@st.composite
def masks(draw, batch, q_len, k_len, device):
    """A mask, and what it shows."""
    p, j = torch.arange(q_len, device=device)[:, None] + k_len - q_len, torch.arange(k_len, device=device)
    lengths = torch.tensor(draw(st.lists(st.integers(0, k_len), min_size=batch, max_size=batch)), device=device)
    real = j < lengths[:, None, None, None]
    dense = (p + 2 * j) % 3 > 0
    choices = [
        (None, True),
        (Causal(), j <= p),
        (Padding(lengths), real),
        (Window(2, 1) & Padding(lengths), (p - 2 <= j) & (j <= p + 1) & real),
        (dense, dense),
    ]
    return choices[draw(st.integers(0, len(choices) - 1))]


def with_distinct_norms(model):
    """Fresh norms are all alike, which would hide a swap."""
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def language_model(device="cpu", num_layers=2, **options):
    options = {"cross_attention": False, "num_kv_heads": 1, "rotary": RotaryEmbedding(16), "norm_first": True} | options
    return TransformerDecoder(num_layers, 32, 2, 16, device=device, **options).eval()


def exactly(model, *inputs, **options):
    """The full pass in float64, which other tests hold to the formula."""
    model = copy.deepcopy(model).double()
    model.backend = "naive"
    return model(*(tensor.double() for tensor in inputs), **options)


def take_blocks(monkeypatch, height):
    """What long inputs go through, at any length."""
    for name in ("_CPU_LENGTH", "_DEVICE_LENGTH"):
        monkeypatch.setattr(_position_terms, name, 0)
    for name in ("_CPU_BLOCK", "_DEVICE_BLOCK"):
        monkeypatch.setattr(_row_blocks, name, (height, 2**25))


@pytest.fixture(params=["whole", "blocks"])
def route(request, monkeypatch):
    if request.param == "blocks":
        take_blocks(monkeypatch, 4)

"""The decoder, and the options that language models need in either stack."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from layer_checks import affine, assert_same_with_gradients, rotary_formula, with_distinct_norms
from reference import error
from torch import nn

from attnlayers import (
    Causal,
    Padding,
    RotaryEmbedding,
    TransformerDecoder,
    TransformerDecoderLayer,
    TransformerEncoder,
    available_backends,
)

TORCH_NAMES = {
    "multihead_attn": "cross_attn",
    "linear1": "ffn.up_proj",
    "linear2": "ffn.down_proj",
    "norm1": "self_attn_norm",
    "norm2": "cross_attn_norm",
    "norm3": "ffn_norm",
    "norm": "final_norm",
}


def renamed(tensors):
    ours = {}
    for name, tensor in tensors.items():
        name = ".".join(TORCH_NAMES.get(piece, piece) for piece in name.split("."))
        if "in_proj_" in name:
            ours |= {name.replace("in_proj_", f"{x}_proj."): t for x, t in zip("qkv", tensor.chunk(3), strict=True)}
        else:
            ours[name] = tensor
    return ours


@pytest.mark.parametrize(("norm_first", "activation"), [(False, "relu"), (True, "gelu")])
def test_matches_torch_nn_in_outputs_and_all_gradients(device, norm_first, activation):
    options = {"dropout": 0.0, "activation": activation, "norm_first": norm_first, "device": device}
    block = nn.TransformerDecoderLayer(32, 2, 24, batch_first=True, **options)
    theirs = nn.TransformerDecoder(block, 2, nn.LayerNorm(32, device=device) if norm_first else None).double()
    for parameter in theirs.parameters():  # torch's blocks start out alike
        parameter.data += 0.1 * torch.randn_like(parameter)
    ours = TransformerDecoder(2, 32, 2, 24, **options)
    ours.load_state_dict(renamed(theirs.state_dict()))
    x, memory = (torch.randn(2, length, 32, device=device, requires_grad=True) for length in (7, 9))
    lengths, upstream = torch.tensor([[7, 4], [5, 9]], device=device), torch.randn(2, 7, 32, device=device) / 4

    exact = theirs(
        x.double(),
        memory.double(),
        tgt_mask=torch.ones(7, 7, dtype=torch.bool, device=device).triu(1),
        tgt_key_padding_mask=torch.arange(7, device=device) >= lengths[0, :, None],
        memory_key_padding_mask=torch.arange(9, device=device) >= lengths[1, :, None],
    )

    def gradients(out, model):
        leaves = {"x": x, "memory": memory, **dict(model.named_parameters())}
        return dict(zip(leaves, torch.autograd.grad((out * upstream).sum(), list(leaves.values())), strict=True))

    exact_gradients = renamed(gradients(exact, theirs))
    for ours.backend in available_backends(device):
        out = ours(x, memory, mask=Padding(lengths[0]), memory_mask=Padding(lengths[1]))
        assert error(out, exact) < 1e-5
        for name, gradient in gradients(out, ours).items():
            assert error(gradient, exact_gradients[name]) < 1e-5, (ours.backend, name)


def test_biases_and_a_prefix_mask_match_torch_nn():
    theirs = nn.TransformerDecoder(nn.TransformerDecoderLayer(16, 2, 24, 0.0, batch_first=True), 1)
    ours = TransformerDecoder(1, 16, 2, 24, causal=False)
    ours.load_state_dict(renamed(theirs.state_dict()))
    x, memory, bias, memory_bias = torch.randn(2, 5, 16), torch.randn(2, 6, 16), torch.randn(5, 5), torch.randn(5, 6)
    visible = torch.ones(5, 5, dtype=torch.bool).tril() | (torch.arange(5) < 3)
    exact = theirs(x, memory, bias.masked_fill(~visible, -math.inf), memory_bias)
    assert error(ours(x, memory, mask=visible, attn_bias=bias, memory_bias=memory_bias), exact) < 1e-5


def language_model_formula(stack, x, *, gated, norm, qk_norm, rotary, eps):
    def normalised(module, x, kind):
        x = x - x.mean(-1, keepdim=True) * (kind == "layer")
        return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * module.weight.double()

    def attend(layer, x):
        q, k, v = (torch.stack(affine(p, x).split(8, 2), 1) for p in (layer.q_proj, layer.k_proj, layer.v_proj))
        if qk_norm:
            q, k = normalised(layer.q_norm, q, "rms"), normalised(layer.k_norm, k, "rms")
        if rotary:
            positions = torch.arange(x.shape[1])[None]
            q, k = (rotary_formula(t, positions, rotary.dim, rotary.base, rotary.interleaved) for t in (q, k))
        terms = (q @ k.mT / math.sqrt(8)).exp().tril()
        return affine(layer.out_proj, torch.cat((terms / terms.sum(3, keepdim=True) @ v).unbind(1), 2))

    def feed_forward(ffn, x):
        hidden = affine(ffn.gate_proj if gated else ffn.up_proj, x)
        return affine(ffn.down_proj, hidden / (1 + torch.exp(-hidden)) * (affine(ffn.up_proj, x) if gated else 1))

    x = x.double()
    for block in stack.layers:
        x = x + attend(block.self_attn, normalised(block.self_attn_norm, x, norm))
        x = x + feed_forward(block.ffn, normalised(block.ffn_norm, x, norm))
    return normalised(stack.final_norm, x, norm)


@given(
    is_decoder=st.booleans(),
    gated=st.booleans(),
    norm=st.sampled_from(["layer", "rms"]),
    qk_norm=st.booleans(),
    rotary=st.sampled_from([None, RotaryEmbedding(8), RotaryEmbedding(4, base=50, interleaved=True)]),
)
def test_language_model_options_match_the_formula(is_decoder, gated, norm, qk_norm, rotary):
    torch.manual_seed(0)
    chosen = {"gated": gated, "norm": norm, "qk_norm": qk_norm, "rotary": rotary}
    options = chosen | {"num_kv_heads": 1, "activation": "silu", "norm_first": True, "bias": False}
    kind, options = (
        (TransformerDecoder, options | {"cross_attention": False}) if is_decoder else (TransformerEncoder, options)
    )
    stack = with_distinct_norms(kind(2, 16, 2, 24, layer_norm_eps=0.01, **options))
    x = torch.randn(2, 6, 16, requires_grad=True)
    leaves = [x, *stack.parameters()]
    exact = language_model_formula(stack, x, eps=0.01, **chosen)
    assert_same_with_gradients(stack(x, mask=None if is_decoder else Causal()), exact, leaves, leaves)


def test_state_dict_keys():
    block = TransformerDecoderLayer(8, 2, 8, memory_dim=6, gated=True, norm="rms", qk_norm=True, bias=False)
    attention = ["q_proj", "k_proj", "v_proj", "out_proj", "q_norm", "k_norm"]
    names = [f"{layer}.{child}" for layer in ("self_attn", "cross_attn") for child in attention]
    names += ["ffn.gate_proj", "ffn.up_proj", "ffn.down_proj", "self_attn_norm", "cross_attn_norm", "ffn_norm"]
    assert set(block.state_dict()) == {f"{name}.weight" for name in names}
    assert block(torch.randn(2, 3, 8), torch.randn(2, 5, 6)).shape == (2, 3, 8)


def test_dropout_acts_in_training_only():
    decoder, x, memory = TransformerDecoder(1, 8, 2, 8, dropout=0.5), torch.randn(2, 3, 8), torch.randn(2, 5, 8)
    plain = TransformerDecoder(1, 8, 2, 8)
    plain.load_state_dict(decoder.state_dict())
    assert error(decoder(x, memory), plain(x, memory)) > 0.1
    assert torch.equal(decoder.eval()(x, memory), plain(x, memory))


X = torch.zeros(2, 3, 8)


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({}, {}, "memory must be given.*cross_attention=False"),
        ({}, {"memory": X[:1]}, "memory must have x's batch size"),
        ({"memory_dim": 6}, {"memory": X}, r"memory must be \(batch, length, 6\)"),
        ({}, {"memory": X, "mask": torch.zeros(3, 3)}, "attn_bias="),
        ({"cross_attention": False}, {"memory": X}, "must be None"),
        ({"cross_attention": False}, {"memory_mask": Causal()}, "must be None"),
        ({"cross_attention": False, "memory_dim": 8}, {}, "memory_dim must be None"),
        ({"norm": "batch"}, {}, "'layer' or 'rms'"),
        ({"gated": "swiglu"}, {}, "gated must be a bool"),
        ({"qk_norm": "rms"}, {}, "qk_norm must be a bool"),
        ({"causal": None}, {}, "causal must be a bool"),
    ],
)
def test_bad_input_is_named(options, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        TransformerDecoder(1, 8, 2, 8, **options)(X, **arguments)

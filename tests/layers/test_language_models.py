"""The layers' options for language models, against transformers' own attention and rotary tables."""

import copy

import pytest
import torch
from converting import randomised
from hypothesis import given
from hypothesis import strategies as st

from attnlayers import (
    Causal,
    ConformerEncoder,
    KVCache,
    MultiHeadAttention,
    Packed,
    Padding,
    RelativeKeys,
    RelPositionMultiHeadAttention,
    RotaryEmbedding,
    TransformerDecoder,
    TransformerEncoder,
    UnsupportedError,
    Window,
    attention,
    describe,
    optimize,
)

CONTEXT = "original_max_position_embeddings"
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    CONTEXT: 64,
}
YARN = {"rope_type": "yarn", "rope_theta": 15e4, "factor": 32.0, CONTEXT: 4096}
OPTIONS = {"scale": 0.7, "softcap": 1.5, "sinks": True, "value_head_dim": 6}
SIZES = {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "vocab_size": 8}


@pytest.mark.parametrize(
    ("family", "settings", "options"),
    [
        ("Llama", {"rope_parameters": LLAMA3}, {"bias": False}),
        (
            "Gemma2",
            {"query_pre_attn_scalar": 9, "attn_logit_softcapping": 2.0, "sliding_window": 4},
            {"bias": False, "scale": 1 / 3, "softcap": 2.0},
        ),
        ("GptOss", {"sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 1}, {"sinks": True}),
    ],
)
def test_a_models_attention_in_prefill_and_in_decoding(family, settings, options, device):
    transformers = pytest.importorskip("transformers")
    sizes = SIZES | {"num_hidden_layers": 2, "intermediate_size": 8, "pad_token_id": 0, "attn_implementation": "eager"}
    config = getattr(transformers, f"{family}Config")(**sizes | copy.deepcopy(settings))
    model, seen = randomised(transformers.AutoModel.from_config(config)).float().eval(), []
    for block in model.layers:
        block.self_attn.register_forward_hook(
            lambda _, __, k, out: seen.append((k["hidden_states"], out[0])), with_kwargs=True
        )
    model(inputs_embeds=torch.randn(2, 11, 32))

    for index, (x, exact) in enumerate(seen):
        rotary = RotaryEmbedding(16, scaling=config.rope_parameters)
        layer = MultiHeadAttention(32, 4, num_kv_heads=2, head_dim=16, rotary=rotary, **options)
        weights = model.layers[index].self_attn.state_dict()
        layer.load_state_dict({name.replace("o_proj", "out_proj"): value for name, value in weights.items()})
        is_local = "sliding_window" in settings and config.layer_types[index] == "sliding_attention"
        mask, cache, x = Window(3, 0) if is_local else Causal(), KVCache(11), x.detach().to(device)
        steps = [layer.to(device)(part, mask=mask, cache=cache) for part in x.split([7, 1, 1, 2], 1)]
        for got in (layer(x, mask=mask), torch.cat(steps, 1)):
            torch.testing.assert_close(got.cpu(), exact, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "scaling",
    [
        *(LLAMA3, YARN, YARN | {"truncate": False, "beta_fast": 16, "beta_slow": 2}, YARN | {"attention_factor": 0.9}),
        *(YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}, {"rope_type": "linear", "rope_theta": 100.0, "factor": 3.0}),
    ],
)
def test_a_scaled_rotary_turns_as_transformers_does(scaling):
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    theirs = llama.LlamaRotaryEmbedding(llama.LlamaConfig(rope_parameters=dict(scaling), **SIZES | {"head_dim": 64}))
    x, positions, ours = torch.randn(2, 1, 9, 64), torch.randint(200, (2, 9)), RotaryEmbedding(64, scaling=scaling)
    torch.testing.assert_close(ours.frequencies("cpu", torch.float32), theirs.inv_freq, rtol=1e-5, atol=0)
    exact = llama.apply_rotary_pos_emb(x, x, *theirs(x, positions))[0]
    for turn in (ours, torch.compile(ours, backend="eager", fullgraph=True)):
        torch.testing.assert_close(turn(x, positions), exact, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scaling": {"rope_type": "dynamic", "factor": 2.0}}, "must be one of"),
        ({"scaling": {"type": "linear"}}, "needs 'factor'"),
        ({"scaling": {"factor": 2.0}}, "has no key 'factor'"),
        ({"scaling": YARN | {"beta": 1}}, "has no key 'beta'"),
        ({"scaling": YARN | {"factor": 0}}, "must be positive"),
        ({"scaling": YARN | {"partial_rotary_factor": 0.5}}, "multiply dim"),
        ({"scaling": LLAMA3 | {"high_freq_factor": 1}}, "must be above"),
        ({"scaling": YARN, "base": 10000.0}, "contradicts base"),
        ({"scaling": "yarn"}, "must be a dict"),
    ],
)
def test_a_wrong_rope_dict(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        RotaryEmbedding(8, **options)


@pytest.mark.parametrize("kind", [MultiHeadAttention, RelPositionMultiHeadAttention])
@given(names=st.sets(st.sampled_from(list(OPTIONS))))
def test_the_options_follow_the_formula(kind, names):
    options = {name: OPTIONS[name] for name in names}
    layer, x = randomised(kind(8, 2, **options)), torch.randn(2, 5, 8, dtype=torch.float64)
    q, k, v = (projection(x).unflatten(2, (2, -1)) for projection in (layer.q_proj, layer.k_proj, layer.v_proj))
    scale, term = options.get("scale", 0.5), 0
    if kind is RelPositionMultiHeadAttention:
        angles = (torch.arange(5)[:, None] - torch.arange(5))[..., None] / 10000 ** (torch.arange(0, 8, 2).double() / 8)
        table = layer.pos_proj(torch.stack([angles.sin(), angles.cos()], 3).flatten(2)).unflatten(2, (2, 4))
        q, term = q + layer.pos_bias_u, scale * torch.einsum("bihd,ijhd->bhij", q + layer.pos_bias_v, table)
    scores = scale * torch.einsum("bihd,bjhd->bhij", q, k)
    scores = (1.5 * (scores / 1.5).tanh() if "softcap" in names else scores) + term
    sinks = layer.sinks.exp()[:, None, None] if "sinks" in names else 0
    weights = scores.exp() / (scores.exp().sum(3, keepdim=True) + sinks)
    exact = layer.out_proj(torch.einsum("bhij,bjhd->bihd", weights, v).flatten(2))
    torch.testing.assert_close(layer(x, need_weights=True), (exact, weights))
    assert ("sinks" in layer.state_dict()) == ("sinks" in names) and all(name in repr(layer) for name in names)


@pytest.mark.parametrize("kind", [TransformerEncoder, TransformerDecoder, ConformerEncoder])
def test_a_stack_hands_on_its_options_masks_and_positions(kind):
    stack = randomised(kind(2, 8, 2, 8, rotary=RotaryEmbedding(4), **OPTIONS)).eval()
    assert all(
        "scale=0.7, softcap=1.5, sinks=True, value_head_dim=6" in repr(layer.self_attn) for layer in stack.layers
    )
    x, masks, positions = torch.randn(2, 6, 8).double(), [Window(1, 0), None], torch.randint(50, (2, 6))
    memory, exact = [x] * (kind is TransformerDecoder), x
    for layer, mask in zip(stack.layers, masks, strict=True):
        exact = layer(exact, *memory, mask=mask, positions=positions)
    assert not torch.allclose(exact, stack(x, *memory, mask=masks))
    for run in (
        stack,
        torch.compile(copy.deepcopy(stack), backend="eager", fullgraph=True),
        optimize(copy.deepcopy(stack)),
    ):
        torch.testing.assert_close(run(x, *memory, mask=masks, positions=positions), exact)
    assert "a mask for each block" in describe(run)
    with pytest.raises(ValueError, match="one for each of the 2 layers, got 1"):
        stack(x, *memory, mask=masks[:1])


def test_a_cache_takes_positions_and_a_mask_for_each_block():
    stack = randomised(TransformerDecoder(2, 8, 2, 8, cross_attention=False, rotary=RotaryEmbedding(4), **OPTIONS))
    x, positions, cache = torch.randn(2, 6, 8).double(), torch.randint(50, (2, 6)), KVCache(6)
    exact = stack(x[1:, [0, 1, 5]], mask=[Window(1, 0), None], positions=positions[1:, [0, 1, 5]])
    with pytest.raises(ValueError, match="the same Padding"):
        stack(x[:, :5], mask=[Padding([5, 2]), Padding([5, 3])], cache=cache)
    stack(x[:, :5], mask=[Window(1, 0) & Padding([5, 2]), Padding([5, 2])], positions=positions[:, :5], cache=cache)
    torch.testing.assert_close(
        stack(x[:, 5:], mask=[Window(1, 0), None], positions=positions[:, 5:], cache=cache)[1], exact[0, 2:]
    )


def test_wrong_positions_and_options():
    x, turning = torch.randn(2, 3, 8), MultiHeadAttention(8, 2, rotary=RotaryEmbedding(4))
    for layer, inputs in ((MultiHeadAttention(8, 2), [x]), (turning, [x, x + 1])):
        with pytest.raises(ValueError, match="rotary self-attention only"):
            layer(*inputs, positions=torch.arange(3))
    with pytest.raises(ValueError, match=r"positions must be \(3,\) or \(2, 3\)"):
        turning(x, positions=torch.arange(4))
    for name, value in {"scale": "1", "softcap": 0, "sinks": 1, "value_head_dim": 0}.items():
        with pytest.raises((TypeError, ValueError), match=name):
            MultiHeadAttention(8, 2, **{name: value})


def test_rotary_positions_restart_with_each_packed_sequence():
    layer, seen = MultiHeadAttention(8, 2, rotary=RotaryEmbedding(4)), []
    layer.rotary.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[1][0].tolist()))
    layer(torch.randn(1, 5, 8), mask=Packed([0, 2, 2, 5], restart=True))
    layer(torch.randn(1, 3, 8), torch.randn(1, 7, 8), mask=Packed([0, 1, 3], [0, 3, 7], restart=True))
    assert seen == [[0, 1, 0, 1, 2], [0, 1, 0, 1, 2], [2, 2, 3], [0, 1, 2, 0, 1, 2, 3]]


class PassesOn(MultiHeadAttention):
    """As written for 0.1, with a `scale` of its own."""

    scale = "mine"

    def attend(self, query, key, value, *, mask, attn_bias, need_weights):
        return super().attend(query, key, value, mask=mask, attn_bias=attn_bias, need_weights=need_weights)


class AttendsItself(MultiHeadAttention):
    def attend(self, query, key, value, *, mask, attn_bias, need_weights):
        return attention(query, key, value, mask=mask, bias=attn_bias), None


class OwnForward(MultiHeadAttention):
    def forward(self, x, *, is_direct=False, attn_bias=None):
        if not is_direct:
            return super().forward(x, attn_bias=attn_bias)
        return self.out_proj(attention(*self.project(x, x, x)).transpose(1, 2).flatten(2))


@pytest.mark.parametrize("name", ["scale", "softcap", "sinks"])
def test_an_override_keeps_an_option_or_the_call_raises(name):
    option, x = {name: OPTIONS[name]}, torch.randn(2, 5, 8, dtype=torch.float64)
    plain, term = randomised(MultiHeadAttention(8, 2, **option)), RelativeKeys(x.view(2, 2, 5, 4), x[:, :, :4])
    for kind in (PassesOn, OwnForward):
        (layer := kind(8, 2, **option).double()).load_state_dict(plain.state_dict())
        for run in (layer, torch.compile(layer, backend="eager", fullgraph=True)):
            torch.testing.assert_close(run(x, attn_bias=term), plain(x, attn_bias=term))
    for call in (lambda: AttendsItself(8, 2, **option).double()(x), lambda: layer(x, is_direct=True)):
        with pytest.raises(UnsupportedError, match=rf"{name} would be dropped.*super\(\).attend"):
            call()


def test_an_override_cannot_drop_the_value_dim_or_the_scaling():
    class SplitsAlike(MultiHeadAttention):
        def project(self, query, key, value):
            return [
                p(query).unflatten(2, (-1, self.head_dim)).transpose(1, 2)
                for p in (self.q_proj, self.k_proj, self.v_proj)
            ]

    class OwnFrequencies(RotaryEmbedding):
        def frequencies(self, device, dtype):
            return super().frequencies(device, dtype) if self.passes_on else torch.ones(2, device=device, dtype=dtype)

    x, rotary = torch.randn(1, 1, 3, 4), OwnFrequencies(4, scaling=YARN)
    with pytest.raises(ValueError, match="value_head_dim, 8, got 4"):
        SplitsAlike(8, 2, value_head_dim=8)(torch.randn(1, 3, 8))
    rotary.passes_on = True
    torch.testing.assert_close(rotary(x), RotaryEmbedding(4, scaling=YARN)(x))
    rotary.passes_on = False
    with pytest.raises(UnsupportedError, match="scaling would be dropped"):
        rotary(x)

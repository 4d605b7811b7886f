"""The Conformer block and stack: beside NeMo's and transformers', alone and batched, streamed and whole."""

import copy
import itertools
import pickle
from collections import Counter
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from nemo_modules import load_nemo
from reference import error
from torch import nn

from attnlayers import (
    Causal,
    Chunked,
    ConformerEncoder,
    ConformerEncoderLayer,
    KVCache,
    Packed,
    Padding,
    RotaryEmbedding,
    UnsupportedError,
    Window,
    available_backends,
    compare_backends,
    load_checkpoint,
)
from attnlayers.distributed import _context, _tensor_parallel
from attnlayers.distributed._refusals import check_layers

WIDTH = 16


def randomised(model):
    """Norms and position biases start as constants, which would hide a mix-up."""
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and ("norm" in name or name.endswith(("_u", "_v"))):
            tensor.uniform_(0.5, 1.5)
    return model


def conformer(device="cpu", dtype=torch.float64, **options):
    torch.manual_seed(0)
    return randomised(ConformerEncoder(2, WIDTH, 2, 4 * WIDTH, **{"kernel_size": 5} | options)).to(device, dtype).eval()


def frames(*shape, device="cpu", dtype=torch.float64):
    return torch.randn(*shape, WIDTH, generator=torch.Generator().manual_seed(1)).to(device, dtype)


def real(out, lengths):
    return torch.cat([sample[:length] for sample, length in zip(out, lengths, strict=True)])


def assert_same_gradients(ours, our_out, theirs, their_out, prefix):
    """Their gradients, loaded as if they were weights, must equal ours."""
    upstream = torch.randn_like(our_out)
    for out in (our_out, their_out):
        out.backward(upstream)
    gradients = theirs.state_dict() | {name: p.grad for name, p in theirs.named_parameters() if p.grad is not None}
    expected = load_checkpoint(copy.deepcopy(ours), gradients, prefix=prefix)
    assert max(error(p.grad, other) for p, other in zip(ours.parameters(), expected.parameters(), strict=True)) < 1e-4


NEMO = {
    "plain": ({}, {}, None),
    "no bias, layer norm": (
        {"use_bias": False, "conv_norm_type": "layer_norm"},
        {"bias": False, "conv_norm": "layer"},
        None,
    ),
    "streaming": (
        {"att_context_size": [4, 1], "att_context_style": "chunked_limited", "conv_context_size": "causal"},
        {"causal_conv": True},
        Chunked(2, 2),
    ),
}


@pytest.mark.parametrize("name", NEMO)
@pytest.mark.parametrize("training", [False, True])
def test_it_equals_nemos_blocks(name, training):
    their_options, options, mask = NEMO[name]
    rates = dict.fromkeys(("dropout", "dropout_pre_encoder", "dropout_emb"), 0.0)
    sizes = {"feat_in": 8, "n_layers": 2, "d_model": WIDTH, "n_heads": 2, "conv_kernel_size": 5}
    theirs = randomised(load_nemo().ConformerEncoder(**sizes, **rates, xscaling=False, **their_options)).train(training)
    ours = load_checkpoint(conformer(dtype=torch.float32, **options), theirs.state_dict(), prefix="layers").train(
        training
    )
    # NeMo's batch norm counts padded frames in training.
    x, lengths = frames(3, 12, dtype=torch.float32), torch.tensor([12] * 3 if training else [12, 7, 2])
    expected = real(theirs(x, lengths, bypass_pre_encode=True)[0].mT, lengths)
    out = real(ours(x, mask=Padding(lengths) if mask is None else mask & Padding(lengths)), lengths)
    assert error(out, expected.double()) < 1e-5
    assert_same_gradients(ours, out, theirs, expected, "layers")
    after = load_checkpoint(copy.deepcopy(ours), theirs.state_dict(), prefix="layers")
    torch.testing.assert_close(ours.state_dict(), after.state_dict())


@pytest.mark.parametrize("bias", [True, False])
def test_it_equals_parakeets_blocks(bias):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}
    options = {"conv_kernel_size": 5, "attention_bias": bias, "convolution_bias": bias, "initializer_range": 0.2}
    config = transformers.ParakeetEncoderConfig(**sizes, **options, num_mel_bins=8, subsampling_conv_channels=2)
    theirs, seen = randomised(transformers.ParakeetEncoder(config)).eval(), []
    theirs.layers[0].register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0].detach()))
    result = theirs(torch.randn(2, 96, 8), attention_mask=(torch.arange(96) < torch.tensor([[96], [40]])).long())
    ours, lengths = conformer(dtype=torch.float32, bias=bias), result.attention_mask.sum(1)
    load_checkpoint(ours, {name: t for name, t in theirs.state_dict().items() if name.startswith("layers.")})
    out, expected = real(ours(seen[0], mask=Padding(lengths, lengths)), lengths), real(result[0], lengths)
    assert error(out, expected.double()) < 1e-5
    assert_same_gradients(ours, out, theirs, expected, "layers")


def test_a_checkpoint_that_does_not_fit_changes_nothing():
    theirs = load_nemo().ConformerEncoder(feat_in=8, n_layers=2, d_model=WIDTH, n_heads=2, conv_kernel_size=3)
    ours = conformer()
    before = copy.deepcopy(ours.state_dict())
    for prefix, message in (("layers", r"depthwise.* needs shape \(16, 1, 5\)"), ("", "no place for pre_encode")):
        with pytest.raises(ValueError, match=message):
            load_checkpoint(ours, theirs.state_dict(), prefix=prefix)
    torch.testing.assert_close(ours.state_dict(), before, rtol=0, atol=0)


kinds = st.fixed_dictionaries(
    {
        "kernel_size": st.sampled_from([5, 1, 9]),
        "conv_norm": st.sampled_from(["batch", "layer"]),
        "rotary": st.sampled_from([None, RotaryEmbedding(8)]),
    }
)


@settings(max_examples=20)
@given(options=kinds, causal=st.booleans(), lengths=st.lists(st.integers(0, 9), min_size=1, max_size=3))
@torch.no_grad()
def test_a_sample_depends_on_no_batch_mate_and_no_padding(device, options, causal, lengths):
    dtype, bound = (torch.float64, 1e-12) if device == "cpu" else (torch.float32, 2e-3)  # cuDNN convolves in TF32
    model, x = (
        conformer(device, dtype, causal_conv=causal, **options),
        frames(len(lengths), 9, device=device, dtype=dtype),
    )
    alone = torch.cat([model(sample[None, :length])[0] for sample, length in zip(x, lengths, strict=True)])
    for sample, length in zip(x, lengths, strict=True):
        sample[length:] = torch.nan
    shifted = torch.stack([sample.roll(9 - length, 0) for sample, length in zip(x, lengths, strict=True)])
    left = model(shifted, mask=Padding(lengths, side="left"))
    pack = torch.cat([real(x, lengths), torch.full_like(x[0, :2], torch.nan)])[None]
    for got in (
        real(model(x, mask=Padding(lengths)), lengths),
        torch.cat([sample[9 - length :] for sample, length in zip(left, lengths, strict=True)]),
        model(pack, mask=Packed([0, *itertools.accumulate(lengths)]))[0, :-2],
    ):
        assert error(got, alone.double()) < bound


@pytest.mark.parametrize("momentum", [0.1, None])
def test_batch_norm_counts_the_real_frames_as_torchs_would(momentum):
    ours, x, lengths = conformer().train(), frames(3, 9), [9, 4, 0]
    torchs = copy.deepcopy(ours)
    for own, other in zip(ours.layers, torchs.layers, strict=True):
        own.conv.norm.momentum, other.conv.norm = momentum, nn.BatchNorm1d(WIDTH, momentum=momentum, dtype=x.dtype)
        other.conv.norm.load_state_dict(own.conv.norm.state_dict())
    for step in (1, 2):
        out, expected = (
            ours(step * x, mask=Padding(lengths)),
            torchs(real(step * x, lengths)[None], mask=Packed([0, 9, 13])),
        )
        assert error(real(out, lengths), expected[0]) < 1e-12
    assert_same_gradients(ours, real(out, lengths), torchs, expected[0], "")
    torch.testing.assert_close(ours.state_dict(), torchs.state_dict())
    assert ours(x, mask=Padding([0, 0, 0])).isfinite().all()
    torch.testing.assert_close(ours.state_dict(), torchs.state_dict())


@settings(max_examples=20)
@given(
    options=kinds,
    rolling=st.booleans(),
    steps=st.lists(
        st.tuples(st.integers(0, 4), st.integers(0, 4), st.sampled_from(["right", "left"])), min_size=1, max_size=4
    ),
)
@torch.no_grad()
def test_streaming_equals_the_full_pass(device, options, rolling, steps):
    dtype, bound = (torch.float64, 1e-12) if device == "cpu" else (torch.float32, 2e-3)
    model, x = conformer(device, dtype, causal_conv=True, **options), frames(2, 16, device=device, dtype=dtype)
    mask, cache, done, got = Window(6, 0), KVCache(8 if rolling else 16, rolling=rolling), [0, 0], [[], []]
    for *counts, side in steps:
        chunk = torch.full_like(x[:, :4], torch.nan)
        parts = [slice(0, count) if side == "right" else slice(4 - count, 4) for count in counts]
        for sample, count in enumerate(counts):
            chunk[sample, parts[sample]] = x[sample, done[sample] : done[sample] + count]
            done[sample] += count
        out = model(chunk, mask=mask & Padding(counts, side=side), cache=cache)
        for sample in range(2):
            got[sample].append(out[sample, parts[sample]])
    assert error(torch.cat(got[0] + got[1]), real(model(x, mask=mask), done).double()) < bound


@torch.no_grad()
def test_the_convolutions_state_follows_the_cache():
    model, x, cache = conformer(causal_conv=True), frames(2, 9), KVCache(9)
    whole = model(x, mask=Causal())

    def continues(samples, start, stop):
        return error(model(x[samples, start:stop], mask=Causal(), cache=cache), whole[samples, start:stop]) < 1e-12

    assert continues([0, 1], 0, 6) and continues([0, 1], 6, 6)
    cache.truncate(3)
    cache.reorder([1, 1, 0])
    assert continues([1, 1, 0], 3, 5)
    hook = model.layers[1].final_norm.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        continues([0, 0, 1], 5, 8)
    hook.remove()
    cache = copy.deepcopy(cache)
    assert continues([1, 1, 0], 5, 9)
    cache.reset()
    assert continues([0, 1, 0], 0, 2)


def test_what_cannot_work_is_named():
    x = frames(1, 4)
    refused = [
        (lambda: conformer()(x, cache=KVCache(8)), "causal_conv=True"),
        (lambda: conformer(causal_conv=True)(x, mask=Window(3, 0), cache=KVCache(3, rolling=True)), "4 earlier frames"),
        (lambda: conformer(kernel_size=4), "kernel_size must be odd"),
        (lambda: conformer(conv_norm="group"), "conv_norm must be"),
        (lambda: conformer()(x[0]), r"write x\[None\]"),
    ]
    for call, message in refused:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(UnsupportedError, match="convolution would see only"):
        check_layers(conformer(rotary=RotaryEmbedding(8)), "context-parallel", _context._refusals)
    with pytest.raises(UnsupportedError, match="how to split its convolution"):
        check_layers(conformer(), "tensor-parallel", partial(_tensor_parallel._refusals, ranks=2, uses=Counter()))


def test_every_backend_gives_one_answer_and_a_pickle_the_same(device):
    model, x = conformer(device, torch.float32), frames(2, 70, device=device, dtype=torch.float32)
    mask = Window(20, 9) & Padding([70, 33], [70, 33])
    comparison = compare_backends(model, x, mask=mask)
    assert all(comparison[backend].error < 2e-3 for backend in available_backends(device))
    assert torch.equal(pickle.loads(pickle.dumps(model))(x, mask=mask), model(x, mask=mask))
    with torch.autocast(device, torch.bfloat16):
        narrow = model.train()(x, mask=mask)
    assert error(narrow, model(x, mask=mask).double()) < 0.1


@pytest.mark.parametrize("kind", ["padded", "packed", "streaming"])
def test_a_block_compiles_into_one_graph(kind):
    torch.compiler.reset()
    eager = ConformerEncoderLayer(WIDTH, 2, 8, kernel_size=3, causal_conv=True).train(kind != "streaming")
    traced, x = copy.deepcopy(eager), frames(1, 7, dtype=torch.float32)
    mask = {"padded": Padding([5]), "packed": Packed([0, 2, 6]), "streaming": Window(3, 0)}[kind]
    found = []
    for run in (eager, torch.compile(traced, fullgraph=True, backend="aot_eager")):
        cache = KVCache(4, rolling=True) if kind == "streaming" else None
        with torch.set_grad_enabled(cache is None):
            found.append([run(x, mask=mask, cache=cache)[:, :5] for _ in range(2)])
    torch.testing.assert_close(*found)
    torch.testing.assert_close(eager.state_dict(), traced.state_dict())

"""A tiny model for each kind of stack that `optimize` knows, and how to call it on a batch of given lengths."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import torch
from nemo_modules import load_nemo
from torch import nn

import attnlayers as al

WIDTH = 32


class Case(NamedTuple):
    build: Callable
    run: Callable  # (model, x, lengths) to the (B, T', E) output and its lengths
    features: int = WIDTH
    frames_per_token: int = 1


def is_real(lengths, length):
    return torch.arange(length, device=lengths.device) < lengths[:, None]


def _ours(mask):
    return lambda model, x, lengths: (model(x, mask=mask(lengths)), lengths)


def _decode(model, x, lengths):
    memory = x.flip(0).repeat_interleave(2, 1)
    return model(x, memory, mask=al.Padding(lengths), memory_mask=al.Padding(2 * lengths.flip(0))), lengths


def _torch_nn(**options):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 48, 0.0, **options)
    norm = nn.LayerNorm(WIDTH) if layer.norm_first else None
    return nn.TransformerEncoder(layer, 2, norm, enable_nested_tensor=False)


def _time_first_causal(model, x, lengths):
    future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
    return model(x.transpose(0, 1), future, ~is_real(lengths, x.shape[1])).transpose(0, 1), lengths


def fast_conformer(**options):
    sizes = {"subsampling": "dw_striding", "subsampling_conv_channels": 4, "n_heads": 2, "conv_kernel_size": 5}
    quiet = {"dropout": 0.0, "dropout_pre_encoder": 0.0, "dropout_emb": 0.0, "xscaling": False}
    return load_nemo().ConformerEncoder(8, 2, WIDTH, **sizes | quiet | options)


def _nemo(model, x, lengths):
    out, lengths = model(audio_signal=x.mT, length=lengths)
    return out.mT, lengths


def bert(family="Bert", **options):
    import transformers

    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
    quiet = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = getattr(transformers, f"{family}Config")(vocab_size=20, **sizes | quiet | options)
    return transformers.AutoModel.from_config(config)


def _bert(model, x, lengths):
    return model(inputs_embeds=x, attention_mask=is_real(lengths, x.shape[1]).long()).last_hidden_state, lengths


def parakeet(**options):
    from transformers import ParakeetEncoder, ParakeetEncoderConfig

    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
    front = {"num_mel_bins": 8, "subsampling_factor": 4, "subsampling_conv_channels": 4, "scale_input": False}
    quiet = dict.fromkeys(("dropout", "layerdrop", "activation_dropout", "attention_dropout"), 0.0)
    return ParakeetEncoder(ParakeetEncoderConfig(conv_kernel_size=5, **sizes | front | quiet | options))


def _parakeet(model, x, lengths):
    result = model(x, is_real(lengths, x.shape[1]).long())
    return result.last_hidden_state, result.attention_mask.sum(1)


def whisper(**options):
    from transformers import WhisperConfig, WhisperModel

    sides = {"layers": 2, "attention_heads": 2, "ffn_dim": 48}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sides.items()}
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1)
    front = {"d_model": WIDTH, "num_mel_bins": 8, "max_source_positions": 20, "vocab_size": 20}
    return WhisperModel(WhisperConfig(**sizes | tokens | front | options))


def _whisper(model, x, lengths):
    features = nn.functional.pad(x.where(is_real(lengths, x.shape[1])[:, :, None], 0).mT, (0, 40 - x.shape[1]))
    return model.encoder(features).last_hidden_state, torch.full_like(lengths, 20)


_ROTARY = {"rotary": al.RotaryEmbedding(8), "norm": "rms", "norm_first": True, "gated": True, "num_kv_heads": 1}
CASES = {
    "encoder": Case(lambda: al.TransformerEncoder(2, WIDTH, 2, 48), _ours(al.Padding)),
    "rotary": Case(
        lambda: al.TransformerEncoder(2, WIDTH, 2, 48, **_ROTARY), _ours(lambda n: al.Window(4, 2) & al.Padding(n, n))
    ),
    "decoder": Case(lambda: al.TransformerDecoder(2, WIDTH, 2, 48), _decode),
    "conformer": Case(lambda: al.ConformerEncoder(2, WIDTH, 2, 48, kernel_size=5), _ours(al.Padding)),
    "causal conformer": Case(
        lambda: al.ConformerEncoder(2, WIDTH, 2, 48, kernel_size=4, causal_conv=True, conv_norm="layer"),
        _ours(lambda n: al.Chunked(4, 1) & al.Padding(n)),
    ),
    "torch.nn": Case(
        lambda: _torch_nn(batch_first=True),
        lambda model, x, n: (model(x, src_key_padding_mask=~is_real(n, x.shape[1])), n),
    ),
    "torch.nn, time first": Case(lambda: _torch_nn(norm_first=True, activation="gelu"), _time_first_causal),
    "nemo": Case(fast_conformer, _nemo, 8, 4),
    "nemo, chunks": Case(
        lambda: fast_conformer(
            att_context_style="chunked_limited", att_context_size=[4, 1], conv_context_size="causal", feat_out=12
        ),
        *(_nemo, 8, 4),
    ),
    "nemo, local": Case(
        lambda: fast_conformer(self_attention_model="rel_pos_local_attn", att_context_size=[3, 3]), _nemo, 8, 4
    ),
    "nemo, absolute": Case(
        lambda: fast_conformer(self_attention_model="abs_pos", att_context_size=[3, 1], conv_norm_type="layer_norm"),
        *(_nemo, 8, 4),
    ),
    "nemo transformer": Case(
        lambda: load_nemo().encoders.TransformerEncoder(2, WIDTH, 48, True, 2, pre_ln=True),
        lambda model, x, n: (model(x, is_real(n, x.shape[1]).to(x.dtype)), n),
    ),
    "bert": Case(bert, _bert),
    "parakeet": Case(parakeet, _parakeet, 8, 4),
    "whisper": Case(whisper, _whisper, 8),
}


def exact_on(device):
    """The dtype in which our kernels run there, and its tolerance."""
    return (torch.float64, 1e-7) if device == "cpu" else (torch.float32, 2e-3)


def twins(build, device="cpu", **options):
    """A stock model and an optimised copy, with no bias left at 0, no norm left at 1 and no two layers alike."""
    stock = build().to(device, exact_on(device)[0])
    with torch.no_grad():
        for parameter in stock.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return stock, al.optimize(copy.deepcopy(stock), **options)


def batch_of(case, lengths, device="cpu"):
    lengths = torch.tensor(lengths, device=device) * case.frames_per_token
    return torch.randn(
        len(lengths), int(lengths.max()), case.features, device=device, dtype=exact_on(device)[0]
    ), lengths


def real_part(case, model, x, lengths):
    out, lengths = case.run(model, x, lengths)
    return out[is_real(lengths, out.shape[1])]


def step(case, model, x, lengths):
    """The real outputs, the gradients of the input and of the weights, and the buffers afterwards."""
    x = x.clone().requires_grad_()
    out = real_part(case, model, x, lengths)
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    sources = [x, *(weight for weight in model.parameters() if weight.requires_grad)]
    gradients = torch.autograd.grad(out, sources, upstream, allow_unused=True, materialize_grads=True)
    return out, [gradient / len(out) ** 0.5 for gradient in gradients], [buffer.clone() for buffer in model.buffers()]


def assert_close(got, exact, device="cpu"):
    tolerance = exact_on(device)[1]
    torch.testing.assert_close(got, exact, rtol=tolerance, atol=tolerance)

"""What each release stores, and how it is used once it is open again.

The stored files refer to these cases by name. So add cases, and never change or remove one.
"""

import copy
import dataclasses
import importlib
import sys
from collections.abc import Callable

import torch
from release_support import NEMO_CONFORMER, NEMO_TRANSFORMER, Linear
from torch import nn

import attnlayers
from attnlayers import (
    ALiBi,
    Backend,
    BlockSparse,
    Causal,
    Chunked,
    Comparison,
    ComparisonRow,
    ConformerEncoder,
    ConformerEncoderLayer,
    DistanceBias,
    Global,
    Int8Linear,
    KVCache,
    MultiHeadAttention,
    Packed,
    Padding,
    RelativeKeys,
    RelPositionMultiHeadAttention,
    RotaryEmbedding,
    TransformerDecoder,
    TransformerDecoderLayer,
    TransformerEncoder,
    TransformerEncoderLayer,
    UnsupportedError,
    Window,
    attention,
    convert,
    describe,
    explain,
    optimize,
    quantize_int8,
    register_backend,
    restore,
)
from attnlayers.interop import nemo

INT8 = 1e-2  # a last bit of difference before the rounding can move an input by one of its 127 levels
IS_PADDING = torch.arange(6) >= torch.tensor([[6], [4]])


@dataclasses.dataclass
class Module:
    build: Callable
    call: Callable = lambda module, x: module(x)  # x is (2, 6, 8)
    also: Callable | None = None  # asserts what the outputs do not show
    tolerance: float = 1e-4
    stock: Callable | None = None  # the same model unconverted, if its library may stop opening its own pickles


@dataclasses.dataclass
class Value:
    build: Callable
    observe: Callable  # gives tensors and plain data


def wave(*shape):
    """The same numbers under every torch, which a seed does not promise."""
    return (torch.arange(torch.Size(shape).numel(), dtype=torch.float64) ** 2).sin().float().view(shape)


def raises(kind, function, *args):
    try:
        function(*args)
    except kind:
        return True
    return False


# Our layers


def masked(module, x):
    return module(x, mask=Window(3, 1) & Padding([6, 4]), attn_bias=wave(6, 6))


def with_memory(module, x):
    return module(x, x[:, :5, :4] * 2, memory_mask=Padding([5, 3]))


@torch.no_grad()
def decodes(module, x):
    cache = KVCache(8)
    steps = [module(part, mask=Causal(), cache=cache) for part in x.split([4, 1, 1], 1)]
    torch.testing.assert_close(torch.cat(steps, 1), module(x, mask=Causal()), atol=1e-4, rtol=1e-4)


def with_padding(module, x):
    return module(x, mask=Padding([6, 4]))


def restores(module, x):
    assert describe(restore(copy.deepcopy(module))) != describe(module)


YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 8}
LLAMA = {"activation": "silu", "gated": True, "norm": "rms", "norm_first": True, "bias": False, "num_kv_heads": 1}

LAYERS = {
    "attention": Module(lambda: MultiHeadAttention(8, 2), masked, decodes),
    "attention with options": Module(
        lambda: MultiHeadAttention(
            8, 4, num_kv_heads=2, head_dim=6, dropout=0.25, rotary=RotaryEmbedding(4), qk_norm=True, backend="naive"
        ),
        lambda module, x: module(x, mask=Causal(), need_weights=True),
        decodes,
    ),
    "cross-attention": Module(
        lambda: MultiHeadAttention(8, 2, kv_dim=4, bias=False, backend="sdpa"),
        lambda module, x: module(x, x[:, :5, :4], x[:, 1:, 4:]),
    ),
    "relative attention": Module(
        lambda: RelPositionMultiHeadAttention(8, 2, num_kv_heads=1, backend="block_sparse"), masked, decodes
    ),
    "rotary": Module(
        lambda: RotaryEmbedding(4, base=50.0, interleaved=True),
        lambda module, x: module(x[:, None], torch.arange(3, 9)),
    ),
    "encoder layer": Module(lambda: TransformerEncoderLayer(8, 2, 12, activation=torch.tanh, dropout=0.1), masked),
    "encoder": Module(
        lambda: TransformerEncoder(2, 8, 2, 12, rotary=RotaryEmbedding(4), qk_norm=True, backend="sdpa", **LLAMA),
        masked,
        decodes,
    ),
    "decoder layer": Module(
        lambda: TransformerDecoderLayer(8, 2, 12, memory_dim=4, causal=False, activation=nn.PReLU()), with_memory
    ),
    "decoder": Module(
        lambda: TransformerDecoder(
            1, 8, 2, 12, memory_dim=4, activation="gelu_tanh", final_norm=True, layer_norm_eps=0.1, backend="naive"
        ),
        with_memory,
    ),
    "decoder only": Module(
        lambda: TransformerDecoder(1, 8, 2, 12, cross_attention=False, rotary=RotaryEmbedding(4), **LLAMA), also=decodes
    ),
    "stand-in for NeMo": Module(
        lambda: nemo.MultiHeadAttention(8, 2, 0.1, 0.2, use_pytorch_sdpa=True),
        lambda module, x: module(x, x, x, -10000.0 * IS_PADDING[:, None, None]),
    ),
    "attention with sinks": Module(
        lambda: MultiHeadAttention(
            8, 2, rotary=RotaryEmbedding(4, scaling=YARN), scale=0.9, softcap=2.0, sinks=True, value_head_dim=6
        ),
        masked,
        decodes,
    ),
    "conformer layer": Module(lambda: ConformerEncoderLayer(8, 2, 12, kernel_size=3, dropout=0.1), masked),
    "streaming conformer": Module(
        lambda: ConformerEncoder(
            1, 8, 2, 12, kernel_size=2, causal_conv=True, conv_norm="layer", rotary=RotaryEmbedding(4), bias=False
        ),
        masked,
        decodes,
    ),
    "optimised conformer": Module(
        lambda: optimize(ConformerEncoder(1, 8, 2, 12, kernel_size=3), cuda_graphs=False), with_padding, restores
    ),
    "optimised decoder": Module(
        lambda: optimize(TransformerDecoder(1, 8, 2, 12, cross_attention=False), skip_padding=False),
        with_padding,
        restores,
    ),
}


# Converted torch.nn modules, and quantised ones


def torch_encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 12, batch_first=True), 1)


def padded(module, x):
    return module(x, src_key_padding_mask=IS_PADDING)


def loads_all_or_nothing(module, x):
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    broken = {name: torch.ones_like(tensor) for name, tensor in before.items()}
    last = [name for name in broken if name.endswith("weight_scale")][-1]
    broken[last] = broken[last][:1]
    assert raises(RuntimeError, module.load_state_dict, broken)
    torch.testing.assert_close(dict(module.state_dict()), before, atol=0, rtol=0)


def refuses_to_merge(module, x):
    assert raises(RuntimeError, module[0].merge) and raises(RuntimeError, module[0].unmerge)


class CallsSdpa(nn.Linear):
    def forward(self, x):
        return nn.functional.scaled_dot_product_attention(super().forward(x), x, x, is_causal=True)


CONVERTED = {
    "torch attention": Module(
        lambda: convert(nn.MultiheadAttention(8, 2, add_bias_kv=True, add_zero_attn=True, kdim=4, vdim=4), "naive"),
        lambda module, x: module(x, x[..., :4], x[..., 4:]),
    ),
    "torch encoder": Module(lambda: convert(torch_encoder(), "sdpa"), padded),
    "torch decoder layer": Module(
        lambda: convert(nn.TransformerDecoderLayer(8, 2, 12, batch_first=True)),
        lambda module, x: module(x, x * 2, memory_key_padding_mask=IS_PADDING),
    ),
    "int8": Module(lambda: Int8Linear(8, 5), tolerance=INT8),
    "int8 by column": Module(
        lambda: Int8Linear.from_float(nn.Linear(8, 5, bias=False), threshold=1.5, outliers="column"), tolerance=INT8
    ),
    "quantised encoder": Module(
        lambda: quantize_int8(TransformerEncoder(1, 8, 2, 12, gated=True), skip="k_proj", threshold=None),
        masked,
        loads_all_or_nothing,
        INT8,
    ),
    "quantised torch encoder": Module(
        lambda: quantize_int8(convert(torch_encoder()), skip="self_attn"), padded, loads_all_or_nothing, INT8
    ),
    "quantised adapter": Module(lambda: quantize_int8(nn.Sequential(Linear(8))), also=refuses_to_merge, tolerance=INT8),
    "optimised torch encoder": Module(lambda: optimize(torch_encoder()), padded, restores),
    "caller of SDPA": Module(lambda: convert(CallsSdpa(8, 8), "naive")),
}


# NeMo, after `import_nemo`


def conformer(name, *args):
    return getattr(sys.modules[NEMO_CONFORMER], name)(2, 8, 0.1, *args)


BLOCKED = IS_PADDING[:, None].expand(2, 6, 6)

NEMO = {
    "transformer attention": Module(
        lambda: convert(sys.modules[NEMO_TRANSFORMER].MultiHeadAttention(8, 2), "naive"),
        lambda module, x: module(x, x, x, -10000.0 * IS_PADDING[:, None, None])[0],
    ),
    "conformer attention": Module(
        lambda: convert(conformer("MultiHeadAttention"), "sdpa"), lambda module, x: module(x, x, x, BLOCKED)
    ),
    "relative attention": Module(
        lambda: convert(conformer("RelPositionMultiHeadAttention", None, None)),
        lambda module, x: module(x, x, x, BLOCKED, wave(1, 11, 8)),
    ),
    "local attention": Module(
        lambda: convert(conformer("RelPositionMultiHeadAttentionLongformer", None, None, [2, 2]), "block_sparse"),
        lambda module, x: module(x, x, x, IS_PADDING, wave(1, 5, 8)),
    ),
}


# transformers


def bert(implementation="sdpa"):
    """Not Llama, whose pickles from transformers 5.17 no longer run under 5.27, converted or not."""
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "max_position_embeddings": 6}
    config = BertConfig(vocab_size=4, num_hidden_layers=1, attn_implementation=implementation, **sizes)
    return BertModel(config, add_pooling_layer=False)


def run_bert(module, x):
    return module(inputs_embeds=x, attention_mask=(~IS_PADDING).long(), use_cache=False).last_hidden_state


def whisper_encoder():
    from transformers.models.whisper.modeling_whisper import WhisperConfig, WhisperEncoder

    sizes = {"d_model": 8, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 12}
    return WhisperEncoder(WhisperConfig(num_mel_bins=6, max_source_positions=4, attn_implementation="eager", **sizes))


def stays_converted(module, x):
    module.config._attn_implementation = "eager"  # as Whisper's token timestamps do
    module(x, output_attentions=True)
    assert module.config._attn_implementation != "eager"


def int8_conv1d():
    from transformers.pytorch_utils import Conv1D

    return Int8Linear.from_float(Conv1D(8, 8))


def loads_the_transpose(module, x):
    module.load_state_dict({"weight": wave(8, 8), "bias": torch.zeros(8)})
    torch.testing.assert_close(module(x), x @ wave(8, 8), atol=0.1, rtol=0)


def mask_of_a_layer():
    """What a hook sees, as one does that records a layer's inputs for calibration."""
    model, seen = convert(bert()), {}
    model.encoder.register_forward_pre_hook(lambda module, args, kwargs: seen.update(kwargs), with_kwargs=True)
    run_bert(model, wave(2, 6, 8))
    return seen["attention_mask"]


def tiny(family, **options):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "num_hidden_layers": 1}
    return transformers.AutoModel.from_config(getattr(transformers, f"{family}Config")(**sizes, **options))


def parakeet():
    front = {"num_mel_bins": 8, "subsampling_factor": 2, "subsampling_conv_channels": 2}
    return tiny("ParakeetEncoder", conv_kernel_size=3, **front)


def w2v_bert():
    return tiny("Wav2Vec2Bert", feature_projection_input_dim=8, conv_depthwise_kernel_size=3)


def wavlm():
    front = {"conv_dim": (8,), "conv_stride": (2,), "conv_kernel": (2,), "num_conv_pos_embedding_groups": 2}
    encoder = tiny("WavLM", num_conv_pos_embeddings=2, num_buckets=8, **front).encoder
    encoder.pos_conv_embed = nn.Tanh()  # torch cannot pickle its weight norm
    return encoder


def run_speech(module, x):
    return module(x.clone(), attention_mask=(~IS_PADDING).long()).last_hidden_state


def experts():
    return tiny("Mixtral", vocab_size=4, num_key_value_heads=1, num_local_experts=3).layers[0].mlp


def int8_config():
    from attnlayers.interop.transformers import Int8Config

    return Int8Config(skip=["lm_head"], skip_tied=False, threshold=4.0, outliers="column")


TRANSFORMERS = {
    "bert": Module(lambda: convert(bert(), "naive"), run_bert, stock=bert),
    "quantised bert": Module(
        lambda: quantize_int8(convert(bert("eager"))), run_bert, loads_all_or_nothing, INT8, lambda: bert("eager")
    ),
    "whisper encoder": Module(
        lambda: convert(whisper_encoder(), "sdpa"),
        lambda module, x: module(x).last_hidden_state,
        stays_converted,
        stock=whisper_encoder,
    ),
    "int8 from Conv1D": Module(int8_conv1d, also=loads_the_transpose, tolerance=INT8),
    "mask of a layer": Value(mask_of_a_layer, lambda mask: torch.where(mask, 1, 0)),
    "optimised bert": Module(lambda: optimize(bert()), run_bert, restores, stock=bert),
    "optimised parakeet": Module(lambda: optimize(parakeet()), run_speech, restores, stock=parakeet),
    "w2v-bert": Module(lambda: convert(w2v_bert()), run_speech, stock=w2v_bert),
    "wavlm": Module(lambda: convert(wavlm()), run_speech, stock=wavlm),
    "int8 experts": Module(lambda: quantize_int8(experts(), threshold=1.5), tolerance=INT8, stock=experts),
    "int8 config": Value(int8_config, lambda config: config.to_dict()),
}


# Masks and other values


def mask_case(build, q_len=6, k_len=8, batch=2):
    def observe(mask):
        query, key = wave(batch, 2, q_len, 2), wave(batch, 2, k_len, 2).flip(2)
        dense, joined = mask.to_dense(q_len, k_len), (mask & Window(None, 1)).to_dense(q_len, k_len)
        outputs = [attention(query, key, key, mask=mask, backend=name) for name in ("naive", "block_sparse")]
        step = 1 + q_len // 32  # to keep the file small
        seen = [dense[..., ::step, ::step], joined[..., ::step, ::step], *(out[:, :, ::step] for out in outputs)]
        seen = [tensor.clone(memory_format=torch.contiguous_format) for tensor in seen] + [dense.sum((2, 3))]
        return [*seen, mask.layout, mask.block_shape, mask.sparsity] if isinstance(mask, BlockSparse) else seen

    return Value(build, observe)


def term_case(build):
    def observe(term):
        heads = wave(2, 2, 6, 4), wave(2, 2, 8, 4), wave(2, 2, 8, 4).flip(2)
        return [
            term.to_dense(6, 8),
            *(attention(*heads, bias=term, backend=name) for name in ("naive", "block_sparse")),
        ]

    return Value(build, observe)


def layout(*shape):
    return wave(*shape) > -0.3


def mask_of_a_cached_step():
    """What an overridden `attend` gets, and may keep."""

    class Keeps(MultiHeadAttention):
        def attend(self, *heads, mask=None, **options):
            self.mask = mask
            return super().attend(*heads, mask=mask, **options)

    layer, cache = Keeps(8, 2), KVCache(8)
    with torch.no_grad():
        layer(wave(2, 6, 8), mask=Causal() & Padding([6, 4]), cache=cache)
        layer(wave(2, 2, 8), mask=Causal(), cache=cache)
    return layer.mask


def call_of_a_backend():
    class Keeps(Backend):
        def refusals(self, call):
            return []

        def run(self, call):
            self.call = call
            return call.query, None

    register_backend("keeps", backend := Keeps())
    mask = Chunked(4) & Padding([6, 4], [6, 5]) & BlockSparse(layout(1, 2, 3, 2), (2, 3)) & layout(6, 6)
    attention(*wave(3, 2, 2, 6, 4), mask=mask, bias=wave(6, 6), softcap=5.0, sinks=wave(2), backend="keeps")
    return backend.call


def fields(value, names):
    return [getattr(value, name) for name in names.split()]


def observe_call(call):
    names = "query key value bias scale dropout_p softcap sinks return_lse requires_grad"
    return [*fields(call, names), call.visible().expand(2, 2, 6, 6), call.zero_padded()]


@torch.no_grad()
def observe_cache(cache):
    before, layer, x = fields(cache, "capacity rolling lengths"), MultiHeadAttention(8, 2), wave(2, 6, 8)
    steps = [layer(token, mask=Window(2, 0), cache=cache) for token in x.split(1, 1)]
    torch.testing.assert_close(torch.cat(steps, 1), layer(x, mask=Window(2, 0)), atol=1e-4, rtol=1e-4)
    return [*before, cache.lengths.tolist()]


def comparison():
    ran = ComparisonRow(backend="sdpa", error=1e-7, seconds=0.5, peak_bytes=64)
    return Comparison(rows=(ran, ComparisonRow(backend="cutlass", reason="no GPU")), note="a note")


def observe_comparison(value):
    rows = [fields(value[row.backend], "backend error seconds peak_bytes reason") for row in value.rows]
    return [rows, value.note, "no GPU" in str(value)]


def tensor_parallel():
    from attnlayers.distributed import TensorParallel

    return TensorParallel()


def public_objects():
    """Pickle stores a function or a class by its home, as in `partial(attention, backend="sdpa")`."""
    modules = attnlayers, nemo, importlib.import_module("attnlayers.distributed")
    return {(module.__name__, name): getattr(module, name) for module in modules for name in module.__all__}


def mixins_of_other_libraries():
    """What pickles name of ours, where the library's own side of them cannot be stored without its dependencies."""
    names = {
        "_espnet": "EspnetAttention EspnetRelPositionAttention",
        "_speechbrain": "SpeechBrainAttention",
        "_nemo_encoder": "ConvertedConformerEncoder",
        "_stacks.nemo": "OptimizedConformerEncoder NemoConformerStack NemoTransformerStack",
        "_stacks.transformers": "WhisperStack",
    }
    homes = {home: importlib.import_module(f"attnlayers.interop.{home}") for home in names}
    return [each for home, members in names.items() for each in fields(homes[home], members)]


@torch.no_grad()
def observe_int8_pages(cache):
    layer, x = MultiHeadAttention(8, 2), wave(2, 6, 8)
    got, exact = layer(x, mask=Causal(), cache=cache), layer(x, mask=Causal())
    torch.testing.assert_close(got, exact, atol=INT8, rtol=0)
    return [cache.capacity, cache.free_pages, bool((got - exact).abs().max() > 1e-5)]


VALUES = {
    "causal": mask_case(Causal),
    "causal with offsets": mask_case(lambda: Causal(torch.tensor([0, 2]))),
    "window": mask_case(lambda: Window(2, None, offset=1)),
    "chunked": mask_case(lambda: Chunked(2, left_chunks=1)),
    "padding": mask_case(lambda: Padding([8, 5])),
    "left padding": mask_case(lambda: Padding(torch.tensor([8, 5]), [4, 6], side="left")),
    "packed": mask_case(lambda: Packed([0, 3, 7]), 8, 8, batch=1),
    "packed apart": mask_case(lambda: Packed([0, 2, 6], torch.tensor([0, 5, 8])), batch=1),
    "small blocks": mask_case(lambda: BlockSparse(layout(2, 2, 3, 3), (2, 3))),
    "large blocks": mask_case(lambda: BlockSparse(layout(1, 2, 3, 2), (128, 256)), 260, 300),
    "joined": mask_case(lambda: Causal() & Padding([8, 5]) & Window(3, 3)),
    "joined with tensors": mask_case(lambda: layout(6, 8) & Causal() & layout(2, 1, 1, 8)),
    "joined blocks": mask_case(
        lambda: BlockSparse(layout(1, 1, 3, 3)) & BlockSparse(layout(1, 2, 6, 4), (48, 80)) & Causal(), 260, 300
    ),
    "mask of a cached step": Value(mask_of_a_cached_step, lambda mask: mask.to_dense(2, 8)),
    "call of a backend": Value(call_of_a_backend, observe_call),
    "cache": Value(lambda: KVCache(8), observe_cache),
    "rolling cache": Value(lambda: KVCache(4, rolling=True), observe_cache),
    "explanation": Value(
        lambda: explain(*wave(3, 1, 2, 6, 4), softcap=5.0),
        lambda value: [*fields(value, "backend kernel reasons"), value.kernel in str(value)],
    ),
    "comparison": Value(comparison, observe_comparison),
    "error": Value(lambda: UnsupportedError("why"), lambda error: [type(error) is UnsupportedError, str(error)]),
    "tensor-parallel plan": Value(tensor_parallel, lambda plan: [type(plan).__name__, plan.src_data_rank]),
    "public objects": Value(
        public_objects,
        lambda objects: {
            f"{module}.{name}": value is getattr(importlib.import_module(module), name)
            for (module, name), value in objects.items()
        },
    ),
    "global": mask_case(lambda: Global(torch.tensor([1, 2]), 1, offset=0)),
    "union": mask_case(lambda: (Window(1, 0) | Global(2)) & Causal() & Padding([8, 5])),
    "union with a tensor": mask_case(lambda: Window(0, 0) | layout(6, 8)),
    "packed, restarting": mask_case(lambda: Packed([0, 2, 6], [0, 5, 8], restart=True) & Causal(), batch=1),
    "alibi": term_case(lambda: ALiBi(2, offset=1)),
    "distance bias": term_case(lambda: DistanceBias(wave(2, 5), center=1, gate=wave(2, 2, 6))),
    "relative keys": term_case(lambda: RelativeKeys(wave(2, 2, 6, 4), wave(1, 5, 4), center=3, scale=0.7)),
    "sum of terms": term_case(lambda: ALiBi(wave(2, 2)) + DistanceBias(wave(1, 3)) + wave(6, 8)),
    "int8 pages": Value(lambda: KVCache(40, num_pages=5, page_size=16, dtype=torch.int8), observe_int8_pages),
    "mixins of other libraries": Value(mixins_of_other_libraries, lambda found: [callable(each) for each in found]),
}

GROUPS = {"layers": LAYERS, "converted": CONVERTED, "nemo": NEMO, "transformers": TRANSFORMERS, "values": VALUES}

"""`quantize_int8` on a tiny model of each of transformers' families: it runs, stays close, saves and loads.

    python tests/int8_sweep.py [family ...]

A family that has no linear layer, or does not run in float with these sizes and inputs, is counted apart.
"""

import contextlib
import functools
import inspect
import itertools
import re
import sys
import tempfile
import warnings
from collections import Counter

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES
from transformers.pytorch_utils import Conv1D

from attnlayers import Int8Linear, quantize_int8
from attnlayers.quantization._experts import is_experts

WIDTH = r"hidden_size|d_model|n_embd|dim|embed_dim|emb_dim|hidden_dim|embedding_size|projector_hidden_size"
LAYERS = r"(num_hidden|num|n|encoder|decoder|num_decoder|num_encoder)_layers?|depth"
HEADS = r"(num|n|num_attention|num_key_value|(en|de)coder_attention)_heads?"
HEAD_DIM = r"head_dim|d_kv|d_head"
SIZES = {
    WIDTH: 32,
    LAYERS: 2,
    HEADS: 2,
    HEAD_DIM: 16,
    r"(\w+_)?(intermediate_size|ffn_dim|ffn_hidden_size)(_mlp)?|d_ff|n_inner|d_inner|(q|kv)_lora_rank": 48,
    r"num_(local_)?experts|n_routed_experts": 4,
    r"num_experts_per_tok": 2,
    r"n_groups?|topk_group|first_k_dense_replace|n_shared_experts": 1,
    r"vocab_size(_per_layer_input)?": 100,
    r"mamba_n_heads": 4,
    r"(pad|bos|eos|decoder_start)_token_id": 1,
}
NEEDED = r"head_dim|num_key_value_heads|num_experts_per_tok|n_(routed|shared)_experts|vocab_size"  # even if left None
# Tried in turn, for families with a pattern of layers or with wide rotary heads. None keeps the family's own size.
CHANGES = [
    {},
    {LAYERS: 4},
    {WIDTH: 256, HEAD_DIM: None},
    {WIDTH: 128, HEAD_DIM: None, LAYERS: None},
    {WIDTH: None, HEADS: None},
    {HEAD_DIM: 32},
]
MOST_WEIGHTS = 4 * 10**7
# Where the first output follows from a discrete choice, or is a cosine that random weights put near 0.
OUTPUTS = {
    "fastspeech2_conformer": "encoder_last_hidden_state",
    "mimi": "audio_values",
    "nemotron3_5_transcribe_audio": "asr_last_hidden_state",
    "owlvit": "image_embeds",
}


def tiny_config(cls, sizes=SIZES):
    default, given = cls(), {}
    for name, value in vars(default).items():
        if isinstance(value, transformers.PreTrainedConfig):
            given[name] = tiny_config(type(value), sizes)
        elif type(value) is int or (value is None and re.fullmatch(NEEDED, name)):
            given |= [(name, size) for pattern, size in sizes.items() if size and re.fullmatch(pattern, name)]
    return cls(**given)


def inputs_for(model):
    """Several guesses."""
    names, tokens = inspect.signature(model.forward).parameters, torch.randint(2, 99, (2, 16))
    size = getattr(getattr(model.config, "vision_config", model.config), "image_size", None) or 64
    image = size if isinstance(size, list | tuple) else (size, size)
    bins, frames = getattr(model.config, "num_mel_bins", 80), 2 * getattr(model.config, "max_source_positions", 32)
    guesses = {
        "input_ids": [tokens],
        "input_values": [torch.randn(2, 2000), torch.randn(2, 1, 2000), torch.randn(2, 1024, 128)],
        "input_features": [torch.randn(2, *shape) for shape in ((bins, frames), (64, bins), (64, 128), (64, 160))],
        "pixel_values": [torch.randn(2, 3, *image), torch.randn(1, getattr(model.config, "num_frames", 2), 3, *image)],
    }
    extra = {"decoder_input_ids": tokens} if "decoder_input_ids" in names else {}
    yield from ({model.main_input_name: guess} | extra for guess in guesses.get(model.main_input_name, ()))
    yield {name: guess[0] for name, guess in guesses.items() if name in names} | extra


def float_model(family):
    """The model, a function that runs it, and its output. None if no guess runs."""
    for changes in CHANGES:
        with contextlib.suppress(Exception):
            torch.manual_seed(0)
            config = tiny_config(transformers.CONFIG_MAPPING[family], SIZES | changes)
            with torch.device("meta"):
                assert transformers.AutoModel.from_config(config).num_parameters() < MOST_WEIGHTS
            model = transformers.AutoModel.from_config(config, dtype=torch.float32).eval()
            assert any(isinstance(module, torch.nn.Linear | Conv1D) for module in model.modules())
            for inputs in inputs_for(model):
                with contextlib.suppress(Exception):
                    run = functools.partial(output, inputs, OUTPUTS.get(family, 0))
                    if 0 < (exact := run(model)).norm() < torch.inf:
                        return model, run, exact
    return None


@torch.no_grad()
def output(inputs, field, model):
    torch.manual_seed(0)
    return model(**inputs)[field].float()


def check(model, run, exact):
    got = run(quantize_int8(model))
    assert (got - exact).norm() <= 0.1 * exact.norm(), f"off by {(got - exact).norm() / exact.norm():.2f}"
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        loaded = type(model).from_pretrained(folder)
        counts = [sum(isinstance(module, Int8Linear) for module in each.modules()) for each in (loaded, model)]
        assert counts[0] == counts[1], f"{counts[0]} of {counts[1]} int8 layers loaded"
        torch.testing.assert_close(run(loaded), got)


def with_its_routing(model, run, exact):
    """A case in which every run gets the float model's routing. On random weights, a rounding can change that."""
    names, routes = [name for name, module in model.named_modules() if is_experts(module)], []

    def pinned(model):
        calls = itertools.count()

        def reroute(_, arguments):
            if (call := next(calls)) == len(routes):
                routes.append(arguments[1:])
            return arguments[0], *routes[call]

        with contextlib.ExitStack() as hooks:
            for name in names:
                hooks.enter_context(model.get_submodule(name).register_forward_pre_hook(reroute))
            return run(model)

    return model, pinned, pinned(model)


def main(families):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    outcomes = Counter()
    for family in families or MODEL_MAPPING_NAMES:
        if not (built := float_model(family)):
            outcomes["not run in float"] += 1
            continue
        try:
            try:
                check(*built)
                outcomes["passed"] += 1
            except AssertionError as error:
                check(*with_its_routing(*float_model(family)))
                outcomes["passed only with the float routing"] += 1
                print(family, "with its own routing:", error, flush=True)
        except Exception as error:
            outcomes["failed"] += 1
            print(family, repr(error)[:200], flush=True)
    print(dict(outcomes))
    return outcomes["failed"] > 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

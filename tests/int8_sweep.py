"""`quantize_int8` on a tiny model of each of transformers' families: it runs, stays close, saves and loads.

    python tests/int8_sweep.py [family ...]

A family that does not run in float with these sizes and inputs is counted apart.
"""

import inspect
import re
import sys
import tempfile
import warnings
from collections import Counter

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from attnlayers import Int8Linear, quantize_int8

SIZES = {
    r"hidden_size|d_model|n_embd|dim|embed_dim|emb_dim|hidden_dim|embedding_size": 32,
    r"(\w+_)?(intermediate_size|ffn_dim|ffn_hidden_size)(_mlp)?|d_ff|n_inner|d_inner": 48,
    r"(num_hidden|num|n|encoder|decoder|num_decoder|num_encoder)_layers?": 2,
    r"(num|n|num_attention|num_key_value|(en|de)coder_attention)_heads?": 2,
    r"head_dim|d_kv|d_head": 16,
    r"num_(local_)?experts|n_routed_experts": 4,
    r"num_experts_per_tok": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"vocab_size": 100,
    r"(pad|bos|eos|decoder_start)_token_id": 1,
}
MOST_WEIGHTS = 2 * 10**7


def tiny_config(cls):
    default, sizes = cls(), {}
    for name, value in vars(default).items():
        if isinstance(value, transformers.PreTrainedConfig):
            sizes[name] = tiny_config(type(value))
        elif type(value) is int and (pattern := next((each for each in SIZES if re.fullmatch(each, name)), None)):
            sizes[name] = SIZES[pattern]
    return cls(**sizes)


def inputs_for(model):
    names, config, tokens = inspect.signature(model.forward).parameters, model.config, torch.randint(2, 99, (2, 16))
    make = {
        "input_ids": lambda: tokens,
        "input_values": lambda: torch.randn(1, 2000),
        "pixel_values": lambda: torch.randn(1, 3, *[getattr(config, "image_size", 64)] * 2),
    }
    inputs = {model.main_input_name: make[model.main_input_name]()}
    return inputs | ({"decoder_input_ids": tokens} if "decoder_input_ids" in names else {})


def float_model(family):
    """The model, a function that runs it, and its output."""
    torch.manual_seed(0)
    config = tiny_config(transformers.CONFIG_MAPPING[family])
    with torch.device("meta"):
        assert transformers.AutoModel.from_config(config).num_parameters() < MOST_WEIGHTS
    model = transformers.AutoModel.from_config(config, dtype=torch.float32).eval()
    inputs = inputs_for(model)

    @torch.no_grad()
    def run(model):
        torch.manual_seed(0)
        return model(**inputs)[0].float()

    exact = run(model)
    assert (exact.isfinite().all() and any(isinstance(module, torch.nn.Linear) for module in model.modules())) or (
        "Conv1D" in repr(model)
    )
    return model, run, exact


def check(model, run, exact):
    got = run(quantize_int8(model))
    assert (got - exact).norm() <= 0.1 * exact.norm(), f"off by {(got - exact).norm() / exact.norm():.2f}"
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        loaded = type(model).from_pretrained(folder)
        counts = [sum(isinstance(module, Int8Linear) for module in each.modules()) for each in (loaded, model)]
        assert counts[0] == counts[1], f"{counts[0]} of {counts[1]} int8 layers loaded"
        torch.testing.assert_close(run(loaded), got)


def main(families):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    outcomes = Counter()
    for family in families or MODEL_MAPPING_NAMES:
        try:
            built = float_model(family)
        except Exception:
            outcomes["not run in float"] += 1
            continue
        try:
            check(*built)
            outcomes["passed"] += 1
        except Exception as error:
            outcomes["failed"] += 1
            print(family, repr(error)[:200], flush=True)
    print(dict(outcomes))
    return outcomes["failed"] > 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

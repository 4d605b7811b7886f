"""Converted pretrained models against eager attention. They download only with ATTNLAYERS_PRETRAINED=1."""

import pytest
import torch
from example_scripts import pretrained

from attnlayers import convert

transformers = pytest.importorskip("transformers")

PROMPTS = ["The capital of France is", "Once upon a time, in a village by the sea, there lived", "One,"]


@pretrained
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_left_padded_batch_generates_eagers_tokens_with_either_cache(device, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    inputs = tokenizer(PROMPTS, padding=True, return_tensors="pt").to(device)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager", dtype=torch.float32)
    options = {"max_new_tokens": 6, "do_sample": False, "disable_compile": True, "pad_token_id": tokenizer.pad_token_id}
    expected = model.to(device).generate(**inputs, **options)
    convert(model)
    for cache in ("dynamic", "static"):
        assert torch.equal(model.generate(**inputs, **options, cache_implementation=cache), expected), cache

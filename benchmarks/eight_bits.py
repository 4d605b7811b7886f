"""Quantised models beside their float selves, and 8-bit attention. It needs transformers, accelerate and peft."""

import copy
import gc
import itertools
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from attnlayers import Causal, attention, convert, quantize_int8

from .markdown import table, verdict
from .timing import device_timer, duel, peak_bytes, wall_timer

DEVICE = "cuda"
Row = dict[str, Any]


def _error(name: str, got: Tensor, exact: Tensor, bound: float) -> float:
    if not (error := ((got.double() - exact).norm() / exact.double().norm()).item()) < bound:
        raise AssertionError(f"{name}: the result is off by {error:.1e}")
    return error


def _row(name: str, runs: list[Callable[[], Any]], timer: Any, target: float | None, error: float) -> Row:
    for run in runs:
        run()
    return {"name": name, "seconds": duel(*map(timer, runs), rounds=3), "target": target, "error": error}


def eight_bit_attention(length: int = 16384) -> Iterator[Row]:
    for dim, mask, has_offset in itertools.product((128, 64), (None, Causal()), (False, True)):
        query, key, value = torch.randn(3, 2, 2048 // dim, length, dim, device=DEVICE)
        key = key + has_offset * 10 * torch.randn(dim, device=DEVICE)
        heads = [tensor.bfloat16() for tensor in (query, key, value)]
        runs = [partial(attention, *heads, mask=mask, backend=backend) for backend in ("cutlass_8bit", "cutlass")]
        name = (
            f"`cutlass_8bit`, (2, {length}, {2048 // dim}, {dim})"
            + ", causal" * bool(mask)
            + ", keys with an offset" * has_offset
        )
        exact = attention(*(tensor[:1, :1].double() for tensor in heads), mask=mask, backend="naive")
        error = _error(name, runs[0]()[:1, :1], exact, 0.05)
        yield _row(name, runs, device_timer, None if dim == 64 else 1.25 if mask else 1.3, error)


def _llama_config(layers: int, shrink: int) -> Any:
    from transformers import LlamaConfig

    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    return LlamaConfig(num_hidden_layers=layers, **{name: size // shrink for name, size in sizes.items()}, **heads)


def _mixture_config(layers: int, shrink: int) -> Any:
    from transformers import Qwen3MoeConfig

    sizes = {
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "head_dim": 128,
        "vocab_size": 151936,
        "num_experts": 128,
    }
    return Qwen3MoeConfig(
        num_hidden_layers=layers,
        num_experts_per_tok=min(8, 128 // shrink),
        **{name: size // shrink for name, size in sizes.items()},
    )


def _causal_lm(config: Any) -> Any:
    from transformers import AutoModelForCausalLM

    with torch.device(DEVICE):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def _captured_step(model: Any, prompt: Tensor) -> Callable[[], Tensor]:
    from transformers import StaticCache

    cache = StaticCache(model.config, prompt.shape[1] + 24)
    model(prompt, past_key_values=cache, logits_to_keep=1)

    def step() -> Tensor:
        logits = model(prompt[:, :1], past_key_values=cache).logits
        for layer in cache.layers:  # so that every step is the same one
            layer.cumulative_length.sub_(1)
        return logits

    return step


def llama(layers: int = 8, shrink: int = 1) -> Iterator[Row]:
    """Both sides are converted, since stock SDPA would spend most of `generate` on planning for each new length."""
    import peft

    stock = convert(_causal_lm(_llama_config(layers, shrink)))
    models, name = [quantize_int8(copy.deepcopy(stock)), stock], f"{layers} layers of Llama 3 8B"
    tokens = torch.randint(3, stock.config.vocab_size, (4, 1024 // shrink), device=DEVICE)
    with torch.no_grad():
        # Random weights amplify rounding far more than trained ones do.
        error = _error(name, *(model(tokens[:1, :64]).logits for model in models), 0.3)
        options = {"min_new_tokens": 32, "max_new_tokens": 32, "do_sample": False, "pad_token_id": 0}
        runs = [partial(model.generate, tokens[:1, :128], **options) for model in models]
        yield _row(
            f"{name}, eager `generate` of 32 tokens after 128", runs, partial(wall_timer, device=DEVICE), 0.95, error
        )
        runs = [_captured_step(model, tokens[:1, :1000]) for model in models]
        yield _row(f"{name}, a captured step after 1,000 tokens", runs, device_timer, 1.4, error)

    def lora_step(model: nn.Module) -> Callable[[], None]:
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")).train()
        optimiser = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-5)
        ids = tokens[:, : tokens.shape[1] // 2]

        def step() -> None:
            model(ids, labels=ids).loss.backward()
            optimiser.step()
            optimiser.zero_grad()

        return step

    runs = [lora_step(model) for model in models]
    yield _row(f"{name}, a LoRA step on 4 × 512 tokens", runs, partial(wall_timer, device=DEVICE), 0.9, error)


@torch.no_grad()
def experts(shrink: int = 1) -> Iterator[Row]:
    stock = _causal_lm(_mixture_config(1, shrink)).model.layers[0].mlp
    blocks = quantize_int8(copy.deepcopy(stock)), stock
    for tokens in (1, 64, 4096 // shrink):
        x = torch.randn(1, tokens, 2048 // shrink, device=DEVICE, dtype=torch.bfloat16)
        name, runs = (
            f"a mixture block of Qwen3-30B-A3B, {tokens} tokens, captured",
            [partial(block, x) for block in blocks],
        )
        yield _row(name, runs, device_timer, None, _error(name, runs[0](), runs[1](), 0.05))


@torch.no_grad()
def speech_encoder(layers: int = 12, shrink: int = 1) -> Iterator[Row]:
    from transformers.models.whisper.modeling_whisper import WhisperConfig, WhisperEncoder

    sizes = {"d_model": 768 // shrink, "encoder_attention_heads": 12, "encoder_ffn_dim": 3072 // shrink}
    stock = WhisperEncoder(WhisperConfig(encoder_layers=layers, attn_implementation="sdpa", **sizes)).eval()
    features, models = torch.randn(1, 80, 3000), (quantize_int8(copy.deepcopy(stock)), stock)
    runs = [lambda model=model: model(features).last_hidden_state for model in models]
    name = f"Whisper-small's encoder on 30 s, on the CPU with {torch.get_num_threads()} threads, beside float32"
    yield _row(name, runs, partial(wall_timer, device="cpu"), 1.3, _error(name, runs[0](), runs[1](), 0.05))


def loading(layers: int = 32, shrink: int = 1) -> Iterator[Row]:
    """Its ratio is the share of the bfloat16 size, and should stay under the target."""
    from transformers import AutoModelForCausalLM

    from attnlayers.interop.transformers import Int8Config

    cases = {
        f"loading {layers} layers of Llama 3 8B, at the peak": (_llama_config(layers, shrink), 0.65),
        f"loading {layers // 3} layers of Qwen3-30B-A3B, at the end": (_mixture_config(layers // 3, shrink), 0.55),
    }
    for name, (config, target) in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            (model := _causal_lm(config)).save_pretrained(folder, max_shard_size="5GB")
            size, loaded = model.get_memory_footprint(), {}
            del model
            gc.collect()
            load = partial(
                AutoModelForCausalLM.from_pretrained, folder, quantization_config=Int8Config(), device_map=DEVICE
            )
            peak = peak_bytes(lambda load=load, loaded=loaded: loaded.update(model=load()), DEVICE)
        ours = peak if "peak" in name else loaded.pop("model").get_memory_footprint()
        yield {"name": name, "bytes": (ours, size), "peak": peak, "target": target}


def measure() -> list[Row]:
    torch.manual_seed(0)
    return [row for rows in (eight_bit_attention, llama, experts, speech_encoder, loading) for row in rows()]


def text(rows: list[Row]) -> str:
    def cells(row: Row) -> list[str]:
        if "bytes" in row:
            share, sizes = row["bytes"][0] / row["bytes"][1], [f"{size / 2**30:.2f} GiB" for size in row["bytes"]]
            return [row["name"], *sizes, f"{share:.3f}", f"under {row['target']}", ""]
        speedup, times = row["seconds"][1] / row["seconds"][0], [f"{time * 1e3:.3f} ms" for time in row["seconds"]]
        return [row["name"], *times, f"{speedup:.3f}", verdict(speedup, row["target"]), f"{row['error']:.1e}"]

    columns = ["case", "8 bits", "bfloat16", "speed-up, or share", "target", "error"]
    return f"### eight-bits: quantised models, and 8-bit attention\n\n{table(columns, map(cells, rows))}\n"

"""Whole models with random weights, under `cutlass` and under stock SDPA. It needs transformers."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from attnlayers import convert

from .conformer import Conformer
from .markdown import table, verdict
from .timing import Timer, device_timer, duel, wall_timer

DEVICE, BACKEND = "cuda", "cutlass"


class Contest(NamedTuple):
    name: str
    models: tuple[Any, Any]  # ours and stock
    run: Callable[[Any], Tensor]
    exact: Tensor  # the first samples of what `run` returns, from the stock model in float32
    target: float = 1
    timer: Callable[[Callable[[], object]], Timer] = wall_timer
    checked: Callable[[Any], Tensor] | None = None  # stands in for a `run` that draws random numbers


def _rivals(exact: nn.Module, dtype: torch.dtype) -> tuple[nn.Module, nn.Module]:
    exact.eval().requires_grad_(False).to(dtype).float()  # so that all three have the same weights
    return convert(copy.deepcopy(exact).to(dtype), backend=BACKEND), copy.deepcopy(exact).to(dtype)


def whisper(batch: int = 8, layers: int = 32) -> Iterator[Contest]:
    from transformers.models.whisper.modeling_whisper import WhisperConfig, WhisperEncoder

    sizes = {"d_model": 1280, "encoder_attention_heads": 20, "encoder_ffn_dim": 5120, "num_mel_bins": 128}
    with torch.device(DEVICE):
        exact = WhisperEncoder(WhisperConfig(encoder_layers=layers, attn_implementation="sdpa", **sizes))
        features = torch.randn(batch, 128, 3000).half()
    yield Contest(
        f"Whisper-large encoder, float16, {batch} × 30 s",
        _rivals(exact, torch.float16),
        lambda model: model(features).last_hidden_state,
        exact(features[:1].float()).last_hidden_state,
    )


def conformer(batch: int = 32, longest: int = 750, layers: int = 17) -> Iterator[Contest]:
    with torch.device(DEVICE):
        ours = Conformer(layers, backend=BACKEND)
        x, weights = torch.randn(2, batch, longest, 512)
        lengths = torch.linspace(longest // 7, longest, batch).long()[torch.randperm(batch)]
        weights = weights * (torch.arange(longest) < lengths[:, None])[..., None] / longest
    stock, optimiser = ours.with_stock_attention(), torch.optim.AdamW(ours.parameters(), 1e-5, fused=True)

    def loss(model: nn.Module, frames: Tensor, autocast: bool = True) -> Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, autocast):
            return (model(frames, lengths[: len(frames)]) * weights[: len(frames)]).sum()

    def step(model: nn.Module) -> Tensor:
        optimiser.zero_grad()
        (result := loss(model.train(), x)).backward()
        optimiser.step()
        return result

    def gradient(model: nn.Module, autocast: bool = True) -> Tensor:
        """Of the first attention layer, and so through all the others."""
        return torch.autograd.grad(loss(model.eval(), x[:4], autocast), model.layers[0].self_attn.q_proj.weight)[0]

    name = f"Conformer training step, {layers} blocks, bfloat16, {batch} × {longest // 7} to {longest} frames"
    yield Contest(name, (ours, stock), step, gradient(stock, autocast=False), target=1.3, checked=gradient)


def llama(layers: int = 8, prompt: int = 8192, context: int = 3000, vocabulary: int = 128256) -> Iterator[Contest]:
    from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM, StaticCache

    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = LlamaConfig(num_hidden_layers=layers, vocab_size=vocabulary, attn_implementation="sdpa", **sizes)
    with torch.device(DEVICE):
        exact, tokens = LlamaForCausalLM(config), torch.randint(vocabulary, (16, prompt))
    models, name = _rivals(exact, torch.bfloat16), f"{layers} layers of Llama 3 8B, bfloat16"

    def logits(model: nn.Module, ids: Tensor, cache: Any = None, real: Tensor | None = None) -> Tensor:
        return model(ids, real, past_key_values=cache, logits_to_keep=1).logits

    yield Contest(
        f"{name}, prefill of 2 × {prompt}", models, partial(logits, ids=tokens[:2]), logits(exact, tokens[:1])
    )

    ids, length = tokens[:4, : prompt // 2], prompt // 2
    real = torch.arange(length, device=DEVICE) >= torch.tensor([[3], [2], [1], [0]], device=DEVICE) * length // 4
    padded = f"{name}, prefill of 4 × {length // 4} to {length}, left-padded"
    yield Contest(padded, models, partial(logits, ids=ids, real=real), logits(exact, ids[:1], real=real[:1]))

    def decoder(batch: int, make_cache: Callable[[], Any], *, grows: bool = False) -> Callable[[nn.Module], Tensor]:
        caches = {model: make_cache() for model in models}
        for model, cache in caches.items():
            logits(model, tokens[:batch, :context], cache)

        def step(model: nn.Module) -> Tensor:
            result = logits(model, tokens[:batch, context : context + 1], cache := caches[model])
            for layer in () if grows else cache.layers:  # so that every step is the same one
                layer.crop(-1) if isinstance(cache, DynamicCache) else layer.cumulative_length.sub_(1)
            return result

        return step

    expected, static = logits(exact, tokens[:1, : context + 1]), partial(StaticCache, config, 4096)
    for batch in (1, 16):
        decode = f"{name}, decode step at {batch} × {context}"
        yield Contest(f"{decode}, static cache, CUDA graph", models, decoder(batch, static), expected, 1, device_timer)
        yield Contest(f"{decode}, dynamic cache, eager", models, decoder(batch, DynamicCache), expected)
        growing = decoder(batch, DynamicCache, grows=True)
        yield Contest(f"{decode}, dynamic cache, eager, each at a new length", models, growing, expected)


def measure_contest(contest: Contest) -> dict[str, Any]:
    results = [(contest.checked or contest.run)(model)[: len(contest.exact)] for model in contest.models]
    error, stock_error = (((got - contest.exact).norm() / contest.exact.norm()).item() for got in results)
    if not error < 2 * stock_error < 0.5:
        raise AssertionError(f"{contest.name}: the result is off by {error:.1e}, and stock's by {stock_error:.1e}")
    ours, stock = duel(*(contest.timer(partial(contest.run, model)) for model in contest.models))
    errors = {"error": error, "stock_error": stock_error}
    return {"name": contest.name, "ours": ours, "stock": stock, "target": contest.target, **errors}


def measure() -> list[dict[str, Any]]:
    torch.manual_seed(0)
    return [measure_contest(contest) for contests in (whisper, conformer, llama) for contest in contests()]


def text(rows: list[dict[str, Any]]) -> str:
    def cells(row: dict[str, Any]) -> list[str]:
        speedup = row["stock"] / row["ours"]
        times = [f"{row[side] * 1e3:.2f}" for side in ("ours", "stock")]
        errors = [f"{row[name]:.1e}" for name in ("error", "stock_error")]
        return [row["name"], *times, f"{speedup:.3f}", verdict(speedup, row["target"]), *errors]

    columns = ["model", "ours, ms", "stock, ms", "speed-up", "target", "error", "stock's error"]
    return f"### models: whole models beside stock SDPA\n\n{table(columns, map(cells, rows))}\n"

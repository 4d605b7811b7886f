"""Decoding from uneven, paged, latent and int8 caches, wide heads in training, and whole models' steps."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from attnlayers import Causal, KVCache, Padding, RotaryEmbedding, TransformerDecoder, attention, convert, optimize
from attnlayers.backends._stored import Stored
from attnlayers.cache._writes import quantised

from .markdown import table, verdict
from .timing import Timer, device_timer, duel, host_timer, peak_bytes

DEVICE = "cuda"
_STEPS = 20  # of a model, in one sample

Run = Callable[[], Any]


class Contest(NamedTuple):
    name: str
    ours: Run
    beside: Run
    target: float
    exact: Sequence[Tensor]  # the first sample's first head, of each tensor that `ours` returns


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)


def _exact(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    query, key, value = (tensor[0, 0].double() for tensor in (query, key, value))
    return [(query @ key.T / query.shape[1] ** 0.5).softmax(1) @ value]


def decoding(scale: float = 1) -> Iterator[Contest]:
    longest, length = round(32768 * scale), round(8192 * scale)
    uneven = torch.tensor([longest] + [round(478 * scale)] * 15, device=DEVICE)
    even = torch.full_like(uneven, uneven.sum() // 16)
    query, key, value = _random(16, 32, 1, 128), _random(16, 8, longest, 128), _random(16, 8, longest, 128)
    ours, beside = (partial(attention, query, key, value, mask=Padding(lengths)) for lengths in (uneven, even))
    yield Contest(
        "32,768 keys among 15 × 478, beside the same spread evenly", ours, beside, 0.8, _exact(query, key, value)
    )

    query, key, value = _random(32, 32, 1, 128), _random(32, 8, length, 128), _random(32, 8, length, 128)
    lengths, plain = torch.full((32,), length, device=DEVICE), partial(attention, query, key, value)
    for size, target in ((16, 0.9), (256, 0.95)):
        order = torch.randperm(32 * length // size, device=DEVICE)
        pools = [heads.unflatten(2, (-1, size)).transpose(1, 2).flatten(0, 1)[order] for heads in (key, value)]
        paged = partial(attention, query, *pools, page_table=order.argsort().view(32, -1).int(), key_lengths=lengths)
        yield Contest(
            f"32 × 8192 in shuffled pages of {size}, beside unpaged", paged, plain, target, _exact(query, key, value)
        )

    (small_key, key_scale), (small_value, value_scale) = quantised(key), quantised(value)
    stored = Stored(small_key, small_value, key_scale, value_scale)  # what a layer with such a cache passes
    int8 = partial(attention, query, stored, stored, mask=Padding(lengths))
    yield Contest("32 × 8192 in int8, beside 16 bits", int8, plain, 1.6, _exact(query, key, value))

    query, latent = _random(32, 16, 1, 576), _random(32, 1, length, 576)
    ours = partial(attention, query, latent, latent[..., :512], mask=Padding(lengths))
    read = partial(torch.sum, latent.view(torch.float64))  # the fastest of torch's reductions
    yield Contest(
        "latent, 32 × 8192, beside reading it once", ours, read, 0.7, _exact(query, latent, latent[..., :512])
    )


def training(scale: float = 1) -> Iterator[Contest]:
    def step(attend: Callable[..., Tensor], heads: Sequence[Tensor], upstream: Tensor) -> Sequence[Tensor]:
        leaves = [tensor.detach().requires_grad_() for tensor in heads]
        out = attend(*leaves)
        return out.detach(), *torch.autograd.grad(out, leaves, upstream)

    def formula(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        scores = query @ key.mT / query.shape[3] ** 0.5
        return (
            scores.masked_fill(torch.ones_like(scores[0, 0], dtype=torch.bool).triu(1), -torch.inf).softmax(3) @ value
        )

    length = round(8192 * scale)
    for head_dim, value_dim, key_heads, target in ((192, 128, 16, 1.1), (512, 512, 2, 1.5)):
        heads = [
            _random(1, count, length, dim)
            for count, dim in ((16, head_dim), (key_heads, head_dim), (key_heads, value_dim))
        ]
        upstream, group = _random(1, 16, length, value_dim), 16 // key_heads
        first = [
            tensor[:, :count].double() for tensor, count in zip((*heads, upstream), (group, 1, 1, group), strict=True)
        ]
        exact = [tensor[0, 0] for tensor in step(formula, first[:3], first[3])]
        sdpa = partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=group > 1)
        ours, beside = (partial(step, attend, heads, upstream) for attend in (partial(attention, mask=Causal()), sdpa))
        name = f"causal training, (1, 8192, 16/{key_heads}, {head_dim}/{value_dim}), beside SDPA"
        yield Contest(name, ours, beside, target, exact)


def measure_contest(contest: Contest) -> dict[str, Any]:
    results = [got] if isinstance(got := contest.ours(), Tensor) else got
    error = max(((a[0, 0] - b).norm() / b.norm()).item() for a, b in zip(results, contest.exact, strict=True))
    if not error < 0.03:
        raise AssertionError(f"{contest.name}: the result is off by {error:.1e}")
    runs, timer = (contest.ours, contest.beside), device_timer if DEVICE == "cuda" else host_timer
    peaks = [peak_bytes(run, DEVICE) for run in runs]
    return {
        "name": contest.name,
        "seconds": duel(*map(timer, runs), 3),
        "target": contest.target,
        "peaks": peaks,
        "error": error,
    }


def _step_timer(step: Run, rewind: Run) -> Timer:
    synchronize = torch.get_device_module(DEVICE).synchronize

    def sample() -> float:
        synchronize()
        start = time.perf_counter()
        for _ in range(_STEPS):
            step()
        synchronize()
        seconds = (time.perf_counter() - start) / _STEPS
        rewind()
        return seconds

    sample()
    return sample


@torch.no_grad()
def model_steps(
    layers: int = 16, width: int = 2048, context: int = 1000, compiled: bool = True
) -> Iterator[dict[str, Any]]:
    """Llama 3.2 1B's blocks, on a token's embedding."""
    from transformers import DynamicCache, LlamaConfig, LlamaModel, StaticCache

    heads, capacity = width // 64, context + _STEPS + 4
    sizes = {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 4,
    }
    config = LlamaConfig(vocab_size=8, num_hidden_layers=layers, attn_implementation="sdpa", **sizes)
    options = {
        "activation": "silu",
        "gated": True,
        "norm": "rms",
        "norm_first": True,
        "bias": False,
        "layer_norm_eps": config.rms_norm_eps,
    }
    with torch.device(DEVICE):
        stock, rotary = LlamaModel(config).bfloat16().eval(), RotaryEmbedding(64, scaling=config.rope_parameters)
        ours = TransformerDecoder(
            layers, width, heads, 4 * width, cross_attention=False, num_kv_heads=heads // 4, rotary=rotary, **options
        )
    weights = {f".{name}": tensor for name, tensor in stock.state_dict().items() if "embed" not in name}
    for theirs, own in _RENAMED.items():
        weights = {name.replace(theirs, own): tensor for name, tensor in weights.items()}
    ours.bfloat16().eval().load_state_dict({name[1:]: tensor for name, tensor in weights.items()})
    prompt, token, cache = _random(1, context, width), _random(1, 1, width), KVCache(capacity)
    optimize(ours)(prompt, cache=cache)
    own_step = partial(ours, token, cache=cache)
    own_timer = _step_timer(own_step, partial(cache.truncate, context))

    def rewind(kept: Any) -> None:
        for layer in kept.layers:
            layer.crop(context - layer.get_seq_length()) if isinstance(
                kept, DynamicCache
            ) else layer.cumulative_length.fill_(context)

    rivals = [("eager step", stock, DynamicCache(), 6)]
    if compiled:
        graphed = torch.compile(stock, mode="reduce-overhead", fullgraph=True)
        rivals.append(("compiled step with a static cache", graphed, StaticCache(config, capacity), 1))
    for name, model, kept, target in rivals:
        stock(inputs_embeds=prompt, past_key_values=kept)
        step = partial(model, inputs_embeds=token, past_key_values=kept)
        got, exact = own_step().float(), step().last_hidden_state.float()
        if not (error := ((got - exact).norm() / exact.norm()).item()) < 0.05:
            raise AssertionError(f"the model's step differs from the {name} by {error:.1e}")
        cache.truncate(context)
        rewind(kept)
        seconds = duel(own_timer, _step_timer(step, partial(rewind, kept)), 3)
        name = f"a 1B model's step under `optimize`, by wall time, beside transformers' {name}"
        yield {"name": name, "seconds": seconds, "target": target, "peaks": [], "error": error}


_RENAMED = {
    ".norm": ".final_norm",
    "o_proj": "out_proj",
    "input_layernorm": "self_attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp": "ffn",
}


def packed_training(
    layers: int = 6, tokens: int = 16384, shrink: int = 1, compiler: str = "inductor"
) -> Iterator[dict[str, Any]]:
    """Blocks of Qwen3 0.6B and Gemma 3 1B, converted, on a dozen packs whose sequences have up to an eighth of one."""
    from transformers import AutoModel, Gemma3TextConfig, Qwen3Config

    def config(cls: Any, width: int, ffn: int, heads: int, key_heads: int, head_dim: int, **more: Any) -> Any:
        sizes = {"hidden_size": width // shrink, "intermediate_size": ffn // shrink, "head_dim": head_dim // shrink}
        counts = {"num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": key_heads}
        return cls(vocab_size=1000, use_cache=False, **sizes, **counts, **more)

    def pack() -> dict[str, Tensor]:
        lengths = torch.randint(tokens // 56, tokens // 8, (60,)).tolist()
        positions = torch.cat([torch.arange(length) for length in lengths])[None, :tokens]
        return {"input_ids": torch.randint(1000, positions.shape).to(DEVICE), "position_ids": positions.to(DEVICE)}

    def timer(model: Any) -> Timer:
        def sample() -> float:
            start = time.perf_counter()
            for inputs in packs:
                model.zero_grad()
                model(**inputs).last_hidden_state.backward(upstream)
            torch.get_device_module(DEVICE).synchronize()
            return (time.perf_counter() - start) / len(packs)

        sample()
        return sample

    packs = [pack() for _ in range(12)]
    configs = {
        "Qwen3": config(Qwen3Config, 1024, 3072, 16, 8, 128),
        "Gemma 3": config(Gemma3TextConfig, 1152, 6912, 4, 1, 256, sliding_window=512 // shrink),
    }
    for name, each in configs.items():
        model = convert(AutoModel.from_config(each).to(DEVICE, torch.bfloat16).train())
        compiled, upstream = (
            torch.compile(model, backend=compiler, fullgraph=True),
            _random(1, tokens, each.hidden_size),
        )
        got, exact = (side(**packs[0]).last_hidden_state.detach().float() for side in (compiled, model))
        if not (error := ((got - exact).norm() / exact.norm()).item()) < 0.05:
            raise AssertionError(f"compiled, {name} differs by {error:.1e}")
        name = f"converted {name}, packed training under `torch.compile`, by wall time, beside the same without"
        yield {
            "name": name,
            "seconds": duel(timer(compiled), timer(model), 2),
            "target": 1.2,
            "peaks": [],
            "error": error,
        }


def measure() -> list[dict[str, Any]]:
    torch.manual_seed(0)
    calls = [measure_contest(contest) for contests in (decoding, training) for contest in contests()]
    return [*calls, *model_steps(), *packed_training()]


def text(rows: list[dict[str, Any]]) -> str:
    def cells(row: dict[str, Any]) -> list[str]:
        (ours, beside), peaks = row["seconds"], "; ".join(f"{peak / 2**20:.0f}" for peak in row["peaks"])
        ratio = [f"{beside / ours:.3f}", verdict(beside / ours, row["target"])]
        return [row["name"], f"{ours * 1e6:.1f}", f"{beside * 1e6:.1f}", *ratio, peaks, f"{row['error']:.1e}"]

    columns = ["case", "ours, µs", "beside, µs", "speed-up", "target", "peak MiB: ours; beside", "error"]
    return f"### language-models: caches, wide heads and models' steps\n\n{table(columns, map(cells, rows))}\n"

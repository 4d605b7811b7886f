"""Whole encoders after `convert` and `optimize`, beside their libraries' own, by the wall time of eager calls.

Each cycles through a dozen batches, every one with its own longest length, and with samples from that down to a seventh
of it. It needs transformers, and `pip install --no-deps nemo-toolkit==3.0.0`.
"""

import copy
import gc
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import attnlayers
from tests.nemo_modules import import_nemo

from .markdown import table, verdict
from .timing import duel

DEVICE, BATCHES = "cuda", 12

Batch = tuple[Tensor, Tensor]  # the input, and which of its positions are real
Run = Callable[[nn.Module, Tensor, Tensor], Tensor]


class Rival(NamedTuple):
    name: str
    make: Callable[[nn.Module], nn.Module]  # from a copy of the stock model
    target: float | None
    run: Run | None = None  # if it is called otherwise


class Contest(NamedTuple):
    name: str
    stock: nn.Module
    run: Run  # gives the (B, T, E) output
    batches: list[Batch]
    rivals: list[Rival]
    trains: bool = False
    autocast: bool = False
    real_outputs: Callable[[Tensor], Tensor] = lambda real: real


def batches_of(size: int, longest: int, draw: Callable[[int, int], Tensor], count: int | None = None) -> list[Batch]:
    """The longest samples run from `longest` down to two thirds of it."""
    found = []
    for share in torch.linspace(1, 2 / 3, count or BATCHES)[torch.randperm(count or BATCHES)].tolist():
        length = round(longest * share)
        lengths = torch.linspace(length, length / 7, size).round()[torch.randperm(size)]
        found.append((draw(size, length).to(DEVICE), (torch.arange(length) < lengths[:, None]).to(DEVICE)))
    return found


def _features(width: int, dtype: torch.dtype = torch.float32) -> Callable[[int, int], Tensor]:
    return lambda size, length: torch.randn(size, length, width, device=DEVICE, dtype=dtype)


def torch_nn(layers: int = 6, width: int = 768, scale: float = 1, compiled: bool = True) -> Iterator[Contest]:
    layer = nn.TransformerEncoderLayer(width, width // 64, 4 * width, 0.1, batch_first=True)
    stock = nn.TransformerEncoder(layer, layers).to(DEVICE, torch.bfloat16)

    def own_stack(model: nn.Module) -> nn.Module:
        ours = attnlayers.TransformerEncoder(layers, width, width // 64, 4 * width, dropout=0.1).to(
            DEVICE, torch.bfloat16
        )
        return attnlayers.optimize(attnlayers.load_checkpoint(ours, model.state_dict()))

    def run(model: nn.Module, x: Tensor, real: Tensor) -> Tensor:
        return model(x, src_key_padding_mask=~real)

    def run_ours(model: nn.Module, x: Tensor, real: Tensor) -> Tensor:
        return model(x, mask=attnlayers.Padding(real.sum(1)))

    def run_slowly(model: nn.Module, x: Tensor, real: Tensor) -> Tensor:
        """The compiler cannot enter torch's fast path."""
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            return run(model, x, real)
        finally:
            torch.backends.mha.set_fastpath_enabled(True)

    cases = (1, 125, False, 3), (8, 250, False, 3), (8, 250, True, 4), (32, 1500, False, 1.4), (32, 1500, True, 2)
    for size, longest, trains, target in cases:
        rivals = [
            Rival("`optimize`", attnlayers.optimize, target),
            Rival("our stack, optimised", own_stack, target, run_ours),
        ]
        rivals += [Rival("stock, compiled", partial(torch.compile, dynamic=True), None)] * compiled
        if compiled and not trains:
            rivals.append(
                Rival("stock, compiled without its fast path", partial(torch.compile, dynamic=True), None, run_slowly)
            )
        batches = batches_of(size, round(longest * scale), _features(width, torch.bfloat16))
        yield Contest(f"torch.nn, {size} × {longest}{', training' * trains}", stock, run, batches, rivals, trains)


def fast_conformer(layers: int = 17, width: int = 512, scale: float = 1) -> Iterator[Contest]:
    def build(**options: Any) -> nn.Module:
        sizes = {"subsampling_factor": 8, "subsampling_conv_channels": width // 2, "conv_kernel_size": 9}
        rest = {"subsampling": "dw_striding", "n_heads": width // 64, "dropout_att": 0.1, "dropout_emb": 0.0}
        return import_nemo().ConformerEncoder(80, layers, width, **sizes | rest | options).to(DEVICE)

    def run(model: nn.Module, x: Tensor, real: Tensor) -> Tensor:
        return model(audio_signal=x.mT, length=real.sum(1))[0].mT

    def contest(name: str, stock: nn.Module, batches: list[Batch], target: float, trains: bool = False) -> Contest:
        rivals = [Rival("`convert`", attnlayers.convert, 1.1), Rival("`optimize`", attnlayers.optimize, target)]
        return Contest(f"FastConformer, {name}", stock, run, batches, rivals, trains, True, lambda real: real[:, ::8])

    stock, frames, second = build(), _features(80), 100 * scale
    yield contest("1 × 10 s", stock, batches_of(1, round(10 * second), frames), 5)
    yield contest("32 × 20 s", stock, batches := batches_of(32, round(20 * second), frames), 1.8)
    yield contest("32 × 20 s, training", stock, batches, 2, trains=True)

    local = build(self_attention_model="rel_pos_local_attn", att_context_size=[128, 128])
    yield contest("an hour, local attention", local, batches_of(1, round(3600 * second), frames, 1), 1.6)

    causal = {"conv_context_size": "causal", "causal_downsampling": True, "conv_norm_type": "layer_norm"}
    streaming = build(att_context_style="chunked_limited", att_context_size=[70, 13], **causal)
    first, states = streaming.get_initial_cache_state(1), {}

    def stream(model: nn.Module, x: Tensor, real: Tensor) -> Tensor:
        state = first if x is chunks[0][0] else states[model]
        out, _, *states[model] = model(x.mT, real.sum(1), *state)
        return out.mT

    chunk = streaming.streaming_cfg.chunk_size[1] + streaming.streaming_cfg.pre_encode_cache_size[1]
    chunks = [batches_of(1, chunk, frames, 1)[0] for _ in range(BATCHES)]
    yield contest("a streaming step", streaming, chunks, 5)._replace(run=stream, real_outputs=lambda real: real[:, :14])


def transformers(layers: int | None = None, scale: float = 1) -> Iterator[Contest]:
    import transformers as hf
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    def contest(name: str, stock: nn.Module, run: Run, batches: list[Batch], target: float) -> Contest:
        rivals = [Rival("`convert`", attnlayers.convert, 1), Rival("`optimize`", attnlayers.optimize, target)]
        return Contest(name, stock.to(torch.bfloat16), run, batches, rivals)

    def masked(model: nn.Module, x: Tensor, real: Tensor) -> Tensor:
        return model(x, attention_mask=real).last_hidden_state

    depth = {"attn_implementation": "sdpa"} | ({} if layers is None else {"num_hidden_layers": layers})
    small = {"d_model": 768, "encoder_layers": layers or 12, "encoder_attention_heads": 12, "encoder_ffn_dim": 3072}
    with torch.device(DEVICE):
        parakeet, bert = hf.ParakeetEncoder(hf.ParakeetEncoderConfig(**depth)), hf.BertModel(hf.BertConfig(**depth))
        whisper = WhisperEncoder(hf.WhisperConfig(attn_implementation="sdpa", **small))
    speech = batches_of(8, round(2000 * scale), _features(80, torch.bfloat16))
    yield contest("Parakeet, 8 × 20 s", parakeet, masked, speech, 2.5)._replace(real_outputs=lambda real: real[:, ::8])
    texts = batches_of(16, round(128 * scale), lambda *shape: torch.randint(30000, shape))
    yield contest("BERT-base, 16 × 128", bert, masked, texts, 2.5)
    clips = [batches_of(1, 3000, _features(80, torch.bfloat16), 1)[0] for _ in range(BATCHES)]
    heard = contest("Whisper-small, 1 × 30 s", whisper, lambda model, x, _: model(x.mT)[0], clips, 1.5)
    yield heard._replace(real_outputs=lambda real: real[:, ::2])


def _output(contest: Contest, run: Run, model: nn.Module, batch: Batch) -> Tensor:
    with torch.set_grad_enabled(contest.trains), torch.autocast(DEVICE, torch.bfloat16, contest.autocast):
        return run(model, *batch)


def cycle_of(contest: Contest, run: Run, model: nn.Module) -> Callable[[], float]:
    """Each call goes through the batches once, and gives the seconds for one. Training is forward and backward."""
    synchronize, weights = torch.get_device_module(DEVICE).synchronize, list(model.train(contest.trains).parameters())
    masks = [contest.real_outputs(real)[:, :, None] for _, real in contest.batches]

    def cycle() -> float:
        synchronize()
        start = time.perf_counter()
        for batch, real in zip(contest.batches, masks, strict=True):
            out = _output(contest, run, model, batch)
            if contest.trains:
                (out * real).sum().backward()
                for weight in weights:
                    weight.grad = None
        synchronize()
        return (time.perf_counter() - start) / len(contest.batches)

    return cycle


def _error(contest: Contest, run: Run, model: nn.Module, exact: Tensor) -> float:
    """Of the first batch in eval mode, relative to the stock model's output."""
    got = _output(contest._replace(trains=False), run, model.eval(), contest.batches[0])
    real = contest.real_outputs(contest.batches[0][1])
    return ((got[real].float() - exact[real]).norm() / exact[real].norm()).item()


def _warmed(cycle: Callable[[], float], cycles: int) -> tuple[float, int]:
    """The seconds that the first cycles take, and the most memory that they or a later one add."""
    gc.collect()
    if DEVICE == "cpu":
        return sum(cycle() for _ in range(cycles)), 0
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    tensors, pools = torch.cuda.memory_allocated(), _free_in_graph_pools()
    seconds, early = sum(cycle() for _ in range(cycles)), torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    cycle()
    return seconds, max(early, torch.cuda.max_memory_allocated() + _free_in_graph_pools() - pools) - tensors


def _free_in_graph_pools() -> int:
    """Replays use it, though torch counts it as no tensor's."""
    segments = [segment for segment in torch.cuda.memory_snapshot() if any(segment["segment_pool_id"])]
    return sum(segment["total_size"] - segment["allocated_size"] for segment in segments)


def measure_contest(contest: Contest, rounds: int = 2) -> Iterator[dict[str, Any]]:
    stock, count = contest.stock, len(contest.batches)
    exact = _output(contest._replace(trains=False), contest.run, stock.eval(), contest.batches[0]).float()
    stock_cycle = cycle_of(contest, contest.run, stock)
    _, stock_peak = _warmed(stock_cycle, 1)
    for rival in contest.rivals:
        torch.compiler.reset()  # else a compiled rival would inherit what another has given up on
        model, run = rival.make(copy.deepcopy(stock)), rival.run or contest.run
        cycle = cycle_of(contest, run, model)
        warm_up, peak = _warmed(cycle, 2)
        ours, theirs = duel(cycle, stock_cycle, rounds)
        if contest.trains:  # whose batch norms have moved on
            exact = _output(contest._replace(trains=False), contest.run, stock.eval(), contest.batches[0]).float()
            getattr(model, "_orig_mod", model).load_state_dict(stock.state_dict(), strict=False)
            stock.train()
        if not (error := _error(contest, run, model, exact)) < 0.05:
            raise AssertionError(f"{contest.name}, {rival.name}: the output is off by {error:.1e}")
        times = {"ours": ours, "stock": theirs, "warm_up": (warm_up - 2 * ours) * count, "target": rival.target}
        yield {
            "name": contest.name,
            "rival": rival.name,
            **times,
            "peak": peak,
            "stock_peak": stock_peak,
            "error": error,
        }
        del model, cycle


def measure() -> list[dict[str, Any]]:
    torch.manual_seed(0)
    groups = torch_nn, fast_conformer, transformers
    return [row for contests in groups for contest in contests() for row in measure_contest(contest)]


def text(rows: list[dict[str, Any]]) -> str:
    def cells(row: dict[str, Any]) -> list[str]:
        speedup, peaks = row["stock"] / row["ours"], "; ".join(f"{row[n] / 2**20:.0f}" for n in ("peak", "stock_peak"))
        times = [f"{row[side] * 1e3:.2f}" for side in ("ours", "stock")]
        outcome = [f"{speedup:.2f}", verdict(speedup, row["target"]) if row["target"] else ""]
        return [row["name"], row["rival"], *times, *outcome, f"{row['warm_up']:.2f}", peaks, f"{row['error']:.1e}"]

    columns = ["model", "as", "ms", "stock, ms", "speed-up", "target", "warm-up, s", "peak MiB; stock's", "difference"]
    return f"### encoders: whole encoders beside the stock ones, by wall time\n\n{table(columns, map(cells, rows))}\n"


def plot(title: str, rows: list[dict[str, Any]], path: Path) -> None:
    """What `optimize` gains on other libraries' models."""
    rows = [row for row in rows if row["rival"] == "`optimize`"]
    figure = Figure(figsize=(8, 0.9 + 0.24 * len(rows)), layout="constrained")
    panel = figure.subplots()
    bars = panel.barh([row["name"] for row in rows], [row["stock"] / row["ours"] for row in rows], color="#0072b2")
    panel.bar_label(bars, fmt="%.1f×", fontsize=9, padding=3)
    panel.axvline(1, color="#303030", linewidth=1)
    panel.set_ylim(len(rows) - 0.4, -0.6)
    panel.set_xlabel("speed-up of optimize over the stock model, by wall time")
    panel.tick_params(labelsize=9)
    panel.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, fontsize=11)
    figure.savefig(path, dpi=100)

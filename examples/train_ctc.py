"""Trains one small Conformer with CTC under two backends, on the same padded batches, and compares the runs.

The speech is synthetic: each symbol is a fixed random spectrum, held for a random number of frames under noise.
"""

import argparse
import copy
import statistics
import sys
import time
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attnlayers import ConformerEncoder, Padding, set_backend

FEATURES, SYMBOLS, BLANK = 80, 28, 0
LARGEST_GAP = 0.05  # between the two losses at any step, as a share of the loss


class Batch(NamedTuple):
    frames: Tensor
    frame_counts: Tensor
    symbols: Tensor
    symbol_counts: Tensor


class Run(NamedTuple):
    losses: list[float]
    step_seconds: float
    peak_bytes: int | None


class Recogniser(nn.Module):
    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        self.front = nn.Linear(FEATURES, width)
        self.encoder = ConformerEncoder(layers, width, width // 64, 4 * width, kernel_size=9)
        self.head = nn.Linear(width, SYMBOLS + 1)

    def forward(self, frames: Tensor, lengths: Tensor) -> Tensor:
        return self.head(self.encoder(self.front(frames), mask=Padding(lengths, lengths))).float().log_softmax(-1)


def make_batch(spectra: Tensor, size: int, most_symbols: int) -> Batch:
    texts = [
        torch.randint(1, SYMBOLS + 1, (count,)) for count in torch.randint(most_symbols // 8, most_symbols, (size,))
    ]
    clips = [spectra[text.repeat_interleave(torch.randint(4, 12, text.shape))] for text in texts]
    frames = nn.utils.rnn.pad_sequence([clip + torch.randn_like(clip) for clip in clips], batch_first=True)
    counts = (torch.tensor([len(item) for item in items]) for items in (clips, texts))
    return Batch(frames, next(counts), torch.cat(texts), next(counts))


def train(model: Recogniser, batches: list[Batch], device: torch.device) -> Run:
    optimiser = torch.optim.AdamW(model.to(device).parameters(), lr=3e-4)
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    losses, seconds = [], []
    for batch in batches:
        frames, lengths, symbols = batch.frames.to(device), batch.frame_counts.to(device), batch.symbols.to(device)
        start = time.perf_counter()
        with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
            log_probabilities = model(frames, lengths)
        loss = F.ctc_loss(log_probabilities.transpose(0, 1), symbols, batch.frame_counts, batch.symbol_counts, BLANK)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    return Run(losses, statistics.median(seconds), torch.cuda.max_memory_allocated() if on_gpu else None)


def main() -> int:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs=2, default=["sdpa", "cutlass" if on_gpu else "block_sparse"])
    parser.add_argument("--steps", type=int, default=60 if on_gpu else 30)
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error(f"--steps must be at least 1, got {arguments.steps}")

    torch.manual_seed(0)
    spectra = torch.randn(SYMBOLS + 1, FEATURES)
    batches = [make_batch(spectra, *((32, 200) if on_gpu else (4, 24))) for _ in range(arguments.steps)]
    start = Recogniser(*((6, 512) if on_gpu else (2, 128)))
    runs = []
    for backend in arguments.backends:
        model = copy.deepcopy(start)
        set_backend(model, backend)
        runs.append(train(model, batches, torch.device("cuda" if on_gpu else "cpu")))

    def show(label: object, cells: list[str]) -> None:
        print(f"{label:<18}" + "".join(f"{cell:>14}" for cell in cells))

    show("", arguments.backends)
    for step in sorted({*range(0, arguments.steps, 10), arguments.steps - 1}):
        show(f"loss at step {step}", [f"{run.losses[step]:.4f}" for run in runs])
    show("step time, ms", [f"{run.step_seconds * 1e3:.1f}" for run in runs])
    if on_gpu:
        show("peak memory, MiB", [f"{(run.peak_bytes or 0) / 2**20:.0f}" for run in runs])
    first, second = (torch.tensor(run.losses) for run in runs)
    gap = ((first - second).abs() / first).max().item()
    print(f"The losses differ by at most {gap:.2%} at any step.")
    return 0 if gap <= LARGEST_GAP else 1


if __name__ == "__main__":
    sys.exit(main())

"""Transcribes clips of different lengths with a pretrained model before and after `optimize`, and times both.

Needs the `transformers` extra, librosa for Parakeet's features, and 16-bit, 16 kHz WAV files of up to 30 s. Debian's
pocketsphinx-testdata has some in /usr/share/pocketsphinx/test/data/librivox. Exits with 1 if a transcript differs.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable

import torch
import transformers
from transcribe_whisper import SAMPLE_RATE, read_clip

import attnlayers


def timed(transcribe: Callable[[], list[str]], runs: int) -> tuple[list[str], float]:
    """The transcripts and the median seconds. Two runs come first, which compile kernels and capture graphs."""
    seconds = []
    for _ in range(2 + runs):
        start = time.perf_counter()
        texts = transcribe()
        seconds.append(time.perf_counter() - start)
    return texts, statistics.median(seconds[2:])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", nargs="+", type=read_clip, metavar="WAV")
    parser.add_argument("--model", default="nvidia/parakeet-ctc-0.6b", help="a Parakeet or a Whisper, or its folder")
    parser.add_argument("--runs", type=int, choices=range(1, 101), default=3, metavar="N", help="how many are timed")
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"

    processor = transformers.AutoProcessor.from_pretrained(arguments.model)
    architecture = getattr(transformers, transformers.AutoConfig.from_pretrained(arguments.model).architectures[0])
    model = architecture.from_pretrained(arguments.model, dtype=torch.float32).to(device)
    clips = [clip.numpy() for clip in arguments.clips]
    batch = processor(clips, sampling_rate=SAMPLE_RATE, return_attention_mask=True, return_tensors="pt").to(device)

    def transcribe() -> list[str]:
        return processor.batch_decode(model.generate(**batch), skip_special_tokens=True)

    expected, before = timed(transcribe, arguments.runs)
    attnlayers.optimize(model)
    texts, after = timed(transcribe, arguments.runs)

    for clip, text, stock in zip(clips, texts, expected, strict=True):
        print(f"{len(clip) / SAMPLE_RATE:4.1f} s  {text.strip()}" + f"\n  DIFFERS from {stock!r}" * (text != stock))
    print(f"\n{attnlayers.describe(model)}\n")
    print(f"on {device}: {before * 1e3:.0f} ms before optimize, {after * 1e3:.0f} ms after, {before / after:.2f} times")
    return int(texts != expected)


if __name__ == "__main__":
    sys.exit(main())

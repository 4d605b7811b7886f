"""Times attnlayers beside its peers, and writes a report as Markdown, JSON and plots."""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from attnlayers import available_backends

from . import (
    eager,
    eight_bits,
    encoders,
    first_call,
    generations,
    int8,
    language_models,
    layer_grid,
    long_speech,
    models,
    rivals,
    rivals_report,
    scaling,
    sparse,
    sparse_report,
    terms,
)
from .timing import machine_name
from .workloads import WORKLOADS, Workload

_CPU_SET = ["cpu", "layer", "scaling"]
_ON_REQUEST = [name for name, workload in WORKLOADS.items() if "flash4" in workload.peers]  # they need flash-attn-4


class Section(NamedTuple):
    device: str
    measure: Callable[[], Any]  # gives what JSON can hold
    text: Callable[[Any], str]
    plot: Callable[[str, Any, Path], None] | None = None


def _workload_section(name: str, workload: Workload, backend: str | None, brief: bool) -> Section:
    def measure() -> list[rivals.Row]:
        cases = tqdm(workload.cases, leave=False, disable=None)
        return [rivals.measure(workload, case, backend or workload.backend, every_rival=not brief) for case in cases]

    return Section(workload.device, measure, partial(rivals_report.text, name, workload), rivals_report.plot)


def _sections(device: str, backend: str | None = None, brief: bool = False) -> dict[str, Section]:
    return {
        **{name: _workload_section(name, workload, backend, brief) for name, workload in WORKLOADS.items()},
        "generations": Section("cuda", generations.measure, generations.text),
        "layer": Section(device, partial(layer_grid.measure, device), layer_grid.text, layer_grid.plot),
        "scaling": Section(device, partial(scaling.measure, device), scaling.text),
        "eager": Section("cuda", eager.measure, eager.text),
        "terms": Section("cuda", terms.measure, terms.text),
        "long-speech": Section("cuda", long_speech.measure, long_speech.text),
        "first-call": Section("cuda", first_call.measure, first_call.text),
        "int8": Section("cuda", int8.measure, int8.text),
        "eight-bits": Section("cuda", eight_bits.measure, eight_bits.text),
        "models": Section("cuda", models.measure, models.text),
        "encoders": Section("cuda", encoders.measure, encoders.text, encoders.plot),
        "language-models": Section("cuda", language_models.measure, language_models.text),
        "sparse": Section(device, sparse.sweep, sparse_report.text, sparse_report.plot),
    }


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    known = ", ".join(_sections(device))
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    default = f"the GPU's but {' and '.join(_ON_REQUEST)}, or {', '.join(_CPU_SET)}"
    parser.add_argument("sections", nargs="*", help=f"any of {known}; default: {default}")
    parser.add_argument(
        "--backend",
        choices=[*available_backends(device), "auto", "peer"],
        help="what the attention workloads time; 'peer' times the peer against itself",
    )
    parser.add_argument("--brief", action="store_true", help="time that backend and the best peer, and no other rival")
    parser.add_argument("--out", type=Path, default=Path("build/report"), help="the report's folder")
    parser.add_argument("--json", type=Path, help="write the JSON here, in place of report.json in that folder")
    args = parser.parse_args()
    sections = _sections(device, args.backend, args.brief)
    gpu_set = [name for name, section in sections.items() if section.device == "cuda"]
    names = args.sections or ([name for name in gpu_set if name not in _ON_REQUEST] if device == "cuda" else _CPU_SET)
    for name in names:
        if name not in sections:
            parser.error(f"no section is named {name!r}; choose from {known}")
        if name in gpu_set and device != "cuda":
            parser.error(f"{name} needs a CUDA GPU")

    args.out.mkdir(parents=True, exist_ok=True)
    results: dict[str, Any] = {"machine": machine_name(device)}
    parts = [f"## attnlayers on {results['machine']}\n\nCases are (batch, length, heads, head dim).\n"]
    print(parts[0])
    for name in (progress := tqdm(names, unit="section", disable=None)):
        progress.set_description(name)
        section = sections[name]
        results[name] = section.measure()
        # Written after each section, so that a later failure loses nothing.
        (args.json or args.out / "report.json").write_text(json.dumps(results, indent=1))
        parts.append(section.text(results[name]))
        progress.write(parts[-1])
        if section.plot:
            section.plot(f"{name}, on {machine_name(section.device)}", results[name], args.out / f"{name}.png")
            parts.append(f"![{name}]({name}.png)\n")
        (args.out / "report.md").write_text("\n".join(parts), encoding="utf-8")
    print(f"The report is {args.out / 'report.md'}.")


if __name__ == "__main__":
    main()

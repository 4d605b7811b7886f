"""The `attnlayers` command."""

import argparse
import platform
import sys
from collections import Counter
from collections.abc import Sequence

import torch

from .. import __version__
from ..backends._registry import listed
from ..kernels.ascend.toolchain import device_problems
from . import _int8_check, _selfcheck

_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}
_HALVES = ["float16", "bfloat16"]


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status: 0 on success, 1 on failure. Bad usage exits with 2."""
    arguments = _parser().parse_args(argv)
    return arguments.run(arguments)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="attnlayers", description="Inspect, check and prepare attention backends.")
    parser.add_argument("--version", action="version", version=f"attnlayers {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="list versions, devices and backends").set_defaults(run=_info)

    check = commands.add_parser("check", help="test every available backend and Int8Linear against a float64 formula")
    check.add_argument("--device", type=_device, help="such as cpu, cuda:1 or npu (default: the accelerator, if any)")
    check.set_defaults(run=_check)

    precompile = commands.add_parser("precompile", help="fill the CUDA kernel cache; needs no GPU")
    option = precompile.add_argument
    option("--dtype", nargs="+", choices=list(_DTYPES), default=_HALVES, help="of the inputs (default: both 16-bit)")
    option("--head-dim", nargs="+", type=int, default=[64, 128], metavar="D", help="one or more (default: 64 128)")
    option("--value-dim", type=int, metavar="DV", help="the values' head dim (default: the head dim)")
    option("--bias", choices=["key", "full"], help="for a bias that is one row for all queries, or any other")
    option("--bias-dtype", choices=list(_DTYPES), help="of the bias (default: that of the inputs)")
    option(
        "--dense-mask", choices=["key", "full"], help="for a bool mask that is one row for all queries, or any other"
    )
    option("--softcap", action="store_true", help="for calls with a softcap")
    option("--dropout", action="store_true", help="for calls with dropout")
    option("--block-sparse", action="store_true", help="for calls with a BlockSparse mask")
    option("--union", action="store_true", help="for calls with Global, or with | between masks by position")
    option("--term", choices=["alibi", "distance", "gated-distance", "relative-keys"], help="for that position term")
    option("--backward", action="store_true", help="also compile the backward pass")
    option("--int8", action="store_true", help="also compile the kernels of Int8Linear and of int8 experts")
    option("--pages", action="store_true", help="also for page_table=, a paged or rolling KVCache, and select")
    option("--int8-cache", action="store_true", help="also for decoding from an int8 KVCache")
    option("--lossy", action="store_true", help="also for backend='cutlass_8bit'")
    option("--arch", type=int, help="compute capability, such as 80 (default: this machine's GPU, else 90)")
    option("--jobs", type=int, metavar="N", help="how many kernels to compile at once")
    precompile.set_defaults(run=_precompile)
    return parser


def _device(name: str) -> torch.device:
    npu_problems = device_problems(None) if name.startswith("npu") else ()  # this imports torch_npu
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:  # torch's choice depends on the device type
        reason = "; ".join(npu_problems) or str(error).partition("\n")[0]
        raise argparse.ArgumentTypeError(f"cannot use {name!r}: {reason}") from error
    return device


def _accelerator() -> torch.device | None:
    return torch.accelerator.current_accelerator(check_available=True)


def _describe_device(device: torch.device) -> str:
    if device.type != "cuda":
        return str(device)
    gpu = torch.cuda.get_device_properties(device)
    return f"{device} ({gpu.name}, sm{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB)"


def _info(arguments: argparse.Namespace) -> int:
    from ..kernels.cuda.jit.disk_cache import cache_dir

    print(f"attnlayers {__version__}")
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    print(f"torch {torch.__version__}, " + (f"CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"))
    print(f"kernel cache: {cache_dir()}")
    devices = [torch.device("cpu")]
    if accelerator := _accelerator():
        devices += [torch.device(accelerator.type, index) for index in range(torch.accelerator.device_count())]
    width = max(map(len, listed(lossy=True)))
    for device in devices:
        print(f"\n{_describe_device(device)}")
        for name, backend in listed(lossy=True).items():
            reasons = backend.unavailable(device)
            print(f"  {name:<{width}}  " + (f"unavailable: {'; '.join(reasons)}" if reasons else "available"))
    return 0


def _check(arguments: argparse.Namespace) -> int:
    device = arguments.device or _accelerator() or torch.device("cpu")
    print(f"Error against float64 on {_describe_device(device)}")
    names = []
    for name, backend in listed(lossy=True).items():
        if reasons := backend.unavailable(device):
            print(f"{name} is unavailable: {'; '.join(reasons)}")
        else:
            names.append(name)

    print("\n" + _table_line("case", "dtype", "pass", names))
    counts: Counter[str] = Counter()
    notes: dict[str, None] = {}  # an ordered set

    def report(case: str, dtype: torch.dtype, direction: str, outcomes: dict[str, _selfcheck.Outcome]) -> None:
        labels = (case, str(dtype).removeprefix("torch."), direction)
        print(_table_line(*labels, [_cell(outcome) for outcome in outcomes.values()]), flush=True)
        for name, outcome in outcomes.items():
            counts[outcome.status] += 1
            if outcome.status == "refused":
                notes.update({f"{name} refused: {reason}": None for reason in outcome.details})
            elif outcome.status == "failed":
                notes[f"{name} FAILED ({', '.join(labels)}): {'; '.join(outcome.details)}"] = None

    for case, dtype, backward in _selfcheck.trials():
        outcomes = _selfcheck.run_trial(case, dtype, backward, names, device)
        report(case.name, dtype, "backward" if backward else "forward", dict(zip(names, outcomes, strict=True)))
    print("\n" + _table_line("case", "dtype", "pass", ["Int8Linear"]))
    for name, dtype, outcome in _int8_check.trials(device):
        report(name, dtype, "both", {"Int8Linear": outcome})
    print("", *notes, f"{counts['passed']} passed, {counts['refused']} refused, {counts['failed']} failed", sep="\n")
    return 1 if counts["failed"] else 0


def _cell(outcome: _selfcheck.Outcome) -> str:
    return {"passed": f"{outcome.error:.1e}", "refused": "refused", "failed": "FAILED"}[outcome.status]


def _table_line(case: str, dtype: str, direction: str, cells: list[str]) -> str:
    return f"{case:<20}{dtype:<10}{direction:<8}" + "".join(f" {cell:>12}" for cell in cells)


def _precompile(arguments: argparse.Namespace) -> int:
    from ..kernels.cuda.jit.toolchain import ToolchainError, architecture_of
    from ..kernels.cuda.precompile import precompile

    architecture = arguments.arch
    if architecture is None:
        architecture = architecture_of(torch.cuda.current_device()) if torch.cuda.is_available() else 90
    try:
        for line in precompile(
            [_DTYPES[name] for name in arguments.dtype],
            arguments.head_dim,
            architecture=architecture,
            value_dim=arguments.value_dim,
            bias=arguments.bias,
            bias_dtype=_DTYPES.get(arguments.bias_dtype),
            dense_mask=arguments.dense_mask,
            softcap=arguments.softcap,
            dropout=arguments.dropout,
            block_sparse=arguments.block_sparse,
            union=arguments.union,
            term=arguments.term,
            backward=arguments.backward,
            int8=arguments.int8,
            pages=arguments.pages,
            int8_cache=arguments.int8_cache,
            lossy=arguments.lossy,
            jobs=arguments.jobs,
        ):
            print(line, flush=True)
    except (ValueError, ToolchainError) as error:
        print(f"attnlayers precompile: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, ValueError) else 1
    return 0

"""Stores what the importable attnlayers writes, in a folder named after its version.

    python tests/release/make_fixtures.py                 # under the oldest torch, with transformers and NeMo
    python tests/release/make_fixtures.py --device cuda   # adds programs_cuda.pt.gz, and needs no NeMo

Run it once for a release, with that release's code. Later releases must open the folder as it is.
"""

import argparse
import io
import pickle
import subprocess
import sys
import traceback
from pathlib import Path

import torch
from release_programs import programs
from release_support import dumps, import_nemo, operator_calls, pack, results, write_entries

import attnlayers

HERE = Path(__file__).resolve().parent


def packed(data):
    """Refuses bytes that tell where they were made."""
    for folder in (HERE, Path(attnlayers.__file__).parent, Path(torch.__file__).parent.parent):
        if str(folder).encode() in data:
            raise ValueError(f"a fixture holds the path {folder}")
    return pack(data)


def our_names(data):
    """The (module, name) of each class and function of ours that a pickle refers to."""
    names = set()

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            names.add((module, name))
            return super().find_class(module, name)

    if data.startswith(b"PK"):
        recorder = argparse.Namespace(__name__="recorder", Unpickler=Unpickler)
        torch.load(io.BytesIO(data), pickle_module=recorder, weights_only=False)
    else:
        Unpickler(io.BytesIO(data)).load()
    return sorted(name for name in names if name[0].split(".")[0] == "attnlayers")


def settings(model):
    """By submodule, its public attributes that are plain values. Other libraries' are their own business."""
    found = {}
    for path, module in model.named_modules():
        is_ours = type(module).__module__.startswith("attnlayers") and type(module).__name__ in attnlayers.__all__
        is_ours &= not any(base.__module__.startswith("nemo") for base in type(module).__mro__)
        names = [*(vars(module) if is_ours else ()), "training", "backend", "threshold", "outliers", "p"]
        values = {name: getattr(module, name) for name in names if name[0] != "_" and hasattr(module, name)}
        found[path] = {name: value for name, value in values.items() if isinstance(value, int | float | str | None)}
    return found


def store_module(case):
    module, x = case.build().eval(), torch.randn(2, 6, 8)
    for parameter in module.parameters():
        if parameter.is_floating_point():
            torch.nn.init.normal_(parameter, std=0.4)  # so that no norm or bias is at a value that hides its loss
    entry = {"x": x, "results": results(lambda x: case.call(module, x), x), "settings": settings(module)}
    entry["trainable"] = [name for name, parameter in module.named_parameters() if parameter.requires_grad]
    torch.save(module.state_dict(), file := io.BytesIO())
    entry["state_dict"] = packed(file.getvalue())
    if case.stock:
        entry["stock"] = packed(dumps(case.stock().eval()))
    return dumps(module), entry


def store_value(case):
    data = dumps(value := case.build())  # before its use, which may change it
    return data, {"observed": case.observe(value)}


def store_pickles(folder):
    from release_cases import GROUPS, Module

    import_nemo()
    for group, cases in GROUPS.items():
        entries = {}
        for name, case in cases.items():
            torch.manual_seed(0)
            data, entry = (store_module if isinstance(case, Module) else store_value)(case)
            entries[name] = {"pickle": packed(data), "names": our_names(data), **entry}
        write_entries(entries, folder / f"{group}.pt.gz")


def store_program(program):
    module, example, shapes = program.module.eval(), program.inputs[0], None
    if not program.backward:
        module.requires_grad_(False)
    if len(program.inputs) > 1:
        shapes = [{1: torch.export.Dim("length", min=2, max=4096)}, *[None] * (len(example) - 1)]
    exported = torch.export.export(module, example, dynamic_shapes=shapes)
    for node in exported.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(exported, file := io.BytesIO())
    if program.operator not in dict(operator_calls(file.getvalue())):
        raise ValueError(f"the program does not call {program.operator}")
    return {
        "archive": packed(file.getvalue()),
        "torch": str(torch.__version__),
        "inputs": [[tensor.cpu() for tensor in inputs] for inputs in program.inputs],
        "results": [results(module, *inputs, backward=program.backward) for inputs in program.inputs],
        "backward": program.backward,
        "tolerance": program.tolerance,
    }


def store_programs(folder, device):
    """Whether all were stored. One that fails does not cost the others, since a GPU may be hard to come by."""
    torch.manual_seed(0)
    entries, wanted = {}, programs(device)
    for name, program in wanted.items():
        try:
            entries[name] = store_program(program)
        except Exception:
            traceback.print_exc()
        print(f"{device} program {name!r}: {'stored' if name in entries else 'FAILED'}")
    write_entries(entries, folder / f"programs_{device}.pt.gz")
    return len(entries) == len(wanted)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--out", type=Path, default=HERE / f"v{attnlayers.__version__}")
    arguments = parser.parse_args()
    folder = arguments.out
    if (folder / f"programs_{arguments.device}.pt.gz").exists():
        parser.error(f"{folder} has its {arguments.device} fixtures; what a release stored is never made again")
    print(f"attnlayers {attnlayers.__version__} from {Path(attnlayers.__file__).parent}, torch {torch.__version__}")
    folder.mkdir(parents=True, exist_ok=True)
    if arguments.device == "cpu":
        store_pickles(folder)
        interface = subprocess.check_output([sys.executable, HERE / "release_interface.py"])
        (folder / "interface.json").write_bytes(interface)
        for script in folder.glob("user_program_*.py"):
            subprocess.run([sys.executable, script, "--store"], check=True)
    return 0 if store_programs(folder, arguments.device) else 1


if __name__ == "__main__":
    sys.exit(main())

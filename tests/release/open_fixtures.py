"""Opens one stored file and checks all that is in it: `python open_fixtures.py v0.1.0/layers.pt.gz`.

It is a script so that each file meets a fresh process. It prints a JSON list of the cases that it had to leave out.
"""

import copy
import importlib
import io
import json
import sys
from pathlib import Path

import torch
from release_support import dumps, import_nemo, loads, read_entries, results, unpack


def assert_same(got, stored, tolerance=1e-4):
    if isinstance(stored, torch.Tensor):
        tolerance = tolerance if stored.is_floating_point() else 0
        torch.testing.assert_close(got, stored, atol=tolerance, rtol=tolerance)
    elif isinstance(stored, dict):
        assert list(got) == list(stored), f"got the keys {list(got)}, stored {list(stored)}"
        assert_same(list(got.values()), list(stored.values()), tolerance)
    elif isinstance(stored, list | tuple):
        for pair in zip(got, stored, strict=True):
            assert_same(*pair, tolerance)
    else:
        assert got == stored, f"got {got!r}, stored {stored!r}"


def with_copies(value):
    return [value, copy.deepcopy(value), loads(dumps(value))]


def stored_state(entry):
    return torch.load(io.BytesIO(unpack(entry["state_dict"])), weights_only=True)


def check_module(module, case, entry):
    from attnlayers import UnsupportedError, set_backend

    def check_results():
        assert_same(results(lambda x: case.call(module, x), entry["x"]), entry["results"], case.tolerance)

    assert_same(module.state_dict(), stored_state(entry), 0)
    assert_same([name for name, each in module.named_parameters() if each.requires_grad], entry["trainable"])
    for path, settings in entry["settings"].items():
        assert_same({name: getattr(module.get_submodule(path), name) for name in settings}, settings)
    assert type(module).__name__ in repr(module)
    check_results()
    if any("backend" in settings for settings in entry["settings"].values()):
        set_backend(module, "cutlass")  # which refuses the CPU, unless something leads round the backend
        try:
            results(lambda x: case.call(module, x), entry["x"], backward=False)
        except UnsupportedError:
            set_backend(module, "naive")
        else:
            raise AssertionError("the module does not run on its backend")
        check_results()
    if case.also:
        case.also(module, entry["x"])


def stock_problem(case, entry):
    """Why the other library cannot use even its own pickle of the unconverted model, if so."""
    if "stock" in entry:
        try:
            for module in with_copies(loads(unpack(entry["stock"]))):
                results(lambda x, module=module: case.call(module, x), entry["x"])
        except Exception as error:
            return repr(error)
    return None


def check_pickles(entries, group):
    if group == "nemo":
        import_nemo()
    assert "attnlayers" not in sys.modules
    opened = {}
    for name, entry in entries.items():
        announce(f"that {name!r} opens")
        try:
            opened[name] = loads(unpack(entry["pickle"]))
        except Exception as error:
            if "stock" not in entry:
                raise
            opened[name] = error  # whose fault it is shows below

    from release_cases import GROUPS

    cases, left_out = GROUPS[group], []
    for name, entry in entries.items():
        announce(f"the pickle of {name!r}")
        for module, attribute in entry["names"]:
            getattr(importlib.import_module(module), attribute)
        if problem := stock_problem(cases[name], entry):
            left_out.append(f"{name}: this {group} fails on its own older pickle too, with {problem}")
            continue
        if "stock" in entry and isinstance(opened[name], Exception):
            raise opened[name]
        for value in with_copies(opened[name]):
            if "state_dict" in entry:
                check_module(value, cases[name], entry)
            else:
                assert_same(cases[name].observe(value), entry["observed"])

    # Last, since building a model may register something that a pickle has to bring by itself.
    for name, entry in entries.items():
        if "state_dict" in entry:
            announce(f"the state_dict of {name!r}")
            module = cases[name].build().eval()
            module.load_state_dict(stored_state(entry))
            check_module(module, cases[name], entry)
    return left_out


def check_programs(entries, device):
    importlib.import_module("attnlayers")  # all that the docs ask for
    left_out = []
    for name, entry in entries.items():
        announce(f"the program {name!r}")
        if torch.__version__ < tuple(map(int, entry["torch"].split(".")[:2])):
            left_out.append(f"{name}: torch does not open the programs of a later one, {entry['torch']}")
            continue
        module = torch.export.load(io.BytesIO(unpack(entry["archive"]))).module()
        for inputs, stored in zip(entry["inputs"], entry["results"], strict=True):
            got = results(module, *(tensor.to(device) for tensor in inputs), backward=entry["backward"])
            assert_same(got, stored, entry["tolerance"])
    return left_out


def announce(what):
    print(f"checking {what}", file=sys.stderr)


def main(path):
    entries = read_entries(path)
    assert entries
    group, _, device = path.name.removesuffix(".pt.gz").partition("_")
    print(json.dumps(check_programs(entries, device) if group == "programs" else check_pickles(entries, group)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""Programs written against a release keep working, and what was stored with it opens whole."""

import argparse
import dataclasses
import functools
import importlib.metadata
import json
import os
import runpy
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch

import attnlayers

HERE = Path(__file__).resolve().parent
RELEASES = sorted(HERE.glob("v[0-9]*"))
# By path, so that it does not matter how pytest imports this folder.
support, interface = (
    types.SimpleNamespace(**runpy.run_path(str(HERE / f"release_{name}.py"))) for name in ("support", "interface")
)


def stem(path):
    return path.name.partition(".")[0]


def each(pattern):
    paths = [path for release in RELEASES for path in sorted(release.glob(pattern))]
    return pytest.mark.parametrize("path", paths, ids=lambda path: f"{path.parent.name}/{stem(path)}")


@functools.cache
def run(script, *arguments):
    """What a script prints in a fresh process, with the attnlayers that is under test."""
    paths = [str(Path(attnlayers.__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONOPTIMIZE": ""}
    done = subprocess.run([sys.executable, script, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
    return done.stdout


def is_installed(name):
    return any(importlib.metadata.distributions(name=name))


def test_no_release_lacks_a_file():
    assert HERE / "v0.1.0" in RELEASES
    for release in RELEASES:
        stems = {stem(path) for path in release.iterdir()}
        assert stems >= {"layers", "converted", "nemo", "transformers", "values", "programs_cpu", "interface"}
        assert any(release.glob("user_program_*.py"))


@each("*.pt.gz")
def test_what_was_stored_opens_whole_in_a_fresh_process(path):
    if stem(path) == "nemo" and not is_installed("nemo-toolkit") and os.environ.get("ATTNLAYERS_REQUIRE_NEMO") != "1":
        pytest.skip("these hold NeMo's classes: pip install --no-deps nemo-toolkit==3.0.0")
    if stem(path) == "transformers" and not is_installed("transformers"):
        pytest.skip("these hold transformers' classes")
    if stem(path) == "programs_cuda" and "cutlass" not in attnlayers.available_backends("cuda"):
        pytest.skip("these run on an NVIDIA GPU")
    if left_out := json.loads(run(HERE / "open_fixtures.py", path).splitlines()[-1]):
        pytest.skip(f"the rest passed, but not tried: {left_out}")


@each("programs_*.pt.gz")
def test_stored_programs_call_operators_as_they_are_registered(path):
    for entry in support.read_entries(path).values():
        calls = support.operator_calls(support.unpack(entry["archive"]))
        assert calls
        for name, given in calls:
            arguments = getattr(torch.ops.attnlayers, name).default._schema.arguments
            assert given == [each.name for each in arguments if each.name in given or not each.has_default_value()]


@each("user_program_*.py")
def test_a_users_program_still_runs(path):
    assert run(path).splitlines()[-1] == "all checks passed"


@each("interface.json")
def test_the_interface_has_only_grown(path):
    assert interface.breaks(json.loads(path.read_text()), json.loads(run(HERE / "release_interface.py"))) == []


# The comparison itself


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda a, b=1, *, c=None, d=2: 0, None),
        (lambda a=0, b=1, new=0, *, d=2, other=0, c=None, **rest: 0, None),
        (lambda a, b=1, c=None, *, d=2: 0, None),
        (lambda a, b=1, *, d=2: 0, "c is gone"),
        (lambda x, b=1, *, c=None, d=2: 0, "a is gone"),
        (lambda b=1, a=0, *, c=None, d=2: 0, "a has moved"),
        (lambda a, new=0, b=1, *, c=None, d=2: 0, "b has moved"),
        (lambda a, *, b=1, c=None, d=2: 0, "b is now KEYWORD_ONLY"),
        (lambda a, /, b=1, *, c=None, d=2: 0, "a is now POSITIONAL_ONLY"),
        (lambda a, b=2, *, c=None, d=2: 0, "b's default"),
        (lambda a, b=1, *, c, d=2: 0, "c's default"),
        (lambda a, b=1, *, c=None, d=2, new: 0, "new is new and required"),
    ],
)
def test_the_comparison_judges_signatures(function, problem):
    old, new = (interface.describe_names({"f": f}) for f in (lambda a, b=1, *, c=None, d=2: 0, function))
    found = interface.breaks(old, new)
    assert problem in found[0] if problem else found == []


def test_the_comparison_judges_classes():
    def described(bases=(RuntimeError,), fields=("size",), **changes):
        members = {"__doc__": "A class.", "run": lambda self: 0, "name": property(str, print)} | changes
        members = {name: member for name, member in members.items() if member is not None}
        cls = dataclasses.make_dataclass("C", fields, bases=bases, namespace=members, init=False)
        return interface.describe_names({"C": cls})

    old = described()
    assert interface.breaks(old, described(fields=("size", "more"), stop=lambda self: 0)) == []
    assert interface.breaks(old, described(fields=(), size=property(str))) == []
    for changes in ({"run": None}, {"run": property(str)}, {"name": property(str)}, {"fields": ()}, {"bases": ()}):
        assert len(interface.breaks(old, described(**changes))) == 1, changes
    assert interface.breaks(old, old | {"C": old["C"] | {"abstract": ["plan"]}})


def test_the_comparison_judges_flags_and_schemas():
    def described(*flags, command="run", **changes):
        parser = argparse.ArgumentParser()
        options = {"default": 1, "choices": [1, 2], "type": int} | changes
        parser.add_subparsers().add_parser(command).add_argument(*flags or ["--size"], **options)
        return interface.describe_parser("tool", parser)

    old = described()
    assert interface.breaks(old, described("-s", "--size", choices=[1, 2, 3])) == []
    assert interface.breaks(old, described("--length")) == ["tool run --size is gone"]
    for changes in ({"command": "go"}, {"default": 2}, {"choices": [1]}, {"required": True}, {"nargs": 2}):
        assert interface.breaks(old, described(**changes)), changes
    assert interface.breaks({"op": {"schema": "op(Tensor x)"}}, {"op": {"schema": "op(Tensor x, int n=0)"}})

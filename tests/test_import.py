"""Importing the package is cheap and touches no device, and its parts import each other one way."""

import ast
import io
import pickle
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest
import torch

import attnlayers

SCRIPT = """
import sys
import torch

def touched(*args, **kwargs):
    raise AssertionError("the import asked about a device")

for name in ("_lazy_init", "is_available", "device_count", "get_device_capability", "get_device_properties"):
    setattr(torch.cuda, name, touched)
before = set(sys.modules)
import attnlayers
assert not torch.cuda.is_initialized()
x = torch.ones(1, 1, 2, 4)
attnlayers.attention(x, x, x, mask=attnlayers.Causal(), dropout_p=0.1, backend="naive")
print(*set(sys.modules) - before)
"""
HEAVY = ("cuda", "cutlass", "triton", "torch._dynamo", "torch._inductor", "torch_npu", "transformers")
PACKAGE = Path(attnlayers.__file__).parent
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}
# Each part imports only from those after it.
PARTS = [
    *("__main__", "_compat", "diagnostics", "interop", "execution", "distributed", "quantization", "layers", "cache"),
    *("functional", "_pages", "_validation", "backends", "biases", "masks", "kernels"),
    *("_lossless", "_replay", "_recompute", "_autocast", "_checks", "_tracing", "_torch_private"),
]


def test_importing_and_a_cpu_call_load_no_compiler_and_touch_no_device():
    finished = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    loaded = finished.stdout.split()
    assert "attnlayers.functional" in loaded and "attnlayers.distributed" not in loaded
    assert [name for name in loaded if f"{name}.".startswith(tuple(f"{heavy}." for heavy in HEAVY))] == []


def test_every_public_name_exists():
    assert [name for name in attnlayers.__all__ if not hasattr(attnlayers, name)] == []


@pytest.mark.parametrize("name", attnlayers.__all__)
def test_a_public_class_pickles_under_its_public_name(name):
    if isinstance(member := getattr(attnlayers, name), type):
        assert pickle.dumps(member, protocol=0).startswith(f"cattnlayers\n{name}\n".encode())
    assert pickle.loads(pickle.dumps(member)) is member


@pytest.mark.parametrize("module", ["attnlayers", "attnlayers.masks._positions"])
def test_an_allowed_class_loads_with_weights_only_under_either_name(module, monkeypatch):
    stored = io.BytesIO()
    with monkeypatch.context() as patch:
        patch.setattr(attnlayers.Window, "__module__", module)
        torch.save(attnlayers.Window(3, 1), stored)
    stored.seek(0)
    with torch.serialization.safe_globals([attnlayers.Window]):
        assert repr(torch.load(stored, weights_only=True)) == repr(attnlayers.Window(3, 1))


def test_the_names_that_layers_had_in_0_1_are_still_there():
    found = {}
    exec("from attnlayers.layers import *", found)
    for name in ("Comparison", "ComparisonRow", "Int8Linear", "compare_backends", "quantize_int8"):
        assert found[name] is getattr(attnlayers, name)


def imports_of(module):
    """The package's modules that it imports, inside functions too."""
    path, found = MODULES[module], set()
    folder = module if path.stem == "__init__" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), folder)
            for alias in node.names:
                if alias.name != "__version__":
                    found.add(f"{source}.{alias.name}" if f"{source}.{alias.name}" in MODULES else source)
        elif isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
    return found & MODULES.keys()


IMPORTS = {module: imports_of(module) for module in MODULES}


def test_no_modules_import_each_other():
    assert "attnlayers.masks" in IMPORTS["attnlayers.functional"]
    assert set(TopologicalSorter(IMPORTS).static_order()) == set(MODULES)


def test_imports_point_down_the_architecture_table():
    def rank(module):
        return PARTS.index(module.split(".")[1]) if "." in module else -1

    assert [(user, used) for user in MODULES for used in IMPORTS[user] if rank(used) < rank(user)] == []


def test_the_jit_knows_no_kernel():
    jit = [module for module in MODULES if ".cuda.jit" in module]
    assert {used for module in jit for used in IMPORTS[module]} <= {*jit, "attnlayers._torch_private"}


def test_private_torch_names_stay_in_one_module():
    private = re.compile(
        r"\btorch(?!\.ops\.attnlayers)(\.\w+)*\._[a-zA-Z]|from torch\S* import .*\b_[a-zA-Z]"
        r"|\._(version|base|\w+_hooks)\b(?! import)"
    )
    users = [module for module, path in MODULES.items() if private.search(path.read_text(encoding="utf-8"))]
    assert users == ["attnlayers._torch_private"]

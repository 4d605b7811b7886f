import dataclasses
import re
import subprocess
import sys

import pytest
import torch

import attnlayers
from attnlayers import Backend, available_backends
from attnlayers.backends._registered import Registered
from attnlayers.backends._registry import BACKENDS
from attnlayers.diagnostics import _selfcheck
from attnlayers.diagnostics._cli import main
from attnlayers.kernels.int8 import portable
from attnlayers.masks._lowered import LoweredMask

NAIVE = BACKENDS["naive"]


class Faulty(Backend):
    def __init__(self, fault):
        self.fault = fault

    def refusals(self, call):
        return []

    def run(self, call):
        return NAIVE.run(self.fault(call))


def test_info_says_why_a_backend_is_unavailable(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNLAYERS_CACHE_DIR", str(tmp_path))
    out = subprocess.run(
        [sys.executable, "-m", "attnlayers", "info"], capture_output=True, text=True, check=True
    ).stdout
    for fact in (attnlayers.__version__, torch.__version__, str(tmp_path)):
        assert fact in out
    assert re.search(r"\ncpu\n +naive +available\n", out)
    assert f"unavailable: {BACKENDS['cutlass'].unavailable(torch.device('cpu'))[0]}" in out
    assert ("cuda:0" in out) == torch.cuda.is_available()


def test_check_passes(device, capsys):
    status = main(["check", "--device", device])
    out = capsys.readouterr().out
    assert status == 0, out
    assert re.search(r"^case +dtype +pass +(.*)", out, re.MULTILINE)[1].split() == available_backends(
        device, lossy=True
    )
    assert "sdpa refused: softcap" in out
    assert re.search(r"\n[1-9]\d+ passed, \d+ refused, 0 failed\n$", out)


@pytest.mark.parametrize(
    ("case", "fault", "complaint"),
    [
        ("no mask", lambda call: dataclasses.replace(call, scale=call.scale * 1.01), "float16, forward): out has"),
        ("window", lambda call: dataclasses.replace(call, _mask=LoweredMask()), "out has error"),
        ("padding with NaN", lambda call: dataclasses.replace(call, _mask=LoweredMask(dense=call.visible())), "inf"),
        ("softcap", lambda call: dataclasses.replace(call, softcap=None), "out has error"),
        ("key bias", lambda call: dataclasses.replace(call, key=2 * call.key - call.key.detach()), "key gradient"),
        ("no mask", lambda call: 1 / 0, "ZeroDivisionError"),
    ],
)
@pytest.mark.parametrize("name", ["custom", "naive"])
def test_check_catches_a_faulty_backend(name, case, fault, complaint, monkeypatch, capsys):
    monkeypatch.setattr(_selfcheck, "_CASES", [other for other in _selfcheck._CASES if other.name == case])
    monkeypatch.setitem(BACKENDS, name, Registered(Faulty(fault)))
    assert main(["check", "--device", "cpu"]) == 1
    failures = [line for line in capsys.readouterr().out.splitlines() if " FAILED (" in line]
    assert all(line.startswith(name) for line in failures)
    assert any(complaint in line for line in failures)


def test_check_catches_a_faulty_int8_product(monkeypatch, capsys):
    product = portable.int8_linear
    monkeypatch.setattr(_selfcheck, "_CASES", [])
    monkeypatch.setattr(portable, "int8_linear", lambda x, *others: product(x.clamp(max=6), *others))
    assert main(["check", "--device", "cpu"]) == 1
    assert "Int8Linear FAILED (int8, 3 tokens, float16, both): out has error" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([], "required"),
        (["check", "--device", "abacus"], "cannot use 'abacus'"),
        (["check", "--device", "cuda:99"], "cannot use 'cuda:99'"),
        (["check", "--device", "meta"], "cannot use 'meta'"),
        (["precompile", "--dtype", "float64"], "invalid choice"),
    ],
)
def test_bad_usage(argv, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert message in capsys.readouterr().err


def test_precompile_passes_its_flags_on(monkeypatch, capsys):
    calls = []

    def record(*args, **kwargs):
        calls.append((args, kwargs))
        yield from ("first", "second")

    monkeypatch.setattr("attnlayers.kernels.cuda.precompile.precompile", record)
    flags = "--dtype bfloat16 --head-dim 32 96 --value-dim 16 --bias key --bias-dtype float32 --dense-mask full"
    switches = ["--term=alibi", "--softcap", "--dropout", "--block-sparse", "--union", "--backward", "--int8"]
    switches += ["--pages", "--int8-cache", "--lossy"]
    assert main(["precompile", *flags.split(), *switches, "--arch", "89", "--jobs", "3"]) == 0
    options = {"value_dim": 16, "bias": "key", "bias_dtype": torch.float32, "dense_mask": "full", "term": "alibi"}
    options |= dict.fromkeys(("softcap", "dropout", "block_sparse", "union", "backward", "int8"), True)
    options |= {"pages": True, "int8_cache": True, "lossy": True}
    assert calls == [(([torch.bfloat16], [32, 96]), options | {"architecture": 89, "jobs": 3})]
    assert capsys.readouterr().out == "first\nsecond\n"


def test_precompile_reports_errors_without_a_traceback(monkeypatch, capsys):
    from attnlayers.kernels.cuda.jit.toolchain import ToolchainError

    def lacks_toolchain(*args, **kwargs):
        yield "first"
        raise ToolchainError("install the cuda extra")

    assert main(["precompile", "--head-dim", "999"]) == 2
    assert "999" in capsys.readouterr().err
    monkeypatch.setattr("attnlayers.kernels.cuda.precompile.precompile", lacks_toolchain)
    assert main(["precompile"]) == 1
    assert capsys.readouterr().err == "attnlayers precompile: error: install the cuda extra\n"

"""Other libraries' own modules, run from their installed wheels with none of their dependencies.

    pip install --no-deps -r tests/other_libraries.txt

Their `__init__.py` files do not run, and what their files import for other work than attention is a stand-in.
"""

import functools
import importlib
import importlib.util
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
from nemo_modules import register_bare_packages

# For each package, the modules that stand-ins replace while it is imported.
STAND_INS = {
    "diffusers": ("requests",),
    "espnet": ("espnet2.asr.frontend.cnn",),
    "speechbrain": ("speechbrain.dataio.dataio", "speechbrain.utils.logger"),
    "timm": ("torchvision", "torchvision.ops", "torchvision.ops.misc"),
    "torchaudio": (),
    "whisper": ("whisper.decoding", "whisper.transcribe"),
}


@functools.cache
def _bare(package):
    register_bare_packages(Path(importlib.util.find_spec(package).origin).parent)


def load(name):
    """Skips the test if the library is absent, unless ATTNLAYERS_REQUIRE_LIBRARIES=1."""
    package = name.partition(".")[0]
    if package not in sys.modules and importlib.util.find_spec(package) is None:
        assert os.environ.get("ATTNLAYERS_REQUIRE_LIBRARIES") != "1", f"{package} is not installed"
        pytest.skip(f"{package}'s modules are the reference: pip install --no-deps -r tests/other_libraries.txt")
    if package != "diffusers":  # which imports its parts lazily
        _bare(package)
    absent = [each for each in STAND_INS[package] if each not in sys.modules]
    sys.modules.update({each: mock.MagicMock() for each in absent})
    try:
        with mock.patch("torch.jit.script", lambda function: function, create=True):  # torch 2.16 has none
            return importlib.import_module(name)
    finally:
        for each in absent:
            del sys.modules[each]

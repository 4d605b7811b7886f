"""Runs the scripts in examples/ as a user would."""

import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
pretrained = pytest.mark.skipif(os.environ.get("ATTNLAYERS_PRETRAINED") != "1", reason="needs ATTNLAYERS_PRETRAINED=1")


def exit_code(script, *arguments):
    command = mock.patch.multiple(sys, argv=[script, *map(str, arguments)], path=[str(EXAMPLES), *sys.path])
    with command, pytest.raises(SystemExit) as stop:
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
    return stop.value.code

"""Our backends inside other libraries' models, and their checkpoints inside our layers."""

from ._checkpoints import load_checkpoint
from ._convert import convert, restore
from ._converters import register_converter
from ._describe import describe
from ._optimize import optimize

__all__ = ["convert", "describe", "load_checkpoint", "optimize", "register_converter", "restore"]

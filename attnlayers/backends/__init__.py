"""The backends, and what it takes to add one."""

from . import _operators  # noqa: F401
from ._base import AttentionCall, Backend, UnsupportedError
from ._registry import available_backends, register_backend

__all__ = ["AttentionCall", "Backend", "UnsupportedError", "available_backends", "register_backend"]

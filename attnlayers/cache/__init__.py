"""The key and value cache: what it stores, and one call's way through it."""

from ._kv_cache import KVCache

__all__ = ["KVCache"]

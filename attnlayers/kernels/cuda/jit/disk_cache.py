"""The disk cache of compiled kernels. Any number of processes may share it, and losing it costs only time."""

import contextlib
import hashlib
import logging
import os
import uuid
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_log = logging.getLogger("attnlayers")


def cache_dir() -> Path:
    if folder := os.environ.get("ATTNLAYERS_CACHE_DIR"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "attnlayers")


def _path(key: str) -> Path:
    return cache_dir() / f"{key}.kernel"


def _checksum(key: str, cubin: bytes) -> bytes:
    return hashlib.sha256(key.encode() + cubin).digest()


def read(key: str) -> bytes | None:
    """The entry, or None if it is absent or damaged."""
    try:
        entry = _path(key).read_bytes()
    except OSError:
        return None
    cubin = entry[_CHECKSUM_BYTES:]
    return cubin if entry[:_CHECKSUM_BYTES] == _checksum(key, cubin) else None


def write(key: str, cubin: bytes) -> None:
    path = _path(key)
    draft = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(_checksum(key, cubin) + cubin)
        draft.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        _log.warning(
            "attnlayers: cannot keep the kernel for later runs (%s); set ATTNLAYERS_CACHE_DIR to a writable folder",
            error,
        )

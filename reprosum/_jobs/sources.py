"""Identifies the source that a back end's cached kernels were compiled from."""

import hashlib
from pathlib import Path


def source_digest(backend: str) -> bytes:
    """Hash every file that a kernel of this back end can reach, at any depth."""
    package = Path(__file__).parent.parent
    paths = [
        path for part in ("_core", "_jobs", backend) for path in (package / part).rglob("*.py")
    ]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).digest()

"""Digests of Pumice's own source, for the keys of what it caches."""

import hashlib
import os
from pathlib import Path


def source_digest(*folders: str) -> str | None:
    """Take it on import, since an upgrade may replace the files. A frozen program has none."""
    root, digest, has_source = Path(__file__).parents[1], hashlib.sha256(), False
    for folder in folders:
        for parent, children, names in os.walk(root / folder):
            children[:] = sorted(set(children) - {"__pycache__"})
            for name in sorted(x for x in names if x.endswith((".py", ".h", ".wgsl"))):
                with open(os.path.join(parent, name), "rb") as file:
                    digest.update(file.read())
                has_source |= name.endswith(".py")
    return digest.hexdigest() if has_source else None

"""What is installed on a node. This module is sent to nodes that may lack the package, so it imports none of it."""

import hashlib
from importlib import metadata, util
from pathlib import Path

PACKAGE = "orchestrator"
LIBRARIES = ["torch", "transformers", "tokenizers", "peft", "deepspeed", "bitsandbytes", "pyarrow", "pydantic"]


def versions(libraries: list[str]) -> dict[str, str | None]:
    """The package itself goes by a hash of its source, as a copy that came with a job has no metadata."""
    return {PACKAGE: _source_hash(), **{name: version(name) for name in libraries}}


def version(library: str) -> str | None:
    """Without the build, as in 2.13.0+cpu: a head needs no CUDA."""
    try:
        return metadata.version(library).partition("+")[0]
    except metadata.PackageNotFoundError:
        return None


def _source_hash() -> str | None:
    if not ((found := util.find_spec(PACKAGE)) and found.origin):
        return None
    files = sorted(Path(found.origin).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]

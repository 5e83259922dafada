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
    """Gives the version without its build, such as +cpu: a head node needs no CUDA."""
    try:
        return metadata.version(library).partition("+")[0]
    except metadata.PackageNotFoundError:
        return None


def _source_hash() -> str | None:
    found = util.find_spec(PACKAGE)
    if not (found and found.origin):
        return None
    files = sorted(Path(found.origin).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]

"""Copies encoded data from an object store to this machine, where it can be memory-mapped."""

import hashlib
import os
import socket
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from orchestrator.data.examples import EncodedData, EncodedSet
from orchestrator.spec.errors import JobError
from orchestrator.spec.paths import is_uri
from orchestrator.storage.location import Location
from orchestrator.storage.retry import with_retries


def local_copy(data: EncodedData) -> EncodedData:
    evals = {name: local_set(encoded) for name, encoded in data.evals.items()}
    return replace(data, train=local_set(data.train), evals=evals)


def local_set(encoded: EncodedSet) -> EncodedSet:
    return replace(encoded, shards=tuple(map(_local_shard, encoded.shards)))


def _local_shard(shard: str) -> str:
    if not is_uri(shard):
        if not Path(shard).is_file():
            raise JobError(
                f"the node {socket.gethostname()} cannot see {Path(shard).parent}. "
                "Set output.path and output.cache to storage that all nodes share."
            )
        return shard
    # A shard's address names its content, so a copy never goes stale.
    copy = Path(tempfile.gettempdir(), f"orchestrator-{os.getuid()}", hashlib.sha256(shard.encode()).hexdigest())
    if not copy.exists():
        copy.parent.mkdir(mode=0o700, exist_ok=True)
        with_retries(partial(Location(str(copy)).copy_from, Location(shard)))
    return str(copy)

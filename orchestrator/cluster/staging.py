"""Bringing the model and the encoded data to a node, once, before any worker starts there."""

import hashlib
import os
import socket
import tempfile
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from orchestrator.data.examples import EncodedData, EncodedSet
from orchestrator.spec.errors import JobError
from orchestrator.spec.extensions import load_extensions
from orchestrator.spec.job import Job
from orchestrator.spec.kernels import INSTALL_FUSED
from orchestrator.spec.paths import is_uri
from orchestrator.spec.trained_adapter import weight_file
from orchestrator.storage.location import Location
from orchestrator.storage.retry import with_retries


def stage(job: Job, data: EncodedData) -> None:
    from orchestrator.models.config import load_config, load_tokenizer
    from orchestrator.models.weight_files import fetch_weight_files, generation_settings

    local_copy(data)
    load_extensions(job.imports)
    if job.adapter and job.adapter.path:
        weight_file(job.adapter.path)
    load_config(job.model)
    if job.plan.kernels == "fused" and not find_spec("mamba_ssm"):
        raise JobError(f"plan.kernels is fused, but {socket.gethostname()} has no mamba-ssm. {INSTALL_FUSED}")
    load_tokenizer(job.model)
    generation_settings(job.model)  # so that saving the model does not depend on the hub
    if job.model.init == "pretrained":
        fetch_weight_files(job.model)


def local_copy(data: EncodedData) -> EncodedData:
    return replace(data, train=local_set(data.train), evals={name: local_set(it) for name, it in data.evals.items()})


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

"""Encodes chunks of rows in Ray tasks. The driver reads and writes, so no node needs access to the data."""

import os
import time
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain, islice

import ray

from orchestrator.data.encoding import ChunkEncoder, EncodedChunk, ahead, in_this_process
from orchestrator.data.rows import Row, RowError
from orchestrator.spec.errors import OrchestratorError, RunError
from orchestrator.spec.events import Listener, Notice

FEWEST_CHUNKS = 64
"""A smaller source is done in this process before tasks have imported their libraries."""

_SECONDS_TO_WAIT_FOR_A_CPU = 15
_MOST_TASKS_AT_ONCE = 256  # bounds the driver's memory; it could not read fast enough for more


def in_ray_tasks(encode: ChunkEncoder, chunks: Iterator[list[Row]], emit: Listener) -> Iterator[EncodedChunk]:
    first = list(islice(chunks, FEWEST_CHUNKS))
    is_large = len(first) == FEWEST_CHUNKS
    chunks = chain(iter(first), chunks)
    del first
    cpus = _usable_cpus() if is_large else 0
    if is_large and not cpus:
        emit(Notice(message="The cluster has no free CPU, so the data is encoded in this process."))
    if not cpus:
        yield from in_this_process(encode, chunks)
        return
    shared = [ray.put(encode)]  # inside a list it stays a reference, which each worker resolves only once
    tasks = (_encode_chunk.remote(shared, chunk) for chunk in chunks)
    for task in ahead(tasks, min(2 * cpus, _MOST_TASKS_AT_ONCE)):
        try:
            result = ray.get(task)
        except ray.exceptions.RayError as error:
            raise RunError(f"encoding failed on the cluster: {error}") from None
        if isinstance(result, Exception):
            raise result
        yield result


def _usable_cpus() -> int:
    """Counts all the cluster's CPUs, once one is free. The previous source's tasks hold theirs a moment longer."""
    cpus = int(ray.cluster_resources().get("CPU", 0))
    deadline = time.monotonic() + _SECONDS_TO_WAIT_FOR_A_CPU
    while cpus and ray.available_resources().get("CPU", 0) < 1:
        if time.monotonic() > deadline:
            return 0
        time.sleep(0.2)
    return cpus


@ray.remote(num_cpus=1)
def _encode_chunk(shared: list[ray.ObjectRef], chunk: list[Row]) -> EncodedChunk | Exception:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the task has one CPU
    try:
        return _resolved(shared[0])(chunk)
    except (RowError, OrchestratorError) as error:
        return error  # if raised, it would arrive with a traceback in its message


@lru_cache(maxsize=1)
def _resolved(reference: ray.ObjectRef) -> ChunkEncoder:
    return ray.get(reference)

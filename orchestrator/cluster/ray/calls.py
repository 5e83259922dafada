"""Running a function on given nodes."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
from ray._private.state import state
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.spec.errors import OrchestratorError

ANSWER_SECONDS = 120
_SECONDS_TO_SET_UP = 900  # with resources.pip; Ray gives up at 600


def address_of(node_id: str) -> str:
    return next(node["NodeManagerAddress"] for node in ray.nodes() if node["NodeID"] == node_id)


def draining_nodes() -> set[str]:
    """Returns the nodes that are about to go, and take no new work.

    `ray.train.get_preemption_info` tells workers of the same list, but seconds later, and through a barrier.
    """
    return set(state.get_draining_nodes())


def on_node(node_id: str) -> dict[str, Any]:
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}


def start_on(node_id: str, function: Callable[..., Any], *arguments: Any, gpus: int = 0) -> ray.ObjectRef:
    if gpus:
        task = ray.remote(max_calls=1)(function)  # a process that has seen one GPU cannot later be shown them all
    else:
        task = ray.remote(function)
    return task.options(**on_node(node_id), num_gpus=gpus, max_retries=0).remote(*arguments)


def answers(calls: dict[str, ray.ObjectRef], timeout: float | None = None) -> dict[str, Any]:
    """Waits for the calls, and gives their results without those of nodes that died or stayed silent."""
    ready, silent = ray.wait(list(calls.values()), num_returns=len(calls), timeout=timeout)
    for call in silent:
        ray.cancel(call)
    results = {}
    for node_id, call in calls.items():
        try:
            if call in ready:
                results[node_id] = ray.get(call)
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, OrchestratorError | OSError):
                raise error.cause from None
            raise
        except ray.exceptions.RayError:
            continue
    return results


def unpack_working_directory(nodes: set[str]) -> set[str]:
    """Has the nodes fetch a submitted job's files, before anything reads them. Gives those that answered.

    Nodes that share a disk each replace the one copy, under whatever process is in it.
    """
    if not ray.get_runtime_context().runtime_env.get("working_dir"):
        return nodes
    here = Path.cwd()
    nothing = ray.remote(max_calls=1)(lambda: None)
    answered = answers({node: nothing.options(**on_node(node)).remote() for node in nodes}, _SECONDS_TO_SET_UP)
    os.chdir(here)
    return set(answered)


def result_of(call: ray.ObjectRef, seconds: float) -> Any:
    """Waits for a call that `start_on` began. It raises what the call raised."""
    return ray.get(call, timeout=seconds)

"""The nodes of the connected Ray cluster that can train."""

from typing import NamedTuple

import ray
from ray._private.state import available_resources_per_node
from ray.util import accelerators

from orchestrator.cluster.probe import describe_node
from orchestrator.cluster.ray.calls import ANSWER_SECONDS, answers, draining_nodes, start_on
from orchestrator.cluster.ray.inspection import Inspection
from orchestrator.spec.errors import DoesNotFitError
from orchestrator.spec.hardware import Hardware, Node

_TYPE = "accelerator_type:"
_TRACE = 0.001  # a node has one unit of its type, for all its GPUs


class Offer(NamedTuple):
    cpus: int
    gpus: int
    types: frozenset[str]


def offers() -> dict[str, Offer]:
    """Gives what each live node says it has, by node id. One that is about to go offers nothing."""
    draining = draining_nodes()
    live = [node for node in ray.nodes() if node["Alive"] and node["NodeID"] not in draining]
    return {node["NodeID"]: _offer_of(node["Resources"]) for node in live}


def _offer_of(resources: dict[str, float]) -> Offer:
    types = frozenset(name.removeprefix(_TYPE) for name in resources if name.startswith(_TYPE))
    return Offer(int(resources.get("CPU", 0)), int(resources.get("GPU", 0)), types)


def live_types() -> list[str]:
    return sorted({name for offer in offers().values() for name in offer.types})


def _as_ray_spells(accelerator: str) -> str:
    usual = (value for name, value in vars(accelerators).items() if name.isupper() and isinstance(value, str))
    for name in ("CPU", *live_types(), *usual):
        if name.casefold() == accelerator.casefold():
            return name
    return accelerator


class TrainingNodes:
    """They have the accelerator. By default that is any GPU if the cluster has one at first, and else the CPU."""

    def __init__(self, accelerator: str | None = None, inspection: Inspection | None = None) -> None:
        self._accelerator = accelerator and _as_ray_spells(accelerator)
        self._inspection = inspection
        if accelerator:
            self.use_gpus = self._accelerator != "CPU"
        else:
            self.use_gpus = any(offer.gpus for offer in offers().values())
        self.known: dict[str, Node] = {}

    @property
    def slot(self) -> dict[str, float]:
        """What a worker takes at least, in Ray's terms."""
        if not self.use_gpus:
            return {"CPU": 1}
        if self._accelerator:
            return {"GPU": 1, _TYPE + self._accelerator: _TRACE}
        return {"GPU": 1}

    def slots(self) -> int:
        return sum(offer.gpus or offer.cpus for offer in self._usable().values())

    def probe(self) -> list[Node]:
        """Asks known nodes for a sign of life too: Ray takes a while to notice that a machine is gone."""
        usable = self._usable()
        own = ray.get_runtime_context().get_node_id()
        if usable.keys() == {own} and not self.use_gpus:  # a task takes seconds to start, and only a GPU calls for one
            self.known.setdefault(own, describe_node(usable[own].cpus, gpus=0))
            self.known = {own: self.known[own]}
            return [self.known[own]]
        new = usable.keys() - self.known.keys()
        if self._inspection:
            new = self._inspection.passed_by(new)
        calls = {id_: start_on(id_, lambda: None) for id_ in usable.keys() & self.known.keys()}
        available = available_resources_per_node() if new else {}
        for id_ in new:
            cpus, gpus, _ = usable[id_]
            # The task sees only the GPUs that it is given. Those of other jobs would look full.
            free = int(available.get(id_, {}).get("GPU", 0))
            calls[id_] = start_on(id_, describe_node, cpus, gpus, gpus=min(max(1, free), gpus))
        self.known = {id_: self.known.get(id_, node) for id_, node in sorted(answers(calls, ANSWER_SECONDS).items())}
        return list(self.known.values())

    def _usable(self) -> dict[str, Offer]:
        if not self.use_gpus:
            return {id_: offer._replace(gpus=0) for id_, offer in offers().items() if offer.cpus}
        with_gpus = {id_: offer for id_, offer in offers().items() if offer.gpus}
        return {id_: offer for id_, offer in with_gpus.items() if self._accelerator in (None, *offer.types)}


def cluster_hardware(accelerator: str | None) -> Hardware:
    nodes = TrainingNodes(accelerator).probe()
    if not nodes:
        raise DoesNotFitError(
            f"no node of the cluster has a free {accelerator or 'GPU or CPU'}. Start one, or describe the machines "
            "with --gpu in place of --address."
        )
    return Hardware(nodes=nodes)

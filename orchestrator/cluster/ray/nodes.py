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
    """What each live node says it has, by node id. One that is about to go offers nothing."""
    going = draining_nodes()
    resources = {it["NodeID"]: it["Resources"] for it in ray.nodes() if it["Alive"] and it["NodeID"] not in going}
    return {
        id_: Offer(
            int(has.get("CPU", 0)),
            int(has.get("GPU", 0)),
            frozenset(name.removeprefix(_TYPE) for name in has if name.startswith(_TYPE)),
        )
        for id_, has in resources.items()
    }


def live_types() -> list[str]:
    return sorted({name for offer in offers().values() for name in offer.types})


def _as_ray_spells(accelerator: str) -> str:
    usual = (value for name, value in vars(accelerators).items() if name.isupper() and isinstance(value, str))
    return next((it for it in ("CPU", *live_types(), *usual) if it.casefold() == accelerator.casefold()), accelerator)


class TrainingNodes:
    """Those with the accelerator. By default those with GPUs if there are any at first, else those with CPUs."""

    def __init__(self, accelerator: str | None = None, inspection: Inspection | None = None) -> None:
        self._accelerator, self._inspection = accelerator and _as_ray_spells(accelerator), inspection
        self.use_gpus = self._accelerator != "CPU" if accelerator else any(it.gpus for it in offers().values())
        self.known: dict[str, Node] = {}

    @property
    def slot(self) -> dict[str, float]:
        """What a worker takes at least, in Ray's terms."""
        if not self.use_gpus:
            return {"CPU": 1}
        return {"GPU": 1} | ({_TYPE + self._accelerator: _TRACE} if self._accelerator else {})

    def slots(self) -> int:
        return sum(offer.gpus or offer.cpus for offer in self._usable().values())

    def probe(self) -> list[Node]:
        """Asks known nodes for a sign of life too: Ray takes a while to notice that a machine is gone."""
        usable = self._usable()
        new = usable.keys() - self.known.keys()
        new = self._inspection.passed_by(new) if self._inspection else new
        calls = {id_: start_on(id_, lambda: None) for id_ in usable.keys() & self.known.keys()}
        available = available_resources_per_node() if new else {}
        for id_, (cpus, gpus, _) in ((id_, usable[id_]) for id_ in new):
            # The task sees only the GPUs that it is given. Those of other jobs would look full.
            free = int(available.get(id_, {}).get("GPU", 0))
            calls[id_] = start_on(id_, describe_node, cpus, gpus, gpus=min(max(1, free), gpus))
        self.known = {id_: self.known.get(id_, node) for id_, node in sorted(answers(calls, ANSWER_SECONDS).items())}
        return list(self.known.values())

    def _usable(self) -> dict[str, Offer]:
        if not self.use_gpus:
            return {id_: offer._replace(gpus=0) for id_, offer in offers().items() if offer.cpus}
        return {id_: it for id_, it in offers().items() if it.gpus and self._accelerator in (None, *it.types)}


def cluster_hardware(accelerator: str | None) -> Hardware:
    if not (nodes := TrainingNodes(accelerator).probe()):
        raise DoesNotFitError(
            f"no node of the cluster has a free {accelerator or 'GPU or CPU'}. Start one, or describe the machines "
            "with --gpu in place of --address."
        )
    return Hardware(nodes=nodes)

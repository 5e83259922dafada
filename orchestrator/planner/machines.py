"""Machines that are described and not probed, and how workers fill a cluster's nodes."""

import math
from dataclasses import dataclass

from orchestrator.planner.gpus import Card
from orchestrator.spec.hardware import Hardware, Node
from orchestrator.spec.units import GIB

MOST_GPUS_IN_A_NODE = 8
_CPUS_FOR_A_GPU = 8


@dataclass(frozen=True)
class Machines:
    """What the flags of `plan` describe."""

    card: Card
    gpus: int
    """Over all nodes."""
    nodes: int
    host_memory: int
    """Of each node."""

    @classmethod
    def usual(cls, card: Card, gpus: int, nodes: int | None = None, host_memory: int | None = None) -> "Machines":
        nodes = nodes or math.ceil(gpus / MOST_GPUS_IN_A_NODE)
        return cls(card, gpus, nodes, host_memory or card.usual_host_gib * GIB * math.ceil(gpus / nodes))

    @property
    def hardware(self) -> Hardware:
        nodes = []
        for number in range(self.nodes):
            gpus = len(range(number, self.gpus, self.nodes))  # they are dealt out evenly
            cpus = gpus * _CPUS_FOR_A_GPU
            nodes.append(Node(device=self.card.device, slots=gpus, cpus=cpus, host_memory_bytes=self.host_memory))
        return Hardware(nodes=nodes)


def most_workers_on(node: Node, hardware: Hardware, workers: int) -> int:
    """Ray may fill any node first. A private Ray on CPUs hosts more workers than it has slots."""
    return min(workers, max(node.slots, math.ceil(workers * node.slots / hardware.slots)))

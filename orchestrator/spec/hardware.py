"""The machines that workers run on."""

from typing import Literal

from orchestrator.spec.section import Section

DeviceKind = Literal["cpu", "cuda", "rocm"]


class Device(Section):
    kind: DeviceKind
    name: str
    memory_bytes: int
    """What one worker can use. On CPU: the node's RAM, which its workers share."""
    bf16: bool = False
    """Whether bf16 is computed in hardware, and not emulated."""
    fp16: bool = False
    """Whether fp16 is faster than fp32."""


class Node(Section):
    device: Device
    slots: int
    """How many workers it can host: its GPUs, or without any its CPUs."""
    cpus: int
    host_memory_bytes: int


class Hardware(Section):
    nodes: list[Node]

    @property
    def kind(self) -> DeviceKind:
        return self.nodes[0].device.kind

    @property
    def slots(self) -> int:
        return sum(node.slots for node in self.nodes)

    @property
    def smallest_device(self) -> Device:
        return min((node.device for node in self.nodes), key=lambda device: device.memory_bytes)

    def with_host_memory(self, size: int) -> "Hardware":
        """Returns the same hardware with so much RAM on each node."""
        nodes = []
        for node in self.nodes:
            device = node.device
            if device.kind == "cpu":
                device = device.model_copy(update={"memory_bytes": size})
            nodes.append(node.model_copy(update={"host_memory_bytes": size, "device": device}))
        return Hardware(nodes=nodes)

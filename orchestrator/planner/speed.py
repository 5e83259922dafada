"""How long a step takes: a rough estimate from traced work and the hardware's rated speeds. It orders the ladder."""

import math
from collections.abc import Iterable
from functools import cache
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from orchestrator.data.batches import computed_tokens, padded_tokens, split_batch, step_batch
from orchestrator.data.examples import Sizes
from orchestrator.models.kernel_api.kernel import Setting
from orchestrator.planner.forecast import Forecaster
from orchestrator.planner.gpus import card_like
from orchestrator.planner.traced_model import shape_of
from orchestrator.planner.tracing.timeline import Slice
from orchestrator.spec.hardware import Hardware
from orchestrator.spec.job import Job
from orchestrator.spec.plan import Plan

SATURATING_TOKENS = 4096
"""A micro-batch of this many keeps any device busy."""
SATURATING_A_CPU = 512
_GAIN_OF_A_DOUBLING = 1.05

# Round assumptions. Rates are in bytes or operations a second.
_SHARE_OF_RATED = 0.6
_KERNEL_SECONDS = 15e-6
_HOOK_SECONDS = 200e-6  # ZeRO-3, for each use of a module's weights
_CALL_SECONDS = 50e-6  # the latency of a collective call that is waited for at once
_SHARE_HIDDEN = 0.5  # of the transfers that run beside computation
_ENGINE_SECONDS = 2e-3  # DeepSpeed, for each micro-batch
_CPU_CORE_FLOPS, _HOST_MEMORY_RATE, _LOOPBACK_RATE, _NVME_RATE = 50e9, 15e9, 1e9, 2e9
_ETHERNET_RATE, _FABRIC_RATE = 3e9, 50e9  # between nodes of PCIe cards, and of cards with links of their own
_UPDATE_TRAFFIC = 40  # bytes read and written for each element, in clipping and Adam
_PASSES_OF_REDUCING = 7  # ZeRO-3 reads and writes a gradient to bucket, lay out and divide it, and then keeps its part
_SAMPLED_EXAMPLES = 256
_FEWEST_TRACED_TOKENS = 256  # with fewer, a layer's products would not yet count as large ones


class Rates(NamedTuple):
    flops: float
    memory: float
    host_link: float
    peers: float


class Speedometer:
    def __init__(self, job: Job, hardware: Hardware, workers: int, sizes: Sizes, forecaster: Forecaster) -> None:
        self._is_custom = job.task.is_custom
        self._train, self._sizes, self._workers, self._forecaster = job.train, sizes, workers, forecaster
        self._on_gpu = hardware.kind != "cpu"
        self._rates = _rates(hardware, workers, half=job.train.precision != "fp32")
        self._load = cache(self._load_of_a_step)
        self._work = cache(self._traced_work)

    def step_seconds(self, plan: Plan) -> float:
        return self._seconds(plan, *self._load(plan.micro_batch, plan.micro_batch_tokens, plan.packing))

    def rank(self, plan: Plan) -> float:
        """Lower is faster. A micro-batch too small to keep the device busy gets no credit for having less padding."""
        micro_batches, tokens = self._load(plan.micro_batch, plan.micro_batch_tokens, plan.packing)
        saturating = SATURATING_TOKENS if self._on_gpu else SATURATING_A_CPU
        if plan.micro_batch_tokens < saturating:
            tokens = max(tokens, self._load(self._train.batch_size, saturating, plan.packing)[1])
        # Packed, more tokens are always a little faster. On the CPU they take RAM that others share.
        excess = plan.micro_batch_tokens / saturating if plan.packing and not self._on_gpu else 1
        return self._seconds(plan, micro_batches, tokens) * _GAIN_OF_A_DOUBLING ** max(0, math.log2(excess))

    def _seconds(self, plan: Plan, micro_batches: float, tokens: float) -> float:
        fixed, per_token = (part[0] * (1 + plan.recompute) + part[1] for part in self._work(plan.zero == 3))
        flops, of_products, other_traffic, kernels, uses = fixed * micro_batches + per_token * tokens
        computing = (
            max(flops / self._rates.flops, of_products / self._rates.memory) + other_traffic / self._rates.memory
        )
        steering = kernels * _KERNEL_SECONDS + (plan.zero == 3) * uses * _HOOK_SECONDS
        steering += bool(plan.zero) * micro_batches * _ENGINE_SECONDS
        # A GPU computes while Python queues its next kernels, though seldom all of the time.
        hidden = 0.9 * min(computing, steering) if self._on_gpu else 0
        busy = computing + steering - hidden
        if plan.zero == 3:
            busy += self._stage_3_seconds(plan, micro_batches, uses, computing)
        return float(busy + self._moving_seconds(plan, micro_batches))

    def _stage_3_seconds(self, plan: Plan, micro_batches: float, uses: float, computing: float) -> float:
        """What gathering weights and reducing gradients add to the passes."""
        rates, model = self._rates, self._forecaster.traced_model.inventory
        exchanging = (1 - 1 / plan.workers) / rates.peers  # for each byte
        links = {"none": math.inf, "cpu": rates.host_link, "nvme": _NVME_RATE}
        fetching = exchanging + 1 / plan.workers / links[plan.offload_parameters]
        released = 1 - plan.keep_gathered
        once = plan.keep_gathered * model.weight_bytes * fetching
        at_each_use = released * model.weight_bytes * 2 * micro_batches * fetching
        gradients = model.gradient * model.trained_elements * micro_batches
        reducing = gradients * (exchanging + _PASSES_OF_REDUCING / rates.memory)
        if plan.offload_optimizer != "none":  # sums come back to the device to be added to
            reducing += gradients * (2 - 1 / micro_batches) / plan.workers / rates.host_link
        waiting = released * uses * _CALL_SECONDS if fetching and not plan.prefetch else 0
        concurrent = (at_each_use if plan.prefetch else 0) + (reducing if plan.overlap else 0)
        # On the CPU, the cores that would compute do the copying.
        hidden = _SHARE_HIDDEN * min(concurrent, computing) if self._on_gpu else 0
        return once + at_each_use + reducing + waiting - hidden

    def _moving_seconds(self, plan: Plan, micro_batches: float) -> float:
        """The update itself, and below stage 3 the collective calls and offload."""
        rates, model = self._rates, self._forecaster.traced_model.inventory
        gradients, trained = model.gradient * model.trained_elements, model.itemsize * model.trained_elements
        exchanged = (
            2 * gradients,
            2 * gradients + trained,
            2 * gradients * micro_batches + trained,
            0,
        )[plan.zero]
        seconds = exchanged * (1 - 1 / plan.workers) / rates.peers
        updated = _UPDATE_TRAFFIC * model.trained_elements / (plan.workers if plan.zero else 1)
        if plan.offload_optimizer == "none":
            seconds += updated / rates.memory
        else:
            trips = {1: 1, 2: 2 * micro_batches - 1, 3: 0}[plan.zero]  # of the gradients
            seconds += (gradients * trips + trained) / plan.workers / rates.host_link
            seconds += updated / (_NVME_RATE if plan.offload_optimizer == "nvme" else _HOST_MEMORY_RATE)
        return seconds

    def _traced_work(self, stage_3: bool) -> tuple[np.ndarray, np.ndarray]:
        """Of a micro-batch, and of each token in it, told apart by tracing typical examples once and twice over."""
        typical = [int(np.argsort(self._sizes.length + self._sizes.target_length)[len(self._sizes) // 2])]
        typical *= math.ceil(_FEWEST_TRACED_TOKENS / padded_tokens(typical, self._sizes))
        shape, kernels = shape_of(typical, self._sizes, self._is_custom), self._forecaster.kernels[0]
        passes = []
        for times in (1, 2):
            timeline = self._forecaster.traced_model.training(shape * times, 0.0, kernels, Setting(stage_3=stage_3))
            forward = _summed(takewhile(lambda stretch: stretch.opening != "backward", timeline))
            passes.append(np.array([forward, _summed(timeline) - forward]))
        of_the_examples = np.clip(passes[1] - passes[0], 0, passes[0])
        return passes[0] - of_the_examples, of_the_examples / padded_tokens(typical, self._sizes)

    def _load_of_a_step(self, rows: int, tokens: int, packing: bool) -> tuple[float, float]:
        """The micro-batches and computed tokens of the rank with the longest example, in the first steps."""
        plan = Plan(workers=self._workers, micro_batch=rows, micro_batch_tokens=tokens, packing=packing)
        steps = max(1, min(_SAMPLED_EXAMPLES, len(self._sizes)) // self._train.batch_size)
        batches = (step_batch(self._train, len(self._sizes), step + 1) for step in range(steps))
        parts = [part for batch in batches for part in split_batch(batch, self._sizes, plan)[0]]
        return len(parts) / steps, sum(computed_tokens(part.indices, self._sizes, plan) for part in parts) / steps


def _summed(stretches: Iterable[Slice]) -> np.ndarray:
    work = [
        (it.flops, it.traffic_of_products, it.traffic - it.traffic_of_products, it.kernels, it.opening == "use")
        for it in stretches
    ]
    return np.array(work, float).sum(axis=0)


def _rates(hardware: Hardware, workers: int, half: bool) -> Rates:
    node = min(hardware.nodes, key=lambda node: node.device.memory_bytes)
    if hardware.kind == "cpu":
        cores = min(node.cpus, node.cpus * len(hardware.nodes) / workers)
        return Rates(_CPU_CORE_FLOPS * cores, _HOST_MEMORY_RATE, _HOST_MEMORY_RATE, _LOOPBACK_RATE)
    card = card_like(node.device)
    peers = card.peer_gbs * 1e9
    if workers > max(node.slots for node in hardware.nodes):
        peers = min(peers, _FABRIC_RATE if card.peer_gbs > card.pcie_gbs else _ETHERNET_RATE)
    rated = ((card.half_tflops if half else card.fp32_tflops) * 1e12, card.memory_gbs * 1e9, card.pcie_gbs * 1e9, peers)
    return Rates(*(_SHARE_OF_RATED * rate for rate in rated))

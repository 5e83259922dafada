"""Will it fit, how, how long, and what else would?"""

from collections.abc import Sequence

from orchestrator.models.kernels.table import Setting
from orchestrator.planner.choose import first_choice
from orchestrator.planner.machines import Machines
from orchestrator.planner.reasons import untraced_note, why_chosen, why_nothing_fits
from orchestrator.planner.search import Situation
from orchestrator.planner.suggestions import suggestions
from orchestrator.spec.answer import Answer, Memory
from orchestrator.spec.plan import Plan
from orchestrator.spec.units import format_bytes


def answer(
    situation: Situation, machines: Machines | None, auto_precision: bool, exact_lengths: bool, notes: Sequence[str]
) -> Answer:
    fitting = first_choice(situation) if situation.anything_fits() else None
    plan, subject, train = fitting or situation.nearest_miss(), situation.forecaster.subject, situation.job.train
    inventory = subject.inventory
    steps = train.total_steps(len(situation.sizes)) if exact_lengths else train.steps
    step_seconds = situation.speedometer.step_seconds(plan)
    return Answer(
        fits=fitting is not None,
        tight=situation.is_tight(plan),
        plan=plan,
        reason=why_chosen(situation, plan) if fitting else why_nothing_fits(situation),
        memory=memory_of(situation, plan),
        hardware=_in_words(situation),
        precision=train.precision,
        kernels=_kernels(situation, plan),
        parameters=sum(subject.stored_elements),
        trainable_parameters=inventory.trained_elements,
        exact_lengths=exact_lengths,
        steps=steps,
        estimated_step_seconds=step_seconds,
        estimated_seconds=steps and steps * step_seconds,
        checkpoint_bytes=(inventory.master + inventory.moments) * inventory.trained_elements + inventory.factored_bytes,
        suggestions=[] if fitting else suggestions(situation, machines, auto_precision),
        notes=[*notes, *filter(None, [untraced_note(situation)])],
    )


def memory_of(situation: Situation, plan: Plan) -> Memory:
    forecast, (device, host) = situation.forecaster.forecast(plan), situation.demands(plan)
    parts = {part: size for part, size in vars(forecast.peak).items() if part != "buffers"}
    capped = situation.predicted_bytes(plan)
    on_device = capped + forecast.runtime_bytes
    return Memory(
        tensor_bytes=forecast.peak.total,
        capped_bytes=capped,
        device_bytes=on_device,
        margin_bytes=forecast.with_margin(forecast.unbounded_bytes) - capped,
        device_limit_bytes=forecast.least_bytes + forecast.runtime_bytes + device.spare,
        host_bytes=host.needed,
        host_limit_bytes=host.available,
        parts=parts | {"overhead": on_device - sum(parts.values())},
        phases={name: usage.total for name, usage in forecast.phases.items()},
    )


def _kernels(situation: Situation, plan: Plan) -> list[str]:
    forecaster = situation.forecaster
    of_each_card = (forecaster.subject.chosen_kernels(kind, Setting.of(plan)) for kind in forecaster.kernels)
    names = [[kernel.name for kernel in kernels] for kernels in of_each_card]
    return [name for name in names[0] if all(name in others for others in names)]


def _in_words(situation: Situation) -> str:
    nodes, device = situation.hardware.nodes, situation.hardware.smallest_device
    workers = f"{situation.workers} × {device.name}" + (" worker" if device.kind == "cpu" else "")
    memory = format_bytes(min(node.host_memory_bytes for node in nodes))
    return f"{workers} on {len(nodes)} node{'s' if len(nodes) > 1 else ''} with {memory} of RAM"

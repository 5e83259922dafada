"""The plan for a run: the fastest that fits, or after running out of memory a clearly leaner one."""

from collections.abc import Sequence
from dataclasses import replace

from orchestrator.data.examples import Sizes
from orchestrator.planner.reasons import untraced_note, why_chosen, why_leaner, why_nothing_fits
from orchestrator.planner.search import Situation
from orchestrator.planner.suggestions import suggestions
from orchestrator.spec.errors import DoesNotFitError, JobError
from orchestrator.spec.events import Planned
from orchestrator.spec.hardware import Hardware
from orchestrator.spec.job import Job
from orchestrator.spec.plan import Pins, Plan
from orchestrator.spec.validity import why_invalid

STEP_DOWN = 0.8
"""After a failure, the share of the failed plan's memory that the next one should need at most."""
_SECONDS_THAT_REPAY_COMPILING = 3600
_GAIN_OF_COMPILING = 1.1  # assumed


def choose_plan(
    job: Job,
    hardware: Hardware,
    workers: int,
    sizes: Sizes,
    failed: Sequence[Plan] = (),
    *,
    eval_sizes: Sequence[Sizes] = (),
) -> Planned:
    """`sizes` are those of the training examples; `failed` are plans that really ran out of memory."""
    situation = Situation(job, hardware, workers, sizes, eval_sizes)
    plan = leaner_than(situation, failed) if failed else first_choice(situation)
    if plan is None and not failed and situation.forecaster.subject.untraceable:
        plan = situation.nearest_miss()  # a rule of thumb is no ground for a refusal
    if plan is None:
        raise DoesNotFitError(refusal(situation, failed))
    if untraced := untraced_note(situation):
        return Planned(plan=plan, reason=f"{untraced} The largest micro-batch is tried before the first step")
    reason = why_leaner(situation, plan, failed[-1]) if failed else why_chosen(situation, plan)
    return Planned(plan=plan, reason=reason, predicted_memory_bytes=situation.predicted_bytes(plan))


def first_choice(situation: Situation) -> Plan | None:
    """The fastest that fits with a margin, compiled if that should repay its minutes. A CPU gains nothing by it."""
    plan = situation.safest_fastest()
    if plan is None or situation.hardware.kind != "cuda" or not repays_compiling(situation, plan):
        return plan
    return compiled_instead(situation, plan) or plan


def compiled_instead(situation: Situation, plan: Plan) -> Plan | None:
    """It may differ in more than that, as compiled layers need other memory, and stage 3 cannot have them."""
    if not can_be_compiled(situation, situation.job.plan):
        return None
    try:
        compiled = replace(situation, job=situation.job.replace({"plan.compile": True})).safest_fastest()
    except JobError:  # other pins need stage 3
        return None
    if compiled is None or (situation.is_tight(compiled) and not situation.is_tight(plan)):
        return None
    rank = situation.speedometer.rank
    return compiled if rank(compiled) <= _GAIN_OF_COMPILING * rank(plan) else None


def can_be_compiled(situation: Situation, plan: Plan | Pins) -> bool:
    """Whether the job leaves that choice open, and this model and plan are of a kind that it is tested on."""
    job = situation.job
    is_tested = situation.forecaster.subject.has_own_attention and job.model.quantization == "none"
    is_open = job.plan.compile is None and plan.kernels != "reference"
    return is_tested and is_open and not why_invalid(job, plan.model_copy(update={"compile": True}))


def repays_compiling(situation: Situation, plan: Plan) -> bool:
    steps = situation.job.train.total_steps(len(situation.sizes))
    return steps * situation.speedometer.step_seconds(plan) >= _SECONDS_THAT_REPAY_COMPILING


def leaner_than(situation: Situation, failed: Sequence[Plan]) -> Plan | None:
    """The fastest plan that needs clearly less than all that failed; failing that, the leanest, if it needs less."""
    forecast = situation.forecaster.forecast
    suspects = [(forecast(plan), ran_out_on_host(situation, plan)) for plan in failed]

    def share_of_failed(plan: Plan) -> float:
        own = forecast(plan)
        return max(
            own.worker_host_bytes / other.worker_host_bytes if on_host else own.least_bytes / other.least_bytes
            for other, on_host in suspects
        )

    def is_worth_a_try(plan: Plan) -> bool:
        own = forecast(plan)
        return (situation.fits(plan) or bool(situation.forecaster.subject.untraceable)) and all(
            own.least_bytes < other.least_bytes or (on_host and own.worker_host_bytes < other.worker_host_bytes)
            for other, on_host in suspects
        )

    clearly_leaner = situation.safest_fastest(lambda plan: share_of_failed(plan) <= STEP_DOWN)
    return clearly_leaner or min(filter(is_worth_a_try, situation.leanest), key=share_of_failed, default=None)


def ran_out_on_host(situation: Situation, plan: Plan) -> bool:
    """A guess: it offloads, and was to fill the host more than the GPU."""
    device, host = situation.demands(plan)
    offloads = plan.offload_optimizer != "none" or plan.offload_parameters != "none"
    return situation.hardware.kind != "cpu" and offloads and host.fill > device.fill


def refusal(situation: Situation, failed: Sequence[Plan]) -> str:
    if failed:
        problem = f"the job ran out of memory with {failed[-1].describe()}, and no plan that it allows needs less."
        least = min(situation.forecaster.forecast(plan).least_bytes for plan in failed)
        situation = replace(situation, proven_ceiling=int(least * STEP_DOWN))
    else:
        problem = f"the job does not fit: {why_nothing_fits(situation)}."
    if not (advice := suggestions(situation)):
        return f"{problem} Use a smaller model, or more memory (see resources.device_memory)."
    lines = (suggestion.model_copy(update={"hardware": {}}).describe() for suggestion in advice)  # `run` has no --gpu
    return "\n  - ".join([f"{problem} It should fit if you", *lines])

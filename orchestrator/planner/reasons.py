"""Why a plan was chosen, or none was, in a line or two."""

from orchestrator.planner.problem import PlanningProblem
from orchestrator.spec.plan import Plan
from orchestrator.spec.units import format_bytes


def why_chosen(problem: PlanningProblem, plan: Plan) -> str:
    fastest = problem.candidates[0]
    needs = _describe_needs(problem, plan)
    if problem.is_tight(plan):
        need = next(need for need in problem.memory_needs(plan) if need.is_tight)
        return (
            f"the fit is tight: it needs {need.describe()}. A margin for the prediction's error would take "
            f"{format_bytes(need.wanted)}, and no plan leaves one, so the run may run out of memory"
        )
    if len(problem.candidates) == 1:
        return f"the job leaves no other choice; it needs {needs}"
    if plan.model_copy(update={"compile": fastest.compile}) == fastest:
        return f"the fastest plan fits: it needs {needs}"
    if fastest.offload_parameters != "none" and plan.offload_parameters == "none":
        return (
            f"the fastest that keeps the weights on the device: it needs {needs}. "
            "Offloading them may be faster, which 'orchestrator tune' can measure"
        )
    excess = max(problem.memory_needs(fastest), key=lambda need: need.wanted / need.available)
    size = format_bytes(excess.wanted)
    if "host" in excess.limit:
        size += " of RAM"
    return (
        f"the fastest that fits with a margin: it needs {needs}. "
        f"With its margin, the fastest of all ({fastest.describe()}) would need {size}"
    )


def _describe_needs(problem: PlanningProblem, plan: Plan) -> str:
    device, host = problem.memory_needs(plan)
    if problem.hardware.kind == "cpu" and not device.is_set_by_job:
        return host.describe()
    cached = problem.predicted_bytes(plan) - problem.forecaster.forecast(plan).least_bytes
    return device._replace(needed=device.needed + cached).describe()


def why_leaner(problem: PlanningProblem, plan: Plan, failed: Plan) -> str:
    now = problem.forecaster.forecast(plan)
    before = problem.forecaster.forecast(failed)
    if now.least_bytes < before.least_bytes:
        needs = f"{format_bytes(now.least_bytes)} on each worker"
        needed_before = before.least_bytes
    else:
        needs = f"{format_bytes(now.worker_host_bytes)} of RAM for each worker"
        needed_before = before.worker_host_bytes
    return f"it needs {needs}; the plan that ran out was to need {format_bytes(needed_before)}"


def why_nothing_fits(problem: PlanningProblem) -> str:
    plan = problem.nearest_miss()
    needs = problem.memory_needs(plan)
    forecast = problem.forecaster.forecast(plan)
    exceeded = "; it also needs ".join(need.describe() for need in needs if need.fill > 1)
    usage = forecast.peak
    if needs.tightest is needs.host and forecast.offloaded.total:
        usage = forecast.offloaded
    part, size = max(vars(usage).items(), key=lambda item: item[1])
    if part == "optimizer":
        part = "optimizer state"
    largest = f"{format_bytes(size)} of {part}"
    return f"the nearest plan ({plan.describe()}) needs {exceeded}. The largest part is a worker's {largest}"


def untraced_note(problem: PlanningProblem) -> str | None:
    cause = problem.traced_model.untraceable
    if not cause:
        return None
    return f"This model cannot be traced ({cause}), so its activations are sized by rule of thumb."

"""Why a plan was chosen, or none was, in a line or two."""

from orchestrator.planner.problem import PlanningProblem
from orchestrator.spec.plan import Plan
from orchestrator.spec.units import format_bytes


def why_chosen(problem: PlanningProblem, plan: Plan) -> str:
    fastest, needs = problem.ladder[0], _needs(problem, plan)
    if problem.is_tight(plan):
        demand = next(demand for demand in problem.demands(plan) if demand.is_tight)
        return (
            f"the fit is tight: it needs {demand.describe()}. A margin for the prediction's error would take "
            f"{format_bytes(demand.wanted)}, and no plan leaves one, so the run may run out of memory"
        )
    if len(problem.ladder) == 1:
        return f"the job leaves no other choice; it needs {needs}"
    if plan.model_copy(update={"compile": fastest.compile}) == fastest:
        return f"the fastest plan fits: it needs {needs}"
    excess = max(problem.demands(fastest), key=lambda demand: demand.wanted / demand.available)
    size = format_bytes(excess.wanted) + (" of RAM" if "host" in excess.limit else "")
    return (
        f"the fastest that fits with a margin: it needs {needs}. "
        f"With its margin, the fastest of all ({fastest.describe()}) would need {size}"
    )


def _needs(problem: PlanningProblem, plan: Plan) -> str:
    device, host = problem.demands(plan)
    if problem.hardware.kind == "cpu" and not device.is_set_by_job:
        return host.describe()
    cached = problem.predicted_bytes(plan) - problem.forecaster.forecast(plan).least_bytes
    return device._replace(needed=device.needed + cached).describe()


def why_leaner(problem: PlanningProblem, plan: Plan, failed: Plan) -> str:
    now, before = (problem.forecaster.forecast(it) for it in (plan, failed))
    if now.least_bytes < before.least_bytes:
        sizes, where = (now.least_bytes, before.least_bytes), "on each worker"
    else:
        sizes, where = (now.worker_host_bytes, before.worker_host_bytes), "of RAM for each worker"
    return f"it needs {format_bytes(sizes[0])} {where}; the plan that ran out was to need {format_bytes(sizes[1])}"


def why_nothing_fits(problem: PlanningProblem) -> str:
    plan = problem.nearest_miss()
    demands, forecast = problem.demands(plan), problem.forecaster.forecast(plan)
    needs = "; it also needs ".join(demand.describe() for demand in demands if demand.fill > 1)
    in_host = demands.tightest is demands.host and forecast.offloaded.total
    part, size = max(vars(forecast.offloaded if in_host else forecast.peak).items(), key=lambda item: item[1])
    largest = f"{format_bytes(size)} of {'optimizer state' if part == 'optimizer' else part}"
    return f"the nearest plan ({plan.describe()}) needs {needs}. The largest part is a worker's {largest}"


def untraced_note(problem: PlanningProblem) -> str | None:
    cause = problem.forecaster.traced_model.untraceable
    return cause and f"This model cannot be traced ({cause}), so its activations are sized by rule of thumb."

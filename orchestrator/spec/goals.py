"""Which scores a job's evaluations give."""

from orchestrator.spec.errors import JobError, did_you_mean
from orchestrator.spec.extensions import load_extensions
from orchestrator.spec.job import Job
from orchestrator.spec.scores import CALL_SCORES, Goal


def goal_of(job: Job, score: str | None = None, key: str = "output.best_by") -> Goal:
    """Returns the goal of a score, by default of the one that the job names. `key` is where the user named it."""
    score = score or job.output.best_by
    kind = job.task_kind
    metrics = load_extensions(job.imports).metrics
    if shared := sorted(metrics.keys() & kind.scores.keys()):
        raise JobError(f"imports: '{shared[0]}' is both a metric and a score of the {kind.name} task. Rename one.")

    higher_is_better = {"loss": False}
    higher_is_better |= {name: direction == "higher" for name, direction in kind.scores.items()}
    of_answers = {name: metric.higher_is_better for name, metric in metrics.items()}
    if kind.writes_text:
        of_answers = dict.fromkeys(("exact_match", *CALL_SCORES), True) | of_answers
        if score in of_answers and not job.output.eval_generate:
            raise JobError(f"{key}: {score} scores the model's answers. Say how many with output.eval_generate.")
    if kind.output != "numbers":
        higher_is_better |= of_answers
    if score not in higher_is_better:
        raise JobError(f"{key}: the {kind.name} task has no metric '{score}'. {did_you_mean(score, higher_is_better)}")
    return Goal(score, higher_is_better[score])

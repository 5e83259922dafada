"""`eval`: a run's own evaluation, of any of its weights on any data."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from orchestrator.data.examples import Examples
from orchestrator.runtime.encode import Encoding, eval_sources, preflight_keys, prepare
from orchestrator.runtime.staging import local_set
from orchestrator.runtime.use.trained import Trained
from orchestrator.spec.errors import JobError
from orchestrator.spec.events import Evaluated, Listener
from orchestrator.spec.job import Job
from orchestrator.storage.run_folder import Evaluation

if TYPE_CHECKING:
    from orchestrator.engine.step import Learner


def job_for(trained: Trained, data: Any, overrides: Mapping[str, Any], also: tuple[str, ...] = ()) -> Job:
    """With `data` as its evaluation data, read as the run's training data is unless `overrides` say otherwise."""
    for key in overrides:
        if key not in also and (not key.startswith("data.") or key.startswith(("data.train", "data.seed"))):
            allowed = " and ".join(["keys of data that say how rows are read", *also])
            raise JobError(f"{key} cannot be changed here, only {allowed}. Remove it.")
    job = trained.job.replace({"output.cache": trained.scratch / "cache"})
    if data is not None:
        own_keys = job.data.train_sources[0].layout_keys() or job.data.layout_keys()
        shaping = {"chat_template", "chat_template_kwargs", "max_length", "overlong"}
        kept = job.data.model_dump(include=shaping, exclude_none=True)
        job = job.replace({"data": {"train": job.data.train_sources[0].path, "eval": data, **own_keys, **kept}})
    job = job.replace(overrides)
    if data is not None and job.data.eval_fraction:
        raise JobError(f"the data is the number {data}. Give a file, a folder, a hub data set or rows.")
    preflight_keys(job)
    return job


def evaluate(trained: Trained, data: Any, overrides: Mapping[str, Any], emit: Listener) -> dict[str, Any]:
    job = job_for(trained, data, overrides, also=("output.eval_generate",))
    if job.data.eval is None:
        raise JobError(f"{trained.folder.location} was trained without data.eval. Give the data to evaluate on.")
    from orchestrator.engine.evaluation import Examiner
    from orchestrator.engine.references import add_references
    from orchestrator.tasks.companions import stop_tokens

    encoding = Encoding(job, emit)
    if job.data.eval_fraction:
        entries = prepare(job, emit).evals
    else:
        entries = {
            name: encoding.part(source).entry for name, source in eval_sources(job, encoding.has_template).items()
        }
    sets = {name: Examples(local_set(encoding.cache.encoded_set(entry)).shards) for name, entry in entries.items()}

    def score_references(learner: "Learner") -> None:
        for examples in sets.values():
            add_references(learner, examples, range(len(examples)), None, emit)

    def examine(learner: "Learner") -> Evaluated:
        stops = stop_tokens(job, encoding.tokenizer, trained.prompt_form)
        return Examiner(job, learner, encoding.tokenizer, stops, emit).evaluate(sets, trained.step, "after")

    if job.task.type == "dpo":
        trained.untrained().compute(score_references, emit)
    return Evaluation.of(trained.compute(examine, emit)).model_dump(mode="json")

"""The `distill` task: on the data of `sft` or `text`, the model learns a teacher's distribution of next tokens."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

from orchestrator.data.columns import find_column
from orchestrator.data.encoding import Encoder
from orchestrator.data.layouts import Layouts
from orchestrator.data.layouts.records import Layout, LayoutRequest, LayoutRules, Names
from orchestrator.data.sources import Source
from orchestrator.data.tally import Tally
from orchestrator.spec.errors import JobError
from orchestrator.spec.events import Listener
from orchestrator.spec.job import Job
from orchestrator.spec.task_keys import DistillKeys
from orchestrator.tasks import sft, text
from orchestrator.tasks.definition import TaskDefinition
from orchestrator.tasks.distill.teacher import WithinTeacher
from orchestrator.tasks.encoders import ModelInputs
from orchestrator.tasks.guessing import Columns, Guess

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

    from orchestrator.tasks.base import Objective

_AS_SFT = Layouts(sft.DEFINITION.layout, {})


def _either(request: LayoutRequest, names: Names) -> Layout:
    """Serves until `task.documents` is settled."""
    if request.keys:
        are_documents = "text" in request.keys
    else:
        are_documents = bool(find_column("text", names)) and not _AS_SFT.can_read(list(names))
    reader = text.DEFINITION if are_documents else sft.DEFINITION
    return reader.layout.choose(request, names)


class Distill(TaskDefinition):
    layout = LayoutRules("distill", _either, reads_whole_files=True)

    def layout_for(self, job: Job) -> LayoutRules:
        return self.layout if job.task.read(DistillKeys).documents is None else _reader(job).layout

    def check_job(self, job: Job) -> None:
        documents = job.task.read(DistillKeys).documents
        if documents is None:
            return
        sections = [job.data, *job.data.train_sources, *job.data.eval_sources]
        for key in ("prompt", "completion", "messages", "tools", "overlong") if documents else ("text",):
            if any(getattr(section, key, None) is not None for section in sections):
                read_as = "documents" if documents else "prompts with answers"
                raise JobError(f"data.{key} does not apply, as the rows are read as {read_as}. See task.documents.")

    def settle(self, job: Job, sources: Callable[[], Sequence[Source]], emit: Listener) -> Job:
        if job.task.read(DistillKeys).documents is not None:
            return job
        source, tally = sources()[0], Tally()
        with source.naming_rows():
            source.layouts.records(list(islice(source.all_rows(Tally()), 1)), tally)
        job = job.with_task_keys(documents="text" in tally.layouts)
        self.check_job(job)
        return job

    def encoder(self, job: Job, inputs: ModelInputs) -> Encoder:
        return WithinTeacher(_reader(job).encoder(job, inputs), job, inputs)

    def objective(self, job: Job, config: "PreTrainedConfig", packing: bool) -> "Objective":
        from orchestrator.tasks.distill.objective import DistillObjective

        return DistillObjective(job.task.read(DistillKeys), config, packing)

    def guesses(self, columns: Columns) -> Iterator[Guess]:
        for guess in sft.DEFINITION.guesses(columns):
            yield Guess(-1, guess.data_keys)
        for guess in text.DEFINITION.guesses(columns):
            yield Guess(-2, guess.data_keys, {"documents": True})

    def prediction_layouts(self, job: Job, keys: dict[str, Any], has_chat_template: bool) -> Layouts:
        return _reader(job).prediction_layouts(job, keys, has_chat_template)


def _reader(job: Job) -> TaskDefinition:
    """Returns the task whose way of reading and encoding rows this job takes."""
    return text.DEFINITION if job.task_kind.joins_documents else sft.DEFINITION


DEFINITION = Distill()

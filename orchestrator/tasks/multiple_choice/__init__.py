"""The `multiple_choice` task: a prompt has several choices, and the model learns to rank the right one first."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from orchestrator.data.columns import first_of
from orchestrator.data.encoding import Encoder
from orchestrator.data.layouts.labelled import multiple_choice
from orchestrator.data.layouts.records import LayoutRules, Question
from orchestrator.data.rows import Cells
from orchestrator.data.templates import Template
from orchestrator.spec.findings import Segment
from orchestrator.spec.job import Job
from orchestrator.spec.task_keys import MultipleChoiceKeys
from orchestrator.tasks.definition import TaskDefinition
from orchestrator.tasks.encoders import ModelInputs, supervised_encoder
from orchestrator.tasks.encoders.answers import AnswersEncoder
from orchestrator.tasks.guessing import Columns, Guess
from orchestrator.tasks.segments import answer_segments

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

    from orchestrator.tasks.base import Objective


class MultipleChoice(TaskDefinition):
    layout = LayoutRules("multiple_choice", multiple_choice)

    def encoder(self, job: Job, inputs: ModelInputs) -> Encoder:
        return AnswersEncoder(supervised_encoder(job, inputs), self.layout.name)

    def objective(self, job: Job, config: "PreTrainedConfig", packing: bool) -> "Objective":
        from orchestrator.tasks.multiple_choice.objective import MultipleChoiceObjective

        return MultipleChoiceObjective(job.task.read(MultipleChoiceKeys), config, packing)

    def segments(self, job: Job, tokenizer: "PreTrainedTokenizerBase", example: dict[str, Any]) -> list[Segment]:
        return answer_segments(tokenizer, example, best="right", other="wrong")

    def guesses(self, columns: Columns) -> Iterator[Guess]:
        if columns.fit(self.layout):
            yield Guess(110, {})
        choices = first_of(columns.names, "choices", "options")
        label = columns.label or columns.answer
        if columns.question and choices and label:
            prompt = f"{columns.context_template()}Question: {{{columns.question}}}\nAnswer:"
            yield Guess(40, {"prompt": prompt, "choices": choices, "label": label})

    def prompt_columns(self, job: Job) -> list[str]:
        columns = super().prompt_columns(job)
        choices = job.data.layout_keys().get("choices", "choices")
        if isinstance(choices, str):
            return [*columns, choices]
        return [*columns, *(column for choice in choices for column in Template(choice, "choices").fields)]

    def prediction(self, job: Job, record: Question, outputs: list[float]) -> Cells:
        # A batch has as many outputs as its longest list of choices.
        probabilities = outputs[: len(record.choices)]
        best = max(range(len(probabilities)), key=probabilities.__getitem__)
        by_index = {f"probability_{index}": probability for index, probability in enumerate(probabilities)}
        return {"prediction": record.choices[best], "choice": best, **by_index}


DEFINITION = MultipleChoice()

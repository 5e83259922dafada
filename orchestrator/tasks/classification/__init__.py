"""The `classification` task: a head learns to give each text one of a few labels, or any number of them."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from orchestrator.data.cache import Cache, Entry, cache_path
from orchestrator.data.columns import first_of
from orchestrator.data.encoding import Encoder
from orchestrator.data.layouts.labelled import labelled_text
from orchestrator.data.layouts.multi_labelled import LIST_NAMES, multi_labelled_text
from orchestrator.data.layouts.records import LayoutRules
from orchestrator.data.rows import Cells
from orchestrator.data.sources import Source
from orchestrator.data.tally import Tally
from orchestrator.spec.events import Listener
from orchestrator.spec.findings import Segment
from orchestrator.spec.job import Job
from orchestrator.spec.task_keys import ClassificationKeys
from orchestrator.tasks.classification.encoder import LABEL_IDS, ClassificationEncoder, MultiLabelEncoder
from orchestrator.tasks.classification.labels import find_labels, likely_mistakes, unlearned_labels
from orchestrator.tasks.definition import TaskDefinition
from orchestrator.tasks.encoders import ModelInputs
from orchestrator.tasks.guessing import Columns, Guess
from orchestrator.tasks.input_columns import text_template

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

    from orchestrator.tasks.base import Objective

_MULTI_LABEL = LayoutRules("multi-label", multi_labelled_text)


class Classification(TaskDefinition):
    layout = LayoutRules("classification", labelled_text)

    def layout_for(self, job: Job) -> LayoutRules:
        return _MULTI_LABEL if _is_multi_label(job) else self.layout

    def encoder(self, job: Job, inputs: ModelInputs) -> Encoder:
        encoder_class = MultiLabelEncoder if _is_multi_label(job) else ClassificationEncoder
        return encoder_class(inputs, job.data, _settled_labels(job))

    def objective(self, job: Job, config: "PreTrainedConfig", packing: bool) -> "Objective":
        from orchestrator.tasks.classification.objective import ClassificationObjective, MultiLabelObjective

        if _is_multi_label(job):
            return MultiLabelObjective(config, packing)
        return ClassificationObjective(config, packing)

    def settle(self, job: Job, sources: Callable[[], Sequence[Source]], emit: Listener) -> Job:
        if job.task.labels:
            return job
        return job.with_task_keys(labels=find_labels(job, sources(), Cache(cache_path(job)), emit))

    def review(
        self, job: Job, sources: Sequence[Source], tallies: Sequence[Tally], train: Entry, cache: Cache
    ) -> Iterator[str]:
        yield from unlearned_labels(_settled_labels(job), sources, train, cache)
        yield from likely_mistakes(sources, tallies)

    def segments(self, job: Job, tokenizer: "PreTrainedTokenizerBase", example: dict[str, Any]) -> list[Segment]:
        numbers = example[LABEL_IDS] if _is_multi_label(job) else [example["label"]]
        labels = [_settled_labels(job)[number] for number in numbers]
        return [
            Segment(text=f"{tokenizer.decode(example['input_ids'])} ", trained=False),
            Segment(text=", ".join(labels), trained=True),
        ]

    def guesses(self, columns: Columns) -> Iterator[Guess]:
        label = columns.label or first_of(columns.names, *LIST_NAMES)
        if label and (text := text_template(columns, label)):
            has_lists = label != columns.label or any(_is_list(row.get(label)) for row in columns.rows)
            yield Guess(20, {"text": text, "label": label}, {"multi_label": True} if has_lists else {})

    def prediction(self, job: Job, record: Any, outputs: list[float]) -> Cells:
        probabilities = dict(zip(_settled_labels(job), outputs, strict=True))
        by_label = {f"probability_{label}": probability for label, probability in probabilities.items()}
        if _is_multi_label(job):
            return {"prediction": [label for label, it in probabilities.items() if it > 0.5], **by_label}
        return {"prediction": max(probabilities, key=probabilities.__getitem__), **by_label}


def _is_list(cell: Any) -> bool:
    return isinstance(cell, list | dict) or (isinstance(cell, str) and cell.startswith("[") and cell.endswith("]"))


def _is_multi_label(job: Job) -> bool:
    return job.task.read(ClassificationKeys).multi_label


def _settled_labels(job: Job) -> list[str]:
    assert job.task.labels, "`settle` finds them before the data is encoded"
    return job.task.labels


DEFINITION = Classification()

"""The `classification` task: a head learns to give each text one of a few labels."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from orchestrator.data.cache import Cache, Entry, cache_path
from orchestrator.data.encoding import Encoder
from orchestrator.data.layouts.labelled import labelled_text
from orchestrator.data.layouts.records import LayoutRules
from orchestrator.data.rows import Cells
from orchestrator.data.sources import Source
from orchestrator.data.tally import Tally
from orchestrator.spec.events import Listener
from orchestrator.spec.findings import Segment
from orchestrator.spec.job import Job
from orchestrator.tasks.classification.columns import input_columns
from orchestrator.tasks.classification.encoder import ClassificationEncoder
from orchestrator.tasks.classification.labels import find_labels, likely_mistakes, unlearned_labels
from orchestrator.tasks.definition import TaskDefinition
from orchestrator.tasks.encoders import ModelInputs
from orchestrator.tasks.encoders.tokens import Tokens
from orchestrator.tasks.guessing import Columns, Guess

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

    from orchestrator.tasks.base import Objective


class Classification(TaskDefinition):
    layout = LayoutRules("classification", labelled_text)

    def encoder(self, job: Job, inputs: ModelInputs) -> Encoder:
        needs_end = inputs.config.is_encoder_decoder
        tokens = Tokens(inputs.tokenizer, needs_end)
        return ClassificationEncoder(tokens, inputs.limits, job.data, _settled_labels(job), needs_end)

    def objective(self, job: Job, config: "PreTrainedConfig", packing: bool) -> "Objective":
        from orchestrator.tasks.classification.objective import ClassificationObjective

        return ClassificationObjective(config, packing)

    def settle(self, job: Job, sources: Callable[[], Sequence[Source]], emit: Listener) -> Job:
        if job.task.labels:
            return job
        return job.with_labels(find_labels(job, sources(), Cache(cache_path(job)), emit))

    def review(
        self, job: Job, sources: Sequence[Source], tallies: Sequence[Tally], train: Entry, cache: Cache
    ) -> Iterator[str]:
        yield from unlearned_labels(_settled_labels(job), sources, train, cache)
        yield from likely_mistakes(sources, tallies)

    def segments(self, job: Job, tokenizer: "PreTrainedTokenizerBase", example: dict[str, Any]) -> list[Segment]:
        return [
            Segment(text=f"{tokenizer.decode(example['input_ids'])} ", trained=False),
            Segment(text=_settled_labels(job)[example["label"]], trained=True),
        ]

    def guesses(self, columns: Columns) -> Iterator[Guess]:
        if columns.label is None:
            return
        if texts := input_columns(columns.names, columns.label, columns.rows):
            yield Guess(20, {"text": "\n".join(f"{{{name}}}" for name in texts), "label": columns.label})

    def prediction(self, job: Job, record: Any, outputs: list[float]) -> Cells:
        probabilities = dict(zip(_settled_labels(job), outputs, strict=True))
        by_label = {f"probability_{label}": probability for label, probability in probabilities.items()}
        return {"prediction": max(probabilities, key=probabilities.__getitem__), **by_label}


def _settled_labels(job: Job) -> list[str]:
    assert job.task.labels, "`settle` finds them before the data is encoded"
    return job.task.labels


DEFINITION = Classification()

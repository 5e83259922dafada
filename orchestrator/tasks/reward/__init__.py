"""The `reward` task: a head learns to score the better answer of a pair above the worse."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from orchestrator.data.encoding import Encoder
from orchestrator.data.examples import SEQUENCES
from orchestrator.data.layouts import Layouts
from orchestrator.data.layouts.ranked import ranked_pair, to_be_scored
from orchestrator.data.layouts.records import LayoutRules, Ranked
from orchestrator.data.rows import Cells
from orchestrator.spec.findings import Segment
from orchestrator.spec.job import Job
from orchestrator.spec.task_keys import RewardKeys
from orchestrator.tasks.definition import TaskDefinition
from orchestrator.tasks.encoders import ModelInputs
from orchestrator.tasks.guessing import Columns, Guess
from orchestrator.tasks.reward.encoder import RewardEncoder

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

    from orchestrator.tasks.base import Objective

_TO_BE_SCORED = LayoutRules("to be scored", to_be_scored)


class Reward(TaskDefinition):
    layout = LayoutRules("reward", ranked_pair)

    def encoder(self, job: Job, inputs: ModelInputs) -> Encoder:
        return RewardEncoder(job, inputs)

    def objective(self, job: Job, config: "PreTrainedConfig", packing: bool) -> "Objective":
        from orchestrator.tasks.reward.objective import RewardObjective

        return RewardObjective(job.task.read(RewardKeys), config, packing)

    def segments(self, job: Job, tokenizer: "PreTrainedTokenizerBase", example: dict[str, Any]) -> list[Segment]:
        ids, middle = example["input_ids"], example[SEQUENCES][0]
        segments = []
        for word, text in (("chosen: ", ids[:middle]), ("\nrejected: ", ids[middle:])):
            segments += [Segment(text=word, trained=False), Segment(text=tokenizer.decode(text), trained=True)]
        return segments

    def guesses(self, columns: Columns) -> Iterator[Guess]:
        if columns.fit(self.layout):
            yield Guess(100, {})

    def prompt_columns(self, job: Job) -> list[str]:
        return ["text"]

    def prediction_layouts(self, job: Job, keys: dict[str, Any], has_chat_template: bool) -> Layouts:
        return Layouts(_TO_BE_SCORED, keys, has_chat_template, needs_labels=False)

    def prediction_encoder(self, job: Job, inputs: ModelInputs) -> Encoder:
        return RewardEncoder(job, inputs, keeps_every_row=True)

    def prediction(self, job: Job, record: Ranked, outputs: list[float]) -> Cells:
        if len(record.texts) == 1:
            return {"prediction": outputs[0]}
        return {"prediction_chosen": outputs[0], "prediction_rejected": outputs[1]}


DEFINITION = Reward()

"""The `dpo` task: a prompt has two answers, and the model learns to prefer one of them."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from orchestrator.data.encoding import Encoder
from orchestrator.data.layouts.preferences import preference
from orchestrator.data.layouts.records import LayoutRules
from orchestrator.spec.findings import Segment
from orchestrator.spec.job import Job
from orchestrator.spec.task_keys import DpoKeys
from orchestrator.tasks.definition import TaskDefinition
from orchestrator.tasks.encoders import ModelInputs, supervised_encoder
from orchestrator.tasks.encoders.answers import AnswersEncoder
from orchestrator.tasks.guessing import Columns, Guess
from orchestrator.tasks.segments import answer_segments

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

    from orchestrator.tasks.base import Objective


class Dpo(TaskDefinition):
    layout = LayoutRules("dpo", preference)

    def encoder(self, job: Job, inputs: ModelInputs) -> Encoder:
        return AnswersEncoder(supervised_encoder(job, inputs), self.layout.name)

    def objective(self, job: Job, config: "PreTrainedConfig", packing: bool) -> "Objective":
        from orchestrator.tasks.dpo.objective import DpoObjective

        return DpoObjective(job.task.read(DpoKeys), config, packing)

    def segments(self, job: Job, tokenizer: "PreTrainedTokenizerBase", example: dict[str, Any]) -> list[Segment]:
        return answer_segments(tokenizer, example, best="chosen", other="rejected")

    def guesses(self, columns: Columns) -> Iterator[Guess]:
        if columns.fit(self.layout):
            yield Guess(120, {})


DEFINITION = Dpo()

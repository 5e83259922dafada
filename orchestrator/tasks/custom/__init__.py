"""A task of the user's, which `register_task` has made an entry of the table."""

from typing import TYPE_CHECKING, Any

from orchestrator.data.encoding import Encoder
from orchestrator.data.layouts.records import Layout, LayoutRequest, LayoutRules, Names
from orchestrator.data.rows import Cells
from orchestrator.spec.errors import JobError
from orchestrator.spec.findings import Segment
from orchestrator.spec.job import Job
from orchestrator.tasks.custom.encoder import CustomEncoder
from orchestrator.tasks.custom.interface import users_task
from orchestrator.tasks.definition import TaskDefinition
from orchestrator.tasks.encoders import ModelInputs

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

    from orchestrator.tasks.base import Objective


def _all_columns(request: LayoutRequest, names: Names) -> Layout:
    """Reads a row's cells as they are, and adds each template's text under its key."""
    fills = {key: request.template(key).bind(names) for key in request.keys}

    def read(cells: Cells) -> Cells:
        return cells | {key: fill(cells) for key, fill in fills.items()}

    return Layout("columns", read, tuple(names))


class Custom(TaskDefinition):
    layout = LayoutRules("columns", _all_columns)

    def check_job(self, job: Job) -> None:
        users_task(job.task, job.imports)

    def encoder(self, job: Job, inputs: ModelInputs) -> Encoder:
        kind = job.task_kind
        if kind.supports_packing and not kind.head and inputs.config.is_encoder_decoder:
            raise JobError(
                f"the task '{kind.name}' is registered with packing=True, which is for decoder-only models, and "
                f"{job.model.path} is an encoder-decoder model. Choose another model, or write the task without it."
            )
        return CustomEncoder(job, inputs)

    def objective(self, job: Job, config: "PreTrainedConfig", packing: bool) -> "Objective":
        from orchestrator.tasks.custom.objective import CustomObjective

        return CustomObjective(job, config, packing)

    def segments(self, job: Job, tokenizer: "PreTrainedTokenizerBase", example: dict[str, Any]) -> list[Segment]:
        """Only the user's loss knows which tokens are trained."""
        return [Segment(text=tokenizer.decode(example["input_ids"]), trained=False)]


DEFINITION = Custom()

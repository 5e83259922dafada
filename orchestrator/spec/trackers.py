"""The entries of `output.trackers`. Their keys have the names that each library gives them."""

from importlib.util import find_spec
from typing import Literal, Self

from pydantic import model_validator

from orchestrator.spec.errors import JobError
from orchestrator.spec.paths import is_uri, refuse_if_vanishing
from orchestrator.spec.section import Section
from orchestrator.spec.sources import Name

_KEYS = {
    "tensorboard": {"log_dir"},
    "mlflow": {"tracking_uri", "experiment_name", "run_name", "tags"},
    "wandb": {"project", "entity", "name", "group", "tags", "mode", "dir"},
}
_MODULES = {"tensorboard": "tensorboardX", "mlflow": "mlflow", "wandb": "wandb"}
FOLDER_KEYS = ("log_dir", "dir")


class TrackerSpec(Section):
    type: Literal["tensorboard", "mlflow", "wandb"]
    """`tensorboard`, `mlflow` or `wandb`. Each needs the extra of that name."""
    log_dir: Name | None = None
    """`tensorboard`: a local folder, which gets one for each run. Default: `tensorboard/` in the run folder."""
    tracking_uri: Name | None = None
    """`mlflow`: the server or database. Default: MLflow's own."""
    experiment_name: Name | None = None
    """`mlflow`: it is made if it is new. Default: `orchestrator`."""
    run_name: Name | None = None
    """`mlflow`. Default: the name of the run folder."""
    project: Name | None = None
    """`wandb`. Default: `WANDB_PROJECT`, or `orchestrator`."""
    entity: Name | None = None
    """`wandb`: the user or team."""
    name: Name | None = None
    """`wandb`. Default: the name of the run folder."""
    group: Name | None = None
    """`wandb`: runs of one group are shown together."""
    mode: Literal["online", "offline"] | None = None
    """`wandb`: `online` or `offline`."""
    dir: Name | None = None
    """`wandb`: the local folder for its files. Default: the run folder, if that is local."""
    tags: dict[str, str] | list[str] | None = None
    """`mlflow`: a mapping. `wandb`: a list."""

    @model_validator(mode="after")
    def _every_key_has_an_effect(self) -> Self:
        foreign = sorted(self.model_dump(exclude_none=True).keys() - _KEYS[self.type] - {"type"})
        if foreign:
            raise ValueError(f"{self.type} has no {foreign[0]}; it takes {', '.join(sorted(_KEYS[self.type]))}")
        if self.tags and isinstance(self.tags, dict) != (self.type == "mlflow"):
            raise ValueError("tags are a mapping for mlflow, and a list for wandb")
        if is_uri(self.log_dir or self.dir or ""):
            raise ValueError(f"{self.type} writes only to a local folder; name one")
        return self

    def require_usable(self, run_path: str) -> None:
        if not find_spec(_MODULES[self.type]):
            raise JobError(
                f"output.trackers: {self.type} is not installed. pip install 'finetune-orchestrator[{self.type}]'"
            )
        if self.type == "tensorboard" and is_uri(run_path) and not self.log_dir:
            raise JobError(f"output.trackers: tensorboard cannot write to {run_path}. Give it a local log_dir.")
        refuse_if_vanishing(self.log_dir or self.dir or "", "output.trackers")

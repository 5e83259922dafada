"""Before a node is counted on: does it have the same software, the run's storage, and a way to the model?"""

import os
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import ray
from packaging.requirements import Requirement

from orchestrator.cluster import software
from orchestrator.cluster.packages import is_met, requirements
from orchestrator.cluster.ray.calls import ANSWER_SECONDS, address_of, answers, start_on, unpack_working_directory
from orchestrator.spec.errors import JobError, about_the_teacher
from orchestrator.spec.job import Job
from orchestrator.spec.model import ModelSpec
from orchestrator.storage.location import Location
from orchestrator.storage.retry import describe

_SECONDS_TO_APPEAR = 5  # a network filesystem may show a new file late
_SECONDS_TO_REACH_THE_HUB = 60

ray.cloudpickle.register_pickle_by_value(software)


@dataclass(frozen=True)
class Inspection:
    job: Job
    folders: dict[str, str]
    """What all nodes must share, by its key in the job."""

    def passed_by(self, nodes: set[str]) -> set[str]:
        """Gives the nodes that answered. One that is unfit is an error."""
        own = nodes & {ray.get_runtime_context().get_node_id()}
        others = nodes - own
        if not others:
            return own
        others = self._with_same_software(unpack_working_directory(others))
        with _markers(self.folders) as markers:
            needs = self.job.model, self.job.teacher, self.job.resources.env, markers
            calls = {node: start_on(node, _check_on_node, *needs, address_of(node)) for node in others}
            return own | set(answers(calls, ANSWER_SECONDS))

    def _with_same_software(self, nodes: set[str]) -> set[str]:
        added = requirements(self.job.resources.pip)
        libraries = [*software.LIBRARIES, *(requirement.name for requirement in added)]
        found = answers({node: start_on(node, software.versions, libraries) for node in nodes}, ANSWER_SECONDS)
        here = software.versions(libraries)
        for node, there in found.items():
            problem = difference(here, there, added)
            if problem:
                raise JobError(f"the node {address_of(node)} {problem}")
        return set(found)


def difference(here: dict[str, str | None], there: dict[str, str | None], added: list[Requirement]) -> str | None:
    if there[software.PACKAGE] != here[software.PACKAGE]:
        state = "has another version of" if there[software.PACKAGE] else "lacks"
        return f"{state} orchestrator. Install this one on every node, or send it along with 'orchestrator submit'."
    for name in software.LIBRARIES:
        if there[name] != here[name]:
            has, usual = _described(name, there[name]), _described(name, here[name])
            return f"has {has}, and this one has {usual}. Install the same on every node, with constraints.txt."
    for requirement in added:
        if not is_met(requirement, there[requirement.name]):
            return f"lacks {requirement} of resources.pip. Install it there, or use 'orchestrator submit', which does."
    return None


def _described(library: str, version: str | None) -> str:
    return f"{library} {version}" if version else f"no {library}"


@contextmanager
def _markers(folders: dict[str, str]) -> Iterator[dict[str, Location]]:
    """Makes a hidden folder in each, which a node can see only if the storage is shared."""
    markers = {key: Location(path) / f".shared-{uuid.uuid4().hex}" for key, path in folders.items()}
    try:
        for marker in markers.values():
            (marker / "driver").write("")
        yield markers
    finally:
        for marker in markers.values():
            with suppress(OSError):
                marker.remove()


def _check_on_node(
    model: ModelSpec, teacher: ModelSpec | None, variables: Sequence[str], markers: dict[str, Location], node: str
) -> None:
    for name in variables:
        if name not in os.environ:
            raise JobError(f"the node {node} lacks {name} of resources.env. Add it to your ray.init's runtime_env.")
    for key, marker in markers.items():
        _check_shared(key, marker, node)
    _check_model(model, node)
    if teacher:
        with about_the_teacher():
            _check_model(teacher, node)


def _check_shared(key: str, marker: Location, node: str) -> None:
    folder = Location(marker.root)
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    try:
        while not (marker / "driver").exists():
            if time.monotonic() > deadline:
                raise JobError(
                    f"{key}: the node {node} does not see {folder}. Name storage that all nodes share: a URI such as "
                    "s3://bucket/runs/first, or a network filesystem that each has at the same path."
                )
            time.sleep(0.2)
        (marker / uuid.uuid4().hex).write("")
    except OSError as error:
        raise JobError(
            f"{key}: the node {node} cannot write to {folder}: {describe(error)}. Give every node that right."
        ) from None


def _check_model(model: ModelSpec, node: str) -> None:
    for key, path in (("model.path", model.path), ("model.tokenizer", model.tokenizer)):
        if path and Path(path).is_absolute() and not os.access(path, os.R_OK):
            raise JobError(f"{key}: the node {node} does not see {path}. Put it on storage that all nodes share.")
    if Path(model.path).is_absolute():
        return
    error = _why_hub_is_out_of_reach(model)
    if error:
        raise JobError(
            f"model.path: the node {node} cannot get {model.path} from the Hugging Face hub ({type(error).__name__}). "
            "Check its network; for a gated or private model, add HF_TOKEN to resources.env."
        )


def _why_hub_is_out_of_reach(model: ModelSpec) -> Exception | None:
    """A hub that says it is overloaded has been reached. Staging waits for it, which may take longer than this may."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

    from orchestrator.spec import hub

    if isinstance(try_to_load_from_cache(model.path, "config.json", revision=model.revision), str):
        return None
    deadline = time.monotonic() + _SECONDS_TO_REACH_THE_HUB
    while True:
        try:
            get_hf_file_metadata(hf_hub_url(model.path, "config.json", revision=model.revision))
            return None
        except Exception as error:  # the hub's client has errors of many families
            if hub.overload_behind(error):
                return None
            if not hub.is_connection_lost(error) or time.monotonic() > deadline:
                return error
        time.sleep(hub.PAUSE_SECONDS)

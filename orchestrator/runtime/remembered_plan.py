"""The planner's choice is kept in the cache, since tracing a large model takes a while at every start."""

from contextlib import suppress

from pydantic import ValidationError

from orchestrator.cluster import software
from orchestrator.data.cache import cache_path, key_of
from orchestrator.data.resolved import ResolvedJob
from orchestrator.planner.choose import choose_plan
from orchestrator.planner.overhead import upload
from orchestrator.runtime.identity import identify
from orchestrator.spec.events import Planned
from orchestrator.spec.hardware import Hardware
from orchestrator.storage.location import Location

_LIBRARIES_OF_KERNELS = ["triton", "liger-kernel", "fla-core", "mamba-ssm"]
_NOT_PLANNED_BY = {"data": True, "train": {"learning_rate"}, "output": {"path"}}


def remembered_plan(resolved: ResolvedJob, hardware: Hardware, workers: int) -> Planned:
    """Gives what `choose_plan` would. A file that cannot be read or written only costs the time to plan."""
    file = Location(cache_path(resolved.job)) / "planned" / f"{_key(resolved, hardware, workers)}.json"
    with suppress(OSError, ValidationError):
        return Planned.model_validate_json(file.read())
    planned = choose_plan(resolved, hardware, workers)
    with suppress(OSError):
        file.write(planned.model_dump_json())
    return planned


def _key(resolved: ResolvedJob, hardware: Hardware, workers: int) -> str:
    job = resolved.job
    settings = job.model_dump(mode="json", exclude=_NOT_PLANNED_BY)  # type: ignore[arg-type]
    contents = identify(job, resolved.encoded, origin=None)
    versions = software.versions([*software.LIBRARIES, *_LIBRARIES_OF_KERNELS])
    code = [each.text for each in job.imports]
    return key_of(settings, contents, upload(job), code, hardware, workers, versions)

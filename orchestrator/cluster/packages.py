"""`resources.pip`, in the process that runs the job."""

from collections.abc import Sequence

from packaging.requirements import Requirement

from orchestrator.cluster.software import version
from orchestrator.spec.errors import JobError


def requirements(texts: Sequence[str]) -> list[Requirement]:
    """Parses the requirements, and keeps those that apply to this platform."""
    parsed = [Requirement(text) for text in texts]
    return [requirement for requirement in parsed if requirement.marker is None or requirement.marker.evaluate()]


def is_met(requirement: Requirement, installed: str | None) -> bool:
    return installed is not None and requirement.specifier.contains(installed, prereleases=True)


def require_installed(texts: Sequence[str]) -> None:
    for requirement in requirements(texts):
        if not is_met(requirement, version(requirement.name)):
            raise JobError(
                f"resources.pip: {requirement} is not installed here. Install it with pip, or send the job with "
                "'orchestrator submit', which installs it on the cluster."
            )

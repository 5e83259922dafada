"""Reading what a submitted `orchestrator run --json` has printed."""

import json
from typing import Any, NamedTuple

from orchestrator.spec import errors
from orchestrator.spec.paths import with_users_paths

_ERRORS = (errors.JobError, errors.DataError, errors.DoesNotFitError, errors.StoppedError, errors.RunError)


class JobLog(NamedTuple):
    text: str
    """Whole lines, without the result."""
    summary: dict[str, Any] | None = None
    error: errors.OrchestratorError | None = None

    @classmethod
    def of(cls, printed: str) -> "JobLog":
        lines = with_users_paths(printed).split("\n")[:-1]
        for number in reversed(range(len(lines))):  # libraries may print more as the process ends
            result = _result(lines[number])
            if not result:
                continue
            text = "".join(f"{line}\n" for line in lines[:number])
            if "path" in result:
                return cls(text, result)
            return cls._failed(text, **result["error"])
        return cls("".join(f"{line}\n" for line in lines))

    @classmethod
    def _failed(cls, text: str, kind: str, message: str) -> "JobLog":
        error = next((each for each in _ERRORS if each.kind == kind), errors.RunError)(message)
        return cls(text.removesuffix(f"{error.headline}: {message}\n"), error=error)


def _result(line: str) -> dict[str, Any] | None:
    if not line.startswith(('{"path":', '{"error":{"kind":')):
        return None
    try:
        return json.loads(line)
    except ValueError:
        return None

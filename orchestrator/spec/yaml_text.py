"""YAML 1.2, in which `1e-5` is a number and `no` is text, within limits of size and nesting."""

import io
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.spec.credentials import without_credentials
from orchestrator.spec.errors import JobError

MAX_DEPTH = 20


class _SizeLimits(NamedTuple):
    file_bytes: int
    values: int


TYPED = _SizeLimits(file_bytes=256 * 1024, values=10_000)
WRITTEN = _SizeLimits(file_bytes=4 * 1024**2, values=100_000)
"""For a job that `dump_job` wrote. It lists its labels, and one from the SDK may map each of them as well."""

_JOB_HEADER = "# format: 1\n"


def _limits_of(content: str | bytes) -> _SizeLimits:
    start = content[:20]
    if isinstance(start, bytes):
        start = start.decode(errors="replace")
    if _JOB_HEADER.strip() in start:  # an editor may have put a byte order mark before it
        return WRITTEN
    return TYPED


def read_mapping(path: Path, kind: str = "job") -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(WRITTEN.file_bytes + 1)
    except OSError as error:
        raise JobError(f"cannot read the {kind} file {path}: {error.strerror}. Check the path.") from None
    most = _limits_of(content).file_bytes
    if len(content) > most:
        raise JobError(f"{path} is over {most // 1024} KiB, too large for a {kind} file. Is it the data?")
    mapping = parse(content, str(path))
    if not isinstance(mapping, dict):
        keys = "task, model and data" if kind == "job" else "train.learning_rate"
        raise JobError(f"{path} is not a {kind} file. It should have keys such as {keys}.")
    return {str(key): value for key, value in mapping.items()}


def parse(content: str | bytes, source: str) -> Any:
    from ruamel.yaml.error import MarkedYAMLError, YAMLError

    try:
        _check_limits(content, source)
        return _yaml().load(content)
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = (
            "Give each key once, use plain spaces (no tabs or no-break spaces), and quote text with ':', '{' or '\\'."
        )
        raise JobError(f"{source}{line}: {without_credentials(str(error.problem))}. {advice}") from None
    except YAMLError as error:
        raise JobError(f"{source} is not readable text ({str(error).splitlines()[0]}). Save it as UTF-8.") from None
    except (ValueError, TypeError, KeyError, AssertionError) as error:  # from dates, tags and keys that are mappings
        raise JobError(f"{source} has a value that YAML cannot read ({error}). Put it in quotes.") from None


def dump(mapping: dict[str, Any]) -> str:
    yaml = _yaml()
    text = io.StringIO()
    yaml.default_flow_style = False
    yaml.width = 2**20
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(mapping, text)
    return text.getvalue()


def dump_job(sections: dict[str, Any]) -> str:
    """Returns the text of a job file. A job that could not be read back is refused now, before any training."""
    text = _JOB_HEADER + dump(sections)
    if len(text.encode()) > WRITTEN.file_bytes:
        raise JobError(f"the job is over {WRITTEN.file_bytes // 1024} KiB as a file. Keep data in files of its own.")
    _check_limits(text, "the job")
    return text


def _yaml() -> Any:
    from ruamel.yaml import YAML  # the engine runs without it

    return YAML(typ="safe", pure=True)


def _check_limits(content: str | bytes, source: str) -> None:
    """Measures the document as it would be with its aliases written out, without writing them out."""
    from ruamel.yaml import events

    anchored: dict[str | None, tuple[int, int]] = {}  # anchor -> values, levels
    unfinished: list[tuple[str | None, int]] = []  # anchor, values seen before it
    deepest = [0]  # of the document and of each unfinished collection
    values = 0
    most = _limits_of(content).values
    for event in _yaml().parse(content):
        count, levels = 1, 0
        if isinstance(event, events.CollectionStartEvent):
            anchored[event.anchor] = (most, 0)  # an alias inside its own anchor never ends
            unfinished.append((event.anchor, values))
            deepest.append(0)
        elif isinstance(event, events.CollectionEndEvent):
            anchor, before = unfinished.pop()
            count, levels = 0, deepest.pop() + 1
            anchored[anchor] = (values - before, levels)
        elif isinstance(event, events.AliasEvent):
            count, levels = anchored.get(event.anchor, (1, 0))
        values += count
        deepest[-1] = max(deepest[-1], levels)
        if values > most or len(unfinished) + levels > MAX_DEPTH:
            raise JobError(
                f"{source} has more than {most:,} values or {MAX_DEPTH} levels, with aliases written out. "
                "Keep data in files of its own."
            )

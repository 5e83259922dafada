"""A JSON Schema of the job file, for editors."""

from typing import Any

from orchestrator.spec.job import Job

_TEXT = {"type": "string"}
_WITH_A_SHORT_FORM = ("TaskSpec", "AdapterSpec", "OptimizerSpec", "TrackerSpec")


def job_schema() -> dict[str, Any]:
    """Returns pydantic's schema, with what only a file may leave out, and with short forms such as `adapter: lora`."""
    schema = Job.model_json_schema()
    sections = schema["$defs"]
    schema["required"].remove("output")
    del sections["Output"]["required"], sections["AdapterSpec"]["required"]
    for name in _WITH_A_SHORT_FORM:
        sections[name] = {"anyOf": [sections[name]["properties"]["type"], sections[name]]}
    sections["SourceSpec"] = {"anyOf": [_TEXT, sections["SourceSpec"]]}
    schema["properties"]["imports"] = {"anyOf": [_TEXT, schema["properties"]["imports"]]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}

"""JSON files that carry their format's version."""

import json
from typing import Any, Self

from pydantic import BaseModel

from orchestrator.spec.errors import JobError
from orchestrator.spec.json_text import to_json
from orchestrator.storage.location import Location

FORMAT = 1


class Stored(BaseModel):
    """The base of every JSON file that we store."""

    format: int = FORMAT

    @classmethod
    def read(cls, file: Location) -> Self:
        """Raises ValueError for a file that is damaged or of another kind."""
        return cls.model_validate(stored_content(file))

    def write(self, file: Location) -> None:
        file.write(to_json(self, indent=2) + "\n")


def stored_content(file: Location) -> dict[str, Any]:
    """Returns the JSON as it was stored, without the defaults of fields that were added since."""
    content = json.loads(file.read())
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise ValueError("it names no format")
    version = content["format"]
    if version > FORMAT:
        raise JobError(f"{file} is in format {version}, and this release reads up to {FORMAT}. Upgrade orchestrator.")
    return content

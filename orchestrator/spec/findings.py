"""What is found in a job's data before training. `check` prints it, and a run keeps it."""

from pydantic import BaseModel

from orchestrator.spec.events import Notice


class Bar(BaseModel):
    """One bar of the histogram: the examples with from `shortest` to `longest` tokens, before truncation."""

    shortest: int
    longest: int
    examples: int


class Segment(BaseModel):
    """A piece of an example's text, with its side of the loss mask."""

    text: str
    trained: bool


class ShownExample(BaseModel):
    place: str
    segments: list[Segment]


class SetFindings(BaseModel):
    rows: int
    """Rows read; in a text file, lines. Those of an evaluation fraction are counted with the training set."""
    examples: int
    tokens: int
    trained_tokens: int
    truncated: int
    """Rows that `max_length` cuts."""
    dropped: int
    """Rows that give no example."""


class SourceFindings(SetFindings):
    name: str
    layouts: list[str]
    examples_in_epoch: int
    """After weights and the evaluation fraction."""


class EvalFindings(SetFindings):
    also_in_training: int


class Findings(SetFindings):
    """What `check` returns. The figures at the top are those of the training set."""

    labels: dict[str, int] | None = None
    """Rows of each label; for `multiple_choice`, of each right choice's index; for `kto`, good and bad answers."""
    steps: int
    max_length: int
    """The job's or, where that is left out, the model's positions or else the length of the longest example."""
    histogram: list[Bar]
    duplicates: int
    """Training rows that repeat an earlier one."""
    unknown_token_rate: float
    common_prefix_rate: float = 0.0
    """The share of a step's tokens that repeat the beginning of another of its sequences, going by the first steps."""
    sources: list[SourceFindings]
    evals: dict[str, EvalFindings]
    shown_examples: list[ShownExample]
    notices: list[Notice]

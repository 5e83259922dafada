"""The `regression` task: a head learns to give each text a number."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from orchestrator.data.columns import first_of
from orchestrator.data.encoding import Encoder
from orchestrator.data.layouts.records import LayoutRules, Scored
from orchestrator.data.layouts.scored import SCORE_NAMES, scored_text
from orchestrator.data.numbers import number_in
from orchestrator.data.rows import Cells, Row, RowError
from orchestrator.data.sources import Source
from orchestrator.data.tally import Tally
from orchestrator.spec.errors import DataError
from orchestrator.spec.events import Listener, Notice
from orchestrator.spec.findings import Segment
from orchestrator.spec.job import Job
from orchestrator.spec.task_keys import RegressionKeys
from orchestrator.tasks.census import census
from orchestrator.tasks.definition import TaskDefinition
from orchestrator.tasks.encoders import ModelInputs
from orchestrator.tasks.encoders.whole_texts import LabelledTexts
from orchestrator.tasks.guessing import Columns, Guess
from orchestrator.tasks.input_columns import text_template

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

    from orchestrator.tasks.base import Objective

_DEVIATIONS_WITHOUT_OFFSET = 5  # a head soon learns a mean that is no further from 0
_FAR_OUT = 20  # interquartile ranges from the median


class _ScoreEncoder(LabelledTexts):
    target_field = pa.field("label", pa.float64())

    def target(self, row: Row, record: Scored, tally: Tally) -> float:
        return record.score


class Regression(TaskDefinition):
    layout = LayoutRules("regression", scored_text)

    def encoder(self, job: Job, inputs: ModelInputs) -> Encoder:
        return _ScoreEncoder(inputs, job.data)

    def objective(self, job: Job, config: "PreTrainedConfig", packing: bool) -> "Objective":
        from orchestrator.tasks.regression.objective import RegressionObjective

        assert job.task_kind.head
        return RegressionObjective(job.task_kind.head, config, packing)

    def settle(self, job: Job, sources: Callable[[], Sequence[Source]], emit: Listener) -> Job:
        keys = job.task.read(RegressionKeys)
        if keys.scale is not None and keys.offset is not None:
            return job
        scores = census(job, sources(), lambda record: [record.score], emit)
        if scores.min() == scores.max():
            raise DataError(
                f"every training row has the score {scores[0]:g}, so there is nothing to learn. Check data.label. If "
                "the file is sorted by score and has a limit, add sample: true."
            )
        mean, deviation = float(scores.mean()), float(scores.std())
        scale = keys.scale or 2.0 ** round(math.log2(deviation))  # multiplying by a power of two rounds nothing
        offset = keys.offset
        if offset is None:
            offset = scale * round(mean / scale) if abs(mean) > _DEVIATIONS_WITHOUT_OFFSET * deviation else 0.0
        _describe(scores, scale, offset, emit)
        return job.with_task_keys(scale=scale, offset=offset)

    def segments(self, job: Job, tokenizer: "PreTrainedTokenizerBase", example: dict[str, Any]) -> list[Segment]:
        return [
            Segment(text=f"{tokenizer.decode(example['input_ids'])} ", trained=False),
            Segment(text=f"{example['label']:.10g}", trained=True),
        ]

    def guesses(self, columns: Columns) -> Iterator[Guess]:
        label = columns.label or first_of(columns.names, *SCORE_NAMES)
        if label and (text := text_template(columns, label)):
            has_fractions = any(_has_fraction(row.get(label)) for row in columns.rows)
            # Whole numbers in a column of labels are more often classes, and many documents come with a score.
            yield Guess(25 if has_fractions and columns.label else -1, {"text": text, "label": label})

    def prediction(self, job: Job, record: Any, outputs: list[float]) -> Cells:
        return {"prediction": outputs[0]}


def _has_fraction(cell: Any) -> bool:
    try:
        return not number_in(cell, "label").is_integer()
    except RowError:
        return False


def _describe(scores: np.ndarray, scale: float, offset: float, emit: Listener) -> None:
    message = (
        f"Scores go from {scores.min():g} to {scores.max():g}, with a mean of {scores.mean():g}. They are learned in "
        f"units of {scale:g}; mse and predictions are on their own scale."
    )
    if offset:
        message += f" Outside this tool, add {offset:.10g}, the saved config's label_offset, to the model's output."
    emit(Notice(message=message))
    if len(scores) > 3 and scores[-1] > scores[:-1].max() and np.isclose(scores[-1], scores[:-1].sum(), atol=0):
        message = (
            f"The last score, {scores[-1]:g}, is the sum of all others. If that row is a table's total, remove it."
        )
        emit(Notice(message=message, warning=True))
    lower, median, upper = np.quantile(scores, [0.25, 0.5, 0.75])
    furthest = scores[np.abs(scores - median).argmax()]
    if abs(furthest - median) > _FAR_OUT * (upper - lower) > 0:
        message = (
            f"The score {furthest:g} is far from most, which lie between {lower:g} and {upper:g}. Such rows outweigh "
            "the others. Correct or remove them, or learn the scores' logarithms."
        )
        emit(Notice(message=message, warning=True))


DEFINITION = Regression()

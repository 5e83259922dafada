"""The `kto` task: each answer is marked as good or bad, and the model learns from both kinds."""

from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from orchestrator.data.cache import Cache, Entry
from orchestrator.data.columns import find_column
from orchestrator.data.encoding import Encoder
from orchestrator.data.layouts import Layouts
from orchestrator.data.layouts.judged import judged
from orchestrator.data.layouts.records import LayoutRules
from orchestrator.data.rows import Row, RowError
from orchestrator.data.sources import Source
from orchestrator.data.tally import Tally
from orchestrator.spec.events import Listener, Notice
from orchestrator.spec.findings import Segment
from orchestrator.spec.job import Job
from orchestrator.spec.task_keys import KtoKeys
from orchestrator.tasks.census import census
from orchestrator.tasks.definition import TaskDefinition
from orchestrator.tasks.encoders import ModelInputs, supervised_encoder
from orchestrator.tasks.encoders.answers import AnswersEncoder
from orchestrator.tasks.guessing import Columns, Guess
from orchestrator.tasks.segments import token_segments

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

    from orchestrator.tasks.base import Objective


class Kto(TaskDefinition):
    layout = LayoutRules("kto", judged)

    def encoder(self, job: Job, inputs: ModelInputs) -> Encoder:
        return AnswersEncoder(supervised_encoder(job, inputs), self.layout.name)

    def objective(self, job: Job, config: "PreTrainedConfig", packing: bool) -> "Objective":
        from orchestrator.tasks.kto.objective import KtoObjective

        return KtoObjective(job.task.read(KtoKeys), config, packing)

    def settle(self, job: Job, sources: Callable[[], Sequence[Source]], emit: Listener) -> Job:
        """The paper advises weights under which both kinds of answer count about the same."""
        keys = job.task.read(KtoKeys)
        desirable, undesirable = keys.desirable_weight, keys.undesirable_weight
        if not (desirable or undesirable):
            are_good = census(job, sources(), attrgetter("are_good"), emit)
            good = int(are_good.sum())
            bad = len(are_good) - good
            if good and bad:
                desirable, undesirable = (round(max(good, bad) / count, 2) for count in (good, bad))
            if desirable != undesirable:
                message = f"{good:,} answers are good and {bad:,} bad, so they weigh {desirable:g} and {undesirable:g}."
                emit(Notice(message=message))
        return job.with_task_keys(desirable_weight=desirable or 1.0, undesirable_weight=undesirable or 1.0)

    def review(
        self, job: Job, sources: Sequence[Source], tallies: Sequence[Tally], train: Entry, cache: Cache
    ) -> Iterator[str]:
        kinds = Tally.sum(tallies).labels
        if len(kinds) == 1:
            yield f"All answers are {next(iter(kinds))}, and kto learns best from both kinds. Check data.label."

    def segments(self, job: Job, tokenizer: "PreTrainedTokenizerBase", example: dict[str, Any]) -> list[Segment]:
        verdict = "good" if example["label"] else "bad"
        return [*token_segments(tokenizer, example), Segment(text=f"\n({verdict})", trained=False)]

    def guesses(self, columns: Columns) -> Iterator[Guess]:
        if not columns.fit(self.layout):
            return
        if find_column("chosen", columns.names):
            yield Guess(100, {})
        else:  # a chat's label may be a topic, and rows that are all good are for sft
            yield Guess(105 if self._has_both_kinds(columns) else -1, {})

    def _has_both_kinds(self, columns: Columns) -> bool:
        try:
            records: list[Any] = Layouts(self.layout, {}).records(
                [Row((0, 0), row, 0) for row in columns.rows], Tally()
            )
        except RowError:
            return False
        return len({record.are_good for record in records}) > 1


DEFINITION = Kto()

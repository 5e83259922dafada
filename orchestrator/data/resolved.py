"""A job with nothing left open. It is all that the planner, the supervisor and the engine accept."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from orchestrator.data.examples import EncodedData, Examples, Sizes
from orchestrator.data.local_shards import local_copy
from orchestrator.spec.job import Job


@dataclass(frozen=True)
class ResolvedJob:
    """`runtime.resolve` makes one from the job that a user wrote."""

    job: Job
    """Its defaults are written out, and its precision, labels and model revision are settled."""
    data: EncodedData | None
    """None only where `plan` answers for data that it cannot read."""
    given_sizes: Sequence[Sizes] = ()
    """The sizes of the training set and then of each evaluation set, where they are not to be read from `data`."""

    def __post_init__(self) -> None:
        assert self.job.train.precision != "auto" and self.job.train.learning_rate, "the job is not resolved"

    @property
    def sizes(self) -> Sizes:
        """The lengths of the training examples."""
        return self._all_sizes[0]

    @property
    def eval_sizes(self) -> Sequence[Sizes]:
        return self._all_sizes[1:]

    @property
    def encoded(self) -> EncodedData:
        """The data, for those who cannot do without it."""
        assert self.data, "a job without data can only be planned"
        return self.data

    @cached_property
    def _all_sizes(self) -> Sequence[Sizes]:
        if self.given_sizes:
            return self.given_sizes
        local = local_copy(self.encoded)
        return [Examples(encoded.shards).sizes for encoded in (local.train, *local.evals.values())]

    def with_job(self, job: Job) -> "ResolvedJob":
        """Gives a variant of the job on the same examples, as the planner tries them."""
        return replace(self, job=job, given_sizes=self._all_sizes)

    def for_workers(self) -> "ResolvedJob":
        """Gives a copy that is small enough to send: it has neither sizes nor rows that were given in memory."""
        return ResolvedJob(self.job.without_rows(), self.data)

    def on_this_node(self) -> "ResolvedJob":
        """Gives a copy whose shards are local files."""
        return replace(self, data=local_copy(self.encoded))

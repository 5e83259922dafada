"""The training loop: one for every task and backend."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import lru_cache, partial

from orchestrator.data.batches import real_tokens, step_batch
from orchestrator.data.cache import cache_path, key_of
from orchestrator.data.examples import Examples
from orchestrator.engine.assignment import Assignment
from orchestrator.engine.checkpointing import ShareWriter, restore
from orchestrator.engine.compiling import compile_layers
from orchestrator.engine.dry_run import dry_run
from orchestrator.engine.evaluation import Evaluator
from orchestrator.engine.memory import MemoryMeter
from orchestrator.engine.optimizer import count_step, fresh_progress, learning_rate
from orchestrator.engine.profiling import profiling
from orchestrator.engine.references import add_references
from orchestrator.engine.room import lacks_room, wait_for_room
from orchestrator.engine.step import Part, TrainStep
from orchestrator.spec.errors import RunError
from orchestrator.spec.events import (
    Evaluated,
    Listener,
    Moment,
    Notice,
    Phase,
    Progress,
    ShareWritten,
    Stepped,
    StopFailed,
    StoppedEarly,
)
from orchestrator.spec.goals import goal_of
from orchestrator.spec.scores import by_merit, evaluations_since_best
from orchestrator.spec.units import parse_seconds
from orchestrator.storage.checkpoints import Checkpoint
from orchestrator.storage.location import Location
from orchestrator.storage.run_folder import RunFolder

MOST_SKIPS_IN_A_ROW = 10
_PAUSE_AFTER_FAILED_STOP = 10  # times as long as the try took, so that trying again slows training by a tenth at most


@dataclass(frozen=True)
class LoopHooks:
    """What the loop has to do with, besides learning."""

    emit: Listener
    stop_requested: Callable[[], bool]
    writer: ShareWriter
    meter: MemoryMeter
    evaluator: Evaluator


class Loop:
    def __init__(self, assignment: Assignment, train_step: TrainStep, around: LoopHooks) -> None:
        self._assignment, self._job, self._train_step, self._around = assignment, assignment.job, train_step, around
        self._examples = Examples(assignment.data.train.shards)
        self._eval_sets = {name: Examples(encoded.shards) for name, encoded in assignment.data.evals.items()}
        self._steps = self._job.train.total_steps(len(self._examples))
        self._progress = fresh_progress(self._job.train)
        self._goal, self._costs = goal_of(self._job), dict(assignment.earlier_costs)
        self._prepared = lru_cache(maxsize=1)(self._parts_of)
        self._latest: Evaluated | None = None
        self._checkpointed_at = self._may_stop_at = time.monotonic()
        self._last_share: Future[ShareWritten] | None = None
        self._best_shares: list[Future[ShareWritten]] = []
        """This rank's share of each checkpoint that was the best in its time, oldest first."""

    def run(self) -> bool:
        """False if it stopped, on request, before the last step."""
        self._prepare()
        folder, started = RunFolder(self._job.output.path), time.monotonic()
        file = folder.profile_of(self._train_step.ranks.rank) if self._assignment.profile else None
        with profiling(file, self._steps - self._progress.step, self._around.emit) as after_step:
            if not self._train(after_step):
                return False
        if self._progress.step < self._steps:
            self._around.emit(StoppedEarly(step=self._progress.step))
        self._evaluate("after", self._progress.step)
        if self._job.train.early_stopping and evaluations_since_best(self._costs):
            self._go_back_to_best()
        if lacks_room(self._train_step, folder.location) and self._has_unsaved_steps():
            seconds = time.monotonic() - started
            wait_for_room(self._train_step, folder.location, seconds, self._around.stop_requested, self._around.emit)
        return True

    def _train(self, after_step: Callable[[], None]) -> bool:
        while self._progress.step < self._steps and not self._has_stalled():
            self._run_step()
            after_step()
            last = self._progress.step == self._steps
            evaluates = not last and self._is_due(self._job.output.eval_every)
            best = evaluates and self._evaluate("during", self._progress.step)
            last = last or self._has_stalled()
            wants_to_stop = self._around.stop_requested() and time.monotonic() >= self._may_stop_at
            stop, due = self._agree(wants_to_stop, self._is_due(self._job.output.checkpoint_every))
            if (last or best or stop or due) and self._checkpoint(is_best=best, to_stop=stop and not last):
                return False
        return True

    def _checkpoint(self, is_best: bool, to_stop: bool) -> bool:
        """Writes a checkpoint, and tells whether to stop. Without the checkpoint a stop would lose steps."""
        started, writer = time.monotonic(), self._around.writer
        share = self._last_share = writer.write(self._train_step.backend, self._progress)
        self._checkpointed_at = time.monotonic()
        if is_best:
            self._best_shares.append(share)
        if not to_stop:
            return False
        if writer.checkpoint_of(share):
            return True
        self._may_stop_at = time.monotonic() + _PAUSE_AFTER_FAILED_STOP * (time.monotonic() - started)
        self._around.emit(StopFailed(step=self._progress.step))
        return False

    def _has_unsaved_steps(self) -> bool:
        return self._last_share is not None and self._around.writer.checkpoint_of(self._last_share) is None

    def _go_back_to_best(self) -> None:
        """Loads the best weights that are in storage, unless the last ones are better than those."""
        written = filter(None, map(self._around.writer.checkpoint_of, reversed(self._best_shares)))
        checkpoint, ranking = next(written, self._assignment.earlier_best), by_merit(self._costs)
        step = self._progress.step
        if checkpoint and ranking.index(checkpoint.step) < ranking.index(step):
            step = checkpoint.step
            self._restore(checkpoint)
            self._evaluate("best", step)
        if step != ranking[0]:
            message = f"The best step, {ranking[0]}, has no checkpoint, so the model gets the weights of step {step}."
            self._around.emit(Notice(message=message, warning=True))

    def _restore(self, checkpoint: Checkpoint) -> Progress:
        self._around.emit(Phase(title=f"Reading the checkpoint of step {checkpoint.step}"))
        return restore(self._train_step.backend, checkpoint)

    def _prepare(self) -> None:
        emit = self._around.emit
        if self._train_step.plan.compile:
            compile_layers(self._job, self._train_step, self._examples, emit)
        emit(Phase(title="Trying the largest micro-batch"))
        dry_run(self._job, self._train_step, self._examples, emit)
        if self._job.task.type == "dpo":
            self._add_references()
        best = self._assignment.earlier_best
        if best and self._eval_sets and best.step not in self._costs:  # the evaluation data has changed since
            self._restore(best)
            self._evaluate("during", best.step)
        if checkpoint := self._assignment.resume_from:
            restored = self._restore(checkpoint)
            if self._job.train.precision != "fp16" or restored.loss_scale == 1:  # it may come from another run
                restored.loss_scale, restored.steady_steps = self._progress.loss_scale, 0
            self._progress = restored
        if self._assignment.evaluate_first:
            self._evaluate("before", self._progress.step)
        self._checkpointed_at = time.monotonic()

    def _add_references(self) -> None:
        data, key, train = self._assignment.data, self._assignment.reference_key, self._job.train
        first_epoch = range(1, 1 + min(self._steps, train.steps_per_epoch(len(self._examples))))
        trained_on = [index for step in first_epoch for index in step_batch(train, len(self._examples), step)]
        sets = [(it, data.evals[name], range(len(it))) for name, it in self._eval_sets.items()]
        for examples, encoded, needed in [(self._examples, data.train, trained_on), *sets]:
            file = Location(cache_path(self._job)) / f"{key_of(key, encoded.digest)}.reference.npy" if key else None
            add_references(self._train_step, examples, needed, file, self._around.emit)

    def _run_step(self) -> None:
        train, step, started = self._job.train, self._progress.step + 1, time.perf_counter()
        indices = step_batch(train, len(self._examples), step)
        rate = learning_rate(train, step, self._steps)
        prepare_next = partial(self._prepared, step + 1)
        loss, norm = self._train_step.step(self._prepared(step), rate, self._progress, train.seed, prepare_next)
        count_step(self._progress, train, applied=math.isfinite(norm))
        self._around.emit(
            Stepped(
                step=step,
                steps=self._steps,
                loss=loss,
                grad_norm=norm,
                learning_rate=rate,
                tokens=real_tokens(indices, self._examples.sizes),
                seconds=time.perf_counter() - started,
                peak_memory_bytes=self._train_step.ranks.largest(self._around.meter.peak_bytes()),
                skipped=not math.isfinite(norm),
            )
        )
        if self._progress.skips_in_a_row >= min(MOST_SKIPS_IN_A_ROW, self._steps):
            raise RunError(_divergence(step, self._progress.skips_in_a_row, loss, train.precision))

    def _parts_of(self, step: int) -> list[Part]:
        return self._train_step.prepare(step_batch(self._job.train, len(self._examples), step), self._examples)

    def _evaluate(self, moment: Moment, step: int) -> bool:
        """Evaluates the loaded weights, which are those of `step`. Tells whether training has never been better."""
        if not self._eval_sets:
            return False
        if not (self._latest and self._latest.step == step):
            also_trained = self._assignment.data.also_trained
            self._latest = self._around.evaluator.evaluate(self._eval_sets, step, moment, also_trained)
        self._around.emit(self._latest.model_copy(update={"moment": moment}))
        if moment in ("during", "after"):
            self._costs[step] = self._goal.cost(self._latest)
        return not evaluations_since_best(self._costs)

    def _has_stalled(self) -> bool:
        return evaluations_since_best(self._costs) >= (self._job.train.early_stopping or math.inf)

    def _is_due(self, interval: int | str | None) -> bool:
        if isinstance(interval, str):
            return time.monotonic() - self._checkpointed_at >= parse_seconds(interval)
        return interval is not None and self._progress.step % interval == 0

    def _agree(self, *wishes: bool) -> list[bool]:
        """What one rank wishes, all do: clocks and requests reach them at different steps."""
        return self._train_step.ranks.gather_numbers(wishes).any(dim=0).tolist()


def _divergence(step: int, skips: int, loss: float, precision: str) -> str:
    what = "gradient" if math.isfinite(loss) else "loss"
    remedy = "Lower train.learning_rate, and check that the model's weights are finite."
    if precision == "fp16":
        remedy = "The model probably overflows in fp16: set train.precision to bf16 or fp32."
    return f"the {what} was not finite in {skips} steps in a row, up to step {step}; none was applied. {remedy}"

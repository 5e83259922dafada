"""The driver's book of a sweep's trials. It is written at every change, and is all that a restart needs."""

from typing import Any

from orchestrator.cluster.ray.search_algorithms import asha
from orchestrator.cluster.ray.tuner import Ended, Scored
from orchestrator.commands.sweep.request import SweepRequest
from orchestrator.commands.sweep.space import describe_point
from orchestrator.commands.sweep.suggesters import suggester_for
from orchestrator.commands.sweep.trial_run import WORST, Proposal, value_of
from orchestrator.spec.events import Event, LibraryLog, Listener, Notice, Phase, Recovered, Stepped
from orchestrator.storage.retry import with_retries
from orchestrator.storage.run_folder import RunFolder
from orchestrator.storage.sweep import Record, Trial


class Trials:
    def __init__(self, request: SweepRequest, record: Record, emit: Listener) -> None:
        self._request = request
        self._record = record
        self._emit = emit
        self._suggester = suggester_for(request, len(record.trials))
        self._settled = [trial for trial in record.trials if trial.is_settled]
        self._waiting = [trial for trial in record.trials if not trial.is_settled]
        self._total = max(len(request.points) or request.trials, len(record.trials))
        if self._total < request.trials:
            emit(Notice(message=f"The space has only {self._total} different points for {request.trials} trials."))
        self._done = dict.fromkeys((trial.number for trial in self._settled), 1.0)
        self._ends: dict[int, Ended] = {}
        for trial in self._settled:
            self._suggester.learn(trial)

    @property
    def left(self) -> int:
        return self._total - len(self._settled)

    def asha(self) -> Any:
        """Gives Ray Tune's scheduler, which knows the trials of earlier starts too."""
        return asha(trial.scores for trial in self._settled)

    def propose(self) -> Proposal | None:
        if self._waiting:
            trial = self._waiting.pop(0)
        elif len(self._record.trials) < self._total:
            number = len(self._record.trials) + 1
            trial = Trial(number=number, overrides=self._suggester.suggest(number))
            self._record.trials.append(trial)
        else:
            return None
        trial.status = "unfinished"
        trial.error = None
        self._save()
        self._emit(Notice(message=f"Trial {trial.number} of {self._total}: {describe_point(trial.overrides)}"))
        return Proposal(trial.number, trial.overrides, self._request.folder.trial_path(trial.number))

    def hear(self, proposal: Proposal, event: Event) -> None:
        trial = self._record.trials[proposal.number - 1]
        match event:
            case Stepped():
                trial.steps = event.step
                self._done[trial.number] = event.step / event.steps
                self._emit(Phase(title="Trials", done=int(100 * sum(self._done.values())), total=100 * self._total))
            case Scored():
                trial.scores[event.percent_done] = event.value
                trial.value = self._value_of_cost(event.value)
                self._save()
            case Notice():
                self._emit(Notice(message=f"Trial {trial.number}: {event.message}", warning=True))
            case Recovered():
                self._emit(Notice(message=f"Trial {trial.number} recovers after step {event.step}: {event.cause}."))
            case LibraryLog():
                self._emit(event)
            case Ended():
                self._ends[trial.number] = event

    def _value_of_cost(self, cost: float) -> float | None:
        if cost == WORST:
            return None
        return -cost if self._record.higher_is_better else cost

    def conclude(self, proposal: Proposal, lost: bool) -> None:
        trial = self._record.trials[proposal.number - 1]
        end = self._ends.pop(proposal.number, None)
        if end and end.failure:
            self._fail(trial, end.failure.message)
        elif lost:
            self._fail(trial, "its process was lost")
        elif end:
            trial.status = "finished"
            summary = with_retries(RunFolder(proposal.path).summary)
            if summary.eval:
                trial.steps = summary.steps
                trial.value = value_of(self._request.metric, summary.eval)
            self._announce(trial, "finished")
        else:
            trial.status = "pruned"
            self._announce(trial, f"was stopped by ASHA after step {trial.steps}")
        self._done[trial.number] = 1.0
        self._suggester.learn(trial)
        self._save()

    def _fail(self, trial: Trial, error: str) -> None:
        trial.status = "failed"
        trial.error = error
        self._emit(Notice(message=f"Trial {trial.number} failed: {error}", warning=True))

    def _announce(self, trial: Trial, ending: str) -> None:
        value = "not finite" if trial.value is None else f"{trial.value:.4f}"
        self._emit(Notice(message=f"Trial {trial.number} {ending}: {self._request.metric} {value}"))

    def _save(self) -> None:
        with_retries(lambda: self._record.write(self._request.folder.record_file))

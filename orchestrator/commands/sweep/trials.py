"""The driver's book of a sweep's trials. It is written at every change, and is all that a restart needs."""

from types import SimpleNamespace

from ray.tune.schedulers import ASHAScheduler

from orchestrator.cluster.ray.tuner import Ended, Scored
from orchestrator.commands.sweep.request import SweepRequest
from orchestrator.commands.sweep.space import describe_point
from orchestrator.commands.sweep.suggesters import suggester_for
from orchestrator.commands.sweep.trial_run import WORST, Proposal, value_of
from orchestrator.spec.events import Event, LibraryLog, Listener, Notice, Phase, Recovered, Stepped
from orchestrator.storage.retry import with_retries
from orchestrator.storage.run_folder import RunFolder
from orchestrator.storage.sweep import Record, Trial

_FIRST_RUNG_PERCENT = 25  # earlier, a warm-up would decide


class Trials:
    def __init__(self, request: SweepRequest, record: Record, emit: Listener) -> None:
        self._request, self._record, self._emit = request, record, emit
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

    def asha(self) -> ASHAScheduler:
        """It stops the worse half at a quarter of the steps, and again at half. It is told of earlier starts."""
        scheduler = ASHAScheduler(
            "percent_done", "value", "min", max_t=100, grace_period=_FIRST_RUNG_PERCENT, reduction_factor=2
        )
        for trial in self._settled:
            earlier = SimpleNamespace(trial_id=f"earlier-{trial.number}")
            scheduler.on_trial_add(None, earlier)
            for percent_done, value in trial.scores.items():
                scheduler.on_trial_result(None, earlier, {"percent_done": percent_done, "value": value})
        return scheduler

    def propose(self) -> Proposal | None:
        if self._waiting:
            trial = self._waiting.pop(0)
        elif (number := len(self._record.trials) + 1) <= self._total:
            self._record.trials.append(trial := Trial(number=number, overrides=self._suggester.suggest(number)))
        else:
            return None
        trial.status, trial.error = "unfinished", None
        self._save()
        self._emit(Notice(message=f"Trial {trial.number} of {self._total}: {describe_point(trial.overrides)}"))
        return Proposal(trial.number, trial.overrides, self._request.folder.trial_path(trial.number))

    def hear(self, proposal: Proposal, event: Event) -> None:
        trial = self._record.trials[proposal.number - 1]
        match event:
            case Stepped():
                trial.steps, self._done[trial.number] = event.step, event.step / event.steps
                self._emit(Phase(title="Trials", done=int(100 * sum(self._done.values())), total=100 * self._total))
            case Scored():
                trial.scores[event.percent_done] = cost = event.value
                trial.value = None if cost == WORST else -cost if self._record.higher_is_better else cost
                self._save()
            case Notice():
                self._emit(Notice(message=f"Trial {trial.number}: {event.message}", warning=True))
            case Recovered():
                self._emit(Notice(message=f"Trial {trial.number} recovers after step {event.step}: {event.cause}."))
            case LibraryLog():
                self._emit(event)
            case Ended():
                self._ends[trial.number] = event

    def conclude(self, proposal: Proposal, lost: bool) -> None:
        trial, end = self._record.trials[proposal.number - 1], self._ends.pop(proposal.number, None)
        if lost or (end and end.failure):
            trial.status, trial.error = "failed", end.failure.message if end and end.failure else "its process was lost"
            self._emit(Notice(message=f"Trial {trial.number} failed: {trial.error}", warning=True))
        else:
            trial.status = "finished" if end else "pruned"
            if end and (summary := with_retries(RunFolder(proposal.path).summary)).eval:
                trial.steps, trial.value = summary.steps, value_of(self._request.metric, summary.eval)
            value = "not finite" if trial.value is None else f"{trial.value:.4f}"
            ending = "finished" if end else f"was stopped by ASHA after step {trial.steps}"
            self._emit(Notice(message=f"Trial {trial.number} {ending}: {self._request.metric} {value}"))
        self._done[trial.number] = 1.0
        self._suggester.learn(trial)
        self._save()

    def _save(self) -> None:
        with_retries(lambda: self._record.write(self._request.folder.record_file))

"""One evaluation: the loss as streamed sums, the task's scores, sample answers and the user's metrics."""

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from orchestrator.data.examples import Example, Examples
from orchestrator.engine.generation import MOST_NEW_TOKENS, written
from orchestrator.engine.step import Learner
from orchestrator.models.network import Network
from orchestrator.spec.errors import JobError
from orchestrator.spec.events import Evaluated, Listener, Notice, Phase, Sample
from orchestrator.spec.extensions import describe_fault, load_extensions
from orchestrator.spec.job import Job
from orchestrator.tasks.base import Labelling
from orchestrator.tasks.companions import answer_text

Moment = Literal["before", "during", "after"]


@contextmanager
def evaluating(network: Network) -> Iterator[None]:
    network.eval()
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):  # it would not repay a compilation of its own
        yield
    network.train()


class Assessment(NamedTuple):
    loss: float
    weight: int
    outcomes: np.ndarray
    """A row for each example, in their order; none if the task has no outcomes."""


def assess(learner: Learner, examples: Examples) -> Assessment:
    own_loss, own_outcomes = 0.0, []
    for indices, (loss, outcomes) in learner.results(learner.task.assess, range(len(examples)), examples):
        own_loss += loss.item()
        if outcomes is not None:
            own_outcomes.append((indices, outcomes.cpu().numpy()))
    shares = learner.ranks.gather_objects((own_loss, own_outcomes))
    parts = [part for _, share in shares for part in share]
    in_order = np.empty((len(examples), parts[0][1].shape[1]) if parts else (0, 0))
    for indices, rows in parts:
        in_order[indices] = rows
    weight = learner.task.weight(examples.sizes, range(len(examples)))
    return Assessment(sum(loss for loss, _ in shares) / weight, weight, in_order)


@dataclass(frozen=True)
class Examiner:
    job: Job
    learner: Learner
    tokenizer: PreTrainedTokenizerBase
    stops: Collection[int]
    emit: Listener

    def evaluate(self, sets: Mapping[str, Examples], step: int, moment: Moment) -> Evaluated:
        """Every rank gets the same result."""
        task, count = self.learner.task, self.job.output.eval_generate
        self.emit(Phase(title="Evaluating"))
        with evaluating(self.learner.backend.network):
            results = {name: assess(self.learner, examples) for name, examples in sets.items()}
            if isinstance(task, Labelling):
                answers = self._labelled(task, sets, results)
                scores = {}
            else:
                answers = self._written(next(iter(sets.values())), count) if count else []
                matches = [sample.answer.strip() == sample.expected.strip() for sample in answers]
                scores = {"exact_match": float(np.mean(matches))} if answers else {}
        losses, weights, outcomes = zip(*results.values(), strict=True)
        scores |= task.scores(np.concatenate(outcomes)) | self._users_scores(answers, must_work=moment == "before")
        each = {name: _numbers(task.scores(result.outcomes)) for name, result in results.items()}
        return Evaluated(
            step=step,
            moment=moment,
            loss=float(np.average(losses, weights=weights)),
            sets=dict(zip(sets, losses, strict=True)),
            samples=answers[:count],
            **scores | ({"set_scores": each} if len(sets) > 1 and any(each.values()) else {}),
        )

    def _written(self, examples: Examples, count: int) -> list[Sample]:
        self.emit(Phase(title="Writing sample answers"))
        pairs = [self.learner.task.prompt_and_answer(examples[index]) for index in range(min(count, len(examples)))]
        prompts = {index: prompt for index, (prompt, _) in enumerate(pairs)}
        new_tokens = min(MOST_NEW_TOKENS, 2 * max(len(answer) for _, answer in pairs))
        own = dict(written(self.learner, examples, prompts, new_tokens, self.stops))
        answers = {index: tokens for share in self.learner.ranks.gather_objects(own) for index, tokens in share.items()}
        return [
            Sample(
                prompt=self._text(prompt),
                expected=answer_text(self.tokenizer, expected, self.stops),
                answer=answer_text(self.tokenizer, answers[index], self.stops),
            )
            for index, (prompt, expected) in enumerate(pairs)
        ]

    def _labelled(self, task: Labelling, sets: Mapping[str, Examples], results: dict[str, Assessment]) -> list[Sample]:
        """All rows where the user has metrics, and otherwise only those that are shown."""
        most = None if load_extensions(self.job.imports).metrics else self.job.output.eval_generate

        def sample(example: Example, right: int, picked: int) -> Sample:
            given, labels = task.wording(example)
            expected, answer = (self._text(labels[number]).strip() for number in (right, picked))
            return Sample(prompt=self._text(given), expected=expected, answer=answer)

        return [
            sample(examples[index], *outcome)
            for name, examples in sets.items()
            for index, outcome in enumerate(results[name].outcomes[:most].astype(int))
        ]

    def _users_scores(self, answers: list[Sample], must_work: bool) -> dict[str, float]:
        """Once training has begun, a metric that fails costs only its own number."""
        scores, faults = {}, []
        for name, metric in load_extensions(self.job.imports).metrics.items() if answers else ():
            try:
                scores[name] = float(metric.compute([it.answer for it in answers], [it.expected for it in answers]))
            except Exception as error:
                scores[name] = math.nan
                faults.append(f"the metric '{name}' gave no number: {describe_fault(error, self.job.imports)}")
        scores, faults = self.learner.ranks.gather_objects((scores, faults))[0]
        if faults and must_work:
            raise JobError(faults[0])
        for fault in faults:
            self.emit(Notice(message=fault, warning=True))
        return scores

    def _text(self, tokens: Any) -> str:
        return tokens if isinstance(tokens, str) else self.tokenizer.decode(tokens, skip_special_tokens=True)


def _numbers(scores: dict[str, Any]) -> dict[str, float]:
    return {name: value for name, value in scores.items() if isinstance(value, float)}

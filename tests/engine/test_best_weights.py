"""Under every plan, early stopping saves the weights of the best step."""

import pytest

from orchestrator.spec.events import Evaluated
from tests.support.ranks import assign, train_all
from tests.support.reference import plain_loss
from tests.support.runs import OVERFITTING, UNLIKE
from tests.support.tiny import write_rows


def test_workers_go_back_to_the_best_weights_together(tiny_job, tiny_rows, tmp_path):
    rows = [*UNLIKE * 3, tiny_rows["train"][0]]  # the last is trained on, and leaves one worker nothing to score
    keys = {**OVERFITTING, "train.early_stopping": 2, "data.eval": write_rows(tmp_path / "eval.jsonl", rows)}
    outcomes = train_all({zero: assign(tiny_job(keys), workers=2, zero=zero) for zero in (0, 2, 3)})
    for outcome in outcomes.values():
        assert outcome.error is None
        *earlier, last, best = outcome.of(Evaluated)
        assert (best.moment, best.step) == ("best", last.step - 2) and best.loss < last.loss
        saved = f"{outcome.assignment.job.output.path}/model"
        assert [best.loss, plain_loss(saved, rows)] == pytest.approx([earlier[best.step].loss] * 2, rel=1e-5)
        assert best.overlap["scores_without"]["loss"] == pytest.approx(plain_loss(saved, UNLIKE), rel=1e-5)

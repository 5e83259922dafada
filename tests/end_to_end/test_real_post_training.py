"""The post-training jobs of jobs/, with real models on public data. With -s they print their held-out scores."""

import json
from pathlib import Path

import pandas
import pytest

import orchestrator
from orchestrator import Job

pytestmark = pytest.mark.slow

JOBS = Path(__file__).parents[2] / "jobs"
PAIRS = "data/preference_pairs/dpo_en_demo.json"


@pytest.fixture
def scores_of(tmp_path):
    def run(name, keys):
        job = Job.load(
            JOBS / f"{name}.yaml", {**keys, "output.path": tmp_path / f"run-{len(list(tmp_path.iterdir()))}"}
        )
        summary = orchestrator.run(job, ray=False, quiet=True).summary
        before, after = summary["eval_before"], summary["eval"]
        changes = [
            f"{key} {before[key]:.4f} to {value:.4f}" for key, value in after.items() if isinstance(value, float)
        ]
        examples = [it["examples"] for it in (summary["findings"], *summary["findings"]["evals"].values())]
        print(
            f"\n{job.task.type} {job.task.loss or ''}, {examples} examples, {summary['steps']} steps:",
            *changes,
            sep="; ",
        )
        return before, after

    return run


def assert_learns_to_rank(scores_of, name, file, keys):
    """It takes the rows with short prompts. Too few are held out to tell, so it is also asked about trained ones."""
    rows = [row for row in json.loads(file.read_text()) if prompt_characters(row) < 250]
    held_out, trained = rows[::3], [row for number, row in enumerate(rows) if number % 3]
    sets = [{"path": held_out, "name": "held out"}, {"path": trained[:16], "name": "trained"}]
    keys |= {"data.max_length": 128, "train.batch_size": 8, "train.learning_rate": 2e-4}
    before, after = (it["set_scores"] for it in scores_of(name, {"data.train": trained, "data.eval": sets, **keys}))
    print(len(held_out), "held out:", before, "to", after)
    assert after["trained"]["reward_margin"] > before["trained"]["reward_margin"]


def prompt_characters(row):
    turns = row.get("conversations") or row["messages"][:-1]
    return sum(len(turn.get("value") or turn["content"]) for turn in turns)


@pytest.mark.parametrize("loss", ["sigmoid", "ipo", "hinge", "simpo", "orpo"])
def test_preference_losses(shared, scores_of, loss):
    assert_learns_to_rank(scores_of, "preferences", shared / PAIRS, {"task.loss": loss})


def test_reward(shared, scores_of):
    assert_learns_to_rank(scores_of, "reward", shared / PAIRS, {})


def test_kto(shared, scores_of):
    assert_learns_to_rank(scores_of, "kto", shared / "data/chat_messages/kto_en_demo.json", {})


def test_regression(shared, scores_of):
    def frame(split, rows):
        texts, labels = (
            (shared / f"data/tweeteval_sentiment/{split}_{kind}.txt").read_text().removesuffix("\n").split("\n")
            for kind in ("text", "labels")
        )
        return pandas.DataFrame({"text": texts, "label": labels}).head(rows)

    held_out = frame("val", 500)
    _, after = scores_of("regression", {"data.train": frame("test", 2400), "data.eval": held_out})
    variance = held_out["label"].astype(float).var(ddof=0)
    print(f"always predicting the mean gives an mse of {variance:.4f}")
    assert after["mse"] < variance and after["spearman"] > 0.3


def test_distillation_beside_ordinary_training(shared, scores_of):
    keys = {"data.train": shared / "data/tiny_shakespeare/input.txt", "data.eval": 0.01, "train.steps": 20}
    keys |= {"data.max_length": 128}
    before, distilled = scores_of("distill", keys)
    scores_of("distill", keys | {"task": "text"})
    assert distilled["teacher_kl"] < before["teacher_kl"] and distilled["sft_loss"] < before["sft_loss"]

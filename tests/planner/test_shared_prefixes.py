"""The planner shares prefixes where that pays, and knows what it saves and what memory it takes."""

import random

import pytest

import orchestrator
from orchestrator import JobError
from orchestrator.cli.main import main
from tests.support.tiny import write_rows

_PREAMBLE = "Answer in as few letters as you can. " * 2


@pytest.fixture(scope="module")
def job_of(tiny_job, tmp_path_factory):
    """Each example has a first letter of its own, and 26 tokens in all after what `prompt` puts before them."""
    draw = random.Random(0)
    rows = [{"question": chr(65 + n) + "".join(draw.choices("abc", k=11)), "answer": "x" * 12} for n in range(24)]
    file = str(write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", rows))

    def job(prompt, overrides=None):
        keys = {"data.train": file, "data.eval": None, "data.prompt": prompt + "{question}=", "train.batch_size": 8}
        return tiny_job(keys | {"train.precision": "auto"} | (overrides or {}))

    return job


@pytest.mark.parametrize("machine", [{"gpu": "H100"}, {}])
def test_plan_and_check_say_what_a_common_prompt_saves(job_of, machine):
    job = job_of(_PREAMBLE)
    saved = 7 * len(_PREAMBLE) / (8 * (len(_PREAMBLE) + 26))
    answer = orchestrator.plan(job, **machine)
    assert answer.plan.share_prefixes and "cannot be traced" not in str(answer.notes)
    assert f"{'flash' if machine else 'fused'} attention over trees" in answer.kernels
    assert answer.tokens_saved == pytest.approx(saved) == orchestrator.check(job, quiet=True).common_prefix_rate
    assert answer.plan.micro_batch_tokens < 8 * (len(_PREAMBLE) + 26) / 2, "a larger budget would only take memory"


def test_the_commands_print_it(job_of, tmp_path, capsys):
    (file := tmp_path / "job.yaml").write_text(job_of(_PREAMBLE).model_dump_json(exclude_none=True))
    assert main(["check", str(file)]) == main(["plan", str(file), "--gpu", "H100"]) == 0
    printed = capsys.readouterr().out
    assert "Common prefixes: 65% of a step's tokens" in printed and "saves 65% of the tokens" in printed


def test_data_that_shares_next_to_nothing_is_left_alone_unless_the_key_is_set(job_of):
    assert not orchestrator.plan(job_of(">"), gpu="H100").plan.share_prefixes
    assert orchestrator.plan(job_of(">", {"plan.share_prefixes": True}), gpu="H100").plan.share_prefixes
    assert not orchestrator.plan(job_of(_PREAMBLE, {"plan.share_prefixes": False}), gpu="H100").plan.share_prefixes


@pytest.mark.parametrize(
    ("keys", "words"),
    [({"plan.packing": False}, "plan.packing is false"), ({"plan.sequence_parallel": 2}, "cannot be a tree")],
)
def test_keys_that_rule_it_out_are_named(job_of, keys, words):
    with pytest.raises(JobError, match=words):
        orchestrator.plan(job_of(_PREAMBLE, {"plan.share_prefixes": True, **keys}), gpu="H100", gpus=2)
    assert not orchestrator.plan(job_of(_PREAMBLE, keys), gpu="H100", gpus=2).plan.share_prefixes


def test_a_run_shares_counts_every_token_and_learns_and_answers_the_same(job_of, train):
    keys = {"data.eval": 0.25, "output.eval_generate": 2}
    shared, alone = (train(job_of(_PREAMBLE, keys | {"plan.share_prefixes": pin})) for pin in (None, False))
    assert shared.summary["plan"]["share_prefixes"]
    for key in ("loss", "grad_norm", "tokens"):
        assert [line[key] for line in shared.metrics] == pytest.approx([line[key] for line in alone.metrics], rel=1e-5)
    assert shared.summary["eval"]["samples"] == alone.summary["eval"]["samples"]
    for scores in (shared.summary["eval"], orchestrator.evaluate(shared, quiet=True)):
        assert scores["loss"] == pytest.approx(alone.summary["eval"]["loss"], rel=1e-5)

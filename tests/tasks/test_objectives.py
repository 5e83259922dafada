"""Every task keeps the rule, and resumes under another plan."""

import math
from dataclasses import replace

import pytest
import torch

from orchestrator import JobError
from orchestrator.spec.events import Evaluated, Phase
from tests.support.ranks import assign, checkpoint_of, train_all, train_here
from tests.support.reference import reference_curve
from tests.support.tasks import WEIGHTS, choice_scores, mean_loss_of, preference, t_few_losses
from tests.support.tiny import load_plain

LORA = {"type": "lora", "rank": 4}
CASES = {
    "classification-decoder": ("classification", "llama", {"adapter": LORA}),
    "classification-encoder": ("classification", "bert", {}),
    "classification-encoder-adapter": ("classification", "bert", {"adapter": LORA}),
    "classification-encoder-decoder": ("classification", "t5", {"adapter": "ia3"}),
    "multiple_choice-encoder-decoder": ("multiple_choice", "t5", {"adapter": "ia3"}),
    "multiple_choice-decoder": ("multiple_choice", "llama", {}),
    "multiple_choice-adafactor": ("multiple_choice", "t5", {"train.optimizer": "adafactor"}),
    "dpo-decoder": ("dpo", "llama", {"adapter": LORA}),
    "dpo-encoder-decoder": ("dpo", "t5", {}),
    "simpo": ("dpo", "llama", {"task.loss": "simpo", "task.sft_weight": 0.5}),
    **{loss: ("dpo", "llama", {"task.loss": loss, "adapter": LORA}) for loss in ("ipo", "hinge", "orpo")},
    "kto-decoder": ("kto", "llama", {"adapter": LORA}),
    "kto-encoder-decoder": ("kto", "t5", {}),
    "reward-decoder": ("reward", "llama", {"adapter": LORA}),
    "reward-encoder-decoder": ("reward", "t5", {"adapter": "ia3"}),
    "regression-decoder": ("regression", "llama", {}),
    "regression-encoder": ("regression", "bert", {"adapter": LORA}),
    "multi_label": ("multi_label", "llama", {"adapter": LORA}),
    "distill-decoder": ("distill", "llama", {"task.temperature": 2, "task.sft_weight": 0.25}),
    "distill-adapter": ("distill", "llama", {"adapter": LORA, "task.divergence": "reverse_kl"}),
    "distill-encoder-decoder": ("distill", "t5", {}),
    "focal": ("focal", "llama", {}),
}


@pytest.fixture(scope="module")
def sharded(task_job):
    def assignment(task, family, keys):
        job = task_job(task, {**keys, "output.checkpoint_every": 2}, family)
        zero, packing = 0 if "train.optimizer" in keys else 3, family == "llama" and task != "focal"
        return assign(job, workers=2, zero=zero, micro_batch=2, recompute=0.5, packing=packing, share_prefixes=packing)

    return train_all({name: assignment(*case) for name, case in CASES.items()})


@pytest.mark.parametrize("name", CASES)
def test_two_sharded_workers_learn_what_a_plain_loop_does(name, sharded, task_rows):
    job = sharded[name].assignment.job
    loss = mean_loss_of(job, task_rows["train"])
    assert sharded[name].curve == pytest.approx(reference_curve(job, task_rows["train"], loss), rel=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_one_plain_worker_resumes_on_the_same_curve_and_scores(name, sharded, tmp_path):
    first = sharded[name]
    job = first.assignment.job.replace({"output.path": tmp_path / "run"})
    resumed = train_here(replace(assign(job), resume_from=checkpoint_of(first, 2), evaluate_first=False))
    assert resumed.curve == pytest.approx(first.curve[2:4] + first.curve[6:], rel=1e-4)
    ours, theirs = (
        {key: value for key, value in each.of(Evaluated)[-1] if isinstance(value, float)} for each in (resumed, first)
    )
    assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-6)


def test_workers_that_share_each_sequence_learn_the_same(task_job, task_rows):
    long_context = {"packing": True, "sequence_parallel": 2, "mlp_chunk_tokens": 16, "recompute": 1.0}
    tasks = {"kto": 0, "reward": 2, "distill": 3}
    outcomes = train_all({task: assign(task_job(task), workers=2, zero=tasks[task], **long_context) for task in tasks})
    for outcome in outcomes.values():
        job, rows = outcome.assignment.job, task_rows["train"]
        assert outcome.curve == pytest.approx(reference_curve(job, rows, mean_loss_of(job, rows)), rel=1e-4)


@pytest.mark.parametrize("weight", WEIGHTS)
def test_each_of_t_fews_losses_equals_its_definition(task_job, task_rows, weight):
    job = task_job("multiple_choice", {f"task.{name}": float(name == weight) for name in WEIGHTS}, "t5")
    model, before = load_plain(job.model.path), train_here(assign(job.replace({"train.steps": 1}))).of(Evaluated)[0]
    rows = task_rows["eval"]
    with torch.no_grad():
        losses = [t_few_losses(model, row)[weight].item() for row in rows]
        picked = [torch.stack([tokens.mean() for tokens in choice_scores(model, row)]).argmax() for row in rows]
    assert before.loss == pytest.approx(sum(losses) / len(rows), rel=1e-5)
    assert before.accuracy == sum(row["label"] == pick for row, pick in zip(rows, picked, strict=True)) / len(rows)


def test_dpo_starts_at_ln_2_despite_dropout_and_scores_its_reference_once(task_job, task_rows, tiny_model):
    job = task_job("dpo", {"model.path": str(tiny_model("gpt2", resid_pdrop=0.3)), "output.eval_generate": 1})
    first, again = (train_here(replace(assign(job), reference_key="start")) for _ in range(2))
    assert first.curve[0] == pytest.approx(math.log(2), abs=1e-5)
    assert again.curve == first.curve
    scored = [any("reference" in phase.title for phase in outcome.of(Phase)) for outcome in (first, again)]
    assert scored == [True, False]

    before, after = first.of(Evaluated)
    base, trained = load_plain(job.model.path), load_plain(f"{job.output.path}/model")
    with torch.no_grad():
        margins = [0.3 * (preference(trained, row) - preference(base, row)).item() for row in task_rows["eval"]]
    assert (before.accuracy, before.reward_margin) == (0.5, 0)
    assert after.reward_margin == pytest.approx(sum(margins) / len(margins), rel=1e-3)
    assert after.accuracy == sum(margin > 0 for margin in margins) / len(margins)
    assert after.samples[0].expected == task_rows["eval"][0]["answer"]


def test_dpo_has_the_loss_of_trl(task_job, task_rows, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    job = task_job("dpo", {"train.learning_rate": 1e-2})
    after = train_here(assign(job)).of(Evaluated)[-1]
    rows = [
        {"prompt": f"{it['question']}=", "chosen": it["answer"], "rejected": it["rejected"]} for it in task_rows["eval"]
    ]
    trainer = trl.DPOTrainer(
        load_plain(f"{job.output.path}/model"),
        load_plain(job.model.path),
        trl.DPOConfig(str(tmp_path), beta=job.task.beta, use_cpu=True, bf16=False, report_to=[]),
        train_dataset=datasets.Dataset.from_list(rows),
    )
    theirs = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset))).item()
    assert abs(after.loss - math.log(2)) > 0.05
    assert after.loss == pytest.approx(theirs, abs=1e-4)


@pytest.mark.parametrize("keys", [{"plan.zero": 2}, {"plan.offload_parameters": "cpu"}])
def test_adafactor_is_refused_where_it_would_be_another_optimizer(tiny_job, train, keys):
    with pytest.raises(JobError, match="Adafactor works on whole matrices"):
        train(tiny_job({"train.optimizer": "adafactor", **keys}))

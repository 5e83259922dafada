"""On the same batch and weights, each task has the loss and the gradients of TRL's trainer, or of transformers."""

import copy

import pytest
import torch
import transformers

from orchestrator.data.examples import Examples
from orchestrator.engine.inference import frozen_train_step
from orchestrator.engine.references import Reference, ScoredSet
from orchestrator.engine.whole_batch import SharedBatch
from orchestrator.models.loading import ModelLoader
from orchestrator.spec.events import ignore
from orchestrator.tasks.kto.objective import partners_among
from tests.support.ranks import assign
from tests.support.reference import mean_loss
from tests.support.tasks import BETA, LABELS, with_answers
from tests.support.tiny import byte_tokenizer, load_plain

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
pytestmark = pytest.mark.filterwarnings("ignore:.*experimental")

TOLERANCE = 1e-5
# The first has the longest prompt and the longest answer, so KTO cuts no mismatched pair.
TEXTS = [
    ("a long question", "and its long answer"),
    ("two", "second"),
    ("three?", "3"),
    ("four", "a fourth"),
    ("5", "v"),
]
ROWS = with_answers([{"question": question, "answer": answer} for question, answer in TEXTS])


def ids(text):
    return byte_tokenizer().encode(text)


def moved(model):
    """A copy after a step towards the rows' answers, so that it differs from its reference."""
    model = copy.deepcopy(model)
    mean_loss(model, ROWS).backward()
    torch.optim.SGD(model.parameters(), lr=0.05).step()
    model.zero_grad()
    return model


def assert_agrees(job, model, loss):
    """`loss` is the peer's, on `model`. Ours is found in packed micro-batches that share their prefixes."""
    assignment = assign(job, micro_batch=2, packing=True, share_prefixes=True)
    job, examples, indices = assignment.job, Examples(assignment.data.train.shards), range(len(ROWS))
    step = frozen_train_step(ModelLoader(job, ignore), job, torch.device("cpu"), assignment.plan)
    step.task.before_training(Reference(step, [ScoredSet(examples, indices)], ignore))
    own_model = step.backend.network.model
    own_model.load_state_dict(model.state_dict())
    step.task.before_batch(SharedBatch(step, examples, indices))
    own = sum(step.training_loss_sum(batch) * factor for batch, factor in step.prepare(indices, examples))
    assert own.item() == pytest.approx(loss.item(), rel=TOLERANCE)
    found, expected = (
        torch.cat([gradient.flatten() for gradient in torch.autograd.grad(it, list(of.parameters()))])
        for it, of in ((own, own_model), (loss, model))
    )
    assert (found - expected).norm() < TOLERANCE * expected.norm()
    return step.task


@pytest.fixture
def job_on_rows(task_job):
    return lambda task, keys=None: task_job(task, {"data.train": ROWS, "data.eval": None, **(keys or {})})


@pytest.fixture
def settings(tmp_path):
    return {"output_dir": str(tmp_path), "use_cpu": True, "bf16": False, "report_to": [], "max_length": 128}


def on_token_ids(trainer_class, rows, *models, **options):
    unprepared = type(trainer_class.__name__, (trainer_class,), {"_prepare_dataset": lambda _, rows, *__: rows})
    return unprepared(
        *models, train_dataset=datasets.Dataset.from_list(rows), processing_class=byte_tokenizer(), **options
    )


def loss_on(trainer, rows):
    return trainer.compute_loss(trainer.model, trainer.data_collator(rows))


@pytest.mark.parametrize(
    ("ours", "theirs", "pair_by_pair"),
    [
        ({}, {}, False),
        ({"loss": "ipo"}, {"loss_type": ["ipo"]}, False),
        ({"loss": "hinge"}, {"loss_type": ["hinge"]}, False),
        ({"label_smoothing": 0.2}, {"loss_type": ["aot"], "label_smoothing": 0.2}, True),  # on one pair, it is cDPO
        ({"sft_weight": 0.5}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5]}, True),
    ],
    ids=str,
)
def test_dpo(job_on_rows, settings, ours, theirs, pair_by_pair):
    job = job_on_rows("dpo", {f"task.{key}": value for key, value in ours.items()})
    rows = [
        {"prompt_ids": ids(f"{row['question']}=")}
        | {f"{name}_ids": [*ids(row[key]), 0] for name, key in (("chosen", "answer"), ("rejected", "rejected"))}
        for row in ROWS
    ]
    base = load_plain(job.model.path)
    trainer = on_token_ids(trl.DPOTrainer, rows, moved(base), base, args=trl.DPOConfig(**settings, beta=BETA, **theirs))
    batches = [[row] for row in rows] if pair_by_pair else [rows]
    assert_agrees(job, trainer.model, sum(loss_on(trainer, batch) for batch in batches) / len(batches))


def paired_batch():
    batch = {}
    for name, key in (("chosen", "answer"), ("rejected", "rejected")):
        parts = [(ids(f"{row['question']}="), [*ids(row[key]), 0]) for row in ROWS]
        columns = {
            "input_ids": ([prompt + answer for prompt, answer in parts], 0),
            "attention_mask": ([[1] * len(prompt + answer) for prompt, answer in parts], 0),
            "labels": ([[-100] * len(prompt) + answer for prompt, answer in parts], -100),
        }
        for column, (rows, filling) in columns.items():
            batch[f"{name}_{column}"] = trl.trainer.utils.pad(list(map(torch.tensor, rows)), filling)
    return batch


def without_reference(trainer_class, config, job):
    rows = datasets.Dataset.from_list([{"prompt": "a", "chosen": "b", "rejected": "c"}])
    return trainer_class(load_plain(job.model.path), config, train_dataset=rows, processing_class=byte_tokenizer())


def test_simpo(job_on_rows, settings):
    from trl.experimental.cpo import CPOConfig, CPOTrainer

    job = job_on_rows("dpo", {"task": {"type": "dpo", "loss": "simpo", "label_smoothing": 0.1}})
    config = CPOConfig(**settings, loss_type="simpo", cpo_alpha=0, beta=2, simpo_gamma=1, label_smoothing=0.1)
    trainer = without_reference(CPOTrainer, config, job)
    assert_agrees(job, trainer.model, trainer.compute_loss(trainer.model, paired_batch()))


def test_orpo_whose_cross_entropy_leaves_out_the_prompt(job_on_rows, settings):
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    job = job_on_rows("dpo", {"task": {"type": "dpo", "loss": "orpo"}})
    trainer = without_reference(ORPOTrainer, ORPOConfig(**settings), job)
    chosen, rejected, *_ = trainer.concatenated_forward(trainer.model, paired_batch())
    assert_agrees(job, trainer.model, -(chosen + trainer.odds_ratio_loss(chosen, rejected)[0]).mean())


def test_kto(job_on_rows, settings):
    job = job_on_rows("kto")
    answers = [[*ids(row["answer"]), 0] for row in ROWS]
    rows = [
        {"prompt_ids": ids(f"{row['question']}="), "completion_ids": answer, "label": row["is_good"]}
        | {"KL_completion_ids": answers[partner]}
        for row, answer, partner in zip(ROWS, answers, partners_among(len(ROWS)), strict=True)
    ]
    base = load_plain(job.model.path)
    config = trl.KTOConfig(**settings, beta=BETA, undesirable_weight=3 / 2)
    trainer = on_token_ids(trl.KTOTrainer, rows, moved(base), base, args=config)
    objective = assert_agrees(job, trainer.model, loss_on(trainer, rows))
    assert objective._baseline > 0.1


def with_head(job, labels, **options):
    torch.manual_seed(0)
    auto = transformers.AutoModelForSequenceClassification
    return auto.from_pretrained(job.model.path, num_labels=labels, pad_token_id=0, **options)


def test_reward(job_on_rows, settings):
    job = job_on_rows("reward")
    rows = [
        {f"{name}_ids": ids(f"{row['question']}={row[key]}") for name, key in (("chosen", "answer"), ("rejected",) * 2)}
        | {"margin": row["margin"] + job.task.margin}
        for row in ROWS
    ]
    trainer = on_token_ids(trl.RewardTrainer, rows, with_head(job, 1), args=trl.RewardConfig(**settings))
    assert_agrees(job, trainer.model, loss_on(trainer, rows))


@pytest.mark.parametrize("task", ["regression", "multi_label"])
def test_heads_of_transformers(job_on_rows, task):
    if task == "regression":
        job = job_on_rows(task, {"task": {"type": task, "scale": 1}})
        model, labels = with_head(job, 1), [row["price"] for row in ROWS]
    else:
        job = job_on_rows(task)
        model = with_head(job, len(LABELS), problem_type="multi_label_classification")
        labels = [[float(label in row["tags"]) for label in LABELS] for row in ROWS]
    tokens = trl.trainer.utils.pad([torch.tensor(ids(f"{row['question']}={row['answer']}")) for row in ROWS])
    assert_agrees(job, model, model(tokens, (tokens > 0).long(), labels=torch.tensor(labels)).loss)


@pytest.mark.parametrize(("divergence", "beta"), [("forward_kl", 0), ("reverse_kl", 1)])
def test_distill(job_on_rows, tiny_model, settings, divergence, beta):
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    teacher = str(tiny_model("gpt2"))
    rows = [{"question": question, "answer": answer} for question, answer in TEXTS]
    job = job_on_rows("distill", {"task.teacher": teacher, "task.divergence": divergence, "data.train": rows})
    config = GKDConfig(**settings, lmbda=0, beta=beta)
    trainer = on_token_ids(
        GKDTrainer, [{"input_ids": [1]}], load_plain(job.model.path), load_plain(teacher), args=config
    )
    batch = {name.removeprefix("chosen_"): tensor for name, tensor in paired_batch().items()}
    assert_agrees(job, trainer.model, trainer.compute_loss(trainer.model, batch))

"""Each task on the tiny rows, and its loss on one row, worked out with plain transformers."""

import math
from pathlib import Path

import torch
from torch.distributions import Categorical, kl_divergence

from orchestrator.tasks.kto.objective import partners_among
from tests.support.tiny import byte_tokenizer, load_plain

FOCAL_LOSS = Path(__file__).parents[2] / "jobs/focal_loss.py"
LABELS = ["long", "middle", "short"]
WEIGHTS = {"lm_weight": 0.5, "unlikelihood_weight": 2.0, "choice_weight": 1.5}
BETA = 0.3

KEYS = {
    "classification": {"task": "classification", "data": {"text": "{question}={answer}", "label": "size"}},
    "multiple_choice": {"task": {"type": "multiple_choice", **WEIGHTS}, "data": {"prompt": "{question}="}},
    "dpo": {"task": {"type": "dpo", "beta": BETA}, "data": {"prompt": "{question}=", "chosen": "{answer}"}},
    "kto": {
        "task": {"type": "kto", "beta": BETA},
        "data": {"prompt": "{question}=", "completion": "{answer}", "label": "is_good"},
    },
    "reward": {"task": {"type": "reward", "margin": 0.25}, "data": {"prompt": "{question}=", "chosen": "{answer}"}},
    "regression": {"task": "regression", "data": {"text": "{question}={answer}", "label": "price"}},
    "multi_label": {
        "task": {"type": "classification", "multi_label": True},
        "data": {"text": "{question}={answer}", "label": "tags"},
    },
    "focal": {
        "task": {"type": "focal", "options": {"gamma": 1.5}},
        "data": {"prompt": "{question}=", "completion": "{answer}"},
        "imports": [str(FOCAL_LOSS)],
    },
}


def with_answers(rows):
    """Rows that every task can read. They have two to four choices."""
    return [
        row
        | {"size": LABELS[(len(row["question"]) < 40) + (len(row["question"]) < 3)], "rejected": row["question"] + "x"}
        | {"choices": ["x", row["answer"], "yzyzy", "zz"][: 2 + number % 3], "label": (number + 1) % 2}
        | {"is_good": number % 3 > 0, "margin": number % 2, "price": 100.0 * len(row["question"]) - 700}
        | {"tags": [tag for bit, tag in enumerate(LABELS) if number >> bit & 1]}
        for number, row in enumerate(rows)
    ]


def answer_logits(model, prompt, answer):
    """The logits that predict each token of the answer and the end token, and those tokens."""
    tokenizer = byte_tokenizer()
    given, written = tokenizer.encode(prompt), torch.tensor([*tokenizer.encode(answer), 0])
    if model.config.is_encoder_decoder:
        logits = model(input_ids=torch.tensor([given]), labels=written[None]).logits[0]
    else:
        logits = model(input_ids=torch.tensor([given + written.tolist()])).logits[0, len(given) - 1 : -1]
    return logits, written


def token_scores(model, prompt, answer):
    logits, written = answer_logits(model, prompt, answer)
    return logits.log_softmax(-1).gather(1, written[:, None])[:, 0]


def class_logits(model, row):
    ids = byte_tokenizer().encode(f"{row['question']}={row['answer']}") + [0] * model.config.is_encoder_decoder
    return model(input_ids=torch.tensor([ids])).logits[0]


def choice_scores(model, row):
    space = "" if model.config.is_encoder_decoder else " "
    return [token_scores(model, row["question"] + "=", space + choice) for choice in row["choices"]]


def t_few_losses(model, row):
    scores = choice_scores(model, row)
    wrong = torch.cat([tokens for number, tokens in enumerate(scores) if number != row["label"]])
    means = torch.stack([tokens.mean() for tokens in scores])
    return {
        "lm_weight": -means[row["label"]],
        "unlikelihood_weight": -torch.log(1 - wrong.exp() + 0.01).mean(),
        "choice_weight": means.exp().sum().log() - means[row["label"]],
    }


def preference(model, row):
    chosen, rejected = (token_scores(model, row["question"] + "=", row[key]).sum() for key in ("answer", "rejected"))
    return chosen - rejected


def whole_text_output(model, text):
    ids = byte_tokenizer().encode(text) + [0] * model.config.is_encoder_decoder
    return model(input_ids=torch.tensor([ids])).logits[0, 0]


def mismatched_score(model, row, rows):
    """That of its partner's answer after the row's prompt. A decoder reads no more than the longest row."""
    partner = rows[partners_among(len(rows))[rows.index(row)]]
    scores = token_scores(model, row["question"] + "=", partner["answer"])
    room = max(len(other["question"] + other["answer"]) + 1 for other in rows) - len(row["question"])
    return scores.sum() if model.config.is_encoder_decoder else scores[:room].sum()


def kto_loss_of(job, base, all_rows):
    def mean_loss(model, rows):
        with torch.no_grad():
            shifts = [mismatched_score(model, row, all_rows) - mismatched_score(base, row, all_rows) for row in rows]
        baseline = max(0, sum(shifts) / len(rows))
        total = 0
        for row in rows:
            own, reference = (token_scores(it, row["question"] + "=", row["answer"]).sum() for it in (model, base))
            gain = BETA * (own - reference.detach() - baseline)
            weight = job.task.desirable_weight if row["is_good"] else job.task.undesirable_weight
            total += weight * (1 - torch.sigmoid(gain if row["is_good"] else -gain))
        return total / len(rows)

    return mean_loss


def distillation_losses(job, model, teacher, row):
    keys = job.task
    own, taught = (
        answer_logits(it, row["question"] + "=", row["answer"])[0][:, : model.config.vocab_size] / keys.temperature
        for it in (model, teacher)
    )
    student, teacher = Categorical(logits=own), Categorical(logits=taught.detach())
    divergence = kl_divergence(student, teacher) if keys.divergence == "reverse_kl" else kl_divergence(teacher, student)
    cross_entropy = -token_scores(model, row["question"] + "=", row["answer"])
    return (1 - keys.sft_weight) * keys.temperature**2 * divergence + keys.sft_weight * cross_entropy


def other_preference_loss(keys, model, base, row):
    if keys.loss == "hinge":
        return torch.relu(1 - BETA * (preference(model, row) - preference(base, row).detach()))
    better, worse, base_better, base_worse = (
        token_scores(of, row["question"] + "=", row[key]).mean()
        for of in (model, base)
        for key in ("answer", "rejected")
    )
    if keys.loss == "ipo":
        return (better - worse - (base_better - base_worse).detach() - 1 / (2 * BETA)) ** 2
    if keys.loss == "orpo":
        return BETA * torch.log(1 + math.e ** (worse.exp().logit() - better.exp().logit())) - better
    return torch.log(1 + math.e ** -(BETA * (better - worse) - 1)) - keys.sft_weight * better


def mean_loss_of(job, all_rows, base=None):
    """A function of a model and some training rows, for a job whose keys are settled. `base` is its reference."""
    task = job.task.type
    if base is None and task in ("dpo", "kto", "distill"):
        base = load_plain(job.task.teacher or job.model.path)
    if task == "kto":
        return kto_loss_of(job, base, all_rows)

    def row_loss(model, row):
        if job.task.multi_label:
            signs = torch.tensor([1 if label in row["tags"] else -1 for label in LABELS])
            return torch.log(1 + math.e ** (-signs * class_logits(model, row))).mean(), 1
        if task == "regression":
            return (class_logits(model, row)[0] - row["price"] / job.task.scale) ** 2, 1
        if task == "reward":
            better, worse = (whole_text_output(model, f"{row['question']}={row[it]}") for it in ("answer", "rejected"))
            return torch.log(1 + math.e ** -(better - worse - row["margin"] - job.task.margin)), 1
        if task == "distill":
            losses = distillation_losses(job, model, base, row)
            return losses.sum(), len(losses)
        if job.task.loss:
            return other_preference_loss(job.task, model, base, row), 1
        if task == "classification":
            return -class_logits(model, row).log_softmax(-1)[LABELS.index(row["size"])], 1
        if task == "multiple_choice":
            return sum(WEIGHTS[name] * loss for name, loss in t_few_losses(model, row).items()), 1
        if task == "dpo":
            margin = BETA * (preference(model, row) - preference(base, row).detach())
            return torch.log(1 + math.e**-margin), 1
        scores = token_scores(model, row["question"] + "=", row["answer"])
        return (-((1 - scores.exp()) ** 1.5) * scores).sum(), len(scores)

    def mean_loss(model, rows):
        losses, weights = zip(*(row_loss(model, row) for row in rows), strict=True)
        return sum(losses) / sum(weights)

    return mean_loss

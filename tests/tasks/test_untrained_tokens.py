import pytest
import torch

from orchestrator.spec.events import Notice
from tests.data.helpers import job_for
from tests.support.ranks import assign, train_here
from tests.support.tiny import byte_tokenizer, load_plain, save_model, write_rows

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}<|spare|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
REMEDIES = (
    {"adapter": None},
    {"data.chat_template": "plain"},
    {"model.new_tokens": ["<|spare|>"]},
    {"adapter": {"type": "lora", "also_train": ["lm_head"]}},
)
UNUSED, END_OF_TURN = 1, 2


def chat_job(folder, is_tied, was_trained):
    model = load_plain(save_model(folder / "drawn", tie_word_embeddings=is_tied))
    if not was_trained:
        with torch.no_grad():
            model.lm_head.weight[END_OF_TURN] = 1.01 * model.lm_head.weight[UNUSED]
    model.save_pretrained(folder / "base")
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|spare|>"]})
    tokenizer.save_pretrained(folder / "base")
    job = job_for(folder / "base", folder, [{"prompt": "a", "completion": "b"}], chat_template=TEMPLATE)
    return job.replace({"adapter": "lora", "train.steps": 1, "train.precision": "fp32"})


@pytest.mark.parametrize("is_tied", [False, True])
def test_an_adapter_is_refused_where_the_head_cannot_tell_the_end_of_a_turn(tmp_path, is_tied):
    job = chat_job(tmp_path, is_tied, was_trained=False)
    assert "closes turns with '<|spare|>', which" in str(train_here(assign(job)).error)
    for remedy in REMEDIES:
        assert train_here(assign(job.replace(remedy))).error is None


def test_tokens_that_the_base_was_never_trained_on_are_named_where_the_data_teaches_them(tmp_path):
    job = chat_job(tmp_path, is_tied=False, was_trained=False).replace({"data.chat_template": None})

    def warnings(row, keys=None):
        changed = job.replace({"data.train": str(write_rows(tmp_path / "rows.jsonl", [row])), **(keys or {})})
        notices = train_here(assign(changed)).of(Notice)
        return " ".join(notice.message for notice in notices if notice.warning)

    taught = {"prompt": "a", "completion": "b<|spare|>"}
    assert "never trained on: '<|spare|>'. An adapter leaves their rows frozen" in warnings(taught)
    assert "never trained on: '<|spare|>'. Their rows train here" in warnings(taught, {"adapter": None})
    assert not warnings(taught, {"model.new_tokens": ["<|spare|>"]})
    assert not warnings({"prompt": "a<|spare|>", "completion": "b"})


def test_an_end_of_turn_that_only_the_config_lacks_is_trained(tmp_path):
    assert train_here(assign(chat_job(tmp_path, is_tied=False, was_trained=True))).error is None

import pytest
import torch

from tests.data.helpers import job_for
from tests.support.ranks import assign, train_here
from tests.support.tiny import byte_tokenizer, load_plain, save_model

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}<|spare|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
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
    for remedy in ({"adapter": None}, {"data.chat_template": "plain"}):
        assert train_here(assign(job.replace(remedy))).error is None


def test_an_end_of_turn_that_only_the_config_lacks_is_trained(tmp_path):
    assert train_here(assign(chat_job(tmp_path, is_tied=False, was_trained=True))).error is None

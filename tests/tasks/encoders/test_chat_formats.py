"""Reasoning, calls, options and stop tokens, in templates that each go their own way."""

import json
import shutil

import pytest

from orchestrator import DataError, JobError
from orchestrator.data.chats import read_chat
from orchestrator.data.layouts.supervised import exchange
from orchestrator.data.rows import RowError
from orchestrator.data.tally import Tally
from orchestrator.tasks.companions import answer_text, stop_tokens
from orchestrator.tasks.encoders import tokenizer_for
from tests.data.helpers import GPT2, encoded, job_for, marked
from tests.support.tiny import byte_tokenizer
from tests.support.vendor_templates import NO_PLACE, SAMPLES, TRAINS, WITH_SWITCH, Sample, Trial, template_files
from tests.tasks.encoders.helpers import answers_in, supervised, tokenizer_of, turns_in

QUESTION = {"role": "user", "content": "Why?"}
PLAIN = {"role": "assistant", "content": "So."}
INLINE = {"role": "assistant", "content": "<think>\nHmm.\n</think>\n\nSo."}
IN_FIELD = PLAIN | {"reasoning_content": "Hmm."}
CALLING = {"role": "assistant", "tool_calls": [{"name": "go", "arguments": '{"to":"Troms\\u00f8", "n": 1.50}'}]}


def template(turn="{{ m.content }}", prefill=""):
    return (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}" + turn + "<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}" + prefill + "{% endif %}"
    )


KEEPING = template(prefill="{{ '<think>\n' }}")
CUTTING = template("{{ m.content.split('</think>')[-1] | trim }}")
CUTTING_AFTER_PREFILL = template("{{ m.content.split('</think>')[-1] | trim }}", "{{ '<think>\n' }}")
CHANNELS = template("{% if m.thinking %}[why]{{ m.thinking }}[say]{% endif %}{{ m.content }}")
SWITCHED = template(
    "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}",
    "{{ '' if enable_thinking else '<think></think>' }}",
)


def learned(text, *messages, **keys):
    return answers_in(GPT2, supervised(GPT2, [read_chat(list(messages), "messages", **keys)], text))


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        ("chatml", IN_FIELD, "<think>\nHmm.\n</think>\n\nSo."),
        ("chatml", PLAIN | {"content": "<think>Hmm.</think> So."}, "<think>Hmm.</think> So."),
        (KEEPING, INLINE, "Hmm.\n</think>\n\nSo."),
        (KEEPING, IN_FIELD, "Hmm.\n</think>\n\nSo."),
        (KEEPING, PLAIN | {"content": "Hmm.\n</think>So."}, "Hmm.\n</think>So."),
        (CUTTING, INLINE, "<think>\nHmm.\n</think>\n\nSo."),
        (CUTTING_AFTER_PREFILL, INLINE, "Hmm.\n</think>\n\nSo."),
        (CUTTING_AFTER_PREFILL, PLAIN, "\n</think>\n\nSo."),
        (CHANNELS, INLINE, "[why]Hmm.[say]So."),
        (CHANNELS, PLAIN | {"reasoning": "Hmm."}, "[why]Hmm.[say]So."),
    ],
)
def test_reasoning_is_learned_in_the_templates_own_place(text, answer, expected):
    assert learned(text, QUESTION, answer) == [f"{expected}<|im_end|>"]


@pytest.mark.parametrize(
    ("text", "answer", "message"),
    [
        (template(), IN_FIELD, r"leaves out the reasoning of message 2 \('Hmm.'\).*chatml"),
        (KEEPING, PLAIN, "opens every answer with '<think>.*Give it reasoning"),
        (SWITCHED, IN_FIELD, "not to reason.*chat_template_kwargs to {enable_thinking: true}"),
        (SWITCHED, INLINE, "not to reason.*chat_template_kwargs to {enable_thinking: true}"),
    ],
)
def test_a_row_whose_reasoning_does_not_fit_is_refused_with_the_remedy(text, answer, message):
    with pytest.raises(RowError, match=message):
        learned(text, QUESTION, answer)


def test_each_turn_has_its_prompt_of_inference_where_a_line_break_would_merge_with_the_answers():
    text = template("{{ '<think>\n\n</think>' if m.role == 'assistant' }}{{ m.content }}", "{{ '<think>\n' }}")
    messages, tally = [QUESTION, PLAIN] * 2, Tally()
    turns = turns_in(GPT2, supervised(GPT2, [read_chat(messages, "messages")], text, tally))
    prompts = [tokenizer_of(GPT2).apply_chat_template(messages[:n], add_generation_prompt=True) for n in (1, 3)]
    assert turns == [(prompt.input_ids, "\n</think>So.<|im_end|>") for prompt in prompts]
    assert "split_token" not in tally.places


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("' ' + c.function.arguments", ' {"to":"Troms\\u00f8", "n": 1.50}'),
        ("c.function.arguments", '{"to":"Troms\\u00f8", "n": 1.50}'),
        ("c.function.arguments | tojson", '{"to": "Tromsø", "n": 1.5}'),
    ],
)
def test_arguments_come_as_text_or_as_an_object_as_the_template_takes_them(arguments, expected):
    calls = "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ " + arguments + " }}{% endfor %}"
    assert learned(template("{{ m.content }}" + calls), QUESTION, CALLING) == [f"go{expected}<|im_end|>"]


def test_a_template_is_judged_by_the_users_rows_and_not_by_a_sample_that_it_refuses():
    picky = "{{ raise_exception('Ask why') if messages[0].content == 'Question' or messages[0].role != 'user' }}"
    assert learned(picky + template(), QUESTION, PLAIN) == ["So.<|im_end|><|endoftext|>"]


def test_a_tool_without_a_description_suits_a_template_that_needs_one():
    text = "{{ tools[0].function.name + tools[0].function.description if tools }}" + template()
    assert learned(text, QUESTION, PLAIN, tools=[{"name": "go"}]) == ["So.<|im_end|>"]


def test_a_turn_that_is_never_closed_learns_the_marker_of_whoever_speaks_next():
    markers = "{{ {'user': '<|im_end|>', 'assistant': '>', 'tool': '<|im_start|>'}[m.role] }}"
    calls = "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
    text = "{% for m in messages %}" + markers + "{{ m.content }}" + calls + "{% endfor %}"
    text += "{{ '>' if add_generation_prompt }}"
    answers = learned(text, QUESTION, CALLING, {"role": "tool", "content": "ok"}, PLAIN, QUESTION, PLAIN)
    assert answers == ['go{"to": "Tromsø", "n": 1.5}<|im_start|>', "So.<|im_end|>", "So.<|im_end|>"]


def test_generation_stops_at_the_models_own_end_tokens_and_at_that_of_a_call(tiny_model, tmp_path):
    ending = "{{ m.tool_calls | tojson + '<|start|>' if m.tool_calls else m.content + eos_token }}"
    text = "{% for m in messages %}" + ending + "{% endfor %}"
    job = job_for(tiny_model(eos_token_id=2), tmp_path, "unused.jsonl", chat_template=text)
    tokenizer = tokenizer_for(job)
    tokenizer.add_tokens(["<|start|>"], special_tokens=True)
    assert stop_tokens(job, tokenizer, "chat") == [2, 0, 1]
    assert stop_tokens(job, tokenizer, "plain") == [2, 0]


@pytest.mark.parametrize(("stored", "stops"), [([0, 2], [0, 2]), ([7, 8], [0])])
def test_a_new_model_keeps_its_end_tokens_only_if_they_are_those_of_its_tokenizer(tiny_model, tmp_path, stored, stops):
    shutil.copytree(tiny_model(), tmp_path / "new")
    (tmp_path / "new" / "generation_config.json").write_text(json.dumps({"eos_token_id": stored}))
    job = job_for(tmp_path / "new", tmp_path, "unused.jsonl")
    job = job.replace({"model.init": "random", "model.tokenizer": tiny_model()})
    assert stop_tokens(job, tokenizer_for(job), "plain") == stops


def test_an_answer_keeps_the_markers_that_part_it():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<|spare|>"], special_tokens=True)
    assert answer_text(tokenizer, tokenizer("why<|spare|>so<|end|>").input_ids, [0]) == "why<|spare|>so"


EFFORT = "[{{ effort | default('mid') }}]{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"


def test_options_come_from_the_job_or_the_row_and_the_jobs_are_saved_with_the_template(tiny_model, tmp_path):
    rows = [{"messages": exchange("a", "b"), "chat_template_kwargs": it} for it in (None, '{"effort": "high"}')]
    job = job_for(tiny_model(), tmp_path, rows, chat_template=EFFORT)
    assert [text.partition("a<")[0] for text in marked(job)] == ["[mid]", "[high]"]
    job = job.replace({"data.chat_template_kwargs": {"effort": "it's %} low\n"}})
    assert [text.partition("a<")[0] for text in marked(job)] == ["[it's %} low\n]", "[high]"]
    tokenizer_for(job).save_pretrained(tmp_path / "saved")
    saved = type(byte_tokenizer()).from_pretrained(tmp_path / "saved")
    assert saved.apply_chat_template([QUESTION], tokenize=False).startswith("[it's %} low\n]")


def test_an_option_that_the_template_does_not_read_is_never_ignored(tiny_model, tmp_path):
    def job(**options):
        rows = [{"messages": exchange("a", "b"), "chat_template_kwargs": options}]
        return job_for(tiny_model(), tmp_path, rows, chat_template=EFFORT)

    with pytest.raises(JobError, match=r"does not read 'efort'.*Did you mean 'effort'"):
        encoded(job().replace({"data.chat_template_kwargs": {"efort": "low"}}))
    with pytest.raises(DataError, match=r"row 1: .*'persona', which the chat template does not read"):
        encoded(job(persona="A pirate"))
    with pytest.raises(DataError, match="'tokenize', which is no option"):
        encoded(job(tokenize=True))
    assert "does not read: 'enable_thinking'" in encoded(job(enable_thinking=False)).notices


VENDORS = template_files()
FAMILIES = {file.stem.split("_")[0]: file for file in VENDORS if "training" not in file.stem}


@pytest.mark.skipif(not VENDORS, reason="needs TRL's wheel")
@pytest.mark.parametrize(
    "file",
    [pytest.param(it, id=it.stem, marks=() if it in FAMILIES.values() else pytest.mark.slow) for it in VENDORS],
)
def test_a_vendors_template_trains_all_that_it_can_write(file):
    trial = Trial(file)
    verdicts = {name: trial.verdict(sample) for name, sample in SAMPLES.items()}
    assert set(verdicts.values()) <= {TRAINS, WITH_SWITCH, NO_PLACE}, verdicts
    assert verdicts["<think>"] != NO_PLACE and not trial.format.frame.is_closed_by_us


@pytest.mark.skipif(not VENDORS, reason="needs TRL's wheel")
@pytest.mark.parametrize("name", ["gemma4_v5", "gptoss", "glm4_7", "qwen3"])
def test_a_remark_beside_a_call_is_learned_wherever_later_prompts_have_it(name):
    trial, (asked, calling, *rest) = Trial(VENDORS[0].with_name(f"{name}.jinja")), SAMPLES["calls"].messages
    turns = trial.turns(Sample([asked, calling | {"content": "Let me see."}, *rest] * 2, []), {})
    texts = [trial.tokenizer.decode(answer) for _, answer in turns]
    assert [(text.count("Let me see."), text.count("Around noon.")) for text in texts] == [(1, 0), (0, 1)] * 2

"""Data of a known tool or API is read as its writer meant it, and no part of a row is passed over in silence."""

import json

import pytest

from orchestrator import DataError
from orchestrator.data.layouts.records import Pair
from orchestrator.data.layouts.supervised import exchange
from tests.data.helpers import encoded, job_for, marked, records_of
from tests.support.tiny import byte_tokenizer

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
ARGUMENTS = {"city": "Oslo"}
CALL = {"name": "weather", "arguments": ARGUMENTS}
TOOL = {"name": "weather", "parameters": SCHEMA}
ASKED, ANSWERED = exchange("Cold?", "Yes.")
THINK = "<think>\nLook.\n</think>\n\n"
AGENT_ROWS = {
    "OpenAI": {
        "system": "Be brief.",
        "messages": [
            ASKED,
            {"role": "assistant", "reasoning": "Look.", "tool_calls": [CALL | {"arguments": json.dumps(ARGUMENTS)}]},
            {"role": "tool", "content": "-9"},
            ANSWERED,
        ],
        "tools": [TOOL],
    },
    "OpenAI's Responses": {
        "messages": [
            {"role": "developer", "content": "Be brief."},
            {"role": "user", "content": [{"type": "input_text", "text": "Cold?"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Look."}]},
            {"type": "function_call", "call_id": "c", "name": "weather", "arguments": json.dumps(ARGUMENTS)},
            {"type": "function_call_output", "call_id": "c", "output": "-9"},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Yes."}]},
        ],
        "tools": [{"type": "function", **TOOL}],
    },
    "Anthropic": {
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [
            ASKED,
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Look.", "signature": "x"},
                    {"type": "tool_use", "id": "c", "name": "weather", "input": ARGUMENTS},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "-9"}]},
            ANSWERED,
        ],
        "tools": [{"name": "weather", "input_schema": SCHEMA}],
    },
    "Gemini": {
        "systemInstruction": {"parts": [{"text": "Be brief."}]},
        "contents": [
            {"role": "user", "parts": [{"text": "Cold?"}]},
            {
                "role": "model",
                "parts": [{"text": "Look.", "thought": True}, {"functionCall": {"name": "weather", "args": ARGUMENTS}}],
            },
            {"parts": [{"functionResponse": {"name": "weather", "response": -9}}]},
            {"role": "model", "parts": [{"text": "Yes."}]},
        ],
        "tools": [{"functionDeclarations": [TOOL]}],
    },
    "Bedrock": {
        "system": [{"text": "Be brief."}],
        "messages": [
            {"role": "user", "content": [{"text": "Cold?"}]},
            {
                "role": "assistant",
                "content": [
                    {"reasoningContent": {"reasoningText": {"text": "Look."}}},
                    {"toolUse": {"toolUseId": "c", "name": "weather", "input": ARGUMENTS}},
                ],
            },
            {"role": "user", "content": [{"toolResult": {"toolUseId": "c", "content": [{"text": "-9"}]}}]},
            {"role": "assistant", "content": [{"text": "Yes."}]},
        ],
        "toolConfig": {"tools": [{"toolSpec": {"name": "weather", "inputSchema": {"json": SCHEMA}}}]},
    },
    "LLaMA-Factory": {
        "system": "Be brief.",
        "conversations": [
            {"from": "human", "value": "Cold?"},
            {"from": "function_call", "value": f"{THINK}<tool_call>\n{json.dumps(CALL)}\n</tool_call>"},
            {"from": "observation", "value": "-9"},
            {"from": "gpt", "value": "Yes."},
        ],
        "tools": json.dumps([TOOL]),
    },
    "ms-swift": {
        "messages": [
            {"role": "system", "content": "Be brief."},
            ASKED,
            {"role": "assistant", "content": THINK},
            {"role": "tool_call", "content": json.dumps({"name": "weather", "parameters": ARGUMENTS})},
            {"role": "tool_response", "content": "-9"},
            ANSWERED,
        ],
        "tools": json.dumps([{"type": "function", "function": TOOL}]),
    },
}


@pytest.fixture
def job(tiny_model, tmp_path):
    return lambda rows, task="sft", **data: job_for(tiny_model(), tmp_path, rows, task, **data)


def record_of(row, **keys):
    return records_of([row], **keys)[0]


@pytest.mark.parametrize("tool", AGENT_ROWS)
def test_every_tools_spelling_of_an_agents_chat_gives_the_same_example(job, tool):
    agent = job([AGENT_ROWS[tool]], chat_template="plain")
    (text,) = marked(agent)
    assert json.dumps({"type": "function", "function": TOOL}) in text
    assert "".join(text.split("System:")[-1].split()) == "".join(
        f"Be brief. User: Cold? Assistant: ⟦{THINK}<tool_call>{json.dumps(CALL)}</tool_call><|end|>⟧ "
        "Tool: -9 Assistant: ⟦Yes.<|end|>⟧".split()
    )
    assert encoded(agent).notices == ""


def test_calls_that_follow_each_other_are_one_turn():
    calls = [{"role": "tool_call", "content": json.dumps(CALL)}] * 2
    (_, turn) = record_of({"messages": [ASKED, {"role": "assistant", "content": "Wait."}, *calls]}).messages
    assert (turn["content"], len(turn["tool_calls"])) == ("Wait.", 2)


@pytest.mark.parametrize(
    "flag",
    [
        *({"loss": False}, {"train": "False"}, {"training": 0}, {"loss_mask": 0}, {"weight": "0"}, {"masked": True}),
        *({"Weight": 0}, {"lossMask": 0}, {"label": "False"}),
    ],
    ids=str,
)
def test_a_turn_that_is_marked_as_not_to_be_learned_is_not(flag):
    assert record_of({"messages": [ASKED, ANSWERED | flag, ASKED, ANSWERED]}).trained == [3]


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        (ANSWERED | {"train_detail": [{"begin_offset": 0}]}, "the key 'train_detail'"),
        (ANSWERED | {"skipLoss": True}, "the key 'skipLoss'"),
        (ANSWERED | {"exclude": True}, "the key 'exclude'"),
        (ANSWERED | {"metadata": {"weight": 0}}, "weight: 0 inside 'metadata'"),
        (ANSWERED | {"content": [{"type": "text", "text": "a", "train": False}]}, "train: False inside 'content'"),
        (ANSWERED | {"content": THINK, "reasoning": "Other."}, "both in a key of its own and in <think> tags"),
        (ANSWERED | {"Content": "No."}, "'content' in two spellings"),
        (ANSWERED | {"mask": 1}, "the key 'mask'"),
        (ANSWERED | {"loss": False, "weight": 1}, "another that it is not"),
        (ANSWERED | {"thinking": "a", "reasoning": "b"}, "reasoning in both"),
        (ANSWERED | {"thinking": True}, "its reasoning is True"),
        (ANSWERED | {"content": [{"type": "person", "text": "Ada"}]}, "type 'person'"),
        (ANSWERED | {"value": "No."}, "text in both"),
        (ASKED | {"tool_calls": [CALL]}, "its role is user"),
        (ANSWERED | {"tool_calls": [CALL | {"kwargs": {"a": 1}}]}, "the key 'kwargs'"),
        (ANSWERED | {"content": [{"type": "redacted_thinking", "data": "x"}]}, "type 'redacted_thinking'"),
    ],
)
def test_what_cannot_be_placed_is_an_error_that_names_it(turn, message):
    with pytest.raises(DataError, match=f"row 1: message 2 of 'messages': .*{message}"):
        record_of({"messages": [ASKED, turn]})


def test_what_only_resembles_a_flag_or_a_part_is_kept_as_it_is():
    found = [{"text": "Ada", "kind": "person"}]
    chat = record_of({"messages": [ASKED, {"role": "assistant", "content": found, "label": 0, "learner": "Bo"}]})
    assert (chat.trained, chat.messages[1]["content"]) == ([1], json.dumps(found))


@pytest.mark.parametrize(
    "turns",
    [
        [{"Role": "Assistant", "Content": "Wait.", "reasoningContent": "Look.", "toolCalls": [CALL]}],
        [{"role": "assistant", "content": "Wait.", "thinking": "Look.", "tool_call": CALL}],
        [
            {"role": "assistant", "channel": "analysis", "content": "Look."},
            {"role": "assistant", "channel": "final", "content": "Wait."},
            {"role": "tool_call", "content": CALL | {"arguments": json.dumps(json.dumps(ARGUMENTS))}},
        ],
    ],
)
def test_other_spellings_of_a_turns_keys_give_the_same_turn(turns):
    calls = [{"type": "function", "function": CALL}]
    expected = {"role": "assistant", "content": "Wait.", "reasoning_content": "Look.", "tool_calls": calls}
    assert record_of({"conversation": [ASKED, *turns]}).messages == [ASKED, expected]


def test_results_follow_the_order_of_the_calls_whose_ids_they_have():
    turn = {"role": "assistant", "tool_calls": [CALL | {"id": name} for name in "abc"]}
    results = [{"role": "tool", "tool_call_id": name, "content": name} for name in "cab"]
    chat = record_of({"messages": [ASKED, turn, *results, ANSWERED]})
    assert [message["content"] for message in chat.messages[2:]] == ["a", "b", "c", "Yes."]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [ASKED, ANSWERED | {"reasoning_details": [{"text": "Look."}]}]}, "has 'reasoning_details'"),
        ({"messages": [ASKED, ANSWERED | {"function_calls": "weather()"}]}, "message 2 has 'function_calls'"),
        ({"messages": [ASKED, ANSWERED], "weight": 0}, "the column 'weight'"),
        ({"messages": [ASKED, ANSWERED] * 2, "loss_mask": [0, 0, 0, 1]}, "the column 'loss_mask'"),
        ({"messages": [ASKED, ANSWERED, ASKED], "response": "No."}, "data.completion: '{response}'"),
        ({"prompt": "a", "completion": "b", "label": "undesirable"}, "marks a bad answer"),
    ],
)
def test_a_piece_or_a_mark_that_nothing_would_read_is_an_error(job, row, message):
    with pytest.raises(DataError, match=message):
        encoded(job([row], chat_template="plain"))


def test_keys_and_columns_that_only_repeat_the_chat_are_no_error(job):
    turn = ANSWERED | {"reasoning": "Look.", "reasoning_details": [{"text": "Look."}]}
    row = {"messages": [ASKED, turn], "loss_mask": [0, 1], "response": "Yes."}
    assert marked(job([row], chat_template="plain")) == [f"User:\nCold?\n\nAssistant:\n⟦{THINK}Yes.<|end|>⟧"]


def test_a_table_may_hold_rows_of_several_layouts(job):
    nulls = dict.fromkeys(["messages", "prompt", "completion"])
    rows = [nulls | {"messages": [ASKED, ANSWERED]}, nulls | {"prompt": "Cold?", "completion": "Yes."}]
    assert marked(job(rows, chat_template="plain")) == ["User:\nCold?\n\nAssistant:\n⟦Yes.<|end|>⟧"] * 2


@pytest.mark.parametrize("column", ["history", "chat_history"])
def test_the_history_beside_a_prompt_is_given_and_not_learned(column):
    chat = record_of({column: [["Where?", "Oslo."]], "prompt": "Cold?", "completion": "Yes."})
    assert (chat.messages, chat.trained) == ([*exchange("Where?", "Oslo."), ASKED, ANSWERED], [3])


def calling(arguments, properties=None):
    tools = properties and [{"name": "weather", "parameters": {"properties": properties}}]
    turn = {"role": "assistant", "tool_calls": [{"name": "weather", "arguments": arguments}]}
    return {"messages": [ASKED, turn], "tools": tools}


@pytest.mark.parametrize(
    ("row", "arguments"),
    [
        (calling({"city": "Oslo", "day": None}, {"city": {"type": "string", "enum": None}, "day": None}), ARGUMENTS),
        (calling({"city": "Oslo", "day": None}, {"city": {}}), ARGUMENTS),
        (calling({"city": None}, {"city": {"default": None}}), {"city": None}),
        (calling('{"city": null}', {"city": {}, "day": None}), {"city": None}),
    ],
)
def test_nulls_that_a_table_has_added_go_and_those_that_are_meant_stay(row, arguments):
    chat = record_of(row)
    assert chat.messages[1]["tool_calls"][0]["function"]["arguments"] == arguments and not chat.remarks
    assert json.dumps(chat.tools).count("null") == json.dumps(chat.tools).count('"default": null')


def test_a_null_argument_that_no_schema_explains_is_named(job):
    assert "with a null among the arguments" in encoded(job([calling({"day": None})], chat_template="plain")).notices


@pytest.mark.parametrize(
    "row",
    [
        {"system": "Be brief.", "prompt": "Cold?", "completion": "Yes."},
        {"system_prompt": "Be brief.", "prompt": json.dumps([ASKED]), "completion": json.dumps([ANSWERED])},
        {"system": "Be brief.", "prompt": "Cold?", "completion": [ANSWERED]},
        {"system": "Be brief.", "prompt": [ASKED], "completion": [ASKED, ANSWERED]},
        {"system": "Be brief.", "prompt": "\n\nHuman: Cold?\n\nAssistant:", "completion": " Yes."},
    ],
)
def test_a_prompt_and_a_completion_are_a_chat_where_the_row_has_parts_of_one(row):
    assert record_of(row)[:2] == ([{"role": "system", "content": "Be brief."}, ASKED, ANSWERED], [2])


def test_an_answer_that_is_json_text_stays_text():
    assert record_of({"prompt": "A chat?", "completion": json.dumps([ASKED])}) == Pair("A chat?", json.dumps([ASKED]))


SYSTEM = {"role": "system", "content": "In French."}
EARLIER = exchange("Where?", "Oslo.")
ANSWERS = {"chosen": "It is.", "rejected": "It is not."}
WHOLE = {name: exchange("Cold?", text) for name, text in ANSWERS.items()}
TRANSCRIPT = "\n\nHuman: Where?\n\nAssistant: Oslo.\n\nHuman: Cold?\n\nAssistant: "


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"input": "Cold?", **ANSWERS}, [ASKED]),
        ({"instruction": None, "input": "Cold?", **ANSWERS}, [ASKED]),
        ({"query": "Cold?", "history": [["Where?", "Oslo."]], **ANSWERS}, [*EARLIER, ASKED]),
        ({"prompt": [SYSTEM, ASKED], "history": EARLIER, **ANSWERS}, [SYSTEM, *EARLIER, ASKED]),
        ({"prompt": [SYSTEM, ASKED], **WHOLE}, [SYSTEM, ASKED]),
        ({"prompt": [SYSTEM], **WHOLE}, [SYSTEM, ASKED]),
        ({"prompt": "Cold? ", **{name: [SYSTEM, *turns] for name, turns in WHOLE.items()}}, [SYSTEM, ASKED]),
        ({name: TRANSCRIPT + text for name, text in ANSWERS.items()}, [*EARLIER, ASKED]),
    ],
)
def test_a_pair_has_all_of_its_context_once(job, row, prompt):
    given = "".join(
        f"{it['role'].capitalize()}:\n{it['content']}{'<|end|>' if it['role'] == 'assistant' else ''}\n\n"
        for it in prompt
    )
    expected = f"{given}Assistant:\n\nchosen: ⟦It is.<|end|>⟧\nrejected: ⟦It is not.<|end|>⟧"
    assert marked(job([row], "dpo", chat_template="plain")) == [expected]


def test_a_null_instruction_is_no_part_of_a_bare_prompt():
    assert record_of({"instruction": None, "input": "Cold?", **ANSWERS}, task="dpo").chosen == Pair("Cold?", "It is.")


@pytest.mark.parametrize(
    ("row", "data", "message"),
    [
        ({"frage": "Is it cold there?", **ANSWERS}, {}, "nothing reads 'frage'.*data.prompt: '{frage}'"),
        ({"frage": "Cold?", **ANSWERS}, {}, "nothing reads 'frage'"),
        ({"problem": "2+2=", **ANSWERS}, {}, "nothing reads 'problem'"),
        ({"chosen": "Q: Cold? Yes", "rejected": "Q: Cold? No"}, {"chat_template": "plain"}, "cannot become chats"),
        ({"prompt": "Warm?", **WHOLE}, {}, "both answers begin with another"),
        ({"prompt": "Cold?", **WHOLE, "chosen": [SYSTEM, *WHOLE["chosen"]]}, {}, "Give both answers the same prompt"),
    ],
)
def test_a_pair_whose_prompt_is_in_doubt_is_refused(job, row, data, message):
    with pytest.raises(DataError, match=f"row 1: .*{message}"):
        encoded(job([row], "dpo", **data))


@pytest.mark.parametrize(("task", "answers"), [("sft", {"completion": "b"}), ("dpo", ANSWERS)])
def test_all_rows_of_a_source_take_one_form_and_so_does_the_evaluation(tiny_model, tmp_path, task, answers):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}[{{ m.role }}]{{ m.content + eos_token }}{% endfor %}"
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    plain = [{"prompt": f"a{number}", **answers} for number in range(1200)]
    job = job_for(tiny_model(), tmp_path, [*plain, plain[0] | {"system": "s"}], task, eval=[plain[0] | {"prompt": "c"}])
    result = encoded(job.replace({"model.tokenizer": tmp_path / "tokenizer"}))
    starts = {tokenizer.decode(it["input_ids"][:6]) for it in result.examples() + result.examples("eval")}
    assert starts == {"[user]", "[syste"} and result.data.prompt_form == "chat"
    assert "some of its rows are chats" in result.notices


def test_text_that_nothing_reads_is_named(job):
    rows = [{"messages": [ASKED | {"name": "Ada"}, ANSWERED], "id": "17", "score": 0.5, "note": "", "context": "Oslo"}]
    notices = encoded(job(rows, chat_template="plain")).notices
    assert "columns that nothing reads: 'context'." in notices and "does not read: 'name'." in notices
    texts = [{"title": "One", "text": "a", "label": label} for label in "xxyy"]
    assert "nothing reads: 'title'." in encoded(job(texts, "classification")).notices


@pytest.mark.parametrize("column", ["label", "Label", "kto_tag"])
@pytest.mark.parametrize(("good", "bad"), [(True, False), (1, 0), ("True", "False"), (None, "FALSE"), (1.0, 0.0)])
def test_answers_that_are_marked_as_bad_are_refused_unless_a_template_reads_the_mark(job, column, good, bad):
    rows = [{"prompt": "a", "completion": "b", column: label} for label in (good or "", bad)]
    for data in ({}, {"prompt": "Q: {prompt}"}):
        with pytest.raises(DataError, match=r"1 of 2 rows with label: false \(.*row 2\).*remove those rows"):
            encoded(job(rows, **data))
    assert len(encoded(job(rows, completion=f"{{{column}}}")).examples()) == 2


def test_a_class_that_is_numbered_0_marks_no_bad_answer(job):
    rows = [{"prompt": "a", "completion": f"b{label}", "label": label} for label in range(3)]
    assert encoded(job(rows)).notices == ""


def test_a_stop_token_inside_a_message_is_named(job):
    notices = encoded(job([{"messages": exchange("a", "b<|end|>c")}], chat_template="plain")).notices
    assert "1 chat with the template's stop token in the text of a message" in notices

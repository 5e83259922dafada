"""Only text is trained, so rows with images, videos or sounds are refused by name."""

import pytest

import orchestrator
from orchestrator import DataError
from tests.data.helpers import job_for, written

CHAT = [{"role": "user", "content": "<image>What is this?"}, {"role": "assistant", "content": "A cat."}]
PAIR = {"prompt": "What is this?", "completion": "A cat."}
WITH_PART = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "cat.png"}}]}, CHAT[1]]


def check(model, folder, rows, **keys):
    job = job_for(model, folder, str(written(folder / "rows.jsonl", rows)), chat_template="plain", **keys)
    return orchestrator.check(job, quiet=True)


@pytest.mark.parametrize(
    ("row", "name"),
    [
        ({"messages": CHAT, "images": ["cat.png"]}, "'images'"),
        ({"messages": CHAT, "Image": "cat.png"}, "'Image'"),
        ({**PAIR, "image": {"path": "cat.png", "bytes": None}}, "'image'"),
        ({**PAIR, "audio_path": "cat.wav"}, "'audio_path'"),
        ({"messages": [{**CHAT[0], "images": ["cat.png"]}, CHAT[1]]}, "'images'"),
        ({"messages": WITH_PART}, "'image_url'"),
    ],
)
def test_a_row_with_media_is_refused_with_its_line_and_the_name_of_its_column_or_part(row, name, tiny_model, tmp_path):
    with pytest.raises(DataError) as refusal:
        check(tiny_model(), tmp_path, [PAIR, row])
    assert name in str(refusal.value)
    assert "line 2" in str(refusal.value)


def test_an_empty_column_of_images_is_no_fault(tiny_model, tmp_path):
    findings = check(tiny_model(), tmp_path, [{**PAIR, "images": []}, {**PAIR, "images": None}])
    assert not [notice for notice in findings.notices if "'images'" in notice.message]


def test_a_job_that_names_its_columns_trains_on_those_and_is_warned(tiny_model, tmp_path):
    row = {"title": "Lamp", "description": "It glows.", "image_url": "lamp.png"}
    findings = check(tiny_model(), tmp_path, [row], prompt="{title}", completion="{description}")
    assert any(notice.warning and "'image_url'" in notice.message for notice in findings.notices)


def test_predict_names_a_column_of_images_that_it_does_not_read(tiny_job, train, capsys):
    run = train(tiny_job({"train.steps": 1, "data.eval": None}))
    orchestrator.predict(run, [{"question": "a", "note": "mine", "image": "cat.png"}], max_new_tokens=1)
    assert "nothing reads: 'image'." in " ".join(capsys.readouterr().err.split())

import pickle

import pandas as pd
import pytest

from orchestrator import DataError, Job, JobError
from orchestrator.spec.overrides import from_arguments
from orchestrator.spec.yaml_text import dump
from orchestrator.tasks.prepare import preflight

ROWS = [{"prompt": "a secret", "completion": "b"}]


def job_with(**data):
    return Job(task="sft", model={"path": "some/model"}, data={"train": "a.jsonl", **data}, output={"path": "run"})


def loaded(folder, data, *overrides):
    (folder / "job.yaml").write_text(f"task: sft\nmodel: {{path: some/model}}\ndata: {data}\n")
    return Job.load(folder / "job.yaml", from_arguments(overrides, Job))


def test_paths_are_taken_from_the_job_file_and_hub_ids_and_uris_stay(tmp_path):
    (tmp_path / "data" / "here").mkdir(parents=True)
    train = "[a.jsonl, {path: 'data/*.csv'}, data/here, data/gone.csv, someone/wiki, 's3://bucket/a.csv']"
    data = loaded(tmp_path, f"{{train: {train}, eval: test, chat_template: chat.jinja}}").data
    local = [str(tmp_path / name) for name in ("a.jsonl", "data/*.csv", "data/here", "data/gone.csv")]
    assert [source.path for source in data.train_sources] == [*local, "someone/wiki", "s3://bucket/a.csv"]
    assert (data.eval.path, data.chat_template) == (str(tmp_path / "test"), str(tmp_path / "chat.jinja"))


def test_overrides_reach_into_the_short_form_of_a_source(tmp_path):
    data = loaded(tmp_path, "{train: a/b}", "data.train.limit=9", "data.train.split=train[:1%]", "data.eval=0.1").data
    assert (data.train.path, data.train.limit, data.train.split, data.eval) == ("a/b", 9, "train[:1%]", 0.1)


def test_a_resolved_job_loads_as_itself(tmp_path):
    job = job_with(train=[{"path": "a.csv", "weight": 1}, {"path": "b.csv", "weight": 2, "prompt": "{q}"}], eval=0.1)
    (tmp_path / "job.yaml").write_text(dump(job.model_dump(mode="json")))
    assert Job.load(tmp_path / "job.yaml").data == job.data


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rows", [ROWS, pd.DataFrame(ROWS)])
def test_rows_in_memory_survive_a_replace_and_are_saved_as_a_placeholder(tmp_path, rows):
    job = job_with(train=rows, eval=[{"path": rows, "name": "same"}]).replace({"data.train.limit": 1})
    assert job.data.train.path.rows is rows and job.data.eval[0].path.rows is rows
    assert job == job.replace({}) and len(pickle.loads(pickle.dumps(job)).data.train.path.rows) == 1
    (tmp_path / "job.yaml").write_text(dump(job.model_dump(mode="json")))
    assert "secret" not in (tmp_path / "job.yaml").read_text()
    saved = Job.load(tmp_path / "job.yaml")
    with pytest.raises(DataError, match=f"given as <{type(rows).__name__} in memory>.*job.replace"):
        preflight(saved)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"train": {"path": "a.csv", "limt": 5}}, "unknown key 'data.train.limt'. Did you mean 'limit'"),
        ({"train": ["a.csv", {"path": "b.csv", "limit": 0}]}, r"data\.train\.1\.limit is 0"),
        ({"train": []}, "the list is empty"),
        ({"train": 5}, "5 is not a path"),
        ({"train": ""}, "'' is not a path"),
        ({"eval": 10}, "10 is not a fraction"),
        ({"eval": True}, "True is not a fraction"),
        ({"train": {"path": "a.csv", "sample": True}}, "sample needs limit"),
        ({"train": {"path": "a.csv", "encoding": "ansi-1"}}, "not an encoding"),
        ({"train": {"path": "a.csv", "delimiter": "\\t"}}, "one character"),
        ({"train": {"path": "a.csv", "weight": 2}}, "shares of a mixture"),
        ({"train": [{"path": "a.csv", "weight": 2}, "b.csv"]}, "shares of a mixture"),
        ({"eval": {"path": "a.csv", "weight": 2}}, "have no weight"),
        ({"seed": 1}, "did you mean train.seed"),
        ({"prompt": "{a}", "messages": "b"}, "do not go with"),
        ({"train": {"path": "a.csv", "prompt": "{a}"}, "completion": "{b}"}, "remove completion here"),
    ],
)
def test_one_mistake_gets_one_message(data, message):
    with pytest.raises(JobError, match=message) as raised:
        job_with(**data)
    assert "\n" not in str(raised.value)

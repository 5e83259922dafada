import zipfile
from pathlib import Path

import datasets
import pandas
import pytest

import orchestrator
from orchestrator import DataError, Job, JobError
from orchestrator.commands.submit import bundle
from orchestrator.commands.submit.bundle import Bundle
from orchestrator.spec.events import ignore
from orchestrator.spec.paths import with_users_paths
from orchestrator.tasks.prepare import encode
from tests.support.s3 import S3
from tests.support.tiny import write_rows


def unpacked(job, folder):
    Bundle(job).write(folder / "job.zip")
    zipfile.ZipFile(folder / "job.zip").extractall(folder / "cluster")
    return Job.load(folder / "cluster/job.yaml")


def test_only_what_the_job_names_is_sent(tiny_job, tiny_rows, tmp_path):
    project = tmp_path / "my project"
    for name in ("data/venv/b.jsonl", "data/a.jsonl", "data/.hidden.jsonl", "runs/old.jsonl", ".venv/x.jsonl"):
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        write_rows(project / name, tiny_rows["train"])
    for name, text in {".env": "KEY=1", ".gitignore": "data\n", "data/notes.pdf": "", "mine.py": ""}.items():
        (project / name).write_text(text)
    job = tiny_job({"data.train": project / "data", "data.eval": 0.2, "imports": [project / "mine.py"]})
    sent = {name.partition("my project/")[2] for name in Bundle(job).names if "my project" in name}
    assert sent == {"data/a.jsonl", "data/venv/b.jsonl", "mine.py"}

    there = unpacked(job, tmp_path)
    assert (tmp_path / "cluster/orchestrator/__main__.py").is_file()
    assert there.model.path.startswith(str(tmp_path)) and with_users_paths(there.model.path) == job.model.path
    digest = encode(job, ignore).train.digest
    project.rename(tmp_path / "gone")
    assert encode(there, ignore).train.digest == digest and there.imports[0].text == ""


def test_globs_saved_data_sets_and_rows_in_memory_give_the_same_examples(tiny_job, tiny_rows, tmp_path):
    write_rows(tmp_path / "part-1.jsonl", tiny_rows["train"])
    datasets.Dataset.from_list(tiny_rows["train"]).save_to_disk(tmp_path / "saved")
    frame = pandas.DataFrame({"question": pandas.to_datetime(["2020-01-02"] * 2), "answer": [0.1, 2.0]})
    frame["unused"] = [float("nan"), 1]
    job = tiny_job({"data.train": [tmp_path / "part-*.jsonl", tmp_path / "saved", frame], "data.eval": frame})
    here, there = encode(job, ignore), encode(unpacked(job, tmp_path), ignore)
    assert (there.train.digest, there.evals["eval"].digest) == (here.train.digest, here.evals["eval"].digest)


def test_large_data_is_refused_with_advice_and_a_large_model_is_left_behind(tiny_job, monkeypatch):
    monkeypatch.setattr(bundle, "MOST_BYTES", 100)
    with pytest.raises(DataError, match=r"data\.train takes the job's files past.*s3://"):
        Bundle(tiny_job())
    job = tiny_job({"data.train": "s3://bucket/a.jsonl", "data.eval": f"file://{tiny_job().data.eval.path}"})
    small = Bundle(job)
    assert small.names == [] and f"every node must have it at {job.model.path}" in small.left_behind[0]


def test_weights_stay_at_home_for_a_model_that_starts_from_its_config(tiny_job):
    names = {Path(name).name for name in Bundle(tiny_job({"model.init": "random"})).names}
    assert {"config.json", "tokenizer.json"} <= names and "model.safetensors" not in names


@pytest.mark.parametrize(
    ("changes", "address", "message"),
    [
        ({"data.prompt": "{questoin}"}, "127.0.0.1:9", "Did you mean 'question'"),
        ({"resources.env": ["NOT_SET_ANYWHERE"]}, "127.0.0.1:9", "NOT_SET_ANYWHERE, which is not set"),
        ({}, "ray://127.0.0.1:9", "no address of a Jobs API"),
        ({}, "http://me:word@127.0.0.1:9", "holds a password"),
        ({}, "127.0.0.1:9", "no Ray Jobs API answers at http://127.0.0.1:9"),
    ],
)
def test_bad_input_is_refused_here(tiny_job, changes, address, message, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "any")
    with pytest.raises((JobError, DataError), match=message):
        orchestrator.submit(tiny_job(changes), address, quiet=True)


def test_another_kind_of_server_is_no_jobs_api(tiny_job, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "any")
    with S3() as s3, pytest.raises(JobError, match="no Ray Jobs API answers"):
        orchestrator.submit(tiny_job(), s3.uri("").rpartition("=")[2], quiet=True)

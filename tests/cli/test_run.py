import json
import subprocess
import sys
from pathlib import Path

import pytest

import orchestrator
from orchestrator.cli.main import main
from tests.support.command import job_file

HEAVY = ("torch", "transformers", "ray", "deepspeed", "datasets", "pandas")


def refusal(capsys, *arguments):
    status = main([*arguments, "--json"])
    out, err = capsys.readouterr()
    assert "Traceback" not in err and json.loads(out)["error"]["message"] in err
    return status, json.loads(out)["error"]


def test_a_run_leaves_the_documented_folder(tiny_job, capsys):
    job = tiny_job({"adapter": "lora", "output.eval_generate": 2, "train.precision": "auto", "plan.zero": 3})
    capsys.readouterr()  # saving the first tiny model imports DeepSpeed, which prints a warning
    assert main(["run", job_file(job), "train.steps=3", "--no-ray", "train.seed=2", "--json"]) == 0
    out, screen = capsys.readouterr()
    summary, folder = json.loads(out), Path(job.output.path)
    assert json.loads((folder / "summary.json").read_text()) | {"path": str(folder)} == summary
    assert (summary["status"], summary["steps"], summary["recoveries"]) == ("finished", 3, [])
    # Memory is checked in test_planned_run.py, in a process that no other test has used.
    assert min(summary["tokens_per_second"], summary["eval_before"]["loss"]) > 0
    assert summary["plan"].items() <= json.loads((folder / "plan.json").read_text()).items()
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == [1, 2, 3]
    assert all({"loss", "grad_norm", "learning_rate", "tokens"} <= line.keys() for line in lines)
    assert {"adapter_config.json", "adapter_model.safetensors", "tokenizer.json"} <= {
        path.name for path in (folder / "model").iterdir()
    }
    stored = orchestrator.Job.load(folder / "job.yaml")
    assert (stored.train.seed, stored.adapter.alpha) == (2, 32) and stored.train.precision != "auto"
    assert "step 3/3" in screen and screen.count("Before:") == screen.count("After:") == 2
    assert "\x1b" not in screen and "DeepSpeed" not in screen

    assert main(["status", str(folder), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == summary
    assert "not running; it is finished" in refusal(capsys, "stop", str(folder))[1]["message"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train.stpes=3"], "Did you mean 'steps'"),
        (["--no-rey"], "unrecognized arguments"),
        (["data.train=nowhere.jsonl"], "nowhere.jsonl"),
        (["data.prompt={questoin}"], "question"),
        (["plan.zero=2", "plan.offload_parameters=cpu"], "only at ZeRO stage 3"),
        (["plan.zero=1", "train.optimizer=muon"], "Set plan.zero to 0"),
        (["plan.offload_optimizer=nvme"], "resources.nvme_path"),
        (["plan.zero=2", "plan.offload_optimizer=cpu", "train.precision=bf16"], "would change what is learned"),
        (["model.path=./nowhere"], "there is no folder"),
        (["output.path=/proc/run"], "output.path: cannot write"),
        (["model.revision=main"], "is a folder"),
        (["--address", "127.0.0.1:9"], "no Ray cluster answers"),
        (["--no-ray", "--address", "auto"], "only one of the two"),
    ],
)
def test_bad_input_gives_one_message_and_status_2_and_leaves_nothing(tiny_job, capsys, arguments, message):
    job = tiny_job()
    status, error = refusal(capsys, "run", job_file(job), *arguments)
    assert status == 2 and message in error["message"]
    assert not Path(job.output.path).exists()


def test_a_token_budget_below_the_longest_example_is_refused(tiny_job, capsys):
    status, error = refusal(capsys, "run", job_file(tiny_job({"plan.micro_batch_tokens": 9})), "--no-ray")
    assert status == 2 and "the longest example has" in error["message"]


@pytest.mark.parametrize("name", ["notes.txt", "summary.json", "run.json"])
def test_a_folder_that_holds_something_else_is_not_touched(tiny_job, capsys, tmp_path, name):
    (tmp_path / name).write_text('{"mine": true}')
    status, error = refusal(capsys, "run", job_file(tiny_job()), f"output.path={tmp_path}")
    assert status == 2 and name in error["message"]
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: '{"mine": true}'}


@pytest.mark.parametrize(
    "arguments",
    [["--help"], ["train.stpes=1"], ["data.prompt={nothing}"], ["plan.zero=0", "plan.offload_parameters=cpu"]],
)
def test_help_and_mistakes_need_no_heavy_import(tiny_job, arguments):
    command = [sys.executable, "-X", "importtime", "-m", "orchestrator", "run", job_file(tiny_job()), *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == (0 if "--help" in arguments else 2)
    assert "pydantic" in imported and not imported.intersection(HEAVY)


def test_one_device_needs_neither_ray_nor_deepspeed_nor_datasets(tiny_job):
    hidden = "import sys; sys.modules.update(ray=None, deepspeed=None, datasets=None); import orchestrator.__main__"
    done = subprocess.run(
        [sys.executable, "-c", hidden, "run", job_file(tiny_job({"adapter": "lora"})), "--no-ray"],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "Finished: 4 of 4 steps" in done.stdout, done.stderr

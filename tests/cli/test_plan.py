import io
import json

import pytest
from rich.console import Console

import orchestrator
from orchestrator.cli.main import main
from orchestrator.report.plan import show_answer
from orchestrator.spec.units import GIB
from tests.support.command import job_file
from tests.support.planning import LLAMA_1B, bare_job, save_config


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plan")
    keys = {"train.batch_size": 2, "train.steps": 100, "output.path": str(folder / "run")}
    return bare_job(save_config(folder / "model", **LLAMA_1B), keys)


@pytest.fixture
def plan(job, capsys):
    def run(*words, exit_status=0, job=job):
        capsys.readouterr()
        assert main(["plan", job_file(job), "--json", *words]) == exit_status
        output = capsys.readouterr()
        return json.loads(output.out), output.err

    return run


def test_the_answer_has_the_fixed_keys_and_tells_what_was_assumed(plan):
    answer, screen = plan("--gpu", "a100 80gb")
    assert answer["fits"]
    assert answer["plan"]["workers"] == answer["plan"]["accumulation"] == 1
    assert answer["memory"]["tensor_bytes"] < answer["memory"]["device_bytes"] < 79 * GIB
    assert answer["memory"]["host_bytes"] > 0
    assert answer["estimated_seconds"] == pytest.approx(100 * answer["estimated_step_seconds"])
    assert answer["suggestions"] == []
    for words in (
        "1 worker, micro-batches of up to 2 examples and 1,024 tokens, no accumulation",
        "activations",
        "Checkpoint",
        "estimate",
        "--host-memory",
    ):
        assert words in screen
    assert "taken to have 512 tokens" in screen


def test_when_nothing_fits_the_whole_answer_comes_with_status_3(plan):
    machine = ["--gpu", "GTX1060", "--host-memory", "8GiB"]
    answer, screen = plan(*machine, exit_status=3)
    assert not answer["fits"]
    assert answer["memory"]["host_bytes"] > 8 * GIB
    offered = [line[line.rindex("(") + 1 : line.rindex(")")] for line in screen.splitlines() if line.startswith("  - ")]
    assert len(offered) == len(answer["suggestions"]) >= 4
    for arguments in offered:
        assert plan(*machine, *arguments.split())[0]["fits"]


def test_a_shorter_length_and_a_higher_cap_are_the_least_that_fit(plan):
    keys = ["adapter=lora", "data.max_length=65536", "resources.device_memory=3GiB", "--gpu", "H100"]
    changes = {k: v for it in plan(*keys, exit_status=3)[0]["suggestions"] for k, v in it["overrides"].items()}
    assert plan(*keys, f"resources.device_memory={changes['resources.device_memory']}")[0]["fits"]
    assert plan(*keys, f"data.max_length={changes['data.max_length']}")[0]["fits"]
    plan(*keys, f"data.max_length={2 * changes['data.max_length']}", exit_status=3)


def test_gpus_are_the_total_and_ram_is_each_nodes(plan):
    one, four = (plan("plan.zero=3", "--gpu", "L4", "--gpus", "4", "--nodes", nodes)[0] for nodes in "14")
    assert one["plan"]["workers"] == four["plan"]["workers"] == 4
    assert one["memory"]["host_bytes"] > 3 * four["memory"]["host_bytes"]
    assert one["estimated_seconds"] < four["estimated_seconds"]


def test_with_data_and_no_flags_it_plans_real_lengths_for_this_machine(plan, tiny_job, tiny_rows):
    answer, _ = plan("train.steps=null", "train.epochs=2", "resources.workers=1", job=tiny_job())
    longest = max(len(row["question"]) + len(row["answer"]) + 2 for row in tiny_rows["train"])
    assert answer["exact_lengths"]
    assert answer["plan"]["micro_batch_tokens"] == 5 * longest
    assert answer["steps"] == 6


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--gpu", "A10O"], "not a known GPU"),
        (["--gpus", "2"], "--gpu A10G"),
        (["--gpu", "T4", "--gpus", "0"], "--gpus is 0"),
        (["--gpu", "T4", "--gpus", "2", "--nodes", "3"], "total over all nodes"),
        (["--gpu", "T4", "--host-memory", "64"], "--host-memory: '64' is not a size"),
        (["--gpu", "T4", "--address", "auto"], "only one"),
        (["--gpu", "T4", "plan.zero=0", "plan.offload_parameters=cpu"], "only at ZeRO stage 3"),
        (["--gpu", "T4", "model.path=/no/such/folder"], "model.path"),
    ],
)
def test_bad_input_names_the_flag_and_the_remedy(plan, words, message):
    assert message in plan(*words, exit_status=2)[0]["error"]["message"]


def test_the_bar_fills_its_share_and_foreign_text_stays_text(job):
    answer = orchestrator.plan(job, gpu="[red]\x1b[2J 48GB")
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    show_answer(answer, Console(file=stream))
    stream.seek(0)
    screen = stream.read()
    assert r"[red]\x1b[2J" in screen
    (bar,) = (line.strip() for line in screen.splitlines() if line.endswith("|"))
    share = answer.memory.device_bytes / answer.memory.device_limit_bytes
    assert len(bar.rstrip(".|")) == round(60 * share)

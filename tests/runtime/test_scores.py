"""A score is that of the weights and the rows that it is said to be of."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import orchestrator
from orchestrator import JobError, Run, StoppedError
from orchestrator.cli.main import main
from orchestrator.spec.events import Notice
from tests.support.command import job_file
from tests.support.reference import plain_loss
from tests.support.runs import OVERFITTING, UNLIKE, signal_at
from tests.support.tiny import uneven_rows, write_rows


@pytest.fixture
def overfitting(tiny_job, tmp_path):
    return tiny_job({**OVERFITTING, "data.eval": write_rows(tmp_path / "unlike.jsonl", UNLIKE)})


def losses_in(summary, of_earlier_data=False):
    return {it["step"]: it["loss"] for it in summary["evaluations"] if ("earlier_data" in it) == of_earlier_data}


@pytest.mark.parametrize(("patience", "is_resumed", "samples"), [(2, False, 1), (2, True, 0), (20, False, 0)])
def test_with_early_stopping_the_model_and_its_scores_are_the_best(
    overfitting, train, tmp_path, patience, is_resumed, samples
):
    job = overfitting.replace({"train.early_stopping": patience, "output.eval_generate": samples})
    if is_resumed:
        best = train(job.replace({"output.path": tmp_path / "unbroken"})).summary["best_step"]
        with pytest.raises(StoppedError):
            train(job, signal_at(best + 1))
    run = train(job)
    summary, losses = run.summary, losses_in(run.summary)
    best = min(losses, key=losses.get)
    assert summary["steps"] == min(best + patience, 9) and losses[best] < losses[summary["steps"]] - 0.01
    assert (summary["best_step"], summary["model_step"], summary["eval"]["step"]) == (best, best, best)
    assert len(summary["eval"]["samples"]) == samples and list(losses) == list(range(1, summary["steps"] + 1))
    exported = orchestrator.export(run, tmp_path / "out", quiet=True)
    scores = [summary["eval"]["loss"], plain_loss(run.model_path, UNLIKE), plain_loss(exported, UNLIKE)]
    assert scores == pytest.approx([losses[best]] * 3, rel=1e-5)
    assert orchestrator.evaluate(run, quiet=True)["step"] == best
    card = Path(exported, "README.md").read_text()
    assert f"after step {best}." in card and f"loss: {round(losses[best], 4)}" in card


def test_without_early_stopping_the_model_is_the_last(overfitting, train, capsys):
    run = train(overfitting)
    assert run.summary["model_step"] == 9 > run.summary["best_step"]
    assert plain_loss(run.model_path, UNLIKE) == pytest.approx(run.summary["eval"]["loss"], rel=1e-5)
    assert main(["status", run.path]) == 0 and "--checkpoint best" in capsys.readouterr().out


def test_a_damaged_best_checkpoint_is_named_and_the_scores_stay_those_of_the_model(overfitting, train):
    job = overfitting.replace({"train.early_stopping": 20})
    with pytest.raises(StoppedError):
        train(job, signal_at(7))
    best = Run(job.output.path).summary["best_step"]
    next(Path(job.output.path, f"checkpoints/step-{best:08d}").glob("*.safetensors")).unlink()
    run = train(job, (events := []).append)
    assert any(f"The best step, {best}, has no checkpoint" in it.message for it in events if isinstance(it, Notice))
    assert plain_loss(run.model_path, UNLIKE) == pytest.approx(run.summary["eval"]["loss"], rel=1e-5)


@pytest.mark.parametrize("patience", [None, 20])
def test_changed_evaluation_data_keeps_the_earlier_scores_and_the_best_checkpoint(overfitting, train, patience):
    job = overfitting.replace({"train.early_stopping": patience})
    with pytest.raises(StoppedError):
        train(job, signal_at(7))
    before = Run(job.output.path).summary
    best, changed = before["best_step"], [{"question": "x", "answer": "XYZ" * 19 + "XYY"}]
    write_rows(Path(job.data.eval.path), changed)
    run = train(job)
    assert losses_in(run.summary, of_earlier_data=True) == losses_in(before)
    assert run.summary["eval_before"]["loss"] == before["eval_before"]["loss"]
    assert best < 7 and run.checkpoints == [best, 9]
    # The best checkpoint is scored again, so that it can be compared with the steps to come.
    assert list(losses_in(run.summary)) == [best, 8, 9] and run.summary["best_step"] == best
    again = orchestrator.evaluate(run, checkpoint="best", quiet=True)["loss"]
    assert again == pytest.approx(losses_in(run.summary)[best], rel=1e-5) and again != losses_in(before)[best]
    assert run.summary["model_step"] == (best if patience else 9)
    assert plain_loss(run.model_path, changed) == pytest.approx(run.summary["eval"]["loss"], rel=1e-5)
    assert "on earlier data" in Path(orchestrator.write_report(run)).read_text()


def test_going_on_without_evaluation_data_keeps_the_best_checkpoint(overfitting, train):
    with pytest.raises(StoppedError):
        train(overfitting, signal_at(7))
    best = Run(overfitting.output.path).summary["best_step"]
    run = train(overfitting.replace({"data.eval": None, "output.eval_every": None}))
    assert (run.checkpoints, run.summary["best_step"], run.summary["eval"]) == ([best, 9], best, None)


def test_what_check_finds_is_shown_by_run_status_and_report(task_job, task_rows, tmp_path, capsys):
    seen = task_rows["train"][:2]
    new = [row for row in task_rows["eval"] if row["question"] not in {it["question"] for it in task_rows["train"]}]
    files = {
        "data.train": write_rows(tmp_path / "train.jsonl", [*task_rows["train"], task_rows["train"][-1]]),
        "data.eval": write_rows(tmp_path / "eval.jsonl", [new[0], *seen, *new[1:]]),
    }
    job = task_job("classification", {**files, "data.max_length": 60})
    findings = orchestrator.check(job, quiet=True)
    assert findings.duplicates and findings.truncated and findings.evals["eval"].also_in_training == 2
    assert main(["run", job_file(job), "--no-ray"]) == 0
    out, progress = capsys.readouterr()
    run = Run(job.output.path)
    assert run.summary["findings"] == findings.model_dump(exclude={"shown_examples"})
    assert main(["status", run.path]) == 0
    status, page = capsys.readouterr().out, Path(run.path, "report.html").read_text().replace("&#39;", "'")
    for notice in findings.notices:
        assert all(notice.message in text for text in (progress, status, page))
        assert (notice.message in out) == notice.warning

    overlap, apart = run.summary["eval"]["overlap"], orchestrator.evaluate(run, new, quiet=True)
    assert (overlap["trained_on"], overlap["examples"]) == (2, 2 + len(new)) and "overlap" not in apart
    assert overlap["scores_without"] == pytest.approx({key: apart[key] for key in ("loss", "accuracy", "macro_f1")})
    assert apart["loss"] != pytest.approx(run.summary["eval"]["loss"], rel=1e-3)
    beside = f"{run.summary['eval']['loss']:.4f} ({apart['loss']:.4f} without the rows that are trained on)"
    assert all(beside in text for text in (out, status, page))
    assert orchestrator.evaluate(run, quiet=True)["overlap"]["trained_on"] == 2
    assert orchestrator.evaluate(run, seen, quiet=True)["overlap"] == {
        "trained_on": 2,
        "examples": 2,
        "scores_without": {},
    }
    assert "without_those" in Path(orchestrator.export(run, tmp_path / "out", quiet=True), "README.md").read_text()


@pytest.mark.parametrize("release", ["this", "first"])
def test_eval_never_draws_another_split(tiny_job, train, tmp_path, release):
    rows = uneven_rows(20)
    run = train(tiny_job({"data.train": write_rows(tmp_path / "rows.jsonl", rows), "data.eval": 0.2}))
    own = pytest.approx(run.summary["eval"]["loss"], rel=1e-5)
    if release == "first":
        shutil.rmtree(Path(run.path, "inputs"))
    assert orchestrator.evaluate(run, quiet=True)["loss"] == own
    assert orchestrator.evaluate(run, overrides={"data.prompt": "{question}?"}, quiet=True)["loss"] != own
    with pytest.raises(JobError, match="other rows would be held out"):
        orchestrator.evaluate(run, overrides={"data.eval": 0.5}, quiet=True)
    write_rows(tmp_path / "rows.jsonl", [{"question": "new", "answer": "row"}, *rows])
    with pytest.raises(JobError, match="the training data has changed"):
        orchestrator.evaluate(run, overrides={"data.prompt": "{question}?"} if release == "this" else {}, quiet=True)
    if release == "this":
        assert orchestrator.evaluate(run, quiet=True)["loss"] == own


def test_eval_needs_none_of_the_users_data_or_templates(tiny_job, tiny_rows, train, tmp_path):
    (template := tmp_path / "chat.jinja").write_text("{% for m in messages %}{{ m.content }}<|end|>{% endfor %}")
    job = tiny_job({"data.eval": tiny_rows["eval"], "data.chat_template": template, "output.eval_every": 2})
    with pytest.raises(StoppedError):
        train(job, signal_at(2))
    run, options = Run(job.output.path), {"checkpoint": "last", "quiet": True}
    template.write_text("{% for m in messages %}Other words {{ m.content }}<|end|>{% endfor %}")
    for data in (None, tiny_rows["eval"]):
        assert orchestrator.evaluate(run, data, **options)["loss"] == pytest.approx(run.summary["eval"]["loss"])


def test_a_long_answer_is_not_cut_before_it_is_scored_or_shown(tiny_job, train, capsys):
    """After five steps the model writes that letter for as long as it is let."""
    rows, keys = [{"question": "q", "answer": "a" * 300}], {"train.steps": 5, "train.learning_rate": 0.02}
    run = train(tiny_job({"data.train": rows, "data.eval": rows, "output.eval_generate": 1, **keys}))
    assert run.summary["eval"]["samples"][0]["answer"].startswith("a" * 300)
    assert orchestrator.predict(run, prompt="q")["prediction"][0].startswith("a" * 300)
    assert "1 of 1 answers had not ended after 303 tokens" in capsys.readouterr().err


def test_an_adapter_that_peft_would_misread_is_exported_only_merged(tiny_job, train, tmp_path):
    run = train(tiny_job({"adapter": {"type": "lora", "targets": ["dt_proj"]}, "train.steps": 1}, "mamba"))
    with pytest.raises(JobError, match=r"Mamba's dt_proj\. Add --merge"):
        orchestrator.export(run, tmp_path / "out", quiet=True)
    assert orchestrator.export(run, tmp_path / "out", merge=True, quiet=True)


def change_one_small_tensor(folder):
    weights = load_file(folder / "model.safetensors")
    weights["model.layers.1.input_layernorm.weight"] = weights["model.layers.1.input_layernorm.weight"] * 2
    save_file(weights, folder / "changed", {"format": "pt"})
    (folder / "changed").replace(folder / "model.safetensors")


def change_the_config(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 1.0}))


@pytest.mark.parametrize("change", [change_one_small_tensor, change_the_config, shutil.rmtree])
def test_a_base_that_has_changed_is_refused(tiny_job, tiny_model, train, tmp_path, change):
    base = shutil.copytree(tiny_model(vocab_size=100_000), tmp_path / "base")  # too large to be sampled whole
    job = tiny_job({"model.path": base, "adapter": "lora", "train.steps": 1, "train.batch_size": 1, "data.eval": None})
    run = train(job)
    change(base)
    uses = [
        lambda: orchestrator.evaluate(run, UNLIKE, quiet=True),
        lambda: orchestrator.predict(run, prompt="a", checkpoint="last", quiet=True),
        lambda: orchestrator.export(run, tmp_path / "out", merge=True, quiet=True),
        lambda: orchestrator.export(run, tmp_path / "out", quiet=True),
    ]
    for use in uses:
        with pytest.raises(JobError, match=r"(have changed since|is gone).*Put the original back"):
            use()
    with pytest.raises(JobError, match=r"the model's files|no folder"):
        train(job)
    assert not (tmp_path / "out").exists()


def test_whole_weights_need_their_base_only_as_dpos_reference(task_job, tiny_model, train, tmp_path):
    base = shutil.copytree(tiny_model(), tmp_path / "base")
    run = train(task_job("dpo", {"model.path": base, "train.steps": 1}))
    change_one_small_tensor(base)
    assert len(orchestrator.predict(run, prompt="a", max_new_tokens=1, quiet=True)) == 1
    with pytest.raises(JobError, match="have changed since"):
        orchestrator.evaluate(run, quiet=True)


def test_an_adapter_that_leaves_out_the_experts_says_so(tiny_job, train):
    def warnings(adapter):
        run = train(tiny_job({"adapter": adapter, "train.steps": 1, "data.eval": None}, "mixtral"))
        return [it["message"] for it in run.summary["findings"]["notices"] if "experts" in it["message"]]

    (warning,) = warnings("dora")
    assert "adapts only k_proj, o_proj, q_proj, v_proj" in warning
    assert not warnings({"type": "lora", "targets": ["q_proj"]})

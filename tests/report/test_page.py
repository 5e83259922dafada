"""report.html, in a real browser."""

import json
import shutil
from pathlib import Path

import pytest

import orchestrator
from orchestrator import JobError, StoppedError
from orchestrator.cli.main import main
from orchestrator.report.page import charts
from orchestrator.spec.events import Stepped
from orchestrator.storage.sweep import Record, SweepFolder, Trial
from tests.support.tiny import write_rows

HOSTILE = "</script><img src=x onerror=alert(1)><b>"


@pytest.fixture(scope="module")
def browser():
    from selenium import webdriver

    programs = [shutil.which(name) for name in ("chromium", "chromedriver")]
    if not all(programs):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = programs[0]
    for flag in ("headless", "no-sandbox", "disable-dev-shm-usage", "disable-background-networking"):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(programs[1])) as driver:
        yield driver


def opened(browser, path):
    """The text of the page, and what is drawn under each heading."""
    browser.get(Path(path).as_uri())
    drawn = browser.execute_script("""
        return Object.fromEntries([...document.querySelectorAll(".chart")].map(chart => [
            chart.previousElementSibling.textContent,
            {traces: chart.data, paths: chart.querySelectorAll(".js-line, .hm image").length, text: chart.textContent}
        ]))""")
    assert not [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"]
    assert not browser.execute_script("return document.querySelectorAll('img, b').length")
    return browser.find_element("tag name", "body").text, drawn


@pytest.fixture(scope="module")
def classifier(tiny_job, tmp_path_factory):
    rows = [{"text": f"{HOSTILE} {n}", "label": [HOSTILE, "plain"][n % 2]} for n in range(10)]
    file = write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", rows)
    keys = {"task": "classification", "data": {"train": file, "eval": file}, "output.eval_generate": 2}
    return orchestrator.run(tiny_job(keys), ray=False, quiet=True)


@pytest.mark.slow
def test_a_runs_own_page_draws_its_numbers_and_keeps_its_text_as_text(browser, classifier):
    text, drawn = opened(browser, Path(classifier.path, "report.html"))
    assert drawn["Training loss"]["traces"][0]["y"] == [line["loss"] for line in classifier.metrics]
    assert {"Evaluation accuracy", "Gradient norm", "Tokens a second"} < drawn.keys()
    assert all(chart["paths"] for chart in drawn.values())
    assert [trace["name"] for trace in drawn["Peak memory, GiB"]["traces"]] == ["measured", "predicted"]
    assert sum(map(sum, drawn["Confusion matrix"]["traces"][0]["z"])) == 10
    assert HOSTILE in drawn["Confusion matrix"]["text"] and f"{HOSTILE} 0" in text
    assert "finished" in text and json.loads(Path(classifier.path, "plan.json").read_text())["reason"] in text


@pytest.mark.slow
def test_a_sweep_is_compared_by_what_differs_with_recoveries_marked(browser, tiny_job, train, tmp_path, monkeypatch):
    def fail_once(event):
        if isinstance(event, Stepped) and event.step == 3 and not failed:
            failed.append(event)
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    folder, failed = SweepFolder(str(tmp_path / "sweep")), []
    for number, rate in ((1, 0.001), (2, 0.002)):
        train(tiny_job({"train.learning_rate": rate, "output.path": folder.trial_path(number)}), fail_once)
    trials = [Trial(number=number, overrides={}, status="finished", value=-number) for number in (1, 2)]
    Record(kind="orchestrator sweep", metric="eval.loss", identity={}, trials=trials).write(folder.record_file)
    monkeypatch.setattr(charts, "MOST_POINTS", 2)
    assert main(["report", folder.path]) == 0
    text, drawn = opened(browser, tmp_path / "sweep/report.html")
    assert [(it["name"], it["x"]) for it in drawn["Training loss"]["traces"]] == [
        (f"trial-00{n}", [2, 4]) for n in (2, 1)
    ]
    assert "recovery" in drawn["Training loss"]["text"] and "Recovering after step" in text
    assert "train.learning_rate" in text and "train.batch_size" not in text and "is trial 2" in text


def test_text_from_the_data_is_never_written_as_markup(classifier):
    page = Path(classifier.path, "report.html").read_text()
    assert "onerror=alert(1)" in page
    assert "<img src=x" not in page


def test_a_stopped_run_has_a_page_too(tiny_job, monkeypatch):
    monkeypatch.setattr("orchestrator.cluster.stopping.Stopper.poll", lambda self: self.unsaved_work)
    with pytest.raises(StoppedError):
        orchestrator.run(job := tiny_job(), ray=False, quiet=True)
    assert "<td>stopped</td>" in Path(job.output.path, "report.html").read_text()


def test_no_other_kind_of_file_is_written_over(classifier, tmp_path):
    with pytest.raises(JobError, match=r"no \.html file"):
        orchestrator.write_report(classifier, to=Path(classifier.path, "job.yaml"))
    with pytest.raises(JobError, match="is not a run folder"):
        orchestrator.write_report(classifier, tmp_path)


def test_a_report_replaces_an_earlier_one_and_no_other_file(tiny_job, train, tmp_path, monkeypatch):
    runs = [train(tiny_job({"train.steps": 1})) for _ in range(2)]
    monkeypatch.chdir(tmp_path)
    for name in ("mine.html", "report.html"):
        (tmp_path / name).write_text("<p>Months of work</p>")
    for options in ({"to": "mine.html"}, {}):
        with pytest.raises(orchestrator.JobError, match="exists, and is no report"):
            orchestrator.write_report(*runs, **options)
    assert {file.read_text() for file in tmp_path.iterdir()} == {"<p>Months of work</p>"}
    orchestrator.write_report(runs[0], to="new.html")
    orchestrator.write_report(*runs, to="new.html")
    assert "<title>2 runs</title>" in (tmp_path / "new.html").read_text()

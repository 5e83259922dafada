import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator import Job, JobError
from orchestrator.spec import yaml_text
from orchestrator.spec.overrides import from_arguments
from orchestrator.spec.task_keys import MOST_LABELS
from orchestrator.storage.run_folder import RunFolder

MINIMAL = "task: sft\nmodel: {path: some/model}\ndata: {train: rows.jsonl}\n"


@pytest.fixture
def load(tmp_path):
    def job(extra="", *arguments, text=MINIMAL, encoding="utf-8"):
        path = tmp_path / "job.yaml"
        path.write_bytes((text + extra).encode(encoding))
        return Job.load(path, from_arguments(arguments, Job))

    return job


def test_numbers_are_numbers_and_no_is_text(load):
    job = load("train: {learning_rate: 1e-5}\n", text=MINIMAL.replace("rows.jsonl", "rows.jsonl, completion: no"))
    assert (job.train.learning_rate, job.data.completion) == (0.00001, "no")


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("trian: {}", "unknown key 'trian'. Did you mean 'train'"),
        ("train: {learning_rat: 1}", "unknown key 'train.learning_rat'. Did you mean 'learning_rate'"),
        ("batch_size: 4", "belongs at 'train.batch_size'"),
        ("train.steps: 4", "belongs at 'train.steps'"),
        ("train: {steps: ten}", "train.steps is 'ten', but should be a valid integer"),
        ("train: {steps: true}", "train.steps is True"),
        ("train: {steps: 0}", "greater than 0"),
        ("train: {steps: 5, epochs: 1}", "steps or epochs, not both"),
        ("train: {learning_rate: .nan}", "finite"),
        ("train: {precision: fp8}", "'bf16'"),
        ("train: 5", "train is 5, but should be a mapping"),
        ("adapter: {type: ia3, rank: 4}", "IA3 has no rank"),
        ("plan: {zero: 4}", "plan.zero is 4"),
        ("resources: {workers: 0}", "resources.workers: there must be at least 1"),
        ("resources: {workers: two}", "resources.workers: 'two' is neither"),
        ("resources: {workers: {min: 4, max: 2}}", "max is below min"),
        ("resources: {device_memory: 16}", "add a unit"),
        ("output: {checkpoint_every: soon}", "output.checkpoint_every: 'soon' is not a time"),
        ("output: {checkpoint_every: 0.5}", "neither a number of steps nor a time"),
        ("output: {eval_generate: 2}", "set data.eval"),
        ("task: sft", "line 4.*duplicate key"),
        ("train:\n\tsteps: 1", "line 5.*no tabs"),
        ("train: {seed: !!python/object/apply:os.getpid []}", "could not determine a constructor"),
    ],
)
def test_a_mistake_is_named_with_its_file_and_key(load, extra, message):
    with pytest.raises(JobError, match=rf"job\.yaml.*{message}"):
        load(extra)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_as_a_clean_one(load, encoding):
    text = MINIMAL.replace("rows.jsonl", "rows.jsonl, prompt: 'café {q}'")
    assert load(text=text.replace("\n", "\r\n"), encoding=encoding) == load(text=text)


def test_a_legacy_encoding_is_named(load):
    with pytest.raises(JobError, match="Save it as UTF-8"):
        load("# café\n", encoding="cp1252")


@pytest.mark.parametrize(
    "extra",
    [
        "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}, *a{n - 1}]\n" for n in range(1, 15)),
        "a: &a [*a]",
        "a: " + "[" * 5000,
    ],
    ids=["aliases", "cycle", "nesting"],
)
def test_input_past_the_limits_is_refused_unexpanded(load, extra):
    with pytest.raises(JobError, match="10,000 values or 20 levels"):
        load(extra)


def test_a_huge_file_is_refused(load):
    with pytest.raises(JobError, match="too large for a job file"):
        load("#" * yaml_text.TYPED.file_bytes)


def test_paths_follow_the_file_and_overrides_the_working_directory(load, tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert load("output: {path: out}").output.path == str(tmp_path / "out")
    assert load("output: {path: out}", "output.path=out").output.path == str(tmp_path / "elsewhere/out")
    assert load().output.path == str(tmp_path / "elsewhere/runs/job")
    assert load().model.path == "some/model"


def test_overrides_reach_short_forms_keep_text_and_remove_keys(load):
    job = load(
        "adapter: lora\ntrain: {steps: 3}",
        *("adapter.rank=4", "adapter.targets=[q, v]", "data.prompt=Q: {q} # 1", "train.steps=null", "train.epochs=2"),
    )
    assert (job.adapter.type, job.adapter.rank, job.adapter.targets) == ("lora", 4, ["q", "v"])
    assert (job.data.prompt, job.train.steps, job.train.epochs) == ("Q: {q} # 1", None, 2)


def test_an_override_of_steps_or_epochs_replaces_the_other(load):
    by_steps, by_epochs = load("train: {epochs: 3}", "train.steps=2"), load("train: {steps: 9}", "train.epochs=2")
    assert (by_steps.train.steps, by_steps.train.epochs, by_steps.train.total_steps(100)) == (2, None, 2)
    assert (by_epochs.train.steps, by_epochs.train.epochs) == (None, 2)
    assert by_epochs.with_defaults().replace({"train.steps": 5}).train.epochs is None
    assert load("train: {epochs: 3}", "train.steps=null").train.epochs == 3
    with pytest.raises(JobError, match="not both"):
        load("", "train.steps=2", "train.epochs=1")


def test_a_stored_job_with_the_most_labels_is_read_back(load, tmp_path):
    names = {str(number): f"the label with the number {number}" for number in range(MOST_LABELS)}
    task = {"type": "classification", "labels": list(names.values())}
    job, folder = load().replace({"task": task, "data.label_map": names}), RunFolder(str(tmp_path / "run"))
    folder.write_job(job)
    file = tmp_path / "run/job.yaml"
    assert folder.job() == job
    file.write_bytes(file.read_text().replace("\n", "\r\n").encode("utf-8-sig"))  # as edited on Windows
    assert Job.load(file) == job


@pytest.mark.parametrize(
    ("argument", "message"),
    [("steps", "not an override"), ("train.stepz=1", "Did you mean 'steps'"), ("model.path.x=1", "not a mapping")],
)
def test_a_bad_override_is_named(load, argument, message):
    with pytest.raises(JobError, match=message):
        load("", argument)


def test_replace_validates_and_leaves_the_original(load):
    job = load()
    assert (job.replace({"train.seed": 1}).train.seed, job.train.seed) == (1, 0)
    with pytest.raises(JobError, match=r"train\.seed"):
        job.replace({"train.seed": "one"})


_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(st.characters(codec="utf-8")),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("abno", min_size=1), inner, max_size=3),
    max_leaves=8,
)


@given(_VALUES)
def test_what_is_dumped_is_read_back(value):
    assert yaml_text.parse(yaml_text.dump({"key": value}), "test") == {"key": value}


@given(
    st.sampled_from(["task", "model", "adapter", "train", "resources.workers", "plan.zero", "output.checkpoint_every"]),
    _VALUES,
)
def test_any_value_gives_a_job_or_a_job_error(key, value):
    job = Job(task="sft", model={"path": "some/model"}, data={"train": "rows.jsonl"}, output={"path": "out"})
    try:
        assert isinstance(job.replace({key: value}), Job)
    except JobError as error:
        assert key.split(".")[0] in str(error)

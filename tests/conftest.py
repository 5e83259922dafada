import functools
import gc
import itertools
import os
from pathlib import Path

import pytest
from hypothesis import settings

from orchestrator import Job
from orchestrator.storage import lease

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # spinning threads starve the other processes of a test
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # the other cores have tests of their own

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

SHARED = Path(__file__).parents[2] / "shared"

# Their files take longest. Started last, one of them would leave the other cores idle.
FIRST_FOLDERS = ("end_to_end", "engine")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting imports the libraries, whose objects the garbage collector would search again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports its objects as leaked


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.parent.name not in FIRST_FOLDERS)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture(scope="module", autouse=True)
def short_garbage_collections():
    """Every run collects garbage. This spares it the libraries that earlier test files have imported meanwhile."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def unrivalled_leases():
    """A run in this process does not wait for a rival that claims its folder at the same moment."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lease, "_SETTLE_SECONDS", 0)
        yield


@pytest.fixture(scope="session")
def shared():
    """The folder of public data sets and reference figures beside the repository."""
    if not SHARED.is_dir():
        pytest.skip("needs the public data in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """tiny_model("gpt2", n_layer=3) is the folder of such a model, with a tokenizer."""
    from tests.support.tiny import save_model

    @functools.cache
    def folder(family="llama", **changes):
        return save_model(tmp_path_factory.mktemp(family), family, **changes)

    return folder


@pytest.fixture(scope="session")
def tiny_rows():
    from tests.support.tiny import uneven_rows

    return {"train": uneven_rows(11), "eval": uneven_rows(5, seed=1)}


@pytest.fixture(scope="session")
def tiny_job(tmp_path_factory, tiny_model, tiny_rows):
    """tiny_job({"train.steps": 2}) is a job on `tiny_rows`, with a run folder of its own."""
    from tests.support.tiny import write_rows

    folder, numbers = tmp_path_factory.mktemp("jobs"), itertools.count()
    data = {
        **{name: str(write_rows(folder / f"{name}.jsonl", rows)) for name, rows in tiny_rows.items()},
        "prompt": "{question}=",
        "completion": "{answer}",
    }
    train = {"batch_size": 5, "steps": 4, "learning_rate": 3e-3, "weight_decay": 0.1, "warmup": 2, "precision": "fp32"}

    def job(overrides=None, family="llama"):
        output = {"path": str(folder / f"run-{next(numbers)}")}
        base = Job(task="sft", model={"path": str(tiny_model(family))}, data=data, train=train, output=output)
        return base.replace(overrides or {})

    return job


@pytest.fixture(scope="session")
def task_rows(tiny_rows):
    from tests.support.tasks import with_answers

    return {name: with_answers(rows) for name, rows in tiny_rows.items()}


@pytest.fixture(scope="session")
def task_job(tiny_job, tiny_model, task_rows, tmp_path_factory):
    """task_job("dpo", {"adapter": "lora"}, "t5") is like `tiny_job`, on `task_rows`."""
    from tests.support.tasks import KEYS
    from tests.support.tiny import write_rows

    folder = tmp_path_factory.mktemp("rows")
    files = {name: write_rows(folder / f"{name}.jsonl", rows) for name, rows in task_rows.items()}

    def job(task, overrides=None, family="llama"):
        if task == "distill":  # the teacher is of another depth, and its head is padded
            depth = {"num_layers" if family == "t5" else "num_hidden_layers": 3}
            teacher = str(tiny_model(family, vocab_size=272, **depth))
            return tiny_job({"task": {"type": task, "teacher": teacher}, **(overrides or {})}, family)
        return tiny_job({**KEYS[task], "data": KEYS[task]["data"] | files, **(overrides or {})}, family)

    return job


@pytest.fixture(scope="session")
def train():
    """Runs a job in this process. `on_event` hears its events, and may interfere."""
    from tests.support.in_process import run_in_process

    return run_in_process

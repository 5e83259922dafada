import datasets
import httpx2
import pytest
from huggingface_hub.errors import HfHubHTTPError

from orchestrator import DataError, JobError
from tests.data.helpers import cells_of, numbered, written

TRAIN, TEST = numbered(200), numbered(5, "test")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    splits = {"train": datasets.Dataset.from_list(TRAIN), "test": datasets.Dataset.from_list(TEST)}
    datasets.DatasetDict(splits).save_to_disk(folder)
    return folder


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """A data set with two subsets, laid out as on the hub."""
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    configs = "".join(f"- config_name: {name}\n  data_dir: {name}\n" for name in ("en", "ja"))
    written(tmp_path / "clone" / "README.md", f"---\nconfigs:\n{configs}---\n")
    written(tmp_path / "clone" / "en" / "train.jsonl", TEST)
    written(tmp_path / "clone" / "ja" / "train.jsonl", TRAIN)
    return tmp_path / "clone"


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, TRAIN),
        ({"role": "eval"}, TEST),
        ({"split": "train[:1%]"}, TRAIN[:2]),
        ({"split": "train[-3:]+test"}, TRAIN[-3:] + TEST),
    ],
)
def test_splits_and_slices_of_a_saved_folder(saved, keys, expected):
    assert cells_of(saved, **keys) == expected


def test_a_saved_folder_may_be_a_single_split(saved):
    assert cells_of(saved / "test") == cells_of(saved / "test", role="eval") == TEST


@pytest.mark.parametrize("split", ["validation", "train[:0.5%]", "train[:200%]"])
def test_an_unknown_split_is_refused_with_the_choices(saved, split):
    with pytest.raises(JobError, match="Choose from: train, test"):
        cells_of(saved, split=split)


def test_an_empty_slice_is_refused(saved):
    with pytest.raises(DataError, match="has no rows"):
        cells_of(saved, split="test[:1%]")


def test_a_clone_is_read_by_subset_and_split(clone):
    assert cells_of(clone, subset="ja", split="train[:1%]") == TRAIN[:2]
    with pytest.raises(DataError, match=r"'en', 'ja'"):
        cells_of(clone, subset="de")


def test_a_hub_id_is_passed_on_with_its_subset_and_revision(clone, monkeypatch):
    load, calls = datasets.load_dataset, []

    def load_from_clone(path, subset, revision):
        calls.append((path, revision))
        return load(str(clone), subset)

    monkeypatch.setattr(datasets, "load_dataset", load_from_clone)
    assert cells_of("someone/wiki", subset="ja", split="train[:1%]", revision="v2") == TRAIN[:2]
    assert calls == [("someone/wiki", "v2")]
    with pytest.raises(JobError, match="no validation or test split"):  # and not the training rows, in silence
        cells_of("someone/wiki", subset="ja", role="eval")


def test_a_hub_that_limits_requests_is_waited_for(clone, monkeypatch):
    load, refusal = datasets.load_dataset, httpx2.Response(429, request=httpx2.Request("GET", "http://localhost"))
    errors = [HfHubHTTPError("Too many requests", response=refusal)]

    def load_at_second_try(path, subset, revision):
        if errors:
            raise errors.pop()
        return load(str(clone), subset)

    monkeypatch.setattr(datasets, "load_dataset", load_at_second_try)
    monkeypatch.setattr("orchestrator.spec.hub.PAUSE_SECONDS", 0)
    assert cells_of("someone/wiki", subset="ja", split="train[:1%]") == TRAIN[:2] and not errors


def test_a_name_that_is_nowhere_gets_both_explanations(monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(DataError, match="neither a file or folder nor a data set"):
        cells_of("data/missing")

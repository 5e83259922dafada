"""What every kind of storage must do: a local folder, and S3 and GCS through Arrow's clients.

The servers grant only the rights of `infra/aws` and `clusters/gcp.yaml`, and S3's role is limited to one prefix.
"""

import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load

import orchestrator
from orchestrator import JobError, RunError
from orchestrator.spec.events import Progress, StateFile, ignore
from orchestrator.spec.units import MIB
from orchestrator.storage import lease, retry
from orchestrator.storage.checkpoints import Checkpoints, DamagedCheckpointError, check_here, sha256_of
from orchestrator.storage.journal import Journal
from orchestrator.storage.lease import Lease, live_owner, read_owner, request_stop
from orchestrator.storage.location import Location, require_bucket
from orchestrator.storage.retry import explaining_storage, with_retries
from orchestrator.storage.run_folder import RunFolder, contents
from orchestrator.storage.sweep import Record, Sweep, SweepFolder
from tests.support import gcs, s3
from tests.support.stores import FAULTS, Disk

RUN = "team/run"


@pytest.fixture(params=["s3", "gcs"])
def server(request):
    yield from _served(request.param)


@pytest.fixture(params=["local", "s3", "gcs"])
def store(request, tmp_path):
    if request.param == "local":
        yield Disk(tmp_path)
    else:
        yield from _served(request.param)


def _served(kind):
    with s3.S3(s3.granted_rights(), prefix="team/") if kind == "s3" else gcs.GCS(gcs.granted_rights()) as served:
        yield served


@pytest.fixture
def folder(store):
    return Location(store.uri(RUN))


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(retry, "PAUSES", (0.01,) * len(retry.PAUSES))
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)
    monkeypatch.setattr(lease, "_SETTLE_SECONDS", 0)


def names(folder):
    return [child.name for child in folder.children()]


def save(checkpoints, step, content=b"state", name="share.safetensors"):
    (checkpoints.folder(step) / name).write(content)
    file = StateFile(name=name, size=len(content), sha256=sha256_of([content]), slices={})
    checkpoints.commit(Progress(step=step), [file])


def test_a_listing_names_files_and_folders_once(store, folder):
    assert (names(folder), folder.exists()) == ([], False)
    for name in ["a b+ü.txt", "deep/er/file", *(f"many/{number}" for number in range(25))]:
        (folder / name).write(name)
    Location(store.uri(f"{RUN}-2/other")).write("")
    assert names(folder) == contents(folder) == ["a b+ü.txt", "deep", "many"]
    assert (names(folder / "deep"), len(names(folder / "many"))) == (["er"], 25)
    assert (folder / "deep").exists() and not (folder / "deep").is_file()
    assert (folder / "a b+ü.txt").read().decode() == "a b+ü.txt"


def test_a_file_is_replaced_whole_or_not_at_all(store, folder):
    file = folder / "file"
    file.write("old")
    with pytest.raises(KeyboardInterrupt), file.create() as stream:
        stream.write(b"half")
        raise KeyboardInterrupt
    assert (file.read(), store.keys()) == (b"old", {f"{RUN}/file"})
    with file.create() as stream:
        stream.write(b"newer")
    assert (file.read(), file.size()) == (b"newer", 5)
    file.write("")
    assert (file.read(), list(file.blocks())) == (b"", [])


def test_a_copy_that_is_cut_short_leaves_nothing(store, folder):
    def blocks():
        yield b"half"
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        (folder / "file").write_blocks(blocks)
    assert store.keys() == set()


def test_what_is_absent_can_be_removed_but_not_read(store, folder):
    (folder / "absent").remove()
    for read in (Location.read, Location.open):
        with pytest.raises(FileNotFoundError):
            read(folder / "absent")
    for name in ("tree/a", "tree/b/c", "tree-2"):
        (folder / name).write("")
    (folder / "tree").remove()
    assert (store.keys(), names(folder)) == ({f"{RUN}/tree-2"}, ["tree-2"])


def test_a_claim_excludes_others_hears_a_stop_and_leaves_nothing(store, folder):
    with Lease(folder, ignore, bool), pytest.raises(JobError, match="is in use"):
        Lease(folder, ignore, bool).__enter__()
    assert store.keys() == set()
    asked = threading.Event()
    with Lease(folder, ignore, asked.set):
        request_stop(folder, live_owner(folder))
        assert asked.wait(30)
    assert (store.keys(), contents(folder)) == (set(), [])


def test_only_a_committed_checkpoint_counts_and_pruning_keeps_what_it_should(store, folder):
    checkpoints = Checkpoints(folder)
    (checkpoints.folder(2) / "never-committed").write("")
    (checkpoints.folder(5) / "of-an-earlier-attempt").write("")
    for step in (1, 3, 4, 5):
        save(checkpoints, step)
    (checkpoints.folder(6) / "on-its-way").write("")
    assert Checkpoints(folder).steps() == [1, 3, 4, 5]
    checkpoints.prune(5, keep=1, also=[3])
    assert checkpoints.open(5, check_here).step == 5
    kept = {f"step-0000000{step}/{name}" for step in (3, 5) for name in ("checkpoint.json", "share.safetensors")}
    assert store.keys() == {f"{RUN}/checkpoints/{name}" for name in (*kept, "step-00000006/on-its-way")}


def test_a_damaged_checkpoint_is_found(folder):
    checkpoints = Checkpoints(folder)
    save(checkpoints, 1)
    (checkpoints.folder(1) / "share.safetensors").write("STATE")
    with pytest.raises(DamagedCheckpointError, match="fails its checksum"):
        checkpoints.open(1, check_here)


def test_a_journal_holds_every_line(folder):
    journal = Journal(folder / "lines", b"0\n")
    for line in "123":
        journal.append(line)
    journal.flush(durably=True)
    assert (folder / "lines").read() == b"0\n1\n2\n3\n"


def test_a_sweeps_folder_is_begun_and_found_again(store):
    sweep = SweepFolder(store.uri(RUN))
    sweep.refuse_if_foreign()
    sweep.best_job_file.remove()
    (Location(sweep.trial_path(1)) / "run.json").write("{}")
    with pytest.raises(JobError, match="trial-001 is there"):
        sweep.refuse_if_foreign()
    Record(kind="orchestrator sweep", metric="eval.loss", higher_is_better=False, identity={}).write(sweep.record_file)
    sweep.refuse_if_foreign()
    assert Sweep(store.uri(RUN)).status == "stopped"


def test_a_run_is_pruned_trained_on_from_and_exported(store, tiny_job, train, tmp_path_factory):
    """Its adapter's base is in a folder of its own, which only a right listing finds."""
    keys = {"adapter": "lora", "model.init": "random", "data.eval": None, "output.checkpoint_every": 1}
    run = train(tiny_job({**keys, "train.steps": 3, "output.keep": 1, "output.path": store.uri(RUN)}))
    assert (run.status, run.checkpoints) == ("finished", [3])
    longer = train(tiny_job(keys), from_run=run.path)
    assert [line["step"] for line in longer.metrics] == [1, 2, 3, 4]
    local, remote = tmp_path_factory.mktemp("export"), Location(store.uri("team/export"))
    orchestrator.export(run, local, merge=True, quiet=True)
    orchestrator.export(run, remote.root, merge=True, checkpoint="last", quiet=True)
    weights = [load((Location(str(place)) / "model.safetensors").read()) for place in (remote.root, local)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    with pytest.raises(JobError, match="holds other files"):
        orchestrator.export(run, store.uri("team/"), quiet=True)


@pytest.mark.parametrize(
    "fault", [fault if "answer" in fault else pytest.param(fault, marks=pytest.mark.slow) for fault in FAULTS]
)
def test_a_fault_in_any_kind_of_request_costs_only_a_retry(server, fault):
    server.fail_first_of_each_method(fault)
    checkpoints = Checkpoints(Location(server.uri(RUN)))
    save(checkpoints, 1, os.urandom(11 * MIB))  # two of S3's parts
    assert checkpoints.open(1, check_here).step == 1
    checkpoints.discard(1)
    assert server.keys() == set() and server.counts().faults[fault] >= 4


def test_a_download_that_is_cut_goes_on_where_it_was(server):
    file, content = Location(server.uri(RUN)) / "file", random.Random(0).randbytes(3 * MIB)
    file.write(content)
    server.fail_downloads(["answer cut", "answer cut", None, "answer cut"])
    with file.open() as stream:
        stream.seek(MIB // 2)
        assert stream.read(10) + stream.read() == content[MIB // 2 :]
    assert server.counts().faults["answer cut"] == 3


def test_verifying_takes_a_request_for_16_mib_at_most(server):
    checkpoints, content = Checkpoints(Location(server.uri(RUN))), bytes(96 * MIB)
    save(checkpoints, 1, content)
    files = checkpoints.open(1, lambda folder, files: []).manifest.files
    server.reset_counts()
    assert check_here(checkpoints.folder(1), files) == [None]
    assert server.counts().requests.total() <= len(content) / (16 * MIB)


def test_a_claim_that_is_renewed_during_the_reading_is_not_taken_for_gone(server):
    folder = Location(server.uri(RUN))
    owner = lease.Owner(token="other", host="far", machine="another", pid=1, started=0, renewed=1)
    owner.write(folder / lease.OWNER_FILE)
    server.fail_downloads(["late"])
    with ThreadPoolExecutor(1) as thread:
        reading = thread.submit(read_owner, folder)
        while not server.counts().faults:
            time.sleep(0.01)
        owner.model_copy(update={"renewed": time.time()}).write(folder / lease.OWNER_FILE)
        assert reading.result().token == "other"


@pytest.mark.parametrize("action", [Location.read, Location.children, Location.remove, lambda file: file.write("")])
def test_a_refused_permission_is_said_at_once(server, action):
    file = Location(server.uri(RUN)) / "file"
    server.grant(set())
    with pytest.raises(JobError, match=r"ACCESS_DENIED|PERMISSION_DENIED") as refusal, explaining_storage(file):
        with_retries(lambda: action(file))
    assert "Check your credentials" in str(refusal.value) and "\n" not in str(refusal.value)
    assert server.counts().requests.total() == 1


def test_an_outage_is_waited_for_once_however_the_calls_are_nested(monkeypatch):
    calls = []

    def fail():
        calls.append(None)
        raise OSError("it is away")

    with pytest.raises(RunError, match="it is away"), explaining_storage("there"):
        with_retries(lambda: with_retries(fail))
    assert len(calls) == len(retry.PAUSES) + 1


def test_a_role_may_be_limited_to_the_runs_own_folder():
    with s3.S3(s3.granted_rights(), prefix=f"{RUN}/") as server:
        require_bucket(server.uri(RUN), "output.path")
        folder = RunFolder(server.uri(RUN))
        folder.refuse_if_foreign()
        with Lease(folder.location, ignore, bool):
            save(folder.checkpoints, 1)
            folder.checkpoints.discard(1)
        assert server.keys() == set()


def test_a_missing_bucket_is_named_though_the_role_may_not_ask_for_buckets(server):
    with pytest.raises(JobError, match="there is no bucket 'misspelt'"):
        require_bucket(server.uri(RUN).replace("bucket-1", "misspelt"), "output.path")

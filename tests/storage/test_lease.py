import threading
import time

import pytest

from orchestrator import JobError
from orchestrator.spec.events import ignore
from orchestrator.storage import lease
from orchestrator.storage.lease import OWNER_FILE, Lease, Owner, live_owner, request_stop
from orchestrator.storage.location import Location


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)
    monkeypatch.setattr(lease, "LAPSE_SECONDS", 1.5)
    return Location(str(tmp_path))


def claim_from_afar(folder):
    Owner(token="other", host="far", machine="another", pid=1, started=0, renewed=time.time()).write(
        folder / OWNER_FILE
    )


def test_a_second_owner_is_refused_until_the_first_has_left(folder):
    with Lease(folder, ignore, bool), pytest.raises(JobError, match="is in use by process"):
        Lease(folder, ignore, bool).__enter__()
    assert live_owner(folder) is None
    with Lease(folder, ignore, bool) as second:
        assert second.is_held()


def test_an_owner_on_another_machine_counts_while_it_renews(folder):
    claim_from_afar(folder)
    threading.Timer(0.3, claim_from_afar, [folder]).start()
    with pytest.raises(JobError, match="on far"):
        Lease(folder, ignore, bool).__enter__()


def test_a_silent_owner_is_waited_out(folder):
    claim_from_afar(folder)
    assert live_owner(folder).host == "far"
    with Lease(folder, (events := []).append, bool):
        assert live_owner(folder).token != "other"
    assert "lock of far to expire" in events[0].title


def test_an_owner_that_was_displaced_leaves_the_new_claim_alone(folder, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 60)
    with Lease(folder, ignore, bool) as displaced:
        claim_from_afar(folder)
        assert not displaced.is_held()
    assert live_owner(folder).token == "other"


def test_a_request_to_stop_reaches_only_the_owner_it_was_made_to(folder):
    asked = threading.Event()
    claim_from_afar(folder)
    request_stop(folder, live_owner(folder))
    with Lease(folder, ignore, asked.set):
        assert not asked.wait(0.3)
        request_stop(folder, live_owner(folder))
        assert asked.wait(30)

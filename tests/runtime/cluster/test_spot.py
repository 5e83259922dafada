import threading
import time

import pytest

from orchestrator.runtime.cluster import spot
from tests.support.spot import metadata_service


@pytest.mark.parametrize("cloud", spot.CLOUDS)
def test_the_watch_ends_with_this_machines_warning_and_not_before(cloud, monkeypatch):
    monkeypatch.setattr(spot, "_SECONDS_BETWEEN_LOOKS", 0.01)
    with metadata_service() as service:
        watch = threading.Thread(target=spot.wait_for_warning, args=(spot.CLOUDS[cloud], service.url), daemon=True)
        watch.start()
        while service.requests < 6 and watch.is_alive():
            time.sleep(0.01)
        assert watch.is_alive()
        service.warns = True
        watch.join(30)
        assert not watch.is_alive()

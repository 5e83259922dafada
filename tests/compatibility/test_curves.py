"""Each kind of job still learns what it did when its curves were stored. See tests/fixtures/README.md."""

import json

import pytest

from tests.compatibility.curves import JOBS, STORED, curves_of

TOLERANCE = 1e-4  # another CPU, or another number of threads, rounds its sums differently


@pytest.mark.parametrize("name", JOBS)
def test_a_job_follows_its_stored_curves(name, tmp_path):
    found = curves_of(name, tmp_path)
    for quantity, stored in json.loads(STORED.read_text())[name].items():
        assert found[quantity] == pytest.approx(stored, rel=TOLERANCE), quantity

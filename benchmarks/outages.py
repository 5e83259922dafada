"""What a run loses to an overloaded hub, and to a spot machine that is warned of its end.

python -m benchmarks.outages [hub] [spot]
"""

import argparse
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.chaos import make_job
from orchestrator import Run
from tests.support.command import Running, curve
from tests.support.hub import hub_of
from tests.support.spot import lose_a_machine_with_warning

OUTAGE_SECONDS = 120


def run_from_the_hub(job, status, first_file):
    """Every request fails with `status` for two minutes from the first for `first_file`.

    Gives the run's curve, and how long after the outage it asked again.
    """
    folder = Path(job.output.path).with_name(f"hub-{status}-{first_file}")
    began, came_back = [], []

    def trouble(_repository, name):
        if status and name == first_file and not began:
            began.append(time.monotonic())
        if began and time.monotonic() - began[0] < OUTAGE_SECONDS:
            return status
        came_back.extend(time.monotonic() - start - OUTAGE_SECONDS for start in began)
        return None

    with hub_of(Path(job.model.path), folder / "home", trouble) as variables:
        from_hub = job.replace({"model.path": "org/tiny", "output.path": str(folder / "run")})
        folder.mkdir()
        with Running(from_hub, "--no-ray", env=os.environ | variables) as running:
            running.result(timeout=900)
    return curve(running.folder.metrics()), min(came_back, default=None)


def measure_hub(job):
    outages = [(503, "model.safetensors"), (429, "config.json")]
    with ThreadPoolExecutor() as threads:  # they mostly wait
        (expected, _), *results = threads.map(lambda it: run_from_the_hub(job, *it), [(None, None), *outages])
    for (status, file), (found, delay) in zip(outages, results, strict=True):
        outcome = "the same curve" if found == expected else "ANOTHER CURVE"
        print(f"{OUTAGE_SECONDS} s of {status} from {file} on: it went on {delay:.0f} s after, to {outcome}")


def measure_spot(job):
    job = job.replace({"train.steps": 100_000, "plan.zero": 2, "resources.workers": {"min": 1, "max": 2}})
    seconds = lose_a_machine_with_warning(job)
    (recovery,) = Run(job.output.path).summary["recoveries"]
    print(f"{recovery['cause']}: saved {seconds:.1f} s after the warning, with {recovery['steps_lost']} steps lost")


def main():
    parts = {"hub": measure_hub, "spot": measure_spot}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    for part in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as scratch:
            # No periodic checkpoint is due, so only a warning can save the steps.
            parts[part](make_job(Path(scratch)).replace({"output": {"path": f"{scratch}/run"}}))


if __name__ == "__main__":
    main()

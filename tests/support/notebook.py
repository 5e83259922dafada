"""Sweeps inside a Ray that their user has started: python -m tests.support.notebook JOB CALL…

For each it prints, as JSON, what came of it and what it has left in that Ray.
"""

import json
import sys
import time

import ray

import orchestrator
from orchestrator.cluster.ray.connect import connected

RAYS_OWN = "_AutoscalingCoordinatorActor"  # Train starts one for a whole cluster, and it holds no resources


@ray.remote(num_cpus=1)
class Hog:
    def ready(self):
        return True


def left_behind():
    actors = [it["ActorClassName"] for it in ray._private.state.actors().values() if it["State"] != "DEAD"]
    groups = [name for name, it in ray.util.placement_group_table().items() if it["state"] != "REMOVED"]
    return [name for name in actors + groups if name != RAYS_OWN]


def outcome(job, space, options):
    try:
        sweep = orchestrator.sweep(job, space, **options)
    except orchestrator.OrchestratorError as error:
        return {"error": str(error), "exit_status": error.exit_status}
    return {"best": sweep.best.path, "trials": json.loads(sweep.trials.to_json(orient="records"))}


def main(job_file, *calls):
    """Each call is a JSON object with a `space`, and perhaps `options`, `overrides` and the `cpus_held` by others."""
    with connected(dashboard=True):
        for call in map(json.loads, calls):
            hogs = [Hog.remote() for _ in range(call.get("cpus_held", 0))]
            ray.get([hog.ready.remote() for hog in hogs])
            job = orchestrator.Job.load(job_file, call.get("overrides"))
            result = outcome(job, call["space"], call.get("options", {}))
            for hog in hogs:
                ray.kill(hog)
            deadline = time.monotonic() + 20
            while left_behind() and time.monotonic() < deadline:
                time.sleep(0.5)
            print(json.dumps(result | {"left_behind": left_behind()}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

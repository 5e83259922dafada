"""Kills runs at seeded random moments, on a local disk, S3 and GCS, while one request in twenty fails.

python -m benchmarks.chaos [--kills 100] [--seed 0] [--ray]

Every run must end on the curve of an unbroken one, with `keep` checkpoints and no stray file. By default a run is one
process without Ray, forked from one that has imported everything, so that a kill costs seconds. With `--ray` it has two
ZeRO-3 workers on a private Ray, and a kill hits a worker, the driver or everything.
"""

import argparse
import gc
import itertools
import json
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, nullcontext
from pathlib import Path

import numpy as np

import orchestrator
from orchestrator import Job, Run
from orchestrator.spec.events import Checkpointed, ModelSaved, Stepped
from orchestrator.storage.location import Location
from tests.support import gcs, s3
from tests.support.command import Running, curve, kill, workers_below
from tests.support.in_process import run_in_process
from tests.support.stores import Disk
from tests.support.tiny import save_model, uneven_rows, write_rows

KILLS_IN_A_RUN = 6
STEPS, KEEP = 10, 2
ONE_IN = 20
RUN = "team/run"

FORKED = multiprocessing.get_context("forkserver")
FORKED.set_forkserver_preload(
    [
        "orchestrator.runtime.run",
        "orchestrator.cluster.in_process",
        "orchestrator.engine.backends.zero",
        "tests.support.s3",
        "tests.support.tiny",
        "transformers.models.llama.modeling_llama",
    ]
)


def make_job(folder):
    """A checkpoint follows every step, so that most kills fall into a save."""
    rows = write_rows(folder / "rows.jsonl", uneven_rows(60))
    return Job(
        task="sft",
        model={"path": str(save_model(folder / "model"))},
        data={"train": str(rows), "prompt": "{question}=", "completion": "{answer}"},
        train={"batch_size": 6, "steps": STEPS, "learning_rate": 1e-3, "precision": "fp32"},
        output={"path": str(folder / "unbroken"), "checkpoint_every": 1, "keep": KEEP},
    )


def run_and_tell(job, variables, pipe):
    import torch

    os.environ.update(variables)
    torch.set_num_threads(1)
    gc.freeze()  # collecting would walk through all that was imported

    def tell(event):
        if isinstance(event, Stepped | Checkpointed | ModelSaved):
            pipe.send(event)

    run_in_process(job, tell)


def start(job):
    events, pipe = FORKED.Pipe(duplex=False)
    process = FORKED.Process(target=run_and_tell, args=(job, dict(os.environ), pipe))
    process.start()
    pipe.close()
    return process, events


def wait_for(events, is_awaited):
    """Returns when such an event comes, or the process ends."""
    try:
        while not is_awaited(events.recv()):
            pass
    except EOFError:
        return


def kill_forked_runs(job, kills, draw, moments):
    """Most kills follow a step or a commit. Others fall into the start, and a run's last into its end."""
    for remaining in range(kills, 0, -1):
        moment = "at the end" if remaining == 1 else draw.choice(["in the start", "after a step", "after a commit"])
        process, events = start(job)
        if moment == "in the start":
            time.sleep(draw.uniform(0, 4))
        elif moment == "at the end":
            wait_for(events, lambda event: isinstance(event, ModelSaved) or getattr(event, "step", 0) == STEPS)
        else:
            kind = Stepped if moment == "after a step" else Checkpointed
            wait_for(events, lambda event, kind=kind: isinstance(event, kind))
        time.sleep(10 ** draw.uniform(-3, -1 if Location(job.output.path).is_local else 0.3))
        process.kill()
        process.join()
        assert process.exitcode in (0, -9), "the run failed"
        moments[moment] += process.exitcode == -9  # not if it had finished
    process, events = start(job)
    wait_for(events, lambda event: False)
    process.join()
    assert process.exitcode == 0, "the run failed"


def kill_on_ray(job, kills, draw, moments):
    job, delays = job.replace({"resources.workers": 2, "plan.zero": 3}), []
    with ExitStack() as stack:
        running, attempts, killed_at = stack.enter_context(Running(job)), 1, None
        for target in itertools.islice(
            itertools.cycle(draw.sample(["a worker", "the driver", "everything"], 3)), kills
        ):
            running.wait_until(lambda it=running, n=attempts: it.screen.count("Trying the largest") >= n, 900)
            delays += [time.monotonic() - killed_at] if killed_at else []
            time.sleep(draw.uniform(1, 4))
            if not (workers := workers_below(running.process)):
                break
            moments[target] += 1
            killed_at, attempts = time.monotonic(), attempts + 1
            if target == "a worker":
                kill([draw.choice(workers)])
                continue
            kill([running.process, *running.descendants()] if target == "everything" else [running.process])
            running.process.wait()
            running, attempts = stack.enter_context(Running(job)), 1
        running.result(timeout=900)
    if delays:
        print(f"  new workers were ready {statistics.median(delays):.0f} s after a kill (median)")


def faults_of(run, keys, unbroken):
    """Gives what is wrong with a finished run, and how far its curve is from the unbroken one."""
    ours, expected = np.array(curve(run.metrics)), np.array(curve(unbroken.metrics))
    distance = abs(ours / expected - 1).max() if ours.shape == expected.shape else np.inf
    root = Path(unbroken.path)
    wanted = {str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()}
    wanted = {name for name in wanted if not name.startswith("checkpoints/")}
    for step in run.checkpoints:
        folder = f"checkpoints/step-{step:08d}"
        manifest = json.loads((Location(run.path) / folder / "checkpoint.json").read())
        wanted |= {f"{folder}/{name}" for name in ("checkpoint.json", *(file["name"] for file in manifest["files"]))}
    found = {key.removeprefix(f"{RUN}/") for key in keys if key.startswith(f"{RUN}/")} - {"report.html"}
    faults = [f"stray {name}" for name in found - wanted] + [f"no {name}" for name in wanted - found - {"report.html"}]
    if run.status != "finished" or len(run.checkpoints) != KEEP or distance > 1e-4:
        faults.append(f"{run.status}, with the checkpoints {run.checkpoints} and a curve that is off by {distance}")
    return faults, distance


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ray", action="store_true")
    arguments = parser.parse_args()
    draw, moments, failed_runs = random.Random(arguments.seed), Counter(), 0
    torment, in_a_run = (kill_on_ray, 3) if arguments.ray else (kill_forked_runs, KILLS_IN_A_RUN)
    with tempfile.TemporaryDirectory() as scratch:
        job = make_job(Path(scratch))
        if arguments.ray:
            job = job.replace({"train.steps": 60})
        unbroken = orchestrator.run(job, ray=False, quiet=True)
        servers = {
            "local": lambda: nullcontext(Disk(Path(tempfile.mkdtemp(dir=scratch)))),
            "S3": lambda: s3.S3(s3.granted_rights(), prefix="team/"),
            "GCS": lambda: gcs.GCS(gcs.granted_rights()),
        }
        for name, server in itertools.cycle(servers.items()):
            if (before := moments.total()) >= arguments.kills:
                break
            with server() as store:
                if name != "local":
                    store.fail_one_in(ONE_IN, draw.randrange(2**32))
                victim = job.replace({"output.path": store.uri(RUN)})
                torment(victim, min(in_a_run, arguments.kills - before), draw, moments)
                faults, distance = faults_of(Run(store.uri(RUN)), store.keys(), unbroken)
                line = f"{name}: {moments.total() - before} kills"
                if name != "local":
                    line += f", {store.counts().faults.total()} of {store.counts().requests.total()} requests failed"
            print(f"{line}: {'; '.join(faults) or f'whole, within {distance:.1e}'}", flush=True)
            failed_runs += bool(faults)
    print(f"{moments.total()} kills ({dict(moments)}); {failed_runs} runs were not whole")
    raise SystemExit(failed_runs)


if __name__ == "__main__":
    main()

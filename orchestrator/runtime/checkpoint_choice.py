"""The one way to pick a checkpoint: for resuming, for `--from RUN@step` and for `--checkpoint`."""

import re
from collections.abc import Iterable
from pathlib import Path

from orchestrator.spec.errors import JobError
from orchestrator.spec.events import Listener, Notice, Phase, ignore
from orchestrator.spec.paths import anchor
from orchestrator.storage.checkpoints import Check, Checkpoint, DamagedCheckpointError, check_here
from orchestrator.storage.run_folder import Origin, RunFolder


def first_intact(folder: RunFolder, steps: Iterable[int], check: Check, emit: Listener) -> Checkpoint | None:
    """Verifies the checkpoints of `steps` in turn, and gives the first that is intact. It warns of each damaged one."""
    for step in steps:
        emit(Phase(title=f"Verifying the checkpoint of step {step}"))
        try:
            return folder.checkpoints.open(step, check)
        except DamagedCheckpointError as error:
            emit(Notice(message=f"The checkpoint of step {step} is passed over, as {error}.", warning=True))
    return None


def named_checkpoint(folder: RunFolder, name: str, check: Check = check_here, emit: Listener = ignore) -> Checkpoint:
    """Verifies the checkpoint that a user has named. No other takes its place if it is damaged."""
    step = step_named(folder, name)
    emit(Phase(title=f"Verifying the checkpoint of step {step}"))
    try:
        return folder.checkpoints.open(step, check)
    except DamagedCheckpointError as error:
        raise JobError(f"{error}. Name another step.") from None


def step_named(folder: RunFolder, name: str) -> int:
    """Gives the step of the stored checkpoint that is called `best`, `last` or by its number."""
    steps = folder.checkpoints.steps()
    if not steps:
        raise JobError(f"{folder.location} has no checkpoint yet. Let it train further first.")
    step = None
    if name == "last":
        step = steps[-1]
    elif name == "best":
        step = folder.summary().best_step
        if step is None:
            raise JobError(f"{folder.location} has no evaluation to tell its best checkpoint by. Name the last one.")
    elif re.fullmatch(r"\d{1,18}", name):
        step = int(name)
    if step is None or step not in steps:
        listed = ", ".join(map(str, steps))
        raise JobError(f"{folder.location} has no checkpoint '{name}'. Give best, last or one of the steps {listed}.")
    return step


def find_origin(text: str, own: RunFolder) -> Origin:
    """Reads `--from RUN[@checkpoint]`: the checkpoint of another run that a new one goes on from."""
    path, name = text, None
    match = re.fullmatch(r"(.+)@(\d{1,18}|best|last)", text)
    if match:
        path, name = match.groups()
    path = anchor(path, Path.cwd())
    if path == own.location.root:
        raise JobError("--from goes on in a new folder. Set another output.path; to resume this run, leave --from out.")
    identity = own.identity()
    earlier = identity.origin if identity else None
    if earlier and earlier.run == path and name in (None, "best", "last", str(earlier.step)):
        return earlier  # the other run may have moved on since
    try:
        return Origin(run=path, step=step_named(RunFolder.existing(path), name or "last"))
    except JobError as error:
        raise JobError(f"--from: {error}") from None

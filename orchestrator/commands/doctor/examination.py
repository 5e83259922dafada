"""The exercises on this machine, in a process apart, as a broken library may crash or hang."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from orchestrator.commands.doctor.exercises import EXERCISES, AbsentError, FaultError
from orchestrator.spec.diagnosis import Finding
from orchestrator.spec.errors import first_words

SECONDS_FOR_EACH = 180


def examine(begin: Callable[[str], None] = lambda _: None) -> list[Finding]:
    findings: list[Finding] = []
    root = Path(__file__).parents[3]
    while len(findings) < len(EXERCISES):
        left = list(EXERCISES)[len(findings) :]
        command = [sys.executable, "-m", __name__, *left]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, cwd=root) as process:
            for subject in left:
                begin(subject)
                line = _next_line(process)
                if not line:
                    findings.append(_silent(subject, process.wait()))
                    break
                findings.append(Finding.model_validate_json(line))
            process.kill()
    return findings


def _next_line(process: subprocess.Popen) -> bytes:
    assert process.stdout
    alarm = threading.Timer(SECONDS_FOR_EACH, process.terminate)
    alarm.start()
    try:
        return process.stdout.readline()
    finally:
        alarm.cancel()


def _silent(subject: str, status: int) -> Finding:
    if status == -signal.SIGTERM:
        detail = f"it did not end within {SECONDS_FOR_EACH} s"
    else:
        detail = f"it crashed, with status {status}"
    return Finding(subject=subject, state="broken", detail=detail, remedy=EXERCISES[subject].remedy or None)


def _finding(subject: str) -> Finding:
    exercise = EXERCISES[subject]
    remedy = exercise.remedy or None
    try:
        return Finding(subject=subject, state="ok", detail=exercise.run())
    except AbsentError as error:
        return Finding(subject=subject, state="absent", detail=str(error), remedy=remedy)
    except FaultError as error:
        return Finding(subject=subject, state="broken", detail=str(error), remedy=remedy)
    except Exception as error:  # whatever a library raises is the finding
        return Finding(subject=subject, state="broken", detail=first_words(error), remedy=remedy)


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "w", encoding="utf-8") as results:
        os.dup2(2, 1)  # libraries print
        for name in sys.argv[1:]:
            print(_finding(name).model_dump_json(), file=results, flush=True)

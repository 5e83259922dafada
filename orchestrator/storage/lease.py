"""The lock on a run folder. Its owner renews it every few seconds, and a lock that is not renewed expires."""

import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from orchestrator.spec.errors import JobError
from orchestrator.spec.events import Listener, Phase
from orchestrator.storage.formats import Stored
from orchestrator.storage.location import Location
from orchestrator.storage.retry import describe, remedy_for

OWNER_FILE = "owner.json"
STOP_FILE = "stop-request"
RENEW_SECONDS = 2.0
LAPSE_SECONDS = 40.0
_SETTLE_SECONDS = 0.5


class Owner(Stored):
    """The content of the lock file."""

    token: str
    host: str
    machine: str
    """It is equal for processes that see the same process ids."""
    pid: int
    started: float
    renewed: float

    def is_alive(self) -> bool | None:
        """Returns None when only its renewals can tell: it runs elsewhere, or is an earlier lock of this process."""
        if self.machine != _this_machine() or self.pid == os.getpid():
            return None
        try:
            process = psutil.Process(self.pid)
            is_same_process = abs(process.create_time() - self.started) < LAPSE_SECONDS  # ids are reused
            return is_same_process and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False


def read_owner(folder: Location) -> Owner | None:
    try:
        return Owner.read(folder / OWNER_FILE)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def live_owner(folder: Location) -> Owner | None:
    """Returns the folder's owner, unless there is none, it has died or its lock has expired."""
    owner = read_owner(folder)
    if owner is None:
        return None
    alive = owner.is_alive()
    if alive is None:
        alive = time.time() - owner.renewed < LAPSE_SECONDS
    return owner if alive else None


def request_stop(folder: Location, owner: Owner) -> None:
    (folder / STOP_FILE).write(owner.token)


def stop_owner(folder: Location, status: str) -> None:
    """Asks the folder's owner to stop, and waits until it has released the lock."""
    owner = live_owner(folder)
    if owner is None:
        raise JobError(f"{folder} is not running; it is {status}.")
    request_stop(folder, owner)
    while True:
        current = live_owner(folder)
        if current is None or current.token != owner.token:
            return
        time.sleep(RENEW_SECONDS / 4)


class Lease:
    """Locks the folder while it is entered. `on_stop` is called when someone asks the owner to stop."""

    def __init__(self, folder: Location, emit: Listener, on_stop: Callable[[], None]) -> None:
        self._folder = folder
        self._emit = emit
        self._on_stop = on_stop
        self._token = uuid.uuid4().hex
        self._released = threading.Event()
        self._heartbeat = threading.Thread(target=self._keep_renewing, daemon=True)
        self.lost = False
        """Another process has taken the folder, after this one was silent for too long."""

    def __enter__(self) -> Self:
        self._wait_until_free()
        try:
            self._renew()
        except OSError as error:
            raise JobError(
                f"output.path: cannot write to {self._folder}: {describe(error)}. {remedy_for(error)}, or name another."
            ) from None
        time.sleep(_SETTLE_SECONDS)  # of two that found it free at once, the later writer wins
        owner = read_owner(self._folder)
        if owner and owner.token != self._token:
            raise self._refusal(owner)
        self._heartbeat.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._heartbeat.join()
        with suppress(OSError):  # then the lock expires
            if self.is_held():
                (self._folder / STOP_FILE).remove()
                (self._folder / OWNER_FILE).remove()

    def is_held(self) -> bool:
        owner = read_owner(self._folder)
        self.lost = self.lost or (owner is not None and owner.token != self._token)
        return not self.lost

    def _wait_until_free(self) -> None:
        first = read_owner(self._folder)
        if first is None:
            return
        alive = first.is_alive()
        if alive:
            raise self._refusal(first)
        if alive is False:
            return
        # Watching for a renewal, rather than reading its time, needs no agreement between clocks.
        deadline = time.monotonic() + LAPSE_SECONDS
        self._emit(Phase(title=f"Waiting up to {LAPSE_SECONDS:.0f} s for the lock of {first.host} to expire"))
        while time.monotonic() < deadline:
            owner = read_owner(self._folder)
            if owner is None:
                return
            if owner != first:
                raise self._refusal(owner)
            time.sleep(RENEW_SECONDS / 2)

    def _keep_renewing(self) -> None:
        while not self._released.wait(RENEW_SECONDS):
            with suppress(OSError):  # storage may be away for a moment
                if not self.is_held():
                    return
                request = self._folder / STOP_FILE
                if request.exists() and request.read().decode() == self._token:
                    self._on_stop()
                self._renew()

    def _renew(self) -> None:
        owner = Owner(
            token=self._token,
            host=socket.gethostname(),
            machine=_this_machine(),
            pid=os.getpid(),
            started=psutil.Process().create_time(),
            renewed=time.time(),
        )
        owner.write(self._folder / OWNER_FILE)

    def _refusal(self, owner: Owner) -> JobError:
        return JobError(
            f"{self._folder} is in use by process {owner.pid} on {owner.host}. "
            f"Wait for it, end it with 'orchestrator stop {self._folder}', or set another output.path."
        )


def _this_machine() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + str(Path("/proc/self/ns/pid").readlink())

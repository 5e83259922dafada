"""Joining a Ray cluster, or starting a private Ray that talks to nobody and leaves nothing behind."""

import logging
import os
import secrets
import signal
import site
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import ray
from ray._private import ray_constants
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

from orchestrator.cluster.environment import environment
from orchestrator.cluster.ray.janitor import janitor
from orchestrator.spec.errors import JobError
from orchestrator.spec.units import MIB

_QUIET = {"log_to_driver": False, "logging_level": logging.ERROR}
# One node with no autoscaler and nobody to read metrics has little to report, and each report stalls a CPU worker.
_SELDOM_AWAKE = {
    "enable_metrics_collection": False,
    "event_stats": False,
    "task_events_report_interval_ms": 0,
    "raylet_report_resources_period_milliseconds": 500,
    "raylet_check_gc_period_milliseconds": 2000,
    "kill_idle_workers_interval_ms": 2000,
    "local_fs_monitor_interval_ms": 5000,
    "object_manager_timer_freq_ms": 1000,
}


@contextmanager
def connected(
    address: str | None = None, dashboard: bool = False, variables: dict[str, str] | None = None
) -> Iterator[Path | None]:
    """Gives the scratch folder of a private Ray, or None on a cluster. A cluster's workers get `variables`."""
    if ray.is_initialized():
        if address not in (None, "auto", ray.get_runtime_context().gcs_address):
            raise JobError(f"this process is connected to another Ray than {address}. Call ray.shutdown() first.")
        yield None
        return
    address = address or _cluster_of_this_node()
    if address:
        with _joined(address, variables or {}):
            yield None
    else:
        with _private(dashboard) as scratch:
            yield scratch


def is_in_a_cluster() -> bool:
    return ray.is_initialized() or _cluster_of_this_node() is not None


def _cluster_of_this_node() -> str | None:
    """Ray sets the variable for a submitted job; `ray start` leaves the file."""
    if os.environ.get("RAY_ADDRESS"):
        return os.environ["RAY_ADDRESS"]
    record = Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir(), "ray", "ray_current_cluster")
    with suppress(OSError):
        address = record.read_text().strip()
        if _answers(address):
            return address
    return None


def _answers(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except (OSError, ValueError, OverflowError):
        return False
    return True


@contextmanager
def _joined(address: str, variables: dict[str, str]) -> Iterator[None]:
    advice = "Run this on a node of the cluster, with the head's host:port as 'ray start' printed it, or 'auto'."
    if address.startswith(("http://", "https://")):
        advice = "That is the address of its Jobs API, which 'orchestrator submit' takes."
    if address != "auto" and ("://" in address or not _answers(address)):  # Ray itself would retry for minutes
        raise JobError(f"no Ray cluster answers at {address}. {advice}")
    try:
        with environment(RAY_OVERRIDE_JOB_RUNTIME_ENV="1"):  # a submitted job may have been given the same ones
            ray.init(address, runtime_env={"env_vars": variables} if variables else None, **_QUIET)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise JobError(f"cannot join the Ray cluster at {address}: {str(error).splitlines()[0]} {advice}") from None
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _private(dashboard: bool) -> Iterator[Path]:
    with ExitStack() as stack:
        # Ray's sockets go below it, and their paths are limited to 107 bytes.
        parents = (os.environ.get("RAY_TMPDIR"), tempfile.gettempdir(), "/tmp")
        parent = next(path for path in parents if path and len(path) < 24)
        scratch = Path(tempfile.mkdtemp(prefix="ray-", dir=parent))
        with _children_deaf_to_sigterm():
            stack.enter_context(janitor(str(scratch)))
        stack.callback(AuthenticationTokenLoader.instance().reset_cache)
        stack.enter_context(environment(**_private_environment()))
        AuthenticationTokenLoader.instance().reset_cache()
        stack.callback(setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER)
        ray_constants.ENABLE_RAY_CLUSTER = False  # this process read the variable when it imported Ray
        stack.callback(ray.shutdown)
        # Without this file in its home, a head asks three clouds' metadata addresses where it is.
        (scratch / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        workers = {"env_vars": {"HOME": str(Path.home())}}
        with environment(HOME=str(scratch)), _children_deaf_to_sigterm():
            ray.init(
                "local",
                include_dashboard=dashboard,
                dashboard_port=0,
                object_store_memory=256 * MIB,  # only rows of data pass through it
                runtime_env=workers,
                _system_config=_SELDOM_AWAKE,
                _temp_dir=str(scratch),
                **_QUIET,
            )
        yield scratch


@contextmanager
def _children_deaf_to_sigterm() -> Iterator[None]:
    """systemd, Slurm and `timeout` signal all processes at once. The workers must outlive that, to save a checkpoint.

    A process inherits the blocked signals of the thread that starts it. The janitor ends those that are left.
    """
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def _private_environment() -> dict[str, str]:
    return {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, binds and advertises 127.0.0.1
        "RAY_AUTH_TOKEN": secrets.token_hex(32),  # else Ray stores one in the user's home
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # one process less to wait for
        "RAY_worker_niceness": "0",  # else training yields to everything else on the machine
        "PYTHONUSERBASE": site.getuserbase(),  # it follows HOME, which Ray's own processes do not get
    }

"""Ray's client for the Jobs API, with time-outs and plain errors."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import requests
from ray.exceptions import AuthenticationError
from ray.job_submission import JobSubmissionClient

from orchestrator.cluster.environment import environment
from orchestrator.spec.errors import JobError

_SECONDS_TO_CONNECT = 5
_SECONDS_FOR_A_GREETING = 15
_SECONDS_FOR_AN_ANSWER = 120


class UnreachableError(JobError):
    """Nothing answers, which may pass."""


class _Client(JobSubmissionClient):
    def _do_request(self, method: str, endpoint: str, **options: Any) -> requests.Response:
        """Ray's own requests wait for ever."""
        reading = _SECONDS_FOR_A_GREETING if endpoint == "/api/version" else _SECONDS_FOR_AN_ANSWER
        connecting = reading if method == "PUT" else _SECONDS_TO_CONNECT  # it is also the limit for sending a block
        return super()._do_request(method, endpoint, timeout=(connecting, reading), **options)


@contextmanager
def jobs_api(address: str) -> Iterator[JobSubmissionClient]:
    logger = logging.getLogger("ray.dashboard.modules.dashboard_sdk")
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        with _explained(address):
            with environment(RAY_API_SERVER_ADDRESS=address):  # else Ray prefers RAY_ADDRESS to its argument
                client = _greeted(address)
            yield client
    finally:
        logger.disabled = was_disabled


def _greeted(address: str) -> JobSubmissionClient:
    try:
        return _Client(address)
    except (RuntimeError, ValueError, LookupError, TypeError) as error:  # some other server's answer
        raise ConnectionError from error


@contextmanager
def _explained(address: str) -> Iterator[None]:
    try:
        yield
    except AuthenticationError:
        raise JobError(
            f"the cluster at {address} needs a token, and yours is missing or another. Set RAY_AUTH_TOKEN to the "
            "cluster's; for a cluster without one, set RAY_AUTH_MODE=disabled."
        ) from None
    except (ConnectionError, requests.RequestException):
        raise UnreachableError(
            f"no Ray Jobs API answers at {address}. Give the address of the cluster's dashboard, usually on port 8265, "
            "and check that the tunnel to it is open ('ray dashboard' or 'kubectl port-forward')."
        ) from None
    except RuntimeError as error:
        if not str(error).startswith("Request failed"):
            raise
        raise UnreachableError(f"the cluster at {address} refused: {str(error).strip().splitlines()[-1]}") from None

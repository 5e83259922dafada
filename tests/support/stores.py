"""What the local servers for S3 and GCS share: a gate that refuses, throttles, drops connections and counts."""

import io
import logging
import multiprocessing
import random
import socket
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from multiprocessing.managers import BaseManager
from pathlib import Path
from typing import NamedTuple

from werkzeug.serving import WSGIRequestHandler, make_server
from werkzeug.wrappers import Request

REPOSITORY = Path(__file__).parents[2]
FAULTS = ("unavailable", "throttled", "dropped", "answer lost", "answer cut")
"""The last two happen after the server has done what was asked."""

logging.getLogger("werkzeug").setLevel(logging.CRITICAL)


class _Handler(WSGIRequestHandler):
    disable_nagle_algorithm = True


class Disk:
    """A local folder, with the `uri` and `keys` of a store."""

    def __init__(self, folder):
        self._folder = folder

    def uri(self, key):
        (self._folder / key).parent.mkdir(parents=True, exist_ok=True)
        return str(self._folder / key)

    def keys(self):
        return {str(path.relative_to(self._folder)) for path in self._folder.rglob("*") if path.is_file()}


class Counts(NamedTuple):
    requests: Counter
    """By method."""
    faults: Counter
    refused: list


@contextmanager
def served(kind, *arguments):
    """Gives a proxy for a `Store` in a process of its own, as Arrow's GCS client can wait with Python's lock held."""

    class Manager(BaseManager):
        pass

    Manager.register("store", kind)
    with Manager(ctx=multiprocessing.get_context("fork")) as manager:
        store = manager.store(*arguments)
        store.start()
        yield store


class Store:
    """A bucket on a local server. Its content outlives a stop of the server.

    A subclass gives `answer`, `error`, `needs` (the rights that a request takes, with their keys), `uri` and `keys`.
    """

    bucket = "bucket-1"

    def __init__(self, rights=None, prefix=""):
        self.grant(rights, prefix)
        self._counts, self._next_fault = Counts(Counter(), Counter(), []), lambda request: None
        self._bytes_per_second, self._link, self._link_free_at = None, threading.Lock(), 0.0
        self.port = 0

    def start(self):
        self._server = make_server("127.0.0.1", self.port, self._gate, threaded=True, request_handler=_Handler)
        self.port = self._server.port
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    def grant(self, rights, prefix=""):
        """Sets the caller's role. None has every right; otherwise only keys that begin with `prefix` are reached."""
        self._rights, self._prefix = rights, prefix

    def limit_uploads(self, bytes_per_second):
        self._bytes_per_second = bytes_per_second

    def counts(self):
        return self._counts

    def reset_counts(self):
        self._counts = Counts(Counter(), Counter(), [])

    def fail_one_in(self, requests, seed=0):
        draw = random.Random(seed)
        self._next_fault = lambda request: draw.choice(FAULTS) if draw.randrange(requests) == 0 else None

    def fail_first_of_each_method(self, fault):
        self.reset_counts()
        self._next_fault = lambda request: fault if self._counts.requests[request.method] == 1 else None

    def fail_downloads(self, faults):
        """The next downloads meet these faults in turn. With "late", the answer comes after two seconds."""
        waiting = iter(faults)
        self._next_fault = lambda request: next(waiting, None) if self.is_download(request) else None

    def is_download(self, request):
        return request.method == "GET" and bool(request.range or request.args.get("alt") == "media")

    def _gate(self, environ, start_response):
        body = Request(environ).get_data()
        environ |= {"wsgi.input": io.BytesIO(body), "CONTENT_LENGTH": str(len(body))}
        environ.pop("HTTP_TRANSFER_ENCODING", None)
        request = Request(environ | {"wsgi.input": io.BytesIO(body)})
        self._counts.requests[request.method] += 1
        self._take_time_for(len(body))
        if fault := self._next_fault(request):
            self._counts.faults[fault] += 1
        if fault == "late":
            time.sleep(2)
        response = self._response(request, environ, fault)
        if fault in ("dropped", "answer lost", "answer cut"):
            return _hang_up(environ["werkzeug.socket"], response if fault == "answer cut" else None)
        return response(environ, start_response)

    def _response(self, request, environ, fault):
        if fault in ("unavailable", "throttled", "dropped"):
            return self.error(fault)
        is_known = self.bucket in request.path  # both clouds tell anyone that a bucket does not exist
        for right, key in self.needs(request) if is_known else ():
            if self._rights is not None and not (right in self._rights and key.startswith(self._prefix)):
                self._counts.refused.append((right, key))
                return self.error("refused", f"the caller has no {right} on '{key}'")
        return self.answer(request, environ)

    def _take_time_for(self, size):
        """All connections share one link."""
        if self._bytes_per_second:
            with self._link:
                done = self._link_free_at = max(self._link_free_at, time.monotonic()) + size / self._bytes_per_second
            time.sleep(max(0, done - time.monotonic()))


def _hang_up(connection, response):
    """Closes the connection at once, or after the headers and half the body of `response`."""
    with suppress(OSError):
        if response is not None and len(body := response.get_data()) > 1:
            headers = "".join(f"{name}: {value}\r\n" for name, value in response.headers)
            connection.sendall(f"HTTP/1.1 {response.status}\r\n{headers}\r\n".encode() + body[: len(body) // 2])
        connection.shutdown(socket.SHUT_RDWR)
    raise ConnectionResetError

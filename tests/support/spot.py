"""A stand-in for the three clouds' metadata services, and the loss of a spot machine that they warn of."""

import json
import logging
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager

from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

from orchestrator.cluster.ray import spot
from tests.support.cluster import local_cluster
from tests.support.command import Running

logging.getLogger("werkzeug").setLevel(logging.CRITICAL)


class Metadata:
    def __init__(self):
        self.warns, self.url, self.requests = False, None, 0

    def answer(self, request):
        self.requests += 1
        headers, path = request.headers, request.path
        if (request.method, path) == ("PUT", "/latest/api/token") and "X-aws-ec2-metadata-token-ttl-seconds" in headers:
            return Response("token")
        if path == "/latest/meta-data/spot/instance-action" and headers.get("X-aws-ec2-metadata-token") == "token":
            notice = json.dumps({"action": "terminate", "time": "2030-01-01T00:02:00Z"})
            return Response(notice) if self.warns else Response(status=404)
        if path == "/computeMetadata/v1/instance/preempted" and headers.get("Metadata-Flavor") == "Google":
            return Response("TRUE" if self.warns else "FALSE")
        if path == "/metadata/scheduledevents" and headers.get("Metadata") == "true":
            events = [
                {"EventType": "Freeze", "Resources": ["this-machine"]},
                {"EventType": "Preempt", "Resources": ["this-machine" if self.warns else "another-machine"]},
            ]
            return Response(json.dumps({"Events": events}))
        if path == "/metadata/instance/compute/name" and headers.get("Metadata") == "true":
            return Response("this-machine")
        return Response(status=401)


@contextmanager
def metadata_service():
    service = Metadata()
    server = make_server("127.0.0.1", 0, Request.application(service.answer))
    service.url = f"http://127.0.0.1:{server.port}"
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    try:
        yield service
    finally:
        server.shutdown()
        server.server_close()


def lose_a_machine_with_warning(job):
    """Runs the job on two nodes, of which AWS warns one and takes it, and stops it three steps after the recovery.

    The machine goes once a checkpoint is saved, or after the 120 s that AWS gives. Returns the seconds until then.
    """
    with local_cluster() as nodes, metadata_service() as cloud, ExitStack() as stack:
        options = ["--address", nodes.address, "--node-id", nodes.order("add"), "--metadata", cloud.url]
        watch = subprocess.Popen([sys.executable, "-m", spot.__name__, "aws", *options], env=nodes.env)
        stack.callback(watch.wait)
        stack.callback(watch.kill)
        running = stack.enter_context(Running(job, "--address", nodes.address, env=nodes.env))
        running.wait_for_step(3)
        cloud.warns, warned_at = True, time.monotonic()
        running.wait_until(lambda: running.folder.checkpoints.steps() or time.monotonic() - warned_at > 120)
        seconds, reached = time.monotonic() - warned_at, running.step()
        nodes.order("remove")
        running.wait_until(lambda: running.folder.summary().recoveries)
        running.wait_for_step(reached + 3)
        running.process.terminate()
        running.result(exit_status=1)
    return seconds

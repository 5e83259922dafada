"""A stand-in for the three clouds' metadata services, as far as they warn a spot machine."""

import json
import logging
import threading
from contextlib import contextmanager

from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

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

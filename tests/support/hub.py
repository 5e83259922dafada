"""A stand-in for the Hugging Face hub, which serves one folder under every name and can be overloaded."""

import hashlib
import logging
import re
import threading
from contextlib import contextmanager

from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

COMMIT = "c0ffee" * 6 + "c0de"

logging.getLogger("werkzeug").setLevel(logging.CRITICAL)


@contextmanager
def hub_of(folder, home, trouble):
    """Gives the variables that point a process at it. `trouble(repository, file)` gives a status to fail with."""

    @Request.application
    def answer(request):
        asked = re.fullmatch(r"/([^/]+/[^/]+)/resolve/[^/]+/(.+)", request.path)
        repository, name = asked.groups() if asked else ("", request.path)
        if status := trouble(repository, name):
            return Response(status=status)
        if not (asked and (folder / name).is_file()):
            return Response(status=404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        content = (folder / name).read_bytes()
        return Response(content, headers={"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'})

    server = make_server("127.0.0.1", 0, answer, threaded=True)
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    try:
        yield {"HF_ENDPOINT": f"http://127.0.0.1:{server.port}", "HF_HUB_OFFLINE": "0", "HF_HOME": str(home)}
    finally:
        server.shutdown()
        server.server_close()

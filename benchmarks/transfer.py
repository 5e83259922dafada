"""What a checkpoint costs on an object store: RAM while it is written over a slow link, and requests to verify it.

python -m benchmarks.transfer [--gibibytes 1 10] [--link 60]

The spool needs that much room in TMPDIR. The servers drop what is uploaded for the first part.
"""

import argparse
import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

from werkzeug.wrappers import Response

from orchestrator.spec.events import Progress
from orchestrator.spec.units import MIB
from orchestrator.storage.checkpoints import Checkpoints, check_here
from orchestrator.storage.location import Location
from tests.support import gcs, s3

PARAMETER_ELEMENTS = 2**23
VERIFIED_GIBIBYTES = 0.5


class ForgetfulS3(s3.Bucket):
    def answer(self, request, environ):
        if "partNumber" in request.args:
            return Response(headers={"ETag": '"dropped"'})
        if "uploadId" in request.args:
            return Response("<CompleteMultipartUploadResult></CompleteMultipartUploadResult>")
        return super().answer(request, environ)


class ForgetfulGCS(gcs.Bucket):
    def answer(self, request, environ):
        if part := re.fullmatch(r"bytes \d+-(\d+)/\*", request.headers.get("Content-Range", "")):
            return Response(status=308, headers={"Range": f"bytes=0-{part[1]}"})
        if "upload_id" in request.args:
            return Response("{}")
        return super().answer(request, environ)


def memory(key):
    return int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def write_checkpoint(uri, gibibytes):
    """Writes one group, as at ZeRO stages 0 to 2. Its parameters share their values, so the state takes little RAM."""
    import torch

    from orchestrator.engine.backends.base import StateSlice
    from orchestrator.engine.checkpointing import ShareWriter
    from orchestrator.engine.ranks import Ranks

    tensors = {kind: torch.rand(PARAMETER_ELEMENTS) for kind in ("weight", "exp_avg", "exp_avg_sq")}
    parameters = -(-int(gibibytes * 2**30) // (12 * PARAMETER_ELEMENTS))
    backend = SimpleNamespace(state=lambda: [[StateSlice(f"p{it}", 0, tensors) for it in range(parameters)]])
    checkpoints, shares = Checkpoints(Location(uri)), []
    checkpoints.steps()  # the client starts
    Path("/proc/self/clear_refs").write_text("5")  # the peak counts from here
    before, started = memory("VmRSS"), time.monotonic()
    with closing(ShareWriter(checkpoints, Ranks(torch.device("cpu")), shares.append)) as writer:
        writer.write(backend, Progress(step=1))
    assert shares[0].error is None, shares[0].error
    return shares[0].files, memory("VmHWM") - before, time.monotonic() - started


def in_a_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def verify(uri, files):
    assert not any(check_here(Checkpoints(Location(uri)).folder(1), files))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gibibytes", type=float, nargs="+", default=[1, 10])
    parser.add_argument("--link", type=float, default=60, help="MiB a second")
    arguments = parser.parse_args()
    for name, server, forgetful in (("S3", s3.S3, ForgetfulS3), ("GCS", gcs.GCS, ForgetfulGCS)):
        for gibibytes in arguments.gibibytes:
            with server(kind=forgetful) as store:
                store.limit_uploads(arguments.link * MIB)
                files, added, seconds = in_a_fresh_process(write_checkpoint, store.uri("run"), gibibytes)
            size = sum(file.size for file in files) / MIB
            print(
                f"{name}: {size:,.0f} MiB in {len(files)} files add {added / MIB:.0f} MiB of RAM, "
                f"at {size / seconds:.0f} MiB/s",
                flush=True,
            )
        with server() as store:
            files, _, _ = in_a_fresh_process(write_checkpoint, store.uri("run"), VERIFIED_GIBIBYTES)
            store.reset_counts()
            in_a_fresh_process(verify, store.uri("run"), files)
            size, requests = sum(file.size for file in files) / MIB, store.counts().requests.total()
        print(f"{name}: verifying {size:,.0f} MiB takes {requests} requests, one for {size / requests:.0f} MiB")


if __name__ == "__main__":
    main()

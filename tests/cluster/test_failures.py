"""Classing errors. Those that need a GPU are given in the words of NCCL's, torch's and CUDA's sources."""

import errno
import socket
from datetime import timedelta

import pytest
import torch
from torch.distributed import DistBackendError, DistError, DistNetworkError, DistStoreError, TCPStore

from orchestrator import JobError
from orchestrator.cluster.failures import Cause, Failure, root_cause
from orchestrator.storage.retry import StorageAwayError

NCCL_KINDS = {
    "cuda": ("unhandled cuda error", "ncclUnhandledCudaError: Call to CUDA function failed."),
    "system": (
        "unhandled system error",
        "ncclSystemError: System call (e.g. socket, malloc) or external library call failed or device error. ",
    ),
    "remote": (
        "remote process exited or there was a network error",
        "ncclRemoteError: A call failed possibly due to a network error or a remote process exiting prematurely.",
    ),
    "usage": ("invalid usage", "ncclInvalidUsage: This usually reflects invalid usage of NCCL library."),
}
REFUSED = "socketPollConnect: connect to 10.0.0.3<39837> returned Connection refused, exceeded error retry count"


def nccl(kind, last_warning):
    name, explanation = NCCL_KINDS[kind]
    return DistBackendError(
        f"NCCL error in: /pytorch/torch/csrc/distributed/c10d/NCCLUtils.cpp:93, {name}, NCCL version 2.28.9\n"
        f"{explanation}\nLast error:\n{last_warning}"
    )


def cuda(text):
    return torch.AcceleratorError(
        f"CUDA error: {text}\nCUDA kernel errors might be asynchronously reported at some other API call"
    )


CASES = {
    Cause.MEMORY: [
        torch.OutOfMemoryError("whatever it says"),
        MemoryError(),
        RuntimeError("could not create a primitive"),
        OSError(errno.ENOMEM, "whatever it says"),
        nccl("cuda", "Failed to CUDA calloc 10485760 bytes"),
        nccl("cuda", "Failed to CUDA calloc async 4 bytes"),
        nccl("cuda", "Failed to CUDA malloc 2097152 bytes"),
        nccl("cuda", "Failed to CUDA host alloc 2147483648 bytes"),
        nccl("cuda", "Cuda failure 2 'out of memory'"),
        cuda("out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ],
    Cause.DISCONNECTED: [
        nccl("remote", REFUSED),
        nccl("system", "socketStartConnect: Connect to 10.0.0.3<39837> failed : No route to host"),
        DistBackendError("NCCL communicator was aborted on rank 1. "),
        DistNetworkError("Failed to recv, got 0 bytes. Connection was likely closed."),
        DistNetworkError("The client socket has timed out after 1800000ms while trying to connect to (10.0.0.3, 1)."),
        DistStoreError("Timed out after 1801 seconds waiting for clients. 1/2 clients joined."),
        DistError("words that no release has used yet"),
        RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:1234"),
    ],
    Cause.STUCK: [
        DistBackendError("[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7, OpType=ALLREDUCE)"),
        DistStoreError("wait timeout after 1800000ms, keys: /default_pg/0//cuda//0"),
    ],
    Cause.FAULT: [cuda("uncorrectable ECC error encountered"), StorageAwayError(None, "AWS Error SLOW_DOWN")],
    Cause.CRASH: [
        nccl("usage", "Failed to initialize any NET plugin"),
        cuda("an illegal memory access was encountered"),
        cuda("device-side assert triggered"),
        cuda("no kernel image is available for execution on the device"),
        RuntimeError("could not create a primitive descriptor for the inner product forward propagation primitive"),
        ValueError("the row 'out of memory' has no label"),
        KeyError("connection reset"),
    ],
}


@pytest.mark.parametrize(("cause", "error"), [(cause, error) for cause, errors in CASES.items() for error in errors])
def test_an_error_has_its_cause(cause, error):
    assert Failure.of(error, 0).cause == cause


def test_nccls_own_words_are_shown():
    assert REFUSED in Failure.of(nccl("remote", REFUSED), 0).message
    assert Failure.of(nccl("usage", "Duplicate GPU detected"), 0).message.endswith(": Duplicate GPU detected")


def test_torchs_store_says_that_its_server_is_gone():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        port, descriptor = listening.getsockname()[1], listening.detach()
    wait = timedelta(seconds=5)
    server = TCPStore("127.0.0.1", port, is_master=True, timeout=wait, master_listen_fd=descriptor)
    client = TCPStore("127.0.0.1", port, timeout=wait)
    del server
    with pytest.raises(DistError) as loss:
        client.get("key")
    assert Failure.of(loss.value, 1).cause == Cause.DISCONNECTED


def test_a_survivors_crash_does_not_hide_a_lost_node():
    lost = Failure(cause=Cause.KILLED, message="worker 1 was killed, or its node was lost")
    assert root_cause([Failure.of(cuda("unspecified launch failure"), 0), lost]) == lost


def test_a_refused_permission_is_the_jobs_error_and_so_is_not_retried():
    failure = Failure.of(PermissionError(errno.EACCES, "AWS Error ACCESS_DENIED during GetObject operation"), 3)
    assert isinstance(failure.error, JobError)
    assert "worker 3" in failure.message and "ACCESS_DENIED" in failure.message

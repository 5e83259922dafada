"""A bucket on moto's S3, behind the gate of `stores`."""

import re
from contextlib import contextmanager
from functools import cache

import pytest
from moto.core import DEFAULT_ACCOUNT_ID
from moto.moto_server.werkzeug_app import create_backend_app
from moto.s3.models import s3_backends
from werkzeug.wrappers import Response

from tests.support.stores import REPOSITORY, Store, served

_ERRORS = {"unavailable": (500, "InternalError"), "throttled": (503, "SlowDown"), "refused": (403, "AccessDenied")}
_OBJECT_RIGHTS = {"GET": "GetObject", "HEAD": "GetObject", "PUT": "PutObject", "POST": "PutObject"}


def granted_rights():
    """What `infra/aws` lets the head and the workers do with the bucket."""
    return set(re.findall(r'"(s3:\w+)"', (REPOSITORY / "infra/aws/roles.tf").read_text()))


@contextmanager
def S3(rights=None, prefix="", kind=None):
    """Gives a `Bucket` whose server runs, and this process credentials for it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_ACCESS_KEY_ID", "test")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "test")
        _moto()  # once, and not in every server's process
        with served(kind or Bucket, rights, prefix) as bucket:
            yield bucket


@cache
def _moto():
    return create_backend_app("s3")


class Bucket(Store):
    def __init__(self, rights, prefix):
        super().__init__(rights, prefix)
        backend = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        backend.reset()  # of what other tests left in the process that this one was forked from
        self._objects = backend.create_bucket(self.bucket, "us-east-1").keys

    def uri(self, key):
        return f"s3://{self.bucket}/{key}?region=us-east-1&scheme=http&endpoint_override=127.0.0.1:{self.port}"

    def keys(self):
        """Without the empty objects that stand for folders."""
        return {key for key in list(self._objects) if not key.endswith("/")}

    def answer(self, request, environ):
        return Response.from_app(_moto(), environ, buffered=True)

    def error(self, kind, message=""):
        status, code = _ERRORS.get(kind, _ERRORS["unavailable"])
        return Response(f"<Error><Code>{code}</Code><Message>{message}</Message></Error>", status)

    def needs(self, request):
        """As in the S3 API's reference. A limit to a prefix is the condition `s3:prefix` on listing."""
        key = request.path.lstrip("/").partition("/")[2]
        if key and request.method == "DELETE":
            return [("s3:AbortMultipartUpload" if "uploadId" in request.args else "s3:DeleteObject", key)]
        if key:
            return [(f"s3:{_OBJECT_RIGHTS[request.method]}", key)]
        if "delete" in request.args:
            return [("s3:DeleteObject", key) for key in re.findall("<Key>(.*?)</Key>", request.get_data(as_text=True))]
        if request.method in ("GET", "HEAD"):
            return [("s3:ListBucket", request.args.get("prefix", ""))]
        return [("s3:CreateBucket" if request.method == "PUT" else "s3:DeleteBucket", "")]

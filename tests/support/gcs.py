"""A bucket on a stand-in for GCS's JSON API, behind the gate of `stores`. It was written for these tests."""

import itertools
import json
import re
import uuid

from werkzeug.wrappers import Response

from tests.support.stores import REPOSITORY, Store, served

_ERRORS = {"unavailable": 503, "throttled": 429, "refused": 403, "missing": 404}
_OBJECT_ADMIN = {f"storage.objects.{verb}" for verb in ("create", "delete", "get", "list", "update")}
_ROLES = {"roles/storage.objectAdmin": _OBJECT_ADMIN}
_PAGE = 20  # far below the real 1,000, so that listings take several pages
_ADDRESS = re.compile(r"(?:/upload|/download)?/storage/v1/b/([^/]+)(/o)?(?:/(.+))?", re.DOTALL)


def granted_rights():
    """What `clusters/gcp.yaml` lets the workers do with the bucket. Ray gives the head the same role."""
    roles = re.findall(r"--role (\S+)", (REPOSITORY / "clusters/gcp.yaml").read_text())
    return set().union(*(_ROLES[role] for role in roles))


def GCS(rights=None, kind=None):
    """Entered, it gives a `Bucket` whose server runs."""
    return served(kind or Bucket, rights)


class Bucket(Store):
    def __init__(self, rights):
        super().__init__(rights)
        self._objects, self._uploads, self._finished, self._generations = {}, {}, {}, itertools.count(1)

    def uri(self, key):
        return f"gs://anonymous@{self.bucket}/{key}?scheme=http&endpoint_override=127.0.0.1:{self.port}"

    def keys(self):
        return set(self._objects)

    def error(self, kind, message=""):
        status = _ERRORS.get(kind, 503)
        return _json({"error": {"code": status, "message": message or kind}}, status)

    def needs(self, request):
        _, of_objects, name = _ADDRESS.fullmatch(request.path).groups()
        if not of_objects:
            return [("storage.buckets.get", "")]
        if "upload_id" in request.args:  # an upload's address is its own permission
            return []
        if request.method == "POST":
            name = _name_of_upload(request)
            verbs = ("create", "delete") if name in self._objects else ("create",)
            return [(f"storage.objects.{verb}", name) for verb in verbs]
        if name is None:
            return [("storage.objects.list", request.args.get("prefix", ""))]
        return [("storage.objects.delete" if request.method == "DELETE" else "storage.objects.get", name)]

    def answer(self, request, environ):
        bucket, of_objects, name = _ADDRESS.fullmatch(request.path).groups()
        if bucket != self.bucket:
            return self.error("missing", "The specified bucket does not exist.")
        if not of_objects:
            return _json({"name": bucket})
        if "upload_id" in request.args:
            return self._go_on_with_upload(request)
        if request.method == "POST":
            self._uploads[number := uuid.uuid4().hex] = _name_of_upload(request), bytearray()
            return Response(headers={"Location": f"{request.base_url}?uploadType=resumable&upload_id={number}"})
        if name is None:
            return self._list(request.args)
        metadata, content = self._objects.get(name, (None, None))
        if metadata is None or request.args.get("generation", metadata["generation"]) != metadata["generation"]:
            return self.error("missing", f"No such object: {bucket}/{name}")
        if request.method == "DELETE":
            self._objects.pop(name, None)
            return Response(status=204)
        return _download(request, metadata, content) if request.args.get("alt") == "media" else _json(metadata)

    def _go_on_with_upload(self, request):
        number = request.args["upload_id"]
        if number in self._finished:
            return _json(self._finished[number])
        name, content = self._uploads[number]
        start, total = re.fullmatch(r"bytes (?:(\d+)-\d+|\*)/(\d+|\*)", request.headers["Content-Range"]).groups()
        if start is not None:
            content += request.get_data()[len(content) - int(start) :]
        if total != str(len(content)):
            return Response(status=308, headers={"Range": f"bytes=0-{len(content) - 1}"} if content else {})
        metadata = {"bucket": self.bucket, "name": name, "size": total, "generation": str(next(self._generations))}
        self._objects[name], self._finished[number] = (metadata, content), metadata
        del self._uploads[number]
        return _json(metadata)

    def _list(self, options):
        """With a delimiter, what lies deeper is named only among the prefixes."""
        prefix, objects = options.get("prefix", ""), dict(self._objects)
        names = sorted(name for name in objects if name.startswith(prefix) and name > options.get("pageToken", ""))
        page = names[:_PAGE]
        deeper = {name for name in page if options.get("delimiter") and "/" in name.removeprefix(prefix)}
        listing = {
            "items": [objects[name][0] for name in page if name not in deeper],
            "prefixes": sorted({prefix + name.removeprefix(prefix).partition("/")[0] + "/" for name in deeper}),
        }
        return _json(listing | ({"nextPageToken": page[-1]} if len(names) > _PAGE else {}))


def _name_of_upload(request):
    return request.args.get("name") or json.loads(request.get_data())["name"]


def _download(request, metadata, content):
    headers = {"x-goog-generation": metadata["generation"], "x-goog-stored-content-length": metadata["size"]}
    if request.range is None:
        return Response(bytes(content), headers=headers)
    if (extent := request.range.range_for_length(len(content))) is None:
        return Response(status=416)
    start, stop = extent
    headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(content)}"
    return Response(bytes(content[start:stop]), 206, headers)


def _json(value, status=200):
    return Response(json.dumps(value), status, content_type="application/json")

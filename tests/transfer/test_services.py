"""The hub, Google's storage and Azure's, through their real clients, against stand-ins on loopback."""

import hashlib
import re
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest
import torch

import portable_ckpt as pc

from support import assert_same, servers

pytestmark = pytest.mark.filterwarnings("ignore")  # the clients keep connections open, and warn of each other
DATE = "Mon, 01 Jan 2024 00:00:00 GMT"


class Service(servers.Handler):
    """One folder of files, which are the server's `files` by name."""

    def do_GET(self):
        url = urlsplit(self.path)
        self.data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.query, self.files = dict(parse_qsl(url.query)), self.server.files
        if self.server.refuses:
            self.refuse()
        else:
            self.serve(unquote(url.path))

    do_HEAD = do_PUT = do_POST = do_GET

    def version(self, name):
        return hashlib.sha1(self.files[name]).hexdigest()

    def send_range(self, name, headers=()):
        data = self.files[name]
        start, last = map(int, re.findall(r"\d+", self.headers["x-ms-range"] or self.headers["Range"]))
        part = data[start : last + 1]
        self.server.sent += len(part)
        self.answer(
            206,
            part,
            {"Content-Range": f"bytes {start}-{start + len(part) - 1}/{len(data)}", **dict(headers)},
        )


class Hub(Service):
    needs, url, cause = "huggingface_hub", "hf://team/net", "Please log in"

    @staticmethod
    def options(address):
        return {"endpoint": address, "token": False}

    def refuse(self):
        if "/resolve/" not in self.path:  # anybody may list a gated repository
            return self.serve(unquote(urlsplit(self.path).path))
        message = "Access to this model is restricted. Please log in."
        return self.answer(401, {"error": message}, {"X-Error-Code": "GatedRepo", "X-Error-Message": message})

    def serve(self, path):
        if "team/net" not in path:
            self.answer(401, {}, {"X-Error-Code": "RepoNotFound"})
        elif "/resolve/" in path:
            self.send_range(path.rpartition("/")[2])
        elif "/tree/" in path:
            self.answer(
                200,
                [
                    {"type": "file", "path": name, "size": len(data), "oid": self.version(name)}
                    for name, data in self.files.items()
                ],
            )
        else:
            self.answer(200, {"id": "team/net"})


class Google(Service):
    needs, url, cause = "gcsfs", "gs://bucket/runs", "does not have storage.objects.get access"

    @staticmethod
    def options(address):
        return {"endpoint_url": address, "token": "anon", "project": "test"}

    def refuse(self):
        self.answer(403, {"error": {"code": 403, "message": f"The caller {self.cause}."}})

    def described(self, name):
        return {
            "kind": "storage#object",
            "name": f"runs/{name}",
            "bucket": "bucket",
            "size": str(len(self.files[name])),
            "etag": self.version(name),
        }

    def serve(self, path):
        name = path.rpartition("/")[2]
        if path.startswith("/upload/"):
            _, about, content, _ = self.data.split(self.data.partition(b"\n")[0])
            name = re.search(rb'"name": "runs/(.*?)"', about)[1].decode()
            self.files[name] = content.partition(b"\n\n")[2].removesuffix(b"\n")
            self.answer(200, self.described(name))
        elif name == "o":
            listed = self.files if self.query.get("prefix") == "runs/" else ()
            self.answer(200, {"kind": "storage#objects", "items": list(map(self.described, listed))})
        elif name not in self.files:
            self.answer(404)
        else:
            if self.query.get("alt") == "media":
                self.send_range(name)
            else:
                (self.answer(200, self.described(name)))


class Azure(Service):
    needs, url, cause = "adlfs", "abfss://box/runs", "AuthorizationFailure"

    @staticmethod
    def options(address):
        return {"connection_string": f"AccountName=test;AccountKey=dGVzdA==;BlobEndpoint={address}/test"}

    def refuse(self):
        body = b"<Error><Code>AuthorizationFailure</Code><Message>This request is not authorized.</Message></Error>"
        self.answer(403, body, {"x-ms-error-code": "AuthorizationFailure", "Content-Type": "application/xml"})

    def serve(self, path):
        name = path.rpartition("/")[2]
        if self.command == "PUT":
            self.files[name] = self.data
            self.answer(201)
        elif self.query.get("comp") == "list":
            blobs = "".join(
                f"<Blob><Name>runs/{name}</Name><Properties><Etag>{self.version(name)}</Etag><Content-Length>"
                f"{len(data)}</Content-Length><BlobType>BlockBlob</BlobType></Properties><Metadata/></Blob>"
                for name, data in self.files.items()
                if f"runs/{name}".startswith(self.query.get("prefix", ""))
            )
            body = f'<EnumerationResults ContainerName="box"><Blobs>{blobs}</Blobs><NextMarker/></EnumerationResults>'
            self.answer(200, body.encode(), {"Content-Type": "application/xml"})
        elif name not in self.files:
            self.answer(404, b"", {"x-ms-error-code": "BlobNotFound"})
        else:
            about = {"ETag": self.version(name), "x-ms-blob-type": "BlockBlob", "Last-Modified": DATE}
            if self.command == "HEAD":
                self.answer(200, self.files[name], about)
            else:
                (self.send_range(name, about))


@pytest.fixture
def service(request, monkeypatch):
    """The running stand-in, with the `options` that lead the client to it, and to nothing else."""
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")  # which has an endpoint of its own
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    handler = request.param
    pytest.importorskip(handler.needs)
    with servers.serving(handler, files={}, sent=0, refuses=False, cause=handler.cause) as server:
        server.options, server.folder = {"storage_options": handler.options(server.url)}, handler.url
        yield server


def on(*services):
    return pytest.mark.parametrize("service", services, indirect=True)


@on(Hub, Google, Azure)
def test_each_byte_is_fetched_once(service):
    service.files["x.pt"] = pc.save(state := {"a": torch.randn(3_000_000), "b": torch.randn(2_000_000)})
    assert_same(pc.load(f"{service.folder}/x.pt", **service.options), state)
    assert service.sent == len(service.files["x.pt"])


@on(Hub, Google, Azure)
def test_a_listing_that_the_client_remembers_hides_no_change(service):
    import fsspec

    client, folder = fsspec.core.url_to_fs(service.folder, **service.options["storage_options"])
    service.files["x.pt"] = pc.save("old")
    for name in ("x.pt", "new.pt"):
        assert client.ls(folder)
        service.files[name] = pc.save("a longer one" * 100)
        assert pc.load(f"{service.folder}/{name}", **service.options) == "a longer one" * 100
    with pytest.raises(FileNotFoundError):
        pc.load(f"{service.folder}/absent.pt", **service.options)


@on(Hub, Google, Azure)
def test_a_refusal_is_told_in_the_services_words(service):
    service.files["x.pt"], service.refuses = pc.save(1), True
    with pytest.raises(PermissionError, match=f"x.pt.*{service.cause}"):
        pc.load(f"{service.folder}/x.pt", **service.options)


@on(Hub)
def test_a_private_repository_keeps_its_hint_to_log_in(service):
    with pytest.raises(FileNotFoundError, match="authenticated"):
        pc.load("hf://team/private/x.pt", **service.options)


@on(Google, Azure)
def test_a_save_replaces_the_object_in_one_upload(service):
    for value in ("old", "new"):
        pc.save(value, f"{service.folder}/x.pt", **service.options)
    assert {name: pc.load(data) for name, data in service.files.items()} == {"x.pt": "new"}

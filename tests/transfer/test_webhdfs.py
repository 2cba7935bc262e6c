"""A service that renames nothing over a file, through fsspec's own client, against a stand-in on loopback."""

from urllib.parse import parse_qsl, urlsplit

import pytest

import portable_ckpt as pc

from support import servers

pytest.importorskip("fsspec.implementations.webhdfs")
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")


class Handler(servers.Handler):
    """As much of WebHDFS as a save needs. A rename that is not done is answered with `false`, and no error."""

    def do_GET(self):
        url, files = urlsplit(self.path), self.server.files
        path, query = url.path.removeprefix("/webhdfs/v1"), dict(parse_qsl(url.query))
        data, answer = self.rfile.read(int(self.headers.get("Content-Length", 0))), True
        if query["op"] == "GETFILESTATUS":
            if path not in files:
                return self.answer(
                    404, RemoteException={"exception": "FileNotFoundException", "message": path}
                )
            return self.answer(200, FileStatus={"type": "FILE", "length": len(files[path])})
        if query["op"] in ("CREATE", "APPEND"):
            if "datanode" not in query:
                return self.answer(
                    307, location=f"http://127.0.0.1:{self.server.server_port}{self.path}&datanode=1"
                )
            files[path] = files.get(path, b"") + data
        elif query["op"] == "DELETE":
            del files[path]
        elif query["op"] == "RENAME" and (
            answer := query["destination"] not in files and self.server.allows(path)
        ):
            files[query["destination"]] = files.pop(path)
            if self.server.loses_answers:
                return self.answer(502)
        return self.answer(200, boolean=answer)

    do_PUT = do_POST = do_DELETE = do_GET

    def answer(self, status, location="", **fields):
        super().answer(status, fields, {"Location": location})


@pytest.fixture
def hdfs():
    with servers.serving(Handler, files={}, allows=lambda path: True, loses_answers=False) as server:
        server.url = f"webhdfs://127.0.0.1:{server.server_port}/runs/x.pt"
        yield server


def test_a_save_over_a_file_replaces_it(hdfs):
    pc.save("old", hdfs.url)
    pc.save("new", hdfs.url)
    assert {path: pc.load(data) for path, data in hdfs.files.items()} == {"/runs/x.pt": "new"}


@pytest.mark.parametrize("allows", [lambda path: False, lambda path: not path.endswith(".tmp")])
def test_if_it_cannot_both_are_kept_and_the_error_names_the_new_one(hdfs, allows):
    pc.save("old", hdfs.url)
    hdfs.allows = allows
    with pytest.raises(OSError, match="could not be replaced") as caught:
        pc.save("new", hdfs.url)
    assert pc.load(hdfs.files.pop("/runs/x.pt")) == "old"
    ((path, data),) = hdfs.files.items()
    assert pc.load(data) == "new" and path in str(caught.value)


def test_a_rename_whose_answer_is_lost_still_counts(hdfs):
    hdfs.loses_answers = True
    pc.save("old", hdfs.url)
    pc.save("new", hdfs.url)
    assert {path: pc.load(data) for path, data in hdfs.files.items()} == {"/runs/x.pt": "new"}

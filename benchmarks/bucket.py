"""A simulated bucket on loopback: as much of S3 as the contenders use, with a latency and limits on the rate."""

import contextlib
import http.server
import itertools
import multiprocessing
import re
import threading
import time
import urllib.parse

LATENCY, RATE = 0.02, 25e6  # seconds for each request, and bytes a second on each connection
BLOCK = 512 << 10
DATE = "Thu, 01 Jan 2026 00:00:00 GMT"


class Link:
    """What all connections share. It carries one block at a time."""

    def __init__(self, rate):
        self.rate, self.free_at, self.lock = rate, 0, threading.Lock()

    def carry(self, nbytes):
        """When they will have arrived."""
        with self.lock:
            self.free_at = max(self.free_at, time.monotonic()) + nbytes / self.rate
            return self.free_at


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def begin(self):
        time.sleep(LATENCY)
        url = urllib.parse.urlsplit(self.path)
        return url.path, dict(urllib.parse.parse_qsl(url.query, keep_blank_values=True))

    def paced(self, data):
        start = time.monotonic()
        for at in range(0, len(data), BLOCK):
            block = memoryview(data)[at : at + BLOCK]
            due = max(start + (at + len(block)) / RATE, self.server.link.carry(len(block)))
            time.sleep(max(0, due - time.monotonic()))
            yield block

    def body(self):
        data = bytearray(int(self.headers.get("Content-Length", 0)))
        for block in self.paced(data):
            self.rfile.readinto(block)
        return data

    def answer(self, status, data=b"", tag=0, **headers):
        self.send_response(status)
        for name, value in {
            "Content-Length": len(data),
            "ETag": f'"{tag}"',
            "Last-Modified": DATE,
            **headers,
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            for block in self.paced(data) if self.command != "HEAD" else ():
                self.wfile.write(block)
                with self.server.served.get_lock():
                    self.server.served.value += len(block)

    def do_GET(self):
        path, _ = self.begin()
        with self.server.joining:
            tag, parts = self.server.objects.get(path, (0, None))
            if parts is None:
                return self.answer(404)
            parts[:] = [b"".join(parts)] if len(parts) > 1 else parts
        data = memoryview(parts[0])
        if not (asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return self.answer(200, data, tag, **{"Accept-Ranges": "bytes"})
        start, end = int(asked[1]), min(len(data), int(asked[2] or len(data)) + 1)
        return self.answer(
            206, data[start:end], tag, **{"Content-Range": f"bytes {start}-{end - 1}/{len(data)}"}
        )

    do_HEAD = do_GET

    def do_PUT(self):
        (path, query), data = self.begin(), self.body()
        if "uploadId" in query:
            self.server.uploads[query["uploadId"]][int(query["partNumber"])] = data
        else:
            self.server.objects[path] = next(self.server.numbers), [data]
        self.answer(200)

    def do_POST(self):
        (path, query), _ = self.begin(), self.body()
        if "uploads" in query:
            self.server.uploads[name := str(next(self.server.numbers))] = {}
            root = "InitiateMultipartUploadResult"
            return self.answer(200, f"<{root}><UploadId>{name}</UploadId></{root}>".encode())
        parts = self.server.uploads.pop(query["uploadId"])
        self.server.objects[path] = next(self.server.numbers), [parts[number] for number in sorted(parts)]
        return self.answer(
            200, b'<CompleteMultipartUploadResult><ETag>"0"</ETag></CompleteMultipartUploadResult>'
        )


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *_):
        """Clients drop the connections that they have kept."""


def serve(link, served, ports):
    server = Server(("127.0.0.1", 0), Handler)
    vars(server).update(objects={}, uploads={}, numbers=itertools.count(1), link=Link(link), served=served)
    server.joining = threading.Lock()
    ports.put(server.server_port)
    server.serve_forever()


@contextlib.contextmanager
def serving(link=float("inf")):
    """Yield the address of a bucket in another process, and the count of the bytes that it has served."""
    context = multiprocessing.get_context("spawn")
    served, ports = context.Value("q"), context.Queue()
    process = context.Process(target=serve, args=(link, served, ports), daemon=True)
    process.start()
    try:
        yield f"127.0.0.1:{ports.get()}", served
    finally:
        process.kill()

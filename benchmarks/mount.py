"""A simulated network mount: a folder seen through FUSE, with the bucket's latency and rate for each request."""

import contextlib
import os
import subprocess
import sys
import time

from bucket import LATENCY, RATE


def serve(folder, point):
    import mfusepy

    class Far(mfusepy.Operations):
        """Just enough to read files."""

        use_ns = True

        def init_with_config(self, connection, _):
            connection.max_background = connection.congestion_threshold = 128

        def getattr(self, path, fh=None):
            status = os.stat(folder + path)
            return {"st_mode": status.st_mode, "st_size": status.st_size, "st_nlink": 1}

        def open(self, path, flags):
            return os.open(folder + path, os.O_RDONLY)

        def read(self, path, size, offset, fh):
            time.sleep(LATENCY + size / RATE)
            return os.pread(fh, size, offset)

        def release(self, path, fh):
            os.close(fh)

    mfusepy.FUSE(Far(), point, foreground=True, ro=True, max_threads=128)


@contextlib.contextmanager
def mounted(folder, point):
    """Yield whether it could be mounted. Opening a file there drops what the system has cached of it."""
    os.mkdir(point)
    server = subprocess.Popen([sys.executable, __file__, os.path.abspath(folder), os.path.abspath(point)])
    try:
        while server.poll() is None and not os.path.ismount(point):
            time.sleep(0.05)
        yield server.poll() is None
    finally:
        if os.path.ismount(point):
            subprocess.run(["fusermount3", "-uz", point], check=True)
        server.kill()
        server.wait()


if __name__ == "__main__":
    serve(*sys.argv[1:])

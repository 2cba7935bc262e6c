"""Moving bytes to and from an accelerator through a few pinned buffers, on side streams.

Each worker thread has a lane: a stream and a ring of buffers. While one buffer is in transit the thread
reads and checksums the next, and while one thread waits for a download another writes.
"""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from .memory import as_buffer

SLOT = 2 << 20
_RING = 2

Wait = Callable[[], object]


class Backend:
    """An accelerator, as far as staging needs one. This base class is for those without streams: it copies at once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # MPS may abort if two threads use it at once

    def buffer(self, nbytes: int) -> Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu")

    def stream(self) -> Any:
        """A new stream, ordered after the work that the caller had queued when the backend was made."""

    def catch_up(self, stream: Any) -> None:
        """Order a stream after all the work that this thread has queued so far."""

    def copy(self, stream: Any, target: Tensor, source: Tensor) -> Wait:
        """Queue a copy. Returns a function that waits for it."""
        with self._lock:
            target.copy_(source)
        return lambda: None


class _Streams(Backend):
    """An accelerator whose copies are queued on streams, as CUDA's are."""

    def __init__(self, module: Any, device: torch.device) -> None:
        self._module, self._device = module, device
        self._ready = module.current_stream(device).record_event()

    def buffer(self, nbytes: int) -> Tensor:
        with self._module.device(self._device):  # or pinning starts a context on device 0
            return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def stream(self) -> Any:
        stream = self._module.Stream(self._device)
        stream.wait_event(self._ready)
        return stream

    def catch_up(self, stream: Any) -> None:
        stream.wait_event(self._module.current_stream(self._device).record_event())

    def copy(self, stream: Any, target: Tensor, source: Tensor) -> Wait:
        with self._module.device(self._device), self._module.stream(stream):
            target.copy_(source, non_blocking=True)
        wait: Wait = stream.record_event().synchronize
        return wait


def backend_for(device: torch.device) -> Backend | None:
    if device.type == "cpu":
        return None
    module = getattr(torch, device.type, None)
    has_streams = all(hasattr(module, name) for name in ("Stream", "stream", "current_stream", "device"))
    return _Streams(module, device) if has_streams else Backend()


class _Lane:
    """One thread's stream on one device, with the buffers that it has in transit."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._stream = backend, backend.stream()
        self._busy: deque[tuple[Tensor, Wait]] = deque()

    def catch_up(self) -> None:
        self._backend.catch_up(self._stream)

    def take(self) -> Tensor:
        if len(self._busy) < _RING:
            with torch.inference_mode(False):
                return self._backend.buffer(SLOT)
        buffer, wait = self._busy.popleft()
        wait()
        return buffer

    def send(self, buffer: Tensor, target: Tensor, source: Tensor) -> Wait:
        with torch.inference_mode():
            wait = self._backend.copy(self._stream, target, source)
        self._busy.append((buffer, wait))
        return wait

    def finish(self) -> None:
        while self._busy:
            self._busy.popleft()[1]()


class Staging:
    """The transfers of one call, to and from any accelerators.

    Make it in the caller's thread, whose pending work it waits for. Any thread may then use it. Leaving its
    `with` block waits for every transfer, so that the caller may use its tensors on any stream.
    """

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._backends: dict[torch.device, Backend] = {}
        self._lanes: dict[tuple[int, torch.device], _Lane] = {}
        for device in set(devices):
            self._add(device)

    def _add(self, device: torch.device) -> None:
        if device not in self._backends and (backend := backend_for(device)):
            self._backends[device] = backend

    def serves(self, device: torch.device) -> bool:
        return bool(self._backends) and device in self._backends

    def catch_up(self, device: torch.device) -> None:
        """Make this thread's next transfers wait for the work that it has queued since staging began."""
        self._add(device)
        if self.serves(device):
            self._lane(device).catch_up()

    def _lane(self, device: torch.device) -> _Lane:
        key = threading.get_ident(), device
        if key not in self._lanes:
            self._lanes[key] = _Lane(self._backends[device])
        return self._lanes[key]

    @contextlib.contextmanager
    def upload(self, target: Tensor) -> Iterator[memoryview]:
        """Yield a buffer to fill with the bytes of `target`, which is flat, and at most `SLOT` long."""
        lane = self._lane(target.device)
        buffer = lane.take()
        yield as_buffer(buffer, target.nbytes)
        lane.send(buffer, target, buffer[: target.nbytes])

    def download(self, source: Tensor) -> memoryview:
        """The bytes of `source` in row-major order. They are valid until this thread's next download."""
        lane = self._lane(source.device)
        buffer = lane.take()
        lane.send(buffer, buffer[: source.nbytes].view(source.dtype).view(source.shape), source)()
        return as_buffer(buffer, source.nbytes)

    def __enter__(self) -> Staging:
        return self

    def __exit__(self, *_: object) -> None:
        for lane in self._lanes.values():
            lane.finish()

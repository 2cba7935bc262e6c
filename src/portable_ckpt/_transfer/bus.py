"""The way to and from an accelerator: a side stream, and pinned buffers that each carry many tensors."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

BUFFER = 8 << 20  # bytes. A bus takes ten times as long to carry this as Python does to queue it.
BUFFERS = 6  # for one call
THREADS = 4  # fewer than the buffers, so that some are always on their way
SMALL = 256 << 10  # smaller tensors are joined on the device, and cross as one

Wait = Callable[[], object]


def padded(nbytes: int) -> int:
    """Each copy starts at a multiple of 16 bytes in its buffer. That suits any dtype, and MPS insists on 4."""
    return nbytes + -nbytes % 16


class Link:
    """One accelerator, to be used from any thread. This base class is for those without streams: it copies at once."""

    joins = False  # whether small tensors cross together. Without streams there is no bus to spare.

    def __init__(self) -> None:
        # One thread queues at a time: MPS may abort otherwise, and each makes temporary tensors on the device.
        self._turn = threading.Lock()

    def buffer(self) -> Tensor:
        return torch.empty(BUFFER, dtype=torch.uint8, device="cpu")

    def queue(self, work: Callable[[bool], object]) -> Wait:
        """Call `work`, telling it whether its copies may be `non_blocking`. Returns a way to wait for them."""
        with self._turn, torch.inference_mode():
            work(False)
        return lambda: None


class _Streams(Link):
    """An accelerator whose copies are queued, as CUDA's are. They come after the work of the thread that made this.

    Each step names its device, or a thread that is new would start a context on device 0.
    """

    joins = True

    def __init__(self, module: Any, device: torch.device) -> None:
        super().__init__()
        self._module, self._index = module, device.index
        with module.device(self._index):
            self._stream = _side_stream(module, device)
            self._stream.wait_stream(module.current_stream(device))

    def buffer(self) -> Tensor:
        with self._module.device(self._index):
            return torch.empty(BUFFER, dtype=torch.uint8, device="cpu", pin_memory=True)

    def queue(self, work: Callable[[bool], object]) -> Wait:
        module = self._module
        with self._turn, module.device(self._index), module.stream(self._stream), torch.inference_mode():
            work(True)
            return functools.partial(self._wait, self._stream.record_event())

    def _wait(self, event: Any) -> None:
        with self._module.device(self._index):
            event.synchronize()


@functools.cache
def _side_stream(module: Any, device: torch.device) -> Any:
    """One for all calls, as torch keeps the memory that was used on a stream for that stream alone."""
    return module.Stream(device)


def _link_to(device: torch.device) -> Link:
    module = getattr(torch, device.type, None)
    has_streams = all(hasattr(module, name) for name in ("Stream", "stream", "current_stream", "device"))
    return _Streams(module, device) if has_streams else Link()


class Bus:
    """The links of one call. Make it in the caller's thread, whose pending work the transfers then wait for.

    Leaving its `with` block waits for every transfer, after a failure too. The caller may then use or free its
    tensors, on any stream.
    """

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self.links = {device: _link_to(device) for device in set(devices) if device.type != "cpu"}

    def __enter__(self) -> Bus:
        return self

    def __exit__(self, *_: object) -> None:
        for link in self.links.values():
            link.queue(lambda _: None)()

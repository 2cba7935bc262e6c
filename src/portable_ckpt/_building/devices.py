"""Bringing a tree's storages into memory, each on the device where it belongs."""

from __future__ import annotations

import functools
import mmap
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import torch

from .._core import compat
from .._core.errors import DeviceError, quoted
from .._core.tree import Blob, CompositeRef, TensorRef, TiledRef, blobs_in, is_dense
from .._devices import (
    CPU,
    DeviceLike,
    Machine,
    can_hold,
    kind_name,
    needs_no_accelerator,
    remap,
    resolve,
    this_machine,
)
from .._formats.checkpoint import Checkpoint
from .._storage.sources import FileSource, outermost
from .._transfer.pieces import needs_swap

MapLocation = DeviceLike | Mapping[Any, Any] | Callable[[Any, str], Any] | None


class Placement:
    """The caller's `map_location`, applied as the storages of one checkpoint are read.

    Attributes:
        warnings: Of the kinds of tensor that were left on the CPU, as their device has none such.
    """

    def __init__(
        self, checkpoint: Checkpoint, map_location: MapLocation = "cpu", *, mapped: bool = False
    ) -> None:
        self._checkpoint, self.reader, self._mapped = checkpoint, checkpoint.reader, mapped
        self._location = map_location
        self.warnings: dict[str, str] = {}
        self._callback = map_location if callable(map_location) else None
        self._everything: torch.device | None = None
        self._chosen: dict[str, Any] = {}
        self._assembled: dict[Hashable, torch.Tensor] = {}
        self._maps: dict[FileSource, mmap.mmap] = {}
        if isinstance(map_location, Mapping):
            self._chosen = {str(saved): wanted for saved, wanted in map_location.items()}
        elif map_location is not None and not callable(map_location):
            self._everything = self._named(map_location)

    @functools.cached_property
    def _machine(self) -> Machine:
        return this_machine()

    def _named(self, wanted: DeviceLike) -> torch.device:
        if wanted == "cpu":
            return CPU
        machine = Machine() if needs_no_accelerator(wanted) else self._machine
        return resolve(wanted, machine)

    def device_for(self, saved: str) -> torch.device:
        if self._everything is not None:
            return self._everything
        if saved in self._chosen:
            return self._named(self._chosen[saved])
        return CPU if saved == "cpu" else remap(saved, self._machine)

    def _holder(
        self,
        device: torch.device,
        saved: str,
        blob: Blob,
        dtype: torch.dtype,
        layout: torch.layout = torch.strided,
    ) -> torch.device:
        """`device`, or the CPU if that has no such tensors and was only our choice."""
        if can_hold(device, dtype, layout):
            return device
        kind = kind_name(dtype, layout)
        asked = self._chosen.get(saved) if isinstance(self._location, Mapping) else self._location
        if (is_named := asked is not None and asked != "auto") or kind not in self.warnings:
            name = quoted(self._checkpoint.name_of(blob) or "one")
            cause = f"{device} has no {kind} tensors, such as {name} in {self._checkpoint.label}"
            if is_named:
                raise DeviceError(f'{cause}. Pass map_location="auto", which leaves them on the CPU.')
            self.warnings[kind] = f"{cause}. They stay on the CPU."
        return CPU

    def _devices_for(
        self, blobs: Mapping[Blob, torch.dtype], composites: Iterable[CompositeRef]
    ) -> dict[Blob, torch.device]:
        chosen = {saved: self.device_for(saved) for saved in {blob.device for blob in blobs}}
        devices = {blob: chosen[blob.device] for blob in blobs}
        if any(device.type != "cpu" for device in chosen.values()):
            for ref in composites:
                for blob in blobs_in(ref) & blobs.keys():
                    devices[blob] = self._holder(devices[blob], blob.device, blob, ref.dtype, ref.layout)
            for blob, dtype in blobs.items():
                devices[blob] = self._holder(devices[blob], blob.device, blob, dtype)
        return devices

    def storages(
        self, blobs: Mapping[Blob, torch.dtype], composites: Iterable[CompositeRef] = ()
    ) -> dict[Blob, torch.UntypedStorage]:
        """Each blob's storage. Its dtype says how to swap its bytes. `composites` are made of some of the blobs."""
        devices = self._devices_for(blobs, composites)
        wanted = [blob for blob in blobs if devices[blob].type != "meta"]
        self.reader.progress.expect(sum(blob.nbytes for blob in wanted))
        storages = {}
        if self._mapped:
            storages = {blob: s for blob in wanted if (s := self._map(blob, blobs[blob])) is not None}
            self.reader.verify(storages)
        unread = (blob for blob in wanted if blob not in storages)
        # A storage that needs a callback or a byte swap is read to the CPU. Others go straight to their device.
        storages |= self.reader.load(
            {blob: CPU if self._callback or needs_swap(blob) else devices[blob] for blob in unread}
        )
        for blob, dtype in blobs.items():
            device = devices[blob]
            if blob not in storages:
                storages[blob] = torch.UntypedStorage(blob.nbytes, device="meta")
                continue
            if needs_swap(blob):
                storages[blob].byteswap(dtype)
            if self._callback and (moved := self._callback(storages[blob], blob.device)) is not None:
                if not isinstance(moved, (torch.UntypedStorage, torch.TypedStorage)):
                    raise TypeError(f"A map_location function returns a storage or None, not {moved!r}.")
                storages[blob] = compat.untyped(moved)[0]
                self._holder(moved.device, blob.device, blob, dtype)
            elif device is not CPU and storages[blob].device != device:
                storages[blob] = torch.UntypedStorage(blob.nbytes, device=device).copy_(storages[blob])
        return storages

    def assemble(self, ref: TiledRef) -> torch.Tensor:
        """A tensor from its shards. Tied ones share their memory."""
        if (tie := ref.view_key()) not in self._assembled:
            self._assembled[tie] = self._assemble(ref)
        return self._assembled[tie].detach()

    def _assemble(self, ref: TiledRef) -> torch.Tensor:
        device = CPU if self._callback else self.device_for(ref.device)
        if device.type != "cpu":
            for blob in list(ref.blobs())[:1]:
                device = self._holder(device, ref.device, blob, ref.dtype)
        tensor = self.reader.empty_for(ref, ref.dtype, device)
        if not tensor.is_meta:
            whole = ref.tiles[0].open() if len(ref.tiles) == 1 else None
            if isinstance(whole, TensorRef) and is_dense(whole.shape, whole.strides):
                tensor = tensor.as_strided(whole.shape, whole.strides)  # such as channels_last
            self.reader.fill([(tensor, ref)])
        if self._callback:
            moved = self._callback(tensor.untyped_storage(), ref.device)
            tensor = tensor.to(self.device_for(ref.device) if moved is None else moved.device)
        return tensor

    def _map(self, blob: Blob, dtype: torch.dtype) -> torch.UntypedStorage | None:
        """A private mapping of the blob, or None where its bytes in the file are not usable as they lie."""
        source, start = outermost(*blob.locate())
        if not isinstance(source, FileSource) or source.is_spool:
            return None
        start = source.start + start
        if start % dtype.itemsize or not blob.nbytes or needs_swap(blob):
            return None
        if source not in self._maps:
            if sys.platform == "linux":  # without this flag, a file larger than memory cannot be mapped
                flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000)
                self._maps[source] = mmap.mmap(source.descriptor, 0, flags)
            else:
                self._maps[source] = mmap.mmap(source.descriptor, 0, access=mmap.ACCESS_COPY)
        memory = torch.frombuffer(self._maps[source], dtype=torch.uint8, count=blob.nbytes, offset=start)
        return memory.untyped_storage()
